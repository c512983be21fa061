//! Requests that create and destroy contexts, and that divide a device's multiprocessors for green contexts.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::id::{ContextId, GreenContextId, ResourceSetId, StreamId};
use crate::calls::raw::Raw;

/// Creates a context, or retains a device's primary context.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateContext {
    /// The id of the new context.
    pub id: ContextId,
    /// The id of the context's legacy stream.
    pub legacy_stream: StreamId,
    /// The device, by its number in the session.
    pub device: u32,
    /// How the context is made.
    pub kind: ContextKind,
}

impl Declaration for CreateContext {
    type Answer = ContextInfo;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::ResidentMemory,
            allocates: Allocates::Context { device: self.device },
            payload: Payload::None,
            stream: None,
        }
    }
}

/// How a context is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ContextKind {
    /// By `cuDevicePrimaryCtxRetain`.
    Primary,
    /// By `cuCtxCreate`.
    Created {
        /// The context's flags.
        flags: u32,
    },
    /// By `cuGreenCtxCreate` and `cuCtxFromGreenCtx`.
    Green {
        /// The id of the new green context.
        id: GreenContextId,
        /// The green context's share of the device.
        resources: ResourceSetId,
        /// The green context's flags.
        flags: u32,
    },
}

/// The answer to [`CreateContext`]: what the client needs to answer questions about the context by itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ContextInfo {
    /// What `cuCtxGetLimit` gives, by `CUlimit`.
    pub limits: Vec<Result<u64, CUresult>>,
    /// The lowest priority of a stream.
    pub least_priority: i32,
    /// The highest priority of a stream, which is the smaller number.
    pub greatest_priority: i32,
}

/// Destroys the route's context. The client has waited for the context's work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DestroyContext;

impl Declaration for DestroyContext {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IdleContext,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Calls `cuDevSmResourceSplitByCount`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SplitResourceByCount {
    /// The multiprocessors to divide.
    pub input: Box<Raw<flat::CUdevResource>>,
    /// The most groups to make. With `None`, the groups are only counted.
    pub groups: Option<u32>,
    /// The call's flags.
    pub flags: u32,
    /// The fewest multiprocessors in a group.
    pub min_count: u32,
}

impl Declaration for SplitResourceByCount {
    type Answer = CountedSplit;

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

/// The answer to [`SplitResourceByCount`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CountedSplit {
    /// How many groups were made, or could be made.
    pub count: u32,
    /// The groups that were made.
    pub groups: Vec<Raw<flat::CUdevResource>>,
    /// The multiprocessors that are in no group.
    pub remainder: Raw<flat::CUdevResource>,
}

/// Calls `cuDevSmResourceSplit`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SplitResource {
    /// The multiprocessors to divide.
    pub input: Box<Raw<flat::CUdevResource>>,
    /// What the program asks of each group.
    pub params: Vec<Raw<CU_DEV_SM_RESOURCE_GROUP_PARAMS>>,
    /// The call's flags.
    pub flags: u32,
    /// Whether the groups are made. If not, the driver only completes their parameters.
    pub makes_groups: bool,
}

impl Declaration for SplitResource {
    type Answer = Split;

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

/// The answer to [`SplitResource`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Split {
    /// Each group's parameters, as the driver completed them.
    pub params: Vec<Raw<CU_DEV_SM_RESOURCE_GROUP_PARAMS>>,
    /// The groups that were made.
    pub groups: Vec<Raw<flat::CUdevResource>>,
    /// The multiprocessors that are in no group.
    pub remainder: Raw<flat::CUdevResource>,
}

/// Calls `cuDevResourceGenerateDesc`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DescribeResources {
    /// The id of the new description.
    pub id: ResourceSetId,
    /// The resources that it describes.
    pub resources: Vec<Raw<flat::CUdevResource>>,
}

impl Declaration for DescribeResources {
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
