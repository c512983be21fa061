//! The handlers about graphs that take lists of nodes, or descriptions of a node.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    CapturePoint, ContextId, EdgeChange, Edges, GraphExecId, GraphId, ListedNodes, NodeId, NodeList, NodeParams, Raw,
};

use crate::api::graph::nodes::{self, NodeSpec};
use crate::api::graph::{capture, instances, memory_nodes, node_queries, structure};
use crate::api::outputs::set_optional;
use crate::errors::{Outcome, require};
use crate::ffi::node_specs::DescribesNode;
use crate::objects::streams::StreamHandle;
use crate::process::ids::Handle;
use crate::sys::pointer::Ptr;

type Nodes = Ptr<Handle<NodeId>>;
type EdgeData = Ptr<CUgraphEdgeData>;

/// Reads one end of each of some edges, with the edges' data if there is any.
///
/// # Safety
/// Each list must be null, or have `count` items.
unsafe fn read_edges(nodes: Nodes, data: EdgeData, count: usize) -> Outcome<Edges> {
    // SAFETY: the caller vouches for both lists.
    unsafe {
        let data = if data.is_null() { Vec::new() } else { data.read_list(count)?.into_iter().map(Raw).collect() };
        let nodes = nodes.read_list(count)?.into_iter().map(Handle::id).collect::<Outcome<_>>()?;
        Ok(Edges { nodes, data })
    }
}

/// Handles `cuStreamBeginCaptureToGraph`.
pub unsafe fn begin_capture_into(
    stream: StreamHandle,
    graph: GraphId,
    after: Nodes,
    data: EdgeData,
    count: usize,
    mode: CUstreamCaptureMode,
) -> Outcome {
    // SAFETY: the program vouches for the lists.
    let dependencies = unsafe { read_edges(after, data, count) }?;
    capture::start(stream, mode, Some(CapturePoint { graph, dependencies }))
}

/// Handles `cuStreamUpdateCaptureDependencies_v2`.
pub unsafe fn update_capture(stream: StreamHandle, after: Nodes, data: EdgeData, count: usize, flags: u32) -> Outcome {
    // SAFETY: the program vouches for the lists.
    let dependencies = unsafe { read_edges(after, data, count) }?;
    capture::update_dependencies(stream, dependencies, flags)
}

/// Handles `cuStreamUpdateCaptureDependencies`.
pub unsafe fn update_capture_v1(stream: StreamHandle, after: Nodes, count: usize, flags: u32) -> Outcome {
    // SAFETY: the program vouches for the list.
    unsafe { update_capture(stream, after, Ptr::NULL, count, flags) }
}

/// With no list, gives the number of nodes. Otherwise fills the lists, pads them with nulls, and gives the number
/// filled.
///
/// # Safety
/// Each list must be null, or have room for `count` items.
unsafe fn list(which: NodeList, nodes: Nodes, targets: Nodes, data: EdgeData, count: &mut usize) -> Outcome {
    let ListedNodes { nodes: found, targets: found_targets } = structure::list(which)?;
    if nodes.is_null() {
        *count = found.nodes.len();
        return require(targets.is_null() && data.is_null());
    }
    if data.is_null() && !found.data.is_empty() {
        return Err(CUDA_ERROR_LOSSY_QUERY);
    }
    let capacity = *count;
    *count = found.nodes.len().min(capacity);
    let padded = |ids: Vec<NodeId>| ids.into_iter().map(Handle::from).chain(std::iter::repeat(Handle::NULL));
    // SAFETY: the caller vouches for each list's capacity.
    unsafe {
        if let NodeList::Edges(_) = which {
            targets.write_list(capacity, padded(found_targets))?;
        }
        if !data.is_null() {
            let all_data = found.data.into_iter().map(|data| data.0).chain(std::iter::repeat(Default::default()));
            data.write_list(capacity, all_data)?;
        }
        nodes.write_list(capacity, padded(found.nodes))
    }
}

/// Handles `cuGraphGetNodes`.
pub unsafe fn all_nodes(graph: GraphId, out: Nodes, count: &mut usize) -> Outcome {
    // SAFETY: the program vouches for the list.
    unsafe { list(NodeList::Nodes(graph), out, Ptr::NULL, Ptr::NULL, count) }
}

/// Handles `cuGraphGetRootNodes`.
pub unsafe fn roots(graph: GraphId, out: Nodes, count: &mut usize) -> Outcome {
    // SAFETY: the program vouches for the list.
    unsafe { list(NodeList::Roots(graph), out, Ptr::NULL, Ptr::NULL, count) }
}

