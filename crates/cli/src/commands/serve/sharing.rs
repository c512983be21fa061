//! The flags of `outboard serve` that say how a GPU is shared.

use std::path::PathBuf;
use std::time::Duration;

use outboard_base::units::{Size, UnitError, parse_duration};
use outboard_server::Sharing;

/// The options of `outboard serve` that say how a GPU is shared.
#[derive(Clone, clap::Args)]
#[group(id = "sharing")]
pub struct Args {
    /// The most host memory for what does not fit on the GPUs, such as 64G or 50%; 0 for none [default: half of what is
    /// free]
    #[arg(long, value_name = "SIZE", value_parser = parse_swap)]
    swap: Option<Size>,
    /// Put what does not fit in --swap in this folder, on disk
    #[arg(long, value_name = "DIR")]
    spill: Option<PathBuf>,
    /// The longest that a turn is made, to make up for the time that swapping takes
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_time)]
    max_turn: Duration,
    /// End a session whose kernels keep others from the GPU's memory for this long
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_time)]
    switch_deadline: Duration,
}

/// Parses a size that may also be zero, in any unit.
fn parse_swap(text: &str) -> Result<Size, UnitError> {
    let number = text.trim().trim_end_matches(|c: char| c == '%' || "kmgtib".contains(c.to_ascii_lowercase()));
    if number.trim().parse() == Ok(0.0) { Ok(Size::Bytes(0)) } else { text.parse() }
}

/// Parses a time of at least a second.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let time = parse_duration(text).map_err(|error| error.to_string())?;
    if time < Duration::from_secs(1) { Err("it must be at least 1s".into()) } else { Ok(time) }
}

impl From<Args> for Sharing {
    fn from(Args { swap, spill, max_turn, switch_deadline }: Args) -> Sharing {
        Sharing { swap, spill, longest_turn: max_turn, deadline: switch_deadline }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swap_may_be_none_in_any_unit() {
        assert!(["0", "0G", "0 MiB", "0%"].iter().all(|text| parse_swap(text) == Ok(Size::Bytes(0))));
        assert_eq!(["8gb", "50%"].map(parse_swap), [Ok(Size::Bytes(8 << 30)), Ok(Size::Percent(50.0))]);
        assert!(["", "-1", "0x", "8"].iter().all(|text| parse_swap(text).is_err()));
    }
}
