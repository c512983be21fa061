//! The extent of an image of any kind: finding it, checking it, and cutting it down.

use std::borrow::Cow;

use crate::bounds::{ImageError, Source};
use crate::kind::{Kind, kind, kind_of};
use crate::{cubin, fatbin};

/// The length of a fatbin or cubin. `read` fills a buffer from an offset, and returns false if it cannot.
///
/// Only headers, tables and the last byte are read, and never more than 4 KiB at once.
pub fn measure(mut read: impl FnMut(usize, &mut [u8]) -> bool) -> Result<usize, ImageError> {
    let source = &mut Source(&mut read);
    match kind(source.read_array(0, "magic number")?) {
        Kind::Fatbin => fatbin::measure(source),
        Kind::Cubin => cubin::measure(source),
        other @ (Kind::Wrapper | Kind::Ptx) => Err(ImageError::WrongKind(other)),
    }
}

/// Checks that everything the image's headers point to lies inside the slice, so that a driver which is given only a
/// pointer does not read past it.
pub fn validate(image: &[u8]) -> Result<(), ImageError> {
    match kind_of(image) {
        Kind::Wrapper => Err(ImageError::WrongKind(Kind::Wrapper)),
        Kind::Fatbin => fatbin::entries(image).map(drop),
        Kind::Cubin => cubin::validate(image),
        Kind::Ptx if image.last() == Some(&0) => Ok(()),
        Kind::Ptx => Err(ImageError::Truncated("text")),
    }
}

/// The image without the entries that a GPU of architecture `sm` can never use.
///
/// An image that is no fatbin, or of which nothing would be left, is checked and returned whole, so that the driver
/// judges it.
pub fn for_architecture(image: &[u8], sm: u32) -> Result<Cow<'_, [u8]>, ImageError> {
    if kind_of(image) == Kind::Fatbin {
        return fatbin::for_architecture(image, sm);
    }
    validate(image)?;
    Ok(Cow::Borrowed(image))
}
