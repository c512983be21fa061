//! NVIDIA's Multi-Process Service, under which the kernels of one tenant's workers run side by side.
//!
//! A fault in one client of MPS ends the work of all the others. So each tenant has an MPS of its own. That must last
//! as long as the tenant's workers, which outlive their server, so a helper process runs it.

mod daemon;
mod helper;
mod helpers;

pub use helper::{MpsPlace, run_mps_helper};
pub(crate) use helpers::MpsHelpers;
