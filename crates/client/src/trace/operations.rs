//! The GPU work of driver calls, from when it is sent until its worker has timed it.
//!
//! An *operation* is one launch, copy or memset of the program. It may take several requests, each of which is timed.
//! Its record is made when the last of them is over.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use outboard_base::Map;
use outboard_pool::trace::{Record, Work, WorkKind};
use outboard_protocol::calls::{AnyId, ContextId, Mode, Request, Route, StreamId, Ticket, Timing, TimingOutcome};
use parking_lot::{Condvar, Mutex};

use crate::sys::os;
use crate::trace::listeners::Listener;
use crate::trace::{calls, file};

/// How long [`wait_for_all`] waits for work that is still running.
const PATIENCE: Duration = Duration::from_secs(2);

/// One launch, copy or memset.
pub struct Operation {
    stream: StreamId,
    is_for_profiler: bool,
    /// The record, whose span is that of the requests so far.
    work: Mutex<Work>,
    progress: Mutex<Progress>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    /// No request has run, and perhaps none will.
    NotRun,
    Timed,
    Lost,
}

/// Makes an operation the calling thread's for as long as it lives.
pub struct Entered {
    outer: Option<Arc<Operation>>,
}

/// The requests that are being timed.
#[derive(Default)]
struct Pending {
    /// Each request's operation and the time at which it was sent, by its session and ticket.
    requests: Map<(usize, Ticket), (Arc<Operation>, u64)>,
    /// When each stream's last timed request ended.
    stream_ends_ns: Map<StreamId, u64>,
}

static PENDING: LazyLock<Mutex<Pending>> = LazyLock::new(Mutex::default);
static REPORTED: Condvar = Condvar::new();
/// The records that a profiler has yet to take.
static FOR_PROFILER: Mutex<Vec<Work>> = Mutex::new(Vec::new());
static DROPPED_FOR_PROFILER: AtomicU64 = AtomicU64::new(0);

thread_local! {
    // It has no destructor, since programs call CUDA from exit handlers.
    static CURRENT: ManuallyDrop<Cell<Option<Arc<Operation>>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

/// Returns the number by which records know a context, a stream or another object.
pub fn number_of(id: impl Into<AnyId>) -> u32 {
    id.into().counter() as u32
}

/// Begins an operation of the calling thread, if somebody listens for its kind.
pub fn begin(kind: WorkKind, device: u32, context: ContextId, stream: StreamId) -> Option<Entered> {
    let listener = match kind {
        WorkKind::Kernel(_) | WorkKind::Graph { .. } => Listener::Kernels,
        WorkKind::Copy { .. } => Listener::Copies,
        WorkKind::Memset { .. } => Listener::Memsets,
    };
    if !listener.is_on() && !Listener::File.is_on() {
        return None;
    }
    let correlation = calls::note_work();
    let work =
        Work { kind, device, context: number_of(context), stream: number_of(stream), correlation, span_ns: 0..0 };
    let progress = Mutex::new(Progress::NotRun);
    Some(enter(Arc::new(Operation { stream, is_for_profiler: listener.is_on(), work: Mutex::new(work), progress })))
}

/// Makes an operation the calling thread's, as when another thread sends its rest.
pub fn enter(operation: Arc<Operation>) -> Entered {
    Entered { outer: CURRENT.with(|current| current.replace(Some(operation))) }
}

/// Returns the calling thread's operation.
pub fn current() -> Option<Arc<Operation>> {
    CURRENT.with(|current| {
        let operation = current.take();
        current.set(operation.clone());
        operation
    })
}

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.with(|current| current.set(self.outer.take()));
    }
}

impl Operation {
    /// Whether a request does the operation's own work, and is not one that prepares for it.
    pub fn includes(&self, route: &Route, request: &Request) -> bool {
        let is_of_kind = match self.work.lock().kind {
            WorkKind::Kernel(_) => matches!(request, Request::Launch(_)),
            WorkKind::Copy { .. } => {
                matches!(request, Request::Upload(_) | Request::Download(_) | Request::CopyMemory(_))
            }
            WorkKind::Memset { .. } | WorkKind::Graph { .. } => matches!(request, Request::Forwarded(_)),
        };
        is_of_kind && route.stream == Some(self.stream) && route.mode == Mode::Run
    }

