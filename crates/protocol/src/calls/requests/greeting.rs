//! The first call of a session.

use serde::{Deserialize, Serialize};

use crate::calls::declaration::*;

/// Reserves the session's addresses in the worker, and asks what its devices are.
///
/// The call fails if the worker cannot reserve the range. The client then tries another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The number of the session in its process, which goes into the ids that the worker makes up.
    pub session: u8,
    /// The first address of the range. Device addresses come first, and host addresses follow them.
    pub base: u64,
    /// The length of the part for device addresses.
    pub device_bytes: u64,
    /// The length of the part for host addresses.
    pub host_bytes: u64,
}

impl Declaration for Hello {
    type Answer = Welcome;

    fn properties(&self) -> Properties {
        Properties {
            urgency: Urgency::InOrder,
            needs: Needs::Nothing,
            allocates: Allocates::Nothing,
            payload: Payload::None,
            stream: None,
        }
    }
}

/// The answer to [`Hello`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// The driver's CUDA version, as `cuDriverGetVersion` gives it.
    pub driver_version: i32,
    /// A text that differs between any two builds of the driver, and of Outboard.
    pub driver_build: String,
    /// The session's devices, in the session's order.
    pub devices: Vec<DeviceInfo>,
    /// A sample of each piece in the tenant's cache, if the session has a cache.
    pub cached: Option<Vec<u32>>,
    /// The session's limit on driver objects. Calls that nobody waits for may pass the limit by half.
    pub max_handles: usize,
}

/// All that a program can ask about a device without a context.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// The size that the program sees as the card's.
    pub memory_bytes: u64,
    /// The device's attributes, by `CUdevice_attribute`. `None` stands where the driver refuses the number.
    pub attributes: Vec<Option<i32>>,
    /// For each device of the session, whether this device can reach that one's memory.
    pub peers: Vec<bool>,
}
