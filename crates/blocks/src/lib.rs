//! Blocks of memory that two ends keep in step: their digests, and the bytes in which they differ.
//!
//! These loops read every byte that moves, so they have a crate of their own, which even a debug build optimises.

#![deny(unsafe_code)]
#![warn(missing_docs)]

mod digest;
mod lines;
mod live;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod x86;

pub use digest::{Digest, DigestKey, Seed};
pub use lines::{ChangeMask, LINE_RECORD_BYTES, LineRecord, differs_in_more_lines};
pub use live::{merge, settle, snapshot};

/// The size of a block. No machine has larger pages.
pub const BLOCK_BYTES: usize = 64 << 10;

/// The contents of a block.
pub type Block = [u8; BLOCK_BYTES];

/// The contents of a block that nobody has written.
pub static ZEROS: Block = [0; BLOCK_BYTES];

/// Returns a copy of a block on the heap.
pub fn boxed(block: &Block) -> Box<Block> {
    block.to_vec().try_into().expect("the vector has a block's length")
}
