//! The state machine: calls go in as they arrive, and come out when they are to be made.
//!
//! A call that cannot be made at once waits in one of three places:
//!
//! | Place | Holds |
//! |---|---|
//! | the backlog | every call from the first that no later call may overtake, in their order of arrival |
//! | the wait queues | calls that wait for their own stream or objects, while others go on |
//! | the deferred calls | urgent calls that have found the session's memory off the card |

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use outboard_protocol::calls::{
    Allocates, AnyId, Completion, LegacyOrder, Malformed, OrderedFence, StreamId, Ticket, Urgency,
};
use outboard_protocol::supervisor::RunState;
use outboard_sched::Drain;

use super::activity::{Activity, GpuState, RoundSummary};
use super::barrier::Barrier;
use super::conditions::{Conditions, MemoryRequest, StreamState};
use super::readiness::{Readiness, readiness, resource_readiness};
use super::wait_queues::{Claims, QueueId, WaitQueues};
use crate::completion::StreamClass;
use crate::connection::Call;

/// The most memory that parked calls may hold. The client throttles itself far below this.
const MAX_PARKED_BYTES: usize = 4 << 30;
/// How long an allocation waits for memory that the card should have and has not. Then it is made, and may fail.
const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(10);

/// Where a call runs in its order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// All calls that it follows have been made.
    InOrder,
    /// The call is urgent, and runs ahead of parked calls that it would otherwise follow.
    AheadOfParked,
}

/// A call that is to be made now, before admission is asked anything else.
pub struct Admitted {
    /// The call.
    pub call: Box<Call>,
    /// Whether it overtakes any.
    pub position: Position,
}

impl Admitted {
    fn in_order(call: Box<Call>) -> Admitted {
        Admitted { call, position: Position::InOrder }
    }
}

/// The outcome of one attempt to get a parked call further.
pub enum Step {
    /// A call is to be made.
    Make(Admitted),
    /// A call has left the backlog, but is not to be made now.
    Advanced,
    /// Nothing can go on until the conditions change.
    Blocked,
}

/// The calls that have arrived and have not been made.
pub struct Admission {
    /// The calls that this holds back stay in the backlog.
    barrier: Barrier,
    backlog: VecDeque<Box<Call>>,
    queues: WaitQueues<Box<Call>>,
    /// The deferred calls, and the releases that must follow them.
    deferred: VecDeque<Box<Call>>,
    /// The size of the calls in the backlog and in the wait queues.
    parked_bytes: usize,
    /// Since when the card has lacked the memory for the first call of the backlog.
    short_since: Option<Instant>,
    /// While the session is paused: its streams' progress towards having no work in the driver.
    drain: Option<Drain<StreamId>>,
    /// The time from which `drain` counts.
    start: Instant,
    activity: Activity,
}

impl Admission {
    /// Starts at the time `now`, with no calls.
    pub fn new(now: Instant) -> Admission {
        Admission {
            barrier: Barrier::default(),
            backlog: VecDeque::new(),
            queues: WaitQueues::default(),
            deferred: VecDeque::new(),
            parked_bytes: 0,
            short_since: None,
            drain: None,
            start: now,
            activity: Activity::default(),
        }
    }

    /// Takes a call that has just arrived. Returns the call to make now, if there is one.
    pub fn arrive(&mut self, call: Box<Call>, conditions: &mut impl Conditions) -> Result<Option<Admitted>, Malformed> {
        if call.properties.is_urgent() {
            return Ok(self.admit_urgent(call, conditions));
        }
        if self.backlog.is_empty() && self.may_leave_backlog(&call, conditions) {
            return self.admit_or_park(call, conditions);
        }
        self.count_parked(&call)?;
        self.backlog.push_back(call);
        Ok(None)
    }

    /// Counts work that is no call towards what the session wants of the scheduler.
    pub fn note_other_work(&mut self, readiness: Readiness) {
        self.activity.record(readiness);
    }

    /// Gets one parked call further. The dispatcher repeats this in each round, until it is blocked.
    pub fn unpark(&mut self, conditions: &mut impl Conditions) -> Result<Step, Malformed> {
        let ready = self.queues.take(|call| {
            let stream = stream_of(call, conditions);
            self.activity.record(readiness(call, stream, self.drain.as_ref(), conditions))
        });
        if let Some(call) = ready {
            self.parked_bytes -= call.size_bytes();
            return Ok(Step::Make(Admitted::in_order(call)));
        }
        self.barrier.update(|fence| conditions.is_fence_open(fence));
        let Some(call) = self.backlog.pop_front() else { return Ok(Step::Blocked) };
        if !self.may_leave_backlog(&call, conditions) {
            self.backlog.push_front(call);
            return Ok(Step::Blocked);
        }
        self.parked_bytes -= call.size_bytes();
        Ok(self.admit_or_park(call, conditions)?.map_or(Step::Advanced, Step::Make))
    }

    /// Takes the oldest deferred call, if the session's memory is back on the card.
    pub fn take_deferred(&mut self, conditions: &impl Conditions) -> Option<Admitted> {
        let call = self.deferred.pop_front_if(|_| conditions.is_all_resident())?;
        Some(Admitted { call, position: Position::AheadOfParked })
    }

    /// Returns the payload of a call in the backlog, so that a piece which was missing can be put into it.
    pub fn payload_in_backlog(&mut self, ticket: Ticket) -> Option<&mut [u8]> {
        let index = self.backlog.binary_search_by_key(&ticket, |call| call.ticket).ok()?;
        Some(&mut self.backlog[index].payload)
    }

