//! Learns what the GPU has finished, from marker events that the worker records in each stream, and tells the client.

use std::ops::{AddAssign, SubAssign};
use std::time::Instant;

use outboard_abi::cuda::*;
use outboard_base::Set;
use outboard_protocol::calls::{Declaration, Notice, QueryResult, Ticket};

use crate::flag::Flag;
use crate::id::Id;
use crate::staging::Slot;
use crate::stream::Class;
use crate::worker::{Outcome, Worker};

/// A stream is marked this often, so that room in it is noticed long before the GPU runs dry.
const MARK_EVERY: Load = Load { calls: 128, writers: 0, staged_bytes: 1 << 20 };
/// A wait for more calls than this is too long for a flag to matter.
const FLAGGED_CALLS: u32 = 8;
/// Keeps a list of tickets well inside a frame.
const TICKETS_PER_NOTICE: usize = 64 << 10;

/// An amount of work in the driver.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub calls: u32,
    /// Calls that may write a mirror.
    pub writers: u32,
    pub staged_bytes: usize,
}

impl Load {
    pub fn reaches(&self, bound: &Load) -> bool {
        self.calls >= bound.calls || self.staged_bytes >= bound.staged_bytes
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, more: Load) {
        self.calls += more.calls;
        self.writers += more.writers;
        self.staged_bytes += more.staged_bytes;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, less: Load) {
        self.calls -= less.calls;
        self.writers -= less.writers;
        self.staged_bytes -= less.staged_bytes;
    }
}

/// A run of a stream's work, and what is to be done when the GPU has passed it.
#[derive(Default)]
pub struct Stretch {
    pub load: Load,
    pub tickets: Vec<Ticket>,
    /// Staging in use, with the ticket of the download that it receives, if any.
    pub slots: Vec<(Slot, Option<Ticket>)>,
}

pub struct Marker {
    event: CUevent,
    context: Id,
    stretch: Stretch,
    /// When it was recorded, and behind how many calls.
    recorded: (Instant, u32),
}

#[derive(Default)]
pub struct Progress {
    /// Fences that have arrived and are not done.
    pub open: Set<Ticket>,
    /// Streams with markers.
    marked: Vec<Id>,
    /// Streams with work after their last marker.
    unmarked: Vec<Id>,
    /// Fences on streams that had nothing left to do.
    passed: Vec<Ticket>,
    flag: Option<Flag>,
}

impl Progress {
    pub fn is_busy(&self) -> bool {
        !(self.marked.is_empty() && self.unmarked.is_empty() && self.passed.is_empty())
    }

    pub fn has_raised_flag(&self) -> bool {
        self.flag.as_ref().is_some_and(Flag::is_raised)
    }
}

