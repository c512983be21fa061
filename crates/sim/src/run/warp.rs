//! [`Warp`]: the registers of 32 threads, and the choice of which of them run next.
//!
//! Lanes that are at the same instruction form a [`Path`], and execute together. A divergent branch splits a path. The
//! path that is earliest in the code runs first, so paths merge again where their branches meet. A path that seems to
//! spin yields to the others, since it may be waiting for another lane of its own warp.

use std::time::{Duration, Instant};

use outboard_abi::cuda::*;

use super::Fault;
use super::env::Env;
use crate::program::*;

/// The number of barriers that a block has.
pub const BARRIERS: usize = 16;
/// How many instructions a warp executes before the next warp gets its turn.
const TURN_STEPS: usize = 2048;
/// A path that has polled this often with no pause is taken to be spinning.
const SPIN_POLLS: u64 = 16;
/// A shorter `nanosleep` only yields.
const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// One running call of a function.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Frame {
    /// The function's index in the program.
    pub function: usize,
    /// The index in the warp's registers of the function's register 0.
    pub first_register: usize,
    /// The local address of the function's variables.
    pub local_address: usize,
}

impl Frame {
    /// Returns the index in the warp's registers of one of the function's registers.
    pub fn index_of(self, register: Reg) -> usize {
        self.first_register + register as usize
    }
}

/// A function that waits for a call to return.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Caller {
    /// The index of the call instruction.
    pub pc: usize,
    /// The calling function's frame.
    pub frame: Frame,
}

/// What a path waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// Nothing: the path can run.
    Nothing,
    /// For every other path of the warp to have had a turn.
    Turn,
    /// For the end of a `nanosleep`.
    Until(Instant),
    /// For the other lanes that take part in a collective instruction.
    Collective,
    /// For one of the block's barriers to open.
    Barrier(usize),
    /// For the cluster's barrier to open.
    ClusterBarrier,
}

/// Lanes that are at the same instruction, with the same callers.
#[derive(Clone)]
pub struct Path {
    /// The lanes.
    pub mask: u32,
    /// The index of the instruction that the lanes execute next, or wait at.
    pub pc: usize,
    /// The running function's frame.
    pub frame: Frame,
    /// The callers, starting with the kernel.
    pub callers: Vec<Caller>,
    /// What the path waits for.
    pub wait: Wait,
}

impl Path {
    /// Returns how far the path has got in each function, starting with the kernel. Paths are ordered by this.
    fn position(&self) -> impl Iterator<Item = usize> {
        self.callers.iter().map(|caller| caller.pc).chain([self.pc])
    }

    /// Returns whether another path may merge with this one when it gets to the same instruction.
    fn can_merge_with(&self, other: &Path) -> bool {
        matches!(self.wait, Wait::Nothing | Wait::Turn) && self.frame == other.frame && self.callers == other.callers
    }

    /// Returns the path's lowest lane.
    pub fn first_lane(&self) -> usize {
        self.mask.trailing_zeros() as usize
    }

    /// Takes some lanes out, as a path of their own.
    pub fn split_off(&mut self, mask: u32) -> Path {
        self.mask &= !mask;
        Path { mask, ..self.clone() }
    }

    /// Moves the path past its instruction, and lets it run.
    pub fn resume(&mut self) {
        self.pc += 1;
        self.wait = Wait::Nothing;
    }
}

/// What a warp has brought to one of its block's barriers.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    /// The lanes that have arrived.
    pub lanes: u32,
    /// Those of them whose predicate is true, if the barrier has a reduction.
    pub true_lanes: u32,
    /// How many warps the barrier is for, unless it is for the whole block.
    pub expected_warps: Option<usize>,
}

