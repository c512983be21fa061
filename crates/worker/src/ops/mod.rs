//! What each request does, with one file for each subject of CUDA, named as in the client's `api` layer.
//!
//! A function here is called once its call has been admitted and the call's context is current. It takes the parts of
//! the worker that it needs, and returns the request's answer. One that answers even when it fails takes the
//! [`Answer`] instead.
//!
//! Memsets, and most calls on arrays and events, need no code of their own: `forwarded` makes them from the table of
//! calls.

mod answer;
pub mod array;
pub mod batching;
pub mod code;
pub mod context;
pub mod copy;
pub mod event;
pub mod forwarded;
pub mod graph;
pub mod greeting;
pub mod host_memory;
pub mod ipc;
pub mod launch;
pub mod linker;
pub mod memory;
pub mod stream;
pub mod tensor_map;
pub mod texture;
pub mod virtual_memory;

pub use answer::Answer;
