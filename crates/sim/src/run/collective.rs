//! Where threads wait for each other: shuffles and votes in a warp, and the barriers of blocks and clusters.
//!
//! Threads that have exited are never waited for.

use super::env::Env;
use super::warp::{Arrival, Wait, Warp};
use crate::program::*;

/// The lanes of a warp that wait at collective instructions. Lanes at different copies of an instruction may meet.
struct Waiting {
    /// The lanes.
    mask: u32,
    /// Each lane's first operand.
    values: Row,
    /// The lanes that each lane waits for, including itself.
    members: [u32; WARP_SIZE],
}

impl Waiting {
    /// Returns the lanes whose members are all waiting, and all name the same members.
    fn complete_groups(&self) -> u32 {
        let mut complete = 0;
        let mut ungrouped = self.mask;
        while let Some(first) = lanes(ungrouped).next() {
            let group = lanes_where(ungrouped, |lane| self.members[lane] == self.members[first]);
            if group == self.members[first] {
                complete |= group;
            }
            ungrouped &= !group;
        }
        complete
    }
}

impl Warp {
    /// Completes each collective instruction whose lanes have all arrived.
    pub fn complete_collectives(&mut self, env: &Env) {
        let waiting = self.waiting_lanes(env);
        self.release_lanes(env, &waiting, waiting.complete_groups());
    }

    /// Completes every collective instruction with the lanes that have arrived, as a real GPU does when the missing
    /// lanes can never come.
    pub fn force_collectives(&mut self, env: &Env) {
        let waiting = self.waiting_lanes(env);
        self.release_lanes(env, &waiting, waiting.mask);
    }

    fn waiting_lanes(&self, env: &Env) -> Waiting {
        let mut waiting = Waiting { mask: 0, values: [0; WARP_SIZE], members: [0; WARP_SIZE] };
        for path in self.paths.iter().filter(|path| path.wait == Wait::Collective) {
            let Op::Flow(Flow::Collective { from, members, .. }) = &env.program.code[path.pc].op else { continue };
            let values = self.read(env, path.frame, from[0]);
            let named_members = members.map(|members| self.read(env, path.frame, members));
            for lane in lanes(path.mask) {
                let members = named_members.map_or(path.mask, |named| named[lane] as u32);
                waiting.values[lane] = values[lane];
                waiting.members[lane] = (members & self.alive) | 1 << lane;
            }
            waiting.mask |= path.mask;
        }
        waiting
    }

    /// Gives some waiting lanes their results, and lets them go on.
    fn release_lanes(&mut self, env: &Env, waiting: &Waiting, released: u32) {
        for index in 0..self.paths.len() {
            let path = &mut self.paths[index];
            let mask = path.mask & released;
            let frame = path.frame;
            if mask == 0 {
                continue;
            }
            let Op::Flow(Flow::Collective { kind, to, from, .. }) = &env.program.code[path.pc].op else { continue };
            if mask != path.mask {
                let still_waiting = path.split_off(path.mask & !mask);
                self.paths.push(still_waiting);
            }
            self.paths[index].resume();
            if matches!(kind, Collective::Sync) {
                continue;
            }
            for lane in lanes(mask) {
                let [b, c] = [from[1], from[2]].map(|source| self.read(env, frame, source)[lane] as usize);
                let members = waiting.members[lane] & waiting.mask;
                let (value, predicate) = result_of(*kind, &waiting.values, members, lane, b, c);
                self.set(frame, to[0], lane, value);
                self.set(frame, to[1], lane, predicate.into());
            }
        }
    }
}

