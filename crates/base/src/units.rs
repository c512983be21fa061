//! Sizes and lengths of time, as people type and read them.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// An amount of memory. As with nvidia-smi and Docker, K, M, G and T are powers of 1024 however they are spelt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    /// A number of bytes.
    Bytes(u64),
    /// A percentage of a whole that the context gives, such as a GPU's memory.
    Percent(f64),
}

/// Why a size or a length of time was refused.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum UnitError {
    /// The text is not a size.
    #[error("not a size; write it like 512M, 8G, 1.5GiB or 50%")]
    Size,
    /// The size is so small that its unit was probably forgotten.
    #[error("a size must be at least 1 MiB; did you leave out the unit, as in 8G?")]
    Tiny,
    /// The percentage is out of range.
    #[error("a percentage must be above 0 and at most 100")]
    Percent,
    /// The text is not a length of time.
    #[error("not a length of time; write it like 90s, 15m, 12h or 30d")]
    Duration,
    /// The time has the ambiguous unit `M`.
    #[error("the unit M could be minutes or months; write it like 3m or 3months")]
    MinutesOrMonths,
    /// The time is not a whole number of seconds.
    #[error("a time must be a whole number of seconds, such as 1s")]
    PartOfASecond,
}

impl Size {
    /// Returns the size in bytes, where 100% is `whole_bytes`.
    pub fn of(self, whole_bytes: u64) -> u64 {
        match self {
            Size::Bytes(bytes) => bytes,
            Size::Percent(percent) => (whole_bytes as f64 * percent / 100.0) as u64,
        }
    }

    /// Returns a spelling that parses back to exactly this size.
    pub fn exact(self) -> String {
        match self {
            Size::Bytes(bytes) => bytes.to_string(),
            Size::Percent(_) => self.to_string(),
        }
    }
}

/// Splits "1.5 GiB" into 1.5 and "gib".
fn split(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let number_end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(number_end);
    Some((number.parse().ok()?, unit.trim_start().to_ascii_lowercase()))
}

impl FromStr for Size {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Size, UnitError> {
        let (number, unit) = split(text).ok_or(UnitError::Size)?;
        let shift = match unit.as_str() {
            "%" if number > 0.0 && number <= 100.0 => return Ok(Size::Percent(number)),
            "%" => return Err(UnitError::Percent),
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(UnitError::Size),
        };
        match (number * (1u64 << shift) as f64) as u64 {
            bytes if bytes < 1 << 20 => Err(UnitError::Tiny),
            bytes if bytes > 1 << 60 => Err(UnitError::Size),
            bytes => Ok(Size::Bytes(bytes)),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Size::Bytes(bytes) => out.write_str(&show_bytes(bytes)),
            Size::Percent(percent) => write!(out, "{percent}%"),
        }
    }
}

/// Formats a number of bytes for people: "512 MiB", "79.2 GiB".
pub fn show_bytes(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let (shift, unit) = units.into_iter().find(|(shift, _)| bytes >> shift > 0).unwrap_or((0, "B"));
    let number = format!("{:.1}", bytes as f64 / (1u64 << shift) as f64);
    format!("{} {unit}", number.trim_end_matches(".0"))
}

/// Parses whole seconds, written like `90s`, `1.5h`, `1h 30m` or `3months`, in any case. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    // Some tools read this unit as months and others as minutes, and either mistake would go unnoticed.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(UnitError::MinutesOrMonths);
    }
    let mut text = text.trim().to_ascii_lowercase();
    if !text.contains(char::is_alphabetic) {
        text.push('s');
    }
    let time = humantime::parse_duration(&text).map_err(|_| UnitError::Duration)?;
    // The bound keeps the sum of this time and a clock's from overflowing.
    if time.as_secs() > u32::MAX.into() {
        return Err(UnitError::Duration);
    }
    if time.subsec_nanos() > 0 {
        return Err(UnitError::PartOfASecond);
    }
    Ok(time)
}

/// Formats a length of time, rounded down, in the largest unit that gives at least 2: "45s", "12m", "3h", "20d".
pub fn show_seconds(seconds: u64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / length)
}

/// Returns the time since 1970, or zero on a clock that is set earlier.
pub fn wall_clock() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Formats bytes as lower-case hexadecimal digits.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Formats a GPU's UUID as nvidia-smi does.
pub fn show_uuid(uuid: &[u8; 16]) -> String {
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex(&uuid[group]));
    format!("GPU-{}", groups.join("-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for text in ["8G", "8GiB", "8gb", "8Gi", " 8 GB ", "8192M", "8589934592", "0.0078125t"] {
            assert_eq!(text.parse(), Ok(Size::Bytes(8 << 30)), "{text}");
        }
        assert_eq!("50%".parse::<Size>().unwrap().of(10 << 30), 5 << 30);
        for size in [Size::Bytes(1_234_567_891), Size::Percent(12.5)] {
            assert_eq!(size.exact().parse(), Ok(size));
        }
    }

    #[test]
    fn bad_sizes_say_what_is_wrong() {
        for text in ["", "G", "-1G", "8X", "1.2.3G", "1e9", "NaN", "99999999999T", "8,5G"] {
            assert_eq!(text.parse::<Size>(), Err(UnitError::Size), "{text}");
        }
        assert_eq!("8".parse::<Size>(), Err(UnitError::Tiny));
        assert_eq!("0%".parse::<Size>(), Err(UnitError::Percent));
        assert_eq!("101%".parse::<Size>(), Err(UnitError::Percent));
    }

    #[test]
    fn amounts_are_shown_short() {
        assert_eq!([0, 1 << 29, 3 << 29, 100 << 30].map(show_bytes), ["0 B", "512 MiB", "1.5 GiB", "100 GiB"]);
        assert_eq!([0, 119, 120, 7200, 200_000].map(show_seconds), ["0s", "119s", "2m", "2h", "2d"]);
    }

    #[test]
    fn durations_have_units() {
        assert_eq!(["90", "1.5m", "2d"].map(|text| parse_duration(text).unwrap().as_secs()), [90, 90, 172_800]);
        let seconds = ["1h30m", " 2 H ", "10MIN", "1 month"].map(|text| parse_duration(text).unwrap().as_secs());
        assert_eq!(seconds, [5400, 7200, 600, 2_630_016]);
        assert_eq!(["3M", "1h 3 M"].map(parse_duration), [const { Err(UnitError::MinutesOrMonths) }; 2]);
        assert_eq!(["0.5", "1500ms"].map(parse_duration), [const { Err(UnitError::PartOfASecond) }; 2]);
        assert_eq!(["", "1:30", "-5m", "1h 30"].map(parse_duration), [const { Err(UnitError::Duration) }; 4]);
        assert_eq!(parse_duration("soon"), Err(UnitError::Duration));
        assert_eq!(parse_duration("99999999999999999999d"), Err(UnitError::Duration));
    }
}
