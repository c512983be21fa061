//! The drop-in `libnvidia-ml.so.1`. It shows the GPUs that CUDA shows, and asks their servers over control
//! connections, so it needs no worker. It starts no lasting thread and holds no lock, so a forked child can go on
//! using it. `build.rs` says which function answers each call.
//!
//! Every `unsafe fn` here asks what NVIDIA's library asks: each pointer is null or valid for the call.
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]
#![allow(clippy::missing_safety_doc)]

mod card;
mod device;
mod forward;
mod machine;
mod outputs;
mod smi;
mod system;
#[path = "../../client/src/thread_exit.rs"]
mod thread_exit;
mod topology;
mod usage;

use std::panic::{AssertUnwindSafe, catch_unwind};

use outboard_abi::nvml::*;

type Outcome<T = ()> = Result<T, nvmlReturn_t>;

/// No panic may reach the program.
fn enter(name: &str, call: impl FnOnce() -> Outcome) -> nvmlReturn_t {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(NVML_ERROR_UNKNOWN));
    let result = outcome.err().unwrap_or(NVML_SUCCESS);
    log::trace!("{name} = {result}");
    result
}

#[allow(non_snake_case, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
mod exports {
    use super::*;
    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}