/// Handles `cuGraphGetEdges_v2`.
pub unsafe fn edges(graph: GraphId, from: Nodes, to: Nodes, data: EdgeData, count: &mut usize) -> Outcome {
    // SAFETY: the program vouches for the lists.
    unsafe { list(NodeList::Edges(graph), from, to, data, count) }
}

/// Handles `cuGraphGetEdges`.
pub unsafe fn edges_v1(graph: GraphId, from: Nodes, to: Nodes, count: &mut usize) -> Outcome {
    // SAFETY: the program vouches for the lists.
    unsafe { edges(graph, from, to, Ptr::NULL, count) }
}

/// Handles `cuGraphNodeGetDependencies_v2`.
pub unsafe fn dependencies(node: NodeId, out: Nodes, data: EdgeData, count: &mut usize) -> Outcome {
    // SAFETY: the program vouches for the lists.
    unsafe { list(NodeList::Dependencies(node), out, Ptr::NULL, data, count) }
}

/// Handles `cuGraphNodeGetDependencies`.
pub unsafe fn dependencies_v1(node: NodeId, out: Nodes, count: &mut usize) -> Outcome {
    // SAFETY: the program vouches for the list.
    unsafe { dependencies(node, out, Ptr::NULL, count) }
}

/// Handles `cuGraphNodeGetDependentNodes_v2`.
pub unsafe fn dependents(node: NodeId, out: Nodes, data: EdgeData, count: &mut usize) -> Outcome {
    // SAFETY: the program vouches for the lists.
    unsafe { list(NodeList::Dependents(node), out, Ptr::NULL, data, count) }
}

/// Handles `cuGraphNodeGetDependentNodes`.
pub unsafe fn dependents_v1(node: NodeId, out: Nodes, count: &mut usize) -> Outcome {
    // SAFETY: the program vouches for the list.
    unsafe { dependents(node, out, Ptr::NULL, count) }
}

/// # Safety
/// Each list must be null, or have `count` items.
unsafe fn change_edges(
    graph: GraphId,
    from: Nodes,
    to: Nodes,
    data: EdgeData,
    count: usize,
    change: EdgeChange,
) -> Outcome {
    // SAFETY: the caller vouches for the lists.
    unsafe {
        let to = read_edges(to, Ptr::NULL, count)?.nodes;
        structure::change_edges(graph, read_edges(from, data, count)?, to, change)
    }
}

/// Handles `cuGraphAddDependencies_v2`.
pub unsafe fn add_edges(graph: GraphId, from: Nodes, to: Nodes, data: EdgeData, count: usize) -> Outcome {
    // SAFETY: the program vouches for the lists.
    unsafe { change_edges(graph, from, to, data, count, EdgeChange::Add) }
}

/// Handles `cuGraphAddDependencies`.
pub unsafe fn add_edges_v1(graph: GraphId, from: Nodes, to: Nodes, count: usize) -> Outcome {
    // SAFETY: the program vouches for the lists.
    unsafe { add_edges(graph, from, to, Ptr::NULL, count) }
}

/// Handles `cuGraphRemoveDependencies_v2`.
pub unsafe fn remove_edges(graph: GraphId, from: Nodes, to: Nodes, data: EdgeData, count: usize) -> Outcome {
    // SAFETY: the program vouches for the lists.
    unsafe { change_edges(graph, from, to, data, count, EdgeChange::Remove) }
}

/// Handles `cuGraphRemoveDependencies`.
pub unsafe fn remove_edges_v1(graph: GraphId, from: Nodes, to: Nodes, count: usize) -> Outcome {
    // SAFETY: the program vouches for the lists.
    unsafe { remove_edges(graph, from, to, Ptr::NULL, count) }
}

/// Handles the calls that add a node of one type, and name a context.
pub unsafe fn add_node_in<'a, D: DescribesNode<'a>>(
    out: &mut Handle<NodeId>,
    graph: GraphId,
    after: Nodes,
    count: usize,
    description: D,
    context: Option<ContextId>,
) -> Outcome {
    // SAFETY: the program vouches for the list and the description.
    *out = unsafe { nodes::add(graph, read_edges(after, Ptr::NULL, count)?, description.read(context)?) }?.into();
    Ok(())
}

/// Handles the calls that add a node of one type.
pub unsafe fn add_node<'a, D: DescribesNode<'a>>(
    out: &mut Handle<NodeId>,
    graph: GraphId,
    after: Nodes,
    count: usize,
    description: D,
) -> Outcome {
    // SAFETY: the program vouches for the list and the description.
    unsafe { add_node_in(out, graph, after, count, description, None) }
}

