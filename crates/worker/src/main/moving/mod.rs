//! Moves a running session to another worker.
//!
//! 1. The source sends the table of its device memory and its journal, and the target makes the same objects.
//! 2. The source copies device memory while the program goes on.
//! 3. The source stops reading calls, and lets the GPU finish.
//! 4. The source sends what has changed since steps 1 and 2, all other contents, and the state of the link.
//! 5. The target says that it is ready, and the source's server records where the session is. That decides the move.
//!
//! Until step 5 the source has changed nothing that the program can see, so after any failure it just goes on.
//!
//! Sessions that share memory take these steps together, each with a target of its own. The owner of shared memory sends
//! its contents. Its target exports it under the same key, and the other targets then import it.

mod arrays;
mod arrival;
mod card;
mod contents;
mod departure;
mod events;
mod freeze;
mod group;
mod messages;
mod replay;
mod stream;

pub use arrival::{Arrival, arrive};
pub use departure::{TlsEnd, depart};
pub use group::Group;
