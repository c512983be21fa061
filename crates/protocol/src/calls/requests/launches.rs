//! Requests about launches of kernels.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::id::FunctionId;
use crate::calls::raw::Raw;

/// Launches a kernel. The payload is the kernel's parameters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The kernel, in a context.
    pub function: FunctionId,
    /// The shape and the attributes of the launch.
    pub config: LaunchConfig,
    /// How the program gave the parameters.
    pub param_form: ParamForm,
}

impl Declaration for Launch {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Turn,
            allocates: Allocates::Nothing,
            payload: Payload::Bytes,
            stream: Some(InStream {
                work: Work::WithEffects,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Possible,
            }),
        }
    }
}

/// The shape and the attributes of a launch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaunchConfig {
    /// The number of blocks along each axis.
    pub grid: [u32; 3],
    /// The number of threads in a block, along each axis.
    pub block: [u32; 3],
    /// Each block's dynamic shared memory.
    pub shared_bytes: u32,
    /// The attributes, of which most launches have none.
    pub attributes: Vec<LaunchAttribute>,
}

/// One attribute of a launch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LaunchAttribute {
    /// Which attribute this is.
    pub id: CUlaunchAttributeID,
    /// The attribute's value. An event in the value is named by its id.
    pub value: Raw<flat::CUlaunchAttributeValue>,
}

impl LaunchAttribute {
    /// Whether the value of the attribute `id` names an event.
    pub fn names_event(id: CUlaunchAttributeID) -> bool {
        matches!(id, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT | CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT)
    }

    /// Returns the handle of the event in the attribute's value, if the attribute names an event.
    pub fn event_mut(&mut self) -> Option<&mut u64> {
        let Raw(value) = &mut self.value;
        match self.id {
            CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT => Some(&mut value.programmaticEvent_mut().event),
            CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT => Some(&mut value.launchCompletionEvent_mut().event),
            _ => None,
        }
    }
}

/// How a program gave a kernel's parameters. The worker gives them to the driver in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ParamForm {
    /// As `kernelParams`, with a pointer to each parameter.
    List,
    /// As one buffer in `extra`, whose length need not match the kernel's list of parameters.
    Buffer,
}

/// Asks what fits on the device, for a launch with clusters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterOccupancy {
    /// The kernel, in a context.
    pub function: FunctionId,
    /// The shape and the attributes of the launch.
    pub config: LaunchConfig,
    /// What is asked.
    pub question: ClusterQuestion,
}

impl Declaration for ClusterOccupancy {
    type Answer = ClusterLimit;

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

/// What a [`ClusterOccupancy`] asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClusterQuestion {
    /// How many clusters can run at once, as `cuOccupancyMaxActiveClusters` tells.
    ActiveClusters,
    /// How large a cluster can be, as `cuOccupancyMaxPotentialClusterSize` tells.
    ClusterSize,
}

/// The answer to [`ClusterOccupancy`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterLimit {
    /// The most clusters, or the most blocks in a cluster.
    pub most: i32,
}
