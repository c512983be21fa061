//! Holds the ordering against a simple model of CUDA, over seeded random programs.
//!
//! The model keeps every operation with the operations that it must follow, and finishes them in any order that CUDA
//! allows. It works out by itself what each wait covers.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;

use outboard_protocol::calls::{self, ContextId, GreenContextId, Request, Side, StreamId, TypedId, UploadTiming};

use crate::ordering::host_writes::HostWrites;
use crate::ordering::progress::Progress;
use crate::ordering::stream_set::{ContextKey, ContextRole, StreamKey, StreamKind, StreamSet};
use crate::ordering::tracker::{Tail, WaitPlan, WorkTracker};
use crate::ordering::upload_window::UploadWindow;

const SEEDS: u64 = if cfg!(miri) { 3 } else { 400 };
const STEPS: usize = 120;

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }
}

/// An operation of the model, by its position in the program.
#[derive(Clone, Copy)]
struct Op<'a>(usize, &'a [Cell<bool>]);

impl Progress for Op<'_> {
    fn is_done(&self) -> bool {
        self.1[self.0].get()
    }
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Work {
    Upload,
    Kernel,
    Fence,
}

struct Operation {
    stream: StreamKey,
    work: Work,
    follows: Vec<usize>,
    /// Whether it uses the memory of the session's other device.
    uses_peer: bool,
}

struct Model<'a> {
    tracker: WorkTracker<Op<'a>>,
    done: &'a [Cell<bool>],
    operations: Vec<Operation>,
    streams: Vec<StreamKey>,
    contexts: Vec<ContextKey>,
    /// The fences that barriers have put before all later calls of their sessions.
    barriers: Vec<usize>,
    stream_count: u64,
}

impl<'a> Model<'a> {
    /// Devices 0 and 1 are peers in session 0, and device 2 is in session 1.
    fn new(done: &'a [Cell<bool>]) -> Model<'a> {
        let green = ContextRole::Green(GreenContextId::new(0, 1));
        let roles = [(0, ContextRole::Primary), (0, green), (0, ContextRole::Created)];
        let all = roles.into_iter().chain([(1, ContextRole::Primary), (2, ContextRole::Primary)]).zip(0..);
        let key = |((ordinal, role), counter)| ContextKey {
            id: ContextId::new(ordinal as usize / 2, counter),
            ordinal,
            role,
        };
        let mut model = Model {
            tracker: WorkTracker::default(),
            done,
            operations: Vec::new(),
            streams: Vec::new(),
            contexts: all.map(key).collect(),
            barriers: Vec::new(),
            stream_count: 0,
        };
        for context in model.contexts.clone() {
            for kind in [StreamKind::Legacy, StreamKind::Blocking, StreamKind::NonBlocking] {
                model.create_stream(context, kind);
            }
        }
        model
    }

    fn create_stream(&mut self, context: ContextKey, kind: StreamKind) {
        self.stream_count += 1;
        let stream = StreamKey { id: StreamId::new(context.id.session(), self.stream_count), context, kind };
        self.tracker.add_stream(stream);
        self.streams.push(stream);
    }

    fn select(&self, is_selected: impl Fn(&Operation) -> bool) -> Vec<usize> {
        (0..self.operations.len()).filter(|index| is_selected(&self.operations[*index])).collect()
    }

    /// CUDA's rule for what new work in a stream follows.
    fn before_new_work(&self, stream: StreamKey) -> Vec<usize> {
        self.select(|earlier| {
            let kinds = (stream.kind, earlier.stream.kind);
            let is_implicit = matches!(
                kinds,
                (StreamKind::Legacy, StreamKind::Blocking) | (StreamKind::Blocking, StreamKind::Legacy)
            );
            let is_work_beside = earlier.stream.context.id == stream.context.id && earlier.work != Work::Fence;
            earlier.stream.id == stream.id || (is_implicit && is_work_beside)
        })
    }

    fn send(&mut self, stream: StreamKey, work: Work, uses_peer: bool) -> Op<'a> {
        let mut follows = match work {
            Work::Fence => self.select(|earlier| earlier.stream.id == stream.id),
            Work::Upload | Work::Kernel => self.before_new_work(stream),
        };
        let is_same_session = |fence: &&usize| self.operations[**fence].stream.id.session() == stream.id.session();
        follows.extend(self.barriers.iter().filter(is_same_session));
        let op = Op(self.operations.len(), self.done);
        self.operations.push(Operation { stream, work, follows, uses_peer });

        let to = Side::packed(0, [1; 3]);
        let request: Request = match work {
            Work::Fence => calls::Fence.into(),
            Work::Upload => calls::Upload { to, extent: [1; 3], timing: UploadTiming::InOrder }.into(),
            Work::Kernel => calls::Forwarded { opcode: outboard_abi::table::Opcode::cuGraphLaunch }.into(),
        };
        if uses_peer {
            self.tracker.note_peer_copy(stream.id);
        }
        self.tracker.note_call(stream.id, &request.properties(), 0, op);
        op
    }

