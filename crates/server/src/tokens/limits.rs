//! A token's limits as people write them: in options, in lists of people, and in the dashboard.

use anyhow::{Context, Result, bail, ensure};
use outboard_base::units::{Size, UnitError, parse_duration};
use outboard_protocol::control::tokens::{ALL_GPUS, ALL_MEMORY, Expiry, NO_RESERVE};
use outboard_spreadsheet::{DateError, end_of_day};

use super::entry::{MAX_WEIGHT, now_seconds};

/// Reads a size or `all`, and returns it as requests hold it.
pub fn parse_memory(text: &str) -> Result<String> {
    if text.trim().eq_ignore_ascii_case(ALL_MEMORY) {
        return Ok(ALL_MEMORY.into());
    }
    let size: Size = text.parse()?;
    Ok(size.exact())
}

/// Reads a size, `0` or `none`, and returns it as requests hold it.
pub fn parse_reserve(text: &str) -> Result<String> {
    if text.trim().eq_ignore_ascii_case(NO_RESERVE) || text.trim() == "0" {
        return Ok(NO_RESERVE.into());
    }
    let size: Size = text.parse()?;
    Ok(size.exact())
}

/// Reads a weight. A spreadsheet may write 2 as `2.0` or `2.00`, but `2.000` may be two thousand.
pub fn parse_weight(text: &str) -> Result<u32> {
    let text = text.trim();
    let digits = text.strip_suffix(".0").or(text.strip_suffix(".00")).unwrap_or(text);
    let weight = digits.parse().ok().filter(|weight| (1..=MAX_WEIGHT).contains(weight));
    weight.with_context(|| format!("a weight is a whole number from 1 to {MAX_WEIGHT}, in plain digits"))
}

/// Reads a number of GPUs or `all`, and returns it as requests hold it.
pub fn parse_gpus(text: &str) -> Result<u32> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(ALL_GPUS);
    }
    parse_weight(text).ok().with_context(|| format!("give a number of GPUs from 1 to {MAX_WEIGHT}, or all"))
}

/// Reads `on` or `off`.
pub fn parse_switch(text: &str) -> Result<bool> {
    match text.trim().to_lowercase().as_str() {
        "on" => Ok(true),
        "off" => Ok(false),
        _ => bail!("write on or off"),
    }
}

/// Reads a length of time, a date or `never`.
pub fn parse_expiry(text: &str) -> Result<Expiry> {
    if text.trim().eq_ignore_ascii_case("never") {
        return Ok(Expiry::Never);
    }
    match end_of_day(text) {
        Ok(end) if end <= now_seconds() as i64 => bail!("that day is over; give a later one"),
        Ok(end) => return Ok(Expiry::At(end as u64)),
        Err(error @ DateError::Ambiguous(..)) => bail!(error),
        Err(DateError::Unknown) => {}
    }
    const REMEDY: &str = "write it like 12h or 30d, or as YYYY-MM-DD, or write never";
    // Elsewhere a bare number is seconds, but here people mean days by it.
    ensure!(text.trim().parse::<f64>().is_err(), "the time has no unit; {REMEDY}");
    match parse_duration(text) {
        Err(UnitError::Duration) => bail!("not a length of time or a date; {REMEDY}"),
        time => Ok(Expiry::After(time?.as_secs())),
    }
}
