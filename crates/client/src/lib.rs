//! The drop-in `libcuda.so.1`.
//!
//! The client answers what it can itself, queues what it cannot, and waits only where the program reads a result. It
//! lives in somebody else's process. So it never panics across the boundary, installs no signal handler, and connects
//! on first use.
//!
//! A module may import from its own layer and from those below it:
//!
//! | Layer | Owns |
//! |---|---|
//! | `ffi` | the exports, and turning the program's raw arguments into values |
//! | `profiler` | the stand-in for CUPTI: activity records and callbacks |
//! | `api` | the handlers of the calls, by CUDA subject |
//! | `client` | the root, which holds the parts below under one lock, and starting up |
//! | `objects` | contexts, streams, captures, events, code, arrays and graphs |
//! | `memory` | device memory: credit, heaps, pools, mappings and the memory of graphs |
//! | `hostmem` | pinned, registered and managed memory, and its mirrors |
//! | `queue` | sending calls in order, and waiting for them |
//! | `process` | what can be read without the lock: sessions, devices and each thread's context |
//! | `ordering` | what work is unfinished, and which waits can be skipped. It does no I/O |
//! | `transport` | the connection to each worker |
//! | `nccl`, `ranges`, `stats`, `threads` | small tools |
//! | `trace` | records of calls and of the GPU's work, for `run --trace` and for profilers |
//! | `sys` | the operating system and the program's own memory, behind safe types |
//! | `errors`, `status` | error codes, and the flags that every call checks |
//!
//! Only `ffi` and `sys` use `unsafe`, apart from the one block in `api::launch` that reads a kernel's parameters.
//!
//! # Parts and the lock
//!
//! A function that waits releases the lock meanwhile, so it cannot borrow a part for the whole call. It takes the held
//! lock instead, as `&mut impl HasPart`. That bound names the parts that the function can reach. Whatever the function
//! has looked up before a wait, it must look up again afterwards.

#![deny(unsafe_code)]
#![warn(missing_docs)]
#![allow(non_upper_case_globals, reason = "patterns name CUDA's constants")]
#![allow(clippy::too_many_arguments, reason = "handlers have the parameters of the driver's calls")]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod api;
mod client;
mod errors;
#[allow(unsafe_code)]
mod ffi;
mod hostmem;
mod memory;
mod nccl;
mod objects;
mod ordering;
mod process;
mod profiler;
mod queue;
mod ranges;
mod stats;
mod status;
#[allow(unsafe_code)]
mod sys;
mod threads;
mod trace;
mod transport;
