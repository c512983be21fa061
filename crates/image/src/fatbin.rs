//! The fatbin container: a header, and then one entry for each form of the same code.

use std::borrow::Cow;
use std::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, transmute};

use crate::bounds::{ImageError, Source, range_of};
use crate::kind::{Kind, kind_of};
use crate::ptx::Version;
use crate::{compression, cubin};

const ENTRY_KIND_PTX: u16 = 1;
const ENTRY_KIND_CUBIN: u16 = 2;

const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
const FLAG_ARCHITECTURE_SPECIFIC: u64 = 0x10_0000;
const FLAG_FAMILY_SPECIFIC: u64 = 0x20_0000;

/// The start of a fatbin.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: U32,
    version: U16,
    header_bytes: U16,
    /// The length of all entries together.
    entries_bytes: U64,
}

impl Header {
    fn of(fatbin: &[u8]) -> Result<Header, ImageError> {
        let (header, _) = Header::read_from_prefix(fatbin).map_err(|_| ImageError::Truncated("header"))?;
        Ok(header)
    }

    /// Where the entries lie in the fatbin.
    fn entries_range(&self) -> Result<Range<usize>, ImageError> {
        if usize::from(self.header_bytes.get()) < size_of::<Header>() {
            return Err(ImageError::Malformed("header"));
        }
        range_of(self.header_bytes.get().into(), self.entries_bytes.get(), "length")
    }
}

/// The part of an entry's header that every entry has.
#[derive(Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct EntryHeader {
    kind: U16,
    unknown_1: U16,
    header_bytes: U32,
    /// The length of what follows the header, with padding.
    payload_bytes: U64,
    /// The length of the compressed data, without padding.
    compressed_bytes: U32,
    unknown_2: U32,
    minor_version: U16,
    major_version: U16,
    sm: U32,
    /// Where the entry holds the name of its source file.
    name_offset: U32,
    name_bytes: U32,
    flags: U64,
}

/// The longer header of a compressed entry.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct CompressedEntryHeader {
    common: EntryHeader,
    unknown: U64,
    decompressed_bytes: U64,
}

/// The form of the code in an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EntryKind {
    /// Machine code.
    Cubin,
    /// PTX text.
    Ptx,
    /// Link-time IR, Tile IR, and whatever comes later, with its number in the header.
    Other(u16),
}

/// One entry of a fatbin. Its header has been checked against its length.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// The form of the code.
    pub kind: EntryKind,
    /// The architecture that the code was built for.
    pub sm: u32,
    /// The version of the format; for PTX, that of the language.
    pub version: Version,
    header: &'a EntryHeader,
    /// The whole entry, with its header.
    bytes: &'a [u8],
}

impl<'a> Entry<'a> {
    /// Reads the entry at the start of `bytes`, and checks it. A cubin that is not compressed is checked too.
    fn parse(bytes: &'a [u8]) -> Result<Self, ImageError> {
        let (header, _) = EntryHeader::ref_from_prefix(bytes).map_err(|_| ImageError::Truncated("last entry"))?;
        let payload = range_of(header.header_bytes.get().into(), header.payload_bytes.get(), "entry length")?;
        let bytes = bytes.get(..payload.end).ok_or(ImageError::Truncated("last entry"))?;

        let name_end = u64::from(header.name_offset.get()) + u64::from(header.name_bytes.get());
        let is_consistent = payload.start >= size_of::<EntryHeader>()
            && header.compressed_bytes.get() as usize <= payload.len()
            && name_end <= bytes.len() as u64;
        if !is_consistent {
            return Err(ImageError::Malformed("entry header"));
        }

        let kind = match header.kind.get() {
            ENTRY_KIND_PTX => EntryKind::Ptx,
            ENTRY_KIND_CUBIN => EntryKind::Cubin,
            other => EntryKind::Other(other),
        };
        let version = Version { major: header.major_version.get().into(), minor: header.minor_version.get().into() };
        let entry = Entry { kind, sm: header.sm.get(), version, header, bytes };
        if kind == EntryKind::Cubin && !entry.is_compressed() && kind_of(entry.payload()) == Kind::Cubin {
            cubin::validate(entry.payload())?;
        }
        Ok(entry)
    }

    /// False only if a GPU of architecture `sm` can never run the entry.
    pub fn may_run_on(&self, sm: u32) -> bool {
        match self.kind {
            EntryKind::Cubin => cubin::runs_on(self.sm, sm),
            EntryKind::Ptx => self.sm <= sm,
            EntryKind::Other(_) => true,
        }
    }

