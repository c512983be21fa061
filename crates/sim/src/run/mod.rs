//! The interpreter. It runs a kernel for a short time slice at a time, so that all streams make progress on one thread.
//!
//! `grid` chooses which warps run, `warp` chooses which lanes of a warp run, and the other files execute instructions.

mod builtin;
mod call;
mod collective;
pub mod device_runtime;
mod env;
mod execute;
mod grid;
mod heap;
mod launch;
mod matrix;
mod memory;
mod printf;
mod texture;
mod warp;

pub use grid::Grid;
pub use heap::Heap;
pub use launch::Launch;
use outboard_abi::cuda::CUresult;
pub use texture::{Texture, channel_bytes};

/// An error in running work. It ends the work, and becomes the context's sticky error.
#[derive(Debug)]
pub struct Fault {
    /// The code that the context's calls return from now on.
    pub code: CUresult,
    /// What went wrong, for the log.
    pub message: String,
}

impl Fault {
    /// Makes a fault from its code and its line for the log.
    pub fn new(code: CUresult, message: impl Into<String>) -> Fault {
        Fault { code, message: message.into() }
    }
}

/// The outcome of one time slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The work has finished.
    Done,
    /// The work has advanced, and needs more time.
    Working,
    /// The work changed nothing, and is waiting for other work or for the host.
    Waiting,
}
