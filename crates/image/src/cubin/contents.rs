//! Cubins: ELF files of machine code, and what they say of their kernels and variables.

use std::collections::HashMap;
use std::ops::Range;

use crate::{ImageError, Kind, fetch, field, kind_of, reader, span};

pub(crate) const MAGIC: u32 = u32::from_le_bytes(*b"\x7fELF");
const MACHINE_CUDA: u64 = 190;
const HEADER_BYTES: usize = 64;
const SECTION_BYTES: usize = 64;
const SEGMENT_BYTES: usize = 56;
const SYMBOL_BYTES: usize = 24;
const SECTION_SYMBOLS: u32 = 2;
/// Section types with no bytes in the file: null, no-bits, and the global, local, shared and reserved shared
/// memory of relocatable code.
const SECTIONS_WITHOUT_BYTES: [u32; 6] = [0, 8, 0x7000_0007, 0x7000_0009, 0x7000_000A, 0x7000_0015];

/// Where a parameter lies in a kernel's block of parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    pub offset: usize,
    pub len_bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Kernel {
    pub name: String,
    pub params: Vec<Param>,
    pub shared_bytes: usize,
    /// The bound on threads in a block that the source gave.
    pub max_threads: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Global {
    pub name: String,
    pub len_bytes: usize,
    /// Empty for a variable that starts as zeros. Addresses in it are not relocated.
    pub initial: Vec<u8>,
    pub managed: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub kernels: Vec<Kernel>,
    pub globals: Vec<Global>,
    /// The PTX that it was compiled from, which a build with line information keeps.
    pub ptx: Option<String>,
}

struct Section {
    name_offset: u64,
    kind: u32,
    link: usize,
    len_bytes: u64,
    in_file: Range<usize>,
}

/// Whether machine code built for one architecture runs on a GPU of another.
pub fn runs_on(built_for: u32, gpu: u32) -> bool {
    built_for / 10 == gpu / 10 && built_for <= gpu
}

/// The architecture, 90 for 9.0.
pub fn architecture(cubin: &[u8]) -> Result<u32, ImageError> {
    let header = header(&mut reader(cubin))?;
    Ok(if header[8] >= 8 { header[49] } else { header[48] }.into())
}

fn header(read: &mut impl FnMut(usize, &mut [u8]) -> bool) -> Result<[u8; HEADER_BYTES], ImageError> {
    let header: [u8; HEADER_BYTES] = fetch(read, 0, "header")?;
    let is_cubin = kind_of(&header) == Kind::Cubin && header[4..6] == [2, 1] && field(&header, 18, 2) == MACHINE_CUDA;
    if is_cubin { Ok(header) } else { Err(ImageError::Malformed("header")) }
}

/// The sections, and the end of their table.
fn sections(read: &mut impl FnMut(usize, &mut [u8]) -> bool) -> Result<(Vec<Section>, usize), ImageError> {
    let header = header(read)?;
    let (offset, mut count) = (field(&header, 40, 8), field(&header, 60, 2));
    if offset == 0 || field(&header, 58, 2) != SECTION_BYTES as u64 {
        return Err(ImageError::Malformed("section table"));
    }
    if count == 0 {
        // A count too large for the header is kept in the first section.
        let first = span(offset, SECTION_BYTES as u64, "section table")?.start;
        count = field(&fetch::<SECTION_BYTES>(read, first, "section table")?, 32, 8);
    }
    let table = span(offset, count.saturating_mul(SECTION_BYTES as u64), "section table")?;
    let section = |at| {
        let record: [u8; SECTION_BYTES] = fetch(read, at, "section table")?;
        let (kind, len_bytes) = (field(&record, 4, 4) as u32, field(&record, 32, 8));
        let empty = len_bytes == 0 || SECTIONS_WITHOUT_BYTES.contains(&kind);
        let in_file = if empty { 0..0 } else { span(field(&record, 24, 8), len_bytes, "section")? };
        Ok(Section {
            name_offset: field(&record, 0, 4),
            kind,
            link: field(&record, 40, 4) as usize,
            len_bytes,
            in_file,
        })
    };
    Ok((table.clone().step_by(SECTION_BYTES).map(section).collect::<Result<_, _>>()?, table.end))
}

pub(crate) fn measure(read: &mut impl FnMut(usize, &mut [u8]) -> bool) -> Result<usize, ImageError> {
    let header = header(read)?;
    let (sections, table_end) = sections(read)?;
    let mut end = sections.iter().map(|section| section.in_file.end).fold(table_end.max(HEADER_BYTES), usize::max);
    let segments = field(&header, 56, 2);
    if segments > 0 {
        if field(&header, 54, 2) != SEGMENT_BYTES as u64 {
            return Err(ImageError::Malformed("program header table"));
        }
        let table = span(field(&header, 32, 8), segments * SEGMENT_BYTES as u64, "program header table")?;
        end = end.max(table.end);
        for at in table.step_by(SEGMENT_BYTES) {
            let record: [u8; SEGMENT_BYTES] = fetch(read, at, "program header table")?;
            if field(&record, 32, 8) > 0 {
                end = end.max(span(field(&record, 8, 8), field(&record, 32, 8), "segment")?.end);
            }
        }
    }
    Ok(end)
}

fn section_names<'a>(cubin: &'a [u8], sections: &[Section]) -> Result<Vec<&'a str>, ImageError> {
    let index = match field(cubin, 62, 2) {
        0xFFFF => sections.first().map_or(0, |first| first.link),
        index => index as usize,
    };
    let table = sections.get(index).ok_or(ImageError::Malformed("string table"))?;
    let table = cubin.get(table.in_file.clone()).ok_or(ImageError::Truncated("sections"))?;
    sections.iter().map(|section| string(table, section.name_offset)).collect()
}

