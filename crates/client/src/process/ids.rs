//! Making up ids, and the handles that carry them to the program.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use outboard_protocol::calls::TypedId;

use crate::errors::Outcome;

/// Returns a number that this process has not used before.
pub fn new_number() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

/// A handle as it lies in the program's memory: the bits of an id of the type `T`, null, or anything else.
#[repr(transparent)]
pub struct Handle<T> {
    /// The handle's value.
    pub bits: u64,
    kind: PhantomData<T>,
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Handle<T> {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> Default for Handle<T> {
    fn default() -> Handle<T> {
        Handle::NULL
    }
}

impl<T> Handle<T> {
    /// The null handle.
    pub const NULL: Handle<T> = Handle::from_bits(0);

    /// Makes a handle of any value.
    pub const fn from_bits(bits: u64) -> Handle<T> {
        Handle { bits, kind: PhantomData }
    }

    /// Takes a handle from one of the program's structures.
    pub fn from_pointer<R>(pointer: *mut R) -> Handle<T> {
        Handle::from_bits(pointer as u64)
    }

    /// Returns the handle for one of the program's structures.
    pub fn to_pointer<R>(self) -> *mut R {
        self.bits as *mut R
    }
}

impl<T: TypedId> Handle<T> {
    /// Returns the id, or the error that NVIDIA's driver gives for a bad handle of this kind.
    pub fn id(self) -> Outcome<T> {
        T::from_handle(self.bits)
    }

    /// As [`Handle::id`], where the handle may be null.
    pub fn optional_id(self) -> Outcome<Option<T>> {
        if self.bits == 0 { Ok(None) } else { self.id().map(Some) }
    }
}

impl<T: TypedId> From<T> for Handle<T> {
    fn from(id: T) -> Handle<T> {
        Handle::from_bits(id.bits())
    }
}

impl<T: TypedId> From<Option<T>> for Handle<T> {
    fn from(id: Option<T>) -> Handle<T> {
        id.map_or(Handle::NULL, Handle::from)
    }
}
