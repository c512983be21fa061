//! Executes the instructions that compute or touch memory. Each works on the lanes of a mask.

use std::sync::atomic::{Ordering, fence};

use super::Fault;
use super::env::Env;
use super::warp::{Frame, Warp, read_operand};
use crate::program::*;
use crate::raw::Access;

impl Warp {
    /// Executes any instruction but one that decides where lanes go.
    pub fn execute(&mut self, env: &mut Env, frame: Frame, mask: u32, op: &Op) -> Result<(), Fault> {
        match op {
            Op::Alu { compute, to, from } => {
                let source = |index: usize| read_operand(&self.registers, env.constants, frame, from[index]);
                compute(&mut self.scratch, mask, [source(0), source(1), source(2), source(3)]);
                copy_lanes(&mut self.registers[frame.index_of(*to)], mask, &self.scratch);
            }
            Op::Special { to, which } => {
                let values = env.read_special(*which, self.index, mask);
                copy_lanes(&mut self.registers[frame.index_of(*to)], mask, &values);
            }
            Op::Load(load) => self.load(env, frame, mask, load)?,
            Op::Store { at, element_bytes, from } => self.store(env, frame, mask, at, *element_bytes, from)?,
            Op::Atomic { at, element_bytes, update, to, from } => {
                let addresses = self.addresses(env, frame, at);
                let [b, c] = from.map(|source| *self.read(env, frame, source));
                for lane in lanes(mask) {
                    let local = &mut self.local[lane];
                    let bytes = env.memory.locate(local, at.space, addresses[lane], *element_bytes, Access::Write)?;
                    let old = bytes.update(&|old| update(old, b[lane], c[lane]));
                    env.activity.has_stored |= bytes.load(0, *element_bytes) != old;
                    self.set(frame, *to, lane, old);
                }
                env.activity.polls += 1;
            }
            Op::Copy(copy) => self.copy(env, frame, mask, copy)?,
            Op::Matrix(op) => self.execute_matrix(env, frame, op)?,
            Op::Texture(access) => {
                for lane in lanes(mask) {
                    self.access_texture(env, frame, lane, access)?;
                }
            }
            Op::Fence => {
                fence(Ordering::SeqCst);
                env.activity.polls += 1;
            }
            Op::Flow(_) => unreachable!("`execute_flow` handles these"),
        }
        Ok(())
    }

    /// Returns the value of an address operand in every lane.
    pub fn addresses(&self, env: &Env, frame: Frame, at: &Address) -> Row {
        // A shared address may come from a register of 32 bits, whose upper bits mean nothing.
        let valid_bits = if at.space == StateSpace::Shared { u32::MAX.into() } else { u64::MAX };
        self.read(env, frame, at.base).map(|base| base.wrapping_add(at.offset) & valid_bits)
    }

    fn load(&mut self, env: &mut Env, frame: Frame, mask: u32, load: &Load) -> Result<(), Fault> {
        let &Load { ref at, element_bytes, is_signed, ref to, may_poll } = load;
        env.activity.polls += u64::from(may_poll);
        let addresses = fill_inactive_lanes(&self.addresses(env, frame, at), mask);
        let len_bytes = element_bytes * to.len();
        let sign_bit = u64::from(is_signed) << (8 * element_bytes - 1);
        let extend = |value: u64| (value ^ sign_bit).wrapping_sub(sign_bit);
        if let Some((bytes, lowest)) = env.memory.locate_all(at.space, &addresses, len_bytes, Access::Read) {
            for (index, &register) in to.iter().enumerate() {
                let offsets = addresses.map(|address| address - lowest + (index * element_bytes) as u64);
                let values = bytes.gather(element_bytes, &offsets).map(extend);
                copy_lanes(&mut self.registers[frame.index_of(register)], mask, &values);
            }
            return Ok(());
        }
        for lane in lanes(mask) {
            let bytes = env.memory.locate(&mut self.local[lane], at.space, addresses[lane], len_bytes, Access::Read)?;
            for (index, &register) in to.iter().enumerate() {
                self.registers[frame.index_of(register)][lane] = extend(bytes.load(index, element_bytes));
            }
        }
        Ok(())
    }

    fn store(
        &mut self,
        env: &mut Env,
        frame: Frame,
        mask: u32,
        at: &Address,
        element_bytes: usize,
        from: &[Src],
    ) -> Result<(), Fault> {
        env.activity.has_stored |= !matches!(at.space, StateSpace::Local | StateSpace::Param);
        let addresses = fill_inactive_lanes(&self.addresses(env, frame, at), mask);
        let len_bytes = element_bytes * from.len();
        let constants = env.constants;
        if let Some((bytes, lowest)) = env.memory.locate_all(at.space, &addresses, len_bytes, Access::Write) {
            let size_shift = element_bytes.ilog2();
            for (index, &source) in from.iter().enumerate() {
                let values = read_operand(&self.registers, constants, frame, source);
                for lane in lanes(mask) {
                    let first_element = ((addresses[lane] - lowest) >> size_shift) as usize;
                    bytes.store(first_element + index, element_bytes, values[lane]);
                }
            }
            return Ok(());
        }
        for lane in lanes(mask) {
            let bytes =
                env.memory.locate(&mut self.local[lane], at.space, addresses[lane], len_bytes, Access::Write)?;
            for (index, &source) in from.iter().enumerate() {
                bytes.store(index, element_bytes, read_operand(&self.registers, constants, frame, source)[lane]);
            }
        }
        Ok(())
    }

    fn copy(&mut self, env: &mut Env, frame: Frame, mask: u32, copy: &AsyncCopy) -> Result<(), Fault> {
        let targets = self.addresses(env, frame, &copy.to);
        let sources = self.addresses(env, frame, &copy.from);
        let piece_bytes = copy.piece_bytes;
        for lane in lanes(mask) {
            let len_bytes = self.read(env, frame, copy.len_bytes)[lane] as u32 as usize;
            let source_bytes = self.read(env, frame, copy.source_bytes)[lane] as u32 as usize;
            let local = &mut self.local[lane];
            for offset in (0..len_bytes).step_by(piece_bytes) {
                let mut piece = [0; 16];
                if offset < source_bytes {
                    let address = sources[lane].wrapping_add(offset as u64);
                    let source = env.memory.locate(local, copy.from.space, address, piece_bytes, Access::Read)?;
                    for (index, byte) in piece.iter_mut().enumerate().take(piece_bytes.min(source_bytes - offset)) {
                        *byte = source.load(index, 1) as u8;
                    }
                }
                let address = targets[lane].wrapping_add(offset as u64);
                let target = env.memory.locate(local, copy.to.space, address, piece_bytes, Access::Write)?;
                target.write(0, &piece[..piece_bytes]);
            }
        }
        Ok(())
    }
}

fn copy_lanes(to: &mut Row, mask: u32, from: &Row) {
    if mask == ALL_LANES {
        *to = *from;
        return;
    }
    for lane in lanes(mask) {
        to[lane] = from[lane];
    }
}

/// Gives the lanes outside a mask the value of a lane inside it, so that a loop need not test the mask.
#[inline(always)]
fn fill_inactive_lanes(values: &Row, mask: u32) -> Row {
    let mut filled = [values[mask.trailing_zeros() as usize]; WARP_SIZE];
    copy_lanes(&mut filled, mask, values);
    filled
}
