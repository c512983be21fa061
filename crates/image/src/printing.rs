//! Tells code that cannot call `printf` from code that may.

use crate::fatbin::{self, Entry, EntryKind};
use crate::{Kind, kind_of};

/// What `printf` becomes in PTX, and the symbol that a cubin imports for it.
const SYMBOL: &[u8] = b"vprintf";

/// False only if all of the image was searched. One that unpacks to more than `most_bytes` is not.
pub fn may_print(image: &[u8], most_bytes: usize) -> bool {
    let names_it = |bytes: &[u8]| bytes.windows(SYMBOL.len()).any(|window| window == SYMBOL);
    if kind_of(image) != Kind::Fatbin {
        // What is neither a cubin nor PTX text may be in a form that hides its names.
        let plain = kind_of(image) == Kind::Cubin || crate::ptx::header(image).is_some();
        return !plain || image.len() > most_bytes || names_it(image);
    }
    let Ok(entries) = fatbin::entries(image) else { return true };
    let prints = |entry: &Entry| {
        matches!(entry.kind, EntryKind::Other(_)) || entry.contents().map_or(true, |contents| names_it(&contents))
    };
    entries.iter().map(Entry::unpacked_bytes).fold(0, usize::saturating_add) > most_bytes || entries.iter().any(prints)
}
