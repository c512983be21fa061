//! The life of the library in a process: connecting, forking and exiting.

use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_protocol::calls;
use parking_lot::Mutex;

use crate::client::notices::NoticeRouter;
use crate::client::root::{PARTS, Parts, lock};
use crate::errors::{self, Outcome, warn_once};
use crate::hostmem::card::fork;
use crate::hostmem::table::{MirrorTable, SessionMirrors};
use crate::ordering::stream_set::ContextRole;
use crate::process::connected::{PROCESS, Process, process};
use crate::process::context::Context;
use crate::process::current;
use crate::process::device::{self, Device};
use crate::queue::send::HasQueue;
use crate::queue::tracing;
use crate::stats;
use crate::status::{self, Condition};
use crate::sys::os;
use crate::trace::listeners::{self, Listener};
use crate::trace::{file, operations};
use crate::transport::greeting;
use crate::transport::session::Session;

/// The oldest driver that can tell a kernel's parameters.
const OLDEST_DRIVER: i32 = 12040;

/// Whether `cuInit` has succeeded, here or before a fork.
static WAS_INITIALISED: AtomicBool = AtomicBool::new(false);

/// Connects if need be, and lets the program make all other calls.
pub fn initialise() -> Outcome {
    if connect()?.devices.is_empty() {
        return Err(CUDA_ERROR_NO_DEVICE);
    }
    WAS_INITIALISED.store(true, Release);
    prepare_timing();
    Condition::Uninitialised.clear();
    Ok(())
}

/// Tells each worker the time, if the process is traced and has connected. Until then, no work can be timed.
pub fn prepare_timing() {
    let Some(process) = process().ok().filter(|_| listeners::is_tracing()) else { return };
    for session in process.sessions.iter().filter(|session| session.one_way_ns.get().is_none()) {
        // An older worker refuses, which the user is told. Its work then counts as dropped.
        if let Ok(one_way_ns) = tracing::measure_one_way_ns(|request| lock()?.ask(session.target(), request)) {
            let _ = session.one_way_ns.set(one_way_ns);
        }
    }
}

/// Opens a session on each server, unless this process has done so.
pub fn connect() -> Outcome<&'static Process> {
    /// Every library has a runtime of its own that would try again, and each try can take seconds.
    static RETRY_AT: Mutex<Option<Instant>> = Mutex::new(None);
    if let Ok(process) = process() {
        return Ok(process);
    }
    // As with NVIDIA's driver, the child of a process that has used CUDA cannot use it.
    if WAS_INITIALISED.load(Acquire) {
        return Err(CUDA_ERROR_NOT_INITIALIZED);
    }
    let mut retry_at = RETRY_AT.lock();
    if process().is_err() && retry_at.is_none_or(|at| at <= Instant::now()) {
        let start = Instant::now();
        if let Err(line) = open_sessions() {
            warn_once(line);
            *retry_at = Some(Instant::now() + start.elapsed() * 3);
        }
    }
    process().map_err(|_| CUDA_ERROR_NO_DEVICE)
}

fn prepare_process() {
    outboard_base::logging::init("client");
    if outboard_pool::stats::wanted() || log::log_enabled!(log::Level::Trace) {
        Condition::Observed.set();
    }
    os::run_around_forks(before_fork, after_fork_in_parent, after_fork_in_child);
}

/// Opens the sessions, and publishes the process and its parts. An error is a line for the user.
fn open_sessions() -> Result<(), String> {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(prepare_process);
    outboard_base::descriptors::fill_standard();
    let attached = outboard_pool::attach().map_err(|error| error.to_string())?;
    if attached.sessions.len() > calls::MAX_SESSIONS {
        return Err(format!("one process can use at most {} servers; choose fewer GPUs", calls::MAX_SESSIONS));
    }

    let mut parts = Parts::default();
    let mut sessions = Vec::new();
    for (number, opened) in attached.sessions.into_iter().enumerate() {
        sessions.push(add_session(&mut parts, number, opened)?);
    }
    let driver_version = oldest_driver(&sessions)?;
    let devices = device::visible(&sessions, &attached.devices);
    let primary_contexts = devices.iter().map(|device| add_device(&mut parts, device)).collect();
    stats::publish();
    file::open();

    let is_launch_blocking = std::env::var("CUDA_LAUNCH_BLOCKING").is_ok_and(|value| value == "1");
    let is_own = os::flag_cleared_by_fork().map_err(|error| error.to_string())?;
    PARTS.set(Mutex::new(parts));
    PROCESS.set(Process { sessions, devices, primary_contexts, driver_version, is_launch_blocking, is_own });
    Ok(())
}

fn add_session(parts: &mut Parts, number: usize, opened: outboard_pool::Session) -> Result<&'static Session, String> {
    let mirror_table: &'static Mutex<MirrorTable> = Box::leak(Box::default());
    let outbox = greeting::open(number, opened, Box::new(NoticeRouter { session: number, mirror_table }))?;
    let session = outbox.session;
    parts.queue.add_session(outbox);
    parts.host.add_session(SessionMirrors { session, table: mirror_table });
    parts.heaps.add_session(session);
    parts.allocations.add_session(session);
    Ok(session)
}

/// Returns the device's primary context.
fn add_device(parts: &mut Parts, device: &'static Device) -> &'static Context {
    parts.heaps.add_device(device);
    parts.credits.add_device(device, device.max_chunk_bytes());
    let primary = Context::new(device, ContextRole::Primary);
    parts.contexts.add(primary);
    primary
}

/// Returns the CUDA version of the oldest driver among the sessions, if that is new enough.
fn oldest_driver(sessions: &[&Session]) -> Result<i32, String> {
    let oldest = sessions.iter().min_by_key(|session| session.welcome.driver_version).ok_or("the pool has no GPU")?;
    let version = oldest.welcome.driver_version;
    if version >= OLDEST_DRIVER {
        return Ok(version);
    }
    let server = oldest.server();
    let has = errors::dotted(version);
    let needs = errors::dotted(OLDEST_DRIVER);
    Err(format!("the driver at {server} is for CUDA {has}, and Outboard needs {needs} or later; upgrade it"))
}

extern "C" fn before_fork() {
    status::guard(|| {
        if fork::needs_preparing() && process().is_ok() {
            fork::prepare(&PARTS.get().ok_or(CUDA_ERROR_NOT_INITIALIZED)?.lock().host);
        }
        Ok(())
    });
}

extern "C" fn after_fork_in_parent() {
    fork::finish_in_parent();
}

extern "C" fn after_fork_in_child() {
    fork::finish_in_child();
    if let Ok(process) = process() {
        process.is_own.store(false, Relaxed);
    }
    outboard_link::forget_after_fork();
    listeners::forget_after_fork();
    current::set(None);
    Condition::Uninitialised.set();
}

/// Ends the sessions of a process that is exiting.
pub fn shut_down() -> Outcome {
    let process = process()?;
    Condition::Exited.set();
    if Listener::File.is_on() {
        operations::wait_for_all();
        file::flush();
    }
    // Another thread may be in the middle of a call. It is given a moment to finish, as it may be there for good.
    drop(PARTS.get().and_then(|parts| parts.try_lock_for(Duration::from_millis(100))));
    for session in &process.sessions {
        session.close();
    }
    Ok(())
}
