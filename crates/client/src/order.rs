//! What work is unfinished, and waiting for it. A wait that could reveal nothing to the program is not waited for
//! here: it becomes a barrier in the worker.

use std::collections::VecDeque;
use std::ops::Range;

use outboard_wire::Set;

use crate::client::State;
use crate::context::named;
use crate::prelude::*;
use crate::session::{self, Fence};
use crate::stream::{Lane, Role};
use crate::threads::this_thread;

/// A stream may run ahead of the GPU by this many stretches of this many bytes: enough to fill a link of 3 GB/s at
/// 10 ms. A call counts at least what it takes to park it.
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
    stretch_bytes: usize,
    stretches: VecDeque<Ticket>,
}

#[derive(Default)]
pub struct Order {
    /// Streams that are not known to be idle.
    busy: Set<Id>,
    /// Unfinished work whose end the program could notice, and the host addresses that it may write.
    outstanding: Vec<(Ticket, Range<u64>)>,
    /// Fences that the program takes for done, since a barrier stood in for its wait.
    promised: Vec<Ticket>,
    /// The thread that last queued work, and whether another has.
    thread: Option<u64>,
    threads: bool,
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

    /// Whether a stream may be standing still until the program lets it go on. A caller must then not wait for a call
    /// to be made, as the program may be waiting for that caller.
    pub fn has_gates(&mut self) -> bool {
        self.has_outstanding() && self.outstanding.iter().any(|(_, writes)| *writes == ANYWHERE)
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
    Context(&'static Context),
    /// Peers may be using a device's memory too.
    Session(&'static Session),
}

impl Scope {
    fn covers(&self, id: Id, stream: &crate::stream::Stream) -> bool {
        match self {
            Scope::Stream(lane) => {
                id == lane.id || (lane.is_legacy && stream.context.id == lane.context.id && stream.is_blocking())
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
            Scope::Stream(Lane { context, .. }) | Scope::Context(context) => context.session,
            Scope::Session(session) => session,
        }
    }

    fn check(&self) -> Outcome {
        match self {
            Scope::Stream(Lane { context, .. }) | Scope::Context(context) => context.check(),
            Scope::Session(session) => session.check(),
        }
    }
}

impl State {
    /// Keeps a stream's backlog, for a call that has just been sent to it.
    pub fn note_work(&mut self, id: Id, request: &Request, bulk_bytes: usize, ticket: Ticket) {
        use Request::*;
        if matches!(request, Release | QueryStream | DestroyStream | BeginCapture { .. } | Upload { held: true, .. }) {
            return;
        }
        let Ok(crate::stream::Stream { backlog, .. }) = self.streams.get(id) else { return };
        if matches!(backlog.tail, Tail::Idle) {
            self.order.busy.insert(id);
        }
        backlog.tail = if request.is_fence() && !matches!(request, Hold) { Tail::Fenced(ticket) } else { Tail::Open };
        backlog.computes |= !matches!(request, Upload { .. } | Fence);
        backlog.stretch_bytes += CALL_BYTES + bulk_bytes;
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
        let thread = Some(this_thread());
        self.order.threads |=
            std::mem::replace(&mut self.order.thread, thread).is_some_and(|last| Some(last) != thread);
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
                let target = self.lane_of(id)?.target();
                self.post(target, &Request::Fence, &[], Fence::Plain).map(Some)
            }
        }
    }

    /// Marks the work so far of a stream as something whose end the program could notice.
    pub fn note_outstanding(&mut self, lane: Lane, writes: Range<u64>) -> Outcome {
        if let Some(ticket) = self.fence(lane.id)?.filter(|_| lane.capture.is_none()) {
            self.order.add_outstanding(ticket, writes);
        }
        Ok(())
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

    /// Whether nothing is unfinished but uploads whose bytes have been taken.
    fn is_quiet(&self) -> bool {
        let computes = |id: &Id| self.streams.all.get(id).is_some_and(|stream| stream.backlog.computes);
        !self.order.shares && !self.order.busy.iter().any(computes)
    }

    /// For a wait that the program asked for.
    pub fn wait_if_visible(&mut self, scope: Scope) -> Outcome {
        let streams = self.busy_in(scope);
        if streams.is_empty() || !self.is_quiet() {
            return self.synchronize(scope);
        }
        self.barrier(scope, &streams)?;
        for id in streams {
            // Its stretches stay, or a loop of uploads and waits would never be held back.
            self.streams.get(id)?.backlog.tail = Tail::Idle;
            self.order.busy.remove(&id);
        }
        scope.check()
    }

    /// Whether no unfinished work can change what the program sees. A barrier holds back every thread's work and not
    /// only the caller's, so there must also be no other thread.
    pub fn may_defer_waits(&mut self) -> bool {
        !(self.order.shares || self.order.threads || self.order.has_outstanding() || self.host.is_reached())
    }

    /// For the wait that is implied in a call such as `cuMemFree`, by which programs do not expect to learn anything.
    pub fn order_after(&mut self, scope: Scope) -> Outcome {
        let streams = self.busy_in(scope);
        if streams.is_empty() {
            return scope.check();
        }
        if !self.may_defer_waits() || self.is_quiet() {
            return self.wait_if_visible(scope);
        }
        let tickets = self.barrier(scope, &streams)?;
        let promised = &mut self.order.promised;
        if promised.len() == promised.capacity() {
            promised.retain(|ticket| !ticket.is_done());
            promised.reserve(promised.len());
        }
        promised.extend(tickets);
        scope.check()
    }

    fn barrier(&mut self, scope: Scope, streams: &[Id]) -> Outcome<Vec<Ticket>> {
        let tickets = self.fence_all(streams)?;
        let numbers = tickets.iter().map(|ticket| ticket.number).collect();
        self.send(scope.session().target(), &Request::Barrier { tickets: numbers }, &[]).map(|()| tickets)
    }

    /// Brings the client up to date, so that it does not call work unfinished that the program has waited for.
    pub fn catch_up(&mut self, session: &'static Session) -> Outcome {
        session.poll();
        self.order.promised.retain(|ticket| !ticket.is_done());
        let promised = self.order.promised.clone();
        if promised.is_empty() { Ok(()) } else { self.wait_for(&promised) }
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
    client.catch_up(lane.context.session)?;
    for id in client.busy_in(Scope::Stream(lane)) {
        lane.context.check()?;
        let (Ok(stream), true) =
            (client.lane_of(id), matches!(client.streams.get(id).map(|stream| stream.backlog.tail), Ok(Tail::Open)))
        else {
            return Err(CUDA_ERROR_NOT_READY);
        };
        let ticket = client.post(stream.target().replying(), &Request::QueryStream, &[], Fence::Plain)?;
        let fence = client.fence(id)?;
        let reply = client.unlocked(|| ticket.reply())?;
        if !reply.result.and_then(|()| crate::client::decode(&mut &reply.answer[..]))? {
            return Err(CUDA_ERROR_NOT_READY);
        }
        // It follows at once, and no later query may contradict this one.
        client.unlocked(|| session::wait_for(fence.as_slice(), false))?;
    }
    lane.context.check()
}
