//! Everything that the driver's handles stand for, behind one lock; and the order that streams and events give work.
//!
//! Handles are never reused, so a stale one is always refused.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Instant;

use outboard_abi::cuda::*;

use crate::capture::{Capture, Frontier};
use crate::code::{Function, Instance, Variables};
use crate::engine::{TaskId, Tasks};
use crate::graph::{Graph, Holdings, Node, UserObject};
use crate::ledger::{Share, SharedEvent};
use crate::plan::Exec;
use crate::program::Program;
use crate::run::{Heap, Texture};
use crate::space::{self, Allocation, Origin, Pages};
use crate::work::{Given, Work};
use crate::{Result, lock, require};

pub type Handle = usize;
pub type Guard = MutexGuard<'static, State>;

thread_local! {
    pub static CURRENT: Cell<Handle> = const { Cell::new(0) };
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// The outcome of `cuInit`.
pub static INITIALISED: OnceLock<Result> = OnceLock::new();

pub fn always() -> Guard {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    lock(&STATE)
}

/// Whether this thread may call the driver.
pub fn usable() -> Result {
    require(INITIALISED.get() == Some(&Ok(())), CUDA_ERROR_NOT_INITIALIZED)?;
    require(!IN_HOST_FUNCTION.get(), CUDA_ERROR_NOT_PERMITTED)
}

pub fn enter() -> Result<Guard> {
    usable().map(|()| always())
}

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Relaxed)
}

/// Objects of one kind, by handle.
pub struct Table<T>(pub HashMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table(HashMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        let handle = new_handle();
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        self.0.get(&handle).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }
}

pub struct Green {
    pub primary: Arc<Context>,
    pub multiprocessors: u32,
}

pub struct Context {
    pub handle: Handle,
    pub device: usize,
    pub green: Option<Green>,
    /// Its legacy stream.
    pub legacy: Handle,
    /// The sticky error.
    fault: AtomicU32,
    pub settings: Mutex<Settings>,
    pub heap: Mutex<Option<Heap>>,
}

pub struct Settings {
    /// By `CUlimit`.
    pub limits: [usize; 10],
    pub cache: CUfunc_cache,
    /// The contexts to which peer access is enabled. Only `cuMemSetAccess` gives rights, though.
    pub peers: HashSet<Handle>,
}

impl Context {
    /// The context whose modules and events it uses.
    pub fn home(self: &Arc<Context>) -> &Arc<Context> {
        self.green.as_ref().map_or(self, |green| &green.primary)
    }

    pub fn check(&self) -> Result {
        let fault = self.fault.load(SeqCst);
        require(fault == CUDA_SUCCESS, fault)
    }

    pub fn fail(&self, code: CUresult) {
        let _ = self.fault.compare_exchange(CUDA_SUCCESS, code, SeqCst, SeqCst);
    }

    pub fn create_heap(&self) -> Result {
        let mut heap = lock(&self.heap);
        if heap.is_none() {
            *heap = Some(Heap::new(lock(&self.settings).limits[CU_LIMIT_MALLOC_HEAP_SIZE as usize] as u64)?);
        }
        Ok(())
    }
}

pub struct Stream {
    pub context: Arc<Context>,
    pub flags: u32,
    pub priority: i32,
    /// Attributes that change nothing here, kept to be given back.
    pub hints: Given<HashMap<CUstreamAttrID, CUstreamAttrValue>>,
    pub last: Option<TaskId>,
    pub capture: Option<Frontier>,
    /// It lives on until its work is done, as the legacy stream and the context still wait for that.
    pub destroyed: bool,
}

impl Stream {
    pub fn new(context: Arc<Context>, flags: u32, priority: i32) -> Stream {
        Stream { context, flags, priority, hints: Given(HashMap::new()), last: None, capture: None, destroyed: false }
    }

    pub fn blocks_with(&self, context: &Context) -> bool {
        self.context.handle == context.handle && self.flags & CU_STREAM_NON_BLOCKING == 0
    }
}

#[derive(Clone)]
pub enum Record {
    Never,
    Queued(TaskId, Arc<OnceLock<Instant>>),
    Captured(Frontier),
}

pub struct Event {
    pub context: Arc<Context>,
    pub flags: u32,
    pub record: Record,
    pub shared: Option<Arc<SharedEvent>>,
}

/// What `cuMemCreate` makes.
pub struct Physical {
    pub pages: Pages,
    /// Present if it can be exported, or mapped for the host.
    pub file: Option<File>,
    pub properties: Given<CUmemAllocationProp>,
    pub _share: Option<Share>,
}

