//! Reads the program's many descriptions of a node into the one that the protocol has.

use outboard_protocol::calls::{Edges, LaunchConfig, NodeParams};

use super::buffers::Buffer;
use super::{StandIn, nodes};
use crate::args::FromRaw;
use crate::callback::Callback;
use crate::copy::replay::Replayed;
use crate::copy::shaped;
use crate::launch::Params;
use crate::prelude::*;

/// A node's parameters, ready to send.
pub struct Described {
    pub params: NodeParams,
    pub stand_in: Option<StandIn>,
    /// A child graph that we made for it, to be destroyed once the driver has copied it.
    pub scaffold: Id,
    /// The buffers that the node's copies go through.
    pub buffers: Vec<Buffer>,
}

impl From<NodeParams> for Described {
    fn from(params: NodeParams) -> Described {
        Described { params, stand_in: None, scaffold: Id::NONE, buffers: Vec::new() }
    }
}

pub trait Describes {
    /// `context` is the one that the call named, if any.
    fn describe(self, client: &mut Client, context: Id) -> Outcome<Described>;
}

macro_rules! kernels {
    ($($ty:ty: $handles:expr;)*) => {$(
        impl Describes for &$ty {
            fn describe(self, client: &mut Client, _: Id) -> Outcome<Described> {
                let handles: fn(&$ty) -> (CUkernel, CUcontext) = $handles;
                let (kernel, context) = handles(self);
                let function = Id(self.func as u64).some().unwrap_or(Id(kernel as u64));
                let config = LaunchConfig {
                    grid: [self.gridDimX, self.gridDimY, self.gridDimZ],
                    block: [self.blockDimX, self.blockDimY, self.blockDimZ],
                    shared_bytes: self.sharedMemBytes,
                    attributes: Vec::new(),
                };
                let context = match client.code.function(function) {
                    Ok(function) => function.context,
                    Err(_) => client.context(if self.func.is_null() { Id(context as u64) } else { Id::NONE })?,
                };
                let mut params = Vec::new();
                let given = Params(self.kernelParams, self.extra);
                let launch = client.prepare_launch(function, config, context, given, &mut params)?;
                Ok(NodeParams::Kernel { launch, params }.into())
            }
        }
    )*};
}

kernels! {
    CUDA_KERNEL_NODE_PARAMS_v1: |_| Default::default();
    CUDA_KERNEL_NODE_PARAMS_v2: |params| (params.kern, params.ctx);
    CUDA_KERNEL_NODE_PARAMS_v3: |params| (params.kern, params.ctx);
}

impl Describes for &CUDA_MEMCPY3D {
    fn describe(self, client: &mut Client, context: Id) -> Outcome<Described> {
        let (wanted, context) = (shaped::transfer(self)?, client.context(context)?);
        let Replayed { before, transfer, after, buffer } = client.replayed(context, wanted)?;
        let buffers = Vec::from_iter(buffer);
        let context_id = Some(context.id.typed()?);
        let copy = transfer.map(|copy| NodeParams::Copy { copy, context: context_id });
        let [before, after] = [before, after].map(|callback| callback.map(|callback| host_node(client, callback)));
        let mut steps = Vec::from_iter([before, copy, after].into_iter().flatten());
        let stand_in = Some(StandIn::Copy(wanted));
        if steps.len() == 1 {
            return Ok(Described { params: steps.remove(0), stand_in, scaffold: Id::NONE, buffers });
        }
        let (mut graph, mut edges) = (Id::NONE, Edges::default());
        remote::cuGraphCreate(&mut graph, 0).wait(client, context.target())?;
        for step in steps {
            edges = Edges { nodes: vec![nodes::send_add(client, graph, edges, step)?.typed()?], data: Vec::new() };
        }
        Ok(Described { params: NodeParams::Child { graph: graph.typed()? }, stand_in, scaffold: graph, buffers })
    }
}

impl Describes for &CUDA_MEMSET_NODE_PARAMS {
    fn describe(self, client: &mut Client, context: Id) -> Outcome<Described> {
        let (mut params, context) = (*self, client.context(context)?);
        client.reach_address(context.session, params.dst)?;
        client.restore_graph_allocation(params.dst)?;
        params.dst = client.host.find(params.dst).map_or(params.dst, |(region, offset)| region.device_address + offset);
        Ok(NodeParams::Memset { params: Raw(params), context: Some(context.id.typed()?) }.into())
    }
}

fn host_node(client: &mut Client, callback: Callback) -> NodeParams {
    client.graphs.has_gates = true;
    NodeParams::Host { callback: callback.register() }
}

impl Describes for &CUDA_HOST_NODE_PARAMS {
    fn describe(self, client: &mut Client, _: Id) -> Outcome<Described> {
        Ok(host_node(client, Callback::of(self.fn_, self.userData as u64)?).into())
    }
}

