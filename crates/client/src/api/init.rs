//! Starting the driver, and its version.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use outboard_abi::cuda::*;

use crate::client::startup;
use crate::errors::{self, Outcome, require, warn_once};
use crate::process::connected::PROCESS;

/// The newest CUDA version whose signatures the program has asked for.
static NEWEST_ASKED: AtomicI32 = AtomicI32::new(0);

/// Notes that the program has looked up a signature which came with a CUDA version.
pub fn note_asked_version(version: i32) {
    NEWEST_ASKED.fetch_max(version, Relaxed);
}

/// Handles `cuInit`.
pub fn init(flags: u32) -> Outcome {
    require(flags == 0)?;
    startup::initialise()
}

/// Handles `cuDriverGetVersion`.
///
/// With no server to ask, the answer is the newest version that the client knows. The program then goes on to `cuInit`,
/// and reports that it has no device, and not that its driver is too old.
pub fn driver_version(out: &mut i32) -> Outcome {
    // A forked child cannot connect, but may read what its parent has learnt.
    let process = PROCESS.get().or_else(|| startup::connect().ok());
    *out = process.map_or(CUDA_VERSION as i32, |process| process.driver_version);
    let asked = NEWEST_ASKED.load(Relaxed) / 1000;
    if asked > *out / 1000 {
        let has = errors::dotted(*out);
        warn_once(format_args!(
            "this program is built for CUDA {asked}, but the server's driver is for CUDA {has}; \
             upgrade the driver, or use an older build"
        ));
    }
    Ok(())
}
