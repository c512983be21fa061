//! The calls on a graph's nodes and edges, and on its life.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, EdgeChange, Edges, GraphId, ListedNodes, NodeId, NodeList};

use crate::client::root::{Client, lock};
use crate::errors::Outcome;
use crate::memory::graph_allocator;
use crate::memory::graph_holdings::{self, Holder};
use crate::objects::graphs::{self, StandIn};
use crate::process::ids::Handle;
use crate::queue::forward;
use crate::queue::send::HasQueue;

fn ask_for(client: &mut Client, which: NodeList) -> Outcome<ListedNodes> {
    let target = match which {
        NodeList::Nodes(graph) | NodeList::Roots(graph) | NodeList::Edges(graph) => graphs::target(graph)?,
        NodeList::Dependencies(node) | NodeList::Dependents(node) => graphs::target(node)?,
    };
    client.ask(target, calls::ListNodes { which })
}

/// Does the work of every call that lists nodes or edges.
pub fn list(which: NodeList) -> Outcome<ListedNodes> {
    ask_for(&mut lock()?, which)
}

/// Does the work of `cuGraphAddDependencies` and `cuGraphRemoveDependencies`.
pub fn change_edges(graph: GraphId, from: Edges, to: Vec<NodeId>, change: EdgeChange) -> Outcome {
    lock()?.ask(graphs::target(graph)?, calls::ChangeEdges { graph, from, to, change })
}

/// Returns the nodes of a graph that may have a record. If no node has one, that costs no message.
fn nodes_with_records(client: &mut Client, graph: GraphId) -> Outcome<Vec<NodeId>> {
    if client.graphs.nodes.is_empty() {
        return Ok(Vec::new());
    }
    Ok(ask_for(client, NodeList::Nodes(graph))?.nodes.nodes)
}

/// Handles `cuGraphClone`. As with NVIDIA's driver, a graph with memory nodes cannot be cloned.
pub fn clone(out: &mut Handle<GraphId>, graph: GraphId) -> Outcome {
    let client = &mut lock()?;
    if client.holdings.has_memory_nodes(graph) {
        return Err(CUDA_ERROR_NOT_SUPPORTED);
    }
    forward::cuGraphClone(&mut *out, graph).relay(client)?;
    let clone = out.id()?;
    let buffers = client.holdings.buffers_of(graph);
    graph_holdings::set_buffers(client, Holder::of(clone), None, buffers);
    for node in nodes_with_records(client, graph)? {
        let Some(stand_in) = client.graphs.stand_in(node) else { continue };
        let mut cloned_node = Handle::NULL;
        forward::cuGraphNodeFindInClone(&mut cloned_node, node, clone).relay(client)?;
        client.graphs.set_stand_in(cloned_node.id()?, stand_in);
    }
    Ok(())
}

/// Handles `cuGraphDestroy`.
pub fn destroy(graph: GraphId) -> Outcome {
    let client = &mut lock()?;
    let nodes = nodes_with_records(client, graph)?;
    forward::cuGraphDestroy(graph).relay(client)?;
    for node in nodes {
        client.graphs.nodes.remove(&node);
    }
    graph_allocator::release_holder(client, Holder::of(graph))
}

/// Handles `cuGraphDestroyNode`.
pub fn destroy_node(node: NodeId) -> Outcome {
    let client = &mut lock()?;
    if let Some(StandIn::Allocation { .. } | StandIn::Free(_)) = client.graphs.stand_in(node) {
        return Err(CUDA_ERROR_NOT_SUPPORTED);
    }
    forward::cuGraphDestroyNode(node).relay(client)?;
    client.graphs.nodes.remove(&node);
    Ok(())
}

/// Handles `cuGraphNodeGetType`.
pub fn node_type(node: NodeId, out: &mut CUgraphNodeType) -> Outcome {
    let client = &mut lock()?;
    *out = match client.graphs.stand_in(node) {
        Some(StandIn::Allocation { .. }) => CU_GRAPH_NODE_TYPE_MEM_ALLOC,
        Some(StandIn::Free(_)) => CU_GRAPH_NODE_TYPE_MEM_FREE,
        Some(StandIn::Copy(_)) => CU_GRAPH_NODE_TYPE_MEMCPY,
        None => return forward::cuGraphNodeGetType(node, out).relay(client),
    };
    Ok(())
}

/// Handles `cuGraphDebugDotPrint`.
pub fn print(graph: GraphId, path: &CStr, flags: u32) -> Outcome {
    let printed = lock()?.ask(graphs::target(graph)?, calls::PrintGraph { graph, flags })?;
    std::fs::write(OsStr::from_bytes(path.to_bytes()), printed.dot).map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)
}