/// The state of one warp.
#[derive(Default)]
pub struct Warp {
    /// The warp's number in its block.
    pub index: usize,
    /// The lanes that have not exited.
    pub alive: u32,
    /// The paths, apart from one that is running.
    pub paths: Vec<Path>,
    /// The registers of the kernel, and then of each function that it has called.
    pub registers: Vec<Row>,
    /// An arithmetic instruction's result while it is computed, since its register may also be an operand.
    pub scratch: Row,
    /// Each lane's local memory, in words so that it is aligned.
    pub local: [Vec<u64>; WARP_SIZE],
    /// The warp's arrival at each of the block's barriers.
    pub arrivals: [Arrival; BARRIERS],
    /// The barriers at which any lane has arrived, with one bit for each.
    pub pending_barriers: u16,
    /// The lanes that have arrived at the cluster's barrier.
    pub at_cluster_barrier: u32,
}

impl Warp {
    /// Starts a kernel in the lanes of a mask. As on a real GPU, registers and local memory are not cleared.
    pub fn start(&mut self, program: &Program, function: usize, index: usize, mask: u32) -> Result<(), Fault> {
        self.index = index;
        self.alive = mask;
        self.arrivals = Default::default();
        self.pending_barriers = 0;
        self.at_cluster_barrier = 0;
        let frame = Frame { function, ..Frame::default() };
        let pc = self.allocate_frame(program, frame, mask)?;
        self.paths.push(Path { mask, pc, frame, callers: Vec::new(), wait: Wait::Nothing });
        Ok(())
    }

    /// Returns an operand's value in every lane.
    pub fn read<'a>(&'a self, env: &Env<'a>, frame: Frame, source: Src) -> &'a Row {
        read_operand(&self.registers, env.constants, frame, source)
    }

    /// Sets a register in one lane.
    pub fn set(&mut self, frame: Frame, register: Reg, lane: usize, value: u64) {
        self.registers[frame.index_of(register)][lane] = value;
    }

    /// Returns the lanes in which a predicate is true.
    fn true_lanes(&self, env: &Env, frame: Frame, predicate: Src) -> u32 {
        let values = self.read(env, frame, predicate).iter().enumerate();
        values.fold(0, |mask, (lane, value)| mask | (*value as u32 & 1) << lane)
    }

    /// Runs the warp's paths until none can run, or its turn is over.
    pub fn take_turn(&mut self, env: &mut Env) -> Result<(), Fault> {
        let last_step = env.activity.steps + TURN_STEPS;
        let all_have_had_a_turn = self.paths.iter().all(|path| path.wait != Wait::Nothing);
        for path in &mut self.paths {
            match path.wait {
                Wait::Turn if all_have_had_a_turn => path.wait = Wait::Nothing,
                Wait::Until(time) if time <= Instant::now() => path.wait = Wait::Nothing,
                _ => {}
            }
        }
        while env.activity.steps < last_step
            && let Some(mut path) = self.take_next_path()
        {
            self.run_path(env, &mut path, last_step)?;
            if path.mask != 0 {
                self.paths.push(path);
            }
            if self.paths.iter().any(|path| path.wait == Wait::Collective) {
                self.complete_collectives(env);
            }
        }
        Ok(())
    }

    /// Takes out the earliest path that can run, merged with all others that are at the same instruction.
    fn take_next_path(&mut self) -> Option<Path> {
        let runnable = self.paths.iter().enumerate().filter(|(_, path)| path.wait == Wait::Nothing);
        let (earliest, _) = runnable.min_by(|(_, a), (_, b)| a.position().cmp(b.position()))?;
        let mut path = self.paths.swap_remove(earliest);
        self.paths.retain(|other| {
            let merges = other.pc == path.pc && other.can_merge_with(&path);
            if merges {
                path.mask |= other.mask;
            }
            !merges
        });
        Some(path)
    }

