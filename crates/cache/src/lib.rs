//! Bounded caches on disk, by hash. Each is one file, so that a sandboxed worker needs nothing but a descriptor.
//!
//! Everything that is read is checked against a hash, and every failure is a miss. So a damaged, full or read-only
//! file, or another process that writes it meanwhile, costs time and never a wrong byte.
//!
//! [`ScratchFile`] is no cache, and shares only the cipher with them.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod answers;
mod cipher;
mod hashing;
mod pieces;
mod ring;
mod scratch;
#[cfg(test)]
mod tests;

pub use answers::AnswerCache;
pub use hashing::{Hash, hash, sample};
pub use pieces::PieceCache;
pub use scratch::ScratchFile;
