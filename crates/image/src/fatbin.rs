//! The fatbin container: a header, then one entry for each form of the same code.

use std::borrow::Cow;
use std::ops::Range;

use crate::{ImageError, Kind, field, kind_of, span};

pub(crate) const MAGIC: u32 = 0xBA55_ED50;
const HEADER_BYTES: usize = 16;
const ENTRY_HEADER_BYTES: usize = 48;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
const FLAG_ARCHITECTURE_SPECIFIC: u64 = 0x10_0000;
const FLAG_FAMILY_SPECIFIC: u64 = 0x20_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EntryKind {
    Cubin,
    Ptx,
    /// Link-time IR, Tile IR, and whatever comes later.
    Other(u16),
}

#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub kind: EntryKind,
    /// The architecture, 90 for 9.0.
    pub sm: u32,
    /// The format's version, major first; for PTX, that of the language.
    pub version: (u32, u32),
    flags: u64,
    header_bytes: usize,
    bytes: &'a [u8],
}

impl<'a> Entry<'a> {
    /// False only if a GPU of this architecture can never run the entry.
    pub fn may_run_on(&self, sm: u32) -> bool {
        match self.kind {
            EntryKind::Cubin => crate::cubin::runs_on(self.sm, sm),
            EntryKind::Ptx => self.sm <= sm,
            EntryKind::Other(_) => true,
        }
    }

    /// The letter after the architecture's number, as in `sm_90a`.
    pub fn suffix(&self) -> &'static str {
        match (self.flags & FLAG_ARCHITECTURE_SPECIFIC, self.flags & FLAG_FAMILY_SPECIFIC) {
            (0, 0) => "",
            (0, _) => "f",
            _ => "a",
        }
    }

    pub fn is_compressed(&self) -> bool {
        self.flags & (FLAG_LZ4 | FLAG_ZSTD) != 0
    }

    /// The entry's contents as stored, with padding.
    pub fn payload(&self) -> &'a [u8] {
        &self.bytes[self.header_bytes..]
    }

    pub fn unpacked_bytes(&self) -> usize {
        if self.is_compressed() { field(self.bytes, 56, 8) as usize } else { self.payload().len() }
    }

    /// The cubin or the PTX text, perhaps with NULs after it.
    pub fn contents(&self) -> Result<Cow<'a, [u8]>, ImageError> {
        use std::io::Read;

        if !self.is_compressed() {
            return Ok(Cow::Borrowed(self.payload()));
        }
        let bad = ImageError::Malformed("compressed entry");
        let packed = self.payload().get(..field(self.bytes, 16, 4) as usize).ok_or(bad.clone())?;
        let len = span(0, self.unpacked_bytes() as u64, "compressed entry")?.end;
        let plain = if self.flags & FLAG_ZSTD != 0 {
            let mut plain = Vec::new();
            let decoder = ruzstd::decoding::StreamingDecoder::new(packed).map_err(|_| bad.clone())?;
            decoder.take(len as u64 + 1).read_to_end(&mut plain).ok().map(|_| plain)
        } else {
            // LZ4 expands by at most 255 times, so a false length cannot claim much memory.
            (len / 256 <= packed.len()).then(|| lz4_flex::block::decompress(packed, len).ok()).flatten()
        };
        plain.filter(|plain| plain.len() == len).map(Cow::Owned).ok_or(bad)
    }
}

/// Where the entries lie, by the fatbin's header.
pub(crate) fn extent(header: &[u8; HEADER_BYTES]) -> Result<Range<usize>, ImageError> {
    let header_bytes = field(header, 6, 2);
    if header_bytes < HEADER_BYTES as u64 {
        return Err(ImageError::Malformed("header"));
    }
    span(header_bytes, field(header, 8, 8), "length")
}

pub fn entries(fatbin: &[u8]) -> Result<Vec<Entry<'_>>, ImageError> {
    if kind_of(fatbin) != Kind::Fatbin {
        return Err(ImageError::WrongKind(kind_of(fatbin)));
    }
    let header = fatbin.first_chunk().ok_or(ImageError::Truncated("header"))?;
    let mut rest = fatbin.get(extent(header)?).ok_or(ImageError::Truncated("contents"))?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let header = rest.get(..ENTRY_HEADER_BYTES).ok_or(ImageError::Truncated("last entry"))?;
        let (header_bytes, payload_bytes) = (field(header, 4, 4), field(header, 8, 8));
        let end = span(header_bytes, payload_bytes, "entry length")?.end;
        let (bytes, after) = rest.split_at_checked(end).ok_or(ImageError::Truncated("last entry"))?;
        let entry = Entry {
            kind: match field(header, 0, 2) as u16 {
                1 => EntryKind::Ptx,
                2 => EntryKind::Cubin,
                other => EntryKind::Other(other),
            },
            sm: field(header, 28, 4) as u32,
            version: (field(header, 26, 2) as u32, field(header, 24, 2) as u32),
            flags: field(header, 40, 8),
            header_bytes: header_bytes as usize,
            bytes,
        };
        let name_end = field(header, 32, 4) + field(header, 36, 4);
        if entry.header_bytes < ENTRY_HEADER_BYTES || field(header, 16, 4) > payload_bytes || name_end > end as u64 {
            return Err(ImageError::Malformed("entry header"));
        }
        if entry.kind == EntryKind::Cubin && !entry.is_compressed() && kind_of(entry.payload()) == Kind::Cubin {
            crate::validate(entry.payload())?;
        }
        entries.push(entry);
        rest = after;
    }
    Ok(entries)
}

/// Where each of some fatbins in a row starts. Each is checked, and whatever follows the last is ignored.
pub fn starts(mut row: &[u8]) -> Result<Vec<usize>, ImageError> {
    let (mut starts, len) = (Vec::new(), row.len());
    while let Some(header) = row.first_chunk().filter(|_| kind_of(row) == Kind::Fatbin) {
        entries(row)?;
        starts.push(len - row.len());
        row = &row[extent(header)?.end..];
    }
    Ok(starts)
}

/// The fatbin less the entries that a GPU of architecture `sm` (90 for 9.0) can never use.
///
/// An image that is no fatbin, or of which nothing would be left, is returned whole, so that the driver judges it.
pub fn for_architecture(fatbin: &[u8], sm: u32) -> Result<Cow<'_, [u8]>, ImageError> {
    let Some(header) = fatbin.first_chunk().filter(|_| kind_of(fatbin) == Kind::Fatbin) else {
        return crate::validate(fatbin).map(|()| Cow::Borrowed(fatbin));
    };
    let all = entries(fatbin)?;
    let kept: Vec<&[u8]> = all.iter().filter(|entry| entry.may_run_on(sm)).map(|entry| entry.bytes).collect();
    if kept.is_empty() || kept.len() == all.len() {
        return Ok(Cow::Borrowed(fatbin));
    }
    let body_bytes: usize = kept.iter().map(|bytes| bytes.len()).sum();
    let mut slim = fatbin[..extent(header)?.start].to_vec();
    slim[8..16].copy_from_slice(&(body_bytes as u64).to_le_bytes());
    slim.reserve_exact(body_bytes);
    kept.iter().for_each(|bytes| slim.extend_from_slice(bytes));
    Ok(Cow::Owned(slim))
}
