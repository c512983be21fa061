//! Reading a node's parameters back. What they point to is kept until the node is next asked, or destroyed.

use std::convert::Infallible;

use outboard_protocol::calls::{MemoryRef, NodeParams, ParamForm};

use super::{Kept, StandIn, memory, structure, target};
use crate::callback::Callback;
use crate::prelude::*;

const WRONG_KIND: Outcome = Err(CUDA_ERROR_INVALID_VALUE);

fn ask(client: &mut Client, node: Id) -> Outcome<NodeParams> {
    match client.stand_in(node) {
        Some(StandIn::Copy(copy)) => Ok(NodeParams::Copy { copy, context: None }),
        _ => client.ask(target(node, Kind::Node)?, calls::GetNodeParams { node: node.typed()? }),
    }
}

pub fn kernel_v1(node: Id, out: &mut CUDA_KERNEL_NODE_PARAMS_v1) -> Outcome {
    let mut client = lock()?;
    let NodeParams::Kernel { launch, params } = ask(&mut client, node)? else { return WRONG_KIND };
    let layout = client.params_of(Id::of(launch.function))?.to_vec();
    let kept = client.graphs.nodes.entry(node).or_default();
    // In place, since the program may still hold the addresses from its last query.
    kept.bytes.clone_from(&params);
    kept.words.clear();
    kept.words.reserve(layout.len().max(6));
    let (start, list) = (kept.bytes.as_ptr() as u64, kept.words.as_ptr() as u64);
    *out = CUDA_KERNEL_NODE_PARAMS_v1 {
        func: Id::of(launch.function).0 as _,
        sharedMemBytes: launch.config.shared_bytes,
        ..Default::default()
    };
    [out.gridDimX, out.gridDimY, out.gridDimZ] = launch.config.grid;
    [out.blockDimX, out.blockDimY, out.blockDimZ] = launch.config.block;
    if launch.param_form == ParamForm::Buffer {
        let [buffer, size, end] =
            [CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, CU_LAUNCH_PARAM_END_AS_INT]
                .map(u64::from);
        // The length lies just after the list.
        kept.words.extend([buffer, start, size, list + 5 * 8, end, params.len() as u64]);
        out.extra = list as _;
    } else {
        kept.words.extend(layout.iter().map(|param| start + u64::from(param.offset_bytes)));
        out.kernelParams = list as _;
    }
    Ok(())
}

pub fn kernel(node: Id, out: &mut CUDA_KERNEL_NODE_PARAMS) -> Outcome {
    // SAFETY: the newer description begins with the older one.
    kernel_v1(node, unsafe { older(out) })?;
    let mut client = lock()?;
    let function = client.code.function(Id(out.func as u64))?;
    (out.kern, out.ctx) = (function.kernel.0 as _, function.context.id.0 as _);
    Ok(())
}

pub fn copy(node: Id, out: &mut CUDA_MEMCPY3D) -> Outcome {
    let mut client = lock()?;
    let NodeParams::Copy { mut copy, .. } = ask(&mut client, node)? else { return WRONG_KIND };
    for side in [&mut copy.from, &mut copy.to] {
        let MemoryRef::Host(address) = side.base else { continue };
        side.base = match client.host.find(address) {
            Some((region, offset)) => MemoryRef::Host(region.address + offset),
            None if client.memory.find(address).is_some() => MemoryRef::Device(address),
            None => side.base,
        };
    }
    let Ok(described) = copy.to_driver(|array| Ok::<_, Infallible>(Id::of(array).0 as _));
    *out = described;
    Ok(())
}

pub fn memset(node: Id, out: &mut CUDA_MEMSET_NODE_PARAMS) -> Outcome {
    let NodeParams::Memset { params, .. } = ask(&mut lock()?, node)? else { return WRONG_KIND };
    *out = params.0;
    Ok(())
}

pub fn host(node: Id, out: &mut CUDA_HOST_NODE_PARAMS) -> Outcome {
    let NodeParams::Host { callback } = ask(&mut lock()?, node)? else { return WRONG_KIND };
    let Some(Callback::Program(function, argument)) = Callback::find(callback) else {
        return refuse("reading the host node that stands for a captured copy of pageable memory");
    };
    *out = CUDA_HOST_NODE_PARAMS { fn_: Some(function), userData: argument as _ };
    Ok(())
}

