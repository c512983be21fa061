//! The logger of every Outboard process. Each record is one line, made by one write, that starts with "outboard: ".
//!
//! `OUTBOARD_LOG` sets the level: `off`, `error`, `warn`, `info`, `debug` (connections) or `trace` (every call).

mod queue;

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{OnceLock, PoisonError, RwLock};
use std::time::{Duration, UNIX_EPOCH};

use log::{Level, LevelFilter, Log, Metadata, Record};

use self::queue::Queue;
use crate::text::printable;
use crate::units::wall_clock;

/// Whether every line gets the time, and not only those at the levels `debug` and `trace`.
static STAMP_ALL: AtomicBool = AtomicBool::new(false);
/// The queue that lines go through, once [`queue_lines`] has been called.
static QUEUE: OnceLock<&Queue> = OnceLock::new();
/// Where lines go, if not to standard error.
static FILE: RwLock<Option<File>> = RwLock::new(None);

struct Logger {
    /// The kind of process, such as "client" or "worker".
    role: &'static str,
}

/// Installs a logger that writes warnings, or what `OUTBOARD_LOG` asks for, to standard error.
///
/// `role` names the kind of process in lines that have the time. Only a process's first call has an effect.
pub fn init(role: &'static str) {
    init_with(role, LevelFilter::Warn, None);
}

/// Installs a logger as [`init`] does, with another default level. The logger writes to `file` if one is given.
pub fn init_with(role: &'static str, default: LevelFilter, file: Option<File>) {
    if log::set_logger(Box::leak(Box::new(Logger { role }))).is_err() {
        return;
    }
    if let Some(file) = file {
        redirect(file);
    }
    let setting = std::env::var("OUTBOARD_LOG").unwrap_or_default();
    let level = setting.trim().parse().ok();
    log::set_max_level(level.unwrap_or(default));
    if level.is_none() && !setting.trim().is_empty() {
        log::warn!("OUTBOARD_LOG={setting} is not a level; use off, error, warn, info, debug or trace");
    }
}

/// Has the logger write to `file` from now on.
pub fn redirect(file: File) {
    *FILE.write().unwrap_or_else(PoisonError::into_inner) = Some(file);
}

/// Starts a thread that writes this process's lines to standard error, so that logging never blocks for long.
///
/// A server needs this, as it must go on when nobody reads its log. Call `log::logger().flush()` before exiting.
pub fn queue_lines() -> std::io::Result<()> {
    let queue: &Queue = Box::leak(Box::default());
    // Not `std::io::stderr`, whose lock the thread would hold while it is blocked.
    let sink = File::from(std::io::stderr().as_fd().try_clone_to_owned()?);
    std::thread::Builder::new().name("log".into()).spawn(move || queue.drain_into(sink))?;
    let _ = QUEUE.set(queue);
    Ok(())
}

/// Logs a panic, with the backtrace if `RUST_BACKTRACE` asks for one. This function is meant to be the panic hook.
pub fn log_panic(panic: &std::panic::PanicHookInfo) {
    log::error!("Outboard has a fault: {panic}");
    let backtrace = std::backtrace::Backtrace::capture();
    if backtrace.status() == std::backtrace::BacktraceStatus::Captured {
        for line in backtrace.to_string().lines() {
            log::error!("{line}");
        }
    }
}

/// Logs a line that another process has made, whatever the level.
pub fn pass_on(line: &str) {
    write_to_standard_error(printable(line) + "\n");
}

fn write_to_standard_error(line: String) {
    match QUEUE.get() {
        Some(queue) => queue.push(line),
        None => {
            // Not through `std::io::stderr`: a thread that a fork left behind may hold its lock.
            let _ = rustix::io::retry_on_intr(|| rustix::io::write(rustix::stdio::stderr(), line.as_bytes()));
        }
    }
}

/// Puts the time on every line, for a log that is read later. Otherwise only `debug` and `trace` lines have the time.
pub fn stamp_every_line() {
    STAMP_ALL.store(true, Relaxed);
}

/// Formats a time since 1970, in UTC. The C library's conversion would take a lock that a fork may have left held.
fn show_time(time: Duration) -> String {
    humantime::format_rfc3339_micros(UNIX_EPOCH + time).to_string()
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let message = printable(&record.args().to_string());
        let line = if record.level() <= Level::Info && !STAMP_ALL.load(Relaxed) {
            format!("outboard: {message}\n")
        } else {
            let now = show_time(wall_clock());
            format!("outboard: [{now} {} {}] {message}\n", self.role, std::process::id())
        };
        match FILE.read().unwrap_or_else(PoisonError::into_inner).as_ref() {
            Some(mut file) => {
                let _ = file.write_all(line.as_bytes());
            }
            None => write_to_standard_error(line),
        }
    }

    fn flush(&self) {
        if let Some(queue) = QUEUE.get() {
            queue.flush();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_are_shown_in_utc() {
        let shown = [1_709_251_199_000_007, 1_798_761_600_000_000].map(std::time::Duration::from_micros);
        assert_eq!(shown.map(super::show_time), ["2024-02-29T23:59:59.000007Z", "2027-01-01T00:00:00.000000Z"]);
    }
}
