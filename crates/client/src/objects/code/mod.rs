//! Code and its kernels.
//!
//! A module or a library is a `Code`. Each name in it is a `Kernel`, which becomes a `Function` in each context that
//! uses it. The worker knows only code and functions, so what is set on a kernel is set on each of its functions.

pub mod code_table;
pub mod image;
pub mod loading;
pub mod resolving;
