//! Ring buffers of frames, behind functions that are safe for every argument.
//!
//! A ring has one producing side and one consuming side, and two positions. Positions count bytes from the start of
//! the link and never wrap. The producing side owns the bytes from `written` up to `freed` plus the capacity, and the
//! consuming side owns those from `freed` up to `written`. Only the types of this module move the positions.
//!
//! | Ring | Producing side | Consuming side |
//! |---|---|---|
//! | in shared memory | a [`Producer`] | a [`Consumer`] in the other process |
//! | outbound, for TLS | a [`Producer`] | a [`SendBuffer`], which lends segments to the sending threads |
//! | inbound, for TLS | a [`ReceiveBuffer`], which lends room to the receiving threads | a [`Consumer`] |
//!
//! Another process may write to any byte of a shared ring at any time. So [`Producer`] and [`Consumer`] check every
//! position and length that they read, and only copy bytes in and out. Slices are lent only of private rings.

#[allow(unsafe_code)]
mod copier;
#[allow(unsafe_code)]
mod frames;
#[allow(unsafe_code)]
mod memory;
mod reassembly;
#[allow(unsafe_code)]
mod segments;
#[cfg(test)]
mod tests;
mod violation;

pub(crate) use frames::{Consumer, Producer, PushError};
pub use memory::MAX_FRAME_BYTES;
pub(crate) use memory::{CONTIGUOUS_BYTES, Ring};
pub(crate) use segments::{ReceiveBuffer, SendBuffer};
pub(crate) use violation::Violation;
