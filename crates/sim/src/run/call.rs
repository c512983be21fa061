//! Calls of device functions: their frames, arguments and results.

#![forbid(unsafe_code)]

use outboard_abi::cuda::*;

use super::Fault;
use super::grid::Env;
use super::warp::{Frame, Path, Warp};
use crate::program::*;

const MAX_CALL_DEPTH: usize = 1024;
const MAX_STACK_BYTES: usize = 1 << 20;

impl Warp {
    /// Makes room for a frame, and gives its function's first instruction.
    pub fn enter(&mut self, program: &Program, frame: Frame, mask: u32) -> Result<usize, Fault> {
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

    pub fn call(&mut self, env: &mut Env, path: &mut Path, call: &Call) -> Result<(), Fault> {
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
    pub fn pass(
        &mut self,
        env: &mut Env,
        mask: u32,
        from: (Frame, &[Place]),
        to: (Frame, &[Place]),
    ) -> Result<(), Fault> {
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

/// The generic address, size and shift of the aligned pieces that make up one word of a place in a frame.
fn pieces(frame: Frame, place: Param, offset: usize) -> impl Iterator<Item = (u64, usize, usize)> {
    let (start, len) = (frame.local + place.offset + offset, place.len_bytes.saturating_sub(offset).min(8));
    let size = 1 << (start | len | 8).trailing_zeros();
    (0..len).step_by(size).map(move |at| (LOCAL_WINDOW + (start + at) as u64, size, 8 * at))
}

fn stack_overflow() -> Fault {
    Fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a thread's stack overflowed".into())
}