/// Handles `cuGraphAddEmptyNode`.
pub unsafe fn add_empty_node(out: &mut Handle<NodeId>, graph: GraphId, after: Nodes, count: usize) -> Outcome {
    // SAFETY: the program vouches for the list.
    let edges = unsafe { read_edges(after, Ptr::NULL, count) }?;
    *out = nodes::add(graph, edges, NodeSpec::AsGiven(NodeParams::Empty))?.into();
    Ok(())
}

/// Handles `cuGraphAddMemAllocNode`.
pub unsafe fn add_allocation_node(
    out: &mut Handle<NodeId>,
    graph: GraphId,
    after: Nodes,
    count: usize,
    params: &mut CUDA_MEM_ALLOC_NODE_PARAMS,
) -> Outcome {
    // SAFETY: the program vouches for the list.
    let edges = unsafe { read_edges(after, Ptr::NULL, count) }?;
    let (node, address) = memory_nodes::add_allocation(graph, edges, &params.poolProps, params.bytesize)?;
    *out = node.into();
    params.dptr = address;
    Ok(())
}

/// Handles `cuGraphAddMemFreeNode`.
pub unsafe fn add_free_node(
    out: &mut Handle<NodeId>,
    graph: GraphId,
    after: Nodes,
    count: usize,
    address: u64,
) -> Outcome {
    // SAFETY: the program vouches for the list.
    let edges = unsafe { read_edges(after, Ptr::NULL, count) }?;
    *out = memory_nodes::add_free(graph, edges, address)?.into();
    Ok(())
}

/// Handles `cuGraphAddNode_v2`.
pub unsafe fn add_any_node(
    out: &mut Handle<NodeId>,
    graph: GraphId,
    after: Nodes,
    data: EdgeData,
    count: usize,
    params: &mut CUgraphNodeParams,
) -> Outcome {
    // SAFETY: the program vouches for the lists, and for the member of the union that the type names.
    let node = unsafe {
        let edges = read_edges(after, data, count)?;
        match params.type_ {
            CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                let wanted = &mut params.__bindgen_anon_1.alloc;
                let (node, address) = memory_nodes::add_allocation(graph, edges, &wanted.poolProps, wanted.bytesize)?;
                wanted.dptr = address;
                node
            }
            CU_GRAPH_NODE_TYPE_MEM_FREE => memory_nodes::add_free(graph, edges, params.__bindgen_anon_1.free.dptr)?,
            _ => nodes::add(graph, edges, (&*params).read(None)?)?,
        }
    };
    *out = node.into();
    if params.type_ == CU_GRAPH_NODE_TYPE_CONDITIONAL {
        params.__bindgen_anon_1.conditional.phGraph_out =
            node_queries::read(node, node_queries::conditional)?.phGraph_out;
    }
    Ok(())
}

/// Handles `cuGraphAddNode`.
pub unsafe fn add_any_node_v1(
    out: &mut Handle<NodeId>,
    graph: GraphId,
    after: Nodes,
    count: usize,
    params: &mut CUgraphNodeParams,
) -> Outcome {
    // SAFETY: the program vouches for the list and the description.
    unsafe { add_any_node(out, graph, after, Ptr::NULL, count, params) }
}

/// Handles the calls that change a node in its graph.
pub unsafe fn set_node<'a, D: DescribesNode<'a>>(node: NodeId, description: D) -> Outcome {
    // SAFETY: the program vouches for the description.
    nodes::change(None, node, unsafe { description.read(None) }?)
}

/// Handles the calls that change a node in an instance, and name a context.
pub unsafe fn update_node_in<'a, D: DescribesNode<'a>>(
    exec: GraphExecId,
    node: NodeId,
    description: D,
    context: Option<ContextId>,
) -> Outcome {
    // SAFETY: the program vouches for the description.
    nodes::change(Some(exec), node, unsafe { description.read(context) }?)
}

/// Handles the calls that change a node in an instance.
pub unsafe fn update_node<'a, D: DescribesNode<'a>>(exec: GraphExecId, node: NodeId, description: D) -> Outcome {
    // SAFETY: the program vouches for the description.
    unsafe { update_node_in(exec, node, description, None) }
}

/// Handles `cuGraphInstantiate`, whose log stays empty.
pub unsafe fn instantiate_v1(
    out: &mut Handle<GraphExecId>,
    graph: GraphId,
    node_at_fault: Option<&mut Handle<NodeId>>,
    log: Ptr<u8>,
    log_bytes: usize,
) -> Outcome {
    let made = instances::make(graph, 0)?;
    set_optional(node_at_fault, made.report.node_at_fault.into());
    // SAFETY: the program vouches for the log's capacity. It need not give a log.
    let _ = unsafe { log.write_text(log_bytes, b"") };
    *out = made.handle?;
    Ok(())
}
