//! A shared object that gives a library a second name inside a running process.
//!
//! The loader reads its search path once, so a process cannot make it find `libcuda.so` later. It does find a loaded
//! object by its soname, and `dlsym` also searches what that object needs. An alias is thus an ELF file with one
//! `DT_SONAME`, one `DT_NEEDED` and no code. It is written here since an installation may have no compiler.

const HEADER_BYTES: u16 = 64;
const PROGRAM_HEADER_BYTES: u16 = 56;
const SYMBOL_BYTES: u64 = 24;
/// The largest page size of x86-64 and aarch64.
const PAGE_BYTES: u64 = 1 << 16;
const MACHINE: u16 = if cfg!(target_arch = "aarch64") { libc::EM_AARCH64 } else { libc::EM_X86_64 };

const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SYMENT: u64 = 11;
const DT_SONAME: u64 = 14;

/// The bytes of a shared object that is called `name`, and has the symbols of the library called `target`.
pub fn shared_object(name: &str, target: &str) -> Vec<u8> {
    const SEGMENTS: u16 = 3;
    const DYNAMIC_ENTRIES: usize = 8;
    // One bucket and one chain, both empty.
    let hash_table = [1u32, 1, 0, 0].map(u32::to_le_bytes).concat();
    let strings = format!("\0{name}\0{target}\0");

    let dynamic_at = u64::from(HEADER_BYTES + SEGMENTS * PROGRAM_HEADER_BYTES);
    let symbols_at = dynamic_at + 16 * DYNAMIC_ENTRIES as u64;
    let hash_table_at = symbols_at + SYMBOL_BYTES;
    let strings_at = hash_table_at + hash_table.len() as u64;
    let len_bytes = strings_at + strings.len() as u64;
    let dynamic: [[u64; 2]; DYNAMIC_ENTRIES] = [
        [DT_SONAME, 1],
        [DT_NEEDED, 2 + name.len() as u64],
        [DT_HASH, hash_table_at],
        [DT_SYMTAB, symbols_at],
        [DT_SYMENT, SYMBOL_BYTES],
        [DT_STRTAB, strings_at],
        [DT_STRSZ, strings.len() as u64],
        [DT_NULL, 0],
    ];

    let mut file = header(SEGMENTS);
    file.extend(program_header(libc::PT_LOAD, 0, len_bytes, PAGE_BYTES));
    file.extend(program_header(libc::PT_DYNAMIC, dynamic_at, symbols_at - dynamic_at, 8));
    // Without it, the loader would make the process's stacks executable, or refuse the file.
    file.extend(program_header(libc::PT_GNU_STACK, 0, 0, 16));
    file.extend(dynamic.as_flattened().iter().flat_map(|word| word.to_le_bytes()));
    // Only the null symbol.
    file.extend([0; SYMBOL_BYTES as usize]);
    file.extend(hash_table);
    file.extend(strings.bytes());
    file
}

/// An `Elf64_Ehdr` of a little-endian shared object that has no sections.
fn header(segments: u16) -> Vec<u8> {
    let mut bytes = vec![0x7f, b'E', b'L', b'F', libc::ELFCLASS64, libc::ELFDATA2LSB, libc::EV_CURRENT as u8];
    bytes.resize(libc::EI_NIDENT, 0);
    bytes.extend([libc::ET_DYN, MACHINE].map(u16::to_le_bytes).concat());
    bytes.extend(libc::EV_CURRENT.to_le_bytes());
    // The entry point, and the places of the program headers and of the section headers.
    bytes.extend([0, u64::from(HEADER_BYTES), 0].map(u64::to_le_bytes).concat());
    // No flags.
    bytes.extend(0u32.to_le_bytes());
    bytes.extend([HEADER_BYTES, PROGRAM_HEADER_BYTES, segments, 0, 0, 0].map(u16::to_le_bytes).concat());
    bytes
}

/// An `Elf64_Phdr` of a writable segment whose address is its place in the file.
fn program_header(kind: u32, at: u64, len_bytes: u64, alignment: u64) -> Vec<u8> {
    let mut bytes = [kind, libc::PF_R | libc::PF_W].map(u32::to_le_bytes).concat();
    bytes.extend([at, at, at, len_bytes, len_bytes, alignment].map(u64::to_le_bytes).concat());
    bytes
}
