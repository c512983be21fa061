//! Events. The worker reports each record as it completes, so polling costs no message.

use std::time::Duration;

use crate::client::State;
use crate::context::named;
use crate::order::{ANYWHERE, Scope};
use crate::prelude::*;
use crate::session::Fence;
use crate::stream::{Lane, Role};

#[derive(Clone, Copy)]
enum Recorded {
    Never,
    At(Ticket),
    /// In that capture, where it only stands for dependencies.
    Captured(u64),
}

#[derive(Clone, Copy)]
pub struct Event {
    /// The worker's event that holds its latest record.
    pub backing: Id,
    pub context: &'static Context,
    flags: u32,
    recorded: Recorded,
    /// A graph may record it or wait for it.
    in_graph: bool,
}

impl Event {
    pub fn new(backing: Id, context: &'static Context, flags: u32) -> Event {
        Event { backing, context, flags, recorded: Recorded::Never, in_graph: false }
    }

    /// Calls on such an event wait until the worker has made them: between processes there is no other order.
    fn is_shared(&self) -> bool {
        self.flags & CU_EVENT_INTERPROCESS != 0
    }

    /// Whether it can be recorded without this client seeing, so that only the worker knows its state.
    fn is_external(&self) -> bool {
        self.in_graph || self.is_shared()
    }

    /// A graph would repeat one record of an interprocess event for ever.
    fn check_capturable(&self, lane: Lane) -> Outcome {
        if self.is_shared() && lane.capture.is_some() { refuse("capturing an interprocess event") } else { Ok(()) }
    }

    /// Orders a call among the others on this event, and among graph launches if those may use it.
    fn route(&self, target: Target, writes: bool) -> Target {
        match (self.in_graph, writes) {
            (true, _) => target.reading(self.backing).writing(Id::GRAPH_EVENTS),
            (false, true) => target.writing(self.backing),
            (false, false) => target.reading(self.backing),
        }
    }
}

impl State {
    pub fn event(&mut self, id: Id) -> Outcome<&mut Event> {
        self.events.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Gives the worker's event for one that the driver may record or wait for on its own from now on.
    pub fn hand_to_graph(&mut self, id: Id) -> Outcome<Id> {
        let event = self.event(id)?;
        event.in_graph = true;
        Ok(event.backing)
    }

    pub fn event_behind(&self, backing: Id) -> Outcome<Id> {
        self.events
            .iter()
            .find(|(_, event)| event.backing == backing)
            .map(|(id, _)| *id)
            .ok_or(CUDA_ERROR_INVALID_VALUE)
    }
}

impl Client {
    fn create_backing(&mut self, context: &'static Context, flags: u32) -> Outcome<Event> {
        let event = Event::new(self.new_id(Kind::Event, context.session), context, flags);
        match event.is_shared() {
            true => self.send(
                context.target(),
                &calls::CreateSharedEvent { id: event.backing.typed()?, key: None }.into(),
                &[],
            )?,
            false => {
                let sure = self.has_handles_to_spare(context.session);
                remote::cuEventCreate(event.backing, flags).submit(self, context.target(), sure)?
            }
        }
        Ok(event)
    }

    fn destroy_backing(&mut self, event: Event) -> Outcome {
        let target = event.route(event.context.target(), true);
        match event.is_shared() {
            true => self.send(target, &calls::DestroySharedEvent { id: event.backing.typed()? }.into(), &[]),
            false => remote::cuEventDestroy_v2(event.backing).queue(self, target),
        }
    }

    fn create_event(&mut self, context: &'static Context, flags: u32) -> Outcome<Id> {
        let event = self.create_backing(context, flags)?;
        self.events.insert(event.backing, event);
        Ok(event.backing)
    }

    fn destroy_event(&mut self, id: Id) -> Outcome {
        let event = self.events.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        self.destroy_backing(event)
    }

    /// An event, for a query or a wait by the host.
    fn observed(&mut self, id: Id) -> Outcome<Event> {
        let event = *self.event(id)?;
        if let Recorded::Captured(capture) = event.recorded {
            Err(self.misuse_captured_event(capture))
        } else {
            Ok(event)
        }
    }

