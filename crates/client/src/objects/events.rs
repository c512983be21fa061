//! Events. The worker reports each record as it completes, so polling an event costs no message.

use std::time::Duration;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{self, AnyId, ContextId, EventId};

use crate::errors::{Outcome, refuse, require};
use crate::objects::captures::{self, HasCaptures};
use crate::objects::handle_limit::CountsHandles;
use crate::ordering::host_writes::ANY_ADDRESS;
use crate::process::context::Context;
use crate::process::ids;
use crate::queue::forward;
use crate::queue::send::{HasQueue, Validity};
use crate::queue::stream_ref::{CaptureId, Scope, StreamRef};
use crate::transport::session::{Target, Ticket};

/// What an event stands for.
#[derive(Clone, Copy)]
enum LastRecord {
    Never,
    /// A record that is this fence.
    At(Ticket),
    /// A record in this capture, where the event stands only for dependencies.
    Captured(CaptureId),
}

/// An event of the program's, or of the client's own.
#[derive(Clone, Copy)]
pub struct Event {
    /// The worker's event that holds the latest record. It starts out with the same id as the program's handle.
    pub in_worker: EventId,
    /// The event's context.
    pub context: &'static Context,
    flags: u32,
    last_record: LastRecord,
    /// Whether a graph may record the event, or wait for it.
    is_in_graph: bool,
}

impl Event {
    /// Makes the record of an event that the worker has been told to make.
    pub fn new(in_worker: EventId, context: &'static Context, flags: u32) -> Event {
        Event { in_worker, context, flags, last_record: LastRecord::Never, is_in_graph: false }
    }

    /// Whether the event may have a time.
    pub fn is_timed(&self) -> bool {
        let may_be_recorded = self.is_in_graph || !matches!(self.last_record, LastRecord::Never);
        may_be_recorded && self.flags & CU_EVENT_DISABLE_TIMING == 0
    }

    /// Calls on such an event wait until the worker has made them, since between processes there is no other order.
    fn is_interprocess(&self) -> bool {
        self.flags & CU_EVENT_INTERPROCESS != 0
    }

    /// Whether the event can be recorded without this client seeing it, so that only the worker knows its state.
    fn is_external(&self) -> bool {
        self.is_in_graph || self.is_interprocess()
    }

    /// A graph would repeat one record of an interprocess event for ever.
    fn check_capturable(&self, stream: StreamRef) -> Outcome {
        if self.is_interprocess() && stream.is_captured() { refuse("capturing an interprocess event") } else { Ok(()) }
    }

    /// Orders a call that reads the event among the others on it, and among graph launches if those may use it.
    fn read_by(&self, target: Target) -> Target {
        let target = target.reading(self.in_worker);
        if self.is_in_graph { target.writing(AnyId::GRAPH_EVENTS) } else { target }
    }

    /// As [`Event::read_by`], for a call that changes the event.
    fn written_by(&self, target: Target) -> Target {
        if self.is_in_graph { self.read_by(target) } else { target.writing(self.in_worker) }
    }
}

/// All events, by the program's handles.
#[derive(Default)]
pub struct Events(Map<EventId, Event>);

/// The client's lock, held, with access to the [`Events`].
pub trait HasEvents: HasCaptures + CountsHandles {
    /// Returns the events.
    fn events(&mut self) -> &mut Events;
}

