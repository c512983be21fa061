//! The handlers of the driver's calls, by CUDA subject. The table of calls names the handler of each call.
//!
//! A handler checks its arguments, takes the client's lock if it needs any part, and has the layers below do the work.

pub mod array;
pub mod code;
pub mod context;
pub mod copy;
pub mod device;
pub mod diagnostics;
pub mod error_text;
pub mod event;
pub mod graph;
pub mod host_function;
pub mod host_memory;
pub mod init;
pub mod ipc;
pub mod launch;
pub mod legacy_launch;
pub mod memory;
pub mod memset;
pub mod nccl_network;
pub mod occupancy;
pub mod outputs;
pub mod runtime;
pub mod stream;
pub mod stream_memory;
pub mod tensor_map;
pub mod texture;
pub mod texture_reference;
pub mod virtual_memory;
pub mod wait;
