//! Tests admission against a simple model of CUDA's ordering, a GPU and a scheduler.
//!
//! The model knows each call only as an [`Action`], and states CUDA's rules in [`must_precede`], with no queues and no
//! claims. It checks every call that admission lets through.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use outboard_abi::table::Opcode;
use outboard_protocol::calls::*;
use outboard_protocol::supervisor::{BusyWord, Directive, RunState};

use super::activity::GpuState;
use super::conditions::{Conditions, MemoryRequest, StreamState};
use super::machine::{Admission, Admitted, Position, Step};
use super::readiness::MAX_CALLS_IN_DRIVER;
use crate::completion::StreamClass::{self, Blocking, Legacy, NonBlocking};
use crate::connection::Call;

/// The context and the class of each stream of the model.
const STREAMS: [(u64, StreamClass); 7] =
    [(0, Legacy), (0, Blocking), (0, Blocking), (0, NonBlocking), (0, NonBlocking), (1, Legacy), (1, Blocking)];
const EVENTS: usize = 3;
const WINDOW_CALLS: u32 = 3;
const CHUNK_BYTES: u64 = 2 << 20;

fn stream_id(stream: usize) -> StreamId {
    StreamId::new(0, stream as u64)
}

fn event_id(event: usize) -> EventId {
    EventId::new(0, event as u64)
}

/// What a program does. Streams and events are indices.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Launch { stream: usize },
    Record { stream: usize, event: usize },
    WaitEvent { stream: usize, event: usize },
    DestroyEvent { event: usize },
    Fence { stream: usize },
    Hold { stream: usize },
    Release { stream: usize },
    Query { stream: usize },
    Barrier { fence: Ticket },
    Allocate,
}

impl Action {
    fn stream(self) -> Option<usize> {
        match self {
            Action::Launch { stream }
            | Action::Record { stream, .. }
            | Action::WaitEvent { stream, .. }
            | Action::Fence { stream }
            | Action::Hold { stream }
            | Action::Release { stream }
            | Action::Query { stream } => Some(stream),
            Action::DestroyEvent { .. } | Action::Barrier { .. } | Action::Allocate => None,
        }
    }

    fn reads(self) -> Option<usize> {
        if let Action::WaitEvent { event, .. } = self { Some(event) } else { None }
    }

    fn writes(self) -> Option<usize> {
        if let Action::Record { event, .. } | Action::DestroyEvent { event } = self { Some(event) } else { None }
    }

    /// Whether CUDA counts the action as work of its stream.
    fn is_work(self) -> bool {
        matches!(self, Action::Launch { .. } | Action::Record { .. } | Action::WaitEvent { .. } | Action::Hold { .. })
    }

    fn is_urgent(self) -> bool {
        matches!(self, Action::Release { .. } | Action::Query { .. })
    }

    /// Returns the call that the client sends for the action.
    fn call(self, ticket: Ticket) -> Box<Call> {
        let request: Request = match self {
            Action::Launch { .. } => {
                let config = LaunchConfig { grid: [1; 3], block: [1; 3], shared_bytes: 0, attributes: Vec::new() };
                Launch { function: FunctionId::new(0, 0), config, param_form: ParamForm::List }.into()
            }
            Action::Record { event, .. } => RecordEvent { event: event_id(event), flags: 0, is_fence: false }.into(),
            Action::WaitEvent { .. } => Forwarded { opcode: Opcode::cuStreamWaitEvent }.into(),
            Action::DestroyEvent { .. } => Forwarded { opcode: Opcode::cuEventDestroy_v2 }.into(),
            Action::Fence { .. } => Fence.into(),
            Action::Hold { .. } => Hold.into(),
            Action::Release { .. } => Release.into(),
            Action::Query { .. } => QueryStream.into(),
            Action::Barrier { fence } => Barrier { tickets: vec![fence] }.into(),
            Action::Allocate => CreateChunks { device: 0, address: 0, chunk_bytes: CHUNK_BYTES, count: 1 }.into(),
        };
        let route = Route {
            context: self.stream().map(|stream| ContextId::new(0, STREAMS[stream].0)),
            stream: self.stream().map(stream_id),
            reads: self.reads().map(|event| event_id(event).into()),
            writes: self.writes().map(|event| event_id(event).into()),
            ..Route::default()
        };
        Call::without_payload(ticket, route, request)
    }
}

