//! The functions that the driver supplies to kernels: `printf`, `assert`, `malloc`, `free` and the device runtime.

use outboard_abi::cuda::*;

use super::env::Env;
use super::printf::ThreadMemory;
use super::warp::{Path, Warp};
use super::{Fault, device_runtime};
use crate::program::{Builtin, Call, lanes};
use crate::{lock, write_unbuffered};

/// The first two words of each of a call's first four arguments. Only a `dim3` needs the second word.
pub type Arguments = [[u64; 2]; 4];

impl Warp {
    /// Calls a built-in function in each lane of a path, and then writes what the lanes have printed.
    pub fn call_builtin(&mut self, env: &mut Env, path: &Path, builtin: Builtin, call: &Call) -> Result<(), Fault> {
        let mut output = Vec::new();
        for lane in lanes(path.mask) {
            let mut arguments = Arguments::default();
            for (words, &slot) in arguments.iter_mut().zip(&call.arguments) {
                words[0] = self.read_slot(env, path.frame, lane, slot, 0)?;
                words[1] = self.read_slot(env, path.frame, lane, slot, 8)?;
            }
            let result = self.call_in_lane(env, lane, builtin, arguments, &mut output)?;
            if let Some(&slot) = call.results.first() {
                self.write_slot(env, path.frame, lane, slot, 0, result)?;
            }
        }
        if matches!(builtin, Builtin::AssertFail) {
            write_unbuffered(rustix::stdio::stderr(), &output);
            return Err(Fault::new(CUDA_ERROR_ASSERT, "an assertion failed"));
        }
        write_unbuffered(rustix::stdio::stdout(), &output);
        Ok(())
    }

    /// Makes one thread's call, appends what it prints to `output`, and returns its result.
    fn call_in_lane(
        &mut self,
        env: &mut Env,
        lane: usize,
        builtin: Builtin,
        arguments: Arguments,
        output: &mut Vec<u8>,
    ) -> Result<u64, Fault> {
        let heap = &env.launch.function.instance.context.heap;
        let local = &mut self.local[lane];
        let words = arguments.map(|words| words[0]);
        match builtin {
            Builtin::Runtime(which) => device_runtime::call(env, local, which, arguments),
            Builtin::Printf => {
                let [format, values, ..] = words;
                ThreadMemory { memory: &mut env.memory, local }.printf(format, values, output)
            }
            Builtin::AssertFail => {
                let [test, file, line, function] = words;
                let mut memory = ThreadMemory { memory: &mut env.memory, local };
                let test = memory.read_text(test)?;
                let file = memory.read_text(file)?;
                let function = memory.read_text(function)?;
                let triple = |[x, y, z]: [u64; 3]| format!("[{x},{y},{z}]");
                let block = triple(env.block_coordinates());
                let thread = triple(env.thread_coordinates(self.index, lane));
                let origin = format!("{file}:{}: {function}: block: {block}, thread: {thread}", line as u32);
                output.extend(format!("{origin} Assertion `{test}` failed.\n").bytes());
                Ok(0)
            }
            Builtin::Malloc => {
                let [len_bytes, ..] = words;
                let mut heap = lock(heap);
                let Some(heap) = heap.as_mut() else { return Ok(0) };
                Ok(heap.allocate(len_bytes).unwrap_or(0))
            }
            Builtin::Free => {
                let [address, ..] = words;
                let is_freed = match lock(heap).as_mut() {
                    Some(heap) => heap.free(address),
                    None => false,
                };
                if address != 0 && !is_freed {
                    return Err(Fault::new(CUDA_ERROR_LAUNCH_FAILED, "free of what malloc did not give"));
                }
                Ok(0)
            }
            Builtin::SetConditional => {
                // A condition's handle is the address of its value.
                let [handle, value, ..] = words;
                env.memory.write(local, handle, 4, value)?;
                Ok(0)
            }
        }
    }
}
