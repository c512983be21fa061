//! Reads the code images that programs hand to the driver. Malformed input is an error, never a panic.
#![forbid(unsafe_code)]

pub mod cubin;
pub mod fatbin;
mod printing;
pub mod ptx;
mod variables;

pub use fatbin::for_architecture;
pub use printing::may_print;
pub use variables::variable_bytes;

/// No image is longer than this. The largest seen, NCCL's, has 168 MiB.
pub const MAX_IMAGE_BYTES: usize = 4 << 30;

/// The first word of the wrapper of device-linked code. Its third points to a list of the fatbins that were linked,
/// which ends in a null.
pub const LINKED_WRAPPER: u64 = 2 << 32 | 0x4662_43B1;

/// What a load call's pointer leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The runtime's 24-byte record, which points to a fatbin.
    Wrapper,
    Fatbin,
    Cubin,
    Ptx,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    #[error("the code image ends inside its {0}; it was cut short, so build or copy it again")]
    Truncated(&'static str),
    #[error("the code image has a bad {0}; it is damaged, or is not CUDA code")]
    Malformed(&'static str),
    #[error("the code image is {0:?}, which cannot be used here")]
    WrongKind(Kind),
}

pub fn kind(first_four_bytes: [u8; 4]) -> Kind {
    match u32::from_le_bytes(first_four_bytes) {
        0x4662_43B1 => Kind::Wrapper,
        fatbin::MAGIC => Kind::Fatbin,
        cubin::MAGIC => Kind::Cubin,
        _ => Kind::Ptx,
    }
}

/// The kind of a whole image. One too short for a magic number can only be text.
pub fn kind_of(image: &[u8]) -> Kind {
    image.first_chunk().map_or(Kind::Ptx, |magic| kind(*magic))
}

/// The length of a fatbin or cubin. `read` fills a buffer from an offset, and returns false if it cannot.
///
/// Only headers, tables and the last byte are read.
pub fn measure(mut read: impl FnMut(usize, &mut [u8]) -> bool) -> Result<usize, ImageError> {
    let len = match kind(fetch(&mut read, 0, "magic number")?) {
        Kind::Fatbin => fatbin::extent(&fetch::<16>(&mut read, 0, "header")?)?.end,
        Kind::Cubin => cubin::measure(&mut read)?,
        other => return Err(ImageError::WrongKind(other)),
    };
    fetch::<1>(&mut read, len - 1, "contents")?;
    Ok(len)
}

/// Checks that everything the image's headers point to lies inside the slice, so that a driver given only a
/// pointer does not read past it.
pub fn validate(image: &[u8]) -> Result<(), ImageError> {
    match kind_of(image) {
        Kind::Wrapper => Err(ImageError::WrongKind(Kind::Wrapper)),
        Kind::Fatbin => fatbin::entries(image).map(drop),
        Kind::Cubin => measure(reader(image)).map(drop),
        Kind::Ptx if image.last() == Some(&0) => Ok(()),
        Kind::Ptx => Err(ImageError::Truncated("text")),
    }
}

/// What the image holds, such as "sm_80, sm_86 and PTX 8.7 for compute_80".
pub fn describe(image: &[u8]) -> String {
    let for_ptx = |(major, minor): (u32, u32), sm: u32| format!("PTX {major}.{minor} for compute_{sm}");
    let parts = match kind_of(image) {
        Kind::Wrapper => None,
        Kind::Cubin => cubin::architecture(image).ok().map(|sm| vec![format!("sm_{sm}")]),
        Kind::Ptx => ptx::header(image).map(|header| vec![for_ptx(header.version, header.sm)]),
        Kind::Fatbin => fatbin::entries(image).ok().map(|mut entries| {
            entries.sort_by_key(|entry| (entry.kind, entry.sm));
            let name = |entry: &fatbin::Entry| match entry.kind {
                fatbin::EntryKind::Cubin => format!("sm_{}{}", entry.sm, entry.suffix()),
                fatbin::EntryKind::Ptx => for_ptx(entry.version, entry.sm) + entry.suffix(),
                fatbin::EntryKind::Other(_) => format!("intermediate code for compute_{}", entry.sm),
            };
            entries.iter().map(name).collect()
        }),
    };
    let Some(mut parts) = parts else { return "nothing that can be read as code".into() };
    parts.dedup();
    match parts.pop() {
        None => "no code".into(),
        Some(last) if parts.is_empty() => last,
        Some(last) => format!("{} and {last}", parts.join(", ")),
    }
}

fn reader(image: &[u8]) -> impl FnMut(usize, &mut [u8]) -> bool {
    |offset, buffer| {
        let bytes = image.get(offset..).and_then(|rest| rest.get(..buffer.len()));
        bytes.map(|bytes| buffer.copy_from_slice(bytes)).is_some()
    }
}

fn fetch<const N: usize>(
    read: &mut impl FnMut(usize, &mut [u8]) -> bool,
    offset: usize,
    what: &'static str,
) -> Result<[u8; N], ImageError> {
    let mut bytes = [0; N];
    if read(offset, &mut bytes) { Ok(bytes) } else { Err(ImageError::Truncated(what)) }
}

/// A little-endian field of a record whose length the caller has checked.
fn field(record: &[u8], offset: usize, len: usize) -> u64 {
    record.iter().skip(offset).take(len).rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// The range of `len` bytes at `offset`, if an image can be that long.
fn span(offset: u64, len: u64, what: &'static str) -> Result<std::ops::Range<usize>, ImageError> {
    let end = offset.checked_add(len).filter(|&end| end <= MAX_IMAGE_BYTES as u64);
    Ok(offset as usize..end.ok_or(ImageError::Malformed(what))? as usize)
}
