//! Adding nodes to graphs, and setting and getting their parameters.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    AddNode, AddedNode, ContextId, DriverMemory, FunctionId, MemoryRef, NodeId, NodeParams, OutermostOwner, Raw,
    SetNodeParams, Transfer, TypedId,
};

use super::edges::resolve_edges;
use crate::driver::{CudaResult, Driver, HandleTable, NodeSpec};
use crate::hostmem::HostMemory;
use crate::objects::{Handles, Objects};
use crate::vram::Overhead;

/// Adds a node to a graph.
pub fn add(
    driver: &Driver,
    objects: &mut Objects,
    overhead: &mut Overhead,
    host_memory: &HostMemory,
    request: &AddNode,
) -> CudaResult<AddedNode> {
    objects.handles.check_room()?;
    account_for(objects, overhead, &request.params)?;
    let graph = objects.handles.get(request.graph)?;
    let dependencies = resolve_edges(&objects.handles, &request.dependencies)?;
    let spec = resolve(objects, host_memory, &request.params)?;
    let added = driver.add_node(graph, dependencies, &spec, &objects.handles)?;

    let handles = &mut objects.handles;
    let node: NodeId = handles.identify(added.node, Some(request.graph.into())).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    if let NodeParams::MovedChild { graph } = *request.params {
        handles.set_parent(graph, node);
    }
    let bodies = added.bodies.into_iter().map(|body| handles.identify(body, Some(node.into())));
    Ok(AddedNode { node, bodies: bodies.collect::<Option<_>>().ok_or(CUDA_ERROR_INVALID_VALUE)? })
}

/// Changes a node's parameters, in its graph or in one instance.
pub fn set_params(
    driver: &Driver,
    objects: &mut Objects,
    overhead: &mut Overhead,
    host_memory: &HostMemory,
    request: &SetNodeParams,
) -> CudaResult {
    account_for(objects, overhead, &request.params)?;
    if let NodeParams::MovedChild { .. } = *request.params {
        return Err(CUDA_ERROR_INVALID_VALUE);
    }
    let exec = request.exec.map(|exec| objects.handles.get(exec)).transpose()?;
    let node = objects.handles.get(request.node)?;
    driver.set_node_params(exec, node, &resolve(objects, host_memory, &request.params)?, &objects.handles)
}

/// Accounts for what a node will need when its graph runs.
fn account_for(objects: &mut Objects, overhead: &mut Overhead, params: &NodeParams) -> CudaResult {
    if let NodeParams::Host { .. } = params {
        objects.host_nodes.note_creation();
    }
    if let NodeParams::Kernel { launch, .. } = params
        && objects.contexts.current().is_some()
    {
        overhead.pay_for_stacks(launch.function, &objects.contexts)?;
    }
    Ok(())
}

/// Checks a node's parameters, and puts handles in place of their ids.
fn resolve<'a>(objects: &'a Objects, host_memory: &HostMemory, params: &'a NodeParams) -> CudaResult<NodeSpec<'a>> {
    let handles = &objects.handles;
    let context_or_current =
        |id: &Option<ContextId>| handles.get(id.or(objects.contexts.current()).ok_or(CUDA_ERROR_INVALID_CONTEXT)?);
    Ok(match params {
        NodeParams::Empty => NodeSpec::Empty,
        NodeParams::Kernel { launch, params } => {
            NodeSpec::Kernel(objects.code.function(launch.function)?, launch, params)
        }
        NodeParams::Copy { copy, context } => {
            NodeSpec::Copy(host_memory.check_copy(copy)?, context_or_current(context)?)
        }
        NodeParams::Memset { params, context } => NodeSpec::Memset(params.0, context_or_current(context)?),
        NodeParams::Host { callback } => NodeSpec::Host(*callback),
        NodeParams::Child { graph } => NodeSpec::Child(handles.get(*graph)?),
        NodeParams::MovedChild { graph } => NodeSpec::MovedChild(handles.get(*graph)?),
        NodeParams::RecordEvent { event } => NodeSpec::RecordEvent(handles.get(*event)?),
        NodeParams::WaitEvent { event } => NodeSpec::WaitEvent(handles.get(*event)?),
        NodeParams::MemoryOperations { operations, context } => {
            NodeSpec::MemoryOperations(operations, context_or_current(context)?)
        }
        NodeParams::Conditional { handle, kind, bodies, context } => NodeSpec::Conditional {
            handle: *handle,
            kind: *kind,
            body_count: *bodies,
            context: context_or_current(context)?,
        },
    })
}

/// Returns a node's parameters, with ids in place of the driver's handles.
pub fn get_params(driver: &Driver, objects: &Objects, host_memory: &HostMemory, id: NodeId) -> CudaResult<NodeParams> {
    let handles = &objects.handles;
    let node = handles.get(id)?;
    Ok(match driver.node_type(node)? {
        CU_GRAPH_NODE_TYPE_KERNEL => driver.kernel_node_params(node, |function| {
            let id: FunctionId = handles.id_at(function.address())?;
            Some((id, objects.code.function(id).ok()?))
        })?,
        CU_GRAPH_NODE_TYPE_MEMCPY => {
            let copy = driver.copy_node_params(node)?;
            let copy = Transfer::from_driver(&copy, |memory| identify_memory(handles, host_memory, memory))?;
            NodeParams::Copy { copy, context: None }
        }
        CU_GRAPH_NODE_TYPE_MEMSET => {
            NodeParams::Memset { params: Raw(driver.memset_node_params(node)?), context: None }
        }
        CU_GRAPH_NODE_TYPE_HOST => NodeParams::Host { callback: driver.host_node_callback(node)? },
        CU_GRAPH_NODE_TYPE_EVENT_RECORD => {
            NodeParams::RecordEvent { event: live_id(handles, driver.recorded_event_address(node)?)? }
        }
        CU_GRAPH_NODE_TYPE_WAIT_EVENT => {
            NodeParams::WaitEvent { event: live_id(handles, driver.awaited_event_address(node)?)? }
        }
        CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
            let (operations, context_address) = driver.batch_node_params(node)?;
            NodeParams::MemoryOperations { operations, context: handles.id_at(context_address) }
        }
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    })
}

/// Says which memory of the program one side of a copy node is.
fn identify_memory(handles: &Handles, host_memory: &HostMemory, memory: DriverMemory) -> CudaResult<MemoryRef> {
    Ok(match memory.memory_type {
        CU_MEMORYTYPE_HOST => MemoryRef::Host(memory.host),
        CU_MEMORYTYPE_ARRAY => MemoryRef::Array(live_id(handles, memory.array as usize)?),
        _ if host_memory.space.is_pinned(memory.device) => MemoryRef::Host(memory.device),
        _ => MemoryRef::Device(memory.device),
    })
}

/// Returns the id of an object that a node names, unless the program has destroyed that object since.
fn live_id<I: TypedId>(handles: &Handles, address: usize) -> CudaResult<I> {
    handles.id_at(address).ok_or(CUDA_ERROR_INVALID_VALUE)
}

/// Returns the graph that holds a node, through any number of child graphs.
pub fn outermost_owner(handles: &Handles, node: NodeId) -> CudaResult<OutermostOwner> {
    Ok(OutermostOwner { owner: handles.outermost_parent(node) })
}
