//! One warp. Lanes that are at the same place form a path, and execute together.
//!
//! The earliest path runs first, so paths join again where their branches meet. A path that spins gives way to
//! the others, since a lane may be waiting for another of its own warp.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use outboard_abi::cuda::*;

use super::Fault;
use super::grid::Env;
use super::memory::Local;
use crate::program::*;

pub const BARRIERS: usize = 16;
/// How many instructions a warp runs before the next gets its turn.
const TURN: usize = 2048;
/// A path that has polled this often in a row is taken to be spinning.
const PATIENCE: u32 = 16;
/// Shorter sleeps are only a way to give way.
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
const MAX_CALL_DEPTH: usize = 1024;
const MAX_STACK_BYTES: usize = 1 << 20;

/// Where a running function keeps its registers and its local memory.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Frame {
    function: usize,
    pub registers: usize,
    pub local: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Nothing,
    /// For the other paths to have a turn.
    Turn,
    Until(Instant),
    Collective,
    Barrier(usize),
    Cluster,
}

#[derive(Clone)]
pub struct Path {
    pub mask: u32,
    pub pc: usize,
    pub frame: Frame,
    /// The call instruction and the frame of each caller.
    callers: Vec<(usize, Frame)>,
    pub wait: Wait,
}

impl Path {
    fn position(&self) -> impl Iterator<Item = usize> {
        self.callers.iter().map(|caller| caller.0).chain([self.pc])
    }

    fn is_free(&self) -> bool {
        matches!(self.wait, Wait::Nothing | Wait::Turn)
    }

    fn is_beside(&self, other: &Path) -> bool {
        self.frame == other.frame && self.callers == other.callers
    }

    /// Takes some lanes out, as a path of their own.
    pub fn split(&mut self, mask: u32) -> Path {
        self.mask &= !mask;
        Path { mask, ..self.clone() }
    }

    /// Goes on past the instruction that it waits at.
    pub fn resume(&mut self) {
        (self.pc, self.wait) = (self.pc + 1, Wait::Nothing);
    }
}

/// A warp's part in one of its block's barriers.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    pub lanes: u32,
    pub ayes: u32,
    /// How many warps the barrier is for, if not all.
    pub warps: Option<usize>,
}

#[derive(Default)]
pub struct Warp {
    /// Its number in its block.
    pub index: usize,
    pub alive: u32,
    pub paths: Vec<Path>,
    pub registers: Vec<Row>,
    /// Holds a result until the operands, one of which it may replace, are done with.
    result: Row,
    pub local: [Local; WARP_SIZE],
    pub arrivals: [Arrival; BARRIERS],
    /// The barriers at which it has lanes, a bit each.
    pub at_barriers: u16,
    pub at_cluster_barrier: u32,
}

impl Warp {
    /// Starts a kernel. Like a real card, it clears neither registers nor local memory.
    pub fn start(&mut self, program: &Program, function: usize, index: usize, mask: u32) -> Result<(), Fault> {
        (self.index, self.alive, self.at_barriers, self.at_cluster_barrier) = (index, mask, 0, 0);
        self.arrivals = Default::default();
        let frame = Frame { function, ..Frame::default() };
        let pc = self.enter(program, frame, mask)?;
        self.paths.push(Path { mask, pc, frame, callers: Vec::new(), wait: Wait::Nothing });
        Ok(())
    }

    /// Makes room for a frame, and gives its function's first instruction.
    fn enter(&mut self, program: &Program, frame: Frame, mask: u32) -> Result<usize, Fault> {
        let function = &program.functions[frame.function];
        if frame.local + function.frame_bytes > MAX_STACK_BYTES {
            return Err(stack_overflow());
        }
        self.registers.resize(self.registers.len().max(frame.registers + function.registers), [0; WARP_SIZE]);
        let words = (frame.local + function.frame_bytes).div_ceil(8);
        for lane in lanes(mask) {
            self.registers[frame.registers + FRAME as usize][lane] = frame.local as u64;
            if self.local[lane].len() < words {
                self.local[lane].resize(words, 0);
            }
        }
        Ok(function.start)
    }

