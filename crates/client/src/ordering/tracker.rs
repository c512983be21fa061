//! Each stream's unfinished work, and the decision whether a wait can be skipped.

use std::collections::VecDeque;

use outboard_base::{Map, Set};
use outboard_protocol::calls::{Completion, ContextId, LaterWaits, Payload, Properties, StreamId};

use crate::ordering::progress::Progress;
use crate::ordering::stream_set::{StreamKey, StreamSet};

/// A stream's calls are fenced in batches of this size, so that the client can tell how far ahead of the GPU it is.
const BATCH_BYTES: usize = 4 << 20;
/// How many batches a stream may run ahead of the GPU.
const MAX_BATCHES: usize = 12;
/// What a call counts, besides its payload: about what it takes to park the call in the worker.
const CALL_BYTES: usize = 1 << 10;

/// How a stream's work so far ends.
#[derive(Clone, Copy, Debug)]
pub enum Tail<F> {
    /// There is nothing to wait for.
    Idle,
    /// Work has been queued since the last fence, so a wait needs a new fence.
    Unfenced,
    /// All work is before this fence.
    Fenced(F),
}

/// What a wait has to do.
#[derive(Debug, PartialEq)]
pub enum WaitPlan {
    /// The program must wait for these streams. There may be none.
    Wait(Vec<StreamId>),
    /// The end of these streams could reveal nothing to the program. So the program need not wait, if a barrier makes
    /// all its later calls follow them.
    Barrier(Vec<StreamId>),
}

/// One stream's unfinished work.
struct Backlog<F> {
    tail: Tail<F>,
    /// Whether any of the work is more than an upload whose bytes have been taken.
    must_be_awaited: bool,
    /// Whether any of the work copies another device's memory.
    crosses_devices: bool,
    /// Whether any of the work is a kernel that could wait for a flag from the program.
    may_wait_for_host: bool,
    /// The size of the calls since the last batch ended.
    batch_bytes: usize,
    /// The fence after each batch, the oldest first.
    batches: VecDeque<F>,
}

impl<F> Backlog<F> {
    fn empty() -> Backlog<F> {
        Backlog {
            tail: Tail::Idle,
            must_be_awaited: false,
            crosses_devices: false,
            may_wait_for_host: false,
            batch_bytes: 0,
            batches: VecDeque::new(),
        }
    }
}

struct TrackedStream<F> {
    key: StreamKey,
    backlog: Backlog<F>,
    /// A stream that the program has destroyed is tracked until its work has finished.
    is_destroyed: bool,
}

/// The unfinished work of all streams.
pub struct WorkTracker<F> {
    streams: Map<StreamId, TrackedStream<F>>,
    /// The streams whose tail is not idle.
    busy: Set<StreamId>,
    /// For each context, a bit for each device whose memory its kernels or graphs may use.
    peers: Map<ContextId, u64>,
    is_shared: bool,
}

impl<F> Default for WorkTracker<F> {
    fn default() -> WorkTracker<F> {
        WorkTracker { streams: Map::default(), busy: Set::default(), peers: Map::default(), is_shared: false }
    }
}

impl<F: Progress> WorkTracker<F> {
    /// Starts to track a new stream.
    pub fn add_stream(&mut self, key: StreamKey) {
        self.streams.insert(key.id, TrackedStream { key, backlog: Backlog::empty(), is_destroyed: false });
    }

    /// Notes that the program has destroyed a stream, whose work has been fenced.
    pub fn destroy_stream(&mut self, id: StreamId) {
        if self.is_idle(id) {
            self.streams.remove(&id);
        } else if let Some(stream) = self.streams.get_mut(&id) {
            stream.is_destroyed = true;
            self.forget_finished();
        }
    }

    /// Forgets all streams of a context that has been destroyed.
    pub fn forget_context(&mut self, context: ContextId) {
        self.streams.retain(|_, stream| stream.key.context.id != context);
        self.peers.remove(&context);
        self.forget_finished();
    }

    /// Returns how many streams are tracked.
    pub fn stream_count(&self) -> usize {
        self.streams.len()
    }

    /// Returns a tracked stream's context and tail.
    pub fn tail_of(&self, id: StreamId) -> Option<(ContextId, Tail<F>)> {
        self.streams.get(&id).map(|stream| (stream.key.context.id, stream.backlog.tail))
    }

    /// Whether a stream is known to have nothing to wait for.
    pub fn is_idle(&self, id: StreamId) -> bool {
        !self.busy.contains(&id)
    }

    /// Whether another process can see this one's memory or events. No wait can then be skipped.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Notes that another process may see this one's memory or events from now on.
    pub fn note_sharing(&mut self) {
        self.is_shared = true;
    }

    /// Notes that a context's kernels or graphs may use the memory of some devices from now on.
    pub fn note_peer_access(&mut self, context: ContextId, peer_bits: u64) {
        *self.peers.entry(context).or_default() |= peer_bits;
    }

