//! The ids of driver objects, with one type for each kind of object.
//!
//! The client makes most ids up, so creating an object costs no round trip, and the program holds an id as its handle.
//! Only the worker knows the driver's own handles. Ids are never reused, so a stale handle is always recognised.
//!
//! An id's bits, from the lowest:
//!
//! | Bits | Meaning |
//! |---|---|
//! | 4 | zero, so that the id passes for an aligned pointer |
//! | 6 | the object's [`Kind`] |
//! | 6 | the number of the object's session in its process |
//! | 1 | whether the worker made the id up |
//! | 47 | a counter |
//!
//! A typed id always has the bits of its kind, even when it comes from a peer. That does not mean that the object
//! exists.

use std::fmt;
use std::hash::Hash;
use std::num::NonZeroU64;

use outboard_abi::cuda::*;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

const KIND_SHIFT: u32 = 4;
const SESSION_SHIFT: u32 = 10;
const FOUND_BIT: u64 = 1 << 16;
const COUNTER_SHIFT: u32 = 17;

/// The most sessions that one process can have, since an id has six bits for its session.
pub const MAX_SESSIONS: usize = 64;

/// The id of an object of any kind. It may hold any value but zero.
///
/// This type is for the few places where the kind does not matter, such as the objects that a [`Route`](super::Route)
/// reads and writes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AnyId(NonZeroU64);

impl AnyId {
    /// The id that orders graph launches with calls on events. Every graph launch reads it, and every call on an event
    /// that a graph names writes it.
    pub const GRAPH_EVENTS: AnyId = AnyId::new(Kind::OrderingRule, 0, 0);

    /// Makes the id that the client gives a new object. The process must not have used `counter` before.
    pub const fn new(kind: Kind, session: usize, counter: u64) -> AnyId {
        let session_bits = ((session % MAX_SESSIONS) as u64) << SESSION_SHIFT;
        let bits = counter << COUNTER_SHIFT | session_bits | (kind as u64) << KIND_SHIFT;
        AnyId(NonZeroU64::new(bits).expect("no kind has the number 0"))
    }

    /// Makes the id that the worker gives an object which the driver made on its own, such as a captured node. The
    /// worker has a counter of its own.
    pub fn found(kind: Kind, session: usize, counter: u64) -> AnyId {
        AnyId(AnyId::new(kind, session, counter).0 | FOUND_BIT)
    }

    /// Returns the id with these bits, or `None` for a null handle.
    pub const fn from_bits(bits: u64) -> Option<AnyId> {
        match NonZeroU64::new(bits) {
            Some(bits) => Some(AnyId(bits)),
            None => None,
        }
    }

    /// Returns the id's bits, which are the handle that the program holds.
    pub const fn bits(self) -> u64 {
        self.0.get()
    }

    /// Whether the id has the form of an id of this kind.
    pub const fn is(self, kind: Kind) -> bool {
        self.bits() % (1 << SESSION_SHIFT) == (kind as u64) << KIND_SHIFT
    }

    /// Returns the counter that the id was made from.
    pub const fn counter(self) -> u64 {
        self.bits() >> COUNTER_SHIFT
    }

    /// Returns the number of the object's session.
    pub const fn session(self) -> usize {
        (self.bits() >> SESSION_SHIFT) as usize % MAX_SESSIONS
    }
}

impl fmt::Debug for AnyId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:#x}", self.bits())
    }
}

/// The id of an object of one kind.
pub trait TypedId: Copy + Eq + Hash + Into<AnyId> + 'static {
    /// The kind of object.
    const KIND: Kind;

    /// Returns `id` as this type, or `None` if the id is of another kind.
    fn from_any(id: AnyId) -> Option<Self>;

    /// Returns the id with these bits, or `None` for a null handle or a handle of another kind.
    fn from_bits(bits: u64) -> Option<Self> {
        Self::from_any(AnyId::from_bits(bits)?)
    }

    /// Returns the id that a program's handle is, or else the error that NVIDIA's driver gives for a bad handle.
    fn from_handle(handle: u64) -> Result<Self, CUresult> {
        Self::from_bits(handle).ok_or(Self::KIND.bad_handle_error())
    }

    /// Returns the id's bits, which are the handle that the program holds.
    fn bits(self) -> u64 {
        self.into().bits()
    }

    /// Returns the number of the object's session.
    fn session(self) -> usize {
        self.into().session()
    }
}

/// The id of an object for which the driver's own handle is a pointer. The table of calls can name such ids.
pub trait ObjectId: TypedId {
    /// The opaque type that the driver's handle points to.
    type Target: 'static;
}

