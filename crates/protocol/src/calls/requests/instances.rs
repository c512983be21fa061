//! Requests about executable instances of graphs. The table of calls launches and destroys instances.

use outboard_abi::cuda::*;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::id::{GraphExecId, GraphId, NodeId};

/// Calls `cuGraphInstantiateWithParams`. The call has its answer even if the driver refuses the graph.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Instantiate {
    /// The id of the new instance.
    pub id: GraphExecId,
    /// The graph.
    pub graph: GraphId,
    /// The instance's flags.
    pub flags: u64,
}

impl Declaration for Instantiate {
    type Answer = InstantiateReport;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IndependentWork,
            allocates: Allocates::UnknownAmount,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`Instantiate`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstantiateReport {
    /// The driver's verdict.
    pub result: CUgraphInstantiateResult,
    /// The node for which the driver refused the graph, if there is one.
    pub node_at_fault: Option<NodeId>,
    /// Whether the instance has host nodes, in its child graphs too.
    pub has_host_nodes: bool,
}

/// Calls `cuGraphExecUpdate`. The call has its answer even if the driver refuses the update.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpdateExec {
    /// The instance.
    pub exec: GraphExecId,
    /// The graph whose parameters the instance is to take.
    pub graph: GraphId,
}

impl Declaration for UpdateExec {
    type Answer = UpdateReport;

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

/// The answer to [`UpdateExec`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpdateReport {
    /// The driver's verdict.
    pub result: CUgraphExecUpdateResult,
    /// The node for which the driver refused the update, if there is one.
    pub node_at_fault: Option<NodeId>,
    /// The start of the edge for which the driver refused the update, if there is one.
    pub dependency_at_fault: Option<NodeId>,
}

/// Asks for the handle by which kernels launch an instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetDeviceHandle {
    /// The instance.
    pub exec: GraphExecId,
}

impl Declaration for GetDeviceHandle {
    type Answer = DeviceHandle;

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

/// The answer to [`GetDeviceHandle`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceHandle {
    /// The driver's own handle of the instance.
    pub handle: u64,
}
