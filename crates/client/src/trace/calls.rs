//! The driver call that each thread is in, to which its work and its waits belong.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use outboard_pool::trace::Record;

use crate::sys::os;
use crate::trace::file;

/// A driver call that is being traced.
#[derive(Clone, Copy)]
pub struct Call {
    /// The number that ties the call's work to the call.
    pub correlation: u32,
    has_work: bool,
    has_waited: bool,
}

thread_local! {
    static CURRENT: Cell<Option<Call>> = const { Cell::new(None) };
}

/// Begins a call and returns its number, unless the thread is inside one. Calls from a callback are not traced.
pub fn begin() -> Option<u32> {
    static LAST: AtomicU32 = AtomicU32::new(0);
    if CURRENT.get().is_some() {
        return None;
    }
    let correlation = LAST.fetch_add(1, Relaxed).wrapping_add(1);
    CURRENT.set(Some(Call { correlation, has_work: false, has_waited: false }));
    Some(correlation)
}

/// Records the thread's call, which has returned, if it has given the GPU work or has waited. Returns whether it has.
pub fn record(name: &str, span_ns: &Range<u64>) -> bool {
    let Some(call) = CURRENT.get().filter(|call| call.has_work || call.has_waited) else { return false };
    let correlation = call.has_work.then_some(call.correlation);
    file::write(|| Record::Call { name: name.into(), thread: os::thread_id(), correlation, span_ns: span_ns.clone() });
    if call.has_waited {
        file::flush();
    }
    true
}

/// Ends the call that [`begin`] has begun.
pub fn end() {
    CURRENT.set(None);
}

/// Notes that the thread's call gives the GPU work. Returns the call's number, or zero outside a traced call.
pub fn note_work() -> u32 {
    CURRENT.set(CURRENT.get().map(|call| Call { has_work: true, ..call }));
    CURRENT.get().map_or(0, |call| call.correlation)
}

/// Records a wait that has just ended.
pub fn note_wait(time: Duration, is_round_trip: bool) {
    CURRENT.set(CURRENT.get().map(|call| Call { has_waited: true, ..call }));
    let end_ns = os::monotonic_ns();
    let span_ns = end_ns.saturating_sub(time.as_nanos() as u64)..end_ns;
    file::write(|| Record::Wait { thread: os::thread_id(), is_round_trip, span_ns });
}
