//! Reads a node's parameters back. What they point to is kept until the node is next asked, or destroyed.

use std::convert::Infallible;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    self, ArrayId, ContextId, EventId, FunctionId, GraphId, KernelId, MemoryRef, NodeId, NodeParams, ParamForm,
};

use crate::api::code::function;
use crate::api::graph::{memory_nodes, structure};
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, refuse};
use crate::hostmem::callbacks::Callback;
use crate::objects::code::code_table::KernelHandle;
use crate::objects::graphs::{self, StandIn};
use crate::process::ids::Handle;
use crate::queue::forward;
use crate::queue::send::HasQueue;

/// The answer for a node of another type than the call is for.
const WRONG_TYPE: Outcome = Err(CUDA_ERROR_INVALID_VALUE);

fn params_of(client: &mut Client, node: NodeId) -> Outcome<NodeParams> {
    match client.graphs.stand_in(node) {
        Some(StandIn::Copy(copy)) => Ok(NodeParams::Copy { copy, context: None }),
        _ => client.ask(graphs::target(node)?, calls::GetNodeParams { node }),
    }
}

/// Handles `cuGraphKernelNodeGetParams_v2`.
pub fn kernel(node: NodeId, out: &mut CUDA_KERNEL_NODE_PARAMS) -> Outcome {
    let client = &mut lock()?;
    let NodeParams::Kernel { launch, params } = params_of(client, node)? else { return WRONG_TYPE };
    let layout = function::params(client, KernelHandle::Function(launch.function))?.to_vec();
    let function = client.code.function(launch.function)?;
    *out = CUDA_KERNEL_NODE_PARAMS {
        func: Handle::<FunctionId>::from(launch.function).to_pointer(),
        kern: Handle::<KernelId>::from(function.kernel).to_pointer(),
        ctx: Handle::<ContextId>::from(function.context.id).to_pointer(),
        sharedMemBytes: launch.config.shared_bytes,
        ..Default::default()
    };
    [out.gridDimX, out.gridDimY, out.gridDimZ] = launch.config.grid;
    [out.blockDimX, out.blockDimY, out.blockDimZ] = launch.config.block;

    // The record's buffers are reused, since the program may still hold their addresses from its last query.
    let record = client.graphs.nodes.entry(node).or_default();
    record.bytes.clone_from(&params);
    record.words.clear();
    record.words.reserve(layout.len().max(6));
    let bytes_address = record.bytes.as_ptr() as u64;
    let words_address = record.words.as_ptr() as u64;
    match launch.param_form {
        ParamForm::List => {
            record.words.extend(layout.iter().map(|param| bytes_address + u64::from(param.offset_bytes)));
            out.kernelParams = words_address as _;
        }
        ParamForm::Buffer => {
            // The list has five words, and the size that it points to lies just after them.
            record.words.extend([CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT.into(), bytes_address]);
            record.words.extend([CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT.into(), words_address + 5 * 8]);
            record.words.extend([CU_LAUNCH_PARAM_END_AS_INT.into(), params.len() as u64]);
            out.extra = words_address as _;
        }
    }
    Ok(())
}

/// Copies the fields that two versions of a structure have in common.
macro_rules! copy_fields {
    ($to:expr, $from:expr, $($field:ident)*) => {
        $($to.$field = $from.$field;)*
    };
}

/// Handles `cuGraphKernelNodeGetParams`.
pub fn kernel_v1(node: NodeId, out: &mut CUDA_KERNEL_NODE_PARAMS_v1) -> Outcome {
    let params = read(node, kernel)?;
    copy_fields!(out, params, func gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ);
    copy_fields!(out, params, sharedMemBytes kernelParams extra);
    Ok(())
}

/// Handles `cuGraphMemcpyNodeGetParams`.
pub fn copy(node: NodeId, out: &mut CUDA_MEMCPY3D) -> Outcome {
    let client = &mut lock()?;
    let NodeParams::Copy { mut copy, .. } = params_of(client, node)? else { return WRONG_TYPE };
    for side in [&mut copy.from, &mut copy.to] {
        let MemoryRef::Host(address) = side.base else { continue };
        if let Some((region, offset)) = client.host.regions.find(address) {
            side.base = MemoryRef::Host(region.address + offset);
        } else if client.allocations.find(address).is_some() {
            side.base = MemoryRef::Device(address);
        }
    }
    let Ok(described) = copy.to_driver(|array| Ok::<_, Infallible>(Handle::<ArrayId>::from(array).to_pointer()));
    *out = described;
    Ok(())
}

/// Handles `cuGraphMemsetNodeGetParams`.
pub fn memset(node: NodeId, out: &mut CUDA_MEMSET_NODE_PARAMS) -> Outcome {
    let NodeParams::Memset { params, .. } = params_of(&mut lock()?, node)? else { return WRONG_TYPE };
    *out = params.0;
    Ok(())
}

/// Handles `cuGraphHostNodeGetParams`.
pub fn host(node: NodeId, out: &mut CUDA_HOST_NODE_PARAMS) -> Outcome {
    let NodeParams::Host { callback } = params_of(&mut lock()?, node)? else { return WRONG_TYPE };
    let Some(Callback::Program(function)) = Callback::find(callback) else {
        return refuse("reading the host node that stands for a captured copy of pageable memory");
    };
    *out = function.to_node_params();
    Ok(())
}

