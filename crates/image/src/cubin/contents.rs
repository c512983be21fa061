//! The kernels and variables of a cubin, from its sections and its symbols.

use std::collections::HashMap;

use object::LittleEndian as LE;
use object::elf::{self, SymbolType};
use object::pod;
use object::read::StringTable;
use object::read::elf::{SectionHeader as _, Sym as _};

use super::elf::{SectionHeader, Sections};
use super::kernel::Kernel;
use crate::bounds::{ImageError, range_of};

type Symbol = elf::Sym64<LE>;

/// The start of the names of the sections with `__device__` variables, initialised or not.
const GLOBAL_SECTIONS: &str = ".nv.global";
/// The section with `__constant__` variables.
const CONSTANT_SECTION: &str = ".nv.constant3";
/// The section with the PTX of a build with line information. Each line ends in a NUL.
const PTX_SECTION: &str = ".nv_debug_ptx_txt";

/// NVIDIA's type for the symbols of variables in relocatable code.
const SYMBOL_CUDA_OBJECT: SymbolType = SymbolType(13);
// NVIDIA's flags in a symbol's `st_other`.
const FLAG_MANAGED: u8 = 0x04;
const FLAG_KERNEL: u8 = 0x10;

/// How many times its own length may be read from a cubin. Real cubins need it about once.
const READ_BUDGET_FACTOR: usize = 16;

/// A `__device__`, `__constant__` or `__managed__` variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Global {
    /// The name of its symbol.
    pub name: String,
    /// Its size.
    pub len_bytes: usize,
    /// Its initial value, in which addresses are not relocated. Empty for a variable that starts as zeros.
    pub initial: Vec<u8>,
    /// Whether it is `__managed__`.
    pub managed: bool,
}

/// What a cubin defines.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// The kernels, in the order of their symbols.
    pub kernels: Vec<Kernel>,
    /// The variables, in the order of their symbols.
    pub globals: Vec<Global>,
    /// The names of the symbols that it uses and does not define.
    pub imports: Vec<String>,
    /// Whether it has device functions that are loaded apart from any kernel, as relocatable code has.
    pub has_separate_functions: bool,
    /// The PTX that the cubin was compiled from, which a build with line information keeps.
    pub ptx: Option<String>,
}

/// The size of the sections that hold a cubin's `__device__` variables.
pub(crate) fn global_section_bytes(cubin: &[u8]) -> Result<u64, ImageError> {
    let sections = Sections::of(cubin)?;
    let global = sections.headers.iter().filter(|section| sections.has_name_prefix(section, GLOBAL_SECTIONS));
    Ok(global.map(|section| section.sh_size(LE)).fold(0, u64::saturating_add))
}

/// The kernels and variables of a cubin.
pub fn contents(cubin: &[u8]) -> Result<Contents, ImageError> {
    let mut reader = Reader::new(cubin)?;
    let mut contents = Contents::default();
    if let Some(section) = reader.by_name.get(PTX_SECTION) {
        contents.ptx = Some(String::from_utf8_lossy(reader.sections.bytes(section)?).replace('\0', "\n"));
    }

    let headers = reader.sections.headers;
    let Some(table) = headers.iter().find(|section| section.sh_type(LE) == elf::SHT_SYMTAB) else {
        return Ok(contents);
    };
    let symbol_names = reader.sections.string_table(table.sh_link(LE))?;
    let table = reader.sections.bytes(table)?;
    let (symbols, _) = pod::slice_from_bytes::<Symbol>(table, table.len() / size_of::<Symbol>())
        .map_err(|()| ImageError::Malformed("symbol table"))?;
    for symbol in symbols {
        let name = reader.budget.read_name(symbol_names, symbol.st_name(LE))?;
        if is_kernel(symbol) {
            contents.kernels.push(reader.read_kernel(name)?);
        } else if let Some(section) = reader.section_of_variable(symbol) {
            contents.globals.push(reader.read_variable(name, symbol, section)?);
        } else if symbol.is_undefined(LE) && !name.is_empty() {
            contents.imports.push(name.into());
        } else if symbol.st_type() == elf::STT_FUNC {
            contents.has_separate_functions |= reader.by_name.contains_key(format!(".text.{name}").as_str());
        }
    }
    Ok(contents)
}