    pub fn row<'a>(&'a self, env: &Env<'a>, frame: Frame, source: Src) -> &'a Row {
        row(&self.registers, env.constants, frame, source)
    }

    fn assign(&mut self, frame: Frame, register: Reg, mask: u32, values: &Row) {
        merge(&mut self.registers[frame.registers + register as usize], mask, values);
    }

    pub fn set(&mut self, frame: Frame, register: Reg, lane: usize, value: u64) {
        self.registers[frame.registers + register as usize][lane] = value;
    }

    /// The lanes in which a predicate holds.
    pub fn ayes(&self, env: &Env, frame: Frame, predicate: Src) -> u32 {
        self.row(env, frame, predicate).iter().enumerate().fold(0, |mask, (lane, it)| mask | (*it as u32 & 1) << lane)
    }

    pub fn take_turn(&mut self, env: &mut Env) -> Result<(), Fault> {
        let end = env.steps + TURN;
        let all_have_run = self.paths.iter().all(|path| path.wait != Wait::Nothing);
        for path in &mut self.paths {
            match path.wait {
                Wait::Turn if all_have_run => path.wait = Wait::Nothing,
                Wait::Until(time) if time <= Instant::now() => path.wait = Wait::Nothing,
                _ => {}
            }
        }
        while env.steps < end
            && let Some(mut path) = self.next_path()
        {
            self.follow(env, &mut path, end)?;
            if path.mask != 0 {
                self.paths.push(path);
            }
            if self.paths.iter().any(|path| path.wait == Wait::Collective) {
                self.meet(env, false);
            }
        }
        Ok(())
    }

    /// Takes out the earliest path that can run, joined by all that are at the same place.
    fn next_path(&mut self) -> Option<Path> {
        let ready = self.paths.iter().enumerate().filter(|(_, path)| path.wait == Wait::Nothing);
        let mut path = self.paths.swap_remove(ready.min_by(|a, b| a.1.position().cmp(b.1.position()))?.0);
        self.paths.retain(|other| {
            let joins = other.is_free() && other.pc == path.pc && other.is_beside(&path);
            path.mask |= if joins { other.mask } else { 0 };
            !joins
        });
        Some(path)
    }

    /// Runs a path until it waits, or until it is time to choose among the paths again.
    fn follow(&mut self, env: &mut Env, path: &mut Path, end: usize) -> Result<(), Fault> {
        let ahead = self.paths.iter().filter(|other| other.is_free() && other.pc > path.pc && other.is_beside(path));
        let meeting = ahead.map(|other| other.pc).min().unwrap_or(usize::MAX);
        let (program, polls_before) = (env.program, env.polls);
        while path.pc < meeting {
            let Instruction { guard, op } = &program.code[path.pc];
            env.steps += 1;
            let mask = guard.map_or(path.mask, |(predicate, wanted)| {
                path.mask & (self.ayes(env, path.frame, Src::Reg(predicate)) ^ if wanted { 0 } else { u32::MAX })
            });
            match op {
                _ if mask == 0 => path.pc += 1,
                Op::Flow(flow) => {
                    let splits = mask != path.mask;
                    if splits {
                        let mut rest = path.split(path.mask & !mask);
                        rest.resume();
                        self.paths.push(rest);
                    }
                    let (pc, depth) = (path.pc, path.callers.len());
                    self.steer(env, path, flow)?;
                    let loops = matches!(flow, Flow::Branch(_)) && path.pc <= pc;
                    if loops && (env.steps >= end || env.polls - polls_before >= PATIENCE.into()) {
                        path.wait = Wait::Turn;
                    }
                    let changes_function = path.callers.len() != depth;
                    if splits || changes_function || path.mask == 0 || path.wait != Wait::Nothing {
                        break;
                    }
                }
                op => {
                    self.execute(env, path.frame, mask, op)?;
                    path.pc += 1;
                }
            }
        }
        Ok(())
    }