/// Handles `cuGraphBatchMemOpNodeGetParams`.
pub fn memory_operations(node: NodeId, out: &mut CUDA_BATCH_MEM_OP_NODE_PARAMS) -> Outcome {
    let client = &mut lock()?;
    let NodeParams::MemoryOperations { operations, context } = params_of(client, node)? else { return WRONG_TYPE };
    let words = &mut client.graphs.nodes.entry(node).or_default().words;
    words.clear();
    words.extend(operations.iter().flat_map(|operation| *operation.0.pad()));
    *out = CUDA_BATCH_MEM_OP_NODE_PARAMS {
        ctx: Handle::<ContextId>::from(context).to_pointer(),
        count: operations.len() as u32,
        paramArray: words.as_mut_ptr().cast(),
        flags: 0,
    };
    Ok(())
}

/// Handles `cuGraphEventRecordNodeGetEvent`.
pub fn recorded_event(node: NodeId, out: &mut Handle<EventId>) -> Outcome {
    let client = &mut lock()?;
    let NodeParams::RecordEvent { event } = params_of(client, node)? else { return WRONG_TYPE };
    *out = client.events.handle_of(event)?.into();
    Ok(())
}

/// Handles `cuGraphEventWaitNodeGetEvent`.
pub fn awaited_event(node: NodeId, out: &mut Handle<EventId>) -> Outcome {
    let client = &mut lock()?;
    let NodeParams::WaitEvent { event } = params_of(client, node)? else { return WRONG_TYPE };
    *out = client.events.handle_of(event)?.into();
    Ok(())
}

/// Gives the parameters of a conditional node, with the address of the list of its bodies.
pub fn conditional(node: NodeId, out: &mut CUDA_CONDITIONAL_NODE_PARAMS) -> Outcome {
    let client = &mut lock()?;
    let record = client.graphs.nodes.get_mut(&node).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let Some(NodeParams::Conditional { handle, kind, bodies, context }) = record.conditional else { return WRONG_TYPE };
    out.handle = handle;
    out.type_ = kind;
    out.size = bodies;
    out.ctx = Handle::<ContextId>::from(context).to_pointer();
    out.phGraph_out = record.words.as_mut_ptr().cast();
    Ok(())
}

fn child_graph(node: NodeId, out: &mut Handle<GraphId>) -> Outcome {
    forward::cuGraphChildGraphNodeGetGraph(node, out).relay(&mut lock()?)
}

/// Returns what one of the queries here stores.
pub fn read<T: Default>(node: NodeId, query: fn(NodeId, &mut T) -> Outcome) -> Outcome<T> {
    let mut value = T::default();
    query(node, &mut value)?;
    Ok(value)
}

/// Handles `cuGraphNodeGetParams`, whose union has a newer version of each node's structure.
pub fn any(node: NodeId, out: &mut CUgraphNodeParams) -> Outcome {
    *out = CUgraphNodeParams::default();
    structure::node_type(node, &mut out.type_)?;
    let any = &mut out.__bindgen_anon_1;
    match out.type_ {
        CU_GRAPH_NODE_TYPE_EMPTY => {}
        CU_GRAPH_NODE_TYPE_KERNEL => {
            let params = read(node, kernel)?;
            copy_fields!(any.kernel, params, func gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ);
            copy_fields!(any.kernel, params, sharedMemBytes kernelParams extra kern ctx);
        }
        CU_GRAPH_NODE_TYPE_MEMCPY => any.memcpy.copyParams = read(node, copy)?,
        CU_GRAPH_NODE_TYPE_MEMSET => {
            let params = read(node, memset)?;
            copy_fields!(any.memset, params, dst pitch value elementSize width height);
        }
        CU_GRAPH_NODE_TYPE_HOST => {
            let params = read(node, host)?;
            copy_fields!(any.host, params, fn_ userData);
        }
        CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
            let params = read(node, memory_operations)?;
            copy_fields!(any.memOp, params, ctx count paramArray flags);
        }
        CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
            let params = read(node, memory_nodes::allocation_params)?;
            copy_fields!(any.alloc, params, poolProps bytesize dptr);
        }
        CU_GRAPH_NODE_TYPE_MEM_FREE => any.free.dptr = read(node, memory_nodes::free_params)?,
        CU_GRAPH_NODE_TYPE_GRAPH => any.graph.graph = read(node, child_graph)?.to_pointer(),
        CU_GRAPH_NODE_TYPE_EVENT_RECORD => any.eventRecord.event = read(node, recorded_event)?.to_pointer(),
        CU_GRAPH_NODE_TYPE_WAIT_EVENT => any.eventWait.event = read(node, awaited_event)?.to_pointer(),
        CU_GRAPH_NODE_TYPE_CONDITIONAL => any.conditional = read(node, conditional)?,
        kind => return refuse(format_args!("a graph node of type {kind}")),
    }
    Ok(())
}
