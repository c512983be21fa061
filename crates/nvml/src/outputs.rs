//! Reading and writing through the program's pointers. A null pointer is an invalid argument.

use std::ffi::{CStr, c_char};

use outboard_abi::nvml::*;

use crate::Outcome;

pub fn require<T>(pointer: *const T) -> Outcome {
    if pointer.is_null() { Err(NVML_ERROR_INVALID_ARGUMENT) } else { Ok(()) }
}

pub unsafe fn get<T>(from: *const T) -> Outcome<T> {
    require(from)?;
    // SAFETY: it is not null, and the program vouches for the rest.
    Ok(unsafe { from.read_unaligned() })
}

pub unsafe fn put<T>(to: *mut T, value: T) -> Outcome {
    require(to)?;
    // SAFETY: it is not null, and the program vouches for the rest.
    unsafe { to.write_unaligned(value) };
    Ok(())
}

pub unsafe fn put_bytes(to: *mut u8, bytes: &[u8]) -> Outcome {
    require(to)?;
    // SAFETY: it is not null, and the caller has checked the room.
    unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

pub unsafe fn get_text(from: *const c_char) -> Outcome<String> {
    require(from)?;
    // SAFETY: it is not null, and the program vouches for the final zero.
    Ok(unsafe { CStr::from_ptr(from) }.to_string_lossy().into_owned())
}

pub unsafe fn put_text(to: *mut c_char, room: u32, text: &[u8]) -> Outcome {
    require(to)?;
    if text.len() >= room as usize {
        return Err(NVML_ERROR_INSUFFICIENT_SIZE);
    }
    // SAFETY: the text and its zero fit the room that the program gave.
    unsafe { put_bytes(to.cast(), &[text, &[0]].concat()) }
}

/// `count` holds the room in `to`, and gets the number of items even if they do not fit.
pub unsafe fn put_list<T>(count: *mut u32, to: *mut T, items: Vec<T>) -> Outcome {
    // SAFETY: the program's pointers, and no more items than it has room for.
    unsafe {
        let room = get(count)? as usize;
        put(count, items.len() as u32)?;
        if items.len() > room {
            return Err(NVML_ERROR_INSUFFICIENT_SIZE);
        }
        items.into_iter().enumerate().try_for_each(|(at, item)| put(to.wrapping_add(at), item))
    }
}

/// A text field of a structure, cut to fit.
pub fn field<const N: usize>(text: &[u8]) -> [c_char; N] {
    std::array::from_fn(|at| text.get(at).filter(|_| at + 1 < N).map_or(0, |&byte| byte as c_char))
}

/// The first word of version `number` of the structure `T`.
pub const fn version<T>(number: u32) -> u32 {
    number << 24 | size_of::<T>() as u32
}

pub unsafe fn check_version<T>(structure: *const T, number: u32) -> Outcome {
    // SAFETY: every version of a structure starts with this word.
    let found = unsafe { get(structure.cast::<u32>())? };
    if found == version::<T>(number) { Ok(()) } else { Err(NVML_ERROR_ARGUMENT_VERSION_MISMATCH) }
}
