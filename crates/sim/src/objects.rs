//! The objects that handles stand for. Graphs have files of their own, and so has loaded code.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use outboard_abi::cuda::*;

use crate::capture::CapturePosition;
use crate::code::{Instance, LoadedProgram};
use crate::engine::TaskId;
use crate::handle::*;
use crate::ledger::{Charge, SharedEvent};
use crate::raw::{JitLogs, ReservedPages, Verbatim};
use crate::run::{Heap, Texture};
use crate::space::Allocation;
use crate::work::CompletionTime;
use crate::{Result, device, lock, require};

/// A new context's limits, by `CUlimit`.
const DEFAULT_LIMITS: [usize; 10] = [
    1024,                     // STACK_SIZE
    1 << 20,                  // PRINTF_FIFO_SIZE
    8 << 20,                  // MALLOC_HEAP_SIZE
    2,                        // DEV_RUNTIME_SYNC_DEPTH
    2048,                     // DEV_RUNTIME_PENDING_LAUNCH_COUNT
    64,                       // MAX_L2_FETCH_GRANULARITY
    0,                        // PERSISTING_L2_CACHE_SIZE
    device::MAX_SHARED_BYTES, // SHMEM_SIZE
    0,                        // CIG_ENABLED: cuBLASLt does not start unless it can read that this is off
    1,                        // CIG_SHMEM_FALLBACK_ENABLED
];

/// A context.
pub struct Context {
    /// The context's id.
    pub id: ContextId,
    /// The ordinal of the context's device.
    pub device: usize,
    /// What only a green context has.
    pub green: Option<Green>,
    /// The context's legacy default stream.
    pub legacy_stream: StreamId,
    /// The first fault, which every later call reports, or `CUDA_SUCCESS`.
    sticky_error: AtomicU32,
    /// What the caller can set.
    pub settings: Mutex<Settings>,
    /// The heap for `malloc` in kernels, once a kernel has needed it.
    pub heap: Mutex<Option<Heap>>,
}

/// The parts of a green context that other contexts lack.
pub struct Green {
    /// The primary context of the same device.
    pub primary: Arc<Context>,
    /// The number of multiprocessors that the context reports.
    pub multiprocessors: u32,
}

/// A context's settings.
pub struct Settings {
    /// The limits, by `CUlimit`.
    pub limits: [usize; DEFAULT_LIMITS.len()],
    /// The preferred cache configuration, which changes nothing.
    pub cache: CUfunc_cache,
    /// The contexts to which peer access is enabled. This gives no rights; only `cuMemSetAccess` does.
    pub peers: HashSet<ContextId>,
}

impl Context {
    /// Makes a context with the default settings. The caller must add its legacy stream to the table of streams.
    pub fn new(id: ContextId, device: usize, green: Option<Green>) -> Context {
        let settings = Settings { limits: DEFAULT_LIMITS, cache: CU_FUNC_CACHE_PREFER_NONE, peers: HashSet::new() };
        Context {
            id,
            device,
            green,
            legacy_stream: StreamId::fresh(),
            sticky_error: AtomicU32::new(CUDA_SUCCESS),
            settings: Mutex::new(settings),
            heap: Mutex::new(None),
        }
    }

    /// Returns the context whose modules and events this one uses: itself, or for a green context the primary one.
    pub fn resource_owner(self: &Arc<Context>) -> &Arc<Context> {
        self.green.as_ref().map_or(self, |green| &green.primary)
    }

    /// Fails with the context's sticky error, if it has one.
    pub fn check(&self) -> Result {
        let error = self.sticky_error.load(SeqCst);
        require(error == CUDA_SUCCESS, error)
    }

    /// Sets the sticky error, unless the context has one already. The engine then drops the context's work.
    pub fn fail(&self, code: CUresult) {
        let _ = self.sticky_error.compare_exchange(CUDA_SUCCESS, code, SeqCst, SeqCst);
    }

    /// Creates the heap for `malloc` in kernels, unless it exists.
    pub fn ensure_heap(&self) -> Result {
        let mut heap = lock(&self.heap);
        if heap.is_none() {
            let len_bytes = lock(&self.settings).limits[CU_LIMIT_MALLOC_HEAP_SIZE as usize];
            *heap = Some(Heap::new(len_bytes as u64)?);
        }
        Ok(())
    }
}

/// A device's primary context. The id outlives a reset, which destroys the context until it is next retained.
pub struct PrimaryContext {
    /// The context's id.
    pub id: ContextId,
    /// How many retains have not been released.
    pub retain_count: usize,
}

/// The attributes that were set on a stream or a kernel node. Most change nothing, and are kept only for queries.
pub type StoredAttributes = HashMap<CUlaunchAttributeID, Verbatim<CUlaunchAttributeValue>>;

/// A stream.
pub struct Stream {
    /// The context that the stream belongs to.
    pub context: Arc<Context>,
    /// The flags that the stream was created with.
    pub flags: u32,
    /// The priority, which changes no scheduling.
    pub priority: i32,
    /// The attributes that were set.
    pub attributes: StoredAttributes,
    /// The task that was added last, which may have finished.
    pub last_task: Option<TaskId>,
    /// The stream's position in its capture, if it is capturing.
    pub capture: Option<CapturePosition>,
    /// Whether the caller has destroyed the stream. It stays until its work is done, since the legacy stream and
    /// `cuCtxSynchronize` still wait for that work.
    pub is_destroyed: bool,
}

