//! The messages that a worker sends to its client.
//!
//! Bytes always arrive before the notice that reveals that they are complete: a download's rows, kernels' output and
//! patches of mirrors come before the [`Notice::Done`] of the fence after them.

use std::ops::Range;

use outboard_abi::cuda::CUresult;
use serde::{Deserialize, Serialize};

use super::card_mirror::CardBlocks;
use super::id::ContextId;
use super::numbers::{CallbackId, HostNodeRun, PeerId, Ticket};
use super::requests::{PauseReason, PeerEvent, Timing};
use super::tag::Tag;

/// The message in one frame from a worker.
///
/// A notice is known on the wire by its position here, so a new notice goes at the end. A client cannot skip a notice
/// that it does not know. So a worker may send a new notice only after a request that is as new.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The payload is a piece of the next notice's payload.
    Piece,
    /// The payload is a piece of the next notice's payload, as an LZ4 block.
    CompressedPiece {
        /// The piece's length before it was compressed.
        len_bytes: u32,
    },
    /// A call that wants a reply has been made. The payload is the call's answer.
    Reply {
        /// The call.
        ticket: Ticket,
        /// The call's result.
        result: CUresult,
    },
    /// Some fences are done.
    Done {
        /// The fences. No fence is reported later than another that had to follow it.
        tickets: Vec<Ticket>,
    },
    /// The payload is the rows of a download, with no gaps between them.
    DownloadedRows {
        /// The download.
        ticket: Ticket,
    },
    /// A context is poisoned: the worker drops its later work, and every query and wait must report the error.
    ContextFailed {
        /// The context.
        context: ContextId,
        /// The error.
        result: CUresult,
        /// The request, if the cause is that the driver refused a call for which nobody waited.
        refused: Option<Tag>,
    },
    /// The worker does not know a request, and is about to fail the call with `CUDA_ERROR_NOT_SUPPORTED`.
    Unsupported {
        /// The request. Only the client can tell its name.
        tag: Tag,
    },
    /// The payload is text for the program to print: kernels' output, or a line of explanation from the worker.
    Output(OutputStream),
    /// The payload is what the GPU changed in a mirror, as a patch for the client's
    /// [`ShadowCopy`](super::shadow::ShadowCopy).
    PatchMirror {
        /// The mirror's first address.
        address: u64,
    },
    /// Kernels have now been running for a while, or have stopped.
    GpuActivity {
        /// Whether kernels are running. If so, they may be polling a mirror, and the client keeps sending its stores.
        is_busy: bool,
    },
    /// A graph has reached a host node, and waits for a [`HostNodeDone`](super::HostNodeDone).
    HostNode {
        /// The function that the client is to run.
        callback: CallbackId,
        /// The number that the client must send back.
        run: HostNodeRun,
    },
    /// A user object has lost its last reference.
    Destructor {
        /// The function that the client is to run.
        callback: CallbackId,
    },
    /// The worker has looked up the oldest [`Piece::FromCache`](super::Piece::FromCache) that it has not reported yet.
    CacheLookup {
        /// Whether the cache had the piece. If not, the client must send the piece's bytes.
        found: bool,
    },
    /// The payload is blocks of a card mirror, unless they are all zeros.
    CardBlocks(CardBlocks),
    /// All later blocks will have been read after some of the client's writes.
    CardWritesApplied {
        /// How many writes.
        count: u64,
    },
    /// Blocks that the client has asked for cannot be read.
    CardBlocksLost {
        /// The driver's error.
        result: CUresult,
    },
    /// The session has moved. The payload is a [`NewPlace`](crate::control::moves::NewPlace), as JSON.
    Moved,
    /// Calls that the client has asked to time are over. This comes before the [`Notice::Done`] of a later fence.
    Timings(Vec<Timing>),
    /// A pause has ended, in a session that has been sent a [`SyncClock`](super::SyncClock).
    Pause {
        /// Why the work stood still.
        reason: PauseReason,
        /// When it did.
        span_ns: Range<u64>,
    },
    /// Something has happened at one end of a peer connection.
    Peer(PeerId, PeerEvent),
}

/// One of the program's standard streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputStream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}