/// CUDA's rules: whether the driver must get `earlier` before `later`, if the program made them in that order.
fn must_precede(earlier: Action, later: Action) -> bool {
    let is_allocation = earlier == Action::Allocate;
    let writes_what_other_uses =
        |a: Action, b: Action| a.writes().is_some() && (a.writes() == b.reads() || a.writes() == b.writes());
    let shares_event = writes_what_other_uses(earlier, later) || writes_what_other_uses(later, earlier);
    let (Some(first), Some(second)) = (earlier.stream(), later.stream()) else { return is_allocation || shares_event };
    let is_same_context = STREAMS[first].0 == STREAMS[second].0;
    let is_legacy_and_blocking =
        matches!((STREAMS[first].1, STREAMS[second].1), (Legacy, Blocking) | (Blocking, Legacy));
    let is_implicitly_ordered = is_same_context && is_legacy_and_blocking && earlier.is_work() && later.is_work();
    first == second || is_implicitly_ordered || shares_event
}

/// One stream of the model's GPU.
struct GpuStream {
    /// The fences after each call in the driver.
    calls: VecDeque<Vec<Ticket>>,
    last_progress: Instant,
    releases: u32,
}

/// All but admission: the program, the GPU and the scheduler.
struct World {
    now: Instant,
    directive: Directive,
    is_all_resident: bool,
    allocated_bytes: u64,
    streams: Vec<GpuStream>,
    open_fences: BTreeSet<Ticket>,
    /// The actions that the program has made, by ticket, and that have not reached the driver.
    unmade: BTreeMap<Ticket, Action>,
    /// Each barrier, and the fence that it waits for.
    barriers: Vec<(Ticket, Ticket)>,
    /// The stream of each fence.
    fence_streams: BTreeMap<Ticket, usize>,
    /// The holds that the program has not released, and their streams.
    holds: BTreeMap<Ticket, usize>,
    call_count: u64,
    overtaking_count: u64,
    /// Whether a paused session may go on, because one of its streams is stuck.
    is_stuck: bool,
    /// Whether a session that goes first has work.
    is_other_busy: bool,
}

impl Conditions for World {
    fn now(&self) -> Instant {
        self.now
    }

    fn directive(&self) -> &Directive {
        &self.directive
    }

    fn is_giving_way(&self) -> bool {
        self.is_other_busy
    }

    fn stream(&self, id: StreamId) -> Option<StreamState> {
        let index = (0..STREAMS.len()).find(|index| stream_id(*index) == id)?;
        let stream = &self.streams[index];
        Some(StreamState {
            class: STREAMS[index].1,
            calls_in_driver: stream.calls.len() as u32,
            staged_bytes: 0,
            has_markers: !stream.calls.is_empty(),
            window_calls: WINDOW_CALLS,
            last_progress: stream.last_progress,
            releases: stream.releases,
        })
    }

    fn has_work_in(&self, context: ContextId) -> bool {
        self.busy_streams().any(|stream| ContextId::new(0, STREAMS[stream].0) == context)
    }

    fn is_fence_open(&self, fence: Ticket) -> bool {
        self.open_fences.contains(&fence)
    }

    fn complete_patch_round(&self) -> PatchRound {
        PatchRound(0)
    }

    fn has_whole_payload(&self, _: Ticket) -> bool {
        true
    }

    fn may_wait_for_dispatcher(&self, _: Option<ContextId>) -> bool {
        false
    }

    fn has_spare_stream(&self, _: ContextId) -> bool {
        false
    }

    fn needs_larger_stacks(&self, _: FunctionId) -> bool {
        false
    }

    fn has_client_backlog(&self) -> bool {
        false
    }

    fn is_staging_over_limit(&self) -> bool {
        false
    }

    fn is_all_resident(&self) -> bool {
        self.is_all_resident
    }

    fn is_swap_moving(&self) -> bool {
        !self.is_all_resident
    }

    fn need_after(&self, request: MemoryRequest) -> Option<u64> {
        Some(self.allocated_bytes + request.bytes)
    }