    /// Takes in which streams have calls in the driver at the time `now`. The dispatcher does this once in each round.
    pub fn observe_streams(&mut self, now: Instant, run_state: RunState, busy: impl Iterator<Item = StreamId>) {
        match run_state {
            RunState::Running | RunState::Stepping(_) => self.drain = None,
            RunState::Paused | RunState::Evicting => {
                let now = now - self.start;
                self.drain.get_or_insert_with(|| Drain::new(now)).update(now, busy.collect());
            }
        }
    }

    /// Ends a round of the dispatcher at the time `now`, and returns what the scheduler and the user should hear.
    pub fn end_round(&mut self, now: Instant, gpu: GpuState) -> RoundSummary {
        if !self.deferred.is_empty() {
            self.activity.record(Readiness::HeldBack(None));
        }
        self.activity.end_round(now, gpu)
    }

    /// Whether the session did nothing but wait for the scheduler in the last round.
    pub fn is_waiting_for_scheduler(&self) -> bool {
        self.activity.is_waiting()
    }

    /// Returns when the session will stop counting as having work, unless it gets more. A round must end then.
    pub fn work_expiry(&self) -> Option<Instant> {
        self.activity.work_expiry()
    }

    /// Whether no call is waiting anywhere.
    pub fn is_empty(&self) -> bool {
        self.backlog.is_empty() && self.queues.is_empty() && self.deferred.is_empty() && self.parked_bytes == 0
    }

    /// Lets an urgent call run ahead of all parked calls, unless it has to wait for the session's memory.
    fn admit_urgent(&mut self, call: Box<Call>, conditions: &impl Conditions) -> Option<Admitted> {
        let must_wait = match call.properties.urgency {
            Urgency::OnceResident => !conditions.is_all_resident(),
            Urgency::AfterUrgentCalls => !self.deferred.is_empty(),
            Urgency::OnArrival | Urgency::InOrder => false,
        };
        if must_wait {
            self.deferred.push_back(call);
            return None;
        }
        let overtakes = !self.backlog.is_empty() || self.queues.blocks(&claims_of(&call, stream_of(&call, conditions)));
        Some(Admitted { call, position: if overtakes { Position::AheadOfParked } else { Position::InOrder } })
    }

    /// Whether later calls may be looked at before the oldest call in the order of arrival has been made.
    ///
    /// A call with no stream keeps its place until it can be made, since later calls count on it without saying so.
    fn may_leave_backlog(&mut self, call: &Call, conditions: &mut impl Conditions) -> bool {
        if !self.barrier.lets_pass(call) || !conditions.has_whole_payload(call.ticket) {
            return false;
        }
        if call.route.stream.is_some() {
            return true;
        }
        if let Allocates::Context { device } = call.properties.allocates {
            conditions.reserve_context(device);
        }
        if !self.activity.record(resource_readiness(call, None, None, conditions)) {
            self.short_since = None;
            return false;
        }
        let Some(request) = MemoryRequest::of(call.properties.allocates) else { return true };
        if conditions.measure_shortage(request) > 0 {
            let now = conditions.now();
            if now - *self.short_since.get_or_insert(now) < SHORTAGE_TIMEOUT {
                self.activity.record(Readiness::HeldBack(Some(request)));
                return false;
            }
        }
        self.short_since = None;
        true
    }

    /// Admits a call that has left the backlog, or parks it if it must follow a parked call or is not ready.
    fn admit_or_park(
        &mut self,
        mut call: Box<Call>,
        conditions: &impl Conditions,
    ) -> Result<Option<Admitted>, Malformed> {
        if self.barrier.note_passed(&mut call) {
            return Ok(None);
        }
        let stream = stream_of(&call, conditions);
        let claims = claims_of(&call, stream);
        if call.properties.stream.is_some_and(|stream| stream.completion == Completion::ReportedAtStart) {
            // A fence with the call's ticket tells the client that the stream has got here. The call waits behind it.
            let fence = Call::without_payload(call.ticket, call.route, OrderedFence.into());
            let admitted = self.admit_or_park(fence, conditions)?;
            self.park(claims, call)?;
            return Ok(admitted);
        }
        if !self.queues.blocks(&claims)
            && self.activity.record(readiness(&call, stream, self.drain.as_ref(), conditions))
        {
            return Ok(Some(Admitted::in_order(call)));
        }
        self.park(claims, call)?;
        Ok(None)
    }

    fn park(&mut self, claims: Claims, call: Box<Call>) -> Result<(), Malformed> {
        self.count_parked(&call)?;
        self.queues.park(claims, call);
        Ok(())
    }

    fn count_parked(&mut self, call: &Call) -> Result<(), Malformed> {
        self.parked_bytes += call.size_bytes();
        if self.parked_bytes > MAX_PARKED_BYTES {
            return Err(Malformed("more than the limit of 4 GiB of calls are waiting"));
        }
        Ok(())
    }
}

fn stream_of(call: &Call, conditions: &impl Conditions) -> Option<StreamState> {
    conditions.stream(call.route.stream?)
}

/// Returns what orders a call with others. `stream` is the state of the call's stream.
fn claims_of(call: &Call, stream: Option<StreamState>) -> Claims {
    let route = &call.route;
    // Later calls count on a call that names nothing, so that call must never wait behind one that names something.
    let queue = QueueId(route.stream.map(AnyId::from).or(route.writes).or(route.reads));
    let mut claims = Claims { queue, reads: [route.reads, None], writes: [route.writes, None] };
    // The implicit order is a claim on the context: the legacy stream writes it, and blocking streams read it.
    if call.properties.stream.is_some_and(|stream| stream.legacy_order == LegacyOrder::Joins) {
        let context = route.context.map(AnyId::from);
        match stream.map(|stream| stream.class) {
            Some(StreamClass::Legacy) => claims.writes[1] = context,
            Some(StreamClass::Blocking) => claims.reads[1] = context,
            Some(StreamClass::NonBlocking) | None => {}
        }
    }
    claims
}
