//! The operating system and the program's own memory, behind safe types.
//!
//! What only the program can promise, such as that an address is valid, is promised once: to the `unsafe` constructor
//! of a type here. The layers above then use that type in safe code.

pub mod addresses;
pub mod child_copies;
pub mod compiler_options;
pub mod functions;
pub mod kernel_params;
pub mod loader;
pub mod os;
pub mod page_file;
mod pagemap;
pub mod pages;
pub mod paging;
pub mod pointer;
pub mod profiler_hooks;
pub mod published;
pub mod rows;
mod thread_exit;
pub mod write_watch;
