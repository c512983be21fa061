//! The part of the worker that owns the streams: it records markers, polls them, and reports what has finished.

use std::sync::atomic::AtomicU32;
use std::time::Instant;

use outboard_abi::cuda::*;
use outboard_base::{Map, Set};
use outboard_protocol::calls::{ContextId, Notice, StreamId, Ticket};

use super::flag::Flag;
use super::stream::{Load, Marker, Stream, StreamClass, UsedSlot};
use super::timers::Timers;
use super::window::Pacing;
use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver, EventHandle, StreamHandle};
use crate::hostmem::{GpuActivity, HostMemory};
use crate::objects::{Contexts, HostNodes};

/// A stream is marked after this many calls, so that room in it is noticed long before the GPU runs out of work.
const MARK_AFTER_CALLS: u32 = 128;
/// A stream is also marked after this much staging, so that the staging comes back.
const MARK_AFTER_STAGED_BYTES: usize = 1 << 20;
/// A wait for more calls than this is too long for a flag to matter.
const MAX_FLAGGED_CALLS: u32 = 8;
/// Keeps a list of tickets well inside a frame.
const TICKETS_PER_NOTICE: usize = 64 << 10;

/// What the tracker keeps for each context.
struct ContextState {
    /// Whether the legacy stream or a blocking stream had the last work.
    last_class: StreamClass,
    /// The events of markers that have been passed.
    spare_events: Vec<EventHandle>,
}

/// The session's streams, and how far the GPU has got in each.
pub struct Tracker {
    driver: &'static Driver,
    streams: Map<StreamId, Stream>,
    contexts: Map<ContextId, ContextState>,
    /// The streams that have markers.
    marked: Vec<StreamId>,
    /// The streams that have work after their last marker.
    unmarked: Vec<StreamId>,
    /// The fences that have arrived and have not been reported.
    open_fences: Set<Ticket>,
    /// The fences on streams that had nothing left to do, which the next report includes.
    done_fences: Vec<Ticket>,
    flag: Option<Flag>,
    /// Whether work has finished that may have printed, or written to a mirror.
    has_unsent_effects: bool,
    /// The events that time calls.
    pub timers: Timers,
}

// The table of streams.
impl Tracker {
    /// Starts with no streams.
    pub fn new(driver: &'static Driver) -> Tracker {
        Tracker {
            driver,
            streams: Map::default(),
            contexts: Map::default(),
            marked: Vec::new(),
            unmarked: Vec::new(),
            open_fences: Set::default(),
            done_fences: Vec::new(),
            flag: None,
            has_unsent_effects: false,
            timers: Timers::new(driver),
        }
    }

    /// Prepares for the streams of a new context.
    pub fn add_context(&mut self, context: ContextId) {
        self.contexts.insert(context, ContextState { last_class: StreamClass::Legacy, spare_events: Vec::new() });
    }

    /// Waits for the work of the current context, reports its fences and forgets its streams, as it is about to go.
    pub fn remove_context(
        &mut self,
        context: ContextId,
        contexts: &mut Contexts,
        host_memory: &mut HostMemory,
        client: &mut ClientLink,
    ) {
        let _ = self.driver.synchronize_context();
        self.report_everything(contexts, host_memory, client);
        self.streams.retain(|_, stream| stream.context != context);
        self.marked.retain(|id| self.streams.contains_key(id));
        self.unmarked.retain(|id| self.streams.contains_key(id));
        self.contexts.remove(&context);
        self.timers.remove_context(context);
    }

    /// Records a new stream.
    pub fn add_stream(&mut self, id: StreamId, handle: StreamHandle, context: ContextId, class: StreamClass) {
        self.streams.insert(id, Stream::new(handle, context, class));
    }

