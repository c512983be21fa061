//! Times in this machine's zone, which only the C library knows.

use std::ffi::CStr;
use std::time::Duration;

/// Writes a time since 1970 in this machine's zone, in a `format` of `strftime`. The text may have up to 63 bytes.
pub fn local_time(since_1970: Duration, format: &CStr) -> String {
    let seconds = since_1970.as_secs() as _;
    let mut text = [0u8; 64];
    // SAFETY: zeros are a valid `tm`, all pointers are to locals, and the buffer is as long as `strftime` is told.
    let len_bytes = unsafe {
        let mut local = std::mem::zeroed();
        libc::localtime_r(&seconds, &mut local);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &local)
    };
    String::from_utf8_lossy(&text[..len_bytes]).into()
}