    fn reserve_context(&mut self, _: u32) {}

    fn measure_shortage(&mut self, _: MemoryRequest) -> u64 {
        0
    }
}

impl World {
    fn busy_streams(&self) -> impl Iterator<Item = usize> {
        (0..STREAMS.len()).filter(|stream| !self.streams[*stream].calls.is_empty())
    }

    /// Has the GPU finish a stream's oldest call.
    fn finish_call(&mut self, stream: usize) {
        let Some(fences) = self.streams[stream].calls.pop_front() else { return };
        self.streams[stream].last_progress = self.now;
        self.open_fences.retain(|fence| !fences.contains(fence));
    }

    /// Checks a call that admission has let through, and makes it.
    fn make(&mut self, Admitted { call, position }: Admitted) {
        let ticket = call.ticket;
        let action = *self.unmade.get(&ticket).expect("a call is made only once");
        let mut earlier = self.unmade.range(..ticket).filter(|(_, other)| !other.is_urgent()).peekable();
        self.overtaking_count += u64::from(earlier.peek().is_some() && !action.is_urgent());
        let overtaken = earlier.find(|(_, other)| must_precede(**other, action));
        if action.is_urgent() {
            assert!(
                overtaken.is_none() || position == Position::AheadOfParked,
                "{action:?} is not told that it overtakes"
            );
        } else {
            assert_eq!(overtaken, None, "call {ticket}, {action:?}, overtakes");
            let is_unmet = |(barrier, fence): &&(Ticket, Ticket)| {
                let is_behind_fence = action.stream() == Some(self.fence_streams[fence]);
                *barrier < ticket && self.open_fences.contains(fence) && !is_behind_fence
            };
            assert_eq!(self.barriers.iter().find(is_unmet), None, "call {ticket} passes a barrier");
        }

        match (action, &call.request) {
            // This is the fence before the hold, and the hold itself is still to come.
            (Action::Hold { stream }, Request::OrderedFence(_)) => return self.give_work(stream, vec![ticket]),
            (Action::Hold { stream }, _) => {
                let releases = &mut self.streams[stream].releases;
                *releases = releases.checked_sub(1).expect("a hold waits for its release");
            }
            (Action::Launch { stream } | Action::Record { stream, .. } | Action::WaitEvent { stream, .. }, _) => {
                self.give_work(stream, Vec::new());
            }
            (Action::Fence { stream }, _) => match self.streams[stream].calls.back_mut() {
                Some(fences) => fences.push(ticket),
                None => assert!(self.open_fences.remove(&ticket)),
            },
            (Action::Release { stream }, _) => self.streams[stream].releases += 1,
            (Action::Allocate, _) => {
                self.allocated_bytes += CHUNK_BYTES;
                assert!(self.is_all_resident, "memory is allocated while some is off the card");
                assert!(self.allocated_bytes <= self.directive.allowed_bytes[0], "the allowance is passed");
            }
            (Action::DestroyEvent { .. } | Action::Query { .. } | Action::Barrier { .. }, _) => {}
        }
        self.unmade.remove(&ticket);
    }

    /// Checks that the directive allows one more call of a stream, and puts the call into the driver.
    fn give_work(&mut self, stream: usize, fences: Vec<Ticket>) {
        assert!(self.is_all_resident, "work runs while memory is off the card");
        let stream = &mut self.streams[stream];
        let max_calls = match self.directive.run_state {
            RunState::Running if !self.directive.gives_way_to.is_empty() && self.is_other_busy => 0,
            RunState::Running if !self.directive.gives_way_to.is_empty() || self.directive.is_paced => WINDOW_CALLS,
            RunState::Running => MAX_CALLS_IN_DRIVER,
            RunState::Stepping(pause) => u32::from(self.now - stream.last_progress >= pause),
            RunState::Paused | RunState::Evicting => u32::from(self.is_stuck),
        };
        assert!(stream.calls.len() < max_calls as usize, "too much work for {:?}", self.directive);
        stream.calls.push_back(fences);
    }
}

/// Admission in its world, driven as the dispatcher drives it.
struct Model {
    admission: Admission,
    world: World,
}

