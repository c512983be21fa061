//! The edge of the library: its exports, and the program's pointers.
//!
//! An export asks what NVIDIA's library asks: each pointer is null, or valid during the call for as much as the
//! call's documentation says. The export wraps each pointer, together with its length, in a type of `pointers` or
//! `getters`. Those types' methods are safe for every argument, so the `handlers` need no `unsafe`.

mod exports;
mod getters;
#[forbid(unsafe_code)]
mod guard;
#[forbid(unsafe_code)]
mod handlers;
mod pointers;
mod private_table;
#[path = "../../../client/src/sys/thread_exit.rs"]
mod thread_exit;
