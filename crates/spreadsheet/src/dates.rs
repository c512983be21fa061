//! Dates as spreadsheets write them.

use std::collections::BTreeSet;

use chrono::{Datelike, NaiveDate, NaiveTime};

/// The spellings of a date. `%B` is a month's English name, whole or short.
const FORMATS: [&str; 10] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %B %Y",
    "%d-%B-%Y",
    "%B %d, %Y",
];
/// What may follow a date. Programs that store dates as times write midnight.
const MIDNIGHTS: [&str; 5] = ["", " 0:00", " 00:00", " 00:00:00", "T00:00:00"];
const SECONDS_PER_DAY: i64 = 86_400;

/// Why a text is not one certain date.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DateError {
    /// The text has none of the spellings of a date with a whole year.
    #[error("not a date; write it as YYYY-MM-DD")]
    Unknown,
    /// The text is one date with the day first, and another with the month first.
    #[error("the date could be {0} or {1}; write it as one of those")]
    Ambiguous(NaiveDate, NaiveDate),
}

/// Returns when the day that `text` names ends in UTC, in seconds since 1970.
pub fn end_of_day(text: &str) -> Result<i64, DateError> {
    let mut readings = BTreeSet::new();
    for format in FORMATS {
        if let Ok((date, rest)) = NaiveDate::parse_and_remainder(text.trim(), format)
            && MIDNIGHTS.contains(&rest)
            // A year of two digits cannot be told from a day.
            && date.year() >= 1000
        {
            readings.insert(date);
        }
    }
    match Vec::from_iter(readings)[..] {
        [] => Err(DateError::Unknown),
        [date] => Ok(date.and_time(NaiveTime::MIN).and_utc().timestamp() + SECONDS_PER_DAY),
        [one, other, ..] => Err(DateError::Ambiguous(one, other)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_read_only_if_it_has_one_meaning() {
        let spellings =
            "2000-06-30|2000/6/30|30.06.2000|30/06/2000|6/30/2000 0:00|30 June 2000|30-jun-2000|Jun 30, 2000";
        for text in spellings.split('|') {
            assert_eq!(end_of_day(text), Ok(962_409_600), "{text}");
        }
        assert_eq!(end_of_day("4/4/2000"), end_of_day("2000-04-04"));
        assert!(end_of_day("3/4/2000").unwrap_err().to_string().contains("2000-03-04 or 2000-04-03"));
        for text in ["30/06/27", "2000-02-30", "2000-06-30 12:00", "36707", "30d"] {
            assert_eq!(end_of_day(text), Err(DateError::Unknown), "{text}");
        }
    }
}
