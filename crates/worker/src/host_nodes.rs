//! Tells whether a session that waits at a graph's host node has anything else running on the GPU.
//!
//! A stopped program never answers a host node. Its memory can still be swapped out, if nothing runs meanwhile.

use std::ptr::null_mut;
use std::time::Duration;

use outboard_abi::cuda::*;
use outboard_base::Map;

use crate::Driver;
use crate::worker::{Outcome, Worker};

/// A host node that has waited this long is taken to wait for a program that has been stopped.
const STOPPED_AFTER: Duration = Duration::from_millis(100);

/// How a graph's host nodes are ordered with its other nodes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostNodeOrder {
    NoHostNodes,
    /// Every other node comes before or after each host node, so the whole graph stands still at one.
    Serial,
    /// Other nodes may run beside a host node.
    Parallel,
}

/// Examines a graph and its child graphs.
pub fn host_node_order(driver: &Driver, graph: CUgraph) -> Outcome<HostNodeOrder> {
    let mut count = 0;
    cu!(driver, cuGraphGetNodes(graph, null_mut(), &raw mut count))?;
    if count == 0 {
        return Ok(HostNodeOrder::NoHostNodes);
    }
    let mut nodes = vec![null_mut(); count];
    cu!(driver, cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count))?;
    let mut order = HostNodeOrder::NoHostNodes;
    let mut waiting = Vec::new();
    for (index, &node) in nodes.iter().enumerate() {
        let mut kind = 0;
        cu!(driver, cuGraphNodeGetType(node, &raw mut kind))?;
        let within = match kind {
            CU_GRAPH_NODE_TYPE_HOST => HostNodeOrder::Serial,
            CU_GRAPH_NODE_TYPE_GRAPH => {
                let mut child = null_mut();
                cu!(driver, cuGraphChildGraphNodeGetGraph(node, &raw mut child))?;
                host_node_order(driver, child)?
            }
            _ => continue,
        };
        order = order.max(within);
        waiting.extend((within != HostNodeOrder::NoHostNodes).then_some(index));
    }
    if order != HostNodeOrder::Serial {
        return Ok(order);
    }
    let alone = runs_alone(nodes.len(), &edges(driver, graph, &nodes)?);
    Ok(if waiting.into_iter().all(|index| alone[index]) { order } else { HostNodeOrder::Parallel })
}

/// A graph's edges, between positions in `nodes`.
fn edges(driver: &Driver, graph: CUgraph, nodes: &[CUgraphNode]) -> Outcome<Vec<(usize, usize)>> {
    let mut count = 0;
    cu!(driver, cuGraphGetEdges_v2(graph, null_mut(), null_mut(), null_mut(), &raw mut count))?;
    let mut from = vec![null_mut(); count];
    let mut to = vec![null_mut(); count];
    let mut data = vec![CUgraphEdgeData::default(); count];
    if count > 0 {
        cu!(driver, cuGraphGetEdges_v2(graph, from.as_mut_ptr(), to.as_mut_ptr(), data.as_mut_ptr(), &raw mut count))?;
    }
    let positions: Map<CUgraphNode, usize> = nodes.iter().copied().zip(0..).collect();
    let position = |node| positions.get(node).copied().ok_or(CUDA_ERROR_UNKNOWN);
    from.iter().zip(&to).map(|(from, to)| Ok((position(from)?, position(to)?))).collect()
}

/// For each node of an acyclic graph, whether every other node is its ancestor or its descendant.
fn runs_alone(count: usize, edges: &[(usize, usize)]) -> Vec<bool> {
    let reversed = Vec::from_iter(edges.iter().map(|&(from, to)| (to, from)));
    let order = topological_order(count, edges);
    let before_the_rest = precedes_the_rest(&order, edges);
    let after_the_rest = precedes_the_rest(&Vec::from_iter(order.into_iter().rev()), &reversed);
    before_the_rest.into_iter().zip(after_the_rest).map(|(before, after)| before && after).collect()
}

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
            ready.extend((unmet[target] == 0).then_some(target));
        }
    }
    order
}

/// For each node, whether all that follow it in a topological `order` are its descendants.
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

impl Worker {
    /// Whether work in the driver may be touching device memory.
    pub fn is_using_gpu(&self) -> bool {
        self.progress.is_busy() && !self.stands_at_host_node()
    }

    /// The client lets nothing into the driver behind a graph with host nodes, so any other busy stream is running.
    fn stands_at_host_node(&self) -> bool {
        self.host_nodes.longest_wait().is_some_and(|wait| wait >= STOPPED_AFTER)
            && self.streams.values().filter(|stream| stream.in_driver.calls > 0).count() == 1
            && !self.host_nodes.any_parallel
    }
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
