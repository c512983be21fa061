//! Tells code whose kernels may launch kernels or control graphs from code whose kernels cannot.

use crate::bounds::ImageError;
use crate::fatbin::{self, EntryKind};
use crate::kind::{Kind, kind_of};
use crate::ptx;

/// How the names of the device runtime's functions start, in PTX and in cubins, before and after linking.
const SYMBOL_PREFIXES: [&str; 5] =
    ["__cudaCDP", "__cuda_syscall_cnp", "cudaLaunchDevice", "cudaGraph", "cudaGetCurrentGraphExec"];

/// Whether the image's code may call CUDA's device runtime. The image may be several fatbins, to be linked.
///
/// The answer is false only if all of the image was searched.
pub fn may_use_device_runtime(image: &[u8]) -> bool {
    match kind_of(image) {
        Kind::Fatbin => search_fatbins(image).unwrap_or(true),
        kind => (kind != Kind::Cubin && ptx::header(image).is_none()) || names_device_runtime(image),
    }
}

fn search_fatbins(image: &[u8]) -> Result<bool, ImageError> {
    for start in fatbin::starts(image)? {
        for entry in fatbin::entries(&image[start..])? {
            if matches!(entry.kind, EntryKind::Other(_)) || names_device_runtime(&entry.contents()?) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn names_device_runtime(code: &[u8]) -> bool {
    SYMBOL_PREFIXES.iter().any(|prefix| memchr::memmem::find(code, prefix.as_bytes()).is_some())
}
