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

/// Where a running function keeps its registers and its local memory.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Frame {
    pub function: usize,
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
    pub callers: Vec<(usize, Frame)>,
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
    pub result: Row,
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

    pub fn row<'a>(&'a self, env: &Env<'a>, frame: Frame, source: Src) -> &'a Row {
        row(&self.registers, env.constants, frame, source)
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
}

pub fn row<'a>(registers: &'a [Row], constants: &'a [Row], frame: Frame, source: Src) -> &'a Row {
    match source {
        Src::Reg(register) => &registers[frame.registers + register as usize],
        Src::Const(index) => &constants[index as usize],
    }
}