fn is_kernel(symbol: &Symbol) -> bool {
    symbol.st_type() == elf::STT_FUNC && symbol.st_other().0 & FLAG_KERNEL != 0 && !symbol.is_undefined(LE)
}

/// A cubin with its sections' names.
struct Reader<'a> {
    sections: Sections<'a>,
    /// The name of each section, by its index.
    names: Vec<&'a str>,
    by_name: HashMap<&'a str, &'a SectionHeader>,
    budget: Budget,
}

impl<'a> Reader<'a> {
    fn new(cubin: &'a [u8]) -> Result<Self, ImageError> {
        let sections = Sections::of(cubin)?;
        let mut budget = Budget { left_bytes: cubin.len().saturating_mul(READ_BUDGET_FACTOR) };
        let mut names = Vec::new();
        for section in sections.headers {
            names.push(budget.read_name(sections.names, section.sh_name(LE))?);
        }
        let by_name = names.iter().copied().zip(sections.headers).collect();
        Ok(Self { sections, names, by_name, budget })
    }

    fn read_kernel(&mut self, name: &str) -> Result<Kernel, ImageError> {
        let mut kernel = Kernel { name: name.into(), ..Kernel::default() };
        if let Some(shared) = self.by_name.get(format!(".nv.shared.{name}").as_str()) {
            kernel.shared_bytes = shared.sh_size(LE) as usize;
        }
        if let Some(info) = self.by_name.get(format!(".nv.info.{name}").as_str()) {
            let info = self.sections.bytes(info)?;
            self.budget.spend(info.len())?;
            kernel.read_info(info)?;
        }
        Ok(kernel)
    }

    /// The section in which `symbol` lies, if it is a variable that the program can name.
    fn section_of_variable(&self, symbol: &Symbol) -> Option<&'a SectionHeader> {
        let index = usize::from(symbol.st_shndx(LE).0);
        let section_name = *self.names.get(index)?;
        let is_object = [elf::STT_OBJECT, SYMBOL_CUDA_OBJECT].contains(&symbol.st_type());
        let holds_variables = section_name.starts_with(GLOBAL_SECTIONS) || section_name == CONSTANT_SECTION;
        if is_object && holds_variables { self.sections.headers.get(index) } else { None }
    }

    fn read_variable(&mut self, name: &str, symbol: &Symbol, section: &SectionHeader) -> Result<Global, ImageError> {
        let range = range_of(symbol.st_value(LE), symbol.st_size(LE), "variable")?;
        let initial = match self.sections.bytes(section)? {
            [] => &[],
            bytes => bytes.get(range.clone()).ok_or(ImageError::Malformed("variable"))?,
        };
        self.budget.spend(initial.len())?;
        let managed = symbol.st_other().0 & FLAG_MANAGED != 0;
        Ok(Global { name: name.into(), len_bytes: range.len(), initial: initial.to_vec(), managed })
    }
}

/// A bound on the bytes that are read from one cubin. Any number of symbols may point to the same name or data, so
/// without it a small file could take quadratic time and memory.
struct Budget {
    left_bytes: usize,
}

impl Budget {
    fn spend(&mut self, len_bytes: usize) -> Result<(), ImageError> {
        self.left_bytes = self.left_bytes.checked_sub(len_bytes).ok_or(ImageError::Malformed("symbol table"))?;
        Ok(())
    }

    /// The name at `offset` in a string table.
    fn read_name<'a>(&mut self, table: &'a [u8], offset: u32) -> Result<&'a str, ImageError> {
        let name = StringTable::<&[u8]>::new(table).get(offset).map_err(|()| ImageError::Malformed("name"))?;
        self.spend(name.len())?;
        std::str::from_utf8(name).map_err(|_| ImageError::Malformed("name"))
    }
}
