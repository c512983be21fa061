//! [`State`]: the tables of all objects, behind one lock. Also the creation, lookup and destruction of contexts.
//!
//! `stream`, `capture`, `graph` and `plan` add the methods for their subjects. A thread that needs both locks takes
//! this one before the address space's.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, Weak};

use outboard_abi::cuda::*;

use crate::capture::Capture;
use crate::code::Function;
use crate::engine::Tasks;
use crate::graph::{Graph, Node, UserObject, UserObjectRefs};
use crate::handle::*;
use crate::objects::*;
use crate::plan::Exec;
use crate::space::{self, Physical};
use crate::{Result, lock, require};

/// The locked state.
pub type StateGuard = MutexGuard<'static, State>;

thread_local! {
    /// The thread's current context.
    pub static CURRENT_CONTEXT: Cell<Option<ContextId>> = const { Cell::new(None) };
    /// Whether this is the thread that runs host functions, which may not call the driver.
    pub static IS_HOST_FUNCTION_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// The outcome of the first `cuInit`.
pub static INIT_RESULT: OnceLock<Result> = OnceLock::new();

/// Whether the process is locked for a checkpoint. NVIDIA's driver would block a call then, and this one fails it.
static IS_LOCKED: AtomicBool = AtomicBool::new(false);

/// Locks the process for a checkpoint, or unlocks it.
pub fn set_locked(is_locked: bool) {
    IS_LOCKED.store(is_locked, Relaxed);
}

/// Locks the state for one of the simulator's own threads.
pub fn lock_for_engine() -> StateGuard {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    lock(&STATE)
}

/// Fails unless this thread may call the driver: `cuInit` has succeeded, and the caller is no host function.
pub fn check_callable() -> Result {
    require(INIT_RESULT.get() == Some(&Ok(())), CUDA_ERROR_NOT_INITIALIZED)?;
    require(!IS_LOCKED.load(Relaxed), CUDA_ERROR_ILLEGAL_STATE)?;
    require(!IS_HOST_FUNCTION_THREAD.get(), CUDA_ERROR_NOT_PERMITTED)
}

/// Locks the state for a driver call, unless this thread may not call the driver.
pub fn lock_state() -> Result<StateGuard> {
    check_callable()?;
    Ok(lock_for_engine())
}

/// All objects of the simulated driver.
#[derive(Default)]
pub struct State {
    /// The work that has not finished.
    pub tasks: Tasks,
    /// The contexts.
    pub contexts: Table<ContextId, Arc<Context>>,
    /// The primary contexts, by device.
    pub primaries: HashMap<usize, PrimaryContext>,
    /// The number of multiprocessors in each set of resources.
    pub resource_sets: Table<ResourceSetId, u32>,
    /// The streams, with each context's legacy stream.
    pub streams: Table<StreamId, Stream>,
    /// The events.
    pub events: Table<EventId, Event>,

    /// The physical memory that has not been released.
    pub physical: Table<PhysicalId, Arc<Physical>>,
    /// The reserved address ranges, by their first address.
    pub reservations: BTreeMap<u64, Reservation>,
    /// The buffers from `cuMemAlloc`, by address.
    pub buffers: HashMap<u64, DeviceMemory>,
    /// The arrays.
    pub arrays: Table<ArrayId, Array>,
    /// The levels of each mipmapped array.
    pub mipmaps: Table<MipmapId, Vec<ArrayId>>,
    /// The description that each texture or surface object was created with.
    pub texture_objects: Table<TextureId, CUDA_TEXTURE_DESC>,
    /// The texture and surface references. The id of a module's reference is the address of its variable.
    pub references: Table<TextureId, Reference>,

    /// The modules.
    pub modules: Table<ModuleId, Module>,
    /// The modules' functions that have been asked for.
    pub functions: Table<FunctionId, Arc<Function>>,
    /// The libraries.
    pub libraries: Table<LibraryId, Library>,
    /// The libraries' kernels.
    pub kernels: Table<FunctionId, LibraryKernel>,
    /// The attributes that were set on each function.
    pub function_attributes: Table<FunctionId, HashMap<CUfunction_attribute, i32>>,
    /// The linkers' states.
    pub links: Table<LinkId, Link>,

    /// The captures that have not ended.
    pub captures: Table<CaptureId, Capture>,
    /// The graphs, with those that lie inside nodes.
    pub graphs: Table<GraphId, Graph>,
    /// The nodes of all graphs.
    pub nodes: Table<NodeId, Node>,
    /// The executable graphs.
    pub execs: Table<ExecId, Exec>,
    /// The user objects. Only their references keep them alive.
    pub user_objects: Table<UserObjectId, Weak<UserObject>>,
    /// The references to user objects that the caller holds.
    pub callers_user_objects: UserObjectRefs,
}

impl State {
    /// Adds a context, with its legacy stream.
    pub fn create_context(&mut self, id: ContextId, device: usize, green: Option<Green>) {
        let context = Arc::new(Context::new(id, device, green));
        self.streams.insert(context.legacy_stream, Stream::new(context.clone(), 0, 0));
        self.contexts.insert(id, context);
    }

    /// Abandons a context's work, and frees all that belongs to the context.
    pub fn destroy_context(&mut self, id: ContextId) {
        let Ok(context) = self.contexts.remove(id) else { return };
        context.fail(CUDA_ERROR_CONTEXT_IS_DESTROYED);
        self.streams.remove_where(|_, stream| stream.context.id == id);
        self.captures.remove_where(|_, capture| !self.streams.contains(capture.origin));
        self.events.remove_where(|_, event| event.context.id == id);
        self.buffers.retain(|_, buffer| buffer.context != id);
        self.arrays.remove_where(|_, array| array.memory.context == id);
        self.unload_modules(|_, module| module.instance.context.id == id);
        space::write().regions.retain(|_, region| region.pinned_in() != Some(id));
    }

    /// Unloads the modules that `is_chosen` picks. Work that is already queued keeps their code and variables alive.
    pub fn unload_modules(&mut self, is_chosen: impl Fn(ModuleId, &Module) -> bool) {
        for module in self.modules.remove_where(is_chosen) {
            for (index, global) in module.instance.program.globals.iter().enumerate() {
                if global.reference.is_some() {
                    let reference = TextureId::from(module.instance.address(index));
                    self.references.discard(reference);
                    space::write().textures.remove(&reference);
                }
            }
            for &function in module.functions.values() {
                self.functions.discard(function);
                self.function_attributes.discard(function);
            }
        }
    }

    /// Returns a context, or its sticky error. A null id stands for the thread's current context.
    pub fn context(&self, id: ContextId) -> Result<Arc<Context>> {
        let context = if id == ContextId::NULL {
            let current = CURRENT_CONTEXT.get().ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
            self.contexts.get(current).or(Err(CUDA_ERROR_CONTEXT_IS_DESTROYED))?
        } else {
            self.contexts.get(id).or(Err(CUDA_ERROR_INVALID_CONTEXT))?
        };
        context.check()?;
        Ok(context.clone())
    }

    /// Returns the thread's current context, or its sticky error.
    pub fn current_context(&self) -> Result<Arc<Context>> {
        self.context(ContextId::NULL)
    }

    /// Returns the reservation that holds all of a range of addresses.
    pub fn reservation_of(&self, address: u64, len_bytes: u64) -> Option<&Reservation> {
        let (start, reservation) = self.reservations.range(..=address).next_back()?;
        ((address - start).saturating_add(len_bytes) <= reservation.len_bytes).then_some(reservation)
    }
}
