//! What work is unfinished, and waiting for it. A wait for nothing but uploads could reveal nothing to the program, so
//! it is not waited for here: it becomes a barrier in the worker.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use outboard_base::Set;
use outboard_protocol::calls::{Completion, LaterWaits, Payload, Properties};

use crate::client::State;
use crate::context::named;
use crate::device::Device;
use crate::prelude::*;
use crate::session::{self, Fence};
use crate::stream::{Lane, Role};

/// A stream may run ahead of the GPU by this many stretches of this many bytes. A call counts at least what it takes to
/// park it. The data of uploads is counted apart, for all streams together.
const STRETCH_BYTES: usize = 4 << 20;
const MAX_STRETCHES: usize = 12;
const CALL_BYTES: usize = 1 << 10;

/// Stands for every address, for work that may write any.
pub const ANYWHERE: Range<u64> = 0..u64::MAX;

#[derive(Clone, Copy, Default)]
enum Tail {
    #[default]
    Idle,
    /// Work has been queued since the last fence.
    Open,
    Fenced(Ticket),
}

/// A stream's unfinished work.
#[derive(Default)]
pub struct Backlog {
    tail: Tail,
    /// Whether any is more than an upload whose bytes have been taken.
    computes: bool,
    /// Whether any copies another device's memory.
    pub crosses_devices: bool,
    stretch_bytes: usize,
    stretches: VecDeque<Ticket>,
}

type Cleanup = Box<dyn FnOnce(&mut Client) -> Outcome + Send>;

#[derive(Default)]
pub struct Order {
    /// Streams that are not known to be idle.
    busy: Set<Id>,
    /// Unfinished work whose end the program could notice, and the host addresses that it may write.
    outstanding: Vec<(Ticket, Range<u64>)>,
    /// The fence after each call at which the worker holds a stream back.
    holds: Vec<Ticket>,
    /// What is to be done once some fences are.
    cleanups: Vec<(Vec<Ticket>, Cleanup)>,
    /// Whether another process can see this one's memory or events.
    pub shares: bool,
    /// Whether the program has asked that blocking copies and memsets really finish before they return.
    pub strict: bool,
}

impl Order {
    pub fn has_outstanding(&mut self) -> bool {
        self.outstanding.retain(|(ticket, _)| !ticket.is_done());
        !self.outstanding.is_empty()
    }

    /// Whether the worker may be holding a stream's calls back for as long as the program likes. A caller must then not
    /// wait for a call to be made, as the program may be waiting for that caller.
    pub fn has_gates(&mut self) -> bool {
        self.holds.retain(|ticket| !ticket.is_done());
        !self.holds.is_empty()
    }

    pub fn add_outstanding(&mut self, ticket: Ticket, writes: Range<u64>) {
        if self.outstanding.len() == self.outstanding.capacity() && self.has_outstanding() {
            self.outstanding.reserve(self.outstanding.len());
        }
        self.outstanding.push((ticket, writes));
    }

    /// The unfinished work that may write some of `range`, with all that each may write.
    pub fn writers(&mut self, range: &Range<u64>) -> impl Iterator<Item = &(Ticket, Range<u64>)> {
        self.has_outstanding();
        self.outstanding.iter().filter(|(_, writes)| writes.start < range.end && range.start < writes.end)
    }
}

