//! Building CUDA programs for the architectures of a pool: what `outboard arch` prints, and what `outboard build` does.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod arch;
mod build;
mod flags;
mod nvcc;

pub use build::{Build, BuildOutcome, Rebuild};
pub use nvcc::Nvcc;
