//! Functions of the program that the client calls later.

use std::ffi::c_void;

use outboard_abi::cuda::*;

use crate::errors::Outcome;
use crate::status;

/// A host function or a destructor, with its argument.
#[derive(Clone, Copy)]
pub struct HostFunction {
    function: unsafe extern "C" fn(*mut c_void),
    argument: u64,
}

impl HostFunction {
    /// Fails for a null function.
    ///
    /// # Safety
    /// The function must be safe to call with the argument, on any thread, whenever CUDA may call it.
    pub unsafe fn new(function: CUhostFn, argument: u64) -> Outcome<HostFunction> {
        Ok(HostFunction { function: function.ok_or(CUDA_ERROR_INVALID_VALUE)?, argument })
    }

    /// Returns the function's address and its argument.
    pub fn key(self) -> (usize, u64) {
        (self.function as usize, self.argument)
    }

    /// Returns the function as the program gave it.
    pub fn to_node_params(self) -> CUDA_HOST_NODE_PARAMS {
        CUDA_HOST_NODE_PARAMS { fn_: Some(self.function), userData: self.argument as _ }
    }

    /// Calls the function.
    pub fn call(self) {
        // SAFETY: whoever made this value vouched for the call.
        status::run_as_callback(|| unsafe { (self.function)(self.argument as _) });
    }
}
