//! Reads a kernel's parameters from either of the two forms in which a launch gives them.
//!
//! Each parameter is opaque: CUDA tells its offset and size and no more. So a parameter that is a struct is copied
//! whole, as NVIDIA's driver copies it. The gaps between parameters are zeros.

use std::ffi::c_void;
use std::ops::Range;

use crate::cuda::*;

/// The most bytes of parameters that a kernel can have.
pub const MAX_BYTES: usize = 32 << 10;

/// Replaces the content of `out` by a launch's parameters, laid out as the kernel wants them.
///
/// `layout` gives the bytes of each parameter, in ascending order. `list` and `extra` are the launch's `kernelParams`
/// and `extra`.
///
/// # Safety
/// Unless `list` is null, it must hold a pointer for each parameter in `layout`, and each of those pointers must be
/// null or readable for its parameter's size. Unless `extra` is null, it must be as [`buffer_in`] requires.
pub unsafe fn gather(
    layout: impl IntoIterator<Item = Range<usize>>,
    list: *const *mut c_void,
    extra: *const *mut c_void,
    out: &mut Vec<u8>,
) -> Result<(), CUresult> {
    out.clear();
    if !extra.is_null() {
        if !list.is_null() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        // SAFETY: the caller vouches for `extra`, and the buffer is copied before this function returns.
        out.extend_from_slice(unsafe { buffer_in(extra) }?);
        return Ok(());
    }
    for (index, bytes) in layout.into_iter().enumerate() {
        if list.is_null() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        // SAFETY: the caller vouches that the list has a pointer for each parameter.
        let param = unsafe { list.add(index).read() };
        if param.is_null() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        // SAFETY: the caller vouches that the pointer is readable for the parameter's size.
        let param = unsafe { std::slice::from_raw_parts(param.cast::<u8>(), bytes.len()) };
        out.resize(bytes.start, 0);
        out.extend_from_slice(param);
    }
    Ok(())
}

/// Returns the buffer of parameters that a launch's `extra` names.
///
/// # Safety
/// `extra` must point to pairs of a tag and a value, which `CU_LAUNCH_PARAM_END` ends. The size's value must be null or
/// point to a `size_t`. The buffer's value must be null, or readable for that size and for the lifetime `'a`.
pub unsafe fn buffer_in<'a>(extra: *const *mut c_void) -> Result<&'a [u8], CUresult> {
    let mut buffer = std::ptr::null_mut();
    let mut len_bytes = 0;
    for index in (0..).step_by(2) {
        // SAFETY: the caller vouches that the list goes on until its end, which has not been seen yet.
        let tag = unsafe { extra.add(index).read() } as usize as u32;
        match tag {
            CU_LAUNCH_PARAM_END_AS_INT => break,
            CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT | CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => {}
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        }
        // SAFETY: the caller vouches that a value follows each tag but the end.
        let value = unsafe { extra.add(index + 1).read() };
        if tag == CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT {
            buffer = value;
        } else if value.is_null() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        } else {
            // SAFETY: the caller vouches that the size's value points to a `size_t`. No alignment is assumed.
            len_bytes = unsafe { value.cast::<usize>().read_unaligned() };
        }
    }
    match len_bytes {
        0 => Ok(&[]),
        // SAFETY: the caller vouches that a buffer which is not null is readable for its size.
        1..=MAX_BYTES if !buffer.is_null() => Ok(unsafe { std::slice::from_raw_parts(buffer.cast(), len_bytes) }),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::{null, without_provenance_mut};

    use super::*;

    #[test]
    fn listed_parameters_get_zeros_between_them() {
        let mut small = 7u8;
        let mut large = u32::MAX;
        let list = [(&raw mut small).cast(), (&raw mut large).cast()];
        let mut out = vec![9; 20];
        // SAFETY: the list has a pointer to each parameter, of the sizes in the layout.
        assert_eq!(unsafe { gather([0..1, 4..8], list.as_ptr(), null(), &mut out) }, Ok(()));
        assert_eq!(out, [7, 0, 0, 0, 255, 255, 255, 255]);
    }

    #[test]
    fn a_buffer_is_taken_whole_unless_it_is_too_long() {
        let tag = |tag: u32| without_provenance_mut(tag as usize);
        let mut buffer = [1u8, 2, 3];
        for (mut len_bytes, expected) in [(3, Ok(vec![1, 2, 3])), (MAX_BYTES + 1, Err(CUDA_ERROR_INVALID_VALUE))] {
            let extra = [
                tag(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
                buffer.as_mut_ptr().cast(),
                tag(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
                (&raw mut len_bytes).cast(),
                tag(CU_LAUNCH_PARAM_END_AS_INT),
            ];
            let mut out = Vec::new();
            // SAFETY: the list ends, and the buffer is readable for the only size that is accepted.
            let gathered = unsafe { gather([], null(), extra.as_ptr(), &mut out) };
            assert_eq!(gathered.map(|()| out), expected);
        }
    }
}
