//! Counts for `outboard run --stats`. They are kept in a mapped file, since a process may end with no chance to save
//! them, as the children of Python's `multiprocessing` do.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Deref;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use outboard_pool::stats::{TALLY_NAME_WORDS, TALLY_RECORD_WORDS, TALLY_TOTALS};
use parking_lot::Mutex;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::entry;
use crate::session::Outbox;

/// With a record for every call that can wait.
type Tally = [AtomicU64; TALLY_TOTALS + 512 * TALLY_RECORD_WORDS];

/// Counts until there is a file.
static EARLY: Tally = [const { AtomicU64::new(0) }; _];
static MAPPED: OnceLock<&Tally> = OnceLock::new();
/// The position of each call's record.
static RECORDS: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());

fn tally() -> &'static Tally {
    MAPPED.get().copied().unwrap_or(&EARLY)
}

/// One of the tally's totals.
pub struct Total(usize);

const CALLS: Total = Total(0);
const ROUND_TRIPS: Total = Total(1);
const SENT_BYTES: Total = Total(2);
pub const RECEIVED_BYTES: Total = Total(3);

impl Deref for Total {
    type Target = AtomicU64;
    fn deref(&self) -> &AtomicU64 {
        &tally()[self.0]
    }
}

thread_local! {
    static CALL: Cell<&'static str> = const { Cell::new("") };
}

pub fn count_call(name: &'static str) {
    CALLS.fetch_add(1, Relaxed);
    CALL.set(name);
}

/// Waiting for room in a queue is no round trip: it does not grow with the distance to the server.
pub fn count_wait(time: Duration, round_trip: bool) {
    if !entry::has_detour(entry::OBSERVED) {
        return;
    }
    ROUND_TRIPS.fetch_add(round_trip.into(), Relaxed);
    let mut records = RECORDS.lock();
    let next = records.len();
    let position = *records.entry(CALL.get()).or_insert(next);
    let Some([name @ .., count, nanoseconds]) =
        tally()[TALLY_TOTALS..].as_chunks::<TALLY_RECORD_WORDS>().0.get(position)
    else {
        return;
    };
    if position == next {
        let mut bytes = CALL.get().bytes();
        let words: [[u8; 8]; TALLY_NAME_WORDS] =
            std::array::from_fn(|_| std::array::from_fn(|_| bytes.next().unwrap_or(0)));
        name.iter().zip(words).for_each(|(word, bytes)| word.store(u64::from_ne_bytes(bytes), Relaxed));
    }
    count.fetch_add(1, Relaxed);
    nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
}

pub fn note_sent(outboxes: &[Outbox]) {
    if entry::has_detour(entry::OBSERVED) {
        SENT_BYTES.store(outboxes.iter().map(|outbox| outbox.sent_bytes).sum(), Relaxed);
    }
}

fn map_copy(path: &Path) -> io::Result<&'static Tally> {
    let mut file = std::fs::File::create_new(path)?;
    file.write_all(&Vec::from_iter(EARLY.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes())))?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping that is never unmapped, of a file that is that long and that only we change.
    Ok(unsafe { &*mm::mmap(std::ptr::null_mut(), size_of::<Tally>(), access, MapFlags::SHARED, &file, 0)?.cast() })
}

/// For a process that has connected. Moves the counts to where `run` finds them.
pub fn publish() {
    let Some(path) = outboard_pool::stats::tally_path() else { return };
    match map_copy(&path) {
        Ok(tally) => _ = MAPPED.set(tally),
        Err(error) => log::debug!("cannot keep statistics in {}: {error}", path.display()),
    }
}
