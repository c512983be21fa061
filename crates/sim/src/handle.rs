//! The id type of each kind of object, and the table that holds objects by id.
//!
//! The handle that a caller gets is the id's number. The simulator never follows a handle as a pointer, and never
//! reuses a number, so a stale or invented handle is always refused.

use std::collections::{HashMap, hash_map};
use std::hash::Hash;
use std::sync::atomic::{AtomicUsize, Ordering};

use outboard_abi::cuda::*;

use crate::Result;

/// The distance between the numbers of consecutive ids, so that handles look like aligned pointers.
const STEP: usize = 16;

/// The id of one kind of object.
pub trait Id: Copy + Eq + Hash {
    /// The id of a null handle, which no object has.
    const NULL: Self;

    /// Returns the id that has this number, whether or not an object has it.
    fn from_number(number: usize) -> Self;

    /// Returns the number that callers see as the handle.
    fn number(self) -> usize;

    /// Returns an id whose number no object of any kind has had.
    fn fresh() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        Self::from_number(NEXT.fetch_add(STEP, Ordering::Relaxed))
    }

    /// Returns a small number that is as unique as the id, for calls such as `cuGraphGetId`.
    fn serial(self) -> u32 {
        (self.number() / STEP) as u32
    }
}

/// Declares id types, each with conversions to and from the C types of its handles.
macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($($handle:ty),*);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        // Some calls lend the caller a list of ids as a list of handles.
        #[repr(transparent)]
        pub struct $name(usize);

        impl Id for $name {
            const NULL: Self = $name(0);

            fn from_number(number: usize) -> Self {
                $name(number)
            }

            fn number(self) -> usize {
                self.0
            }
        }

        $(impl From<$handle> for $name {
            fn from(handle: $handle) -> $name {
                $name(handle as usize)
            }
        }

        impl From<$name> for $handle {
            fn from(id: $name) -> $handle {
                id.0 as $handle
            }
        })*
    )*};
}

ids! {
    /// The id of an array.
    ArrayId(CUarray);
    /// The id of a stream capture.
    CaptureId(u64);
    /// The id of a context, which may be a green context.
    ContextId(CUcontext, CUgreenCtx);
    /// The id by which kernels update a kernel node of a graph.
    DeviceNodeId(CUgraphDeviceNode, u64);
    /// The id of an event.
    EventId(CUevent);
    /// The id of an executable graph.
    ExecId(CUgraphExec, u64);
    /// The id of a module's function or of a library's kernel. They share a type since most calls take either.
    FunctionId(CUfunction, CUkernel);
    /// The id of a graph.
    GraphId(CUgraph);
    /// The id of one launch of an executable graph.
    GraphLaunchId();
    /// The id of a library.
    LibraryId(CUlibrary);
    /// The id of a linker's state.
    LinkId(CUlinkState);
    /// The id of a mipmapped array.
    MipmapId(CUmipmappedArray);
    /// The id of a module.
    ModuleId(CUmodule);
    /// The id of a graph's node.
    NodeId(CUgraphNode);
    /// The id of physical memory from `cuMemCreate`.
    PhysicalId(CUmemGenericAllocationHandle);
    /// The id of a set of multiprocessors, from which a green context is made.
    ResourceSetId(CUdevResourceDesc);
    /// The id of a stream.
    StreamId(CUstream);
    /// The id of a texture or surface, whether an object or a reference. Kernels name both in the same way.
    TextureId(CUtexObject, CUtexref, CUsurfref);
    /// The id of a user object.
    UserObjectId(CUuserObject);
}

/// The objects of one kind, by id. Looking up an unknown id fails with `CUDA_ERROR_INVALID_HANDLE`.
pub struct Table<I, T>(HashMap<I, T>);

impl<I, T> Default for Table<I, T> {
    fn default() -> Self {
        Table(HashMap::new())
    }
}

impl<I: Id, T> Table<I, T> {
    /// Adds an object under a fresh id, and returns that id.
    pub fn add(&mut self, object: T) -> I {
        let id = I::fresh();
        self.insert(id, object);
        id
    }

    /// Adds an object under an id that the caller chose, or replaces the object that has the id.
    pub fn insert(&mut self, id: I, object: T) {
        self.0.insert(id, object);
    }

    /// Returns whether an object has the id.
    pub fn contains(&self, id: I) -> bool {
        self.0.contains_key(&id)
    }

    /// Returns the object that has the id.
    pub fn get(&self, id: I) -> Result<&T> {
        self.0.get(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns the object that has the id, for changing.
    pub fn get_mut(&mut self, id: I) -> Result<&mut T> {
        self.0.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns the map's entry for the id.
    pub fn entry(&mut self, id: I) -> hash_map::Entry<'_, I, T> {
        self.0.entry(id)
    }

    /// Takes out the object that has the id.
    pub fn remove(&mut self, id: I) -> Result<T> {
        self.0.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Drops the object that has the id, if there is one.
    pub fn discard(&mut self, id: I) {
        self.0.remove(&id);
    }

    /// Takes out all objects that `is_chosen` picks.
    pub fn remove_where(&mut self, is_chosen: impl Fn(I, &T) -> bool) -> Vec<T> {
        self.0.extract_if(|id, object| is_chosen(*id, object)).map(|(_, object)| object).collect()
    }

    /// Returns each object with its id, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        self.0.iter().map(|(id, object)| (*id, object))
    }

    /// Returns each object, in no particular order.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    /// Returns each object for changing, in no particular order.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut()
    }
}