impl Events {
    /// Returns an event.
    pub fn get(&mut self, id: EventId) -> Outcome<&mut Event> {
        self.0.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Adds a new event.
    pub fn add(&mut self, event: Event) {
        self.0.insert(event.in_worker, event);
    }

    /// Returns how many events there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Notes that the driver may record an event, or wait for it, by itself from now on. Returns the worker's event.
    pub fn hand_to_graph(&mut self, id: EventId) -> Outcome<EventId> {
        let event = self.get(id)?;
        event.is_in_graph = true;
        Ok(event.in_worker)
    }

    /// Returns the program's handle for one of the worker's events.
    pub fn handle_of(&self, in_worker: EventId) -> Outcome<EventId> {
        let (id, _) = self.0.iter().find(|(_, event)| event.in_worker == in_worker).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        Ok(*id)
    }

    /// Forgets the events of a context that has been destroyed.
    pub fn forget_context(&mut self, context: ContextId) {
        self.0.retain(|_, event| event.context.id != context);
    }
}

fn create_in_worker(lock: &mut impl HasEvents, context: &'static Context, flags: u32) -> Outcome<Event> {
    let id = EventId::new(context.session.number, ids::new_number());
    let event = Event::new(id, context, flags);
    if event.is_interprocess() {
        lock.queue().send(context.target(), calls::CreateSharedEvent { id, key: None })?;
    } else {
        let validity = lock.room_for_handle(context.session);
        forward::cuEventCreate(id, flags).submit(lock, context.target(), validity)?;
    }
    Ok(event)
}

fn destroy_in_worker(lock: &mut impl HasQueue, event: Event) -> Outcome {
    let target = event.written_by(event.context.target());
    if event.is_interprocess() {
        lock.queue().send(target, calls::DestroySharedEvent { id: event.in_worker })?;
        return Ok(());
    }
    forward::cuEventDestroy_v2(event.in_worker).queue(lock, target)
}

/// Creates an event.
pub fn create(lock: &mut impl HasEvents, context: &'static Context, flags: u32) -> Outcome<EventId> {
    let event = create_in_worker(lock, context, flags)?;
    lock.events().add(event);
    Ok(event.in_worker)
}

/// Destroys an event.
pub fn destroy(lock: &mut impl HasEvents, id: EventId) -> Outcome {
    let event = lock.events().0.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    destroy_in_worker(lock, event)
}

/// Returns an event that the host is about to query or wait for.
pub fn for_host(lock: &mut impl HasEvents, id: EventId) -> Outcome<Event> {
    let event = *lock.events().get(id)?;
    match event.last_record {
        LastRecord::Captured(capture) => lock.captures().forbid_captured_event(capture),
        LastRecord::Never | LastRecord::At(_) => Ok(event),
    }
}

/// Returns whether all that an event stands for has finished.
pub fn query(lock: &mut impl HasQueue, event: Event) -> Outcome<bool> {
    let is_done = if event.is_external() {
        lock.ask(event.read_by(event.context.target()), calls::QueryEvent { event: event.in_worker })?.is_done
    } else if let LastRecord::At(fence) = event.last_record {
        fence.is_done() || (fence.session.poll() && fence.is_done())
    } else {
        true
    };
    event.context.check()?;
    Ok(is_done)
}

/// Waits until all that an event stands for has finished.
pub fn wait(lock: &mut impl HasQueue, event: Event) -> Outcome {
    if let LastRecord::At(fence) = event.last_record
        && !fence.is_done()
    {
        lock.wait_for(&[fence])?;
    }
    // Only an external event can still be unfinished, and nothing reports its end.
    let mut pause = Duration::from_micros(20);
    while !query(lock, event)? {
        lock.unlocked(|| std::thread::sleep(pause));
        pause = (pause * 5 / 4).min(Duration::from_millis(1));
    }
    Ok(())
}

/// Records an event in a stream.
pub fn record(lock: &mut impl HasEvents, id: EventId, stream: StreamRef, flags: u32) -> Outcome {
    let mut event = *lock.events().get(id)?;
    let is_external_record = flags == CU_EVENT_RECORD_EXTERNAL;
    let either_is_green = event.context.green().is_some() || stream.context.green().is_some();
    let shares_device = either_is_green && event.context.ordinal() == stream.context.ordinal();
    if event.context.id != stream.context.id && !shares_device {
        return Err(CUDA_ERROR_INVALID_HANDLE);
    }
    require(flags == 0 || is_external_record)?;
    if is_external_record && !stream.is_captured() {
        return Err(CUDA_ERROR_ILLEGAL_STATE);
    }
    event.check_capturable(stream)?;

    // Calls on the last record may be parked for as long as the program likes, and this call must not wait for them.
    let has_plain_record = !event.is_external() && matches!(event.last_record, LastRecord::At(_));
    if has_plain_record && lock.queue().host_writes.may_hold_a_stream() {
        destroy_in_worker(lock, event)?;
        event = create_in_worker(lock, event.context, event.flags)?;
    }
    let mut target = event.written_by(stream.target());
    target.route.wants_reply = event.is_interprocess();
    let request = calls::RecordEvent { event: event.in_worker, flags, is_fence: !stream.is_captured() };
    let call = lock.queue().send(target, request)?;
    event.is_in_graph |= is_external_record;
    event.last_record = match stream.capture_id() {
        None => LastRecord::At(call),
        Some(_) if is_external_record => LastRecord::Never,
        Some(capture) => LastRecord::Captured(capture),
    };
    lock.events().0.insert(id, event);
    if event.is_interprocess() { lock.reply_to(call)?.result } else { Ok(()) }
}

/// Makes a stream's later work follow an event.
pub fn wait_in_stream(lock: &mut impl HasEvents, mut stream: StreamRef, id: EventId, flags: u32) -> Outcome {
    let event = *lock.events().get(id)?;
    let is_external_wait = flags == CU_EVENT_WAIT_EXTERNAL;
    require(flags == 0 || is_external_wait)?;
    if event.context.session.number != stream.session().number {
        return if stream.is_captured() { refuse("a graph across servers") } else { wait(lock, event) };
    }
    event.check_capturable(stream)?;

    // The driver judges the unusual cases.
    let mut validity = Validity::Certain;
    match event.last_record {
        _ if is_external_wait => {
            lock.events().hand_to_graph(id)?;
            validity = Validity::certain_if(stream.is_captured());
        }
        LastRecord::Captured(capture) => stream = captures::join(lock, stream, capture)?,
        LastRecord::At(_) if stream.is_captured() => validity = Validity::Uncertain,
        _ if event.is_external() => {}
        LastRecord::At(fence) if !fence.is_done() => {}
        // In the legacy stream, a wait for nothing still orders the blocking streams.
        _ if stream.is_legacy() => return lock.queue().keep_implicit_order(stream),
        _ => return Ok(()),
    }
    let target = event.read_by(stream.target());
    if event.is_interprocess() {
        lock.ask(target, calls::WaitSharedEvent { id: event.in_worker })?;
        return lock.queue().note_hold(stream, ANY_ADDRESS);
    }
    forward::cuStreamWaitEvent((), event.in_worker, flags).submit(lock, target, validity)
}

/// Makes the later work of `follower` come after the work so far of `leader`.
pub fn order_streams(lock: &mut impl HasEvents, leader: StreamRef, follower: StreamRef) -> Outcome {
    if leader.id == follower.id || lock.queue().find_busy(Scope::BeforeNext(leader)).is_empty() {
        return Ok(());
    }
    let event = create(lock, leader.context, CU_EVENT_DISABLE_TIMING)?;
    let ordered = record(lock, event, leader, 0).and_then(|()| wait_in_stream(lock, follower, event, 0));
    destroy(lock, event).and(ordered)
}
