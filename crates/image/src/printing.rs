//! Tells code that cannot call `printf` from code that may.

use crate::fatbin::{self, Entry, EntryKind};
use crate::kind::{Kind, kind_of};
use crate::ptx;

/// What `printf` becomes in PTX, and the symbol that a cubin imports for it.
const PRINTF_SYMBOL: &[u8] = b"vprintf";

/// Whether the image's code may call `printf`.
///
/// The answer is false only if all of the image was searched. An image that decompresses to more than `most_bytes` is
/// not searched.
pub fn may_print(image: &[u8], most_bytes: usize) -> bool {
    let kind = kind_of(image);
    if kind == Kind::Fatbin {
        let Ok(entries) = fatbin::entries(image) else { return true };
        let total_bytes = entries.iter().map(Entry::unpacked_bytes).fold(0, usize::saturating_add);
        return total_bytes > most_bytes || entries.iter().any(entry_may_print);
    }
    // What is neither a cubin nor PTX text may be in a form that hides its names.
    let is_searchable = kind == Kind::Cubin || ptx::header(image).is_some();
    !is_searchable || image.len() > most_bytes || names_printf(image)
}

fn entry_may_print(entry: &Entry) -> bool {
    match entry.kind {
        EntryKind::Cubin | EntryKind::Ptx => entry.contents().map_or(true, |contents| names_printf(&contents)),
        EntryKind::Other(_) => true,
    }
}

fn names_printf(code: &[u8]) -> bool {
    memchr::memmem::find(code, PRINTF_SYMBOL).is_some()
}
