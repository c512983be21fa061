//! The logger of every Outboard process. Each record is one line, made by one write, that starts with "outboard: ".
//!
//! `OUTBOARD_LOG` sets the level: `off`, `error`, `warn`, `info`, `debug` (connections) or `trace` (every call).

use std::fs::File;
use std::io::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use log::{Level, LevelFilter, Log, Metadata, Record};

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

/// `text` with its control characters spelt out, so that what others wrote cannot forge a line or steer a terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

/// `text` with the token of every address in it left out.
pub fn without_tokens(text: &str) -> String {
    const SCHEME: &str = "outboard://";
    let mut parts = text.split(SCHEME);
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "-._~".contains(c));
        out.extend([SCHEME, if rest.len() < part.len() { "TOKEN" } else { "" }, rest]);
    }
    out
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let message = printable(&record.args().to_string());
        let line = if record.level() <= Level::Info {
            format!("outboard: {message}\n")
        } else {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            let (seconds, micros) = (now.as_secs(), now.subsec_micros());
            let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
            let (side, pid) = (self.side, std::process::id());
            format!("outboard: [{hour:02}:{minute:02}:{second:02}.{micros:06} {side} {pid}] {message}\n")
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
    fn tokens_are_left_out() {
        let text = "a outboard://s3-cret@h:1/ff,outboard://cut";
        assert_eq!(super::without_tokens(text), "a outboard://TOKEN@h:1/ff,outboard://TOKEN");
    }

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(super::printable("a\nb\u{1b}[2J é\u{202e}"), "a\\nb\\u{1b}[2J é\\u{202e}");
    }
}