impl Stream {
    /// Makes an idle stream.
    pub fn new(context: Arc<Context>, flags: u32, priority: i32) -> Stream {
        let attributes = StoredAttributes::new();
        Stream { context, flags, priority, attributes, last_task: None, capture: None, is_destroyed: false }
    }

    /// Returns whether this is a blocking stream of a context, and so is ordered with that context's legacy stream.
    pub fn is_blocking_in(&self, context: &Context) -> bool {
        self.context.id == context.id && self.flags & CU_STREAM_NON_BLOCKING == 0
    }
}

/// An event.
pub struct Event {
    /// The context that the event was created in.
    pub context: Arc<Context>,
    /// The flags that the event was created with.
    pub flags: u32,
    /// The latest record in this process.
    pub record: Record,
    /// The counters that other processes see, if the event is an interprocess event.
    pub shared: Option<Arc<SharedEvent>>,
}

/// The latest record of an event.
#[derive(Clone)]
pub enum Record {
    /// The event has not been recorded.
    Never,
    /// The record is a task, which notes the time when it runs.
    Queued(TaskId, CompletionTime),
    /// The record is a position in a capture, and stands for no real work.
    Captured(CapturePosition),
}

/// A range of device addresses from `cuMemAddressReserve`.
pub struct Reservation {
    /// The length that the caller asked for.
    pub len_bytes: u64,
    /// The same addresses on the host, and perhaps more around them for the sake of alignment.
    pub pages: Arc<ReservedPages>,
}

/// Memory that counts against a device, and is freed with its context: a buffer from `cuMemAlloc`, or an array's.
pub struct DeviceMemory {
    /// The context that the memory was allocated in.
    pub context: ContextId,
    /// The memory.
    pub allocation: Allocation,
    _charge: Charge,
}

impl DeviceMemory {
    /// Allocates memory on a context's device.
    pub fn new(context: &Context, len_bytes: u64) -> Result<DeviceMemory> {
        let charge = Charge::new(context.device, len_bytes)?;
        Ok(DeviceMemory { context: context.id, allocation: Allocation::new(len_bytes)?, _charge: charge })
    }
}

/// A CUDA array.
pub struct Array {
    /// The description that the array was created with.
    pub descriptor: CUDA_ARRAY3D_DESCRIPTOR,
    /// Where the elements lie, as a texture with the default sampling.
    pub layout: Texture,
    /// The planes of a planar format, each an array of its own.
    pub planes: Vec<ArrayId>,
    /// The memory that holds the elements.
    pub memory: DeviceMemory,
}

/// A texture or surface reference.
#[derive(Clone, Copy)]
pub struct Reference {
    /// The memory that the reference is bound to.
    pub binding: Option<TextureSource>,
    /// The format of the elements. Linear memory is read in this format, even if it is set after the binding.
    pub format: ElementFormat,
    /// How the texture is sampled.
    pub sampling: CUDA_TEXTURE_DESC,
}

/// The format of a texture's elements.
#[derive(Clone, Copy)]
pub struct ElementFormat {
    /// The format of each channel.
    pub channel: CUarray_format,
    /// The number of channels.
    pub channels: u32,
}

/// The memory that a texture or surface is made of: a `CUDA_RESOURCE_DESC` with no union.
#[derive(Clone, Copy)]
pub enum TextureSource {
    /// An array.
    Array(ArrayId),
    /// A mipmapped array, which kernels cannot use here.
    Mipmap(MipmapId),
    /// One row of device memory.
    Linear { address: u64, len_bytes: usize, format: ElementFormat },
    /// Rows of device memory, each `width` elements long.
    Pitched { address: u64, width: usize, height: usize, pitch_bytes: usize, format: ElementFormat },
}

/// A module.
pub struct Module {
    /// The module's code and variables.
    pub instance: Arc<Instance>,
    /// The library that the module was loaded from, if any.
    pub library: Option<LibraryId>,
    /// The functions that have been asked for, by the index of their kernel in the program.
    pub functions: HashMap<usize, FunctionId>,
}

/// A library: code that is loaded into each context on first use.
pub struct Library {
    /// The library's code and managed variables.
    pub code: LoadedProgram,
    /// The id of each of the program's kernels, in order.
    pub kernels: Vec<FunctionId>,
    /// The library's module in each context that has used it.
    pub modules: HashMap<ContextId, ModuleId>,
}

/// A kernel of a library.
#[derive(Clone, Copy)]
pub struct LibraryKernel {
    /// The library that has the kernel.
    pub library: LibraryId,
    /// The kernel's index in the library's program.
    pub index: usize,
}

/// The state of a linker.
pub struct Link {
    /// The PTX of all inputs so far.
    pub text: String,
    /// The result, which `cuLinkComplete` lends to the caller.
    pub output: Vec<u8>,
    /// Where errors are reported.
    pub logs: JitLogs,
}
