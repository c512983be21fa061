//! CUDA's and NVML's types, and the table of driver calls.
//!
//! C enums are plain integers here, because a newer driver may answer with a value that no header of ours lists.
//! `crates/bindings` writes all that is in `generated/`.

#![deny(unsafe_code)]
#![warn(missing_docs)]

macro_rules! generated {
    ($($(#[$doc:meta])* $name:ident = $file:literal;)*) => {$(
        $(#[$doc])*
        #[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all)]
        #[allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "bindgen's `Default` zeroes a whole value")]
        pub mod $name {
            use std::ffi;
            include!($file);
        }
    )*};
}

generated! {
    /// The types and constants of `cuda.h`.
    cuda = "generated/cuda.rs";
    /// The types and constants of `nvml.h`.
    nvml = "generated/nvml.rs";
}

include!("generated/cuda_functions.rs");
include!("generated/nvml_functions.rs");
include!("generated/results.rs");
include!("generated/versions.rs");

pub mod flat;
mod format;
#[allow(unsafe_code)]
mod location;
#[allow(unsafe_code)]
pub mod params;
pub mod table;

pub use format::element_bytes;

/// The names that NVIDIA's `libcuda.so.1` exports, one on each line. Some are in no header.
pub const CUDA_EXPORTS: &str = include_str!("../exports/libcuda.txt");
/// The names that NVIDIA's `libnvidia-ml.so.1` exports, one on each line.
pub const NVML_EXPORTS: &str = include_str!("../exports/libnvidia-ml.txt");
/// The names that NVIDIA's `libcupti.so.12` or `libcupti.so.13` exports, one on each line.
pub const CUPTI_EXPORTS: &str = include_str!("../exports/libcupti.txt");
/// The number by which CUPTI knows each function of the driver. A line has the number, a space and the name.
pub const CUPTI_CALLBACK_IDS: &str = include_str!("../exports/cupti-callbacks.txt");

/// One signature that a driver function has had, as `cuGetProcAddress` finds it.
#[derive(Clone, Copy, Debug)]
pub struct FunctionVersion {
    /// The function's name without any suffix, such as `cuMemcpyHtoD`.
    pub name: &'static str,
    /// The CUDA version that brought this signature, such as 3020.
    pub since: u32,
    /// Whether stream 0 is the calling thread's own stream in this variant.
    pub is_per_thread: bool,
    /// The symbol that the library exports for this signature, such as `cuMemcpyHtoD_v2`.
    pub symbol: &'static str,
}

/// Returns the name of a `CUresult`, such as `CUDA_ERROR_INVALID_VALUE`.
pub fn result_name(result: cuda::CUresult) -> Option<&'static std::ffi::CStr> {
    RESULT_NAMES.iter().find(|(code, _)| *code == result).map(|(_, name)| *name)
}
