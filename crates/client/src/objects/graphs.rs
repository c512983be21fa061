//! What the client keeps about graphs. The worker's driver holds them, so this is only what that driver cannot know.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{GraphExecId, NodeId, NodeParams, Transfer, TypedId};
use parking_lot::Mutex;

use crate::errors::{Outcome, refuse};
use crate::process::{connected, current};
use crate::transport::session::Target;

/// What a node is to the program, where the driver's node only stands in for it.
#[derive(Clone, Copy)]
pub enum StandIn {
    /// An allocation node. The driver has an empty node, since the client provides the memory.
    Allocation {
        /// The allocation's address.
        address: u64,
        /// The allocation's size.
        len_bytes: u64,
        /// The allocation's device.
        ordinal: CUdevice,
    },
    /// A node that frees this address. The driver has an empty node.
    Free(u64),
    /// A copy node. If only this process can touch the memory, the driver has a host node, or a child graph with one.
    Copy(Transfer),
}

/// What is kept for a node.
#[derive(Default)]
pub struct NodeRecord {
    /// What the node is to the program, if the driver's node is something else.
    pub stand_in: Option<StandIn>,
    /// Bytes that the program has been given the address of, which must outlive the call.
    pub bytes: Vec<u8>,
    /// Words that the program has been given the address of.
    pub words: Vec<u64>,
    /// The parameters of a conditional node, for which the driver cannot be asked.
    pub conditional: Option<NodeParams>,
}

/// An instance of a graph.
#[derive(Clone, Copy)]
pub struct Instance {
    /// Whether the instance has host nodes.
    pub has_host_nodes: bool,
}

/// The records of nodes and instances.
#[derive(Default)]
pub struct Graphs {
    /// The nodes for which anything is kept.
    pub nodes: Map<NodeId, NodeRecord>,
    /// All instances.
    pub instances: Map<GraphExecId, Instance>,
    /// Whether any graph has a host node or a wait for a value, at which the program may write its pinned memory.
    pub may_hold_streams: bool,
    /// Whether any graph has a kernel that could wait for a flag from the program.
    pub may_wait_for_host: bool,
}

impl Graphs {
    /// Returns what a node is to the program, if the driver's node is something else.
    pub fn stand_in(&self, node: NodeId) -> Option<StandIn> {
        self.nodes.get(&node)?.stand_in
    }

    /// Notes what a node is to the program.
    pub fn set_stand_in(&mut self, node: NodeId, stand_in: StandIn) {
        self.nodes.entry(node).or_default().stand_in = Some(stand_in);
    }
}

/// Returns the target for a call on a graph, a node or an instance. Calls on the same one keep their order.
pub fn target(id: impl TypedId) -> Outcome<Target> {
    Ok(current::target_in(connected::session_of(id)?).writing(id))
}

/// The ids of the instances that kernels can launch, by the driver's own handles.
///
/// Kernels are given such a handle, so the program has it in place of an id. Every argument that is an instance is
/// looked up here, before the client's lock is taken.
static DEVICE_LAUNCHED: Mutex<BTreeMap<u64, GraphExecId>> = Mutex::new(BTreeMap::new());
static HAS_DEVICE_LAUNCHED: AtomicBool = AtomicBool::new(false);

/// Returns the instance that a handle of the program's names.
pub fn instance_behind(handle: u64) -> Outcome<GraphExecId> {
    if HAS_DEVICE_LAUNCHED.load(Acquire)
        && let Some(id) = DEVICE_LAUNCHED.lock().get(&handle)
    {
        return Ok(*id);
    }
    GraphExecId::from_handle(handle)
}

/// Notes that the program knows an instance by the driver's own handle.
pub fn add_device_handle(handle: u64, exec: GraphExecId) -> Outcome {
    if *DEVICE_LAUNCHED.lock().entry(handle).or_insert(exec) != exec {
        return refuse("a graph for launch from the device with the same handle as another server's");
    }
    HAS_DEVICE_LAUNCHED.store(true, Release);
    Ok(())
}

/// Forgets the driver's handle of an instance that has been destroyed.
pub fn remove_device_handle(exec: GraphExecId) {
    DEVICE_LAUNCHED.lock().retain(|_, id| *id != exec);
}
