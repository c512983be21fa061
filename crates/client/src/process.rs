//! The life of the library in a process: connecting, forking and exiting.

use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::*};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::client::State;
use crate::device::{self, Device};
use crate::errors::say_once;
use crate::prelude::*;
use crate::{context, entry, lookup, stats};

/// The oldest driver that can tell a kernel's parameters.
const OLDEST_DRIVER: i32 = 12040;

pub struct Process {
    pub sessions: Vec<&'static Session>,
    /// Those that the program may see, in its numbering.
    pub devices: Vec<Device>,
    pub driver_version: i32,
    pub launch_blocking: bool,
    pub state: Mutex<State>,
    /// In a page that the kernel clears in a child, however the child was made.
    ours: &'static AtomicBool,
}

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
/// Whether `cuInit` has succeeded, here or before a fork.
static STARTED: AtomicBool = AtomicBool::new(false);

pub fn process() -> Outcome<&'static Process> {
    // SAFETY: the pointer is null or to a leaked `Process`.
    let process = unsafe { PROCESS.load(Acquire).as_ref() };
    process.filter(|process| process.ours.load(Relaxed)).ok_or(CUDA_ERROR_NOT_INITIALIZED)
}

impl Process {
    pub fn device(&self, ordinal: CUdevice) -> Outcome<&Device> {
        self.devices.get(ordinal as usize).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    /// Whether an address lies in a range that we hand out, and so is not the program's own memory.
    pub fn is_reserved(&self, address: u64) -> bool {
        self.sessions.iter().any(|session| (session.device_range.start..session.host_range.end).contains(&address))
    }

    pub fn session_of(&self, id: Id, kind: Kind) -> Outcome<&'static Session> {
        self.sessions.get(id.session()).copied().filter(|_| id.is(kind)).ok_or(kind.bad_handle_error())
    }
}

fn connect() -> Outcome<&'static Process> {
    /// Every library has a runtime of its own that would try again, and each try can take seconds.
    static RETRY_AT: Mutex<Option<Instant>> = Mutex::new(None);
    if let Ok(process) = process() {
        return Ok(process);
    }
    // As with NVIDIA's driver, the child of a process that has used CUDA cannot.
    if STARTED.load(Acquire) {
        return Err(CUDA_ERROR_NOT_INITIALIZED);
    }
    let mut retry_at = RETRY_AT.lock();
    if process().is_err() && retry_at.is_none_or(|at| at <= Instant::now()) {
        let start = Instant::now();
        match open() {
            Ok(process) => PROCESS.store(Box::leak(Box::new(process)), Release),
            Err(line) => {
                say_once(line);
                *retry_at = Some(Instant::now() + start.elapsed() * 3);
            }
        }
    }
    process().map_err(|_| CUDA_ERROR_NO_DEVICE)
}

fn open() -> Result<Process, String> {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| {
        outboard_base::logging::init("client");
        entry::set_detour(entry::OBSERVED, outboard_pool::stats::wanted() || log::log_enabled!(log::Level::Trace));
        // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork)) };
    });
    fill_standard_descriptors();
    let attached = outboard_pool::attach().map_err(|error| error.to_string())?;
    if attached.sessions.len() > calls::MAX_SESSIONS {
        return Err(format!("one process can use at most {} servers; choose fewer GPUs", calls::MAX_SESSIONS));
    }
    let mut state = State::default();
    let mut sessions = Vec::new();
    for (number, opened) in attached.sessions.into_iter().enumerate() {
        let (session, writer) = Session::open(number, opened)?;
        state.add_session(session, writer);
        sessions.push(session);
    }
    let oldest = sessions.iter().min_by_key(|session| session.welcome.driver_version).ok_or("the pool has no GPU")?;
    let driver_version = oldest.welcome.driver_version;
    if driver_version < OLDEST_DRIVER {
        let (server, has, needs) = (&oldest.server, dotted(driver_version), dotted(OLDEST_DRIVER));
        return Err(format!(
            "the driver at {server} is for CUDA {has}, and Outboard needs {needs} or later; upgrade it"
        ));
    }
    let devices = device::visible(&sessions, &attached.devices, &mut state);
    stats::publish();
    let launch_blocking = std::env::var("CUDA_LAUNCH_BLOCKING").is_ok_and(|value| value == "1");
    Ok(Process { sessions, devices, driver_version, launch_blocking, state: Mutex::new(state), ours: wiped_on_fork()? })
}

/// Keeps our files off descriptors 0 to 2, which a program that has closed them may still print to. Reading or writing
/// the placeholders fails, as it did before.
fn fill_standard_descriptors() {
    while let Ok(file) = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
        if file.as_raw_fd() > libc::STDERR_FILENO {
            return;
        }
        std::mem::forget(file);
    }
}

fn wiped_on_fork() -> Result<&'static AtomicBool, String> {
    let (len, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new page of our own, never unmapped. Without the advice, the fork handler still clears the flag.
    let flag = unsafe {
        let page = mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)
            .map_err(|error| error.to_string())?;
        let _ = mm::madvise(page, len, Advice::LinuxWipeOnFork);
        &*page.cast::<AtomicBool>()
    };
    flag.store(true, Relaxed);
    Ok(flag)
}

pub fn dotted(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

pub fn init(flags: u32) -> Outcome {
    require(flags == 0)?;
    if connect()?.devices.is_empty() {
        return Err(CUDA_ERROR_NO_DEVICE);
    }
    STARTED.store(true, Release);
    entry::set_detour(entry::UNINITIALISED, false);
    Ok(())
}

/// With no server to ask, answers the newest version that we know, so that the program goes on to `cuInit` and
/// reports that it has no device, not that its driver is too old.
pub fn driver_version(out: &mut i32) -> Outcome {
    // SAFETY: the pointer is null or to a leaked `Process`, and a forked child may read its parent's.
    let known = unsafe { PROCESS.load(Acquire).as_ref() };
    *out = known.or_else(|| connect().ok()).map_or(CUDA_VERSION as i32, |process| process.driver_version);
    let asked = lookup::newest_asked() / 1000;
    if asked > *out / 1000 {
        let has = dotted(*out);
        say_once(format_args!(
            "this program is built for CUDA {asked}, but the server's driver is for CUDA {has}; upgrade the driver, or use an older build"
        ));
    }
    Ok(())
}

extern "C" fn after_fork() {
    if let Ok(process) = process() {
        process.ours.store(false, Relaxed);
    }
    outboard_link::forget_after_fork();
    context::current::forget();
    entry::set_detour(entry::UNINITIALISED, true);
}

/// Runs after the program's exit handlers, from which CUDA's runtime still calls us.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    entry::guard(|| {
        let process = process()?;
        entry::set_detour(entry::EXITED, true);
        // Another thread may be in the middle of a call for good.
        if let Some(state) = process.state.try_lock_for(Duration::from_millis(100)) {
            stats::note_sent(&state.outboxes);
        }
        process.sessions.iter().for_each(|session| session.close());
        Ok(())
    });
}