impl Model {
    fn new() -> Model {
        let now = Instant::now();
        let world = World {
            now,
            directive: Directive { allowed_bytes: vec![u64::MAX], ..Directive::default() },
            is_all_resident: true,
            allocated_bytes: 0,
            streams: STREAMS.map(|_| GpuStream { calls: VecDeque::new(), last_progress: now, releases: 0 }).into(),
            open_fences: BTreeSet::new(),
            unmade: BTreeMap::new(),
            barriers: Vec::new(),
            fence_streams: BTreeMap::new(),
            holds: BTreeMap::new(),
            call_count: 0,
            overtaking_count: 0,
            is_stuck: false,
            is_other_busy: false,
        };
        Model { admission: Admission::new(now), world }
    }

    /// Has the program make one call.
    fn send(&mut self, action: Action) {
        let world = &mut self.world;
        world.call_count += 1;
        let ticket = Ticket(world.call_count);
        let call = action.call(ticket);
        if call.properties.is_fence() {
            world.open_fences.insert(ticket);
            world.fence_streams.extend(action.stream().map(|stream| (ticket, stream)));
        }
        if let Action::Hold { stream } = action {
            world.holds.insert(ticket, stream);
        }
        if let Action::Barrier { fence } = action {
            world.barriers.push((ticket, fence));
        } else {
            world.unmade.insert(ticket, action);
        }
        if let Some(admitted) = self.admission.arrive(call, world).unwrap() {
            world.make(admitted);
        }
    }

    /// Has the program release one hold that its stream has reached, if there is any.
    fn release_a_hold(&mut self) {
        let reached = self.world.holds.keys().find(|hold| !self.world.open_fences.contains(hold)).copied();
        if let Some(stream) = reached.and_then(|hold| self.world.holds.remove(&hold)) {
            self.send(Action::Release { stream });
        }
    }

    /// Lets time pass, and runs one round of the dispatcher with at most `max_steps` of unparking.
    fn round(&mut self, time: Duration, max_steps: usize) {
        let world = &mut self.world;
        world.now += time;
        for _ in 0..max_steps {
            match self.admission.unpark(world).unwrap() {
                Step::Make(admitted) => world.make(admitted),
                Step::Advanced => {}
                Step::Blocked => break,
            }
        }
        self.admission.observe_streams(world.now, world.directive.run_state, world.busy_streams().map(stream_id));
        while let Some(admitted) = self.admission.take_deferred(world) {
            world.make(admitted);
        }
        let gpu = GpuState {
            is_in_use: world.busy_streams().next().is_some(),
            is_all_resident: world.is_all_resident,
            is_swapping_unhindered: false,
        };
        self.admission.end_round(world.now, gpu);
    }

    fn calls_in_driver(&self, stream: usize) -> usize {
        self.world.streams[stream].calls.len()
    }

    /// Lifts every restriction, lets the GPU and the program go on, and checks that every call is made.
    fn run_to_end(&mut self) {
        self.world.directive = Directive { allowed_bytes: vec![u64::MAX], ..Directive::default() };
        self.world.is_all_resident = true;
        for _ in 0..=2 * self.world.call_count {
            for stream in 0..STREAMS.len() {
                self.world.finish_call(stream);
            }
            self.release_a_hold();
            self.round(Duration::ZERO, usize::MAX);
        }
        assert_eq!(self.world.unmade, BTreeMap::new(), "calls are left parked");
        assert!(self.admission.is_empty() && self.world.open_fences.is_empty());
    }
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    fn action(&mut self, world: &World) -> Action {
        let stream = self.below(STREAMS.len());
        let event = self.below(EVENTS);
        match (self.below(40), world.open_fences.last()) {
            (0..6, _) => Action::Record { stream, event },
            (6..12, _) => Action::WaitEvent { stream, event },
            (12..15, _) => Action::Fence { stream },
            (15..18, _) => Action::Hold { stream },
            (18..20, _) => Action::Query { stream },
            (20, _) => Action::DestroyEvent { event },
            (21, _) => Action::Allocate,
            (22, Some(&fence)) => Action::Barrier { fence },
            _ => Action::Launch { stream },
        }
    }

