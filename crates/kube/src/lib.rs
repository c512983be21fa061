//! GPUs for containers that have no NVIDIA device, driver or toolkit: the Kubernetes device plugin, and CDI files.
//!
//! Both give a container the same [`edits`]: the client, mounted where its loader looks anyway, and a pool of its own.
#![forbid(unsafe_code)]

pub mod cdi;
pub mod edits;
pub mod plugin;
