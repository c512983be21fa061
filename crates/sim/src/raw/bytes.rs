//! [`Bytes`], the view through which kernels, copies and memsets touch memory.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// What is done with memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The memory is only read.
    Read,
    /// The memory is written, and perhaps read too.
    Write,
}

/// A range of memory that the host and other processes may be using at the same time, as they may a real GPU's.
///
/// Loads and stores are atomic. Bulk copies are not, so a program that races with one gets torn data, as on a real GPU.
/// Each method panics rather than touch memory that is out of range, misaligned or read-only.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    start: *mut u8,
    len: usize,
    access: Access,
    lifetime: PhantomData<&'a [AtomicU8]>,
}

/// An atomic integer: any bytes are a valid value, and a shared reference allows them to change.
trait AtomicInteger {}
impl AtomicInteger for AtomicU8 {}
impl AtomicInteger for AtomicU16 {}
impl AtomicInteger for AtomicU32 {}
impl AtomicInteger for AtomicU64 {}

/// Evaluates `$body` with `$cell` bound to element `$index` of `$bytes`, as the atomic integer of `$size` bytes.
macro_rules! with_element {
    ($bytes:expr, $index:expr, $size:expr, |$cell:ident| $body:expr) => {
        match $size {
            4 => with_element!(@as AtomicU32, $bytes, $index, $cell, $body),
            8 => with_element!(@as AtomicU64, $bytes, $index, $cell, $body),
            2 => with_element!(@as AtomicU16, $bytes, $index, $cell, $body),
            _ => with_element!(@as AtomicU8, $bytes, $index, $cell, $body),
        }
    };
    (@as $atomic:ty, $bytes:expr, $index:expr, $cell:ident, $body:expr) => {{
        let $cell = &$bytes.elements::<$atomic>()[$index];
        $body
    }};
}

#[allow(clippy::unnecessary_cast, reason = "one expression serves every width")]
impl<'a> Bytes<'a> {
    /// Views `len` bytes at an address.
    ///
    /// # Safety
    /// For all of `'a`, the address must not be null, the range must allow `access`, and no Rust reference other than
    /// one to atomics may be used to reach it.
    #[inline(always)]
    pub(super) unsafe fn from_raw(start: *mut u8, len: usize, access: Access) -> Self {
        Bytes { start, len, access, lifetime: PhantomData }
    }

    /// Views words that the caller has to itself.
    #[inline(always)]
    pub fn of_words(words: &'a mut [u64]) -> Self {
        // SAFETY: the words are borrowed exclusively for `'a`.
        unsafe { Bytes::from_raw(words.as_mut_ptr().cast(), size_of_val(words), Access::Write) }
    }

    /// Views words that are shared.
    #[inline(always)]
    pub fn of_atomics(words: &'a [AtomicU64]) -> Self {
        // SAFETY: the words are borrowed for `'a`, and atomics may be changed through a shared reference.
        unsafe { Bytes::from_raw(words.as_ptr().cast_mut().cast(), size_of_val(words), Access::Write) }
    }

    /// Returns the number of bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Returns the `len` bytes at an offset, unless they reach past the end.
    #[inline(always)]
    pub fn range(self, offset: usize, len: usize) -> Option<Self> {
        let fits = offset <= self.len && len <= self.len - offset;
        fits.then_some(Bytes { start: self.start.wrapping_add(offset), len, ..self })
    }

    /// Returns all bytes from an offset on, unless the offset is past the end.
    pub fn skip(self, offset: usize) -> Option<Self> {
        self.range(offset, self.len.checked_sub(offset)?)
    }

    /// Returns the first `len` bytes, or all if there are fewer.
    pub fn take(self, len: usize) -> Self {
        Bytes { len: len.min(self.len), ..self }
    }

