//! The simulated GPU: CPU-backed devices behind the same C functions as NVIDIA's driver.

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::OnceLock;

/// What the simulated machine is like.
#[derive(Clone, Debug)]
pub struct Config {
    pub devices: usize,
    /// The size of each device's memory.
    pub memory_bytes: u64,
    pub compute_capability: (u32, u32),
    /// Makes UUIDs and PCI ids distinct between servers, and stable for one.
    pub identity: u64,
    /// A file through which processes share the devices' memory. A process's share comes back however it ends.
    pub ledger: Option<PathBuf>,
    /// Accept kernels that cannot be interpreted, and do not run them.
    pub skip_unknown_kernels: bool,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            devices: 1,
            memory_bytes: 4 << 30,
            compute_capability: (9, 0),
            identity: 0,
            ledger: None,
            skip_unknown_kernels: false,
        }
    }
}

static CONFIG: OnceLock<Config> = OnceLock::new();

/// Sets up this process's devices. It must come before any driver call; only the first counts.
pub fn configure(config: Config) {
    if CONFIG.set(config).is_err() {
        log::warn!("the simulated GPU is already set up; the new settings are ignored");
    }
}

/// The driver function that is exported under `name`, such as `cuMemcpyHtoDAsync_v2`, if the simulator has it.
pub fn symbol(_name: &str) -> Option<*const c_void> {
    None
}
