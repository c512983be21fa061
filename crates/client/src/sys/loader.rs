//! Asks the dynamic loader which library has made the current call.

use std::ffi::{CStr, c_void};

/// How far up the stack to look. A caller of interest is behind this library and a CUDA runtime.
const MAX_FRAMES: usize = 48;

/// Whether a library that defines `symbol` is on the calling thread's stack.
///
/// This takes the loader's lock, which a constructor that calls CUDA holds. So the caller must not hold the client's.
pub fn is_called_from_library_with(symbol: &CStr) -> bool {
    let mut frames = [std::ptr::null_mut(); MAX_FRAMES];
    // SAFETY: the buffer has the length that is given.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), MAX_FRAMES as i32) };
    frames.into_iter().take(count as usize).any(|frame| is_in_library_with(frame, symbol))
}

fn library_of(address: *mut c_void) -> Option<libc::Dl_info> {
    // SAFETY: zeros are a valid `Dl_info`, and the loader only compares the address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &raw mut info) != 0).then_some(info)
    }
}

fn is_in_library_with(address: *mut c_void, symbol: &CStr) -> bool {
    let Some(library) = library_of(address) else { return false };
    // SAFETY: the library is on the stack, so its name is valid. With `RTLD_NOLOAD`, the loader runs no code.
    let definition = unsafe {
        let handle = libc::dlopen(library.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return false;
        }
        let definition = libc::dlsym(handle, symbol.as_ptr());
        libc::dlclose(handle);
        definition
    };
    // The symbol may also have been found in another library, which this one needs.
    library_of(definition).is_some_and(|home| home.dli_fbase == library.dli_fbase)
}