    pub fn addresses(&self, env: &Env, frame: Frame, at: &Address) -> Row {
        let bits = if at.space == StateSpace::Shared { u32::MAX.into() } else { u64::MAX };
        self.row(env, frame, at.base).map(|base| base.wrapping_add(at.offset) & bits)
    }

    fn execute(&mut self, env: &mut Env, frame: Frame, mask: u32, op: &Op) -> Result<(), Fault> {
        match op {
            Op::Alu { f, to, from } => {
                let source = |index: usize| row(&self.registers, env.constants, frame, from[index]);
                f(&mut self.result, mask, [source(0), source(1), source(2), source(3)]);
                merge(&mut self.registers[frame.registers + *to as usize], mask, &self.result);
            }
            Op::Special { to, which } => {
                let row = env.special(*which, self.index, mask);
                self.assign(frame, *to, mask, &row);
            }
            Op::Load { at, bytes, signed, to, polls } => {
                env.polls += u64::from(*polls);
                let addresses = active(&self.addresses(env, frame, at), mask);
                let sign = u64::from(*signed) << (8 * bytes - 1);
                if let Some((place, low)) = env.memory.locate_all(at.space, &addresses, bytes * to.len(), false) {
                    for (index, register) in to.iter().enumerate() {
                        let offsets = addresses.map(|address| address - low + (index * bytes) as u64);
                        let values = place.gather(*bytes, &offsets).map(|value| (value ^ sign).wrapping_sub(sign));
                        self.assign(frame, *register, mask, &values);
                    }
                    return Ok(());
                }
                for lane in lanes(mask) {
                    let place =
                        env.memory.locate(&mut self.local[lane], at.space, addresses[lane], bytes * to.len(), false)?;
                    for (index, register) in to.iter().enumerate() {
                        let value = (place.load(index, *bytes) ^ sign).wrapping_sub(sign);
                        self.registers[frame.registers + *register as usize][lane] = value;
                    }
                }
            }
            Op::Store { at, bytes, from } => {
                env.changed |= !matches!(at.space, StateSpace::Local | StateSpace::Param);
                let addresses = self.addresses(env, frame, at);
                let constants = env.constants;
                if let Some((place, low)) =
                    env.memory.locate_all(at.space, &active(&addresses, mask), bytes * from.len(), true)
                {
                    for (index, source) in from.iter().enumerate() {
                        let (values, shift) = (row(&self.registers, constants, frame, *source), bytes.ilog2());
                        lanes(mask).for_each(|lane| {
                            place.store(((addresses[lane] - low) >> shift) as usize + index, *bytes, values[lane])
                        });
                    }
                    return Ok(());
                }
                for lane in lanes(mask) {
                    let place = env.memory.locate(
                        &mut self.local[lane],
                        at.space,
                        addresses[lane],
                        bytes * from.len(),
                        true,
                    )?;
                    for (index, source) in from.iter().enumerate() {
                        place.store(index, *bytes, row(&self.registers, constants, frame, *source)[lane]);
                    }
                }
            }
            Op::Atomic { at, bytes, update, to, from } => {
                let (addresses, [b, c]) = (self.addresses(env, frame, at), from.map(|it| *self.row(env, frame, it)));
                let mut changed = false;
                for lane in lanes(mask) {
                    let place = env.memory.locate(&mut self.local[lane], at.space, addresses[lane], *bytes, true)?;
                    let old = place.update(&|old| update(old, b[lane], c[lane]));
                    changed |= place.load(0, *bytes) != old;
                    self.set(frame, *to, lane, old);
                }
                env.changed |= changed;
                env.polls += 1;
            }
            Op::Copy { to, from, piece_bytes: size, len, valid } => {
                let (targets, sources) = (self.addresses(env, frame, to), self.addresses(env, frame, from));
                for lane in lanes(mask) {
                    let [len, valid] = [len, valid].map(|it| self.row(env, frame, *it)[lane] as u32 as usize);
                    for done in (0..len).step_by(*size) {
                        let [source, target] = [sources[lane], targets[lane]].map(|it| it.wrapping_add(done as u64));
                        let (local, mut data) = (&mut self.local[lane], [0; 16]);
                        if valid > done {
                            let source = env.memory.locate(local, from.space, source, *size, false)?;
                            (0..*size.min(&(valid - done))).for_each(|index| data[index] = source.load(index, 1));
                        }
                        let target = env.memory.locate(local, to.space, target, *size, true)?;
                        (0..*size).for_each(|index| target.store(index, 1, data[index]));
                    }
                }
            }
            Op::Matrix(matrix) => self.matrix(env, frame, matrix)?,
            Op::Image(access) => lanes(mask).try_for_each(|lane| self.image(env, frame, lane, access))?,
            Op::Fence => {
                std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
                env.polls += 1;
            }
            Op::Flow(_) => unreachable!("`follow` handles these"),
        }
        Ok(())
    }

