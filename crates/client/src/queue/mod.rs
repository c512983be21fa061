//! Sending calls in order, and waiting for them. This layer carries out on the transport what ordering decides.
//!
//! The calls of all threads go out in the order in which they take the client's lock, which keeps every hand-over
//! between threads. Nobody waits for the GPU while holding that lock.

pub mod answers;
pub mod forward;
pub mod peers;
pub mod send;
pub mod stream_ref;
pub mod tracing;
pub mod waits;
