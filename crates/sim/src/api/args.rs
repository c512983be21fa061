//! The types that stand in for a caller's pointers, so that most driver functions need no `unsafe`.
//!
//! Each refuses a null pointer with `CUDA_ERROR_INVALID_VALUE`. Its lifetime keeps it from outliving the call.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;

use super::valid;
use crate::Result;

/// A type that a driver function may take in place of the C type `Raw`.
pub trait FromRaw<Raw> {
    /// Converts an argument.
    ///
    /// # Safety
    /// The argument must be what the documentation of `Self` says, for as long as the result exists.
    unsafe fn from_raw(raw: Raw) -> Self;
}

/// This covers the C type itself, and the id of a handle. Neither needs any guarantee.
impl<Raw, T: From<Raw>> FromRaw<Raw> for T {
    unsafe fn from_raw(raw: Raw) -> T {
        T::from(raw)
    }
}

/// An output: a pointer that is null, or writable for one `T`.
pub struct Out<'a, T>(*mut T, PhantomData<&'a mut T>);

impl<T> FromRaw<*mut T> for Out<'_, T> {
    unsafe fn from_raw(raw: *mut T) -> Self {
        Out(raw, PhantomData)
    }
}

impl<T> Out<'_, T> {
    /// Returns an output that the caller did not ask for.
    pub fn null() -> Self {
        Out(std::ptr::null_mut(), PhantomData)
    }

    /// Fails if the pointer is null. A function calls this before it creates what it could not hand over.
    pub fn check(&self) -> Result {
        valid(!self.0.is_null())
    }

    /// Returns the address, for a function that demands an alignment.
    pub fn address(&self) -> usize {
        self.0.addr()
    }

    /// Writes the output, or fails if the pointer is null.
    pub fn write(&self, value: impl Into<T>) -> Result {
        self.check()?;
        // SAFETY: the pointer is not null, the caller of `from_raw` vouched for the rest, and no alignment is assumed.
        unsafe { self.0.write_unaligned(value.into()) };
        Ok(())
    }

    /// Writes an output that is optional, unless the pointer is null.
    pub fn write_optional(&self, value: impl Into<T>) {
        let _ = self.write(value);
    }
}

/// An input: a pointer that is null, or points to a `T`.
pub struct In<'a, T>(*const T, PhantomData<&'a T>);

impl<T> FromRaw<*const T> for In<'_, T> {
    unsafe fn from_raw(raw: *const T) -> Self {
        In(raw, PhantomData)
    }
}

/// Some inputs are not declared `const` in `cuda.h`.
impl<T> FromRaw<*mut T> for In<'_, T> {
    unsafe fn from_raw(raw: *mut T) -> Self {
        In(raw, PhantomData)
    }
}

impl<T: Copy> In<'_, T> {
    /// Returns whether the caller left the input out.
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Reads the input, or fails if the pointer is null.
    pub fn read(&self) -> Result<T> {
        valid(!self.is_null())?;
        // SAFETY: the pointer is not null, the caller of `from_raw` vouched for the rest, and no alignment is assumed.
        Ok(unsafe { self.0.read_unaligned() })
    }
}

/// An input that is also an output: a pointer that is null, or points to a writable `T`.
pub struct InOut<'a, T>(In<'a, T>, Out<'a, T>);

impl<T> FromRaw<*mut T> for InOut<'_, T> {
    unsafe fn from_raw(raw: *mut T) -> Self {
        InOut(In(raw, PhantomData), Out(raw, PhantomData))
    }
}

impl<T: Copy> InOut<'_, T> {
    /// Returns the address, for a function that demands an alignment.
    pub fn address(&self) -> usize {
        self.1.address()
    }

    /// Reads the value, or fails if the pointer is null.
    pub fn read(&self) -> Result<T> {
        self.0.read()
    }

    /// Writes the value, or fails if the pointer is null.
    pub fn write(&self, value: T) -> Result {
        self.1.write(value)
    }
}

/// A string: a pointer that is null, or points to bytes that end in a NUL.
pub struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl FromRaw<*const c_char> for Text<'_> {
    unsafe fn from_raw(raw: *const c_char) -> Self {
        Text(raw, PhantomData)
    }
}

impl<'a> Text<'a> {
    /// Returns the string, or fails if the pointer is null.
    pub fn read(&self) -> Result<&'a CStr> {
        valid(!self.0.is_null())?;
        // SAFETY: the pointer is not null, and the caller of `from_raw` vouched for the rest.
        Ok(unsafe { CStr::from_ptr(self.0) })
    }
}

/// An array of outputs.
pub struct OutArray<'a, T> {
    start: *mut T,
    capacity: usize,
    lifetime: PhantomData<&'a mut [T]>,
}

impl<T> OutArray<'_, T> {
    /// Wraps a caller's array.
    ///
    /// # Safety
    /// `start` must be null, or writable for `capacity` elements for as long as the result exists.
    pub unsafe fn new(start: *mut T, capacity: usize) -> Self {
        OutArray { start, capacity, lifetime: PhantomData }
    }

    /// Returns whether the caller left the array out.
    pub fn is_null(&self) -> bool {
        self.start.is_null()
    }

    /// Writes values from the array's start, until either ends. Fails if there is one to write and the array is null.
    pub fn fill(&self, values: impl IntoIterator<Item = impl Into<T>>) -> Result {
        for (index, value) in values.into_iter().take(self.capacity).enumerate() {
            valid(!self.is_null())?;
            // SAFETY: the element lies in the array, for which the caller of `new` vouched.
            unsafe { self.start.add(index).write_unaligned(value.into()) };
        }
        Ok(())
    }
}

impl OutArray<'_, c_char> {
    /// Writes as much of a text as fits, and then a NUL.
    pub fn write_text(&self, text: &str) -> Result {
        valid(self.capacity > 0)?;
        self.fill(text.bytes().take(self.capacity - 1).chain([0]).map(|byte| byte as c_char))
    }
}

/// Returns a caller's array of inputs. Fails if the pointer is null and the count is not 0.
///
/// # Safety
/// `start` must be null, or point to `count` aligned values that nothing changes during `'a`.
pub unsafe fn slice<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    valid(!start.is_null())?;
    // SAFETY: the pointer is not null, and the caller vouches for the rest.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}
