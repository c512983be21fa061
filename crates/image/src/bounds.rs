//! Reading parts of an image whose offsets and lengths may be false, and the errors that result.

use std::ops::Range;

use crate::kind::Kind;

/// The bound on the length of an image. The largest known, NCCL's, has 168 MiB.
pub const MAX_IMAGE_BYTES: usize = 4 << 30;

/// Why an image cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    /// The named part lies beyond the image's end.
    #[error("the code image ends inside its {0}; it was cut short, so build or copy it again")]
    Truncated(&'static str),
    /// The named part has an impossible value.
    #[error("the code image has a bad {0}; it is damaged, or is not CUDA code")]
    Malformed(&'static str),
    /// The image is of a kind that the function does not take.
    #[error("the code image is {0:?}, which cannot be used here")]
    WrongKind(Kind),
}

/// The range of `len_bytes` at `offset`, if an image can be that long. `part` names the range in the error.
pub(crate) fn range_of(offset: u64, len_bytes: u64, part: &'static str) -> Result<Range<usize>, ImageError> {
    match offset.checked_add(len_bytes) {
        Some(end) if end <= MAX_IMAGE_BYTES as u64 => Ok(offset as usize..end as usize),
        _ => Err(ImageError::Malformed(part)),
    }
}

/// An image whose length may be unknown, so that its bytes can only be copied out. The function fills a buffer from
/// an offset, and returns false if it cannot.
pub(crate) struct Source<'a>(pub &'a mut dyn FnMut(usize, &mut [u8]) -> bool);

impl Source<'_> {
    /// Calls `work` with a source that holds `image`.
    pub fn with_slice<T>(image: &[u8], work: impl FnOnce(&mut Source) -> T) -> T {
        let mut read = |offset: usize, out: &mut [u8]| {
            let Some(bytes) = image.get(offset..).and_then(|rest| rest.get(..out.len())) else { return false };
            out.copy_from_slice(bytes);
            true
        };
        work(&mut Source(&mut read))
    }

    /// Fills `out` from `offset`. `part` names the bytes in the error.
    pub fn read(&mut self, offset: usize, out: &mut [u8], part: &'static str) -> Result<(), ImageError> {
        if (self.0)(offset, out) { Ok(()) } else { Err(ImageError::Truncated(part)) }
    }

    /// The `N` bytes at `offset`.
    pub fn read_array<const N: usize>(&mut self, offset: usize, part: &'static str) -> Result<[u8; N], ImageError> {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes, part)?;
        Ok(bytes)
    }
}
