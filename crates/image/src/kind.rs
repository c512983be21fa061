//! Tells the forms of an image apart by their first four bytes.

const WRAPPER_MAGIC: u32 = 0x4662_43B1;
const FATBIN_MAGIC: u32 = 0xBA55_ED50;
const CUBIN_MAGIC: u32 = u32::from_le_bytes(object::elf::ELFMAG);

/// The first 64-bit word of the wrapper of device-linked code: the magic number, and version 2. The wrapper's third
/// word points to a list of the fatbins that were linked, which ends in a null.
pub const LINKED_WRAPPER: u64 = 2 << 32 | WRAPPER_MAGIC as u64;

/// What a load call's pointer leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The runtime's 24-byte record, which points to a fatbin.
    Wrapper,
    /// A container with the same code in several forms.
    Fatbin,
    /// An ELF file of machine code for one architecture.
    Cubin,
    /// PTX text, or anything else that has no known magic number.
    Ptx,
}

/// The kind of the image that starts with these bytes.
pub fn kind(first_four_bytes: [u8; 4]) -> Kind {
    match u32::from_le_bytes(first_four_bytes) {
        WRAPPER_MAGIC => Kind::Wrapper,
        FATBIN_MAGIC => Kind::Fatbin,
        CUBIN_MAGIC => Kind::Cubin,
        _ => Kind::Ptx,
    }
}

/// The kind of a whole image. An image that is too short for a magic number can only be text.
pub fn kind_of(image: &[u8]) -> Kind {
    image.first_chunk().map_or(Kind::Ptx, |magic| kind(*magic))
}
