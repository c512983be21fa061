//! The structure of a graph: listing its nodes, changing its edges, and printing it.

use outboard_abi::cuda::CUgraphEdgeData;
use outboard_protocol::calls::{
    AnyId, ChangeEdges, Edges, ListedNodes, NodeId, NodeList, PrintGraph, PrintedGraph, Raw,
};
use zerocopy::IntoBytes;

use crate::driver::{CudaResult, Driver, EdgeList, HandleTable, NodeHandle, NodeQuery};
use crate::objects::Handles;

/// Turns the client's edges into the driver's.
pub(super) fn resolve_edges(handles: &Handles, edges: &Edges) -> CudaResult<EdgeList> {
    EdgeList::new(handles.get_all(&edges.nodes)?, edges.data.iter().map(|data| data.0).collect())
}

/// Turns the driver's edges into the client's. Their data is left out if every edge is of the default kind.
pub(super) fn identify_edges(handles: &mut Handles, edges: &EdgeList, graph: Option<AnyId>) -> Edges {
    let is_default = |data: &CUgraphEdgeData| data.as_bytes().iter().all(|byte| *byte == 0);
    let data = if edges.data().iter().all(is_default) { &[] } else { edges.data() };
    Edges { nodes: identify_nodes(handles, edges.nodes(), graph), data: data.iter().copied().map(Raw).collect() }
}

/// Returns the ids of the nodes that are not null. A node that is new to the table dies with `graph`.
fn identify_nodes(handles: &mut Handles, nodes: &[NodeHandle], graph: Option<AnyId>) -> Vec<NodeId> {
    nodes.iter().filter_map(|node| handles.identify(*node, graph)).collect()
}

/// Lists the nodes or edges of a graph, or the neighbours of a node.
pub fn list_nodes(driver: &Driver, handles: &mut Handles, which: NodeList) -> CudaResult<ListedNodes> {
    let query = match which {
        NodeList::Nodes(graph) => NodeQuery::Nodes(handles.get(graph)?),
        NodeList::Roots(graph) => NodeQuery::Roots(handles.get(graph)?),
        NodeList::Edges(graph) => NodeQuery::Edges(handles.get(graph)?),
        NodeList::Dependencies(node) => NodeQuery::Dependencies(handles.get(node)?),
        NodeList::Dependents(node) => NodeQuery::Dependents(handles.get(node)?),
    };
    let graph = match which {
        NodeList::Nodes(graph) | NodeList::Roots(graph) | NodeList::Edges(graph) => Some(graph.into()),
        NodeList::Dependencies(node) | NodeList::Dependents(node) => handles.parent(node),
    };
    let listing = driver.list_nodes(query)?;
    let nodes = identify_edges(handles, &listing.edges, graph);
    Ok(ListedNodes { nodes, targets: identify_nodes(handles, &listing.targets, graph) })
}

/// Adds or removes edges.
pub fn change(driver: &Driver, handles: &Handles, request: &ChangeEdges) -> CudaResult {
    let graph = handles.get(request.graph)?;
    let from = resolve_edges(handles, &request.from)?;
    driver.change_edges(graph, from, &handles.get_all(&request.to)?, request.change)
}

/// Describes a graph in the DOT language.
pub fn print(driver: &Driver, handles: &Handles, request: &PrintGraph) -> CudaResult<PrintedGraph> {
    Ok(PrintedGraph { dot: driver.print_graph(handles.get(request.graph)?, request.flags)? })
}