    /// Whether all that an event stands for has finished.
    fn is_done(&mut self, event: Event) -> Outcome<bool> {
        let done = match event.recorded {
            _ if event.is_external() => {
                self.ask(
                    event.route(event.context.target(), false),
                    calls::QueryEvent { event: event.backing.typed()? },
                )?
                .is_done
            }
            Recorded::At(ticket) => ticket.is_done() || (ticket.session.poll() && ticket.is_done()),
            _ => true,
        };
        event.context.check().map(|()| done)
    }

    fn wait_for_event(&mut self, event: Event) -> Outcome {
        if let Recorded::At(ticket) = event.recorded
            && !ticket.is_done()
        {
            self.wait_for(&[ticket])?;
        }
        let mut pause = Duration::from_micros(20);
        while !self.is_done(event)? {
            self.unlocked(|| std::thread::sleep(pause));
            pause = (pause * 5 / 4).min(Duration::from_millis(1));
        }
        Ok(())
    }

    fn record_event(&mut self, id: Id, lane: Lane, flags: u32) -> Outcome {
        let (mut event, external) = (*self.event(id)?, flags == CU_EVENT_RECORD_EXTERNAL);
        let green = [event.context, lane.context].iter().any(|context| context.green != Id::NONE);
        if event.context.id != lane.context.id && !(green && event.context.ordinal == lane.context.ordinal) {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
        require(flags == 0 || external)?;
        if external && lane.capture.is_none() {
            return Err(CUDA_ERROR_ILLEGAL_STATE);
        }
        event.check_capturable(lane)?;
        // Calls on its last record may be parked for as long as the program likes, and this one must not wait for them.
        if !event.is_external() && matches!(event.recorded, Recorded::At(_)) && self.order.has_gates() {
            self.destroy_backing(event)?;
            event = self.create_backing(event.context, event.flags)?;
        }
        let request = calls::RecordEvent { event: event.backing.typed()?, flags, is_fence: lane.capture.is_none() };
        let target = event.route(lane.target(), true);
        let ticket =
            self.post(if event.is_shared() { target.replying() } else { target }, &request.into(), &[], Fence::Plain)?;
        event.in_graph |= external;
        event.recorded = match lane.capture {
            None => Recorded::At(ticket),
            Some(_) if external => Recorded::Never,
            Some(capture) => Recorded::Captured(capture),
        };
        self.events.insert(id, event);
        if event.is_shared() { self.unlocked(|| ticket.reply())?.result } else { Ok(()) }
    }

    pub fn wait_in(&mut self, mut lane: Lane, id: Id, flags: u32) -> Outcome {
        let (event, external) = (*self.event(id)?, flags == CU_EVENT_WAIT_EXTERNAL);
        require(flags == 0 || external)?;
        if event.context.session.number != lane.context.session.number {
            return if lane.capture.is_some() { refuse("a graph across servers") } else { self.wait_for_event(event) };
        }
        event.check_capturable(lane)?;
        // The driver judges what is unusual.
        let mut sure = true;
        match event.recorded {
            _ if external => (self.event(id)?.in_graph, sure) = (true, lane.capture.is_some()),
            Recorded::Captured(capture) => lane = self.join_capture(lane, capture)?,
            Recorded::At(_) if lane.capture.is_some() => sure = false,
            _ if event.is_external() => {}
            Recorded::At(ticket) if !ticket.is_done() => {}
            // In the legacy stream, a wait for nothing still orders the blocking streams.
            _ if lane.is_legacy => return self.keep_implicit_order(lane),
            _ => return Ok(()),
        }
        let target = event.route(lane.target(), false);
        if !event.is_shared() {
            return remote::cuStreamWaitEvent((), event.backing, flags).submit(self, target, sure);
        }
        self.ask(target, calls::WaitSharedEvent { id: event.backing.typed()? })?;
        self.note_hold(lane, ANYWHERE)
    }

    /// Makes the later work of `follower` come after the work so far of `leader`.
    pub fn order_streams(&mut self, leader: Lane, follower: Lane) -> Outcome {
        if leader.id == follower.id || self.busy_in(Scope::BeforeNext(leader)).is_empty() {
            return Ok(());
        }
        let event = self.create_event(leader.context, CU_EVENT_DISABLE_TIMING)?;
        let ordered = self.record_event(event, leader, 0).and_then(|()| self.wait_in(follower, event, 0));
        self.destroy_event(event).and(ordered)
    }

    /// Records `id` after other events, by way of a stream of our own.
    fn record_after(&mut self, context: &'static Context, id: Id, events: &[Id]) -> Outcome {
        let stream = self.create_stream(context, Role::Created, CU_STREAM_NON_BLOCKING, 0)?;
        let lane = self.lane_of(stream)?;
        let recorded = events
            .iter()
            .try_for_each(|event| self.wait_in(lane, *event, 0))
            .and_then(|()| self.record_event(id, lane, 0));
        self.destroy_stream(stream).and(recorded)
    }
}

pub fn create(out: &mut Id, flags: u32) -> Outcome {
    let context = current()?;
    require(flags < 8 && (flags & CU_EVENT_INTERPROCESS == 0 || flags & CU_EVENT_DISABLE_TIMING != 0))?;
    context.check()?;
    lock()?.create_event(context, flags).map(|id| *out = id)
}

pub fn destroy(id: Id) -> Outcome {
    lock()?.destroy_event(id)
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
    let mut marks = Vec::new();
    for stream in client.busy_in(Scope::Context(context)) {
        let (lane, role) = (client.lane_of(stream)?, client.streams.get(stream)?.role);
        if role == Role::Destroyed {
            client.synchronize(Scope::Stream(lane))?;
            continue;
        }
        let mark = client.create_event(lane.context, CU_EVENT_DISABLE_TIMING)?;
        client.record_event(mark, lane, 0)?;
        marks.push(mark);
    }
    let recorded = client.record_after(context, id, &marks);
    marks.into_iter().try_for_each(|mark| client.destroy_event(mark)).and(recorded)
}

pub fn wait_in_context(context: Id, id: Id) -> Outcome {
    let (context, mut client) = (named(context)?.usable()?, lock()?);
    client.forbid_captures_in(context)?;
    // The program may record its event again, so streams that are made later wait for one of ours.
    let ours = client.create_event(context, CU_EVENT_DISABLE_TIMING)?;
    client.record_after(context, ours, &[id])?;
    let before = std::mem::replace(&mut client.record(context.id)?.awaited, ours);
    before.some().map_or(Ok(()), |before| client.destroy_event(before))?;
    let streams = client
        .streams
        .all
        .iter()
        .filter(|(_, stream)| stream.context.id == context.id && stream.role != Role::Destroyed);
    for stream in Vec::from_iter(streams.map(|(id, _)| *id)) {
        let lane = client.lane_of(stream)?;
        client.wait_in(lane, ours, 0)?;
    }
    Ok(())
}

pub fn query(id: Id) -> Outcome {
    let mut client = lock()?;
    let event = client.observed(id)?;
    client.forbid_in_capture()?;
    if client.is_done(event)? { Ok(()) } else { Err(CUDA_ERROR_NOT_READY) }
}

pub fn synchronize(id: Id) -> Outcome {
    let mut client = lock()?;
    let event = client.observed(id)?;
    client.forbid_in_capture()?;
    client.wait_for_event(event)
}

pub fn elapsed_time(out: &mut f32, start: Id, end: Id) -> Outcome {
    let mut client = lock()?;
    let (start, end) = (client.observed(start)?, client.observed(end)?);
    let untimed = |event: &Event| {
        event.flags & CU_EVENT_DISABLE_TIMING != 0 || (matches!(event.recorded, Recorded::Never) && !event.in_graph)
    };
    if untimed(&start) || untimed(&end) {
        return Err(CUDA_ERROR_INVALID_HANDLE);
    }
    if !client.is_done(start)? || !client.is_done(end)? {
        return Err(CUDA_ERROR_NOT_READY);
    }
    let request = calls::ElapsedTime { start: start.backing.typed()?, end: end.backing.typed()? };
    client.ask(end.context.target(), request).map(|elapsed| *out = elapsed.milliseconds)
}
