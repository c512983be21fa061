//! The linker. It takes only PTX, and its output is its inputs one after another, which load as one module.
#![allow(unsafe_code)]

use super::image::report;
use super::*;
use crate::code::{self, LoadError, LoadResult, SelectedCode};
use crate::objects::Link;
use crate::raw::JitLogs;

/// Creates a linker.
///
/// # Safety
/// `names` and `values` must each be null or have `count` elements. `values`, and the log buffers that it names, must
/// stay writable until the linker is destroyed.
pub unsafe fn cuLinkCreate_v2(
    count: c_uint,
    names: *mut CUjit_option,
    values: *mut *mut c_void,
    out: Out<CUlinkState>,
) -> Result {
    current_context()?;
    out.check()?;
    // SAFETY: the caller vouches for the options for as long as the linker holds them.
    let logs = unsafe { JitLogs::new(count, names, values) };
    out.write(lock_state()?.links.add(Link { text: String::new(), output: Vec::new(), logs }))
}

/// Returns the checked PTX of one input.
fn ptx_of_input(kind: CUjitInputType, data: &[u8]) -> LoadResult<String> {
    let not_ptx = || LoadError::new(CUDA_ERROR_NOT_SUPPORTED, "the simulated GPU links only PTX");
    if !matches!(kind, CU_JIT_INPUT_PTX | CU_JIT_INPUT_FATBINARY) {
        return Err(not_ptx());
    }
    match code::select(data) {
        Ok(SelectedCode::Ptx(text)) => {
            code::check_link_input(&text)?;
            Ok(text)
        }
        Ok(SelectedCode::Cubin(_)) => Err(not_ptx()),
        // The caller said that the input is PTX, so it is bad PTX and not an unknown kind of image.
        Err(error) if kind == CU_JIT_INPUT_PTX && error.code == CUDA_ERROR_INVALID_IMAGE => {
            Err(LoadError { code: CUDA_ERROR_INVALID_PTX, ..error })
        }
        Err(error) => Err(error),
    }
}

/// Adds an input to a linker. The input's name and its own options are ignored.
///
/// # Safety
/// `data` must be null, or readable for `len_bytes`.
pub unsafe fn cuLinkAddData_v2(
    link: LinkId,
    kind: CUjitInputType,
    data: *mut c_void,
    len_bytes: usize,
    _name: *const c_char,
    _option_count: c_uint,
    _option_names: *mut CUjit_option,
    _option_values: *mut *mut c_void,
) -> Result {
    let mut state = lock_state()?;
    let link = state.links.get_mut(link)?;
    valid(kind < CU_JIT_NUM_INPUT_TYPES && len_bytes > 0)?;
    // SAFETY: the caller vouches for the data.
    let data = unsafe { slice(data.cast(), len_bytes) }?;
    let text = report(&mut link.logs, ptx_of_input(kind, data))?;
    link.text.push_str(&text);
    link.text.push('\n');
    Ok(())
}

/// Checks that the inputs link, and lends the result until the linker is destroyed.
pub fn cuLinkComplete(link: LinkId, out: Out<*mut c_void>, len_bytes: Out<usize>) -> Result {
    let mut state = lock_state()?;
    let link = state.links.get_mut(link)?;
    report(&mut link.logs, code::compile(link.text.as_bytes()))?;
    link.output = [link.text.as_bytes(), b"\0"].concat();
    len_bytes.write_optional(link.output.len());
    out.write(link.output.as_mut_ptr().cast::<c_void>())
}

/// Destroys a linker.
pub fn cuLinkDestroy(link: LinkId) -> Result {
    lock_state()?.links.remove(link)?;
    Ok(())
}
