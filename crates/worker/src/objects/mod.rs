//! The objects that a program has made, each under the id by which the client knows it.
//!
//! Streams are in `completion`, with their work, and memory is in `vram` and `hostmem`.

mod code;
mod contexts;
mod devices;
mod event_times;
mod handles;
mod host_nodes;
mod ipc;
mod registry;
mod shared_events;
mod spare_streams;

pub use code::CodeTable;
pub use contexts::{Context, Contexts};
pub use devices::Devices;
pub use event_times::TimedEvent;
pub use handles::{Caller, Handles, Owners, Trace};
pub use host_nodes::{HostNodeOrder, HostNodes};
pub use ipc::IpcExports;
pub use registry::Objects;
pub use shared_events::SharedEventLayout;
pub use spare_streams::SpareStreams;
