//! A graph's nodes and edges, and its life.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use outboard_protocol::calls::{Edges, NodeList};

use super::{StandIn, read_edges, target};
use crate::prelude::*;

type EdgeData = Items<CUgraphEdgeData>;

fn ask(client: &mut Client, of: Id, which: NodeList) -> Outcome<(Edges, Vec<Id>)> {
    let kind = if matches!(which, NodeList::Dependencies | NodeList::Dependents) { Kind::Node } else { Kind::Graph };
    client.ask(target(of, kind)?, &Request::ListNodes { of, which })
}

/// With no array, gives the number. Else fills the array, pads it with nulls, and gives the number filled.
fn list(of: Id, which: NodeList, nodes: Items<Id>, targets: Items<Id>, data: EdgeData, count: &mut usize) -> Outcome {
    let (found, found_targets) = ask(&mut lock()?, of, which)?;
    if nodes.is_null() {
        *count = found.nodes.len();
        return require(targets.is_null() && data.is_null());
    }
    if data.is_null() && !found.data.is_empty() {
        return Err(CUDA_ERROR_LOSSY_QUERY);
    }
    let capacity = std::mem::replace(count, found.nodes.len().min(*count));
    let padded = |ids: Vec<Id>| ids.into_iter().chain(std::iter::repeat(Id::NONE)).take(capacity);
    if matches!(which, NodeList::Edges) {
        targets.write(padded(found_targets))?;
    }
    if !data.is_null() {
        data.write(found.data.into_iter().map(|data| data.0).chain(std::iter::repeat(Plain::zeroed())).take(capacity))?;
    }
    nodes.write(padded(found.nodes))
}

pub fn nodes(graph: Id, out: Items<Id>, count: &mut usize) -> Outcome {
    list(graph, NodeList::Nodes, out, Items::NONE, Items::NONE, count)
}

pub fn roots(graph: Id, out: Items<Id>, count: &mut usize) -> Outcome {
    list(graph, NodeList::Roots, out, Items::NONE, Items::NONE, count)
}

pub fn edges_v1(graph: Id, from: Items<Id>, to: Items<Id>, count: &mut usize) -> Outcome {
    edges(graph, from, to, Items::NONE, count)
}

pub fn edges(graph: Id, from: Items<Id>, to: Items<Id>, data: EdgeData, count: &mut usize) -> Outcome {
    list(graph, NodeList::Edges, from, to, data, count)
}

pub fn dependencies_v1(node: Id, out: Items<Id>, count: &mut usize) -> Outcome {
    dependencies(node, out, Items::NONE, count)
}

pub fn dependencies(node: Id, out: Items<Id>, data: EdgeData, count: &mut usize) -> Outcome {
    list(node, NodeList::Dependencies, out, Items::NONE, data, count)
}

pub fn dependents_v1(node: Id, out: Items<Id>, count: &mut usize) -> Outcome {
    dependents(node, out, Items::NONE, count)
}

pub fn dependents(node: Id, out: Items<Id>, data: EdgeData, count: &mut usize) -> Outcome {
    list(node, NodeList::Dependents, out, Items::NONE, data, count)
}

fn change_edges(graph: Id, from: Items<Id>, to: Items<Id>, data: EdgeData, count: usize, add: bool) -> Outcome {
    let request = Request::ChangeEdges { graph, from: read_edges(from, data, count)?, to: to.read(count)?, add };
    lock()?.ask(target(graph, Kind::Graph)?, &request)
}

pub fn add_edges_v1(graph: Id, from: Items<Id>, to: Items<Id>, count: usize) -> Outcome {
    add_edges(graph, from, to, Items::NONE, count)
}

pub fn add_edges(graph: Id, from: Items<Id>, to: Items<Id>, data: EdgeData, count: usize) -> Outcome {
    change_edges(graph, from, to, data, count, true)
}

pub fn remove_edges_v1(graph: Id, from: Items<Id>, to: Items<Id>, count: usize) -> Outcome {
    remove_edges(graph, from, to, Items::NONE, count)
}

pub fn remove_edges(graph: Id, from: Items<Id>, to: Items<Id>, data: EdgeData, count: usize) -> Outcome {
    change_edges(graph, from, to, data, count, false)
}

/// A graph's nodes, unless nothing is kept here for any node.
fn kept_nodes(client: &mut Client, graph: Id) -> Outcome<Vec<Id>> {
    if client.graphs.nodes.is_empty() { Ok(Vec::new()) } else { Ok(ask(client, graph, NodeList::Nodes)?.0.nodes) }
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
    let text: Vec<u8> = lock()?.ask(target(graph, Kind::Graph)?, &Request::PrintGraph { graph, flags })?;
    std::fs::write(OsStr::from_bytes(path.to_bytes()), text).map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)
}
