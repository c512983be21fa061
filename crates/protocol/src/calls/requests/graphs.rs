//! Requests that build graphs and read them back.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use serde::{Deserialize, Serialize};

use super::launches::Launch;
use crate::calls::declaration::*;
use crate::calls::id::{AnyId, ContextId, EventId, GraphExecId, GraphId, NodeId};
use crate::calls::numbers::CallbackId;
use crate::calls::raw::Raw;
use crate::calls::transfer::Transfer;

/// One end of each of some edges, with the edges' data.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Edges {
    /// The node at that end of each edge.
    pub nodes: Vec<NodeId>,
    /// The data of each edge. This list may be empty if all the edges are ordinary.
    pub data: Vec<Raw<CUgraphEdgeData>>,
}

/// What a node does. The client turns nodes that allocate or free memory into empty ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NodeParams {
    /// Nothing.
    Empty,
    /// Launches a kernel.
    Kernel {
        /// The launch.
        launch: Launch,
        /// The kernel's parameters.
        #[serde(with = "serde_bytes")]
        params: Vec<u8>,
    },
    /// Copies memory.
    Copy {
        /// The copy.
        copy: Transfer,
        /// The context that the node runs in. With `None`, it is the route's.
        context: Option<ContextId>,
    },
    /// Fills memory.
    Memset {
        /// The memory and the value.
        params: Raw<CUDA_MEMSET_NODE_PARAMS>,
        /// The context that the node runs in. With `None`, it is the route's.
        context: Option<ContextId>,
    },
    /// Has the client run a function.
    Host {
        /// The function.
        callback: CallbackId,
    },
    /// Runs a copy of another graph.
    Child {
        /// The other graph.
        graph: GraphId,
    },
    /// Runs another graph, which the node owns from now on.
    MovedChild {
        /// The other graph.
        graph: GraphId,
    },
    /// Records an event.
    RecordEvent {
        /// The event.
        event: EventId,
    },
    /// Waits for an event.
    WaitEvent {
        /// The event.
        event: EventId,
    },
    /// Waits for values in memory, or writes them.
    MemoryOperations {
        /// The operations, in order.
        operations: Vec<Raw<flat::CUstreamBatchMemOpParams>>,
        /// The context that the node runs in. With `None`, it is the route's.
        context: Option<ContextId>,
    },
    /// Runs other graphs, its bodies, as a value on the device decides.
    Conditional {
        /// The driver's own handle of the value.
        handle: CUgraphConditionalHandle,
        /// Whether the node is a branch, a loop or a switch.
        kind: CUgraphConditionalNodeType,
        /// How many bodies the node has.
        bodies: u32,
        /// The context that the node runs in. With `None`, it is the route's.
        context: Option<ContextId>,
    },
}

/// Adds a node to a graph.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddNode {
    /// The graph.
    pub graph: GraphId,
    /// The nodes that the new node depends on.
    pub dependencies: Edges,
    /// What the new node does.
    pub params: Box<NodeParams>,
}

impl Declaration for AddNode {
    type Answer = AddedNode;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`AddNode`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddedNode {
    /// The new node.
    pub node: NodeId,
    /// The bodies of a conditional node. Other nodes have none.
    pub bodies: Vec<GraphId>,
}

/// Changes what a node does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetNodeParams {
    /// The instance in which the node is changed. With `None`, the node's graph is changed.
    pub exec: Option<GraphExecId>,
    /// The node.
    pub node: NodeId,
    /// What the node is to do.
    pub params: Box<NodeParams>,
}

impl Declaration for SetNodeParams {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Asks what a node does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetNodeParams {
    /// The node.
    pub node: NodeId,
}

impl Declaration for GetNodeParams {
    type Answer = NodeParams;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Asks what a node ultimately belongs to, through any child graphs and bodies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindOutermostOwner {
    /// The node.
    pub node: NodeId,
}

impl Declaration for FindOutermostOwner {
    type Answer = OutermostOwner;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`FindOutermostOwner`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutermostOwner {
    /// The graph that holds the node and is itself no node's child. If the worker knows of no such graph, this is the
    /// node itself.
    pub owner: AnyId,
}

/// Asks for nodes or edges.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListNodes {
    /// Which nodes or edges.
    pub which: NodeList,
}

impl Declaration for ListNodes {
    type Answer = ListedNodes;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// A list that the driver keeps of a graph or of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeList {
    /// All of a graph's nodes.
    Nodes(GraphId),
    /// The nodes of a graph that depend on no other.
    Roots(GraphId),
    /// All of a graph's edges.
    Edges(GraphId),
    /// The nodes that a node depends on.
    Dependencies(NodeId),
    /// The nodes that depend on a node.
    Dependents(NodeId),
}

/// The answer to [`ListNodes`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedNodes {
    /// The nodes. For [`NodeList::Edges`], these are the nodes at which the edges start.
    pub nodes: Edges,
    /// For [`NodeList::Edges`], the node at which each edge ends. Otherwise this list is empty.
    pub targets: Vec<NodeId>,
}

/// Adds edges to a graph, or removes them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeEdges {
    /// The graph.
    pub graph: GraphId,
    /// The node at which each edge starts, and the edge's data.
    pub from: Edges,
    /// The node at which each edge ends.
    pub to: Vec<NodeId>,
    /// What is done with the edges.
    pub change: EdgeChange,
}

impl Declaration for ChangeEdges {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// What a [`ChangeEdges`] does with its edges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EdgeChange {
    /// The edges are added.
    Add,
    /// The edges are removed.
    Remove,
}

/// Calls `cuGraphDebugDotPrint`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PrintGraph {
    /// The graph.
    pub graph: GraphId,
    /// What to include.
    pub flags: u32,
}

impl Declaration for PrintGraph {
    type Answer = PrintedGraph;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`PrintGraph`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PrintedGraph {
    /// The graph in the DOT language.
    #[serde(with = "serde_bytes")]
    pub dot: Vec<u8>,
}