/// Defines `Kind` and an id type for each kind. A line is `Kind = number, IdType [-> driver's type], error;`.
macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $number:literal, $id:ident $(-> $target:ty)?, $error:ident;)*) => {
        /// The kind of object that an id names. The numbers are part of the protocol.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Kind {
            $(#[doc = concat!("The kind of [`", stringify!($id), "`].")] $kind = $number,)*
        }

        impl Kind {
            /// Returns the error that NVIDIA's driver gives for a bad handle of this kind.
            pub const fn bad_handle_error(self) -> CUresult {
                match self {
                    $(Kind::$kind => $error,)*
                }
            }
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
            pub struct $id(AnyId);

            impl $id {
                /// Makes the id that the client gives a new object, as [`AnyId::new`] does.
                pub const fn new(session: usize, counter: u64) -> $id {
                    $id(AnyId::new(Kind::$kind, session, counter))
                }
            }

            impl TypedId for $id {
                const KIND: Kind = Kind::$kind;

                fn from_any(id: AnyId) -> Option<$id> {
                    id.is(Kind::$kind).then_some($id(id))
                }
            }

            impl From<$id> for AnyId {
                fn from(id: $id) -> AnyId {
                    id.0
                }
            }

            impl<'de> Deserialize<'de> for $id {
                fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<$id, D::Error> {
                    let id = AnyId::deserialize(deserializer)?;
                    $id::from_any(id).ok_or_else(|| D::Error::custom("an id of another kind"))
                }
            }

            $(impl ObjectId for $id {
                type Target = $target;
            })?
        )*
    };
}

kinds! {
    /// The id of a `CUcontext`.
    Context = 1, ContextId -> CUctx_st, CUDA_ERROR_INVALID_CONTEXT;
    /// The id of a `CUstream`. Each context's legacy stream has an id too.
    Stream = 2, StreamId -> CUstream_st, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUevent`.
    Event = 3, EventId -> CUevent_st, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUmodule` or of a `CUlibrary`.
    Code = 4, CodeId, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUkernel`. Only the client has kernels: the worker knows their functions.
    Kernel = 5, KernelId, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUfunction`.
    Function = 6, FunctionId -> CUfunc_st, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUgraph`.
    Graph = 7, GraphId -> CUgraph_st, CUDA_ERROR_INVALID_VALUE;
    /// The id of a `CUgraphExec`.
    GraphExec = 8, GraphExecId -> CUgraphExec_st, CUDA_ERROR_INVALID_VALUE;
    /// The id of a `CUgraphNode`.
    Node = 9, NodeId -> CUgraphNode_st, CUDA_ERROR_INVALID_VALUE;
    /// The id of a `CUarray`.
    Array = 10, ArrayId -> CUarray_st, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUmipmappedArray`.
    Mipmap = 11, MipmapId -> CUmipmappedArray_st, CUDA_ERROR_INVALID_HANDLE;
    /// The id of physical memory from `cuMemCreate`.
    Memory = 12, MemoryId, CUDA_ERROR_INVALID_VALUE;
    /// The id of a `CUmemoryPool`. Only the client has pools.
    Pool = 13, PoolId, CUDA_ERROR_INVALID_VALUE;
    /// The id of a `CUlinkState`.
    Linker = 14, LinkerId -> CUlinkState_st, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUuserObject`.
    UserObject = 15, UserObjectId -> CUuserObject_st, CUDA_ERROR_INVALID_VALUE;
    /// The id of a `CUdevResourceDesc`.
    ResourceSet = 16, ResourceSetId -> CUdevResourceDesc_st, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUgreenCtx`.
    GreenContext = 17, GreenContextId -> CUgreenCtx_st, CUDA_ERROR_INVALID_CONTEXT;
    /// An id that names no object, and only orders the calls that read and write it, as [`AnyId::GRAPH_EVENTS`] does.
    OrderingRule = 18, OrderingRuleId, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUtexref`.
    TextureRef = 19, TextureRefId -> CUtexref_st, CUDA_ERROR_INVALID_HANDLE;
    /// The id of a `CUsurfref`.
    SurfaceRef = 20, SurfaceRefId -> CUsurfref_st, CUDA_ERROR_INVALID_HANDLE;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::calls::frame;

    #[test]
    fn an_id_tells_its_kind_and_session() {
        let id = AnyId::new(Kind::Event, 63, 1 << 40);
        assert!(id.is(Kind::Event) && !id.is(Kind::Stream));
        assert_eq!(id.session(), 63);
        assert_ne!(id, AnyId::found(Kind::Event, 63, 1 << 40));
        assert!(!AnyId::from_bits(id.bits() + 1).unwrap().is(Kind::Event));
    }

    #[test]
    fn a_handle_of_another_kind_gets_the_drivers_error() {
        let graph = GraphId::new(3, 7);
        assert_eq!(GraphId::from_handle(graph.bits()), Ok(graph));
        assert_eq!(ContextId::from_handle(graph.bits()), Err(CUDA_ERROR_INVALID_CONTEXT));
        assert_eq!(GraphId::from_handle(0), Err(CUDA_ERROR_INVALID_VALUE));
    }

    #[test]
    fn a_peers_id_of_another_kind_does_not_decode() {
        let mut bytes = Vec::new();
        frame::encode(&StreamId::new(0, 1), &mut bytes);
        assert_eq!(frame::decode::<StreamId>(&mut &bytes[..]).unwrap(), StreamId::new(0, 1));
        assert!(frame::decode::<EventId>(&mut &bytes[..]).is_err());
    }

    #[test]
    fn an_optional_id_is_one_word() {
        assert_eq!(size_of::<Option<StreamId>>(), size_of::<u64>());
    }
}
