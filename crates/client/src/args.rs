//! Turns the program's raw arguments into types that handlers can use safely. A handler that takes a reference has a
//! null pointer refused for it; one that takes an `Option` allows it.

use std::ffi::{CStr, c_char, c_void};

use outboard_abi::cuda::*;

use crate::errors::Outcome;
use crate::id::Id;

pub trait FromRaw<R>: Sized {
    /// # Safety
    /// A pointer must be null, or valid for as long and for as many items as the driver's call would use it.
    unsafe fn from_raw(raw: R) -> Outcome<Self>;
}

/// # Safety
/// `Self` must be readable from, and writable to, wherever the program has put an `R`.
pub unsafe trait Stands<R> {}
// SAFETY: the same type.
unsafe impl<T> Stands<T> for T {}
// SAFETY: a word; we run on 64-bit machines only.
unsafe impl<T> Stands<*mut T> for Id {}
// SAFETY: as above.
unsafe impl<T> Stands<*mut T> for u64 {}
// SAFETY: as above.
unsafe impl<T> Stands<*const T> for u64 {}
// SAFETY: a byte.
unsafe impl Stands<i8> for u8 {}
// SAFETY: a byte.
unsafe impl Stands<c_void> for u8 {}
// SAFETY: a word.
unsafe impl Stands<u64> for Id {}

impl<T: Copy> FromRaw<T> for T {
    unsafe fn from_raw(raw: T) -> Outcome<T> {
        Ok(raw)
    }
}

/// Defines conversions that cannot fail and follow no pointer.
macro_rules! by_value {
    ($([$($generic:tt)*] $raw:ty => $to:ty = $convert:expr;)*) => {$(
        impl<$($generic)*> FromRaw<$raw> for $to {
            unsafe fn from_raw(raw: $raw) -> Outcome<Self> {
                Ok($convert(raw))
            }
        }
    )*};
}

by_value! {
    [T] *mut T => Id = |raw| Id(raw as u64);
    [] u64 => Id = Id;
    [T] *mut T => u64 = |raw| raw as u64;
    [T] *const T => u64 = |raw| raw as u64;
    [R, T: Stands<R>] *mut R => Items<T> = |raw| Items(raw as *mut T);
    [R, T: Stands<R>] *const R => Items<T> = |raw| Items(raw as *mut T);
}

/// Defines conversions of a pointer to a reference, optional and required.
macro_rules! by_reference {
    ($($raw:ty => $to:ty = $borrow:ident;)*) => {$(
        impl<'a, R, T: Stands<R>> FromRaw<$raw> for Option<$to> {
            unsafe fn from_raw(raw: $raw) -> Outcome<Self> {
                let raw = raw as *mut T;
                // SAFETY: the caller vouches for the pointer, and `Stands` for the type.
                if raw.is_aligned() { Ok(unsafe { raw.$borrow() }) } else { Err(CUDA_ERROR_INVALID_VALUE) }
            }
        }

        impl<'a, R, T: Stands<R>> FromRaw<$raw> for $to {
            unsafe fn from_raw(raw: $raw) -> Outcome<Self> {
                // SAFETY: the caller vouches for the pointer.
                unsafe { Option::<$to>::from_raw(raw) }?.ok_or(CUDA_ERROR_INVALID_VALUE)
            }
        }
    )*};
}

by_reference! {
    *mut R => &'a mut T = as_mut;
    *mut R => &'a T = as_ref;
    *const R => &'a T = as_ref;
}

impl FromRaw<*const c_char> for Option<&CStr> {
    unsafe fn from_raw(raw: *const c_char) -> Outcome<Self> {
        // SAFETY: the caller vouches for the string.
        Ok((!raw.is_null()).then(|| unsafe { CStr::from_ptr(raw) }))
    }
}

impl FromRaw<*const c_char> for &CStr {
    unsafe fn from_raw(raw: *const c_char) -> Outcome<Self> {
        // SAFETY: the caller vouches for the string.
        unsafe { Option::<&CStr>::from_raw(raw) }?.ok_or(CUDA_ERROR_INVALID_VALUE)
    }
}

/// The program's array, whose length another argument gives. Made only from an address that the program passed to the
/// current call, directly or inside a structure, and used only with the length that the program gave with it.
#[derive(Clone, Copy)]
pub struct Items<T>(*mut T);

impl<T: Copy> Items<T> {
    pub const NONE: Items<T> = Items(std::ptr::null_mut());

    /// For a pointer inside one of the program's structures or lists.
    pub fn inner<R>(raw: *const R) -> Items<T>
    where
        T: Stands<R>,
    {
        Items(raw as *mut T)
    }

    /// For an untyped address that the program gave, whose type another argument tells.
    pub fn at(address: u64) -> Items<T> {
        Items(address as *mut T)
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    pub fn get(self, index: usize) -> Outcome<T> {
        // SAFETY: see the type; no alignment is assumed.
        (!self.is_null()).then(|| unsafe { self.0.add(index).read_unaligned() }).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    pub fn set(self, index: usize, item: T) -> Outcome {
        // SAFETY: see the type; no alignment is assumed.
        (!self.is_null()).then(|| unsafe { self.0.add(index).write_unaligned(item) }).ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    pub fn read(self, count: usize) -> Outcome<Vec<T>> {
        (0..count).map(|index| self.get(index)).collect()
    }

    pub fn write(self, items: impl IntoIterator<Item = T>) -> Outcome {
        items.into_iter().enumerate().try_for_each(|(index, item)| self.set(index, item))
    }
}

impl Items<u8> {
    pub fn bytes<'a>(self, len_bytes: usize) -> &'a [u8] {
        // SAFETY: see the type.
        if self.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(self.0, len_bytes) } }
    }

    pub fn bytes_mut<'a>(self, len_bytes: usize) -> &'a mut [u8] {
        // SAFETY: see the type.
        if self.is_null() { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(self.0, len_bytes) } }
    }

    /// Writes as much of `text` as fits in `capacity` with a NUL, and gives its length without the NUL.
    pub fn write_text(self, text: &[u8], capacity: usize) -> Outcome<usize> {
        let len = text.len().min(capacity.checked_sub(1).ok_or(CUDA_ERROR_INVALID_VALUE)?);
        self.write(text[..len].iter().copied().chain([0])).map(|()| len)
    }
}
