//! The kinds of handle that the table of calls names in its argument types.

use outboard_abi::cuda::*;

use crate::calls::Kind;

pub trait Object {
    const KIND: Kind;
    /// What the driver's handle points to.
    type Target: 'static;
}

macro_rules! objects {
    ($($name:ident = $kind:ident, $target:ty;)*) => {$(
        pub struct $name;
        impl Object for $name {
            const KIND: Kind = Kind::$kind;
            type Target = $target;
        }
    )*};
}

objects! {
    Array = Array, CUarray_st;
    Context = Context, CUctx_st;
    Event = Event, CUevent_st;
    Function = Function, CUfunc_st;
    Graph = Graph, CUgraph_st;
    GraphExec = GraphExec, CUgraphExec_st;
    GreenContext = GreenContext, CUgreenCtx_st;
    Mipmap = Mipmap, CUmipmappedArray_st;
    Node = Node, CUgraphNode_st;
    ResourceSet = ResourceSet, CUdevResourceDesc_st;
    SurfaceRef = SurfaceRef, CUsurfref_st;
    TextureRef = TextureRef, CUtexref_st;
    UserObject = UserObject, CUuserObject_st;
}

impl Kind {
    /// What NVIDIA's driver answers to a bad handle of this kind.
    pub fn invalid(self) -> CUresult {
        match self {
            Kind::Context | Kind::GreenContext => CUDA_ERROR_INVALID_CONTEXT,
            Kind::Graph | Kind::GraphExec | Kind::Node | Kind::UserObject | Kind::Memory | Kind::Pool => {
                CUDA_ERROR_INVALID_VALUE
            }
            _ => CUDA_ERROR_INVALID_HANDLE,
        }
    }
}