    #[inline(always)]
    fn elements<A: AtomicInteger>(self) -> &'a [A] {
        let start = self.start.cast::<A>();
        assert!(start.is_aligned());
        // SAFETY: the start is aligned, and the elements lie in the range, for which the maker of this view vouched.
        unsafe { std::slice::from_raw_parts(start, self.len / size_of::<A>()) }
    }

    #[inline(always)]
    fn assert_writable(self) {
        assert!(self.access == Access::Write);
    }

    /// Loads element `index`, where each element has `size` bytes: 1, 2, 4 or 8.
    #[inline(always)]
    pub fn load(self, index: usize, size: usize) -> u64 {
        with_element!(self, index, size, |cell| cell.load(Acquire) as u64)
    }

    /// Stores the low `size` bytes of a value as element `index`.
    #[inline(always)]
    pub fn store(self, index: usize, size: usize, value: u64) {
        self.assert_writable();
        with_element!(self, index, size, |cell| cell.store(value as _, Release))
    }

    /// Loads one element of `size` bytes from each of some byte offsets, which are multiples of that size.
    #[inline(always)]
    pub fn gather<const N: usize>(self, size: usize, offsets: &[u64; N]) -> [u64; N] {
        // The common sizes have arms of their own, so that the size is not tested again for each element.
        match size {
            4 => offsets.map(|offset| self.load(offset as usize / 4, 4)),
            8 => offsets.map(|offset| self.load(offset as usize / 8, 8)),
            _ => offsets.map(|offset| self.load(offset as usize >> size.ilog2(), size)),
        }
    }

    /// Takes the whole range as one integer, atomically replaces it by `change` of it, and returns the old value.
    #[inline(always)]
    pub fn update(self, change: &dyn Fn(u64) -> u64) -> u64 {
        self.assert_writable();
        with_element!(self, 0, self.len, |cell| {
            let (Ok(old) | Err(old)) = cell.fetch_update(SeqCst, SeqCst, |old| Some(change(old as u64) as _));
            old as u64
        })
    }

    /// Copies all of `source`, which may overlap this range, to the start of this range.
    pub fn copy_from(self, source: Bytes) {
        self.assert_writable();
        assert!(source.len <= self.len);
        // SAFETY: the makers of the two views vouched for them, and this one is writable and long enough.
        unsafe { std::ptr::copy(source.start, self.start, source.len) };
    }

    /// Copies a slice into this range at an offset.
    #[inline(always)]
    pub fn write(self, offset: usize, source: &[u8]) {
        self.assert_writable();
        let target = self.range(offset, source.len()).expect("the bytes fit in the range");
        // SAFETY: the maker of this view vouched for it, and the target is a writable part of it.
        unsafe { std::ptr::copy(source.as_ptr(), target.start, source.len()) };
    }

    /// Appends a copy of the range to a vector.
    pub fn append_to(self, vector: &mut Vec<u8>) {
        vector.reserve(self.len);
        // SAFETY: the maker of this view vouched for it. The vector has room for the bytes, which the copy initialises.
        unsafe {
            std::ptr::copy(self.start, vector.as_mut_ptr().add(vector.len()), self.len);
            vector.set_len(vector.len() + self.len);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn a_view_refuses_what_is_out_of_range_misaligned_or_read_only() {
        let panics = |misuse: fn(Bytes)| catch_unwind(|| misuse(Bytes::of_words(&mut [0; 2]))).is_err();
        assert!(!panics(|bytes| bytes.store(3, 4, 1)));
        assert!(panics(|bytes| bytes.store(4, 4, 1)));
        assert!(panics(|bytes| bytes.write(15, &[1, 2])));
        assert!(panics(|bytes| bytes.take(8).copy_from(bytes)));
        assert!(panics(|bytes| bytes.skip(2).unwrap().store(0, 4, 1)));
        assert!(panics(|bytes| Bytes { access: Access::Read, ..bytes }.store(0, 4, 1)));
        assert!(Bytes::of_words(&mut [0; 2]).range(8, usize::MAX).is_none());
    }
}
