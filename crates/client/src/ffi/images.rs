//! Finds the bytes of a code image. Load calls give an address and no length, so the image's own headers must tell the
//! length, and they may lie.

use std::ffi::CStr;

use outboard_image::Kind;

use crate::errors::Outcome;
use crate::objects::code::image::{self, ProgramImage};
use crate::sys::addresses;
use crate::sys::pointer::Ptr;

/// Finds the image at an address, with the parts that it was linked from.
///
/// # Safety
/// The address must be null, or that of an image or of a runtime's wrapper, which stays valid during `'a`.
pub unsafe fn find<'a>(address: u64) -> Outcome<ProgramImage<'a>> {
    // SAFETY: the caller vouches for the image.
    let mut image = ProgramImage::alone(unsafe { bytes_of_image(address) }?);
    let is_wrapper = image.whole.as_ptr() as u64 != address;
    let words = Ptr::<u64>::at(address);
    // SAFETY: a wrapper has three words. In one for linked code, the last points to a list of images that null ends.
    unsafe {
        if is_wrapper && words.read()? == outboard_image::LINKED_WRAPPER {
            let list = Ptr::<u64>::at(words.item(2).read()?);
            for part in (0..).map_while(|index| list.item(index).read().ok().filter(|part| *part != 0)) {
                image.linked_parts.push(bytes_of_image(part)?);
            }
        }
    }
    image.linked_parts.retain(|part| outboard_image::kind_of(part) == Kind::Fatbin);
    Ok(image)
}

/// Returns the image at an address. For a runtime's wrapper, that is the fatbin which the wrapper points to.
///
/// # Safety
/// As for [`find`].
unsafe fn bytes_of_image<'a>(address: u64) -> Outcome<&'a [u8]> {
    let start = Ptr::<u8>::at(address);
    let mut magic = [0; 4];
    for (index, byte) in magic.iter_mut().enumerate() {
        // SAFETY: every image has four bytes, apart from text, which ends at the NUL that ends this loop.
        *byte = unsafe { start.item(index).read() }?;
        if *byte == 0 {
            break;
        }
    }
    // SAFETY: the caller vouches that a wrapper points to an image, that text ends in a NUL, and for the lifetime.
    let image = unsafe {
        match outboard_image::kind(magic) {
            Kind::Wrapper => return bytes_of_image(start.cast::<u64>().item(1).read()?),
            Kind::Ptx => CStr::from_ptr(address as _).to_bytes_with_nul(),
            Kind::Fatbin | Kind::Cubin => bytes_of_binary(address)?,
        }
    };
    outboard_image::validate(image).map_err(image::report_damage)?;
    Ok(image)
}

/// Measures a fatbin or a cubin by its headers, and reads no byte before checking that it is mapped.
///
/// # Safety
/// What is mapped from the address on must stay so during `'a`.
unsafe fn bytes_of_binary<'a>(address: u64) -> Outcome<&'a [u8]> {
    let mapped_bytes = |offset: usize, len_bytes: usize| {
        let start = address.checked_add(offset as u64).filter(|start| addresses::are_readable(*start, len_bytes))?;
        // SAFETY: the bytes are mapped, and the caller vouches that they stay so.
        unsafe { Ptr::at(start).bytes(len_bytes) }.ok()
    };
    let read = |offset: usize, out: &mut [u8]| {
        let Some(bytes) = mapped_bytes(offset, out.len()) else { return false };
        out.copy_from_slice(bytes);
        true
    };
    let len_bytes = outboard_image::measure(read).map_err(image::report_damage)?;
    mapped_bytes(0, len_bytes).ok_or_else(|| image::report_damage("the image is shorter than its header says"))
}
