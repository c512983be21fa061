//! Device memory that the driver takes by itself at a program's word: further contexts, threads' stacks, the device heap
//! and the buffer of `printf`. These can be of any size, so the server is asked first. A program that has no room for
//! them gets CUDA's error, as on a real card, and is not found out by the server's audit.

use outboard_abi::cuda::*;
use outboard_base::Map;

use crate::id::Id;
use crate::worker::{Outcome, Worker};

/// What a session may take of each device without asking. It is well within the audit's margin.
const FREE_BYTES: u64 = 512 << 20;
/// The stack that each thread has anyway, and that a context's price covers.
const USUAL_STACK_BYTES: u64 = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Use {
    Context,
    Stacks,
    Heap,
    Printf,
}

#[derive(Default)]
pub struct Overhead {
    /// By context: the device, and the bytes.
    taken: Map<(Id, Use), (u32, u64)>,
    /// What the server has agreed to, by device.
    declared: Map<u32, u64>,
    /// Functions that have not been launched yet and need a larger stack than usual, with its size.
    deep: Map<Id, u64>,
}

impl Overhead {
    pub fn note_function(&mut self, function: Id, stack_bytes: u64) {
        self.deep.extend((stack_bytes > USUAL_STACK_BYTES).then_some((function, stack_bytes)));
    }
}

impl Worker {
    /// Runs `call`, after which the driver holds `bytes` for this use, if the server agrees to that.
    fn taking<T>(
        &mut self,
        key: (Id, Use),
        device: u32,
        bytes: u64,
        call: impl FnOnce(&mut Worker) -> Outcome<T>,
    ) -> Outcome<T> {
        let before = self.overhead.taken.insert(key, (device, bytes));
        self.declare_overhead(device).and_then(|()| call(self)).inspect_err(|_| {
            self.overhead.taken.insert(key, before.unwrap_or((device, 0)));
            let _ = self.declare_overhead(device);
        })
    }

    fn declare_overhead(&mut self, device: u32) -> Outcome {
        let taken = self.overhead.taken.values().filter(|taken| taken.0 == device);
        let bytes = taken.fold(0u64, |sum, taken| sum.saturating_add(taken.1)).saturating_sub(FREE_BYTES);
        let declared = self.overhead.declared.entry(device).or_default();
        if bytes != *declared && !self.supervisor.declare_overhead(device as usize, bytes) {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        *declared = bytes;
        Ok(())
    }

    /// The driver sets a stack aside for every thread that the device can run at once.
    fn stacks_bytes(&self, device: u32, stack_bytes: u64) -> Outcome<u64> {
        let ordinal = self.ordinal(device)?;
        let attribute = |which| made!(self.driver, cuDeviceGetAttribute(_, which, ordinal)).map(|it: i32| it as u64);
        let threads = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
            * attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
        Ok(stack_bytes.saturating_sub(USUAL_STACK_BYTES).saturating_mul(threads))
    }

    /// Pays for the context that `make` makes, unless it is the device's first, which every session is allowed.
    pub fn with_context(
        &mut self,
        id: Id,
        device: u32,
        make: impl FnOnce() -> Outcome<CUcontext>,
    ) -> Outcome<CUcontext> {
        let further = self.context_on(device).is_some();
        let bytes = if further { self.grant.devices[device as usize].context_bytes } else { 0 };
        self.taking((id, Use::Context), device, bytes, |_| make())
    }

    pub fn forget_overhead_of(&mut self, context: Id, device: u32) {
        self.overhead.taken.retain(|key, _| key.0 != context);
        let _ = self.declare_overhead(device);
    }

    pub fn set_limit(&mut self, limit: CUlimit, value: usize) -> Outcome {
        /// The driver refuses more, with an error of its own.
        const MAX_STACK_BYTES: usize = 512 << 10;
        let set = |worker: &mut Worker| cu!(worker.driver, cuCtxSetLimit(limit, value));
        let (context, device) = (self.current, self.context(self.current)?.device);
        let (what, bytes) = match limit {
            CU_LIMIT_STACK_SIZE if value <= MAX_STACK_BYTES => (Use::Stacks, self.stacks_bytes(device, value as u64)?),
            CU_LIMIT_MALLOC_HEAP_SIZE => (Use::Heap, value as u64),
            CU_LIMIT_PRINTF_FIFO_SIZE => (Use::Printf, value as u64),
            _ => return set(self),
        };
        self.taking((context, what), device, bytes, set)
    }

    /// The driver grows all stacks at the first launch that needs it.
    pub fn pay_for_stacks(&mut self, function: Id) -> Outcome {
        if self.overhead.deep.is_empty() {
            return Ok(());
        }
        let Some(&stack_bytes) = self.overhead.deep.get(&function) else { return Ok(()) };
        let (key, device) = ((self.current, Use::Stacks), self.context(self.current)?.device);
        let bytes = self.stacks_bytes(device, stack_bytes)?.max(self.overhead.taken.get(&key).map_or(0, |it| it.1));
        self.taking(key, device, bytes, |_| Ok(()))?;
        self.overhead.deep.remove(&function);
        Ok(())
    }
}
