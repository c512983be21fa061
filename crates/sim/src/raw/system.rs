//! The few services of the kernel and the C library that have no safe wrapper elsewhere.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Returns whether every page of a range of host addresses is mapped.
pub fn is_mapped(address: usize, len_bytes: usize) -> bool {
    let skipped = address % rustix::param::page_size();
    // SAFETY: with `MS_ASYNC`, the call touches no memory. It only fails if a page is not mapped.
    unsafe { libc::msync((address - skipped) as *mut _, len_bytes.saturating_add(skipped), libc::MS_ASYNC) == 0 }
}

/// What to do with the exclusive lock on one byte of a file. The kernel drops such a lock when the file is closed.
#[derive(Clone, Copy)]
enum LockCommand {
    Wait,
    Try,
    Unlock,
    Query,
}

/// Runs a command, and returns the kind of lock that `fcntl` reports.
fn byte_lock(file: &File, offset: u64, command: LockCommand) -> io::Result<i32> {
    let (command, kind) = match command {
        LockCommand::Wait => (libc::F_OFD_SETLKW, libc::F_WRLCK),
        LockCommand::Try => (libc::F_OFD_SETLK, libc::F_WRLCK),
        LockCommand::Unlock => (libc::F_OFD_SETLK, libc::F_UNLCK),
        LockCommand::Query => (libc::F_OFD_GETLK, libc::F_WRLCK),
    };
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: offset as libc::off_t, l_len: 1, l_pid: 0 };
    // SAFETY: the file is open, and each of these commands takes a pointer to a `flock`.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(lock.l_type.into())
}

/// Locks one byte of a file, and waits for that if the byte is locked.
pub fn lock_byte(file: &File, offset: u64) -> io::Result<()> {
    byte_lock(file, offset, LockCommand::Wait).map(drop)
}

/// Locks one byte of a file, or fails if the byte is locked.
pub fn try_lock_byte(file: &File, offset: u64) -> io::Result<()> {
    byte_lock(file, offset, LockCommand::Try).map(drop)
}

/// Unlocks one byte of a file.
pub fn unlock_byte(file: &File, offset: u64) -> io::Result<()> {
    byte_lock(file, offset, LockCommand::Unlock).map(drop)
}

/// Returns whether a byte is locked through another opening of the file. A lock taken through `file` does not count.
pub fn is_locked_by_another(file: &File, offset: u64) -> io::Result<bool> {
    Ok(byte_lock(file, offset, LockCommand::Query)? != libc::F_UNLCK)
}

/// The argument of one conversion of `printf`.
pub enum PrintfValue {
    /// An `int`, or a smaller integer.
    Int(u32),
    /// A `long long`.
    Long(u64),
    /// A pointer, whose address is printed.
    Pointer(u64),
    /// A `double`.
    Double(f64),
    /// A string.
    Text(CString),
}

/// Has the C library format one value, as a real driver does. The result is cut off just short of `max_bytes`.
///
/// `layout` is the flags, the width and the precision. `conversion` is the length modifier and the letter, such as
/// `llx`. Returns nothing if the layout has other characters, or if the conversion does not suit the value.
pub fn format_value(layout: &[u8], conversion: &[u8], value: &PrintfValue, max_bytes: usize) -> Option<Vec<u8>> {
    let (letter, length) = conversion.split_last()?;
    let suits_value = match value {
        PrintfValue::Int(_) => matches!(length, b"" | b"h" | b"hh") && b"diouxXc".contains(letter),
        PrintfValue::Long(_) => length == b"ll" && b"diouxX".contains(letter),
        PrintfValue::Pointer(_) => conversion == b"p",
        PrintfValue::Double(_) => length.is_empty() && b"eEfFgGaA".contains(letter),
        PrintfValue::Text(_) => conversion == b"s",
    };
    if !suits_value || !layout.iter().all(|byte| b"-+ #0123456789.".contains(byte)) {
        return None;
    }
    let format = [b"%", layout, conversion, b"\0"].concat();
    let format = format.as_ptr().cast();
    let mut buffer = vec![0u8; max_bytes];
    let out = buffer.as_mut_ptr().cast();
    // SAFETY: the buffer has `max_bytes`. The format ends in a NUL, and the checks above leave it at most one
    // conversion, which takes one argument of the value's type.
    let written = unsafe {
        match value {
            PrintfValue::Int(value) => libc::snprintf(out, max_bytes, format, *value),
            PrintfValue::Long(value) | PrintfValue::Pointer(value) => libc::snprintf(out, max_bytes, format, *value),
            PrintfValue::Double(value) => libc::snprintf(out, max_bytes, format, *value),
            PrintfValue::Text(value) => libc::snprintf(out, max_bytes, format, value.as_ptr()),
        }
    };
    buffer.truncate((written.max(0) as usize).min(max_bytes.saturating_sub(1)));
    Some(buffer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_conversion_that_suits_its_value_is_formatted() {
        let value = PrintfValue::Int(255);
        assert_eq!(format_value(b"#06", b"x", &value, 64).unwrap(), b"0x00ff");
        assert_eq!(format_value(b"", b"d", &value, 3).unwrap(), b"25");
        assert_eq!(format_value(b"", b"s", &value, 64), None);
        assert_eq!(format_value(b"*", b"d", &value, 64), None);
    }
}
