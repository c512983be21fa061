//! Reads a kernel's parameters from either of the two forms in which a launch gives them.

use std::ffi::c_void;

use crate::cuda::*;

/// The most bytes of parameters that a kernel can have.
pub const MAX_BYTES: usize = 32 << 10;

/// Makes `out` the parameters, laid out as the kernel wants them. `layout` has each one's offset and size.
///
/// # Safety
/// Unless null, `list` must hold a pointer to each parameter, and `extra` must be a list of tags and values that ends.
pub unsafe fn gather(
    layout: &[(u32, u32)],
    list: *const *mut c_void,
    extra: *const *mut c_void,
    out: &mut Vec<u8>,
) -> Result<(), CUresult> {
    out.clear();
    if !extra.is_null() {
        if !list.is_null() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        // SAFETY: the caller vouches for the list.
        out.extend_from_slice(unsafe { packed(extra) }?);
        return Ok(());
    }
    for (index, &(offset, size)) in layout.iter().enumerate() {
        // SAFETY: the caller vouches for a list that is not null.
        let param = if list.is_null() { std::ptr::null_mut() } else { unsafe { *list.add(index) } };
        if param.is_null() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        // SAFETY: the caller vouches for each parameter.
        let param = unsafe { std::slice::from_raw_parts(param.cast::<u8>(), size as usize) };
        // Parameters come in order of their offsets, with padding between them.
        out.resize(offset as usize, 0);
        out.extend_from_slice(param);
    }
    Ok(())
}

/// # Safety
/// `extra` must be a list of tags and values that ends.
unsafe fn packed<'a>(mut extra: *const *mut c_void) -> Result<&'a [u8], CUresult> {
    let (mut start, mut len) = (std::ptr::null_mut(), 0);
    // SAFETY: a tag that is not the end is followed by its value and another tag; the values are as their tags say.
    unsafe {
        loop {
            match *extra as usize as u32 {
                CU_LAUNCH_PARAM_END_AS_INT => break,
                CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => start = *extra.add(1),
                CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT if !(*extra.add(1)).is_null() => {
                    len = (*extra.add(1)).cast::<usize>().read_unaligned();
                }
                _ => return Err(CUDA_ERROR_INVALID_VALUE),
            }
            extra = extra.add(2);
        }
        match len {
            0 => Ok(&[]),
            1..=MAX_BYTES if !start.is_null() => Ok(std::slice::from_raw_parts(start.cast(), len)),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }
}