impl Worker {
    /// Accounts for work that is about to go into a stream.
    pub fn begin_work(&mut self, id: Id, load: Load) -> Outcome {
        let stream = self.streams.get(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let (context, class) = (stream.context, stream.class);
        let due = stream.unmarked.load.reaches(&MARK_EVERY) || self.gate.wants_marker(stream);
        // A marker is work too, and is ordered with the legacy stream like any other. So each side is marked before
        // the other side's work goes in, or the marker would wait for work that came after what it marks.
        if class != Class::NonBlocking && std::mem::replace(&mut self.context(context)?.last_class, class) != class {
            for other in self.progress.unmarked.clone() {
                let other_side = self.stream(other)?;
                if other_side.context == context && ![class, Class::NonBlocking].contains(&other_side.class) {
                    self.mark(other)?;
                }
            }
        }
        if due {
            self.mark(id)?;
        }
        let stream = self.stream(id)?;
        let first = stream.unmarked.load.calls == 0;
        stream.unmarked.load += load;
        stream.in_driver += load;
        if first {
            self.progress.unmarked.push(id);
        }
        Ok(())
    }

    /// Makes a stream wait for the work that it follows implicitly, all of which has been marked.
    ///
    /// Driver 580 reads the pinned source of a small copy at the call if its stream is idle, though the legacy stream may
    /// yet write it. Managed memory is pinned memory here, and on a local GPU its copies are ordered.
    pub fn follow_implicit_order(&mut self, id: Id) -> Outcome {
        let stream = self.streams.get(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let leaders = match stream.class {
            Class::Legacy => Class::Blocking,
            Class::Blocking => Class::Legacy,
            Class::NonBlocking => return Ok(()),
        };
        let busy = self.progress.marked.iter().filter_map(|other| self.streams.get(other));
        let leading = busy.filter(|other| other.context == stream.context && other.class == leaders);
        for marker in leading.filter_map(|other| other.markers.back()).filter(|marker| !marker.event.is_null()) {
            cu!(self.driver, cuStreamWaitEvent(stream.raw, marker.event, CU_EVENT_WAIT_DEFAULT))?;
        }
        Ok(())
    }

    /// Records a marker after a stream's work.
    pub fn mark(&mut self, id: Id) -> Outcome {
        let event = self.record_marker_event(id)?;
        self.push_marker(id, event)
    }

    fn record_marker_event(&mut self, id: Id) -> Outcome<CUevent> {
        let stream = self.stream(id)?;
        let (context, raw) = (stream.context, stream.raw);
        self.enter(context)?;
        let spare = self.context(context)?.spare_events.pop();
        let event = spare.map_or_else(|| made!(self.driver, cuEventCreate(_, CU_EVENT_DISABLE_TIMING)), Ok);
        let event = event.and_then(|event| cu!(self.driver, cuEventRecord(event, raw)).map(|()| event));
        // Without an event the stretch counts as passed, so that whoever waits for it learns of the failure.
        Ok(event.inspect_err(|error| self.poison(context, *error, None)).unwrap_or_default())
    }

    fn push_marker(&mut self, id: Id, event: CUevent) -> Outcome {
        self.progress.unmarked.retain(|other| *other != id);
        let stream = self.stream(id)?;
        let (context, stretch) = (stream.context, std::mem::take(&mut stream.unmarked));
        stream.markers.push_back(Marker {
            event,
            context,
            stretch,
            recorded: (Instant::now(), stream.in_driver.calls),
        });
        if stream.markers.len() == 1 {
            self.progress.marked.push(id);
        }
        Ok(())
    }

    /// Gives the flag's marker its event instead. This must come before any other call, which might begin a capture or
    /// destroy the stream.
    pub fn replace_flag(&mut self) {
        let Some(Flag { stream: id, .. }) = self.progress.flag.take() else { return };
        let event = self.record_marker_event(id).unwrap_or_default();
        if let Some(marker) = self.streams.get_mut(&id).and_then(|stream| stream.markers.front_mut()) {
            marker.event = event;
        }
    }

    pub fn mark_all(&mut self) {
        while let Some(&id) = self.progress.unmarked.last() {
            let _ = self.mark(id);
        }
    }

    /// A fence that the program is likely to be waiting for.
    pub fn fence(&mut self, id: Id, ticket: Ticket) -> Outcome {
        let stream = self.stream(id)?;
        let short = stream.markers.is_empty() && (1..=FLAGGED_CALLS).contains(&stream.unmarked.load.calls);
        if short
            && !self.output.expected
            && let Ok(flag) = self.plant_flag(id)
        {
            self.progress.flag = Some(flag);
            self.push_marker(id, std::ptr::null_mut())?;
        }
        self.fence_at_leisure(id, ticket)
    }

    /// Has the client told of `ticket` once the stream has done its work so far.
    pub fn fence_at_leisure(&mut self, id: Id, ticket: Ticket) -> Outcome {
        if self.stream(id)?.unmarked.load.calls > 0 {
            self.mark(id)?;
        }
        match self.stream(id)?.markers.back_mut() {
            Some(marker) => marker.stretch.tickets.push(ticket),
            None => self.progress.passed.push(ticket),
        }
        Ok(())
    }

    /// Takes the markers that the GPU has passed. It looks until nothing is new, because a stream that was seen to
    /// finish may have waited for one that was looked at before.
    fn passed_markers(&mut self) -> Vec<Marker> {
        let mut passed = Vec::new();
        loop {
            let (before, streams) = (passed.len(), self.progress.marked.len());
            let mut marked = std::mem::take(&mut self.progress.marked);
            marked.retain(|id| {
                passed.extend(std::iter::from_fn(|| self.take_passed_marker(*id)));
                let left = self.streams.get(id).is_some_and(|stream| !stream.markers.is_empty());
                if !left && self.streams.get(id).is_some_and(|stream| stream.raw.is_null()) {
                    self.streams.remove(id);
                }
                left
            });
            self.progress.marked = marked;
            if passed.len() == before || streams == 1 {
                return passed;
            }
        }
    }

    fn take_passed_marker(&mut self, id: Id) -> Option<Marker> {
        match self.progress.flag.as_ref().filter(|flag| flag.stream == id) {
            Some(flag) if flag.is_raised() => self.progress.flag = None,
            Some(flag) if flag.is_trusted() => return None,
            Some(_) => self.replace_flag(),
            None => {}
        }
        let &Marker { event, context, .. } = self.streams.get(&id)?.markers.front()?;
        if !event.is_null() {
            match self.enter(context).and_then(|()| cu!(self.driver, cuEventQuery(event))) {
                Ok(()) => {}
                Err(CUDA_ERROR_NOT_READY) => return None,
                Err(error) => self.poison(context, error, None),
            }
        }
        let stream = self.streams.get_mut(&id)?;
        let marker = stream.markers.pop_front()?;
        stream.in_driver -= marker.stretch.load;
        stream.progressed = Instant::now();
        stream.window.observe(marker.recorded.1, stream.progressed - marker.recorded.0);
        Some(marker)
    }

    /// Tells the client of all that has finished. Returns whether anything had.
    pub fn report_progress(&mut self) -> bool {
        if self.progress.marked.is_empty() && self.progress.passed.is_empty() {
            return false;
        }
        let mut tickets = std::mem::take(&mut self.progress.passed);
        let markers = self.passed_markers();
        let any = !markers.is_empty() || !tickets.is_empty();
        for Marker { event, context, stretch, .. } in markers {
            let Some(owner) = self.contexts.get_mut(&context) else { continue };
            if stretch.load.writers > 0 && owner.failure.is_none() {
                // Returns at once. A wait, unlike a query, makes the driver flush what kernels printed.
                let _ = self.output.expected.then(|| cu!(self.driver, cuEventSynchronize(event)));
                self.host.touched = true;
            }
            for (slot, download) in stretch.slots {
                if let Some(ticket) = download.filter(|_| owner.failure.is_none()) {
                    self.outbox.send(&Notice::DownloadedRows { ticket }, slot.bytes());
                }
                owner.staging.give_back(slot);
            }
            owner.spare_events.extend((!event.is_null()).then_some(event));
            tickets.extend(stretch.tickets);
        }
        if !tickets.is_empty() {
            self.report_effects();
        }
        for tickets in tickets.chunks(TICKETS_PER_NOTICE) {
            tickets.iter().for_each(|ticket| _ = self.progress.open.remove(ticket));
            self.outbox.send(&Notice::Done { tickets: tickets.to_vec() }, &[]);
        }
        any
    }

    /// Sends what finished kernels have left for the host: their output, and their stores to mirrors.
    fn report_effects(&mut self) {
        if std::mem::take(&mut self.host.touched) {
            if self.output.expected {
                self.output.forward(&mut self.outbox);
            }
            self.host.send_changes(usize::MAX, &mut self.outbox);
        }
    }

    /// Reports all that the client may rely on, once it hears of progress that no marker shows.
    pub fn report_all(&mut self) {
        self.report_progress();
        self.host.touched = true;
        self.report_effects();
    }

    pub fn answer_query<R: Declaration<Answer = QueryResult>>(&mut self, query: Outcome) -> Outcome {
        match query {
            Ok(()) => self.report_all(),
            Err(CUDA_ERROR_NOT_READY) => {}
            Err(error) => return Err(error),
        }
        self.answer::<R>(QueryResult { is_done: query.is_ok() })
    }

    /// Reports all of a context's fences as done, for when it is about to go.
    pub fn retire_streams(&mut self, context: Id) {
        let _ = cu!(self.driver, cuCtxSynchronize());
        self.report_all();
        self.streams.retain(|_, stream| stream.context != context);
        self.progress.marked.retain(|id| self.streams.contains_key(id));
        self.progress.unmarked.retain(|id| self.streams.contains_key(id));
    }
}
