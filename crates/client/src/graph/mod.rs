//! Graphs. The worker's driver holds them; the client keeps only what the driver cannot know.

pub mod buffers;
pub mod capture;
pub mod exec;
pub mod from_device;
pub mod memory;
pub mod nodes;
mod pages;
pub mod params;
pub mod queries;
pub mod structure;

use outboard_protocol::calls::{Edges, NodeId, NodeParams, Transfer};

use crate::prelude::*;

/// What a node is to the program, where the driver's node only stands in for it.
#[derive(Clone, Copy)]
pub enum StandIn {
    /// An empty node: the memory comes from our heap.
    Allocation {
        address: u64,
        len_bytes: u64,
        ordinal: CUdevice,
    },
    Free(u64),
    /// A host node, or a child graph with one: the copy touches memory that only this process can.
    Copy(Transfer),
}

/// What is kept for a node, so that addresses given to the program outlive the call.
#[derive(Default)]
pub struct Kept {
    stand_in: Option<StandIn>,
    bytes: Vec<u8>,
    words: Vec<u64>,
    /// The driver cannot be asked for these.
    conditional: Option<NodeParams>,
}

#[derive(Default)]
pub struct Graphs {
    captures: Map<u64, capture::Capture>,
    pub memory: memory::GraphMemory,
    pub buffers: buffers::Buffers,
    nodes: Map<Id, Kept>,
    /// Each instance, and whether it has host nodes.
    instances: Map<Id, bool>,
    /// Whether any graph has a host node or a wait for a value, at which the program may write its pinned memory.
    pub has_gates: bool,
}

fn read_edges(nodes: Items<Id>, data: Items<CUgraphEdgeData>, count: usize) -> Outcome<Edges> {
    let data = if data.is_null() { Vec::new() } else { data.read(count)?.into_iter().map(Raw).collect() };
    Ok(Edges { nodes: read_nodes(nodes, count)?, data })
}

fn read_nodes(nodes: Items<Id>, count: usize) -> Outcome<Vec<NodeId>> {
    (0..count).map(|index| nodes.get(index)?.typed()).collect()
}

/// Where calls on a graph, a node or an instance go. Calls that write the same one keep their order.
fn target(id: Id, kind: Kind) -> Outcome<Target> {
    Ok(process()?.session_of(id, kind)?.target_with_context().writing(id))
}