    /// Runs a path until it waits, catches up with another path, splits, or enters or leaves a function.
    fn run_path(&mut self, env: &mut Env, path: &mut Path, last_step: usize) -> Result<(), Fault> {
        let ahead = self.paths.iter().filter(|other| other.pc > path.pc && other.can_merge_with(path));
        let merge_pc = ahead.map(|other| other.pc).min().unwrap_or(usize::MAX);
        let program = env.program;
        let polls_before = env.activity.polls;
        while path.pc < merge_pc {
            let Instruction { guard, op } = &program.code[path.pc];
            env.activity.steps += 1;
            let mut mask = path.mask;
            if let Some(Guard { predicate, is_negated }) = *guard {
                let true_lanes = self.true_lanes(env, path.frame, Src::Reg(predicate));
                mask &= if is_negated { !true_lanes } else { true_lanes };
            }
            if mask == 0 {
                path.pc += 1;
                continue;
            }
            let Op::Flow(flow) = op else {
                self.execute(env, path.frame, mask, op)?;
                path.pc += 1;
                continue;
            };
            let diverges = mask != path.mask;
            if diverges {
                let mut skipping = path.split_off(path.mask & !mask);
                skipping.resume();
                self.paths.push(skipping);
            }
            let old_pc = path.pc;
            let old_depth = path.callers.len();
            self.execute_flow(env, path, flow)?;
            // Only a backward branch can keep a path running for long, so only there does it yield.
            let is_loop = matches!(flow, Flow::Branch(_)) && path.pc <= old_pc;
            if is_loop && (env.activity.steps >= last_step || env.activity.polls - polls_before >= SPIN_POLLS) {
                path.wait = Wait::Turn;
            }
            if diverges || path.callers.len() != old_depth || path.mask == 0 || path.wait != Wait::Nothing {
                break;
            }
        }
        Ok(())
    }

    /// Executes an instruction that moves a whole path, or makes it wait.
    fn execute_flow(&mut self, env: &mut Env, path: &mut Path, flow: &Flow) -> Result<(), Fault> {
        // For an operand that PTX requires to be the same in all lanes.
        let uniform = |source| self.read(env, path.frame, source)[path.first_lane()] as u32;
        match flow {
            Flow::Branch(label) => path.pc = env.program.labels[*label],
            Flow::Call(call) => self.call(env, path, call)?,
            Flow::Return if !path.callers.is_empty() => self.return_to_caller(env, path)?,
            Flow::Return | Flow::Exit => {
                self.alive &= !path.mask;
                path.mask = 0;
            }
            Flow::Trap => return Err(Fault::new(CUDA_ERROR_LAUNCH_FAILED, "trap")),
            Flow::Sleep(nanoseconds) => {
                let time = Duration::from_nanos(uniform(*nanoseconds).into()).min(LONGEST_SLEEP);
                path.pc += 1;
                path.wait = if time < SHORTEST_SLEEP { Wait::Turn } else { Wait::Until(Instant::now() + time) };
                env.activity.polls += 1;
            }
            Flow::Barrier { id, threads, waits, reduction } => {
                let id = uniform(*id) as usize % BARRIERS;
                let expected_warps = threads.map(|threads| uniform(threads) as usize / WARP_SIZE);
                if let Some(reduction) = reduction {
                    self.arrivals[id].true_lanes |= self.true_lanes(env, path.frame, reduction.predicate) & path.mask;
                }
                self.arrivals[id].lanes |= path.mask;
                self.arrivals[id].expected_warps = expected_warps;
                self.pending_barriers |= 1 << id;
                if *waits {
                    path.wait = Wait::Barrier(id);
                } else {
                    // The path yields, so that the barrier can open before the path arrives at it again.
                    path.pc += 1;
                    path.wait = Wait::Turn;
                }
            }
            Flow::ClusterArrive => {
                self.at_cluster_barrier |= path.mask;
                path.resume();
            }
            // Opening the barrier clears the arrivals.
            Flow::ClusterWait if self.at_cluster_barrier & path.mask == 0 => path.resume(),
            Flow::ClusterWait => path.wait = Wait::ClusterBarrier,
            Flow::Collective { .. } => path.wait = Wait::Collective,
        }
        Ok(())
    }
}

/// Returns an operand's value in every lane. Unlike [`Warp::read`], it leaves the warp's other fields free to change.
pub fn read_operand<'a>(registers: &'a [Row], constants: &'a [Row], frame: Frame, source: Src) -> &'a Row {
    match source {
        Src::Reg(register) => &registers[frame.index_of(register)],
        Src::Const(index) => &constants[index as usize],
    }
}
