//! The client's one lock, all that it guards, and sending. Calls of all threads go out in the order in which they
//! take the lock, which keeps every hand-over between threads. Nobody waits for the GPU while holding it.

use std::ops::{Deref, DerefMut};

use outboard_protocol::calls::frame::{self, MAX_PAYLOAD_BYTES};
use outboard_protocol::calls::{Declaration, Mode, OutgoingCall, Payload, Route};
use parking_lot::MutexGuard;

use crate::prelude::*;
use crate::session::{self, Fence, Outbox, Reply};
use crate::{
    array, code, context, copy, event, graph, host, memo, memory, order, reference, stats, stream, texture, threads,
};

#[derive(Default)]
pub struct State {
    pub outboxes: Vec<Outbox>,
    scratch: Vec<u8>,
    ids: u64,
    pub contexts: Map<Id, context::Record>,
    pub streams: stream::Streams,
    pub order: order::Order,
    pub uploads: copy::window::Uploads,
    pub events: Map<Id, event::Event>,
    pub memory: memory::Memory,
    pub host: host::Host,
    pub arrays: Map<Id, array::Array>,
    pub textures: texture::Textures,
    pub references: reference::References,
    pub code: code::Programs,
    pub graphs: graph::Graphs,
    pub memo: memo::Memo,
}

impl State {
    pub fn add_session(&mut self, session: &'static Session, outbox: Outbox) {
        self.outboxes.push(outbox);
        self.memory.add_session(session);
        self.host.add_session(session);
    }

    /// A number that this process has not used before.
    pub fn new_number(&mut self) -> u64 {
        self.ids += 1;
        self.ids
    }

    pub fn new_id(&mut self, kind: Kind, session: &Session) -> Id {
        Id::new(kind, session.number, self.new_number())
    }
}

/// A session, and where in it a call is to run.
#[derive(Clone, Copy)]
pub struct Target {
    pub session: &'static Session,
    pub route: Route,
    /// Later runs are likely to send the same bulk, so the server should keep it.
    pub reusable: bool,
}

impl Target {
    pub fn new(session: &'static Session, route: Route) -> Target {
        Target { session, route, reusable: false }
    }

    pub fn reading(mut self, id: Id) -> Target {
        self.route.reads = id.any();
        self
    }

    pub fn writing(mut self, id: Id) -> Target {
        self.route.writes = id.any();
        self
    }

    /// For having the driver check a call of a stream, without waiting for that stream.
    pub fn dry_run(mut self) -> Target {
        self.route.stream = None;
        self.route.mode = Mode::DryRun;
        self
    }

    pub fn replying(mut self) -> Target {
        self.route.wants_reply = true;
        self
    }
}

/// The lock, held. A method that waits lets go of it meanwhile, so what was looked up before must be looked up again.
pub struct Client(MutexGuard<'static, State>);

pub fn lock() -> Outcome<Client> {
    if threads::in_callback() {
        return Err(CUDA_ERROR_NOT_PERMITTED);
    }
    Ok(Client(process()?.state.lock()))
}

impl Deref for Client {
    type Target = State;
    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Client {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

/// Decodes the answer to a request of the type `R`.
pub fn answer_to<R: Declaration>(mut answer: &[u8]) -> Outcome<R::Answer> {
    frame::decode(&mut answer).map_err(|_| CUDA_ERROR_UNKNOWN)
}

impl Client {
    pub fn unlocked<T>(&mut self, body: impl FnOnce() -> T) -> T {
        MutexGuard::unlocked(&mut self.0, body)
    }

    /// Queues a call.
    pub fn send(&mut self, target: Target, request: &Request, bulk: &[u8]) -> Outcome {
        self.post(target, request, bulk, Fence::Plain).map(drop)
    }

    /// Queues a call, and gives its ticket. If the call is a fence, `fence` says what its end brings.
    pub fn post(&mut self, target: Target, request: &Request, bulk: &[u8], fence: Fence) -> Outcome<Ticket> {
        let (state, Target { session, route, reusable }) = (&mut *self.0, target);
        session.check()?;
        let bulk_bytes = bulk.len();
        if frame::begin(&OutgoingCall { route, request }, &mut state.scratch).is_err() || bulk_bytes > MAX_PAYLOAD_BYTES
        {
            return refuse("a call with more than 1 MiB of arguments or 2 GiB of code");
        }
        let outbox = &mut state.outboxes[session.number];
        outbox.calls += 1;
        let ticket = Ticket { session, number: outbox.calls };
        if route.wants_reply {
            session.inbox.lock().replies.insert(ticket.number, None);
        }
        let properties = request.properties();
        if properties.is_fence() && route.mode != Mode::DryRun {
            session.inbox.lock().fences.insert(ticket.number, fence);
        }
        outbox.send(&state.scratch, bulk, reusable)?;
        stats::note_sent(&state.outboxes);
        if let (Some(stream), Mode::Run) = (route.stream, route.mode) {
            state.note_work(Id::of(stream), &properties, bulk_bytes, ticket);
        }
        Ok(ticket)
    }

    /// Sends a call and waits for its reply, which may have an answer even if the call failed.
    pub fn exchange(&mut self, target: Target, request: &Request, bulk: &[u8]) -> Outcome<Reply> {
        let ticket = self.post(target.replying(), request, bulk, Fence::Plain)?;
        self.unlocked(|| ticket.reply())
    }

    /// Sends a call and waits for its answer.
    pub fn ask<R: Declaration + Into<Request>>(&mut self, target: Target, request: R) -> Outcome<R::Answer> {
        let reply = self.exchange(target, &request.into(), &[])?;
        reply.result.and_then(|()| answer_to::<R>(&reply.answer))
    }

    /// Whether a call might be parked behind a stream that waits for the program. A captured call never is.
    pub fn may_be_held(&mut self, Target { route, .. }: Target) -> bool {
        route.mode != Mode::Capture && (route.stream.is_some() || route.writes.is_some()) && self.order.has_gates()
    }

    /// Queues a call that is `sure` to be accepted, and else gets the driver's verdict first.
    pub fn submit(&mut self, target: Target, request: &Request, bulk: &[u8], sure: bool) -> Outcome {
        if sure && !process()?.launch_blocking {
            return self.send(target, request, bulk);
        }
        if !self.may_be_held(target) {
            return self.exchange(target, request, bulk)?.result;
        }
        let properties = request.properties();
        if !sure && properties.has_dry_run() && target.route.writes.is_none() {
            let bulk = if properties.payload == Payload::Rows { &[] } else { bulk };
            self.exchange(target.dry_run(), request, bulk)?.result?;
        }
        self.send(target, request, bulk)
    }

    /// Whether the worker is sure to have room for another event or stream.
    pub fn has_handles_to_spare(&self, session: &Session) -> bool {
        self.events.len() + self.streams.all.len() + self.code.functions.len() < session.welcome.max_handles / 2
    }

    pub fn wait_for(&mut self, tickets: &[Ticket]) -> Outcome {
        self.unlocked(|| session::wait_for(tickets, true))
    }
}
