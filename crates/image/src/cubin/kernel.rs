//! A kernel's parameters and bounds, from its `.nv.info` section.
//!
//! The section is a list of records. Each has a header of four bytes, and one format has data after the header.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::bounds::ImageError;

/// The format of a record whose header's value is the length of the data that follows.
const FORMAT_WITH_DATA: u8 = 4;

// The attributes that a record can give.
const MAX_THREADS: u8 = 0x05;
const REQUIRED_THREADS: u8 = 0x10;
/// A parameter, with its size in the upper 14 bits of [`ParamRecord::size_and_flags`].
const PARAM: u8 = 0x17;
/// A parameter, with its size in the lower 16 bits.
const LARGE_PARAM: u8 = 0x45;

/// Where a parameter lies in a kernel's block of parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    /// The offset from the block's start.
    pub offset: usize,
    /// The parameter's size.
    pub len_bytes: usize,
}

/// What a cubin says of one kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Kernel {
    /// The name of its symbol.
    pub name: String,
    /// Its parameters, in order.
    pub params: Vec<Param>,
    /// The size of its static shared memory.
    pub shared_bytes: usize,
    /// The bound on threads in a block, if the source gave one.
    pub max_threads: Option<u32>,
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RecordHeader {
    format: u8,
    attribute: u8,
    value: U16,
}

#[derive(FromBytes)]
#[repr(C)]
struct ParamRecord {
    unknown: U32,
    ordinal: U16,
    offset: U16,
    size_and_flags: U32,
}

impl Kernel {
    /// Sets the parameters and the bound on threads from the records in `info`.
    pub(super) fn read_info(&mut self, mut info: &[u8]) -> Result<(), ImageError> {
        const MALFORMED: ImageError = ImageError::Malformed("kernel description");
        let mut params = Vec::new();
        while let Ok((header, rest)) = RecordHeader::ref_from_prefix(info) {
            let data_bytes = if header.format == FORMAT_WITH_DATA { header.value.get().into() } else { 0 };
            let (data, rest) = rest.split_at_checked(data_bytes).ok_or(MALFORMED)?;
            info = rest;
            match header.attribute {
                PARAM | LARGE_PARAM => {
                    let Ok(record) = ParamRecord::read_from_bytes(data) else { continue };
                    let bits = record.size_and_flags.get() as usize;
                    let len_bytes = if header.attribute == PARAM { bits >> 18 } else { bits & 0xFFFF };
                    params.push((record.ordinal.get(), Param { offset: record.offset.get().into(), len_bytes }));
                }
                MAX_THREADS | REQUIRED_THREADS => {
                    let Ok(block) = <[U32; 3]>::read_from_bytes(data) else { continue };
                    self.max_threads = Some(block.into_iter().map(U32::get).fold(1, u32::saturating_mul));
                }
                _ => {}
            }
        }

        params.sort_by_key(|(ordinal, _)| *ordinal);
        for (ordinal, param) in params {
            if usize::from(ordinal) != self.params.len() {
                return Err(MALFORMED);
            }
            self.params.push(param);
        }
        Ok(())
    }
}
