//! The logger of every Outboard process. Each record is one line, made by one write, that starts with "outboard: ".
//!
//! `OUTBOARD_LOG` sets the level: `off`, `error`, `warn`, `info`, `debug` (connections) or `trace` (every call).

mod queue;

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use log::{Level, LevelFilter, Log, Metadata, Record};

use self::queue::Queue;
pub use crate::text::{printable, without_tokens};
use crate::units::wall_clock;

static STAMP_ALL: AtomicBool = AtomicBool::new(false);
/// Where lines go after [`queue_lines`].
static QUEUE: OnceLock<&Queue> = OnceLock::new();

struct Logger {
    side: &'static str,
    /// Standard error if absent.
    file: Option<File>,
}

/// Logs warnings, or what `OUTBOARD_LOG` asks for, to standard error. Only a process's first call has an effect.
pub fn init(side: &'static str) {
    init_with(side, LevelFilter::Warn, None);
}

/// As [`init`], with another default level, and to `file` if one is given.
pub fn init_with(side: &'static str, default: LevelFilter, file: Option<File>) {
    if log::set_logger(Box::leak(Box::new(Logger { side, file }))).is_err() {
        return;
    }
    let setting = std::env::var("OUTBOARD_LOG").unwrap_or_default();
    let level = setting.trim().parse().ok();
    log::set_max_level(level.unwrap_or(default));
    if level.is_none() && !setting.trim().is_empty() {
        log::warn!("OUTBOARD_LOG={setting} is not a level; use off, error, warn, info, debug or trace");
    }
}

/// Has a thread write this process's lines to standard error, so that logging never blocks for long. It is for a server,
/// which must go on when nobody reads its log. Call `log::logger().flush()` before exiting.
pub fn queue_lines() -> std::io::Result<()> {
    let queue: &Queue = Box::leak(Box::default());
    // Not `std::io::stderr`, whose lock the thread would hold while it is blocked.
    let sink = File::from(std::io::stderr().as_fd().try_clone_to_owned()?);
    std::thread::Builder::new().name("log".into()).spawn(move || queue.drain_into(sink))?;
    let _ = QUEUE.set(queue);
    Ok(())
}

/// A panic hook that logs the panic, with the backtrace if `RUST_BACKTRACE` asks for one.
pub fn log_panic(panic: &std::panic::PanicHookInfo) {
    log::error!("Outboard has a fault: {panic}");
    let backtrace = std::backtrace::Backtrace::capture();
    if backtrace.status() == std::backtrace::BacktraceStatus::Captured {
        backtrace.to_string().lines().for_each(|line| log::error!("{line}"));
    }
}

/// Logs a line that another process has made, whatever the level.
pub fn pass_on(line: &str) {
    write_to_standard_error(printable(line) + "\n");
}

fn write_to_standard_error(line: String) {
    match QUEUE.get() {
        Some(queue) => queue.push(line),
        // Not through `std::io::stderr`: a thread that a fork left behind may hold its lock.
        None => _ = rustix::io::retry_on_intr(|| rustix::io::write(rustix::stdio::stderr(), line.as_bytes())),
    }
}

/// Puts the time on every line, for a log that is read later. Otherwise only `debug` and `trace` lines have it.
pub fn stamp_every_line() {
    STAMP_ALL.store(true, Relaxed);
}

/// A time since 1970, in UTC. The C library's conversion takes a lock that a fork may have left held.
fn show_time(time: Duration) -> String {
    let (seconds, mut day) = (time.as_secs(), time.as_secs() / 86_400);
    let (mut year, mut month) = (1970u64, 0);
    loop {
        let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let days = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if day < days {
            break;
        }
        (day, year, month) = (day - days, year + u64::from(month == 11), (month + 1) % 12);
    }
    let (hour, minute, second, micros) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60, time.subsec_micros());
    format!("{year}-{:02}-{:02}T{hour:02}:{minute:02}:{second:02}.{micros:06}Z", month + 1, day + 1)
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
            format!("outboard: [{now} {} {}] {message}\n", self.side, std::process::id())
        };
        match self.file.as_ref() {
            Some(mut file) => _ = file.write_all(line.as_bytes()),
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