pub struct Reservation {
    pub len_bytes: u64,
    pub _pages: Pages,
}

pub struct Array {
    pub context: Handle,
    pub descriptor: CUDA_ARRAY3D_DESCRIPTOR,
    pub layout: Texture,
    pub planes: Vec<Handle>,
    pub _memory: (Allocation, Share),
}

/// A texture or surface reference.
#[derive(Clone)]
pub struct Reference {
    /// What it is bound to. Linear memory takes its format from the reference.
    pub source: Option<Given<CUDA_RESOURCE_DESC>>,
    pub format: (CUarray_format, u32),
    pub sampling: CUDA_TEXTURE_DESC,
}

pub struct Module {
    pub instance: Arc<Instance>,
    pub library: Option<Handle>,
    /// By the kernel's index; made when first asked for.
    pub functions: HashMap<usize, Handle>,
}

pub struct Library {
    pub program: Arc<Program>,
    pub managed: Arc<Variables>,
    pub kernels: Vec<Handle>,
    /// Its module in each context that has used it.
    pub modules: HashMap<Handle, Handle>,
}

/// The PTX given to the linker so far, its result, and the caller's JIT options.
pub struct Link {
    pub text: String,
    pub output: Vec<u8>,
    pub options: Given<(u32, *mut CUjit_option, *mut *mut std::ffi::c_void)>,
    /// The sizes of the two logs, kept because the options' values are overwritten.
    pub log_sizes: [usize; 2],
}

#[derive(Default)]
pub struct State {
    pub tasks: Tasks,
    pub contexts: Table<Arc<Context>>,
    /// The handle of each device's primary context, and how often it is retained.
    pub primaries: HashMap<usize, (Handle, usize)>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub physical: Table<Arc<Physical>>,
    pub reservations: BTreeMap<u64, Reservation>,
    /// What `cuMemAlloc` gave, by address, with its context.
    pub allocations: Table<(Handle, Allocation, Share)>,
    pub arrays: Table<Array>,
    /// The arrays that are its levels.
    pub mipmaps: Table<Vec<Handle>>,
    pub samplings: Table<CUDA_TEXTURE_DESC>,
    /// Those of a module by their addresses.
    pub references: Table<Reference>,
    pub modules: Table<Module>,
    pub functions: Table<Arc<Function>>,
    pub libraries: Table<Library>,
    /// Each kernel's library, and its index there.
    pub kernels: Table<(Handle, usize)>,
    /// The attributes set on a function or kernel, by device.
    pub attributes: Table<HashMap<(usize, CUfunction_attribute), i32>>,
    pub links: Table<Link>,
    pub captures: Table<Capture>,
    pub graphs: Table<Graph>,
    pub nodes: Table<Node>,
    pub execs: Table<Exec>,
    pub user_objects: Table<Weak<UserObject>>,
    pub held_by_caller: Holdings,
    /// The number of multiprocessors in each set of resources.
    pub resource_sets: Table<u32>,
}

impl State {
    pub fn create_context(&mut self, handle: Handle, device: usize, green: Option<Green>) {
        // cuBLASLt does not start unless it can read that graphics interop, the ninth, is off.
        let limits = [1024, 1 << 20, 8 << 20, 2, 2048, 64, 0, crate::device::MAX_SHARED_BYTES, 0, 1];
        let settings = Settings { limits, cache: 0, peers: HashSet::new() }.into();
        let context =
            Context { handle, device, green, legacy: new_handle(), fault: 0.into(), settings, heap: None.into() };
        let context = Arc::new(context);
        self.streams.0.insert(context.legacy, Stream::new(context.clone(), 0, 0));
        self.contexts.0.insert(handle, context);
    }

    /// Abandons a context's work, and frees what belongs to it.
    pub fn destroy_context(&mut self, handle: Handle) {
        let Ok(context) = self.contexts.remove(handle) else { return };
        context.fail(CUDA_ERROR_CONTEXT_IS_DESTROYED);
        self.streams.0.retain(|_, stream| stream.context.handle != handle);
        self.captures.0.retain(|_, capture| self.streams.0.contains_key(&capture.origin));
        self.events.0.retain(|_, event| event.context.handle != handle);
        self.allocations.0.retain(|_, allocation| allocation.0 != handle);
        self.arrays.0.retain(|_, array| array.context != handle);
        self.unload(|_, module| module.instance.context.handle == handle);
        let origins = [Origin::Registered(handle), Origin::HostAllocated(handle)];
        space::write().regions.retain(|_, region| !origins.contains(&region.origin));
    }

