//! Drives the simulator through its C functions, as a worker does.
//!
//! Nearly every line of a test calls the driver, so a test is one `unsafe` block. It keeps to *CUDA's rules*: each
//! pointer that it passes is null or valid as `cuda.h` demands, for as long as the driver may use it. It may pass any
//! handle or device address, since the simulator checks those.
#![allow(unsafe_op_in_unsafe_fn, reason = "an `unsafe fn` here only passes its arguments on to the driver")]

#[macro_use]
mod harness;

mod graphs;
mod instructions;
mod kernels;
mod memory;
mod modules;
mod streams;
