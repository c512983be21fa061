//! Says what code an image holds, for error messages.

use crate::fatbin::{self, Entry, EntryKind};
use crate::kind::{Kind, kind_of};
use crate::ptx::Version;
use crate::{cubin, ptx};

/// What the image holds, such as "sm_80, sm_86 and PTX 8.7 for compute_80".
pub fn describe(image: &[u8]) -> String {
    let Some(mut names) = names_of_contents(image) else { return "nothing that can be read as code".into() };
    names.dedup();
    match names.pop() {
        None => "no code".into(),
        Some(only) if names.is_empty() => only,
        Some(last) => format!("{} and {last}", names.join(", ")),
    }
}

fn names_of_contents(image: &[u8]) -> Option<Vec<String>> {
    match kind_of(image) {
        Kind::Wrapper => None,
        Kind::Cubin => {
            let sm = cubin::architecture(image).ok()?;
            Some(vec![format!("sm_{sm}")])
        }
        Kind::Ptx => {
            let header = ptx::header(image)?;
            Some(vec![name_of_ptx(header.version, header.sm)])
        }
        Kind::Fatbin => {
            let mut entries = fatbin::entries(image).ok()?;
            entries.sort_by_key(|entry| (entry.kind, entry.sm));
            Some(entries.iter().map(name_of_entry).collect())
        }
    }
}

fn name_of_entry(entry: &Entry) -> String {
    match entry.kind {
        EntryKind::Cubin => format!("sm_{}{}", entry.sm, entry.suffix()),
        EntryKind::Ptx => name_of_ptx(entry.version, entry.sm) + entry.suffix(),
        EntryKind::Other(_) => format!("intermediate code for compute_{}", entry.sm),
    }
}

fn name_of_ptx(Version { major, minor }: Version, sm: u32) -> String {
    format!("PTX {major}.{minor} for compute_{sm}")
}
