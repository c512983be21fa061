//! What a program records for `run --trace`.
//!
//! `run` names a folder. Each client process appends records to a file there, as one line of JSON each, and `run` makes
//! one trace of them. Times are nanoseconds of the machine's monotonic clock.

use std::ops::Range;
use std::path::PathBuf;

use outboard_protocol::calls::PauseReason;
use serde::{Deserialize, Serialize};

/// The variable that names the folder of records.
pub const FOLDER_VARIABLE: &str = "OUTBOARD_TRACE_DIR";

/// Returns the folder of records, if this process runs under `run --trace`.
pub fn folder() -> Option<PathBuf> {
    std::env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

/// One line of a process's file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// The process that writes the file. This is the first line.
    Process {
        /// Its id.
        pid: u32,
        /// The name of its program.
        name: String,
    },
    /// A driver call that has given the GPU work, or has waited for a server.
    Call {
        /// The driver's function.
        name: String,
        /// The calling thread.
        thread: u32,
        /// The number that the call's work has too, if the call has any.
        correlation: Option<u32>,
        /// From the call to its return.
        span_ns: Range<u64>,
    },
    /// A thread has waited for a server.
    Wait {
        /// The thread.
        thread: u32,
        /// Whether the wait was for an answer, and not for room in a queue.
        is_round_trip: bool,
        /// When it waited.
        span_ns: Range<u64>,
    },
    /// The GPU has done some work.
    Work(Work),
    /// A session's work has stood still.
    Pause {
        /// The session's number in the process.
        session: usize,
        /// Why.
        reason: PauseReason,
        /// When.
        span_ns: Range<u64>,
    },
    /// A session has moved.
    Moved {
        /// The session's number in the process.
        session: usize,
        /// When the client heard of it.
        at_ns: u64,
    },
    /// Records are missing.
    Dropped {
        /// How many are missing in all so far.
        count: u64,
    },
}

/// What the GPU has done for one driver call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Work {
    /// What it was.
    pub kind: WorkKind,
    /// The program's number for the GPU.
    pub device: u32,
    /// A number for the context.
    pub context: u32,
    /// A number for the stream.
    pub stream: u32,
    /// The number of the driver call.
    pub correlation: u32,
    /// When the GPU did it.
    pub span_ns: Range<u64>,
}

/// The kinds of work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum WorkKind {
    /// A kernel.
    Kernel(Kernel),
    /// A copy. One that travels in pieces lasts from the first piece to the last.
    Copy {
        /// The source.
        from: MemoryKind,
        /// The destination.
        to: MemoryKind,
        /// The size.
        bytes: u64,
        /// Whether the call took a stream.
        is_async: bool,
    },
    /// A memset.
    Memset {
        /// The memory.
        to: MemoryKind,
        /// The value of each element.
        value: u32,
        /// The size.
        bytes: u64,
        /// Whether the call took a stream.
        is_async: bool,
    },
    /// A launch of a graph, as a whole.
    Graph {
        /// A number for the instance.
        instance: u32,
    },
}

/// One launch of a kernel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Kernel {
    /// The name in the code, which may be mangled.
    pub name: String,
    /// The number of blocks along each axis.
    pub grid: [u32; 3],
    /// The number of threads in a block, along each axis.
    pub block: [u32; 3],
    /// Each thread's registers.
    pub registers: u32,
    /// Each thread's local memory.
    pub local_bytes: u32,
    /// Each block's static shared memory.
    pub static_shared_bytes: u32,
    /// Each block's dynamic shared memory.
    pub dynamic_shared_bytes: u32,
}

/// The kinds of memory, as the program sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryKind {
    /// The program's ordinary memory.
    Pageable,
    /// Pinned or registered memory.
    Pinned,
    /// Managed memory.
    Managed,
    /// Device memory.
    Device,
    /// Device memory of another GPU than the stream's.
    Peer,
    /// An array.
    Array,
}
