//! Finds out whether a graph stands wholly still while it waits at one of its host nodes.

use outboard_abi::cuda::*;
use outboard_base::Map;

use crate::driver::{CudaResult, Driver, GraphHandle, NodeHandle, NodeQuery};
use crate::objects::HostNodeOrder;

/// Examines a graph and its child graphs.
pub fn host_node_order(driver: &Driver, graph: GraphHandle) -> CudaResult<HostNodeOrder> {
    let listing = driver.list_nodes(NodeQuery::Nodes(graph))?;
    let nodes = listing.edges.nodes();
    let mut order = HostNodeOrder::NoHostNodes;
    // The positions of the host nodes, and of the child graphs that hold any.
    let mut waiting = Vec::new();
    for (position, &node) in nodes.iter().enumerate() {
        let within_node = match driver.node_type(node)? {
            CU_GRAPH_NODE_TYPE_HOST => HostNodeOrder::Serial,
            CU_GRAPH_NODE_TYPE_GRAPH => host_node_order(driver, driver.child_graph(node)?)?,
            _ => HostNodeOrder::NoHostNodes,
        };
        order = order.max(within_node);
        if within_node != HostNodeOrder::NoHostNodes {
            waiting.push(position);
        }
    }
    if order != HostNodeOrder::Serial {
        return Ok(order);
    }
    let alone = runs_alone(nodes.len(), &edges(driver, graph, nodes)?);
    Ok(if waiting.into_iter().all(|position| alone[position]) { order } else { HostNodeOrder::Parallel })
}

/// Returns a graph's edges, as pairs of positions in `nodes`.
fn edges(driver: &Driver, graph: GraphHandle, nodes: &[NodeHandle]) -> CudaResult<Vec<(usize, usize)>> {
    let listing = driver.list_nodes(NodeQuery::Edges(graph))?;
    let positions: Map<usize, usize> = nodes.iter().map(|node| node.address()).zip(0..).collect();
    let position_of = |node: &NodeHandle| positions.get(&node.address()).copied().ok_or(CUDA_ERROR_UNKNOWN);
    let edges = listing.edges.nodes().iter().zip(&listing.targets);
    edges.map(|(from, to)| Ok((position_of(from)?, position_of(to)?))).collect()
}

/// Returns for each node of an acyclic graph whether every other node is its ancestor or its descendant.
fn runs_alone(count: usize, edges: &[(usize, usize)]) -> Vec<bool> {
    let reversed = Vec::from_iter(edges.iter().map(|&(from, to)| (to, from)));
    let order = topological_order(count, edges);
    let before_the_rest = precedes_the_rest(&order, edges);
    let after_the_rest = precedes_the_rest(&Vec::from_iter(order.into_iter().rev()), &reversed);
    before_the_rest.into_iter().zip(after_the_rest).map(|(before, after)| before && after).collect()
}

/// Returns the nodes in an order in which every edge goes forward.
fn topological_order(count: usize, edges: &[(usize, usize)]) -> Vec<usize> {
    let mut targets = vec![Vec::new(); count];
    let mut unmet = vec![0; count];
    for &(from, to) in edges {
        targets[from].push(to);
        unmet[to] += 1;
    }
    let mut ready = Vec::from_iter((0..count).filter(|node| unmet[*node] == 0));
    let mut order = Vec::new();
    while let Some(node) = ready.pop() {
        order.push(node);
        for &target in &targets[node] {
            unmet[target] -= 1;
            if unmet[target] == 0 {
                ready.push(target);
            }
        }
    }
    order
}

/// Returns for each node whether all that follow it in a topological `order` are its descendants.
///
/// That is so if each of them has a direct dependency on the node or on one after it.
fn precedes_the_rest(order: &[usize], edges: &[(usize, usize)]) -> Vec<bool> {
    let mut rank = vec![0; order.len()];
    for (position, node) in order.iter().enumerate() {
        rank[*node] = position;
    }
    let mut latest_dependency = vec![None; order.len()];
    for &(from, to) in edges {
        latest_dependency[to] = latest_dependency[to].max(Some(rank[from]));
    }
    let mut result = vec![false; order.len()];
    let mut earliest_of_the_rest = Some(usize::MAX);
    for &node in order.iter().rev() {
        result[node] = earliest_of_the_rest >= Some(rank[node]);
        earliest_of_the_rest = earliest_of_the_rest.min(latest_dependency[node]);
    }
    result
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_nodes_that_no_branch_passes_by_run_alone() {
        // A diamond from 0 to 3, then 4, which an edge from 3 to 5 also passes by without running anything.
        let edges = [(0, 1), (0, 2), (1, 3), (2, 3), (3, 4), (4, 5), (3, 5)];
        assert_eq!(super::runs_alone(6, &edges), [true, false, false, true, true, true]);
        assert_eq!(super::runs_alone(7, &edges), [false; 7], "a node with no edges may run beside any other");
        assert_eq!(super::runs_alone(3, &[(0, 1), (0, 2)]), [true, false, false]);
    }
}
