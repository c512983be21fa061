//! Host memory that CUDA knows: pinned, registered and managed.
//!
//! On one host, pinned and small managed allocations are the same pages in client and worker. Other host memory starts
//! out of the GPU's reach: copies carry its bytes, and a kernel that touches it faults. Once a kernel may have been told
//! of such memory, the memory is *exposed*: the worker holds a *mirror* of it, and both ends send *patches* of what they
//! change. A mirror is in the server's host memory, or for a large allocation on the [`card`].

pub mod advice;
pub mod bounce;
pub mod callbacks;
pub mod card;
pub mod exposure;
pub mod graph_buffers;
pub mod mirrors;
pub mod network_memory;
pub mod pass;
pub mod patches;
pub mod peer_copy;
pub mod pinning;
pub mod pointer_filter;
pub mod regions;
mod shared_copy;
pub mod stored_pointers;
pub mod table;
pub mod upload_search;
