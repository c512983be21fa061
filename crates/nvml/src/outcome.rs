//! The result of an NVML call, and the text of each result.

use std::ffi::CStr;

use outboard_abi::nvml::*;

/// A value, or the error that the program gets instead.
pub type Outcome<T = ()> = Result<T, nvmlReturn_t>;

/// Returns the text for a result. Scripts match some of these in nvidia-smi's output, so they are spelt as usual.
pub fn describe(result: nvmlReturn_t) -> &'static CStr {
    match result {
        NVML_SUCCESS => c"Success",
        NVML_ERROR_UNINITIALIZED => c"Uninitialized",
        NVML_ERROR_INVALID_ARGUMENT => c"Invalid Argument",
        NVML_ERROR_NOT_SUPPORTED => c"Not Supported",
        NVML_ERROR_NO_PERMISSION => c"Insufficient Permissions",
        NVML_ERROR_ALREADY_INITIALIZED => c"Already Initialized",
        NVML_ERROR_NOT_FOUND => c"Not Found",
        NVML_ERROR_INSUFFICIENT_SIZE => c"Insufficient Size",
        NVML_ERROR_INSUFFICIENT_POWER => c"Insufficient External Power",
        NVML_ERROR_DRIVER_NOT_LOADED => c"Driver Not Loaded",
        NVML_ERROR_TIMEOUT => c"Timeout",
        NVML_ERROR_IRQ_ISSUE => c"Interrupt Request Issue",
        NVML_ERROR_LIBRARY_NOT_FOUND => c"Library Not Found",
        NVML_ERROR_FUNCTION_NOT_FOUND => c"Function Not Found",
        NVML_ERROR_CORRUPTED_INFOROM => c"Corrupted infoROM",
        NVML_ERROR_GPU_IS_LOST => c"GPU is lost",
        NVML_ERROR_RESET_REQUIRED => c"GPU requires reset",
        NVML_ERROR_OPERATING_SYSTEM => c"Blocked by the operating system",
        NVML_ERROR_LIB_RM_VERSION_MISMATCH => c"Driver/library version mismatch",
        NVML_ERROR_IN_USE => c"In Use",
        NVML_ERROR_MEMORY => c"Insufficient Memory",
        NVML_ERROR_NO_DATA => c"No Data",
        NVML_ERROR_VGPU_ECC_NOT_SUPPORTED => c"vGPU is not available with ECC",
        NVML_ERROR_INSUFFICIENT_RESOURCES => c"Insufficient Resources",
        NVML_ERROR_FREQ_NOT_SUPPORTED => c"Frequency Not Supported",
        NVML_ERROR_ARGUMENT_VERSION_MISMATCH => c"Argument Version Mismatch",
        NVML_ERROR_DEPRECATED => c"Deprecated",
        NVML_ERROR_NOT_READY => c"Not Ready",
        NVML_ERROR_GPU_NOT_FOUND => c"GPU Not Found",
        NVML_ERROR_INVALID_STATE => c"Invalid State",
        NVML_ERROR_RESET_TYPE_NOT_SUPPORTED => c"Reset Type Not Supported",
        _ => c"Unknown Error",
    }
}
