//! Events. The worker reports each record as it completes, so polling costs no message.

use std::time::Duration;

use crate::client::State;
use crate::context::named;
use crate::order::{ANYWHERE, Scope};
use crate::prelude::*;
use crate::session::Fence;
use crate::stream::Lane;

#[derive(Clone, Copy)]
pub enum Recorded {
    Never,
    At(Ticket),
    /// In that capture, where it only stands for dependencies.
    Captured(u64),
}

#[derive(Clone, Copy)]
pub struct Event {
    pub context: &'static Context,
    pub flags: u32,
    pub recorded: Recorded,
    /// A graph may record it or wait for it.
    pub in_graph: bool,
}

impl Event {
    pub fn new(context: &'static Context, flags: u32) -> Event {
        Event { context, flags, recorded: Recorded::Never, in_graph: false }
    }

    /// Calls on such an event wait until the worker has made them: between processes there is no other order.
    fn is_shared(&self) -> bool {
        self.flags & CU_EVENT_INTERPROCESS != 0
    }

    /// Whether it can be recorded without this client seeing, so that only the worker knows its state.
    fn is_external(&self) -> bool {
        self.in_graph || self.is_shared()
    }

    /// Orders a call among the others on this event, and among graph launches if those may use it.
    fn route(&self, id: Id, target: Target, writes: bool) -> Target {
        match (self.in_graph, writes) {
            (true, _) => target.reading(id).writing(Id::GRAPH_EVENTS),
            (false, true) => target.writing(id),
            (false, false) => target.reading(id),
        }
    }
}

impl State {
    pub fn event(&mut self, id: Id) -> Outcome<&mut Event> {
        self.events.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }
}

impl Client {
    /// Whether all that an event stands for has finished.
    fn event_is_done(&mut self, id: Id) -> Outcome<bool> {
        let event = *self.event(id)?;
        let done = match event.recorded {
            Recorded::Captured(capture) => return Err(self.misuse_captured_event(capture)),
            _ if event.is_external() => {
                self.catch_up(event.context.session)?;
                self.ask(event.route(id, event.context.target(), false), &Request::QueryEvent { event: id })?
            }
            Recorded::Never => true,
            Recorded::At(ticket) => ticket.is_done() || self.catch_up(ticket.session).map(|()| ticket.is_done())?,
        };
        event.context.check().map(|()| done)
    }

    fn wait_for_event(&mut self, id: Id) -> Outcome {
        if let Event { recorded: Recorded::At(ticket), .. } = *self.event(id)?
            && !ticket.is_done()
        {
            self.wait_for(&[ticket])?;
        }
        let (event, mut pause) = (*self.event(id)?, Duration::from_micros(20));
        if !event.is_external() && matches!(event.recorded, Recorded::At(_)) {
            return event.context.check();
        }
        while !self.event_is_done(id)? {
            self.unlocked(|| std::thread::sleep(pause));
            pause = (pause * 5 / 4).min(Duration::from_millis(1));
        }
        Ok(())
    }

