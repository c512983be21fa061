//! Reads each of the program's descriptions of a graph node into a [`NodeSpec`].

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, LaunchConfig, NodeParams};

use crate::api::graph::nodes::NodeSpec;
use crate::errors::{Outcome, refuse};
use crate::ffi::arguments::FromRaw;
use crate::ffi::{copies, flatten};
use crate::objects::code::code_table::KernelHandle;
use crate::process::ids::Handle;
use crate::sys::functions::HostFunction;
use crate::sys::kernel_params::KernelParams;
use crate::sys::pointer::Ptr;
use crate::sys::rows::RowCopy;

/// An argument that describes a node.
pub trait DescribesNode<'a> {
    /// Reads the description. `context` is the one that the call named beside it, if any.
    ///
    /// # Safety
    /// The description, and all that it points to, must be as CUDA requires.
    unsafe fn read(self, context: Option<ContextId>) -> Outcome<NodeSpec<'a>>;
}

/// Implements the trait for each version of a kernel node's structure. A line tells how to get its `kern` and `ctx`.
macro_rules! kernels {
    ($($ty:ty: $newer_fields:expr;)*) => {$(
        impl<'a> DescribesNode<'a> for &'a $ty {
            unsafe fn read(self, _: Option<ContextId>) -> Outcome<NodeSpec<'a>> {
                let newer_fields: fn(&$ty) -> (CUkernel, CUcontext) = $newer_fields;
                let (handle, context) = if self.func.is_null() {
                    let (kernel, context) = newer_fields(self);
                    (kernel as u64, Handle::from_pointer(context))
                } else {
                    (self.func as u64, Handle::NULL)
                };
                let config = LaunchConfig {
                    grid: [self.gridDimX, self.gridDimY, self.gridDimZ],
                    block: [self.blockDimX, self.blockDimY, self.blockDimZ],
                    shared_bytes: self.sharedMemBytes,
                    attributes: Vec::new(),
                };
                // SAFETY: the caller vouches for the lists, for this kernel.
                let params = unsafe { KernelParams::of_program(self.kernelParams, self.extra) };
                Ok(NodeSpec::Kernel(KernelHandle::from_bits(handle)?, context, config, params))
            }
        }
    )*};
}

kernels! {
    CUDA_KERNEL_NODE_PARAMS_v1: |_| Default::default();
    CUDA_KERNEL_NODE_PARAMS_v2: |params| (params.kern, params.ctx);
    CUDA_KERNEL_NODE_PARAMS_v3: |params| (params.kern, params.ctx);
}

impl<'a> DescribesNode<'a> for &CUDA_MEMCPY3D {
    unsafe fn read(self, context: Option<ContextId>) -> Outcome<NodeSpec<'a>> {
        // SAFETY: the caller vouches for both sides, at every launch of the graph.
        Ok(NodeSpec::Copy(unsafe { RowCopy::of_program(copies::describe(self)?) }, context))
    }
}

impl<'a> DescribesNode<'a> for &CUDA_MEMSET_NODE_PARAMS {
    unsafe fn read(self, context: Option<ContextId>) -> Outcome<NodeSpec<'a>> {
        Ok(NodeSpec::Memset(*self, context))
    }
}

impl<'a> DescribesNode<'a> for &CUDA_HOST_NODE_PARAMS {
    unsafe fn read(self, _: Option<ContextId>) -> Outcome<NodeSpec<'a>> {
        // SAFETY: the caller vouches for the function and its argument.
        Ok(NodeSpec::Host(unsafe { HostFunction::new(self.fn_, self.userData as u64) }?))
    }
}

impl<'a> DescribesNode<'a> for &CUDA_BATCH_MEM_OP_NODE_PARAMS {
    unsafe fn read(self, _: Option<ContextId>) -> Outcome<NodeSpec<'a>> {
        // SAFETY: the caller vouches for the list of operations.
        let operations = unsafe { flatten::read_list(Ptr::new(self.paramArray), self.count as usize) }?;
        Ok(NodeSpec::MemoryOperations(operations, Handle::from_pointer(self.ctx).optional_id()?))
    }
}

