//! What the drop-in NVML asks of a server.

mod getters;

use outboard_abi::nvml::nvmlReturn_t;

pub use self::getters::{Getter, Param, versioned_len};
use super::gpus::Card;
use super::request::Request;
use super::sessions::Process;

/// The most items of a list, or the most fields, that one request carries.
pub const MAX_ITEMS: usize = 1024;
/// The room for any of NVML's texts.
pub const TEXT_BYTES: usize = 256;
/// The one call that a server makes for a client although it is no [`Getter`].
///
/// Its numbers are the GPU, and then the id and scope of each field. Its one output is the array of values.
pub const FIELDS: &str = "nvmlDeviceGetFieldValues";

requests! {
    "nvml-describe" Describe -> Description, repeatable;
    "nvml-usage" Usage -> Used, repeatable;
    "nvml-read" Read -> Reading, repeatable;
}

messages! {
    /// Asks for what never changes about a server's GPUs and its driver.
    pub struct Describe {}

    /// The reply to [`Describe`].
    pub struct Description {
        /// The CUDA version of the server's driver, as `cuDriverGetVersion` gives it.
        pub cuda_version: i32,
        /// The server's GPUs.
        pub cards: Vec<Card>,
        /// The driver's versions. `None` means that the server has no NVML that knows its GPUs, and answers no
        /// [`Read`].
        pub driver: Option<DriverVersions>,
    }

    /// The versions that NVIDIA's NVML reports.
    pub struct DriverVersions {
        /// What `nvmlSystemGetDriverVersion` gives.
        pub driver: String,
        /// What `nvmlSystemGetNVMLVersion` gives.
        pub nvml: String,
    }

    /// Asks how one GPU's memory is used, as the tenant's programs see it.
    pub struct Usage {
        /// The GPU's number on the server.
        pub gpu: u32,
        /// The process that asks.
        pub caller: Process,
    }

    /// The reply to [`Usage`].
    pub struct Used {
        /// The size that the tenant's programs see as the card's.
        pub total_bytes: u64,
        /// How much of that size is free.
        pub free_bytes: u64,
        /// The tenant's programs whose process ids mean something to the caller.
        pub programs: Vec<Program>,
    }

    /// One program on a GPU.
    pub struct Program {
        /// The program's process id.
        pub pid: u32,
        /// The device memory that the program uses.
        pub used_bytes: u64,
    }

    /// Has the server make one call of NVIDIA's NVML.
    pub struct Read {
        /// The name of a [`Getter`], or [`FIELDS`].
        pub call: String,
        /// The call's inputs, in the order of its parameters. [`Param`] says what each parameter adds.
        pub numbers: Vec<u64>,
    }

    /// The reply to [`Read`].
    pub struct Reading {
        /// What the call returned.
        pub result: nvmlReturn_t,
        /// The bytes of each parameter that is an output.
        pub outputs: Vec<Vec<u8>>,
    }
}

impl Reading {
    /// Makes the reading of a call that failed, and so has no outputs.
    pub fn failed(result: nvmlReturn_t) -> Reading {
        Reading { result, outputs: Vec::new() }
    }
}