    fn record_event(&mut self, id: Id, lane: Lane, flags: u32) -> Outcome {
        let event = self.event(id)?;
        if event.context.ordinal != lane.context.ordinal
            || (event.context.id != lane.context.id && lane.context.green == event.context.green)
        {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
        let (before, external) = (*event, flags == CU_EVENT_RECORD_EXTERNAL);
        require(flags == 0 || external)?;
        if external && lane.capture.is_none() {
            return Err(CUDA_ERROR_ILLEGAL_STATE);
        }
        event.in_graph |= external;
        let request = Request::RecordEvent { event: id, flags, fence: lane.capture.is_none() };
        let target = before.route(id, lane.target(), true);
        let ticket =
            self.post(if before.is_shared() { target.replying() } else { target }, &request, &[], Fence::Plain)?;
        self.event(id)?.recorded = match lane.capture {
            None => Recorded::At(ticket),
            Some(_) if external => Recorded::Never,
            Some(capture) => Recorded::Captured(capture),
        };
        if before.is_shared() { self.unlocked(|| ticket.reply())?.result } else { Ok(()) }
    }

    fn wait_in(&mut self, mut lane: Lane, id: Id, flags: u32) -> Outcome {
        let (event, external) = (*self.event(id)?, flags == CU_EVENT_WAIT_EXTERNAL);
        require(flags == 0 || external)?;
        if event.context.session.number != lane.context.session.number {
            return if lane.capture.is_some() { refuse("a graph across servers") } else { self.wait_for_event(id) };
        }
        // The driver judges what is unusual.
        let mut sure = !event.is_shared();
        match event.recorded {
            _ if external => (self.event(id)?.in_graph, sure) = (true, lane.capture.is_some()),
            Recorded::Captured(capture) => lane = self.join_capture(lane, capture)?,
            Recorded::At(_) if lane.capture.is_some() => sure = false,
            _ if event.is_external() => {}
            Recorded::At(ticket) if !ticket.is_done() => {}
            _ => return Ok(()),
        }
        remote::cuStreamWaitEvent((), id, flags).submit(self, event.route(id, lane.target(), false), sure)?;
        if event.is_shared() { self.note_outstanding(lane, ANYWHERE) } else { Ok(()) }
    }
}

pub fn create(out: &mut Id, flags: u32) -> Outcome {
    let (context, mut client) = (current()?, lock()?);
    let event = Event::new(context, flags);
    require(flags < 8 && (!event.is_shared() || flags & CU_EVENT_DISABLE_TIMING != 0))?;
    context.check()?;
    let id = client.new_id(Kind::Event, context.session);
    remote::cuEventCreate(id, flags).queue(&mut client, context.target())?;
    client.events.insert(id, event);
    *out = id;
    Ok(())
}

pub fn destroy(id: Id) -> Outcome {
    let mut client = lock()?;
    let event = client.events.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    remote::cuEventDestroy_v2(id).queue(&mut client, event.route(id, event.context.target(), true))
}

pub fn record(id: Id, stream: Id) -> Outcome {
    record_with_flags(id, stream, 0)
}

pub fn record_with_flags(id: Id, stream: Id, flags: u32) -> Outcome {
    let mut client = lock()?;
    let lane = client.work_lane(stream)?;
    client.record_event(id, lane, flags)
}

pub fn wait_in_stream(stream: Id, id: Id, flags: u32) -> Outcome {
    let mut client = lock()?;
    let lane = client.work_lane(stream)?;
    client.wait_in(lane, id, flags)
}

pub fn record_context(context: Id, id: Id) -> Outcome {
    let (context, mut client) = (named(context)?.usable()?, lock()?);
    client.forbid_captures_in(context)?;
    client.order_after(Scope::Context(context))?;
    let lane = client.legacy_lane(context)?;
    client.record_event(id, lane, 0)
}

pub fn wait_in_context(context: Id, id: Id) -> Outcome {
    let (context, mut client) = (named(context)?.usable()?, lock()?);
    client.forbid_captures_in(context)?;
    let lane = client.legacy_lane(context)?;
    client.wait_in(lane, id, 0)?;
    client.order_after(Scope::Stream(lane))
}

pub fn query(id: Id) -> Outcome {
    let mut client = lock()?;
    client.forbid_in_capture()?;
    if client.event_is_done(id)? { Ok(()) } else { Err(CUDA_ERROR_NOT_READY) }
}

pub fn synchronize(id: Id) -> Outcome {
    let mut client = lock()?;
    client.forbid_in_capture()?;
    client.wait_for_event(id)
}

pub fn elapsed_time(out: &mut f32, start: Id, end: Id) -> Outcome {
    let mut client = lock()?;
    for id in [start, end] {
        let event = client.event(id)?;
        if event.flags & CU_EVENT_DISABLE_TIMING != 0 || (matches!(event.recorded, Recorded::Never) && !event.in_graph)
        {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
    }
    if !client.event_is_done(start)? || !client.event_is_done(end)? {
        return Err(CUDA_ERROR_NOT_READY);
    }
    let target = client.event(end)?.context.target();
    client.ask(target, &Request::ElapsedTime { start, end }).map(|milliseconds| *out = milliseconds)
}