/// Defines the descriptions that are one handle.
macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident($raw:ty) => $variant:path;)*) => {$(
        $(#[$doc])*
        pub struct $name($raw);

        impl FromRaw<$raw> for $name {
            unsafe fn from_raw(raw: $raw) -> Outcome<$name> {
                Ok($name(raw))
            }
        }

        impl<'a> DescribesNode<'a> for $name {
            unsafe fn read(self, _: Option<ContextId>) -> Outcome<NodeSpec<'a>> {
                Ok($variant(Handle::from_pointer(self.0).id()?))
            }
        }
    )*};
}

handles! {
    /// The graph that a child node runs.
    ChildGraph(CUgraph) => NodeSpec::Child;
    /// The event that a node records.
    RecordedEvent(CUevent) => NodeSpec::RecordEvent;
    /// The event that a node waits for.
    AwaitedEvent(CUevent) => NodeSpec::WaitEvent;
}

impl<'a> DescribesNode<'a> for &'a CUgraphNodeParams {
    unsafe fn read(self, _: Option<ContextId>) -> Outcome<NodeSpec<'a>> {
        let any = &self.__bindgen_anon_1;
        let context_of = |context: CUcontext| Handle::from_pointer(context).optional_id();
        // SAFETY: the caller vouches for the member that the type names. Each newer structure begins with its older
        // one.
        unsafe {
            match self.type_ {
                CU_GRAPH_NODE_TYPE_EMPTY => Ok(NodeSpec::AsGiven(NodeParams::Empty)),
                CU_GRAPH_NODE_TYPE_KERNEL => any.kernel.read(None),
                CU_GRAPH_NODE_TYPE_MEMCPY => any.memcpy.copyParams.read(context_of(any.memcpy.copyCtx)?),
                CU_GRAPH_NODE_TYPE_MEMSET => {
                    (*(&raw const any.memset).cast::<CUDA_MEMSET_NODE_PARAMS>()).read(context_of(any.memset.ctx)?)
                }
                CU_GRAPH_NODE_TYPE_HOST => (*(&raw const any.host).cast::<CUDA_HOST_NODE_PARAMS>()).read(None),
                CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
                    (*(&raw const any.memOp).cast::<CUDA_BATCH_MEM_OP_NODE_PARAMS>()).read(None)
                }
                CU_GRAPH_NODE_TYPE_GRAPH => {
                    let graph = Handle::from_pointer(any.graph.graph).id()?;
                    match any.graph.ownership {
                        CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE => Ok(NodeSpec::Child(graph)),
                        CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE => Ok(NodeSpec::AsGiven(NodeParams::MovedChild { graph })),
                        _ => Err(CUDA_ERROR_INVALID_VALUE),
                    }
                }
                CU_GRAPH_NODE_TYPE_EVENT_RECORD => RecordedEvent(any.eventRecord.event).read(None),
                CU_GRAPH_NODE_TYPE_WAIT_EVENT => AwaitedEvent(any.eventWait.event).read(None),
                CU_GRAPH_NODE_TYPE_CONDITIONAL => {
                    let CUDA_CONDITIONAL_NODE_PARAMS { handle, type_: kind, size: bodies, ctx, .. } = any.conditional;
                    Ok(NodeSpec::AsGiven(NodeParams::Conditional { handle, kind, bodies, context: context_of(ctx)? }))
                }
                CU_GRAPH_NODE_TYPE_MEM_ALLOC | CU_GRAPH_NODE_TYPE_MEM_FREE => Err(CUDA_ERROR_INVALID_VALUE),
                kind => refuse(format_args!("a graph node of type {kind}")),
            }
        }
    }
}
