//! Reads the code image that a load call points to, compiles it, and reports errors to the caller's JIT logs.
//!
//! A load call gives no length, so the image's own headers say how much is read.
#![allow(unsafe_code)]

use std::ffi::CStr;

use outboard_image::Kind;

use super::*;
use crate::code::{self, LoadResult, LoadedProgram};
use crate::raw::JitLogs;

/// The structure through which nvcc's host code points to its fatbin.
#[derive(Clone, Copy)]
#[repr(C)]
struct Wrapper {
    magic_and_version: u64,
    fatbin: *const c_void,
    /// For relocatable device code, the fatbins that were linked, and then a null.
    linked_fatbins: *const *const c_void,
}

/// Returns the kind of the image at an address.
///
/// # Safety
/// `start` must point to a fatbin, a wrapper of one, a cubin, or text that ends in a NUL.
unsafe fn kind_at(start: *const c_void) -> Kind {
    let mut magic = [0; 4];
    // SAFETY: the caller vouches for four bytes, or for text that ends sooner. No magic number holds a zero.
    unsafe { magic.as_mut_ptr().copy_from(start.cast(), libc::strnlen(start.cast(), magic.len())) };
    outboard_image::kind(magic)
}

/// Returns the wrapper at an address, if the image there is one.
///
/// # Safety
/// As for [`kind_at`].
unsafe fn wrapper_at(start: *const c_void) -> Option<Wrapper> {
    // SAFETY: the caller vouches for the image, so one with a wrapper's magic number is a whole wrapper.
    unsafe { (kind_at(start) == Kind::Wrapper).then(|| start.cast::<Wrapper>().read_unaligned()) }
}

/// Returns the bytes of the image at an address. For a wrapper, it returns those of the fatbin.
///
/// # Safety
/// As for [`kind_at`], and the image must not change during `'a`.
unsafe fn image_at<'a>(mut start: *const c_void) -> Result<&'a [u8]> {
    // SAFETY: the caller vouches for the image.
    if let Some(wrapper) = unsafe { wrapper_at(start) } {
        start = wrapper.fatbin;
        require(!start.is_null(), CUDA_ERROR_INVALID_IMAGE)?;
    }
    // SAFETY: the caller vouches for the image, and so for the fatbin that a wrapper points to.
    if unsafe { kind_at(start) } == Kind::Ptx {
        // SAFETY: an image with no magic number is text, which the caller vouches ends in a NUL.
        return Ok(unsafe { CStr::from_ptr(start.cast()) }.to_bytes());
    }
    let read = |offset, buffer: &mut [u8]| {
        // SAFETY: `measure` reads only where the image's headers point, and the caller vouches for the image.
        unsafe { buffer.as_mut_ptr().copy_from(start.byte_add(offset).cast(), buffer.len()) };
        true
    };
    let len_bytes = outboard_image::measure(read).or(Err(CUDA_ERROR_INVALID_IMAGE))?;
    // SAFETY: the caller vouches for the image, whose headers give this length.
    unsafe { slice(start.cast(), len_bytes) }
}

/// Returns the fatbins that relocatable device code was linked from. Any other image has none.
///
/// # Safety
/// As for [`image_at`].
unsafe fn linked_fatbins_at<'a>(start: *const c_void) -> Result<Vec<&'a [u8]>> {
    let mut fatbins = Vec::new();
    // SAFETY: the caller vouches for the image.
    let Some(wrapper) = (unsafe { wrapper_at(start) }) else { return Ok(fatbins) };
    if wrapper.magic_and_version != outboard_image::LINKED_WRAPPER || wrapper.linked_fatbins.is_null() {
        return Ok(fatbins);
    }
    loop {
        // SAFETY: the caller vouches for the wrapper, whose list goes on until a null that has not been seen yet.
        let fatbin = unsafe { wrapper.linked_fatbins.add(fatbins.len()).read_unaligned() };
        if fatbin.is_null() {
            return Ok(fatbins);
        }
        // SAFETY: the caller vouches for the wrapper, and so for each fatbin in its list.
        fatbins.push(unsafe { image_at(fatbin) }?);
    }
}

/// Writes the outcome of a compilation to the caller's logs, and turns a failure into its code.
pub fn report<T>(logs: &mut JitLogs, outcome: LoadResult<T>) -> Result<T> {
    match outcome {
        Ok(value) => {
            logs.report("");
            Ok(value)
        }
        Err(error) => {
            logs.report(&format!("simulated JIT, {}\n", error.message));
            log::info!("the simulated GPU refused a code image: {}", error.message);
            Err(error.code)
        }
    }
}

/// Compiles the image at an address.
///
/// # Safety
/// `start` must be null, or point to a fatbin, a wrapper of one, a cubin, or text that ends in a NUL.
pub unsafe fn compile(start: *const c_void, mut logs: JitLogs) -> Result<LoadedProgram> {
    valid(!start.is_null())?;
    // SAFETY: the caller vouches for the image, and nothing here keeps its bytes.
    let image = unsafe { image_at(start) }?;
    // SAFETY: as above.
    let linked_fatbins = unsafe { linked_fatbins_at(start) }?;
    let outcome = match code::relink(&linked_fatbins) {
        Some(program) => Ok(program),
        None => code::compile(image),
    };
    LoadedProgram::new(report(&mut logs, outcome)?)
}
