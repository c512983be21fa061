//! Drives the simulator through its C functions, as a worker does.
#![allow(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks, reason = "every line is a call of the driver")]

#[macro_use]
mod harness;

mod graphs;
mod instructions;
mod kernels;
mod memory;
mod modules;
mod streams;