pub fn memory_operations(node: Id, out: &mut CUDA_BATCH_MEM_OP_NODE_PARAMS) -> Outcome {
    let mut client = lock()?;
    let NodeParams::MemoryOperations { operations, context } = ask(&mut client, node)? else { return WRONG_KIND };
    let words = &mut client.graphs.nodes.entry(node).or_default().words;
    words.clear();
    words.extend(operations.iter().flat_map(|operation| *operation.0.pad()));
    let (ctx, count) = (Id::of_optional(context).0 as _, operations.len() as u32);
    *out = CUDA_BATCH_MEM_OP_NODE_PARAMS { ctx, count, paramArray: words.as_mut_ptr().cast(), flags: 0 };
    Ok(())
}

pub fn recorded_event(node: Id, out: &mut Id) -> Outcome {
    let NodeParams::RecordEvent { event } = ask(&mut lock()?, node)? else { return WRONG_KIND };
    lock()?.event_behind(Id::of(event)).map(|event| *out = event)
}

pub fn awaited_event(node: Id, out: &mut Id) -> Outcome {
    let NodeParams::WaitEvent { event } = ask(&mut lock()?, node)? else { return WRONG_KIND };
    lock()?.event_behind(Id::of(event)).map(|event| *out = event)
}

/// # Safety
/// `Old` must be how `New` begins.
unsafe fn older<New, Old>(new: &mut New) -> &mut Old {
    // SAFETY: the caller vouches for the layout.
    unsafe { &mut *std::ptr::from_mut(new).cast() }
}

fn conditional(node: Id, out: &mut CUDA_CONDITIONAL_NODE_PARAMS) -> Outcome {
    let mut client = lock()?;
    let Some(Kept { conditional: Some(NodeParams::Conditional { handle, kind, bodies, context }), words, .. }) =
        client.graphs.nodes.get_mut(&node)
    else {
        return WRONG_KIND;
    };
    (out.handle, out.type_, out.size, out.ctx) = (*handle, *kind, *bodies, Id::of_optional(*context).0 as _);
    out.phGraph_out = words.as_mut_ptr().cast();
    Ok(())
}

pub fn any(node: Id, out: &mut CUgraphNodeParams) -> Outcome {
    *out = CUgraphNodeParams::default();
    structure::node_type(node, &mut out.type_)?;
    let any = &mut out.__bindgen_anon_1;
    // SAFETY: every member of the union is made of integers and addresses, and begins with its older form. A member
    // that describes a graph or an event begins with its handle.
    unsafe {
        match out.type_ {
            CU_GRAPH_NODE_TYPE_EMPTY => Ok(()),
            CU_GRAPH_NODE_TYPE_KERNEL => kernel(node, older(&mut any.kernel)),
            CU_GRAPH_NODE_TYPE_MEMCPY => copy(node, &mut any.memcpy.copyParams),
            CU_GRAPH_NODE_TYPE_MEMSET => memset(node, older(&mut any.memset)),
            CU_GRAPH_NODE_TYPE_HOST => host(node, older(&mut any.host)),
            CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => memory_operations(node, older(&mut any.memOp)),
            CU_GRAPH_NODE_TYPE_GRAPH => remote::cuGraphChildGraphNodeGetGraph(node, older(&mut any.graph)).relay(),
            CU_GRAPH_NODE_TYPE_EVENT_RECORD => recorded_event(node, older(&mut any.eventRecord)),
            CU_GRAPH_NODE_TYPE_WAIT_EVENT => awaited_event(node, older(&mut any.eventWait)),
            CU_GRAPH_NODE_TYPE_MEM_ALLOC => memory::allocation_params(node, older(&mut any.alloc)),
            CU_GRAPH_NODE_TYPE_MEM_FREE => memory::free_params(node, &mut any.free.dptr),
            CU_GRAPH_NODE_TYPE_CONDITIONAL => conditional(node, &mut any.conditional),
            kind => refuse(format_args!("a graph node of type {kind}")),
        }
    }
}
