//! Where a program counts its calls for `run --stats`.
//!
//! `run` names a folder, each client process keeps a *tally* in a file there, and `run` adds the tallies up. The file
//! is mapped, so it is complete however the process ends.
//!
//! A tally is a row of 64-bit words in the machine's byte order. First come the totals: calls, round trips, bytes sent
//! and bytes received. Then comes a record for each call that has waited: the call's name, padded with zeros, how often
//! it waited, and for how many nanoseconds in all.

use std::path::PathBuf;
use std::sync::OnceLock;

use outboard_base::units::wall_clock;

/// The variable that names the folder of tallies.
pub const FOLDER_VARIABLE: &str = "OUTBOARD_STATS_DIR";
/// The extension of a tally's file.
pub const TALLY_EXTENSION: &str = "tally";
/// How many totals open a tally.
pub const TALLY_TOTALS: usize = 4;
/// How many words of a record hold the call's name.
pub const TALLY_NAME_WORDS: usize = 8;
/// How many words a record has.
pub const TALLY_RECORD_WORDS: usize = TALLY_NAME_WORDS + 2;

struct Destination {
    folder: PathBuf,
    /// A time that tells this program from others that have had its process id.
    started_nanoseconds: u128,
}

fn destination() -> Option<&'static Destination> {
    static DESTINATION: OnceLock<Option<Destination>> = OnceLock::new();
    let find = || {
        let folder = std::env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty())?;
        Some(Destination { folder: folder.into(), started_nanoseconds: wall_clock().as_nanos() })
    };
    DESTINATION.get_or_init(find).as_ref()
}

/// Returns whether this process runs under `run --stats`.
pub fn wanted() -> bool {
    destination().is_some()
}

/// Returns where this process should keep its tally, if anywhere.
pub fn tally_path() -> Option<PathBuf> {
    let Destination { folder, started_nanoseconds } = destination()?;
    Some(folder.join(format!("{}-{started_nanoseconds}.{TALLY_EXTENSION}", std::process::id())))
}
