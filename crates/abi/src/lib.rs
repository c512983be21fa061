//! CUDA's and NVML's types, and the table of driver calls. C enums are plain integers here, because a newer
//! driver may answer with a value that no header of ours lists.

macro_rules! generated {
    ($($(#[$doc:meta])* $name:ident = $file:literal;)*) => {$(
        $(#[$doc])*
        #[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn)]
        #[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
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

pub mod params;
mod plain;
pub mod table;

pub use plain::Plain;

/// The names that NVIDIA's `libcuda.so.1` exports, one on each line. Some are in no header.
pub const CUDA_EXPORTS: &str = include_str!("../exports/libcuda.txt");
/// The names that NVIDIA's `libnvidia-ml.so.1` exports, one on each line.
pub const NVML_EXPORTS: &str = include_str!("../exports/libnvidia-ml.txt");

/// The name of a `CUresult`, such as `CUDA_ERROR_INVALID_VALUE`.
pub fn result_name(result: cuda::CUresult) -> Option<&'static std::ffi::CStr> {
    RESULT_NAMES.iter().find(|(code, _)| *code == result).map(|(_, name)| *name)
}
