//! A graph's nodes and edges, and its life.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use outboard_protocol::calls::{EdgeChange, ListedNodes, NodeId, NodeList};

use super::{StandIn, read_edges, read_nodes, target};
use crate::prelude::*;

type EdgeData = Items<CUgraphEdgeData>;

fn ask(client: &mut Client, which: NodeList) -> Outcome<ListedNodes> {
    let target = match which {
        NodeList::Nodes(graph) | NodeList::Roots(graph) | NodeList::Edges(graph) => target(Id::of(graph), Kind::Graph),
        NodeList::Dependencies(node) | NodeList::Dependents(node) => target(Id::of(node), Kind::Node),
    };
    client.ask(target?, calls::ListNodes { which })
}

/// With no array, gives the number. Else fills the array, pads it with nulls, and gives the number filled.
fn list(which: NodeList, nodes: Items<Id>, targets: Items<Id>, data: EdgeData, count: &mut usize) -> Outcome {
    let ListedNodes { nodes: found, targets: found_targets } = ask(&mut lock()?, which)?;
    if nodes.is_null() {
        *count = found.nodes.len();
        return require(targets.is_null() && data.is_null());
    }
    if data.is_null() && !found.data.is_empty() {
        return Err(CUDA_ERROR_LOSSY_QUERY);
    }
    let capacity = std::mem::replace(count, found.nodes.len().min(*count));
    let padded = |ids: Vec<NodeId>| ids.into_iter().map(Id::of).chain(std::iter::repeat(Id::NONE)).take(capacity);
    if matches!(which, NodeList::Edges(_)) {
        targets.write(padded(found_targets))?;
    }
    if !data.is_null() {
        data.write(
            found.data.into_iter().map(|data| data.0).chain(std::iter::repeat(Default::default())).take(capacity),
        )?;
    }
    nodes.write(padded(found.nodes))
}

pub fn nodes(graph: Id, out: Items<Id>, count: &mut usize) -> Outcome {
    list(NodeList::Nodes(graph.typed()?), out, Items::NONE, Items::NONE, count)
}

pub fn roots(graph: Id, out: Items<Id>, count: &mut usize) -> Outcome {
    list(NodeList::Roots(graph.typed()?), out, Items::NONE, Items::NONE, count)
}

pub fn edges_v1(graph: Id, from: Items<Id>, to: Items<Id>, count: &mut usize) -> Outcome {
    edges(graph, from, to, Items::NONE, count)
}

pub fn edges(graph: Id, from: Items<Id>, to: Items<Id>, data: EdgeData, count: &mut usize) -> Outcome {
    list(NodeList::Edges(graph.typed()?), from, to, data, count)
}

pub fn dependencies_v1(node: Id, out: Items<Id>, count: &mut usize) -> Outcome {
    dependencies(node, out, Items::NONE, count)
}

pub fn dependencies(node: Id, out: Items<Id>, data: EdgeData, count: &mut usize) -> Outcome {
    list(NodeList::Dependencies(node.typed()?), out, Items::NONE, data, count)
}

pub fn dependents_v1(node: Id, out: Items<Id>, count: &mut usize) -> Outcome {
    dependents(node, out, Items::NONE, count)
}

pub fn dependents(node: Id, out: Items<Id>, data: EdgeData, count: &mut usize) -> Outcome {
    list(NodeList::Dependents(node.typed()?), out, Items::NONE, data, count)
}

fn change_edges(
    graph: Id,
    from: Items<Id>,
    to: Items<Id>,
    data: EdgeData,
    count: usize,
    change: EdgeChange,
) -> Outcome {
    let request = calls::ChangeEdges {
        graph: graph.typed()?,
        from: read_edges(from, data, count)?,
        to: read_nodes(to, count)?,
        change,
    };
    lock()?.ask(target(graph, Kind::Graph)?, request)
}

pub fn add_edges_v1(graph: Id, from: Items<Id>, to: Items<Id>, count: usize) -> Outcome {
    add_edges(graph, from, to, Items::NONE, count)
}

pub fn add_edges(graph: Id, from: Items<Id>, to: Items<Id>, data: EdgeData, count: usize) -> Outcome {
    change_edges(graph, from, to, data, count, EdgeChange::Add)
}

pub fn remove_edges_v1(graph: Id, from: Items<Id>, to: Items<Id>, count: usize) -> Outcome {
    remove_edges(graph, from, to, Items::NONE, count)
}

pub fn remove_edges(graph: Id, from: Items<Id>, to: Items<Id>, data: EdgeData, count: usize) -> Outcome {
    change_edges(graph, from, to, data, count, EdgeChange::Remove)
}

/// A graph's nodes, unless nothing is kept here for any node.
fn kept_nodes(client: &mut Client, graph: Id) -> Outcome<Vec<Id>> {
    if client.graphs.nodes.is_empty() {
        return Ok(Vec::new());
    }
    Ok(ask(client, NodeList::Nodes(graph.typed()?))?.nodes.nodes.into_iter().map(Id::of).collect())
}

/// As with NVIDIA's driver, a graph with memory nodes cannot be cloned.
pub fn clone(out: &mut Id, graph: Id) -> Outcome {
    let mut client = lock()?;
    if client.graphs.memory.has_memory_nodes(graph) {
        return Err(CUDA_ERROR_NOT_SUPPORTED);
    }
    remote::cuGraphClone(&mut *out, graph).wait_there(&mut client)?;
    let buffers = client.graphs.memory.buffers_of(graph);
    client.set_node_buffers(*out, Id::NONE, buffers);
    for node in kept_nodes(&mut client, graph)? {
        let (Some(stand_in), mut twin) = (client.stand_in(node), Id::NONE) else { continue };
        remote::cuGraphNodeFindInClone(&mut twin, node, *out).wait_there(&mut client)?;
        client.graphs.nodes.entry(twin).or_default().stand_in = Some(stand_in);
    }
    Ok(())
}

pub fn destroy(graph: Id) -> Outcome {
    let mut client = lock()?;
    let nodes = kept_nodes(&mut client, graph)?;
    remote::cuGraphDestroy(graph).wait_there(&mut client)?;
    nodes.iter().for_each(|node| _ = client.graphs.nodes.remove(node));
    client.release_graph_memory(graph)
}

pub fn destroy_node(node: Id) -> Outcome {
    let mut client = lock()?;
    if matches!(client.stand_in(node), Some(StandIn::Allocation { .. } | StandIn::Free(_))) {
        return Err(CUDA_ERROR_NOT_SUPPORTED);
    }
    remote::cuGraphDestroyNode(node).wait_there(&mut client).map(|()| _ = client.graphs.nodes.remove(&node))
}

pub fn node_type(node: Id, out: &mut CUgraphNodeType) -> Outcome {
    let mut client = lock()?;
    *out = match client.stand_in(node) {
        Some(StandIn::Allocation { .. }) => CU_GRAPH_NODE_TYPE_MEM_ALLOC,
        Some(StandIn::Free(_)) => CU_GRAPH_NODE_TYPE_MEM_FREE,
        Some(StandIn::Copy(_)) => CU_GRAPH_NODE_TYPE_MEMCPY,
        None => return remote::cuGraphNodeGetType(node, out).wait_there(&mut client),
    };
    Ok(())
}

pub fn print(graph: Id, path: &CStr, flags: u32) -> Outcome {
    let printed = lock()?.ask(target(graph, Kind::Graph)?, calls::PrintGraph { graph: graph.typed()?, flags })?;
    std::fs::write(OsStr::from_bytes(path.to_bytes()), printed.dot).map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)
}
