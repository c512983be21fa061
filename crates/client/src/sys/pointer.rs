//! A pointer from the program whose length or type the pointer alone does not tell.

use crate::errors::{Outcome, require};

/// An address that the program passed, as that of one `T` or of a list of them. It may be null or unaligned.
///
/// Making one is safe, and following it is not. Each `unsafe` method checks for null, and otherwise requires that the
/// memory which it touches is valid for that access.
pub struct Ptr<T>(*mut T);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Ptr<T> {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Ptr<T> {
    /// The null pointer.
    pub const NULL: Ptr<T> = Ptr(std::ptr::null_mut());

    /// Wraps a pointer.
    pub fn new(pointer: *const T) -> Ptr<T> {
        Ptr(pointer.cast_mut())
    }

    /// Wraps an address.
    pub fn at(address: u64) -> Ptr<T> {
        Ptr(address as *mut T)
    }

    /// Whether the pointer is null.
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Returns the address.
    pub fn address(self) -> u64 {
        self.0 as u64
    }

    /// Returns the same address as that of another type.
    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// Returns the pointer to an item of the list. A null pointer stays null.
    pub fn item(self, index: usize) -> Ptr<T> {
        if self.is_null() { self } else { Ptr(self.0.wrapping_add(index)) }
    }

    /// Returns the pointer to a field of the structure. A null pointer stays null.
    pub fn field<U>(self, offset_bytes: usize) -> Ptr<U> {
        self.cast::<u8>().item(offset_bytes).cast()
    }
}

impl<T: Copy> Ptr<T> {
    /// Reads one value.
    ///
    /// # Safety
    /// The pointer must be null, or readable for one `T`.
    pub unsafe fn read(self) -> Outcome<T> {
        require(!self.is_null())?;
        // SAFETY: the caller vouches for the pointer, and no alignment is assumed.
        Ok(unsafe { self.0.read_unaligned() })
    }

    /// Writes one value.
    ///
    /// # Safety
    /// The pointer must be null, or writable for one `T`.
    pub unsafe fn write(self, value: T) -> Outcome {
        require(!self.is_null())?;
        // SAFETY: the caller vouches for the pointer, and no alignment is assumed.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// Reads a list. An empty list may be null.
    ///
    /// # Safety
    /// The pointer must be null, or readable for `count` items.
    pub unsafe fn read_list(self, count: usize) -> Outcome<Vec<T>> {
        // SAFETY: the caller vouches for each of these items.
        (0..count).map(|index| unsafe { self.item(index).read() }).collect()
    }

    /// Writes the first `capacity` of `items`, or all if there are fewer.
    ///
    /// # Safety
    /// The pointer must be null, or writable for `capacity` items.
    pub unsafe fn write_list(self, capacity: usize, items: impl IntoIterator<Item = T>) -> Outcome {
        for (index, item) in items.into_iter().take(capacity).enumerate() {
            // SAFETY: the index is below the capacity, for which the caller vouches.
            unsafe { self.item(index).write(item) }?;
        }
        Ok(())
    }
}

impl Ptr<u8> {
    /// Borrows bytes. The pointer may be null only if there are none.
    ///
    /// # Safety
    /// The pointer must be null, or readable for `len_bytes` during `'a`.
    pub unsafe fn bytes<'a>(self, len_bytes: usize) -> Outcome<&'a [u8]> {
        if len_bytes == 0 {
            return Ok(&[]);
        }
        require(!self.is_null())?;
        // SAFETY: the caller vouches for the bytes.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len_bytes) })
    }

    /// Writes as much of `text` as fits with a NUL after it, and returns the length without the NUL.
    ///
    /// # Safety
    /// The pointer must be null, or writable for `capacity` bytes.
    pub unsafe fn write_text(self, capacity: usize, text: &[u8]) -> Outcome<usize> {
        require(capacity > 0)?;
        let len = text.len().min(capacity - 1);
        // SAFETY: the caller vouches for the capacity.
        unsafe { self.write_list(capacity, text[..len].iter().copied().chain([0])) }?;
        Ok(len)
    }
}