    /// Executes an instruction that moves the whole path on, or makes it wait.
    fn steer(&mut self, env: &mut Env, path: &mut Path, flow: &Flow) -> Result<(), Fault> {
        let first_lane = path.mask.trailing_zeros() as usize;
        let uniform = |source| self.row(env, path.frame, source)[first_lane] as u32;
        match flow {
            Flow::Branch(label) => path.pc = env.program.labels[*label],
            Flow::Call(call) => self.call(env, path, call)?,
            Flow::Return if !path.callers.is_empty() => {
                let (pc, caller) = path.callers[path.callers.len() - 1];
                if let Op::Flow(Flow::Call(call)) = &env.program.code[pc].op {
                    let results = &env.program.functions[path.frame.function].results;
                    self.pass(env, path.mask, (path.frame, results), (caller, &call.results))?;
                }
                path.callers.pop();
                (path.pc, path.frame) = (pc + 1, caller);
            }
            Flow::Return | Flow::Exit => self.alive &= !std::mem::take(&mut path.mask),
            Flow::Trap => return Err(Fault(CUDA_ERROR_LAUNCH_FAILED, "trap".into())),
            Flow::Sleep(nanoseconds) => {
                let time = Duration::from_nanos(uniform(*nanoseconds).into()).min(LONGEST_SLEEP);
                path.pc += 1;
                path.wait = if time < SHORTEST_SLEEP { Wait::Turn } else { Wait::Until(Instant::now() + time) };
                env.polls += 1;
            }
            Flow::Barrier { id, threads, wait, tally } => {
                let (id, warps) =
                    (uniform(*id) as usize % BARRIERS, threads.map(|it| uniform(it) as usize / WARP_SIZE));
                let ayes = tally.map_or(0, |(_, _, predicate)| self.ayes(env, path.frame, predicate)) & path.mask;
                let arrival = &mut self.arrivals[id];
                *arrival = Arrival { lanes: arrival.lanes | path.mask, ayes: arrival.ayes | ayes, warps };
                self.at_barriers |= 1 << id;
                (path.pc, path.wait) = if *wait { (path.pc, Wait::Barrier(id)) } else { (path.pc + 1, Wait::Turn) };
            }
            Flow::ClusterArrive => {
                self.at_cluster_barrier |= path.mask;
                path.resume();
            }
            Flow::ClusterWait if self.at_cluster_barrier & path.mask == 0 => path.resume(),
            Flow::ClusterWait => path.wait = Wait::Cluster,
            Flow::Collective { .. } => path.wait = Wait::Collective,
        }
        Ok(())
    }

