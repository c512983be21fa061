//! Host memory that CUDA knows: pinned, registered and managed.
//!
//! On one host, allocated memory is the same pages in client and worker. Any other host memory starts out of the GPU's
//! reach: copies carry its bytes, and a kernel that touches it faults. Once a kernel may have been told of such memory,
//! the memory is *exposed*: the worker holds a *mirror* of it, and both ends send *patches* of what they change.

pub mod bounce;
pub mod callbacks;
pub mod exposure;
pub mod graph_buffers;
pub mod mirrors;
pub mod patches;
pub mod pinning;
pub mod pointer_filter;
pub mod regions;
pub mod stored_pointers;
pub mod upload_search;
