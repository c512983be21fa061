//! What a worker sends to its client. Bytes always come before the notice that reveals that they are complete.

use outboard_abi::cuda::CUresult;
use serde::{Deserialize, Serialize};

use crate::calls::Id;

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The bulk is a piece of the next notice's.
    More,
    /// The bulk is the answer.
    Reply { ticket: u64, result: CUresult },
    /// These fences have been passed. The list is closed: it holds every fence that one of them had to follow.
    Done { tickets: Vec<u64> },
    /// The bulk is the rows of a download.
    Data { ticket: u64 },
    /// The context is lost: to a fault on the GPU, or because the driver refused a call that nobody waited for.
    Failed { context: Id, result: CUresult, refused: Option<String> },
    /// The bulk is what kernels printed.
    Output { stderr: bool },
    /// The bulk is what the GPU changed in a mirror.
    Patch { address: u64 },
    /// Whether kernels have been running for a while, and may be polling a mirror.
    Busy(bool),
    /// A graph has reached a host node, and waits for `HostNodeDone`.
    HostNode { callback: u64, run: u64 },
    /// A user object has lost its last reference.
    Destructor { callback: u64 },
    /// As `More`, in an LZ4 block.
    Packed { len_bytes: u32 },
    /// Whether the oldest piece that was offered by its hash was in the cache.
    Recalled { found: bool },
}
