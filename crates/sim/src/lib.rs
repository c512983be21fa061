//! The simulated GPU: CPU-backed devices behind the same C functions as NVIDIA's driver.
//!
//! `api` is the edge, and turns calls into changes of `state` and into `work`. One thread, the `engine`, does that
//! work in the order that streams, events and graphs demand. `ptx` decodes kernels, and `run` interprets them.

mod api;
mod capture;
mod code;
mod device;
mod engine;
mod graph;
mod ledger;
mod number;
mod plan;
mod program;
mod ptx;
mod run;
mod space;
mod state;
mod work;

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

pub use api::symbol;
pub use ledger::holders;

/// The most devices that one process can have.
pub const MAX_DEVICES: usize = 64;

type Result<T = ()> = std::result::Result<T, outboard_abi::cuda::CUresult>;

/// What the simulated machine is like.
#[derive(Clone, Debug)]
pub struct Config {
    pub devices: usize,
    /// The size of each device's memory.
    pub memory_bytes: u64,
    pub compute_capability: (u32, u32),
    /// Makes UUIDs and PCI ids distinct between servers, and stable for one.
    pub identity: u64,
    /// A file through which processes share the devices' memory. A process's share comes back however it ends.
    pub ledger: Option<PathBuf>,
    /// Accept kernels that cannot be interpreted, and do not run them.
    pub skip_unknown_kernels: bool,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            devices: 1,
            memory_bytes: 4 << 30,
            compute_capability: (9, 0),
            identity: 0,
            ledger: None,
            skip_unknown_kernels: false,
        }
    }
}

static CONFIG: OnceLock<Config> = OnceLock::new();

/// Sets up this process's devices. It must come before any driver call; only the first counts.
///
/// The ledger is opened here, so a process may give up its access to files afterwards. If that fails, so does `cuInit`.
pub fn configure(config: Config) {
    if CONFIG.set(Config { devices: config.devices.min(MAX_DEVICES), ..config }).is_err() {
        log::warn!("the simulated GPU is already set up; the new settings are ignored");
    }
    let _ = ledger::open();
    allow_many_files();
}

/// Each exportable allocation holds a descriptor, and a device may have more than the usual limit of 1,024.
fn allow_many_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take an `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
    }
}

fn config() -> &'static Config {
    CONFIG.get_or_init(Config::default)
}

/// A panic is reported as an error of the call that had it, and need not fail all others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn require(condition: bool, otherwise: outboard_abi::cuda::CUresult) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Writes to a descriptor with no buffer between, so that the text is out before the kernel is seen to end.
fn say(fd: i32, mut text: &[u8]) {
    while !text.is_empty() {
        // SAFETY: the slice is readable.
        match unsafe { libc::write(fd, text.as_ptr().cast(), text.len()) } {
            written @ 1.. => text = &text[written as usize..],
            _ if std::io::Error::last_os_error().kind() == std::io::ErrorKind::Interrupted => {}
            _ => return,
        }
    }
}
