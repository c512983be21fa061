//! Counts for `outboard run --stats`.
//!
//! They are kept in a mapped file, since a process may end with no chance to save them. The children of Python's
//! `multiprocessing` do.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use outboard_pool::stats::{TALLY_NAME_WORDS, TALLY_RECORD_WORDS, TALLY_TOTALS};
use parking_lot::Mutex;

use crate::status::Condition;
use crate::sys::os;
use crate::trace::calls;

/// The totals, and then a record for every call that can wait.
const WORDS: usize = TALLY_TOTALS + 512 * TALLY_RECORD_WORDS;

/// Holds the counts until there is a file.
static EARLY: [AtomicU64; WORDS] = [const { AtomicU64::new(0) }; WORDS];
static MAPPED: OnceLock<&[AtomicU64]> = OnceLock::new();
/// The position of each call's record, by the call's name.
static RECORDS: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());

thread_local! {
    static CURRENT_CALL: Cell<&'static str> = const { Cell::new("") };
}

/// The position of each total in the file.
enum Total {
    Calls,
    RoundTrips,
    SentBytes,
    ReceivedBytes,
}

/// What a wait costs.
#[derive(Clone, Copy, PartialEq)]
pub enum WaitCost {
    /// The wait grows with the distance to the server.
    RoundTrip,
    /// The wait is for room in a queue, or for an answer that travels with another.
    NoRoundTrip,
}

fn words() -> &'static [AtomicU64] {
    MAPPED.get().copied().unwrap_or(&EARLY)
}

fn total(which: Total) -> &'static AtomicU64 {
    &words()[which as usize]
}

/// Counts a call, to which the calling thread's next waits belong.
pub fn count_call(name: &'static str) {
    total(Total::Calls).fetch_add(1, Relaxed);
    set_current_call(name);
}

/// Names what the calling thread's next waits belong to.
pub fn set_current_call(name: &'static str) {
    CURRENT_CALL.set(name);
}

/// Counts a frame from a worker.
pub fn count_received(len_bytes: usize) {
    total(Total::ReceivedBytes).fetch_add(len_bytes as u64, Relaxed);
}

/// Counts a frame to a worker.
#[inline]
pub fn count_sent(len_bytes: usize) {
    if Condition::Observed.holds() {
        total(Total::SentBytes).fetch_add(len_bytes as u64, Relaxed);
    }
}

/// Adds a wait to the record of the calling thread's current call.
pub fn count_wait(time: Duration, cost: WaitCost) {
    if Condition::Traced.holds() {
        calls::note_wait(time, cost == WaitCost::RoundTrip);
    }
    if !Condition::Observed.holds() {
        return;
    }
    if cost == WaitCost::RoundTrip {
        total(Total::RoundTrips).fetch_add(1, Relaxed);
    }
    let mut positions = RECORDS.lock();
    let unused = positions.len();
    let position = *positions.entry(CURRENT_CALL.get()).or_insert(unused);
    let (records, _) = words()[TALLY_TOTALS..].as_chunks::<TALLY_RECORD_WORDS>();
    let Some([name @ .., count, nanoseconds]) = records.get(position) else { return };
    if position == unused {
        write_name(name, CURRENT_CALL.get());
    }
    count.fetch_add(1, Relaxed);
    nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
}

fn write_name(words: &[AtomicU64; TALLY_NAME_WORDS], name: &str) {
    let mut bytes = name.bytes();
    for word in words {
        let part = std::array::from_fn(|_| bytes.next().unwrap_or(0));
        word.store(u64::from_ne_bytes(part), Relaxed);
    }
}

/// Moves the counts of a process that has connected to the file where `outboard run` finds them.
pub fn publish() {
    let Some(path) = outboard_pool::stats::tally_path() else { return };
    let counts = Vec::from_iter(EARLY.iter().map(|word| word.load(Relaxed)));
    match os::map_new_file(&path, &counts) {
        Ok(words) => _ = MAPPED.set(words),
        Err(error) => log::debug!("cannot keep statistics in {}: {error}", path.display()),
    }
}