    /// Notes that a stream is about to copy another device's memory.
    pub fn note_peer_copy(&mut self, id: StreamId) {
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.backlog.crosses_devices = true;
        }
    }

    /// Notes that a stream has been sent a kernel that could wait for a flag from the program.
    pub fn note_wait_for_host(&mut self, id: StreamId) {
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.backlog.may_wait_for_host = true;
        }
    }

    /// Whether the work of a set of streams could be waiting for a flag from the program.
    ///
    /// Any stream may be waiting for the kernel that polls the flag, unless it holds nothing but uploads.
    pub fn may_wait_for_host(&mut self, set: StreamSet) -> bool {
        self.forget_finished();
        let mut all_busy = self.busy.iter().filter_map(|id| self.streams.get(id));
        all_busy.any(|stream| stream.backlog.may_wait_for_host)
            && self.busy_streams_in(set).any(|stream| stream.backlog.must_be_awaited)
    }

    /// Notes a call that has been sent to a stream. `call` is the call's ticket, which counts only if it is a fence.
    pub fn note_call(&mut self, id: StreamId, properties: &Properties, payload_bytes: usize, call: F) {
        let Some(in_stream) = properties.stream.filter(|it| it.later_waits != LaterWaits::Unaffected) else { return };
        let Some(TrackedStream { backlog, .. }) = self.streams.get_mut(&id) else { return };
        if let Tail::Idle = backlog.tail {
            self.busy.insert(id);
        }
        backlog.tail = match in_stream.completion {
            Completion::ReportedAtEnd => Tail::Fenced(call),
            Completion::ReportedAtStart | Completion::Unreported => Tail::Unfenced,
        };
        backlog.must_be_awaited |= in_stream.later_waits == LaterWaits::MustWait;
        backlog.batch_bytes += CALL_BYTES;
        // The rows of uploads are bounded apart, for all streams together.
        if properties.payload != Payload::Rows {
            backlog.batch_bytes += payload_bytes;
        }
    }

    /// Forgets the work that has finished.
    pub fn forget_finished(&mut self) {
        self.busy.retain(|id| {
            let Some(stream) = self.streams.get_mut(id) else { return false };
            let is_finished = matches!(stream.backlog.tail, Tail::Fenced(fence) if fence.is_done());
            if is_finished && stream.is_destroyed {
                self.streams.remove(id);
            } else if is_finished {
                stream.backlog = Backlog::empty();
            }
            !is_finished
        });
    }

    fn busy_streams_in(&self, set: StreamSet) -> impl Iterator<Item = &TrackedStream<F>> {
        let peers_of = |stream: &TrackedStream<F>| match stream.backlog.crosses_devices {
            true => u64::MAX,
            false => self.peers.get(&stream.key.context.id).copied().unwrap_or(0),
        };
        let busy = self.busy.iter().filter_map(|id| self.streams.get(id));
        busy.filter(move |stream| set.contains(&stream.key, || peers_of(stream)))
    }

    /// Returns the streams of a set that may have unfinished work.
    pub fn find_busy(&mut self, set: StreamSet) -> Vec<StreamId> {
        self.forget_finished();
        self.busy_streams_in(set).map(|stream| stream.key.id).collect()
    }

    /// Decides whether a wait for a set of streams can be skipped.
    ///
    /// It can if those streams, and all that they may be waiting for, hold nothing but uploads whose bytes have been
    /// taken. The end of such work brings no data, no output and no fault.
    pub fn plan_wait(&mut self, set: StreamSet) -> WaitPlan {
        let busy = self.find_busy(set);
        if busy.is_empty() || !self.may_skip_wait(set) { WaitPlan::Wait(busy) } else { WaitPlan::Barrier(busy) }
    }

    /// Whether a wait for a set of streams would be skipped after one more upload.
    pub fn would_skip_wait(&mut self, set: StreamSet) -> bool {
        self.forget_finished();
        self.may_skip_wait(set)
    }

    fn may_skip_wait(&self, set: StreamSet) -> bool {
        !self.is_shared && !self.busy_streams_in(set.with_dependencies()).any(|stream| stream.backlog.must_be_awaited)
    }

    /// Notes that a barrier has been sent after all work so far of some streams.
    pub fn note_barrier(&mut self, streams: &[StreamId]) {
        for id in streams {
            self.busy.remove(id);
            let Some(stream) = self.streams.get_mut(id) else { continue };
            // The batches stay, or a loop of uploads and waits would never be held back.
            stream.backlog.tail = Tail::Idle;
            if stream.is_destroyed {
                self.streams.remove(id);
            }
        }
    }

    /// Whether a stream has been sent a whole batch, which must now be fenced.
    pub fn has_full_batch(&self, id: StreamId) -> bool {
        self.streams.get(&id).is_some_and(|stream| stream.backlog.batch_bytes >= BATCH_BYTES)
    }

    /// Ends a stream's batch at a fence. Returns the fence to wait for, if the stream is too far ahead of the GPU.
    pub fn end_batch(&mut self, id: StreamId, fence: Option<F>) -> Option<F> {
        let backlog = &mut self.streams.get_mut(&id)?.backlog;
        backlog.batch_bytes = 0;
        backlog.batches.extend(fence);
        if backlog.batches.len() <= MAX_BATCHES {
            return None;
        }
        backlog.batches.pop_front().filter(|oldest| !oldest.is_done())
    }
}
