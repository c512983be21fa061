//! Peer connections, which carry messages from this worker's pinned memory to another worker's.
//!
//! Each end has a thread, which makes no call of the driver. So a message gets through whatever the GPU is waiting for.

mod ends;
mod sockets;
mod thread;

pub use ends::Peers;
pub use sockets::{expect, take_incoming, take_outgoing};
