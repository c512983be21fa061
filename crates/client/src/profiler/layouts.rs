//! The bytes of activity records.
//!
//! Each release of CUPTI adds fields to the end of a record. So a record here has the fields that all releases since
//! CUDA 11 begin with, and then zeros up to a size that leaves room for the others.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::ops::Range;

use outboard_pool::trace::{Kernel, MemoryKind, Work, WorkKind};
use parking_lot::Mutex;
use zerocopy::{Immutable, IntoBytes};

/// The kind of a copy's record.
pub const MEMCPY: u32 = 1;
/// The kind of a memset's record.
pub const MEMSET: u32 = 2;
/// The kind of a kernel's record, for a profiler that would have kernels run one at a time.
pub const KERNEL: u32 = 3;
/// The kind of a driver call's record.
pub const DRIVER: u32 = 4;
/// The usual kind of a kernel's record.
pub const CONCURRENT_KERNEL: u32 = 10;
/// The kind of the record that ties a profiler's own id to a call.
pub const EXTERNAL_CORRELATION: u32 = 39;

/// What a graph is called, whose kernels have no records of their own.
const GRAPH_NAME: &str = "CUDA graph";

/// Returns how much of a buffer a record of some kind takes.
pub fn size_bytes(kind: u32) -> Option<usize> {
    match kind {
        KERNEL | CONCURRENT_KERNEL => Some(320),
        MEMCPY | MEMSET => Some(160),
        DRIVER => Some(size_of::<CallRecord>()),
        EXTERNAL_CORRELATION => Some(size_of::<ExternalIdRecord>()),
        _ => None,
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct KernelRecord {
    kind: u32,
    cache_settings: [u8; 2],
    registers: u16,
    partitioned_cache: [u32; 2],
    start: u64,
    end: u64,
    completed: u64,
    device: u32,
    context: u32,
    stream: u32,
    grid: [u32; 3],
    block: [u32; 3],
    static_shared_bytes: u32,
    dynamic_shared_bytes: u32,
    local_bytes: u32,
    total_local_bytes: u32,
    correlation: u32,
    grid_id: u64,
    name: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct CopyRecord {
    kind: u32,
    direction: u8,
    from: u8,
    to: u8,
    is_async: u8,
    common: TransferFields,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct MemsetRecord {
    kind: u32,
    value: u32,
    common: TransferFields,
    is_async: u16,
    to: u16,
    padding: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct TransferFields {
    bytes: u64,
    start: u64,
    end: u64,
    device: u32,
    context: u32,
    stream: u32,
    correlation: u32,
}

/// The record of a driver call.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct CallRecord {
    /// [`DRIVER`].
    pub kind: u32,
    /// CUPTI's number for the function.
    pub callback_id: u32,
    /// When the call began.
    pub start: u64,
    /// When it returned.
    pub end: u64,
    /// The calling process.
    pub process: u32,
    /// The calling thread.
    pub thread: u32,
    /// The number of the call.
    pub correlation: u32,
    /// What the call returned.
    pub result: u32,
}

/// The record that ties a profiler's own id to a call. It comes before the call's other records.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct ExternalIdRecord {
    /// [`EXTERNAL_CORRELATION`].
    pub kind: u32,
    /// The kind of the id.
    pub id_kind: u32,
    /// The id.
    pub id: u64,
    /// The number of the call.
    pub correlation: u32,
    /// Zero.
    pub reserved: u32,
}

/// Returns the record of some work that took `span` on the profiler's clock. A kernel's is of `kernel_kind`.
pub fn of_work(work: &Work, span: Range<u64>, kernel_kind: u32) -> Vec<u8> {
    let &Work { device, context, stream, correlation, .. } = work;
    let Range { start, end } = span;
    let common = |bytes| TransferFields { bytes, start, end, device, context, stream, correlation };
    let of_kernel = |kernel: &Kernel| {
        let record = KernelRecord {
            kind: kernel_kind,
            cache_settings: [0; 2],
            registers: kernel.registers as u16,
            partitioned_cache: [0; 2],
            start,
            end,
            completed: end,
            device,
            context,
            stream,
            grid: kernel.grid,
            block: kernel.block,
            static_shared_bytes: kernel.static_shared_bytes,
            dynamic_shared_bytes: kernel.dynamic_shared_bytes,
            local_bytes: kernel.local_bytes,
            total_local_bytes: 0,
            correlation,
            grid_id: correlation.into(),
            name: lasting(&kernel.name).as_ptr() as u64,
        };
        padded(kernel_kind, record.as_bytes())
    };
    match work.kind {
        WorkKind::Kernel(ref kernel) => of_kernel(kernel),
        // Profilers divide by a block's size.
        WorkKind::Graph { .. } => {
            of_kernel(&Kernel { name: GRAPH_NAME.into(), grid: [1; 3], block: [1; 3], ..Kernel::default() })
        }
        WorkKind::Copy { from, to, bytes, is_async } => {
            let direction = direction(from, to);
            let [from, to] = [from, to].map(memory_code);
            let record =
                CopyRecord { kind: MEMCPY, direction, from, to, is_async: is_async.into(), common: common(bytes) };
            padded(MEMCPY, record.as_bytes())
        }
        WorkKind::Memset { to, value, bytes, is_async } => {
            let to = memory_code(to).into();
            let record =
                MemsetRecord { kind: MEMSET, value, common: common(bytes), is_async: is_async.into(), to, padding: 0 };
            padded(MEMSET, record.as_bytes())
        }
    }
}

fn padded(kind: u32, fields: &[u8]) -> Vec<u8> {
    let mut bytes = fields.to_vec();
    bytes.resize(size_bytes(kind).unwrap_or(fields.len()), 0);
    bytes
}

/// Returns a copy of a name that stays where it is, since a profiler may read it after the code has been unloaded.
pub fn lasting(name: &str) -> &'static CStr {
    static NAMES: Mutex<BTreeSet<&CStr>> = Mutex::new(BTreeSet::new());
    let name = CString::new(name).unwrap_or_default();
    let mut names = NAMES.lock();
    if let Some(known) = names.get(name.as_c_str()) {
        return known;
    }
    let name = Box::leak(name.into_boxed_c_str());
    names.insert(name);
    name
}

/// Returns a `CUpti_ActivityMemoryKind`.
fn memory_code(kind: MemoryKind) -> u8 {
    match kind {
        MemoryKind::Pageable => 1,
        MemoryKind::Pinned => 2,
        MemoryKind::Device | MemoryKind::Peer => 3,
        MemoryKind::Array => 4,
        MemoryKind::Managed => 5,
    }
}

/// Returns a `CUpti_ActivityMemcpyKind`.
fn direction(from: MemoryKind, to: MemoryKind) -> u8 {
    use MemoryKind::*;
    match (from, to) {
        (Pageable | Pinned, Pageable | Pinned) => 9,
        (Pageable | Pinned, Array) => 3,
        (Pageable | Pinned, _) => 1,
        (Array, Pageable | Pinned) => 4,
        (_, Pageable | Pinned) => 2,
        (Array, Array) => 5,
        (Array, _) => 6,
        (_, Array) => 7,
        (Peer, _) | (_, Peer) => 10,
        (Device | Managed, Device | Managed) => 8,
    }
}
