//! Reads the code images that programs hand to the driver: fatbins, cubins and PTX.
//!
//! Malformed input is an error and never a panic. The time taken is linear in the size of the image, or of what it
//! decompresses to. An architecture is written as a number, 90 for compute capability 9.0.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod bounds;
mod compression;
pub mod cubin;
mod describe;
pub mod fatbin;
mod imports;
mod kind;
mod length;
pub mod ptx;
mod variables;

pub use bounds::{ImageError, MAX_IMAGE_BYTES};
pub use describe::describe;
pub use imports::{may_print, may_use_device_runtime};
pub use kind::{Kind, LINKED_WRAPPER, kind, kind_of};
pub use length::{for_architecture, measure, validate};
pub use variables::{Symbols, symbols, variable_bytes};
