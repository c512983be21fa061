//! Cubins: 64-bit ELF files of machine code, and what they say of their kernels and variables.

mod contents;
mod elf;
mod kernel;

pub(crate) use contents::global_section_bytes;
pub use contents::{Contents, Global, contents};
pub use elf::architecture;
pub(crate) use elf::{measure, validate};
pub use kernel::{Kernel, Param};

/// Whether machine code that was built for one architecture runs on a GPU of another: the major version must be the
/// same, and the GPU's minor version no lower.
pub fn runs_on(built_for: u32, gpu: u32) -> bool {
    built_for / 10 == gpu / 10 && built_for <= gpu
}
