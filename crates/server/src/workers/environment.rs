//! The environment of a sandboxed worker.

use std::process::Command;

use outboard_protocol::supervisor::{MPS_FOLDER_VARIABLE, Sandbox, WORKERS_MPS_FOLDER};

/// The variables that a sandboxed worker keeps. Any other may hold a secret, whatever its name starts with.
const KEPT_VARIABLES: &[&str] = &[
    // The driver's, from the CUDA Programming Guide, but for those of debuggers, core dumps and MPS.
    "CUDA_AUTO_BOOST",
    "CUDA_BINARY_LOADER_THREAD_COUNT",
    "CUDA_CACHE_DISABLE",
    "CUDA_CACHE_MAXSIZE",
    "CUDA_DEVICE_DEFAULT_PERSISTING_L2_CACHE_PERCENTAGE_LIMIT",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS",
    "CUDA_DEVICE_ORDER",
    "CUDA_DISABLE_JIT",
    "CUDA_DISABLE_PERF_BOOST",
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_FORCE_JIT",
    "CUDA_FORCE_PRELOAD_LIBRARIES",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_GRAPHS_USE_NODE_PRIORITY",
    "CUDA_MANAGED_FORCE_DEVICE_ALLOC",
    "CUDA_MODULE_DATA_LOADING",
    "CUDA_MODULE_LOADING",
    "CUDA_SCALE_LAUNCH_QUEUES",
    "CUDA_VISIBLE_DEVICES",
    // The C library's.
    "LD_LIBRARY_PATH",
    "MALLOC_ARENA_MAX",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TRIM_THRESHOLD_",
    // The worker's own.
    "OUTBOARD_BATCHING",
    "OUTBOARD_LOG",
    "OUTBOARD_SIM_DRIVER_VERSION",
    "RUST_BACKTRACE",
];

/// Leaves a command only the variables that a worker needs, and `others`.
pub fn keep_needed_variables(command: &mut Command, others: &[&str]) {
    for (name, _) in std::env::vars_os() {
        if !KEPT_VARIABLES.iter().chain(others).any(|kept| name == *kept) {
            command.env_remove(name);
        }
    }
}

/// Has a worker's driver look for its tenant's MPS.
pub fn lead_to_mps(command: &mut Command) {
    // MPS shows its clients only the GPUs that it sees itself, and numbers them anew.
    command.env(MPS_FOLDER_VARIABLE, WORKERS_MPS_FOLDER).env_remove("CUDA_VISIBLE_DEVICES");
}

/// Leaves a worker's command only the variables that it needs, and tells its driver where to keep compiled code.
pub fn restrict(command: &mut Command, sandbox: &Sandbox) {
    keep_needed_variables(command, &[]);
    if let Some(folder) = &sandbox.jit_cache {
        command.env("CUDA_CACHE_PATH", folder);
    } else if sandbox.spare_jit_cache.is_none() {
        command.env("CUDA_CACHE_DISABLE", "1");
    }
}