    fn fence(&mut self, id: StreamId) -> Option<Op<'a>> {
        match self.tracker.tail_of(id).unwrap().1 {
            Tail::Idle => None,
            Tail::Fenced(fence) => {
                assert_eq!(self.operations[fence.0].work, Work::Fence, "the worker reports only fences");
                Some(fence)
            }
            Tail::Unfenced => {
                let stream = *self.streams.iter().find(|stream| stream.id == id).expect("a live stream");
                Some(self.send(stream, Work::Fence, false))
            }
        }
    }

    /// Returns the unfinished ones among some operations and all that they follow.
    fn unfinished_closure(&self, mut open: Vec<usize>) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        while let Some(index) = open.pop() {
            if !self.done[index].get() && found.insert(index) {
                open.extend(&self.operations[index].follows);
            }
        }
        found
    }

    fn finish(&self, operations: Vec<usize>) {
        for index in self.unfinished_closure(operations) {
            self.done[index].set(true);
        }
    }

    /// CUDA's rule for what a wait covers.
    fn covered_by(&self, set: StreamSet) -> Vec<usize> {
        match set {
            StreamSet::Stream(stream) if stream.kind != StreamKind::Legacy => {
                self.select(|it| it.stream.id == stream.id)
            }
            StreamSet::Stream(stream) | StreamSet::BeforeNext(stream) => self.before_new_work(stream),
            StreamSet::Context(context) => self.select(|it| {
                let is_green_part = it.stream.context.id == self.contexts[1].id && context.id == self.contexts[0].id;
                it.stream.context.id == context.id || is_green_part
            }),
            StreamSet::Memory { session, ordinal, .. } => self.select(|it| {
                it.stream.context.ordinal == ordinal || (it.uses_peer && it.stream.id.session() == session)
            }),
            StreamSet::Session(session) => self.select(|it| it.stream.id.session() == session),
            StreamSet::ImplicitlyOrdered(_) => unreachable!("no call waits for this set"),
        }
    }

    /// Makes a wait as the client does, and checks what the program could see afterwards.
    fn wait(&mut self, set: StreamSet, seed: u64) -> WaitPlan {
        let covered = self.covered_by(set);
        let plan = self.tracker.plan_wait(set);
        let (WaitPlan::Wait(streams) | WaitPlan::Barrier(streams)) = &plan;
        let fences = Vec::from_iter(streams.iter().filter_map(|id| self.fence(*id)).map(|fence| fence.0));
        match &plan {
            WaitPlan::Wait(_) => self.finish(fences),
            WaitPlan::Barrier(streams) => {
                self.barriers.extend(fences);
                self.tracker.note_barrier(streams);
            }
        }
        let before_barriers = self.unfinished_closure(self.barriers.clone());
        for index in self.unfinished_closure(covered) {
            let work = self.operations[index].work;
            assert_ne!(work, Work::Kernel, "seed {seed}: a wait for {set:?} left kernel {index} running");
            let is_ordered = work == Work::Fence || before_barriers.contains(&index);
            assert!(is_ordered, "seed {seed}: later calls may overtake upload {index} after a wait for {set:?}");
        }
        plan
    }

    fn random_set(&self, random: &mut Random, stream: StreamKey) -> StreamSet {
        let ContextKey { id, ordinal, .. } = stream.context;
        match random.below(6) {
            0 | 1 => StreamSet::Stream(stream),
            2 => StreamSet::BeforeNext(stream),
            3 => StreamSet::Context(stream.context),
            4 => StreamSet::Memory { session: id.session(), ordinal, peer_bit: 1 << (ordinal % 2) },
            _ => StreamSet::Session(id.session()),
        }
    }

    fn replace_stream(&mut self, stream: StreamKey) {
        self.fence(stream.id);
        self.tracker.destroy_stream(stream.id);
        self.streams.retain(|other| other.id != stream.id);
        self.create_stream(stream.context, stream.kind);
    }
}

fn unfinished_flags(count: usize) -> Vec<Cell<bool>> {
    vec![Cell::new(false); count]
}

