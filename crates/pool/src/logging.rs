//! The logger of every Outboard process. Each record is one line, made by one write, that starts with "outboard: ".
//!
//! `OUTBOARD_LOG` sets the level: `off`, `error`, `warn`, `info`, `debug` (connections) or `trace` (every call).

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use log::{Level, LevelFilter, Log, Metadata, Record};

pub use crate::text::{printable, without_tokens};
use crate::units::wall_clock;

static STAMP_ALL: AtomicBool = AtomicBool::new(false);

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
        // Not through `std::io::stderr`: a thread that a fork left behind may hold its lock.
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => rustix::io::retry_on_intr(|| rustix::io::write(rustix::stdio::stderr(), line.as_bytes()))
                .map(drop)
                .map_err(Into::into),
        };
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_are_shown_in_utc() {
        let shown = [1_709_251_199_000_007, 1_798_761_600_000_000].map(std::time::Duration::from_micros);
        assert_eq!(shown.map(super::show_time), ["2024-02-29T23:59:59.000007Z", "2027-01-01T00:00:00.000000Z"]);
    }
}
