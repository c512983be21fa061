//! Safe wrappers of the C library, CUDA and NVML. All of this program's own `unsafe` is here, and each function that
//! these modules offer is safe for every argument.

pub mod clock;
pub mod cuda;
pub mod nvml;
pub mod nvml_relay;
pub mod process;
pub mod supervise;
