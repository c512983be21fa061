//! A shared object that gives a library a second name inside a running process.
//!
//! The loader reads its search path once, so a process cannot make it find `libcuda.so` later. It does find a loaded
//! object by its soname, and `dlsym` also searches what that object needs. An alias is thus an ELF file with one
//! `DT_SONAME`, one `DT_NEEDED` and no code. It is written here since an installation may have no compiler.

use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, Sym64};
use object::pod::{bytes_of, bytes_of_slice};
use object::{I64, LittleEndian as LE, U16, U32, U64};

/// The largest page size of x86-64 and aarch64.
const PAGE_BYTES: u64 = 1 << 16;
const MACHINE: elf::Machine = if cfg!(target_arch = "aarch64") { elf::EM_AARCH64 } else { elf::EM_X86_64 };
const SEGMENTS: usize = 3;
const DYNAMIC_ENTRIES: usize = 8;
const SYMBOL_BYTES: usize = size_of::<Sym64<LE>>();

/// Returns the bytes of a shared object that is called `name`, and has the symbols of the library called `target`.
pub fn shared_object(name: &str, target: &str) -> Vec<u8> {
    // The table of symbols has only the null symbol, so the hash table has one bucket and one chain, both empty.
    let symbols = [0; SYMBOL_BYTES];
    let hash_table = [1u32, 1, 0, 0].map(u32::to_le_bytes).concat();
    let strings = format!("\0{name}\0{target}\0");

    let dynamic_offset = size_of::<FileHeader64<LE>>() + SEGMENTS * size_of::<ProgramHeader64<LE>>();
    let dynamic_bytes = DYNAMIC_ENTRIES * size_of::<Dyn64<LE>>();
    let symbols_offset = dynamic_offset + dynamic_bytes;
    let hash_table_offset = symbols_offset + symbols.len();
    let strings_offset = hash_table_offset + hash_table.len();
    let file_bytes = strings_offset + strings.len();

    let segments: [_; SEGMENTS] = [
        segment(elf::PT_LOAD, 0, file_bytes, PAGE_BYTES),
        segment(elf::PT_DYNAMIC, dynamic_offset, dynamic_bytes, 8),
        // Without this segment, the loader would make the process's stacks executable, or refuse the file.
        segment(elf::PT_GNU_STACK, 0, 0, 16),
    ];
    let dynamic: [_; DYNAMIC_ENTRIES] = [
        dynamic_entry(elf::DT_SONAME, 1),
        dynamic_entry(elf::DT_NEEDED, 2 + name.len()),
        dynamic_entry(elf::DT_HASH, hash_table_offset),
        dynamic_entry(elf::DT_SYMTAB, symbols_offset),
        dynamic_entry(elf::DT_SYMENT, SYMBOL_BYTES),
        dynamic_entry(elf::DT_STRTAB, strings_offset),
        dynamic_entry(elf::DT_STRSZ, strings.len()),
        dynamic_entry(elf::DT_NULL, 0),
    ];
    let header = header();
    [bytes_of(&header), bytes_of_slice(&segments), bytes_of_slice(&dynamic), &symbols, &hash_table, strings.as_bytes()]
        .concat()
}

/// Returns the header of a shared object that has no sections, and whose program headers follow at once.
fn header() -> FileHeader64<LE> {
    let header_bytes = size_of::<FileHeader64<LE>>();
    FileHeader64 {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_DYN),
        e_machine: U16::new(LE, MACHINE),
        e_version: U32::new(LE, elf::EV_CURRENT.0.into()),
        e_entry: U64::default(),
        e_phoff: U64::new(LE, header_bytes as u64),
        e_shoff: U64::default(),
        e_flags: U32::default(),
        e_ehsize: U16::new(LE, header_bytes as u16),
        e_phentsize: U16::new(LE, size_of::<ProgramHeader64<LE>>() as u16),
        e_phnum: U16::new(LE, SEGMENTS as u16),
        e_shentsize: U16::default(),
        e_shnum: U16::default(),
        e_shstrndx: U16::default(),
    }
}

/// Returns the header of a writable segment whose address is its offset in the file.
fn segment(kind: elf::ProgramType, offset: usize, len_bytes: usize, alignment: u64) -> ProgramHeader64<LE> {
    let offset = U64::new(LE, offset as u64);
    let len_bytes = U64::new(LE, len_bytes as u64);
    ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, elf::PF_R | elf::PF_W),
        p_offset: offset,
        p_vaddr: offset,
        p_paddr: offset,
        p_filesz: len_bytes,
        p_memsz: len_bytes,
        p_align: U64::new(LE, alignment),
    }
}

fn dynamic_entry(tag: elf::DynamicTag, value: usize) -> Dyn64<LE> {
    Dyn64 { d_tag: I64::new(LE, tag), d_val: U64::new(LE, value as u64) }
}
