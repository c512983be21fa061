//! Tells code that cannot call some of the driver's device functions from code that may, by searching it for their names.

use crate::bounds::ImageError;
use crate::fatbin::{self, Entry, EntryKind};
use crate::kind::{Kind, kind_of};
use crate::ptx;

/// What `printf` becomes in PTX, and the symbol that a cubin imports for it.
const PRINTF: &[&str] = &["vprintf"];
/// How the names of the device runtime's functions start, in PTX and in cubins, before and after linking.
const DEVICE_RUNTIME: &[&str] =
    &["__cudaCDP", "__cuda_syscall_cnp", "cudaLaunchDevice", "cudaGraph", "cudaGetCurrentGraphExec"];

/// Whether the image's code may call `printf`. The image may be several fatbins, to be linked.
///
/// The answer is false only if all of the image was searched. An image that decompresses to more than `most_bytes` is
/// not searched.
pub fn may_print(image: &[u8], most_bytes: usize) -> bool {
    if kind_of(image) != Kind::Fatbin {
        return image.len() > most_bytes || code_may_name(image, PRINTF);
    }
    let Ok(entries) = entries_of_all_fatbins(image) else { return true };
    let total_bytes = entries.iter().map(Entry::unpacked_bytes).fold(0, usize::saturating_add);
    total_bytes > most_bytes || entries.iter().any(|entry| entry_may_name(entry, PRINTF))
}

/// Whether the image's code may call CUDA's device runtime. The image may be several fatbins, to be linked.
///
/// The answer is false only if all of the image was searched.
pub fn may_use_device_runtime(image: &[u8]) -> bool {
    if kind_of(image) != Kind::Fatbin {
        return code_may_name(image, DEVICE_RUNTIME);
    }
    let Ok(entries) = entries_of_all_fatbins(image) else { return true };
    entries.iter().any(|entry| entry_may_name(entry, DEVICE_RUNTIME))
}

fn entries_of_all_fatbins(image: &[u8]) -> Result<Vec<Entry<'_>>, ImageError> {
    let mut entries = Vec::new();
    for start in fatbin::starts(image)? {
        entries.extend(fatbin::entries(&image[start..])?);
    }
    Ok(entries)
}

fn code_may_name(code: &[u8], names: &[&str]) -> bool {
    // What is neither a cubin nor PTX text may be in a form that hides its names.
    let is_searchable = kind_of(code) == Kind::Cubin || ptx::header(code).is_some();
    !is_searchable || contains_any(code, names)
}

fn entry_may_name(entry: &Entry, names: &[&str]) -> bool {
    match entry.kind {
        EntryKind::Cubin | EntryKind::Ptx => entry.contents().map_or(true, |contents| contains_any(&contents, names)),
        EntryKind::Other(_) => true,
    }
}

fn contains_any(code: &[u8], names: &[&str]) -> bool {
    names.iter().any(|name| memchr::memmem::find(code, name.as_bytes()).is_some())
}