    /// Notes that a part of the operation has no time, so that its record counts as dropped.
    pub fn lose(&self) {
        *self.progress.lock() = Progress::Lost;
    }

    fn add_span(&self, span_ns: Range<u64>) {
        let mut progress = self.progress.lock();
        let mut work = self.work.lock();
        work.span_ns.end = span_ns.end;
        if *progress == Progress::NotRun {
            *progress = Progress::Timed;
            work.span_ns.start = span_ns.start;
        }
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let work = self.work.get_mut();
        match self.progress.get_mut() {
            Progress::NotRun => {}
            Progress::Timed => {
                file::write(|| Record::Work(work.clone()));
                if self.is_for_profiler {
                    FOR_PROFILER.lock().push(work.clone());
                }
            }
            Progress::Lost => {
                file::count_dropped();
                DROPPED_FOR_PROFILER.fetch_add(self.is_for_profiler.into(), Relaxed);
            }
        }
    }
}

/// Notes a request of an operation that is about to be sent, and that its worker will time.
pub fn expect(session: usize, ticket: Ticket, operation: Arc<Operation>) {
    PENDING.lock().requests.insert((session, ticket), (operation, os::monotonic_ns()));
}

/// Takes the timings of one stream from a worker.
///
/// The worker knows this machine's clock only roughly. So the spans are shifted to lie between their calls and now, and
/// one after the other. Their lengths stay as measured.
pub fn take_timings(session: usize, timings: Vec<Timing>) {
    let end_of = |timing: &Timing| if let TimingOutcome::Ran(span) = &timing.outcome { span.end } else { 0 };
    let ahead_ns = timings.iter().map(end_of).max().unwrap_or(0).saturating_sub(os::monotonic_ns());
    let mut pending = PENDING.lock();
    for Timing { ticket, outcome } in timings {
        let Some((operation, sent_ns)) = pending.requests.remove(&(session, ticket)) else { continue };
        match outcome {
            TimingOutcome::Ran(span) => {
                let stream_end_ns = pending.stream_ends_ns.entry(operation.stream).or_default();
                let start_ns = span.start.saturating_sub(ahead_ns).max(sent_ns).max(*stream_end_ns);
                *stream_end_ns = start_ns.saturating_add(span.end.saturating_sub(span.start));
                operation.add_span(start_ns..*stream_end_ns);
            }
            TimingOutcome::Refused => {}
            TimingOutcome::Lost => operation.lose(),
        }
    }
    if pending.requests.is_empty() {
        pending.stream_ends_ns.retain(|_, end_ns| *end_ns > os::monotonic_ns());
    }
    drop(pending);
    file::flush();
    REPORTED.notify_all();
}

/// Waits a short while for the timings of all work so far. Work that takes longer counts as dropped.
pub fn wait_for_all() {
    let now_ns = os::monotonic_ns();
    let mut pending = PENDING.lock();
    let has_earlier = |pending: &mut Pending| pending.requests.values().any(|(_, sent_ns)| *sent_ns <= now_ns);
    REPORTED.wait_while_until(&mut pending, has_earlier, Instant::now() + PATIENCE);
    for (_, (operation, _)) in pending.requests.extract_if(|_, (_, sent_ns)| *sent_ns <= now_ns) {
        operation.lose();
    }
}

/// Takes the records that are ready for the profiler.
pub fn take_for_profiler() -> Vec<Work> {
    std::mem::take(&mut FOR_PROFILER.lock())
}

/// Counts records that the profiler had no buffer for.
pub fn count_dropped_for_profiler(count: u64) {
    DROPPED_FOR_PROFILER.fetch_add(count, Relaxed);
}

/// Returns how many of the profiler's records were dropped since the last time.
pub fn take_dropped_for_profiler() -> u64 {
    DROPPED_FOR_PROFILER.swap(0, Relaxed)
}
