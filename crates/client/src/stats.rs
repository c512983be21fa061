//! Counts for `outboard run --stats`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use outboard_pool::stats::{Report, Wait};
use parking_lot::Mutex;

use crate::entry;

static CALLS: AtomicU64 = AtomicU64::new(0);
static ROUND_TRIPS: AtomicU64 = AtomicU64::new(0);
pub static RECEIVED_BYTES: AtomicU64 = AtomicU64::new(0);
static WAITS: Mutex<BTreeMap<&str, (u64, Duration)>> = Mutex::new(BTreeMap::new());

thread_local! {
    static CALL: Cell<&'static str> = const { Cell::new("") };
}

pub fn count_call(name: &'static str) {
    CALLS.fetch_add(1, Relaxed);
    CALL.set(name);
}

/// Waiting for room in a queue is no round trip: it does not grow with the distance to the server.
pub fn count_wait(time: Duration, round_trip: bool) {
    if entry::has_detour(entry::OBSERVED) {
        ROUND_TRIPS.fetch_add(round_trip.into(), Relaxed);
        let mut waits = WAITS.lock();
        let (count, total) = waits.entry(CALL.get()).or_default();
        (*count, *total) = (*count + 1, *total + time);
    }
}

pub fn save(sent_bytes: u64) {
    let wait = |(call, &(count, time)): (&&str, &(u64, Duration))| Wait {
        call: call.to_string(),
        count,
        nanoseconds: time.as_nanos() as u64,
    };
    let (calls, round_trips, received_bytes) =
        (CALLS.load(Relaxed), ROUND_TRIPS.load(Relaxed), RECEIVED_BYTES.load(Relaxed));
    Report { calls, round_trips, sent_bytes, received_bytes, waits: WAITS.lock().iter().map(wait).collect() }.save();
}
