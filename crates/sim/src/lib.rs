//! The simulated GPU: CPU-backed devices behind the same C functions as NVIDIA's driver.
//!
//! A kernel launch passes through these modules:
//! 1. `api` checks the call's arguments, and describes the launch as a value of `work::Work`.
//! 2. `stream` finds the tasks that the launch must follow, and adds it to the `engine`'s tasks. In a capturing stream,
//!    `capture` adds it to a `graph` instead.
//! 3. The `engine`'s thread gives each ready task a time slice in turn.
//! 4. `run` interprets the kernel's instructions, which `ptx` decoded into a `program` when the module was loaded.
//!
//! Only `raw`, and the files of `api` that read C arrays or unions, may use `unsafe`.

#![deny(unsafe_code)]
#![warn(missing_docs)]

mod api;
mod capture;
mod code;
mod device;
mod engine;
mod graph;
mod handle;
mod ledger;
mod number;
mod objects;
mod plan;
mod program;
mod ptx;
#[allow(unsafe_code)]
mod raw;
mod run;
mod space;
mod state;
mod stream;
mod transfer;
mod work;

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

pub use api::symbol;
pub use ledger::holders;
use outboard_abi::cuda::CUresult;
use rustix::process::{Resource, Rlimit};

/// The most devices that one process can have.
pub const MAX_DEVICES: usize = 64;

/// A result whose error is the code that the driver call returns.
type Result<T = ()> = std::result::Result<T, CUresult>;

/// The settings of a simulated machine.
#[derive(Clone, Debug)]
pub struct Config {
    /// The number of devices. More than [`MAX_DEVICES`] are not made.
    pub devices: usize,
    /// The size of each device's memory.
    pub memory_bytes: u64,
    /// The major and minor compute capability, which decide what code the devices accept.
    pub compute_capability: (u32, u32),
    /// A number from which the devices' UUIDs and PCI ids are derived. Each server should have its own.
    pub identity: u64,
    /// The file in which all processes of the machine count the device memory that they hold. With no file, this
    /// process has the devices to itself.
    pub ledger: Option<PathBuf>,
    /// Whether the launch of a kernel that cannot be interpreted succeeds and does nothing. Otherwise it fails.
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

/// Sets up this process's devices. Call it once, before any driver call; later calls are ignored.
///
/// The ledger is opened here, so a process may give up its access to files afterwards.
pub fn configure(config: Config) {
    let config = Config { devices: config.devices.min(MAX_DEVICES), ..config };
    if CONFIG.set(config).is_err() {
        log::warn!("the simulated GPU is already set up; the new settings are ignored");
    }
    // A failure is remembered, and `cuInit` reports it.
    let _ = ledger::open();
    raise_file_limit();
}

/// Each exportable allocation holds a descriptor, and a device may have more of them than the usual limit of 1,024.
fn raise_file_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn config() -> &'static Config {
    CONFIG.get_or_init(Config::default)
}

/// Locks a mutex even if it is poisoned. A panic fails the call that had it, and need not fail all later calls.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails with the code `otherwise` unless the condition holds.
fn require(condition: bool, otherwise: CUresult) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// Writes text with no buffering, so that a kernel's output is out before the kernel is seen to end.
fn write_unbuffered(output: impl AsFd, mut text: &[u8]) {
    while !text.is_empty() {
        match rustix::io::write(&output, text) {
            Ok(written @ 1..) => text = &text[written..],
            Err(rustix::io::Errno::INTR) => {}
            _ => return,
        }
    }
}
