//! The request that encodes a tensor map, whose bytes only the driver can compute.

use outboard_abi::cuda::*;
use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;
use crate::calls::raw::Raw;

/// The most dimensions that a tensor map has.
pub const MAX_RANK: usize = 5;

/// Calls one of the functions `cuTensorMapEncode*`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EncodeTensorMap {
    /// The function's arguments.
    pub tensor: Box<Tensor>,
}

impl Declaration for EncodeTensorMap {
    type Answer = EncodedTensorMap;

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

/// A tensor, and how a kernel is to read it. Each array has zeros beyond the entries that the rank gives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tensor {
    /// The type of the tensor's elements.
    pub data_type: CUtensorMapDataType,
    /// The number of dimensions.
    pub rank: u32,
    /// The tensor's device address.
    pub address: u64,
    /// The number of elements along each dimension.
    pub dimensions: [u64; MAX_RANK],
    /// The distance in bytes between neighbours along each dimension but the first.
    pub strides: [u64; MAX_RANK],
    /// The step between the elements that are read, along each dimension.
    pub element_strides: [u32; MAX_RANK],
    /// How the tensor is interleaved.
    pub interleave: CUtensorMapInterleave,
    /// How the data is laid out over the banks of shared memory.
    pub swizzle: CUtensorMapSwizzle,
    /// How much is fetched into the L2 cache at a time.
    pub l2_promotion: CUtensorMapL2promotion,
    /// What is read outside the tensor.
    pub fill: CUtensorMapFloatOOBfill,
    /// Which function encodes the map, with the arguments that only this function has.
    pub form: TensorForm,
}

/// The function that encodes a tensor map.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TensorForm {
    /// `cuTensorMapEncodeTiled`.
    Tiled {
        /// The size of a tile along each dimension.
        tile: [u32; MAX_RANK],
    },
    /// `cuTensorMapEncodeIm2col`.
    Im2col {
        /// The offsets of the bounding box's lower corner.
        lower: [i32; MAX_RANK],
        /// The offsets of the bounding box's upper corner.
        upper: [i32; MAX_RANK],
        /// The channels of each pixel.
        channels: u32,
        /// The pixels of each column.
        pixels: u32,
    },
    /// `cuTensorMapEncodeIm2colWide`.
    Im2colWide {
        /// The offset of the bounding box's lower corner in width.
        lower: i32,
        /// The offset of the bounding box's upper corner in width.
        upper: i32,
        /// The channels of each pixel.
        channels: u32,
        /// The pixels of each column.
        pixels: u32,
        /// The wide mode.
        mode: CUtensorMapIm2ColWideMode,
    },
}

/// The answer to [`EncodeTensorMap`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EncodedTensorMap {
    /// The map.
    pub map: Raw<CUtensorMap>,
}