#[derive(Clone, Copy)]
pub enum Scope {
    /// For the legacy stream, also the streams that are ordered with it.
    Stream(Lane),
    /// All that a new call in a stream would follow: for a blocking stream, also the legacy stream.
    BeforeNext(Lane),
    Context(&'static Context),
    /// All that may be using a device's memory, on its peers too.
    Memory(&'static Device),
    Session(&'static Session),
}

impl Scope {
    fn covers(&self, id: Id, stream: &crate::stream::Stream) -> bool {
        match self {
            Scope::Stream(lane) => {
                id == lane.id || (lane.is_legacy && stream.context.id == lane.context.id && stream.is_blocking())
            }
            Scope::BeforeNext(lane) => {
                let is_its_legacy = stream.role == Role::Legacy && stream.context.id == lane.context.id;
                Scope::Stream(*lane).covers(id, stream) || (lane.is_blocking && is_its_legacy)
            }
            Scope::Memory(device) => {
                let is_peer = stream.backlog.crosses_devices || stream.context.peers.load(Relaxed) & device.bit() != 0;
                stream.context.ordinal == device.ordinal
                    || (is_peer && stream.context.session.number == device.session.number)
            }
            // A primary context's work includes that of its device's green contexts.
            Scope::Context(context) => {
                let green =
                    context.is_primary && stream.context.green != Id::NONE && stream.context.ordinal == context.ordinal;
                stream.context.id == context.id || green
            }
            Scope::Session(session) => stream.context.session.number == session.number,
        }
    }

    fn session(&self) -> &'static Session {
        match self {
            Scope::Stream(lane) | Scope::BeforeNext(lane) => lane.context.session,
            Scope::Context(context) => context.session,
            Scope::Memory(device) => device.session,
            Scope::Session(session) => session,
        }
    }

    fn check(&self) -> Outcome {
        match self {
            Scope::Stream(lane) | Scope::BeforeNext(lane) => lane.context.check(),
            Scope::Context(context) => context.check(),
            Scope::Memory(_) | Scope::Session(_) => self.session().check(),
        }
    }
}

impl State {
    /// Keeps a stream's backlog, for a call that has just been sent to it.
    pub fn note_work(&mut self, id: Id, properties: &Properties, bulk_bytes: usize, ticket: Ticket) {
        let Some(call) = properties.stream.filter(|call| call.later_waits != LaterWaits::Unaffected) else { return };
        let Ok(crate::stream::Stream { backlog, .. }) = self.streams.get(id) else { return };
        if matches!(backlog.tail, Tail::Idle) {
            self.order.busy.insert(id);
        }
        backlog.tail = if call.completion == Completion::ReportedAtEnd { Tail::Fenced(ticket) } else { Tail::Open };
        backlog.computes |= call.later_waits == LaterWaits::MustWait;
        backlog.stretch_bytes += CALL_BYTES + if properties.payload == Payload::Rows { 0 } else { bulk_bytes };
    }

    /// Forgets work that has finished.
    pub fn prune(&mut self) {
        let streams = &mut self.streams.all;
        self.order.busy.retain(|id| {
            let Some(stream) = streams.get_mut(id) else { return false };
            let done = matches!(stream.backlog.tail, Tail::Fenced(ticket) if ticket.is_done());
            if done {
                stream.backlog = Backlog::default();
            }
            if done && stream.role == Role::Destroyed {
                streams.remove(id);
            }
            !done
        });
    }

    pub fn is_idle(&self, stream: Id) -> bool {
        !self.order.busy.contains(&stream)
    }

    pub fn busy_in(&mut self, scope: Scope) -> Vec<Id> {
        self.prune();
        let covered = |id: &Id| self.streams.all.get(id).is_some_and(|stream| scope.covers(*id, stream));
        self.order.busy.iter().copied().filter(covered).collect()
    }
}

impl Client {
    /// Resolves a stream on which work is to be queued, and waits while it is too far ahead of the GPU.
    pub fn work_lane(&mut self, handle: Id) -> Outcome<Lane> {
        let lane = self.lane(handle)?;
        lane.context.check()?;
        self.check_capture_of(lane)?;
        self.throttle(lane)?;
        Ok(lane)
    }

    pub fn throttle(&mut self, lane: Lane) -> Outcome {
        if self.streams.get(lane.id)?.backlog.stretch_bytes < STRETCH_BYTES {
            return Ok(());
        }
        let ticket = self.fence(lane.id)?;
        let backlog = &mut self.streams.get(lane.id)?.backlog;
        backlog.stretch_bytes = 0;
        backlog.stretches.extend(ticket);
        let full = backlog.stretches.len() > MAX_STRETCHES;
        match backlog.stretches.pop_front_if(|_| full).filter(|oldest| !oldest.is_done()) {
            Some(oldest) => self.unlocked(|| session::wait_for(&[oldest], false)),
            None => Ok(()),
        }
    }

    /// A ticket that is done when all of a stream's work so far is. `None` if it is known to have none.
    pub fn fence(&mut self, id: Id) -> Outcome<Option<Ticket>> {
        match self.streams.get(id)?.backlog.tail {
            Tail::Idle => Ok(None),
            Tail::Fenced(ticket) => Ok(Some(ticket)),
            Tail::Open => {
                let target = self.lane_of(id)?.uncaptured().target();
                self.post(target, &calls::Fence.into(), &[], Fence::Plain).map(Some)
            }
        }
    }

    /// Marks the work so far of a stream as something that may write host memory. Gives the fence after it.
    pub fn note_outstanding(&mut self, lane: Lane, writes: Range<u64>) -> Outcome<Option<Ticket>> {
        if lane.capture.is_some() {
            return Ok(None);
        }
        let ticket = self.fence(lane.id)?;
        if let Some(ticket) = ticket {
            self.order.add_outstanding(ticket, writes);
        }
        Ok(ticket)
    }

    /// As [`Client::note_outstanding`], for a call that holds its stream back.
    pub fn note_hold(&mut self, lane: Lane, writes: Range<u64>) -> Outcome {
        if let Some(ticket) = self.note_outstanding(lane, writes)? {
            let order = &mut self.order;
            if order.holds.len() == order.holds.capacity() && order.has_gates() {
                order.holds.reserve(order.holds.len());
            }
            order.holds.push(ticket);
        }
        Ok(())
    }

    /// Makes a stream's later work follow a fence of the same session, without waiting here.
    pub fn follow(&mut self, lane: Lane, ticket: Ticket) -> Outcome {
        self.send(lane.target(), &calls::AwaitFence { ticket: calls::Ticket(ticket.number) }.into(), &[])?;
        self.note_hold(lane, 0..0)
    }

    /// For a call that does nothing in the driver, and must still take its place in the legacy stream's implicit order.
    pub fn keep_implicit_order(&mut self, lane: Lane) -> Outcome {
        if lane.capture.is_none() && self.busy_in(Scope::BeforeNext(lane)).iter().any(|busy| *busy != lane.id) {
            self.send(lane.target(), &calls::OrderedFence.into(), &[])?;
        }
        Ok(())
    }

    /// Tickets that are done when all the work so far in a scope is.
    pub fn fence_scope(&mut self, scope: Scope) -> Outcome<Vec<Ticket>> {
        let streams = self.busy_in(scope);
        self.fence_all(&streams)
    }

    /// Runs `cleanup` now if the tickets are done, and else in some later call. The caller does not wait.
    pub fn clean_up_after(
        &mut self,
        tickets: Vec<Ticket>,
        cleanup: impl FnOnce(&mut Client) -> Outcome + Send + 'static,
    ) -> Outcome {
        if tickets.iter().all(Ticket::is_done) {
            return cleanup(self);
        }
        if self.order.cleanups.len() == self.order.cleanups.capacity() {
            self.run_due_cleanups()?;
            let pending = self.order.cleanups.len();
            self.order.cleanups.reserve(pending);
        }
        self.order.cleanups.push((tickets, Box::new(cleanup)));
        Ok(())
    }

    /// Returns whether there were any.
    pub fn run_due_cleanups(&mut self) -> Outcome<bool> {
        let due = self.order.cleanups.extract_if(.., |(tickets, _)| tickets.iter().all(Ticket::is_done));
        let due = Vec::from_iter(due);
        let any = !due.is_empty();
        due.into_iter().try_for_each(|(_, cleanup)| cleanup(self)).map(|()| any)
    }

    /// Waits until every cleanup has run. Returns whether there were any.
    pub fn await_cleanups(&mut self) -> Outcome<bool> {
        let tickets = Vec::from_iter(self.order.cleanups.iter().flat_map(|(tickets, _)| tickets).copied());
        if tickets.is_empty() {
            return Ok(false);
        }
        self.wait_for(&tickets)?;
        self.run_due_cleanups().map(|_| true)
    }

    fn fence_all(&mut self, streams: &[Id]) -> Outcome<Vec<Ticket>> {
        streams.iter().filter_map(|id| self.fence(*id).transpose()).collect()
    }

    /// Really waits.
    pub fn synchronize(&mut self, scope: Scope) -> Outcome {
        let streams = self.busy_in(scope);
        if !streams.is_empty() {
            let tickets = self.fence_all(&streams)?;
            self.wait_for(&tickets)?;
            self.prune();
        }
        self.release_freed()?;
        scope.check()
    }

    /// Whether a scope, and all that it may be waiting for, holds nothing but uploads whose bytes have been taken.
    fn holds_only_uploads(&mut self, scope: Scope) -> Outcome<bool> {
        let widened = match scope {
            Scope::Stream(lane) | Scope::BeforeNext(lane) if lane.is_blocking => {
                Scope::Stream(self.legacy_lane(lane.context)?)
            }
            // A peer's upload may be waiting for that peer's other streams.
            Scope::Memory(device) => Scope::Session(device.session),
            scope => scope,
        };
        let streams = self.busy_in(widened);
        let computes = |id: &Id| self.streams.all.get(id).is_some_and(|stream| stream.backlog.computes);
        Ok(!self.order.shares && !streams.iter().any(computes))
    }

    /// For every wait that CUDA makes, whether the program asked for it or a call implies it.
    pub fn wait_if_visible(&mut self, scope: Scope) -> Outcome {
        let streams = self.busy_in(scope);
        if streams.is_empty() || !self.holds_only_uploads(scope)? {
            return self.synchronize(scope);
        }
        let tickets = self.fence_all(&streams)?.iter().map(|ticket| calls::Ticket(ticket.number)).collect();
        self.send(scope.session().target(), &calls::Barrier { tickets }.into(), &[])?;
        for id in streams {
            // Its stretches stay, or a loop of uploads and waits would never be held back.
            self.streams.get(id)?.backlog.tail = Tail::Idle;
            self.order.busy.remove(&id);
        }
        scope.check()
    }
}

pub fn synchronize_current() -> Outcome {
    synchronize_context(Id::NONE)
}

pub fn synchronize_context(handle: Id) -> Outcome {
    let (context, mut client) = (named(handle)?.usable()?, lock()?);
    client.forbid_captures_in(context)?;
    client.wait_if_visible(Scope::Context(context))
}

pub fn synchronize_stream(handle: Id) -> Outcome {
    let mut client = lock()?;
    let lane = client.lane(handle)?;
    client.forbid_capture_of(lane)?;
    client.wait_if_visible(Scope::Stream(lane))
}

/// The first query after new work asks the worker, which may have finished long ago. Later ones are answered here.
pub fn query_stream(handle: Id) -> Outcome {
    let mut client = lock()?;
    let lane = client.lane(handle)?;
    client.forbid_capture_of(lane)?;
    lane.context.session.poll();
    for id in client.busy_in(Scope::Stream(lane)) {
        lane.context.check()?;
        let (Ok(stream), true) =
            (client.lane_of(id), matches!(client.streams.get(id).map(|stream| stream.backlog.tail), Ok(Tail::Open)))
        else {
            return Err(CUDA_ERROR_NOT_READY);
        };
        let ticket = client.post(stream.target().replying(), &calls::QueryStream.into(), &[], Fence::Plain)?;
        let fence = client.fence(id)?;
        let reply = client.unlocked(|| ticket.reply())?;
        if !reply.result.and_then(|()| crate::client::answer_to::<calls::QueryStream>(&reply.answer))?.is_done {
            return Err(CUDA_ERROR_NOT_READY);
        }
        // It follows at once, and no later query may contradict this one.
        client.unlocked(|| session::wait_for(fence.as_slice(), false))?;
    }
    lane.context.check()
}