    /// Has the scheduler decide anew, and swapping follow.
    fn reschedule(&mut self, world: &mut World) {
        world.directive.run_state = match self.below(8) {
            0 => RunState::Paused,
            1 => RunState::Evicting,
            2 => RunState::Stepping(Duration::from_micros(200)),
            _ => RunState::Running,
        };
        world.directive.is_paced = self.below(2) == 0;
        world.directive.gives_way_to = if self.below(4) == 0 { vec![BusyWord(0)] } else { Vec::new() };
        world.is_other_busy = self.below(2) == 0;
        world.directive.allowed_bytes[0] = world.allocated_bytes + self.below(4) as u64 * CHUNK_BYTES;
        world.is_all_resident = self.below(8) != 0;
    }
}

#[test]
fn random_programs_keep_cudas_order_and_the_directive_and_run_to_their_end() {
    let mut overtaking_count = 0;
    for seed in 0..200 {
        println!("seed {seed}");
        let mut random = Random(seed);
        let mut model = Model::new();
        // All steps together take less time than a stream may stay busy before it counts as stuck.
        for _ in 0..1000 {
            match random.below(40) {
                0 => random.reschedule(&mut model.world),
                1..4 => model.release_a_hold(),
                4..12 => model.round(Duration::from_micros(100), 1 + random.below(8)),
                12..30 => model.world.finish_call(random.below(STREAMS.len())),
                _ => model.send(random.action(&model.world)),
            }
        }
        overtaking_count += model.world.overtaking_count;
        model.run_to_end();
    }
    assert!(overtaking_count > 2000, "only {overtaking_count} calls overtook any, so the test shows little");
}

#[test]
fn a_held_stream_stops_only_the_streams_that_cuda_orders_after_it() {
    let mut model = Model::new();
    model.send(Action::Hold { stream: 1 });
    model.send(Action::Record { stream: 1, event: 0 });
    model.send(Action::WaitEvent { stream: 3, event: 0 });
    for stream in [2, 3, 4, 0, 5, 2] {
        model.send(Action::Launch { stream });
    }
    model.round(Duration::ZERO, usize::MAX);
    // Stream 1 has the hold's fence. The second launch of stream 2 follows the legacy stream's, which is parked.
    assert_eq!(std::array::from_fn(|stream| model.calls_in_driver(stream)), [0, 1, 1, 0, 1, 1, 0]);
    model.run_to_end();
}

#[test]
fn a_barrier_for_one_stream_holds_back_only_the_others() {
    let mut model = Model::new();
    for _ in 0..3 {
        model.send(Action::Launch { stream: 3 });
        model.send(Action::Fence { stream: 3 });
        model.send(Action::Barrier { fence: Ticket(model.world.call_count) });
    }
    model.send(Action::Launch { stream: 4 });
    for expected in [[3, 0], [2, 0], [1, 0], [0, 1]] {
        model.round(Duration::ZERO, usize::MAX);
        assert_eq!([model.calls_in_driver(3), model.calls_in_driver(4)], expected);
        model.world.finish_call(3);
    }
    model.run_to_end();
}

#[test]
fn a_full_stream_takes_a_call_for_each_that_finishes() {
    let mut model = Model::new();
    for _ in 0..600 {
        model.send(Action::Launch { stream: 3 });
    }
    assert_eq!((model.calls_in_driver(3), model.world.unmade.len()), (512, 88));
    model.world.finish_call(3);
    model.round(Duration::ZERO, usize::MAX);
    assert_eq!((model.calls_in_driver(3), model.world.unmade.len()), (512, 87));
    model.run_to_end();
}

#[test]
fn a_paused_session_steps_its_other_streams_only_once_one_is_stuck() {
    let mut model = Model::new();
    model.send(Action::Launch { stream: 3 });
    model.world.directive.run_state = RunState::Paused;
    for stream in [3, 4, 4] {
        model.send(Action::Launch { stream });
    }
    for milliseconds in [0, 249, 1] {
        model.round(Duration::from_millis(milliseconds), usize::MAX);
    }
    model.world.is_stuck = true;
    model.round(Duration::ZERO, usize::MAX);
    assert_eq!([model.calls_in_driver(3), model.calls_in_driver(4)], [1, 1]);
    model.run_to_end();
}