impl Describes for &CUDA_BATCH_MEM_OP_NODE_PARAMS {
    fn describe(self, client: &mut Client, _: Id) -> Outcome<Described> {
        let (operations, context) = (
            Items::<CUstreamBatchMemOpParams>::inner(self.paramArray).read_flat(self.count as usize)?,
            client.context(Id(self.ctx as u64))?,
        );
        client.graphs.has_gates |= client.prepare_operations(context.session, &operations)?;
        Ok(NodeParams::MemoryOperations {
            operations: operations.into_iter().map(Raw).collect(),
            context: Some(context.id.typed()?),
        }
        .into())
    }
}

/// Defines the descriptions that are one handle.
macro_rules! handles {
    ($($name:ident($raw:ty) = $describe:expr;)*) => {$(
        pub struct $name(Id);

        impl FromRaw<$raw> for $name {
            unsafe fn from_raw(raw: $raw) -> Outcome<$name> {
                Ok($name(Id(raw as u64)))
            }
        }

        impl Describes for $name {
            fn describe(self, client: &mut Client, _: Id) -> Outcome<Described> {
                let describe: fn(&mut Client, Id) -> Outcome<NodeParams> = $describe;
                let buffers = client.graphs.memory.buffers_of(self.0);
                describe(client, self.0).map(|params| Described { buffers, ..params.into() })
            }
        }
    )*};
}

handles! {
    Child(CUgraph) = |client, graph| match client.graphs.memory.has_memory_nodes(graph) {
        true => Err(CUDA_ERROR_NOT_SUPPORTED),
        false => Ok(NodeParams::Child { graph: graph.typed()? }),
    };
    Record(CUevent) = |client, id| Ok(NodeParams::RecordEvent { event: client.hand_to_graph(id)?.typed()? });
    Wait(CUevent) = |client, id| Ok(NodeParams::WaitEvent { event: client.hand_to_graph(id)?.typed()? });
}

impl Describes for &CUgraphNodeParams {
    fn describe(self, client: &mut Client, _: Id) -> Outcome<Described> {
        let any = &self.__bindgen_anon_1;
        // SAFETY: every member of the union is made of integers and addresses, and the one read is the one named.
        unsafe {
            match self.type_ {
                CU_GRAPH_NODE_TYPE_EMPTY => Ok(NodeParams::Empty.into()),
                CU_GRAPH_NODE_TYPE_KERNEL => any.kernel.describe(client, Id::NONE),
                CU_GRAPH_NODE_TYPE_MEMCPY => any.memcpy.copyParams.describe(client, Id(any.memcpy.copyCtx as u64)),
                // The newer descriptions begin with the older ones.
                CU_GRAPH_NODE_TYPE_MEMSET => (*(&raw const any.memset).cast::<CUDA_MEMSET_NODE_PARAMS>())
                    .describe(client, Id(any.memset.ctx as u64)),
                CU_GRAPH_NODE_TYPE_HOST => {
                    (*(&raw const any.host).cast::<CUDA_HOST_NODE_PARAMS>()).describe(client, Id::NONE)
                }
                CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
                    (*(&raw const any.memOp).cast::<CUDA_BATCH_MEM_OP_NODE_PARAMS>()).describe(client, Id::NONE)
                }
                CU_GRAPH_NODE_TYPE_GRAPH if any.graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE => {
                    Child(Id(any.graph.graph as u64)).describe(client, Id::NONE)
                }
                CU_GRAPH_NODE_TYPE_GRAPH => require(any.graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE)
                    .and(Id(any.graph.graph as u64).typed())
                    .map(|graph| NodeParams::MovedChild { graph }.into()),
                CU_GRAPH_NODE_TYPE_EVENT_RECORD => Record(Id(any.eventRecord.event as u64)).describe(client, Id::NONE),
                CU_GRAPH_NODE_TYPE_WAIT_EVENT => Wait(Id(any.eventWait.event as u64)).describe(client, Id::NONE),
                CU_GRAPH_NODE_TYPE_CONDITIONAL => {
                    let CUDA_CONDITIONAL_NODE_PARAMS { handle, type_: kind, size: bodies, ctx, .. } = any.conditional;
                    Ok(NodeParams::Conditional { handle, kind, bodies, context: Id(ctx as u64).typed_optional()? }
                        .into())
                }
                CU_GRAPH_NODE_TYPE_MEM_ALLOC | CU_GRAPH_NODE_TYPE_MEM_FREE => Err(CUDA_ERROR_INVALID_VALUE),
                kind => refuse(format_args!("a graph node of type {kind}")),
            }
        }
    }
}