#[test]
fn a_wait_never_leaves_a_kernel_running_or_an_upload_unordered() {
    let mut skipped = 0;
    let mut awaited = 0;
    for seed in 0..SEEDS {
        let done = unfinished_flags(20 * STEPS);
        let mut model = Model::new(&done);
        let mut random = Random(seed);
        for _ in 0..STEPS {
            let stream = random.pick(&model.streams);
            let uses_peer = stream.context.ordinal < 2 && random.below(5) == 0;
            match random.below(12) {
                0..=4 => _ = model.send(stream, Work::Upload, uses_peer),
                5 | 6 => _ = model.send(stream, Work::Kernel, uses_peer),
                7 if !model.operations.is_empty() => model.finish(vec![random.below(model.operations.len())]),
                8 if stream.kind != StreamKind::Legacy => model.replace_stream(stream),
                _ => match model.wait(model.random_set(&mut random, stream), seed) {
                    WaitPlan::Barrier(_) => skipped += 1,
                    WaitPlan::Wait(streams) => awaited += streams.len().min(1) as u64,
                },
            }
        }
        for session in [0, 1] {
            model.wait(StreamSet::Session(session), seed);
        }
        model.tracker.forget_finished();
        assert_eq!(model.tracker.stream_count(), model.streams.len(), "seed {seed}: a destroyed stream is still kept");
    }
    assert!(skipped > 3 * SEEDS && awaited > 3 * SEEDS, "{skipped} waits were skipped, and {awaited} were not");
}

#[test]
fn no_wait_is_skipped_once_another_process_can_see_the_memory() {
    let done = unfinished_flags(8);
    let mut model = Model::new(&done);
    let stream = model.streams[2];
    model.send(stream, Work::Upload, false);
    assert_eq!(model.wait(StreamSet::Stream(stream), 0), WaitPlan::Barrier(vec![stream.id]));
    model.tracker.note_sharing();
    model.send(stream, Work::Upload, false);
    assert_eq!(model.wait(StreamSet::Stream(stream), 0), WaitPlan::Wait(vec![stream.id]));
}

#[test]
fn a_stream_runs_a_bounded_number_of_calls_ahead_of_a_gpu_that_finishes_nothing() {
    let done = unfinished_flags(1);
    let mut model = Model::new(&done);
    let id = model.streams[2].id;
    let launch = calls::Forwarded { opcode: outboard_abi::table::Opcode::cuGraphLaunch }.properties();
    let payload_bytes = 63 << 10;
    let mut sent = 0;
    while !model.tracker.has_full_batch(id) || model.tracker.end_batch(id, Some(Op(0, &done))).is_none() {
        model.tracker.note_call(id, &launch, payload_bytes, Op(0, &done));
        sent += 1;
    }
    assert_eq!(sent, 13 * 64);
}

#[test]
fn uploads_stay_within_the_window_and_wait_for_other_streams_only_at_its_end() {
    const MIB: usize = 1 << 20;
    for seed in 0..SEEDS / 3 {
        let done = unfinished_flags(2000);
        let mut random = Random(seed);
        let scale = 1 + seed as usize % 2;
        let mut window = UploadWindow::default();
        let mut batches: Vec<(StreamId, usize)> = Vec::new();
        for _ in 0..400 {
            let stream = StreamId::new(0, random.below(3) as u64);
            let waiting_bytes = |batches: &[(StreamId, usize)]| -> usize {
                batches.iter().zip(&done).filter(|(_, is_done)| !is_done.get()).map(|(batch, _)| batch.1).sum()
            };
            while let Some(Op(blocker, _)) = window.find_blocker(stream, scale * 32 * MIB) {
                let least = if batches[blocker].0 == stream { scale * 48 * MIB } else { scale * 64 * MIB };
                assert!(waiting_bytes(&batches) > least, "seed {seed}: an upload waited with room to spare");
                done[blocker].set(true);
            }
            assert!(waiting_bytes(&batches) <= scale * 64 * MIB, "seed {seed}");
            for (stream, len_bytes) in window.count(stream, 1 + random.below(MIB)).into_iter().flatten() {
                window.add_fenced(stream, Op(batches.len(), &done), len_bytes);
                batches.push((stream, len_bytes));
            }
        }
    }
}

#[test]
fn the_writers_of_a_range_are_exactly_the_unfinished_ones_that_overlap_it() {
    for seed in 0..SEEDS / 3 {
        let done = unfinished_flags(STEPS);
        let mut random = Random(seed);
        let mut writes = HostWrites::default();
        let mut all: Vec<Range<u64>> = Vec::new();
        for index in 0..STEPS {
            let start = random.below(100) as u64;
            all.push(start..start + 1 + random.below(9) as u64);
            writes.add_write(Op(index, &done), all[index].clone());
            done[random.below(index + 1)].set(true);
            if random.below(8) == 0 {
                let address = random.below(100) as u64;
                let expected = (0..=index).filter(|it| !done[*it].get() && all[*it].contains(&address));
                let asked = address..address + 1;
                assert!(writes.find_writers(&asked).map(|(fence, _)| fence.0).eq(expected), "seed {seed}");
            }
        }
    }
}