    /// Unloads modules. Work that is already queued keeps what it needs of them.
    pub fn unload(&mut self, chosen: impl Fn(Handle, &Module) -> bool) {
        for (_, module) in self.modules.0.extract_if(|handle, module| chosen(*handle, module)) {
            let globals = module.instance.program.globals.iter().enumerate();
            for address in
                globals.filter(|(_, it)| it.reference.is_some()).map(|(index, _)| module.instance.address(index))
            {
                self.references.0.remove(&(address as Handle));
                space::write().textures.remove(&address);
            }
            for function in module.functions.values() {
                self.functions.0.remove(function);
                self.attributes.0.remove(function);
            }
        }
    }

    /// A context that works; with no handle, the thread's current one.
    pub fn context(&self, handle: Handle) -> Result<Arc<Context>> {
        let context = match (handle, CURRENT.get()) {
            (0, 0) => return Err(CUDA_ERROR_INVALID_CONTEXT),
            (0, current) => self.contexts.get(current).or(Err(CUDA_ERROR_CONTEXT_IS_DESTROYED))?,
            _ => self.contexts.get(handle).or(Err(CUDA_ERROR_INVALID_CONTEXT))?,
        };
        context.check().map(|()| context.clone())
    }

    pub fn current(&self) -> Result<Arc<Context>> {
        self.context(0)
    }

    /// Resolves a caller's stream, in which 0 and 1 stand for the current context's legacy stream.
    pub fn stream(&self, handle: Handle) -> Result<(Handle, Arc<Context>)> {
        if handle <= 1 {
            return self.current().map(|context| (context.legacy, context));
        }
        let stream = self.streams.get(handle)?;
        require(!stream.destroyed, CUDA_ERROR_INVALID_HANDLE)?;
        stream.context.check().map(|()| (handle, stream.context.clone()))
    }

    /// The tasks that the next work in a stream must follow.
    pub fn predecessors(&mut self, handle: Handle, context: &Context) -> Result<Vec<TaskId>> {
        let stream = self.streams.get(handle)?;
        if handle == context.legacy {
            self.spoil_captures(|stream| stream.blocks_with(context), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)?;
            return Ok(self.streams.0.values().filter(|it| it.blocks_with(context)).filter_map(|it| it.last).collect());
        }
        let legacy = self.streams.get(context.legacy)?.last.filter(|_| stream.blocks_with(context));
        Ok(stream.last.into_iter().chain(legacy).collect())
    }

    /// Appends to a stream that is not capturing whatever `spawn` makes of the tasks that it must follow.
    pub fn append(
        &mut self,
        stream: Handle,
        spawn: impl FnOnce(&mut State, &Arc<Context>, Vec<TaskId>) -> TaskId,
    ) -> Result<TaskId> {
        let (stream, context) = self.stream(stream)?;
        let after = self.predecessors(stream, &context)?;
        let task = spawn(self, &context, after);
        self.streams.get_mut(stream)?.last = Some(task);
        Ok(task)
    }

    /// Gives work to a stream, or to the graph that it is capturing.
    pub fn submit(&mut self, stream: Handle, work: Work) -> Result {
        if self.is_capturing(stream)? {
            return self.capture(stream, work);
        }
        self.append(stream, |state, context, after| state.spawn(context, work, after)).map(drop)
    }

    /// Makes a task. A record or a wait takes the event as it is now; one that no longer exists orders nothing.
    pub fn spawn(&mut self, context: &Arc<Context>, work: Work, mut after: Vec<TaskId>) -> TaskId {
        let event =
            if let Work::Record(event) | Work::Wait(event) = work { self.events.0.get_mut(&event) } else { None };
        let work = match (work, event) {
            (Work::Record(_), Some(event)) => {
                let time = Arc::new(OnceLock::new());
                let shared = event.shared.clone().map(|it| (it.clone(), it.recorded().fetch_add(1, SeqCst) + 1));
                let task = self.tasks.add(context, Work::Mark(time.clone(), shared), &after);
                event.record = Record::Queued(task, time);
                return task;
            }
            (_, Some(Event { shared: Some(it), .. })) => Work::AwaitShared(it.clone(), it.recorded().load(SeqCst)),
            (_, Some(Event { record: Record::Queued(task, _), .. })) => {
                after.push(*task);
                Work::Nothing
            }
            (work, _) => work,
        };
        self.tasks.add(context, work, &after)
    }
}
