//! The drop-in `libnvidia-ml.so.1`.
//!
//! It shows the GPUs that CUDA shows, and asks their servers over control connections, so it needs no worker. It
//! starts no lasting thread and never waits for a lock, so a forked child can go on using it.
//!
//! `build.rs` says which handler answers each call. Imports go down this list:
//!
//! | Module | Owns |
//! |---|---|
//! | `ffi` | the exports and the program's pointers; the only module with `unsafe` |
//! | `system`, `topology`, `usage` | the answers about versions and events, about distances, and about memory |
//! | `pci`, `fields` | PCI information and field values |
//! | `readings`, `derived` | asking NVIDIA's NVML on a server, and the answers for when that is not possible |
//! | `machine` | the GPUs that this process sees |
//! | `server` | the connections to one server |
//! | `outcome` | the result of a call |

#![deny(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]
#![warn(missing_docs)]

mod derived;
#[allow(unsafe_code)]
mod ffi;
mod fields;
mod machine;
mod outcome;
mod pci;
mod readings;
mod server;
mod system;
mod topology;
mod usage;