    /// Takes the handle of a stream that is about to be destroyed. The stream's work is still tracked to its end.
    pub fn remove_stream(
        &mut self,
        id: StreamId,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> CudaResult<StreamHandle> {
        self.mark_if_needed(id, contexts, client)?;
        let stream = self.stream_mut(id)?;
        let handle = std::mem::replace(&mut stream.handle, StreamHandle::NULL);
        if stream.markers.is_empty() {
            self.streams.remove(&id);
        }
        Ok(handle)
    }

    /// Returns a stream.
    #[inline]
    pub fn stream(&self, id: StreamId) -> CudaResult<&Stream> {
        self.streams.get(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns a stream, to change it.
    #[inline]
    pub fn stream_mut(&mut self, id: StreamId) -> CudaResult<&mut Stream> {
        self.streams.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns the streams that have calls in the driver.
    pub fn busy_streams(&self) -> impl Iterator<Item = (StreamId, &Stream)> {
        self.streams.iter().filter(|(_, stream)| stream.in_driver.calls > 0).map(|(id, stream)| (*id, stream))
    }

    /// Whether any work or fence has not been reported as finished.
    pub fn is_busy(&self) -> bool {
        !(self.marked.is_empty() && self.unmarked.is_empty() && self.done_fences.is_empty())
    }

    /// Whether the work in the driver may come to a graph's host node.
    pub fn may_reach_host_node(&self, host_nodes: &HostNodes) -> bool {
        host_nodes.any_created() && self.busy_streams().any(|(_, stream)| stream.has_host_nodes)
    }

    /// As [`Tracker::is_busy`], for the layers below.
    pub fn gpu_activity(&self) -> GpuActivity {
        if self.is_busy() { GpuActivity::Busy } else { GpuActivity::Idle }
    }

    /// Whether work in the driver may be touching device memory.
    pub fn is_using_gpu(&self, host_nodes: &HostNodes) -> bool {
        // The client lets nothing into the driver behind a graph with host nodes, so a second busy stream is running.
        self.is_busy() && !(host_nodes.is_graph_stopped() && self.busy_streams().count() == 1)
    }
}

// Putting markers into streams.
impl Tracker {
    /// Counts work that is about to go into a stream, and first records the markers that are due.
    pub fn begin_work(
        &mut self,
        id: StreamId,
        load: Load,
        pacing: Pacing,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> CudaResult {
        let stream = self.stream(id)?;
        let context = stream.context;
        let class = stream.class;
        let is_due = is_marker_due(stream, pacing);
        // A marker is work too, and is ordered with the legacy stream like any other. So each side is marked before
        // the other side's work goes in, or the marker would wait for work that came after what it marks.
        if let Some(counterpart) = class.counterpart() {
            let state = self.contexts.get_mut(&context).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
            if state.last_class != class {
                state.last_class = class;
                self.mark_class(context, counterpart, contexts, client)?;
            }
        }
        if is_due {
            self.mark(id, contexts, client)?;
        }
        let stream = self.stream_mut(id)?;
        let is_first_since_marker = stream.unmarked.load.calls == 0;
        stream.add_load(load);
        if is_first_since_marker {
            self.unmarked.push(id);
        }
        Ok(())
    }

    /// Ends the timing of a call that has just gone into a stream, if the call is being timed.
    #[inline]
    pub fn stop_timer(&mut self, id: StreamId, client: &mut ClientLink) {
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.unmarked.timers.extend(self.timers.stop(stream.handle, client));
        }
    }

    /// Makes a stream wait explicitly for the work that it follows implicitly, all of which has been marked.
    ///
    /// Driver 580 reads the pinned source of a small copy at the call if its stream is idle, though the legacy stream
    /// may yet write that source. Managed memory is pinned memory here, and on a local GPU its copies are ordered.
    pub fn enforce_implicit_order(&self, id: StreamId) -> CudaResult {
        let stream = self.stream(id)?;
        let Some(counterpart) = stream.class.counterpart() else { return Ok(()) };
        for other in self.marked.iter().filter_map(|other| self.streams.get(other)) {
            if other.context == stream.context
                && other.class == counterpart
                && let Some(event) = other.markers.back().and_then(|marker| marker.event)
            {
                self.driver.wait_for_event(stream.handle, event)?;
            }
        }
        Ok(())
    }

    /// Marks every stream that has work after its last marker.
    pub fn mark_all(&mut self, contexts: &mut Contexts, client: &mut ClientLink) {
        while let Some(id) = self.unmarked.pop() {
            let _ = self.mark(id, contexts, client);
        }
    }

    /// Marks the streams of one class in a context that have work after their last marker.
    fn mark_class(
        &mut self,
        context: ContextId,
        class: StreamClass,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> CudaResult {
        for id in self.unmarked.clone() {
            let stream = self.stream(id)?;
            if stream.context == context && stream.class == class {
                self.mark(id, contexts, client)?;
            }
        }
        Ok(())
    }

    fn mark_if_needed(&mut self, id: StreamId, contexts: &mut Contexts, client: &mut ClientLink) -> CudaResult {
        if self.stream(id)?.unmarked.load.calls > 0 {
            self.mark(id, contexts, client)?;
        }
        Ok(())
    }

    /// Records a marker after a stream's work.
    fn mark(&mut self, id: StreamId, contexts: &mut Contexts, client: &mut ClientLink) -> CudaResult {
        let event = self.record_marker_event(id, contexts, client)?;
        self.push_marker(id, event)
    }

    /// Records an event in a stream. If the driver refuses, this poisons the context and returns `None`.
    ///
    /// A marker with no event counts as passed, so that whoever waits for it learns of the failure.
    fn record_marker_event(
        &mut self,
        id: StreamId,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> CudaResult<Option<EventHandle>> {
        let &Stream { context, handle, .. } = self.stream(id)?;
        contexts.enter(context)?;
        let state = self.contexts.get_mut(&context).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        let mut record = || {
            let event = match state.spare_events.pop() {
                Some(spare) => spare,
                None => self.driver.create_untimed_event()?,
            };
            self.driver.record_event(event, handle)?;
            Ok(event)
        };
        match record() {
            Ok(event) => Ok(Some(event)),
            Err(error) => {
                contexts.poison(context, error, None, client);
                Ok(None)
            }
        }
    }

    fn push_marker(&mut self, id: StreamId, event: Option<EventHandle>) -> CudaResult {
        self.unmarked.retain(|other| *other != id);
        let stream = self.stream_mut(id)?;
        stream.markers.push_back(Marker {
            event,
            context: stream.context,
            batch: std::mem::take(&mut stream.unmarked),
            recorded_at: Instant::now(),
            calls_ahead: stream.in_driver.calls,
        });
        if stream.markers.len() == 1 {
            self.marked.push(id);
        }
        Ok(())
    }

    /// Gives the flag's marker an event instead. This must come before any other call of the client, which might begin
    /// a capture or destroy the stream.
    #[inline]
    pub fn replace_flag(&mut self, contexts: &mut Contexts, client: &mut ClientLink) {
        let Some(flag) = self.flag.take() else { return };
        let event = self.record_marker_event(flag.stream, contexts, client).unwrap_or(None);
        if let Some(marker) = self.streams.get_mut(&flag.stream).and_then(|stream| stream.markers.front_mut()) {
            marker.event = event;
        }
    }

    /// Returns the word of the flag, if there is a flag. The word is zero until the flag is raised.
    pub fn flag_word<'a>(&self, host_memory: &'a HostMemory) -> Option<&'a AtomicU32> {
        self.flag.as_ref()?.word(host_memory)
    }
}

// Fences.
impl Tracker {
    /// Notes a fence that has arrived. It is open until it is reported, even while it is parked.
    pub fn open_fence(&mut self, ticket: Ticket) {
        self.open_fences.insert(ticket);
    }

    /// Whether a fence has arrived and has not been reported.
    pub fn is_fence_open(&self, ticket: Ticket) -> bool {
        self.open_fences.contains(&ticket)
    }

    /// Whether the client may be waiting for a fence.
    pub fn has_open_fences(&self) -> bool {
        !self.open_fences.is_empty()
    }

    /// Has `ticket` reported once a stream has finished its work so far.
    pub fn fence(
        &mut self,
        id: StreamId,
        ticket: Ticket,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> CudaResult {
        self.mark_if_needed(id, contexts, client)?;
        match self.stream_mut(id)?.markers.back_mut() {
            Some(marker) => marker.batch.fences.push(ticket),
            None => self.done_fences.push(ticket),
        }
        Ok(())
    }

    /// As [`Tracker::fence`], for a fence that the program is likely to be waiting for. A short wait gets a flag.
    pub fn awaited_fence(
        &mut self,
        id: StreamId,
        ticket: Ticket,
        contexts: &mut Contexts,
        host_memory: &mut HostMemory,
        client: &mut ClientLink,
    ) -> CudaResult {
        let driver = self.driver;
        let stream = self.stream_mut(id)?;
        let is_short = stream.markers.is_empty() && (1..=MAX_FLAGGED_CALLS).contains(&stream.unmarked.load.calls);
        // Only a wait for an event makes the driver flush what kernels have printed.
        if is_short
            && !client.kernels_may_print()
            && let Ok(flag) = Flag::put_into(driver, id, stream, contexts, host_memory)
        {
            self.flag = Some(flag);
            self.push_marker(id, None)?;
        }
        self.fence(id, ticket, contexts, client)
    }

    /// Sees that a fence whose call has failed is still reported: after its stream's earlier work, or else at once.
    pub fn fence_after_failure(
        &mut self,
        stream: Option<StreamId>,
        ticket: Ticket,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) {
        if let Some(stream) = stream
            && self.fence(stream, ticket, contexts, client).is_ok()
        {
            return;
        }
        self.open_fences.remove(&ticket);
        client.send(&Notice::Done { tickets: vec![ticket] }, &[]);
    }
}

// Polling markers, and reporting.
impl Tracker {
    /// Tells the client of all that has finished. Returns whether anything had.
    pub fn report_progress(
        &mut self,
        contexts: &mut Contexts,
        host_memory: &mut HostMemory,
        client: &mut ClientLink,
    ) -> bool {
        if self.marked.is_empty() && self.done_fences.is_empty() {
            return false;
        }
        let mut fences = std::mem::take(&mut self.done_fences);
        let markers = self.take_passed_markers(contexts, host_memory, client);
        let has_progressed = !markers.is_empty() || !fences.is_empty();
        for marker in markers {
            self.finish_batch(marker, &mut fences, contexts, host_memory, client);
        }
        if !fences.is_empty() {
            self.send_effects(host_memory, client);
        }
        for tickets in fences.chunks(TICKETS_PER_NOTICE) {
            for ticket in tickets {
                self.open_fences.remove(ticket);
            }
            client.send(&Notice::Done { tickets: tickets.to_vec() }, &[]);
        }
        has_progressed
    }

    /// Sends all that the client may rely on once it hears of progress which no marker shows, as from a query.
    pub fn report_everything(
        &mut self,
        contexts: &mut Contexts,
        host_memory: &mut HostMemory,
        client: &mut ClientLink,
    ) {
        self.report_progress(contexts, host_memory, client);
        self.has_unsent_effects = true;
        self.send_effects(host_memory, client);
    }

    /// Takes the markers that the GPU has passed.
    ///
    /// It looks until nothing is new, because a stream that was seen to finish may have waited for one that was looked
    /// at before.
    fn take_passed_markers(
        &mut self,
        contexts: &mut Contexts,
        host_memory: &HostMemory,
        client: &mut ClientLink,
    ) -> Vec<Marker> {
        let mut passed = Vec::new();
        loop {
            let passed_before = passed.len();
            let mut marked = std::mem::take(&mut self.marked);
            let is_only_stream = marked.len() == 1;
            marked.retain(|id| {
                while let Some(marker) = self.take_passed_marker(*id, contexts, host_memory, client) {
                    passed.push(marker);
                }
                let Some(stream) = self.streams.get(id) else { return false };
                let has_markers = !stream.markers.is_empty();
                if !has_markers && stream.handle.is_null() {
                    self.streams.remove(id);
                }
                has_markers
            });
            self.marked = marked;
            if passed.len() == passed_before || is_only_stream {
                return passed;
            }
        }
    }

    /// Takes a stream's first marker, if the GPU has passed it.
    fn take_passed_marker(
        &mut self,
        id: StreamId,
        contexts: &mut Contexts,
        host_memory: &HostMemory,
        client: &mut ClientLink,
    ) -> Option<Marker> {
        if let Some(flag) = self.flag.as_ref().filter(|flag| flag.stream == id) {
            if flag.is_raised(host_memory) {
                self.flag = None;
            } else if flag.is_late() {
                self.replace_flag(contexts, client);
            } else {
                return None;
            }
        }
        let stream = self.streams.get_mut(&id)?;
        if let Some(event) = stream.markers.front()?.event {
            match contexts.enter(stream.context).and_then(|()| self.driver.is_event_done(event)) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => contexts.poison(stream.context, error, None, client),
            }
        }
        let marker = stream.markers.pop_front()?;
        stream.in_driver -= marker.batch.load;
        stream.has_host_nodes &= stream.in_driver.calls > 0;
        stream.last_progress = Instant::now();
        stream.windows.observe(marker.calls_ahead, stream.last_progress - marker.recorded_at);
        Some(marker)
    }

    /// Sends the downloads before a marker that has been passed, frees its staging, and adds its fences to `fences`.
    fn finish_batch(
        &mut self,
        marker: Marker,
        fences: &mut Vec<Ticket>,
        contexts: &mut Contexts,
        host_memory: &mut HostMemory,
        client: &mut ClientLink,
    ) {
        let Marker { event, context, batch, .. } = marker;
        let Ok(has_failed) = contexts.get(context).map(|context| context.failure.is_some()) else { return };
        if batch.load.calls_with_effects > 0 && !has_failed {
            if client.kernels_may_print()
                && let Some(event) = event
            {
                // This returns at once. A wait, unlike a query, makes the driver flush what kernels have printed.
                let _ = self.driver.synchronize_event(event);
            }
            self.has_unsent_effects = true;
        }
        if !batch.timers.is_empty() && contexts.enter(context).is_ok() {
            self.timers.report(context, batch.timers, client);
        }
        if let Ok(pool) = host_memory.staging.pool_mut(context) {
            for UsedSlot { slot, download } in batch.slots {
                if let Some(ticket) = download
                    && !has_failed
                {
                    client.send(&Notice::DownloadedRows { ticket }, pool.bytes(&slot));
                }
                pool.give_back(slot);
            }
        }
        if let Some(event) = event
            && let Some(state) = self.contexts.get_mut(&context)
        {
            state.spare_events.push(event);
        }
        fences.extend(batch.fences);
    }

    /// Sends what finished kernels have left for the host: their output, and their stores to mirrors.
    fn send_effects(&mut self, host_memory: &mut HostMemory, client: &mut ClientLink) {
        if !std::mem::take(&mut self.has_unsent_effects) {
            return;
        }
        if client.kernels_may_print() {
            client.forward_kernel_output();
        }
        host_memory.mirrors.send_all_changes(client);
        client.gate.await_refresh();
    }
}

/// Whether a stream has so much work after its last marker that it needs another.
fn is_marker_due(stream: &Stream, pacing: Pacing) -> bool {
    let load = &stream.unmarked.load;
    let fills_quarter_window = pacing != Pacing::Unpaced && load.calls >= (stream.windows.calls(pacing) / 4).max(1);
    load.calls >= MARK_AFTER_CALLS || load.staged_bytes >= MARK_AFTER_STAGED_BYTES || fills_quarter_window
}
