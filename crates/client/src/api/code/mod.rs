//! The calls on code: modules, libraries, linkers, kernels and functions.

pub mod attributes;
pub mod function;
pub mod library;
pub mod linker;
pub mod module;
mod shared;
