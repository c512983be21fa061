//! Requests about texture and surface objects, and about the memory of sparse arrays.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::raw::Raw;

/// Calls `cuTexObjectCreate`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateTexture {
    /// The memory. An array or a mipmap is named by its id.
    pub resource: Box<Raw<flat::CUDA_RESOURCE_DESC>>,
    /// How kernels read the memory.
    pub sampling: Box<Raw<CUDA_TEXTURE_DESC>>,
    /// Another format or a part of the memory, if the program gave one.
    pub view: Option<Box<Raw<flat::CUDA_RESOURCE_VIEW_DESC>>>,
}

impl Declaration for CreateTexture {
    type Answer = DeviceObject;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IndependentWork,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// Calls `cuSurfObjectCreate`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CreateSurface {
    /// The memory. An array or a mipmap is named by its id.
    pub resource: Box<Raw<flat::CUDA_RESOURCE_DESC>>,
}

impl Declaration for CreateSurface {
    type Answer = DeviceObject;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::IndependentWork,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`CreateTexture`] and to [`CreateSurface`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceObject {
    /// The driver's own handle. Kernels use it, so no id can stand for it.
    pub handle: u64,
}

/// Calls `cuMemMapArrayAsync`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MapArrays {
    /// The operations. Arrays and memory are named by their ids, and devices by their numbers in the session.
    pub list: Vec<Raw<flat::CUarrayMapInfo>>,
}

impl Declaration for MapArrays {
    type Answer = ();

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Turn,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: Some(InStream {
                work: Work::WithEffects,
                legacy_order: LegacyOrder::Joins,
                completion: Completion::Unreported,
                later_waits: LaterWaits::MustWait,
                dry_run: DryRun::Impossible,
            }),
        }
    }
}
