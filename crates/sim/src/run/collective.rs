//! Where threads wait for each other: shuffles and votes in a warp, and the barriers of blocks and clusters.
//!
//! Threads that have exited are never waited for.
#![forbid(unsafe_code)]

use super::grid::Env;
use super::warp::{Arrival, Wait, Warp};
use crate::program::*;

impl Warp {
    /// Completes each warp-wide instruction whose lanes are all there, even at different copies of it. With
    /// `regardless`, it completes them all, as a real card does when the missing lanes will never come.
    pub fn meet(&mut self, env: &Env, regardless: bool) {
        let code = &env.program.code;
        let (mut values, mut members, mut present) = ([0; WARP_SIZE], [0; WARP_SIZE], 0);
        for path in self.paths.iter().filter(|path| path.wait == Wait::Collective) {
            let Op::Flow(Flow::Collective { from, members: named, .. }) = &code[path.pc].op else { continue };
            let (own, named) = (self.row(env, path.frame, from[0]), named.map(|it| self.row(env, path.frame, it)));
            for lane in lanes(path.mask) {
                values[lane] = own[lane];
                members[lane] = named.map_or(path.mask, |named| named[lane] as u32) & self.alive | 1 << lane;
            }
            present |= path.mask;
        }
        let (mut ready, mut rest) = (if regardless { present } else { 0 }, present);
        while let Some(first) = lanes(rest).next() {
            let group = lanes(rest).filter(|&lane| members[lane] == members[first]).fold(0, |it, lane| it | 1 << lane);
            ready |= if group == members[first] { group } else { 0 };
            rest &= !group;
        }
        for index in 0..self.paths.len() {
            let path = &mut self.paths[index];
            let (mask, frame) = (path.mask & ready, path.frame);
            let Op::Flow(Flow::Collective { kind, to, from, .. }) = &code[path.pc].op else { continue };
            if mask == 0 {
                continue;
            }
            let left = (mask != path.mask).then(|| path.split(path.mask & !mask));
            path.resume();
            self.paths.extend(left);
            for lane in lanes(mask).filter(|_| !matches!(kind, Collective::Sync)) {
                let [b, c] = [from[1], from[2]].map(|source| self.row(env, frame, source)[lane] as usize);
                let (value, predicate) = answer(*kind, &values, members[lane] & present, lane, b, c);
                self.set(frame, to[0], lane, value);
                self.set(frame, to[1], lane, predicate.into());
            }
        }
    }
}

/// One lane's value and predicate.
fn answer(kind: Collective, values: &Row, members: u32, lane: usize, b: usize, c: usize) -> (u64, bool) {
    let those =
        |test: &dyn Fn(u64) -> bool| lanes(members).filter(|&it| test(values[it])).fold(0u32, |m, it| m | 1 << it);
    let ayes = || those(&|value| value & 1 == 1);
    let (b, segment) = (b & 31, c >> 8 & 31);
    let bound = lane & segment | c & 31 & !segment;
    let shuffle = |source: usize, valid: bool| (values[if valid { source } else { lane }], valid);
    match kind {
        Collective::Sync => (0, false),
        Collective::Elect => (members.trailing_zeros().into(), members.trailing_zeros() as usize == lane),
        Collective::ShuffleUp => shuffle(lane.wrapping_sub(b), lane >= bound + b),
        Collective::ShuffleDown => shuffle(lane + b, lane + b <= bound),
        Collective::ShuffleButterfly => shuffle(lane ^ b, lane ^ b <= bound),
        Collective::ShuffleIndex => shuffle(lane & segment | b & !segment, lane & segment | b & !segment <= bound),
        Collective::All => ((ayes() == members).into(), false),
        Collective::Any => ((ayes() != 0).into(), false),
        Collective::Uniform => ([0, members].contains(&ayes()).into(), false),
        Collective::Ballot => (ayes().into(), false),
        Collective::MatchAny(bits) => (those(&|value| (value ^ values[lane]) & bits == 0).into(), false),
        Collective::MatchAll(bits) => match those(&|value| (value ^ values[lane]) & bits == 0) == members {
            true => (members.into(), true),
            false => (0, false),
        },
        Collective::Reduce(f) => (lanes(members).map(|it| values[it] as u32).reduce(f).unwrap_or(0).into(), false),
    }
}

/// Opens each barrier of a block at which enough warps have arrived. True if one was opened.
pub fn open_barriers(program: &Program, warps: &mut [Warp]) -> bool {
    let mut opened = false;
    for id in lanes(warps.iter().fold(0, |all, warp| all | u32::from(warp.at_barriers))) {
        let is_there = |warp: &Warp| warp.arrivals[id].lanes != 0 && warp.alive & !warp.arrivals[id].lanes == 0;
        let involved = warps.iter().filter(|warp| warp.alive != 0 || is_there(warp)).count();
        let needed = warps.iter().find_map(|warp| warp.arrivals[id].warps).map_or(involved, |it| it.clamp(1, involved));
        if warps.iter().filter(|warp| is_there(warp)).count() < needed {
            continue;
        }
        let (mut threads, mut ayes) = (0, 0);
        for Arrival { lanes, ayes: theirs, .. } in warps.iter().filter(|it| is_there(it)).map(|it| it.arrivals[id]) {
            (threads, ayes) = (threads + lanes.count_ones(), ayes + theirs.count_ones());
        }
        for warp in warps.iter_mut().filter(|warp| is_there(warp)).take(needed) {
            warp.arrivals[id] = Arrival::default();
            warp.at_barriers &= !(1 << id);
            for path in warp.paths.iter_mut().filter(|path| path.wait == Wait::Barrier(id)) {
                if let Op::Flow(Flow::Barrier { tally: Some((tally, to, _)), .. }) = program.code[path.pc].op {
                    let result = match tally {
                        Tally::Count => ayes.into(),
                        Tally::All => (ayes == threads).into(),
                        Tally::Any => (ayes != 0).into(),
                    };
                    lanes(path.mask).for_each(|lane| warp.registers[path.frame.registers + to as usize][lane] = result);
                }
                path.resume();
            }
        }
        opened = true;
    }
    opened
}

/// Opens a cluster's barrier if every thread has arrived. True if it did.
pub fn open_cluster_barrier(warps: &mut [Warp]) -> bool {
    let opens = warps.iter().any(|warp| warp.at_cluster_barrier != 0)
        && warps.iter().all(|warp| warp.alive & !warp.at_cluster_barrier == 0);
    for warp in warps.iter_mut().filter(|_| opens) {
        warp.at_cluster_barrier = 0;
        warp.paths.iter_mut().filter(|path| path.wait == Wait::Cluster).for_each(|path| path.resume());
    }
    opens
}
