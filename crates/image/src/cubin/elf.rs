//! A cubin as an ELF file: its header, its length and its sections.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, SectionType};
use object::pod::{self, Pod};
use object::read::elf::{FileHeader as _, ProgramHeader as _, SectionHeader as _};

use crate::bounds::{ImageError, Source, range_of};

type FileHeader = elf::FileHeader64<LE>;
type ProgramHeader = elf::ProgramHeader64<LE>;
pub(super) type SectionHeader = elf::SectionHeader64<LE>;

/// The types of sections that have a size but no bytes in the file. NVIDIA's own are for the global, local, shared
/// and reserved shared memory of relocatable code.
const SECTIONS_WITHOUT_BYTES: [SectionType; 6] = [
    elf::SHT_NULL,
    elf::SHT_NOBITS,
    SectionType(0x7000_0007),
    SectionType(0x7000_0009),
    SectionType(0x7000_000A),
    SectionType(0x7000_0015),
];
/// From this version of the ABI on, the architecture is the second byte of the header's flags, and not the first.
const ABI_WITH_MOVED_ARCHITECTURE: u8 = 8;
/// How much of a table is read at once.
const READ_BYTES: usize = 4096;

/// The architecture that a cubin was built for.
pub fn architecture(cubin: &[u8]) -> Result<u32, ImageError> {
    let header = Source::with_slice(cubin, read_header)?;
    let [first, second, ..] = header.e_flags(LE).0.to_le_bytes();
    let sm = if header.e_ident.abi_version >= ABI_WITH_MOVED_ARCHITECTURE { second } else { first };
    Ok(sm.into())
}

/// Checks that everything a cubin's headers point to lies inside the slice.
pub(crate) fn validate(cubin: &[u8]) -> Result<(), ImageError> {
    Source::with_slice(cubin, measure)?;
    Ok(())
}

/// The length of the cubin in `source`. ELF does not record it, so it is the furthest end of any table, section or
/// segment.
pub(crate) fn measure(source: &mut Source) -> Result<usize, ImageError> {
    let header = read_header(source)?;
    let table = section_table_range(&header, source)?;
    let mut end = table.end.max(size_of::<FileHeader>());
    end = end.max(furthest_end(source, table, "section table", section_range)?);

    let segments = u64::from(header.e_phnum(LE));
    if segments > 0 {
        const PART: &str = "program header table";
        if usize::from(header.e_phentsize(LE)) != size_of::<ProgramHeader>() {
            return Err(ImageError::Malformed(PART));
        }
        let table = range_of(header.e_phoff(LE), segments * size_of::<ProgramHeader>() as u64, PART)?;
        end = end.max(table.end);
        end = end.max(furthest_end(source, table, PART, segment_range)?);
    }
    source.read_array::<1>(end - 1, "contents")?;
    Ok(end)
}

fn read_record<T: Pod>(source: &mut Source, offset: usize, part: &'static str) -> Result<T, ImageError> {
    // No record of ELF is longer than the file's header.
    let mut buffer = [0; size_of::<FileHeader>()];
    source.read(offset, &mut buffer[..size_of::<T>()], part)?;
    let (record, _) = pod::from_bytes(&buffer).map_err(|()| ImageError::Malformed(part))?;
    Ok(*record)
}

fn read_header(source: &mut Source) -> Result<FileHeader, ImageError> {
    let header: FileHeader = read_record(source, 0, "header")?;
    let is_cubin = header.e_ident.magic == elf::ELFMAG
        && header.is_class_64()
        && header.is_little_endian()
        && header.e_machine(LE) == elf::EM_CUDA;
    if is_cubin { Ok(header) } else { Err(ImageError::Malformed("header")) }
}

fn section_table_range(header: &FileHeader, source: &mut Source) -> Result<Range<usize>, ImageError> {
    const PART: &str = "section table";
    const RECORD_BYTES: u64 = size_of::<SectionHeader>() as u64;
    let offset = header.e_shoff(LE);
    if offset == 0 || u64::from(header.e_shentsize(LE)) != RECORD_BYTES {
        return Err(ImageError::Malformed(PART));
    }
    let mut count = u64::from(header.e_shnum(LE));
    if count == 0 {
        // A count that is too large for the header is kept as the size of the first section.
        let first: SectionHeader = read_record(source, range_of(offset, RECORD_BYTES, PART)?.start, PART)?;
        count = first.sh_size(LE);
    }
    range_of(offset, count.saturating_mul(RECORD_BYTES), PART)
}

/// The furthest end of the ranges that the records in `table` point to.
fn furthest_end<T: Pod>(
    source: &mut Source,
    table: Range<usize>,
    part: &'static str,
    range_in_file: impl Fn(&T) -> Result<Range<usize>, ImageError>,
) -> Result<usize, ImageError> {
    let mut buffer = [0; READ_BYTES];
    let step_bytes = READ_BYTES / size_of::<T>() * size_of::<T>();
    let mut end = 0;
    for offset in table.clone().step_by(step_bytes) {
        let bytes = &mut buffer[..step_bytes.min(table.end - offset)];
        source.read(offset, bytes, part)?;
        for record in pod::slice_from_all_bytes(bytes).map_err(|()| ImageError::Malformed(part))? {
            end = end.max(range_in_file(record)?.end);
        }
    }
    Ok(end)
}

fn section_range(section: &SectionHeader) -> Result<Range<usize>, ImageError> {
    if section.sh_size(LE) == 0 || SECTIONS_WITHOUT_BYTES.contains(&section.sh_type(LE)) {
        return Ok(0..0);
    }
    range_of(section.sh_offset(LE), section.sh_size(LE), "section")
}

fn segment_range(segment: &ProgramHeader) -> Result<Range<usize>, ImageError> {
    match segment.file_range(LE) {
        (_, 0) => Ok(0..0),
        (offset, len_bytes) => range_of(offset, len_bytes, "segment"),
    }
}

/// The sections of a cubin that is in memory.
pub(super) struct Sections<'a> {
    cubin: &'a [u8],
    pub headers: &'a [SectionHeader],
    /// The string table with the sections' names.
    pub names: &'a [u8],
}

impl<'a> Sections<'a> {
    pub fn of(cubin: &'a [u8]) -> Result<Self, ImageError> {
        let header = Source::with_slice(cubin, read_header)?;
        let headers = header.section_headers(LE, cubin).map_err(|_| ImageError::Malformed("section table"))?;
        let names_index = header.shstrndx(LE, cubin).map_err(|_| ImageError::Malformed("string table"))?;
        let unnamed = Self { cubin, headers, names: &[] };
        Ok(Self { names: unnamed.string_table(names_index)?, ..unnamed })
    }

    /// The bytes that `section` has in the file, which may be none.
    pub fn bytes(&self, section: &SectionHeader) -> Result<&'a [u8], ImageError> {
        self.cubin.get(section_range(section)?).ok_or(ImageError::Truncated("sections"))
    }

    /// The bytes of the section at `index`, which holds names.
    pub fn string_table(&self, index: u32) -> Result<&'a [u8], ImageError> {
        self.bytes(self.headers.get(index as usize).ok_or(ImageError::Malformed("string table"))?)
    }

    /// Whether the name of `section` starts with `prefix`. Reads no further than that, however long the name is.
    pub fn has_name_prefix(&self, section: &SectionHeader, prefix: &str) -> bool {
        self.names.get(section.sh_name(LE) as usize..).is_some_and(|name| name.starts_with(prefix.as_bytes()))
    }
}
