//! The messages that keep card mirrors in step.
//!
//! A *card mirror* is the device memory behind a large allocation of managed or pinned memory. It is divided into
//! [blocks](outboard_blocks). The client *holds* some or all of them, and the worker remembers the digest of each held
//! block, by which it learns what the GPU has changed.
//!
//! These messages are not calls. They have no tickets, and may come between the pieces of a call's payload, since a
//! thread may touch managed memory in the middle of a call. The worker acts on them in order, and makes no later call
//! until the earlier writes are on the card.

use std::ops::Range;

use outboard_blocks::{BLOCK_BYTES, Digest};
use serde::{Deserialize, Serialize};

use super::frame::PIECE_BYTES;

/// The size of a block, as a length of addresses.
pub const BLOCK_LEN: u64 = BLOCK_BYTES as u64;
/// The most blocks in one frame.
pub const BLOCKS_IN_FRAME: usize = PIECE_BYTES / BLOCK_BYTES;
/// The most that one [`CardMessage::Fetch`] may ask for.
pub const MAX_FETCH_BYTES: u64 = 16 << 20;

/// A client's message about card mirrors. It may follow only a successful [`OpenCardMirror`](super::OpenCardMirror).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CardMessage {
    /// Stores the frame's payload on the card.
    Write(CardWrite),
    /// Says that the client no longer holds some blocks of one mirror.
    Forget(Range<u64>),
    /// Asks for some blocks of one mirror, which the client holds from then on.
    Fetch(Range<u64>),
    /// Asks for a part of one mirror to be moved. This is a hint, which takes effect when the GPU is idle.
    Place {
        /// The addresses.
        range: Range<u64>,
        /// The device to move them to, or `None` for the server's host memory.
        device: Option<u32>,
    },
    /// Ends the mirror at an address. No work may be using it.
    Close(u64),
}

/// The description of a write's payload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CardWrite {
    /// What the payload holds.
    pub form: WriteForm,
    /// If the payload is an LZ4 block, its length before it was compressed.
    pub unpacked_bytes: Option<u32>,
    /// The written blocks that the client goes on holding, each with the digest of its shadow copy.
    pub held: Vec<(u64, Digest)>,
    /// How many [`CardBlocks`] the client had received when it computed those digests.
    pub seen_notices: u64,
}

/// What a write's payload holds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum WriteForm {
    /// Whole blocks, which the GPU cannot have changed.
    Blocks {
        /// The first block's address.
        address: u64,
    },
    /// Nothing. The blocks are in pinned pages that client and worker share.
    SharedBlocks {
        /// The first block's address.
        address: u64,
        /// The address of the blocks' contents.
        source: u64,
        /// Their size.
        len_bytes: u64,
    },
    /// A list of [`LineRecord`](outboard_blocks::LineRecord)s, by ascending address.
    Lines {
        /// Whether these are the highest changes of their mirror, among which a flag is most likely to be.
        are_last: bool,
    },
}

/// The description of neighbouring blocks that a worker sends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardBlocks {
    /// The first block's address.
    pub address: u64,
    /// The digest of each block.
    pub digests: Vec<Digest>,
    /// Whether the blocks are all zeros. If not, they are the payload.
    pub are_zeros: bool,
    /// Why the blocks are sent.
    pub cause: BlocksCause,
    /// How many writes had been made when the blocks were read.
    pub applied_writes: u64,
}

/// Why a worker sends blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlocksCause {
    /// The client holds them, and the GPU has changed them.
    Changed,
    /// The client has asked for them.
    Fetched,
}