    fn call(&mut self, env: &mut Env, path: &mut Path, call: &Call) -> Result<(), Fault> {
        let program = env.program;
        let function = match call.callee {
            Callee::Builtin(builtin) => return self.builtin(env, path, builtin, call).map(|()| path.resume()),
            Callee::Function(function) => function,
            Callee::Pointer(pointer) => {
                let targets = self.row(env, path.frame, pointer);
                let target = targets[path.mask.trailing_zeros() as usize];
                let others =
                    lanes(path.mask).filter(|&lane| targets[lane] != target).fold(0, |it, lane| it | 1 << lane);
                if others != 0 {
                    self.paths.push(path.split(others));
                }
                target.wrapping_sub(CODE_WINDOW) as usize
            }
        };
        let Some(callee) = program.functions.get(function) else {
            return Err(Fault(CUDA_ERROR_INVALID_PC, "a call through a bad pointer".into()));
        };
        if path.callers.len() == MAX_CALL_DEPTH {
            return Err(stack_overflow());
        }
        let caller = &program.functions[path.frame.function];
        let local = (path.frame.local + caller.frame_bytes).next_multiple_of(64);
        let frame = Frame { function, registers: path.frame.registers + caller.registers, local };
        let start = self.enter(program, frame, path.mask)?;
        self.pass(env, path.mask, (path.frame, &call.arguments), (frame, &callee.parameters))?;
        path.callers.push((path.pc, path.frame));
        (path.pc, path.frame) = (start, frame);
        Ok(())
    }

    /// Copies arguments or results from one frame to another.
    fn pass(&mut self, env: &mut Env, mask: u32, from: (Frame, &[Place]), to: (Frame, &[Place])) -> Result<(), Fault> {
        for (source, target) in from.1.iter().zip(to.1) {
            let len_bytes = |place: &Place| if let Place::Frame(place) = place { place.len_bytes } else { 8 };
            for offset in (0..len_bytes(source).min(len_bytes(target))).step_by(8) {
                for lane in lanes(mask) {
                    let word = self.fetch(env, from.0, lane, *source, offset)?;
                    self.deliver(env, to.0, lane, *target, offset, word)?;
                }
            }
        }
        Ok(())
    }

    /// Up to eight bytes of an argument or a result, from `offset` on.
    pub fn fetch(
        &mut self,
        env: &mut Env,
        frame: Frame,
        lane: usize,
        place: Place,
        offset: usize,
    ) -> Result<u64, Fault> {
        match place {
            Place::Value(source) => Ok(self.row(env, frame, source)[lane]),
            Place::Frame(place) => pieces(frame, place, offset).try_fold(0, |word, (address, size, shift)| {
                Ok(word | env.memory.read(&mut self.local[lane], address, size)? << shift)
            }),
        }
    }

    pub fn deliver(
        &mut self,
        env: &mut Env,
        frame: Frame,
        lane: usize,
        place: Place,
        offset: usize,
        word: u64,
    ) -> Result<(), Fault> {
        match place {
            Place::Value(Src::Reg(register)) => self.set(frame, register, lane, word),
            Place::Value(Src::Const(_)) => {}
            Place::Frame(place) => pieces(frame, place, offset).try_for_each(|(address, size, shift)| {
                env.memory.write(&mut self.local[lane], address, size, word >> shift)
            })?,
        }
        Ok(())
    }
}

fn row<'a>(registers: &'a [Row], constants: &'a [Row], frame: Frame, source: Src) -> &'a Row {
    match source {
        Src::Reg(register) => &registers[frame.registers + register as usize],
        Src::Const(index) => &constants[index as usize],
    }
}

fn merge(row: &mut Row, mask: u32, values: &Row) {
    if mask == u32::MAX { *row = *values } else { lanes(mask).for_each(|lane| row[lane] = values[lane]) }
}

/// Gives the lanes outside a mask the value of one inside it, so that all can be treated alike.
fn active(values: &Row, mask: u32) -> Row {
    let mut row = [values[mask.trailing_zeros() as usize]; WARP_SIZE];
    merge(&mut row, mask, values);
    row
}

/// The generic address, size and shift of the aligned pieces that make up one word of a place in a frame.
fn pieces(frame: Frame, place: Param, offset: usize) -> impl Iterator<Item = (u64, usize, usize)> {
    let (start, len) = (frame.local + place.offset + offset, place.len_bytes.saturating_sub(offset).min(8));
    let size = 1 << (start | len | 8).trailing_zeros();
    (0..len).step_by(size).map(move |at| (LOCAL_WINDOW + (start + at) as u64, size, 8 * at))
}

fn stack_overflow() -> Fault {
    Fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a thread's stack overflowed".into())
}
