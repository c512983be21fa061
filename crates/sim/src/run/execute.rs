//! The instructions that compute, and that reach memory. Each works on the lanes of a mask.

#![forbid(unsafe_code)]

use super::Fault;
use super::grid::Env;
use super::warp::{Frame, Warp, row};
use crate::program::*;

impl Warp {
    fn assign(&mut self, frame: Frame, register: Reg, mask: u32, values: &Row) {
        merge(&mut self.registers[frame.registers + register as usize], mask, values);
    }

    pub fn addresses(&self, env: &Env, frame: Frame, at: &Address) -> Row {
        let bits = if at.space == StateSpace::Shared { u32::MAX.into() } else { u64::MAX };
        self.row(env, frame, at.base).map(|base| base.wrapping_add(at.offset) & bits)
    }

    pub fn execute(&mut self, env: &mut Env, frame: Frame, mask: u32, op: &Op) -> Result<(), Fault> {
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