/// The size of the sections that hold a cubin's global variables.
pub(crate) fn global_section_bytes(cubin: &[u8]) -> Result<u64, ImageError> {
    let (sections, _) = sections(&mut reader(cubin))?;
    let named = section_names(cubin, &sections)?.into_iter().zip(&sections);
    let global = named.filter(|(name, _)| name.starts_with(".nv.global"));
    Ok(global.map(|(_, section)| section.len_bytes).fold(0, u64::saturating_add))
}

/// The kernels and variables of a cubin.
pub fn contents(cubin: &[u8]) -> Result<Contents, ImageError> {
    const ENTRY: u8 = 0x10;
    const MANAGED: u8 = 0x04;
    let (sections, _) = sections(&mut reader(cubin))?;
    let bytes = |section: &Section| cubin.get(section.in_file.clone()).ok_or(ImageError::Truncated("sections"));
    let table = |index: usize| bytes(sections.get(index).ok_or(ImageError::Malformed("string table"))?);
    let names = section_names(cubin, &sections)?;
    let by_name: HashMap<&str, &Section> = names.iter().copied().zip(&sections).collect();

    // Each line ends in a NUL.
    let ptx = by_name.get(".nv_debug_ptx_txt").map(|section| bytes(section)).transpose()?;
    let ptx = ptx.map(|lines| String::from_utf8_lossy(lines).replace('\0', "\n"));
    let mut contents = Contents { ptx, ..Contents::default() };
    let Some(symbols) = sections.iter().find(|section| section.kind == SECTION_SYMBOLS) else { return Ok(contents) };
    let symbol_names = table(symbols.link)?;
    for symbol in bytes(symbols)?.chunks_exact(SYMBOL_BYTES) {
        let name = string(symbol_names, field(symbol, 0, 4))?;
        let (kind, other, home) = (symbol[4] & 0xF, symbol[5], field(symbol, 6, 2) as usize);
        let holds_variables = |name: &&str| name.starts_with(".nv.global") || *name == ".nv.constant3";
        if kind == 2 && other & ENTRY != 0 && home != 0 {
            let shared = by_name.get(format!(".nv.shared.{name}").as_str());
            let shared_bytes = shared.map_or(0, |section| section.len_bytes as usize);
            let mut kernel = Kernel { name: name.into(), shared_bytes, ..Kernel::default() };
            if let Some(info) = by_name.get(format!(".nv.info.{name}").as_str()) {
                read_info(bytes(info)?, &mut kernel)?;
            }
            contents.kernels.push(kernel);
        } else if matches!(kind, 1 | 13) && names.get(home).is_some_and(holds_variables) {
            let range = span(field(symbol, 8, 8), field(symbol, 16, 8), "variable")?;
            let initial = match bytes(&sections[home])? {
                [] => Vec::new(),
                data => data.get(range.clone()).ok_or(ImageError::Malformed("variable"))?.to_vec(),
            };
            let managed = other & MANAGED != 0;
            contents.globals.push(Global { name: name.into(), len_bytes: range.len(), initial, managed });
        }
    }
    Ok(contents)
}

fn string(table: &[u8], offset: u64) -> Result<&str, ImageError> {
    let text = table.get(offset as usize..).and_then(|rest| std::ffi::CStr::from_bytes_until_nul(rest).ok());
    text.and_then(|text| text.to_str().ok()).ok_or(ImageError::Malformed("name"))
}

/// Reads the records of a kernel's `.nv.info` section.
fn read_info(mut info: &[u8], kernel: &mut Kernel) -> Result<(), ImageError> {
    const BAD: ImageError = ImageError::Malformed("kernel description");
    let mut params = Vec::new();
    while let Some(head) = info.split_off(..4) {
        let data = if head[0] == 4 { info.split_off(..field(head, 2, 2) as usize).ok_or(BAD)? } else { &[] };
        match (head[1], data.len()) {
            (attribute @ (0x17 | 0x45), 12) => {
                let len_bytes = if attribute == 0x17 { field(data, 8, 4) >> 18 } else { field(data, 8, 2) } as usize;
                params.push((field(data, 4, 2), Param { offset: field(data, 6, 2) as usize, len_bytes }));
            }
            (0x05 | 0x10, 12) => {
                let threads = [0, 4, 8].map(|at| field(data, at, 4) as u32).into_iter().fold(1, u32::saturating_mul);
                kernel.max_threads = Some(threads);
            }
            _ => {}
        }
    }
    params.sort_by_key(|(index, _)| *index);
    if params.iter().zip(0..).any(|((index, _), expected)| *index != expected) {
        return Err(BAD);
    }
    kernel.params = params.into_iter().map(|(_, param)| param).collect();
    Ok(())
}