    /// The letter after the architecture's number, as in `sm_90a`. Most entries have none.
    pub fn suffix(&self) -> &'static str {
        if self.has_flag(FLAG_ARCHITECTURE_SPECIFIC) {
            "a"
        } else if self.has_flag(FLAG_FAMILY_SPECIFIC) {
            "f"
        } else {
            ""
        }
    }

    /// Whether the payload is compressed, with LZ4 or Zstandard.
    pub fn is_compressed(&self) -> bool {
        self.has_flag(FLAG_LZ4) || self.has_flag(FLAG_ZSTD)
    }

    /// The entry's contents as they are stored, with padding.
    pub fn payload(&self) -> &'a [u8] {
        &self.bytes[self.header.header_bytes.get() as usize..]
    }

    /// The length of [`Entry::contents`], as the header claims it.
    pub fn unpacked_bytes(&self) -> usize {
        if !self.is_compressed() {
            return self.payload().len();
        }
        match CompressedEntryHeader::ref_from_prefix(self.bytes) {
            Ok((header, _)) => header.decompressed_bytes.get() as usize,
            Err(_) => 0,
        }
    }

    /// The cubin or the PTX text, decompressed, and perhaps with NULs after it.
    pub fn contents(&self) -> Result<Cow<'a, [u8]>, ImageError> {
        if !self.is_compressed() {
            return Ok(Cow::Borrowed(self.payload()));
        }
        let compressed = &self.payload()[..self.header.compressed_bytes.get() as usize];
        let len_bytes = range_of(0, self.unpacked_bytes() as u64, "compressed entry")?.end;
        let decompressed = if self.has_flag(FLAG_ZSTD) {
            compression::decompress_zstd(compressed, len_bytes)
        } else {
            compression::decompress_lz4(compressed, len_bytes)
        };
        decompressed.map(Cow::Owned).ok_or(ImageError::Malformed("compressed entry"))
    }

    fn has_flag(&self, flag: u64) -> bool {
        self.header.flags.get() & flag != 0
    }
}

/// The entries of a fatbin, each of them checked. Whatever follows the fatbin is ignored.
pub fn entries(fatbin: &[u8]) -> Result<Vec<Entry<'_>>, ImageError> {
    if kind_of(fatbin) != Kind::Fatbin {
        return Err(ImageError::WrongKind(kind_of(fatbin)));
    }
    let mut rest = fatbin.get(Header::of(fatbin)?.entries_range()?).ok_or(ImageError::Truncated("contents"))?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let entry = Entry::parse(rest)?;
        rest = &rest[entry.bytes.len()..];
        entries.push(entry);
    }
    Ok(entries)
}

/// The offset of each fatbin in `bytes`, which holds several in a row. Each is checked, and whatever follows the last
/// is ignored.
pub fn starts(bytes: &[u8]) -> Result<Vec<usize>, ImageError> {
    let mut starts = Vec::new();
    let mut rest = bytes;
    while kind_of(rest) == Kind::Fatbin
        && let Ok(header) = Header::of(rest)
    {
        entries(rest)?;
        starts.push(bytes.len() - rest.len());
        rest = &rest[header.entries_range()?.end..];
    }
    Ok(starts)
}

/// The length of the fatbin in `source`.
pub(crate) fn measure(source: &mut Source) -> Result<usize, ImageError> {
    let header: Header = transmute!(source.read_array::<{ size_of::<Header>() }>(0, "header")?);
    let len_bytes = header.entries_range()?.end;
    source.read_array::<1>(len_bytes - 1, "contents")?;
    Ok(len_bytes)
}

/// The fatbin with only the entries that may run on architecture `sm`, or the whole of it if there are none.
pub(crate) fn for_architecture(fatbin: &[u8], sm: u32) -> Result<Cow<'_, [u8]>, ImageError> {
    let all = entries(fatbin)?;
    let kept: Vec<&Entry> = all.iter().filter(|entry| entry.may_run_on(sm)).collect();
    if kept.is_empty() || kept.len() == all.len() {
        return Ok(Cow::Borrowed(fatbin));
    }
    let entries_bytes: usize = kept.iter().map(|entry| entry.bytes.len()).sum();
    let header = Header { entries_bytes: U64::new(entries_bytes as u64), ..Header::of(fatbin)? };
    let header_bytes = usize::from(header.header_bytes.get());

    let mut smaller = Vec::with_capacity(header_bytes + entries_bytes);
    smaller.extend_from_slice(header.as_bytes());
    smaller.extend_from_slice(&fatbin[size_of::<Header>()..header_bytes]);
    for entry in kept {
        smaller.extend_from_slice(entry.bytes);
    }
    Ok(Cow::Owned(smaller))
}
