//! Calls of device functions: their frames, arguments and results.

use outboard_abi::cuda::*;

use super::Fault;
use super::env::Env;
use super::warp::{Caller, Frame, Path, Warp};
use crate::program::*;

const MAX_CALL_DEPTH: usize = 1024;
const MAX_STACK_BYTES: usize = 1 << 20;
const FRAME_ALIGNMENT: usize = 64;

/// The arguments or the results of one side of a call.
struct Slots<'a> {
    frame: Frame,
    slots: &'a [Slot],
}

impl Warp {
    /// Makes room for a frame's registers and local memory, and returns the index of its function's first instruction.
    pub fn allocate_frame(&mut self, program: &Program, frame: Frame, mask: u32) -> Result<usize, Fault> {
        let function = &program.functions[frame.function];
        let stack_bytes = frame.local_address + function.frame_bytes;
        if stack_bytes > MAX_STACK_BYTES {
            return Err(stack_overflow());
        }
        let register_count = frame.first_register + function.register_count;
        if self.registers.len() < register_count {
            self.registers.resize(register_count, [0; WARP_SIZE]);
        }
        let stack_words = stack_bytes.div_ceil(8);
        for lane in lanes(mask) {
            self.set(frame, FRAME, lane, frame.local_address as u64);
            if self.local[lane].len() < stack_words {
                self.local[lane].resize(stack_words, 0);
            }
        }
        Ok(function.start)
    }

    /// Executes a call. A built-in function runs to its end; for any other, the path moves to its first instruction.
    pub fn call(&mut self, env: &mut Env, path: &mut Path, call: &Call) -> Result<(), Fault> {
        let program = env.program;
        let function = match call.callee {
            Callee::Builtin(builtin) => {
                self.call_builtin(env, path, builtin, call)?;
                path.resume();
                return Ok(());
            }
            Callee::Function(function) => function,
            Callee::Pointer(pointer) => {
                let targets = self.read(env, path.frame, pointer);
                let target = targets[path.first_lane()];
                // Lanes that call another function execute this instruction again, as a path of their own.
                let others = lanes_where(path.mask, |lane| targets[lane] != target);
                if others != 0 {
                    self.paths.push(path.split_off(others));
                }
                target.wrapping_sub(CODE_WINDOW) as usize
            }
        };
        let Some(callee) = program.functions.get(function) else {
            return Err(Fault::new(CUDA_ERROR_INVALID_PC, "a call through a bad pointer"));
        };
        if path.callers.len() == MAX_CALL_DEPTH {
            return Err(stack_overflow());
        }
        let caller = &program.functions[path.frame.function];
        let frame = Frame {
            function,
            first_register: path.frame.first_register + caller.register_count,
            local_address: (path.frame.local_address + caller.frame_bytes).next_multiple_of(FRAME_ALIGNMENT),
        };
        let start = self.allocate_frame(program, frame, path.mask)?;
        let arguments = Slots { frame: path.frame, slots: &call.arguments };
        self.copy_slots(env, path.mask, arguments, Slots { frame, slots: &callee.parameters })?;
        path.callers.push(Caller { pc: path.pc, frame: path.frame });
        path.pc = start;
        path.frame = frame;
        Ok(())
    }

    /// Hands the running function's results to its caller, and moves the path past the call.
    pub fn return_to_caller(&mut self, env: &mut Env, path: &mut Path) -> Result<(), Fault> {
        let Some(caller) = path.callers.pop() else { return Ok(()) };
        if let Op::Flow(Flow::Call(call)) = &env.program.code[caller.pc].op {
            let results = Slots { frame: path.frame, slots: &env.program.functions[path.frame.function].results };
            self.copy_slots(env, path.mask, results, Slots { frame: caller.frame, slots: &call.results })?;
        }
        path.pc = caller.pc + 1;
        path.frame = caller.frame;
        Ok(())
    }

    fn copy_slots(&mut self, env: &mut Env, mask: u32, from: Slots, to: Slots) -> Result<(), Fault> {
        let len_bytes = |slot| match slot {
            Slot::Frame(param) => param.len_bytes,
            Slot::Value(_) => 8,
        };
        for (&source, &target) in from.slots.iter().zip(to.slots) {
            for offset in (0..len_bytes(source).min(len_bytes(target))).step_by(8) {
                for lane in lanes(mask) {
                    let word = self.read_slot(env, from.frame, lane, source, offset)?;
                    self.write_slot(env, to.frame, lane, target, offset, word)?;
                }
            }
        }
        Ok(())
    }

    /// Reads up to eight bytes of one lane's argument or result, from an offset on.
    pub fn read_slot(
        &mut self,
        env: &mut Env,
        frame: Frame,
        lane: usize,
        slot: Slot,
        offset: usize,
    ) -> Result<u64, Fault> {
        let param = match slot {
            Slot::Value(source) => return Ok(self.read(env, frame, source)[lane]),
            Slot::Frame(param) => param,
        };
        let mut word = 0;
        for Piece { address, size, shift } in pieces_of_word(frame, param, offset) {
            word |= env.memory.read(&mut self.local[lane], address, size)? << shift;
        }
        Ok(word)
    }

    /// Writes up to eight bytes of one lane's argument or result, from an offset on.
    pub fn write_slot(
        &mut self,
        env: &mut Env,
        frame: Frame,
        lane: usize,
        slot: Slot,
        offset: usize,
        word: u64,
    ) -> Result<(), Fault> {
        match slot {
            Slot::Value(Src::Reg(register)) => self.set(frame, register, lane, word),
            Slot::Value(Src::Const(_)) => {}
            Slot::Frame(param) => {
                for Piece { address, size, shift } in pieces_of_word(frame, param, offset) {
                    env.memory.write(&mut self.local[lane], address, size, word >> shift)?;
                }
            }
        }
        Ok(())
    }
}

/// An aligned part of a word in a frame.
struct Piece {
    /// The part's generic address.
    address: u64,
    size: usize,
    /// The part's position in the word, in bits.
    shift: usize,
}

/// Splits up to eight bytes of a slot into aligned pieces, since a slot may have any size and alignment.
fn pieces_of_word(frame: Frame, param: Param, offset: usize) -> impl Iterator<Item = Piece> {
    let start = frame.local_address + param.offset + offset;
    let len = param.len_bytes.saturating_sub(offset).min(8);
    // The largest power of two, up to 8, that divides both the start and the length.
    let size = 1 << (start | len | 8).trailing_zeros();
    (0..len).step_by(size).map(move |at| Piece { address: LOCAL_WINDOW + (start + at) as u64, size, shift: 8 * at })
}

fn stack_overflow() -> Fault {
    Fault::new(CUDA_ERROR_ILLEGAL_ADDRESS, "a thread's stack overflowed")
}
