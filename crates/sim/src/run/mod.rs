//! Runs kernels, a short slice at a time, so that all streams make progress on one thread.

mod builtin;
mod call;
mod collective;
mod execute;
mod grid;
mod matrix;
mod memory;
pub mod nested;
mod texture;
mod warp;

use outboard_abi::cuda::CUresult;

pub use builtin::Heap;
pub use grid::{Grid, Launch};
pub use texture::{Texture, element_bytes};

/// What ends a kernel and spoils its context.
#[derive(Debug)]
pub struct Fault(pub CUresult, pub String);

/// What a slice of work came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    Working,
    /// It changed nothing, and waits for something else to.
    Waiting,
}
