//! Device memory that the driver takes by itself at a program's word: further contexts, threads' stacks, the device
//! heap and the buffer of `printf`.
//!
//! These can be of any size, so the server is asked first. A program that has no room for them gets CUDA's error, as on
//! a real card, and is not found out later by the server's audit.

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{ContextId, FunctionId};

use crate::connection::ServerChannel;
use crate::driver::{ContextHandle, CudaResult, Driver};
use crate::objects::{Contexts, Devices};

/// What a session may take of each device without asking. It is well within the audit's margin.
const UNDECLARED_BYTES: u64 = 512 << 20;
/// The stack that each thread has anyway, and that a context's price covers.
const USUAL_STACK_BYTES: u64 = 1024;
/// The driver refuses a larger stack, with an error of its own.
const MAX_STACK_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Context,
    Stacks,
    Heap,
    Printf,
}

/// What the driver holds for one purpose in one context.
#[derive(Clone, Copy)]
struct Holding {
    device: u32,
    bytes: u64,
}

/// What the driver holds for a session, beside the program's allocations.
pub struct Overhead {
    driver: &'static Driver,
    server: ServerChannel,
    devices: Devices,
    holdings: Map<(ContextId, Purpose), Holding>,
    /// What the server has agreed to, by device.
    declared_bytes: Map<u32, u64>,
    /// The stack of each function that needs more than the usual, and has not been launched yet.
    unpaid_stack_bytes: Map<FunctionId, u64>,
}

impl Overhead {
    /// Starts with nothing held.
    pub fn new(driver: &'static Driver, server: ServerChannel, devices: Devices) -> Overhead {
        Overhead {
            driver,
            server,
            devices,
            holdings: Map::default(),
            declared_bytes: Map::default(),
            unpaid_stack_bytes: Map::default(),
        }
    }

    /// Asks the server whether the driver may take an unknown amount for code or for a graph.
    pub fn may_driver_grow(&self) -> bool {
        self.server.may_driver_grow()
    }

    /// Runs `create` if the server agrees to another context. Every session is allowed its first on a device.
    pub fn create_context(
        &mut self,
        id: ContextId,
        device: u32,
        contexts: &Contexts,
        create: impl FnOnce() -> CudaResult<ContextHandle>,
    ) -> CudaResult<ContextHandle> {
        let is_first = contexts.first_on(device).is_none();
        let bytes = if is_first { 0 } else { self.devices.get(device)?.context_bytes };
        self.take(id, Purpose::Context, Holding { device, bytes }, create)
    }

    /// Forgets what the driver holds for a context that is about to be destroyed.
    pub fn remove_context(&mut self, id: ContextId, device: u32) {
        self.holdings.retain(|(context, _), _| *context != id);
        let _ = self.declare(device);
    }

    /// Sets a limit of the current context, if the server agrees to the memory that the limit takes.
    pub fn set_limit(&mut self, limit: CUlimit, value: usize, contexts: &Contexts) -> CudaResult {
        let driver = self.driver;
        let (context, device) = contexts.current_with_device()?;
        let (purpose, bytes) = match limit {
            CU_LIMIT_STACK_SIZE if value <= MAX_STACK_BYTES => {
                (Purpose::Stacks, self.stacks_bytes(device, value as u64)?)
            }
            CU_LIMIT_MALLOC_HEAP_SIZE => (Purpose::Heap, value as u64),
            CU_LIMIT_PRINTF_FIFO_SIZE => (Purpose::Printf, value as u64),
            _ => return driver.set_limit(limit, value),
        };
        self.take(context, purpose, Holding { device, bytes }, || driver.set_limit(limit, value))
    }

    /// Notes the stack that each thread of a new function needs.
    pub fn note_function(&mut self, function: FunctionId, stack_bytes: u64) {
        if stack_bytes > USUAL_STACK_BYTES {
            self.unpaid_stack_bytes.insert(function, stack_bytes);
        }
    }

    /// Whether a function needs more than the usual stack, and has not been launched yet.
    #[inline]
    pub fn needs_larger_stacks(&self, function: FunctionId) -> bool {
        !self.unpaid_stack_bytes.is_empty() && self.unpaid_stack_bytes.contains_key(&function)
    }

    /// Has the server agree to the stacks of a function, since the driver grows all stacks at its first launch.
    #[inline]
    pub fn pay_for_stacks(&mut self, function: FunctionId, contexts: &Contexts) -> CudaResult {
        if self.unpaid_stack_bytes.is_empty() {
            return Ok(());
        }
        let Some(&stack_bytes) = self.unpaid_stack_bytes.get(&function) else { return Ok(()) };
        let (context, device) = contexts.current_with_device()?;
        let held_bytes = self.holdings.get(&(context, Purpose::Stacks)).map_or(0, |holding| holding.bytes);
        let bytes = self.stacks_bytes(device, stack_bytes)?.max(held_bytes);
        self.take(context, Purpose::Stacks, Holding { device, bytes }, || Ok(()))?;
        self.unpaid_stack_bytes.remove(&function);
        Ok(())
    }

    /// Returns what stacks of this size add. The driver sets one aside for every thread that can run at once.
    fn stacks_bytes(&self, device: u32, stack_bytes: u64) -> CudaResult<u64> {
        let ordinal = self.devices.ordinal(device)?;
        let multiprocessors = self.driver.device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let threads_each = self.driver.device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
        Ok(stack_bytes.saturating_sub(USUAL_STACK_BYTES).saturating_mul(multiprocessors as u64 * threads_each as u64))
    }

    /// Runs `call`, after which the driver has `holding` for this purpose, if the server agrees to that.
    fn take<T>(
        &mut self,
        context: ContextId,
        purpose: Purpose,
        holding: Holding,
        call: impl FnOnce() -> CudaResult<T>,
    ) -> CudaResult<T> {
        let before = self.holdings.insert((context, purpose), holding);
        let result = self.declare(holding.device).and_then(|()| call());
        if result.is_err() {
            self.holdings.insert((context, purpose), before.unwrap_or(Holding { bytes: 0, ..holding }));
            let _ = self.declare(holding.device);
        }
        result
    }

    /// Has the server agree to all holdings on a device, if their sum has changed.
    fn declare(&mut self, device: u32) -> CudaResult {
        let holdings = self.holdings.values().filter(|holding| holding.device == device);
        let held_bytes = holdings.fold(0u64, |sum, holding| sum.saturating_add(holding.bytes));
        let bytes = held_bytes.saturating_sub(UNDECLARED_BYTES);
        let declared_bytes = self.declared_bytes.entry(device).or_default();
        if bytes != *declared_bytes && !self.server.declare_overhead(device, bytes) {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        *declared_bytes = bytes;
        Ok(())
    }
}