/// Returns the value and the predicate that one lane gets. `b` and `c` are a shuffle's operands, as PTX names them.
fn result_of(kind: Collective, values: &Row, members: u32, lane: usize, b: usize, c: usize) -> (u64, bool) {
    let true_lanes = || lanes_where(members, |other| values[other] & 1 == 1);
    let matching_lanes = |bits: u64| lanes_where(members, |other| (values[other] ^ values[lane]) & bits == 0);
    // A shuffle stays in a segment of the warp. `c` holds the bits of a lane that name its segment, and a bound in it.
    let b = b & 31;
    let segment_bits = (c >> 8) & 31;
    let segment_start = lane & segment_bits;
    let bound = segment_start | (c & 31 & !segment_bits);
    let shuffle = |source: usize, is_in_range: bool| (values[if is_in_range { source } else { lane }], is_in_range);
    match kind {
        Collective::Sync => (0, false),
        Collective::Elect => {
            let leader = members.trailing_zeros();
            (leader.into(), leader as usize == lane)
        }
        Collective::ShuffleUp => shuffle(lane.wrapping_sub(b), lane >= bound + b),
        Collective::ShuffleDown => shuffle(lane + b, lane + b <= bound),
        Collective::ShuffleButterfly => shuffle(lane ^ b, (lane ^ b) <= bound),
        Collective::ShuffleIndex => {
            let source = segment_start | (b & !segment_bits);
            shuffle(source, source <= bound)
        }
        Collective::All => ((true_lanes() == members).into(), false),
        Collective::Any => ((true_lanes() != 0).into(), false),
        Collective::Uniform => ([0, members].contains(&true_lanes()).into(), false),
        Collective::Ballot => (true_lanes().into(), false),
        Collective::MatchAny(bits) => (matching_lanes(bits).into(), false),
        Collective::MatchAll(bits) if matching_lanes(bits) == members => (members.into(), true),
        Collective::MatchAll(_) => (0, false),
        Collective::Reduce(join) => {
            let total = lanes(members).map(|other| values[other] as u32).reduce(join);
            (total.unwrap_or(0).into(), false)
        }
    }
}

/// Opens each barrier of a block at which enough warps have arrived. Returns how many it opened.
pub fn open_block_barriers(program: &Program, warps: &mut [Warp]) -> usize {
    let pending = warps.iter().fold(0, |pending, warp| pending | u32::from(warp.pending_barriers));
    let mut opened = 0;
    // `lanes` serves for any set of bits.
    for id in lanes(pending) {
        let has_arrived = |warp: &Warp| warp.arrivals[id].lanes != 0 && warp.alive & !warp.arrivals[id].lanes == 0;
        let possible_warps = warps.iter().filter(|warp| warp.alive != 0 || has_arrived(warp)).count();
        let expected_warps = warps.iter().find_map(|warp| warp.arrivals[id].expected_warps);
        let needed_warps = expected_warps.map_or(possible_warps, |expected| expected.clamp(1, possible_warps));
        if warps.iter().filter(|warp| has_arrived(warp)).count() < needed_warps {
            continue;
        }
        let mut threads = 0;
        let mut true_threads = 0;
        for warp in warps.iter().filter(|warp| has_arrived(warp)) {
            threads += warp.arrivals[id].lanes.count_ones();
            true_threads += warp.arrivals[id].true_lanes.count_ones();
        }
        for warp in warps.iter_mut().filter(|warp| has_arrived(warp)).take(needed_warps) {
            warp.pass_barrier(program, id, threads, true_threads);
        }
        opened += 1;
    }
    opened
}

impl Warp {
    /// Lets the warp go on past a barrier, at which `true_threads` of `threads` had a true predicate.
    fn pass_barrier(&mut self, program: &Program, id: usize, threads: u32, true_threads: u32) {
        self.arrivals[id] = Arrival::default();
        self.pending_barriers &= !(1 << id);
        for path in self.paths.iter_mut().filter(|path| path.wait == Wait::Barrier(id)) {
            if let Op::Flow(Flow::Barrier { reduction: Some(reduction), .. }) = program.code[path.pc].op {
                let result = match reduction.kind {
                    ReductionKind::Count => true_threads.into(),
                    ReductionKind::All => (true_threads == threads).into(),
                    ReductionKind::Any => (true_threads != 0).into(),
                };
                for lane in lanes(path.mask) {
                    self.registers[path.frame.index_of(reduction.to)][lane] = result;
                }
            }
            path.resume();
        }
    }
}

/// Opens a cluster's barrier if every thread has arrived. Returns how many barriers it opened: 0 or 1.
pub fn open_cluster_barrier(warps: &mut [Warp]) -> usize {
    let is_in_use = warps.iter().any(|warp| warp.at_cluster_barrier != 0);
    if !is_in_use || warps.iter().any(|warp| warp.alive & !warp.at_cluster_barrier != 0) {
        return 0;
    }
    for warp in warps {
        warp.at_cluster_barrier = 0;
        for path in warp.paths.iter_mut().filter(|path| path.wait == Wait::ClusterBarrier) {
            path.resume();
        }
    }
    1
}
