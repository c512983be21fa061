//! Makes the addresses of code and variables independent of all that the process has done besides loading code.
//!
//! The driver keeps code and variables in blocks of 2 MiB. It takes a new block from any gap in the ranges that it has
//! reserved, and those ranges also serve streams, events, stacks and copies, which a replay does not repeat. So before a
//! call that may load code, the worker fills every gap with a reservation of its own. A new block then needs a new
//! range, whose address [`placement`] decides.

use std::cell::RefCell;

use super::placement::{self, Placement};
use super::table::Driver;

/// The size of the smallest gap that the driver uses.
const BLOCK_BYTES: u64 = 2 << 20;
/// The most reservations that are tried before one call. A gap of any size takes a few dozen.
const MAX_ATTEMPTS: usize = 1 << 16;
/// The fillers are made again when their number has doubled, and has grown by this much besides.
const SLACK: usize = 1024;

/// The reservations that fill the gaps. They stay between calls, so that most calls find no gap.
#[derive(Default)]
struct GapFillers {
    /// The address and the size of each reservation.
    reserved: Vec<(u64, u64)>,
    /// How many there were when all were last made.
    fresh_count: usize,
}

thread_local! {
    /// Only the dispatcher loads code.
    static FILLERS: RefCell<GapFillers> = RefCell::default();
}

impl GapFillers {
    fn fill_gaps(&mut self, driver: &Driver) {
        // A filler keeps its range reserved, even when the driver has freed all else in it.
        let is_renewed = self.reserved.len() > 2 * self.fresh_count + SLACK;
        if is_renewed {
            for (address, len_bytes) in self.reserved.drain(..) {
                let _ = driver.free_addresses(address, len_bytes);
            }
        }
        let mut len_bytes = BLOCK_BYTES;
        for _ in 0..MAX_ATTEMPTS {
            match reserve_in_gap(driver, len_bytes) {
                Some(address) => {
                    self.reserved.push((address, len_bytes));
                    len_bytes *= 2;
                }
                None if len_bytes == BLOCK_BYTES => break,
                None => len_bytes = BLOCK_BYTES,
            }
        }
        if is_renewed {
            self.fresh_count = self.reserved.len();
        }
    }
}

/// Reserves addresses, unless the driver needs a new range for them.
fn reserve_in_gap(driver: &Driver, len_bytes: u64) -> Option<u64> {
    let ranges_before = placement::range_count();
    let address = driver.reserve_addresses(0, len_bytes).ok()?;
    if placement::range_count() == ranges_before {
        return Some(address);
    }
    let _ = driver.free_addresses(address, len_bytes);
    None
}

impl Driver {
    /// Makes a call that may load code, and returns the ranges that the driver reserved for it.
    ///
    /// In a replay, `wanted` is where those ranges were at the source.
    pub(crate) fn while_loading<T>(
        &self,
        wanted: Option<&[Placement]>,
        call: impl FnOnce() -> T,
    ) -> (T, Vec<Placement>) {
        FILLERS.with_borrow_mut(|fillers| fillers.fill_gaps(self));
        placement::record(wanted, call)
    }
}
