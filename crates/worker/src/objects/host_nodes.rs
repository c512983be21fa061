//! The host nodes of graphs, each of which waits for the client to run a function.

use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_base::{Map, Set};
use outboard_protocol::calls::{GraphExecId, HostNodeRun};

use crate::driver::{CudaResult, PausedHostNode};

/// A host node that has waited this long is taken to wait for a program that has been stopped.
const STOPPED_AFTER: Duration = Duration::from_millis(100);

/// How a graph's host nodes are ordered with its other nodes. A later variant outweighs an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostNodeOrder {
    /// The graph has no host nodes.
    NoHostNodes,
    /// Every other node comes before or after each host node, so the whole graph stands still at a host node.
    Serial,
    /// Other nodes may run beside a host node.
    Parallel,
}

struct Waiting {
    _node: PausedHostNode,
    since: Instant,
}

/// What a session's graphs have of host nodes, and the host nodes that are waiting now.
#[derive(Default)]
pub struct HostNodes {
    waiting: Map<HostNodeRun, Waiting>,
    run_count: u64,
    any_created: bool,
    /// The instances that have host nodes.
    instances: Set<GraphExecId>,
    any_parallel: bool,
}

impl HostNodes {
    /// Notes that the driver is being given a host node.
    pub fn note_creation(&mut self) {
        self.any_created = true;
    }

    /// Whether the driver has ever been given a host node.
    pub fn any_created(&self) -> bool {
        self.any_created
    }

    /// Notes how the host nodes of a new instance are ordered.
    pub fn note_instance(&mut self, exec: GraphExecId, order: HostNodeOrder) {
        self.any_parallel |= order == HostNodeOrder::Parallel;
        if order != HostNodeOrder::NoHostNodes {
            self.instances.insert(exec);
        }
    }

    /// Whether an instance has host nodes.
    pub fn any_in(&self, exec: GraphExecId) -> bool {
        self.instances.contains(&exec)
    }

    /// Forgets an instance that has been destroyed.
    pub fn forget_instance(&mut self, exec: GraphExecId) {
        self.instances.remove(&exec);
    }

    /// Keeps a node waiting, and returns the number by which the client will let it go on.
    pub fn begin_run(&mut self, node: PausedHostNode) -> HostNodeRun {
        self.run_count += 1;
        let run = HostNodeRun(self.run_count);
        self.waiting.insert(run, Waiting { _node: node, since: Instant::now() });
        run
    }

    /// Whether any node is waiting for the client.
    pub fn any_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Lets a node's graph go on.
    pub fn finish_run(&mut self, run: HostNodeRun) -> CudaResult {
        match self.waiting.remove(&run) {
            Some(_) => Ok(()),
            None => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    /// Whether a graph stands wholly still at a host node, and has for so long that its program seems to be stopped.
    ///
    /// A stopped program never answers a host node. Its memory can still be swapped out, if nothing runs meanwhile.
    pub fn is_graph_stopped(&self) -> bool {
        !self.any_parallel && self.waiting.values().any(|waiting| waiting.since.elapsed() >= STOPPED_AFTER)
    }
}
