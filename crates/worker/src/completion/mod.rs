//! Learns what the GPU has finished, and tells the client.
//!
//! The worker records an event of its own, a *marker*, after each fence and every so often in a long run of work. The
//! dispatcher polls the markers. When the GPU has passed one, the client is sent the rows of the downloads before it,
//! what kernels have printed or written to mirrors, and last the tickets of the fences.

mod flag;
mod stream;
mod timers;
mod tracker;
mod window;

pub use stream::{Load, StreamClass};
pub use timers::report_untimed;
pub use tracker::Tracker;
pub use window::Pacing;
