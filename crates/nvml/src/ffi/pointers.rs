//! The program's pointers, each wrapped together with what is known of its length.
//!
//! Making a wrapper is `unsafe`, and its methods are safe for every argument. A wrapper must not outlive the call in
//! which the program passed the pointer. A null pointer is an invalid argument, and no alignment is assumed.

use std::ffi::{CStr, c_char};

use outboard_abi::nvml::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::fields::{FieldId, FieldValue};
use crate::outcome::Outcome;
use crate::pci::ShortPciInfo;

fn check_not_null<T>(pointer: *const T) -> Outcome {
    if pointer.is_null() { Err(NVML_ERROR_INVALID_ARGUMENT) } else { Ok(()) }
}

/// An input of the type `T`.
pub struct In<T>(*const T);

impl<T: FromBytes> In<T> {
    /// # Safety
    /// `pointer` must be null, or readable for one `T`.
    pub unsafe fn new(pointer: *const T) -> In<T> {
        In(pointer)
    }

    /// Returns a copy of the input.
    pub fn read(&self) -> Outcome<T> {
        check_not_null(self.0)?;
        // SAFETY: the pointer is not null, so the caller of `new` guarantees it. Any bytes are a valid `T`.
        Ok(unsafe { self.0.read_unaligned() })
    }
}

/// An output of the type `T`.
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// # Safety
    /// `pointer` must be null, or writable for one `T`.
    pub unsafe fn new(pointer: *mut T) -> Out<T> {
        Out(pointer)
    }

    /// Refuses a null pointer, for a call that reports that before its other errors.
    pub fn check_not_null(&self) -> Outcome {
        check_not_null(self.0)
    }

    /// Writes the output.
    pub fn write(&self, value: T) -> Outcome {
        self.check_not_null()?;
        // SAFETY: the pointer is not null, so the caller of `new` guarantees it.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// Writes the output from its bytes.
    pub fn write_bytes(&self, bytes: &[u8]) -> Outcome {
        // SAFETY: the caller of `new` guarantees the room for one `T`.
        unsafe { BytesOut::new(self.0.cast(), size_of::<T>()) }.write(bytes)
    }
}

/// An `nvmlPciInfo_t` as the calls' earlier versions take it, which ends before the longer bus id.
pub struct ShortPciOut(Out<ShortPciInfo>);

impl ShortPciOut {
    /// # Safety
    /// `pointer` must be null, or writable up to the field `busId`.
    pub unsafe fn new(pointer: *mut nvmlPciInfo_t) -> ShortPciOut {
        // SAFETY: the caller guarantees the size of a `ShortPciInfo`.
        ShortPciOut(unsafe { Out::new(pointer.cast()) })
    }

    /// Writes the output.
    pub fn write(&self, info: ShortPciInfo) -> Outcome {
        self.0.write(info)
    }
}

/// An output of bytes.
pub struct BytesOut {
    start: *mut u8,
    room_bytes: usize,
}

impl BytesOut {
    /// # Safety
    /// `start` must be null, or writable for `room_bytes`.
    pub unsafe fn new(start: *mut u8, room_bytes: usize) -> BytesOut {
        BytesOut { start, room_bytes }
    }

    /// Whether the program has left this output out.
    pub fn is_null(&self) -> bool {
        self.start.is_null()
    }

    /// Returns how many bytes fit.
    pub fn room_bytes(&self) -> usize {
        self.room_bytes
    }

    /// Writes `bytes` at the start of the output. Nothing is written if they do not all fit.
    pub fn write(&self, bytes: &[u8]) -> Outcome {
        check_not_null(self.start)?;
        if bytes.len() > self.room_bytes {
            return Err(NVML_ERROR_INSUFFICIENT_SIZE);
        }
        // SAFETY: the pointer is not null, and the bytes fit the room that the caller of `new` guarantees.
        unsafe { self.start.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

/// An input that is a C string.
pub struct TextIn(*const c_char);

impl TextIn {
    /// # Safety
    /// `pointer` must be null, or point to text that ends with a NUL.
    pub unsafe fn new(pointer: *const c_char) -> TextIn {
        TextIn(pointer)
    }

    /// Returns a copy of the text.
    pub fn read(&self) -> Outcome<String> {
        check_not_null(self.0)?;
        // SAFETY: the pointer is not null, so the caller of `new` guarantees the text and its NUL.
        let text = unsafe { CStr::from_ptr(self.0) };
        Ok(text.to_string_lossy().into_owned())
    }
}

/// An output that is a C string.
pub struct TextOut(BytesOut);

impl TextOut {
    /// # Safety
    /// `start` must be null, or writable for `room_bytes`.
    pub unsafe fn new(start: *mut c_char, room_bytes: u32) -> TextOut {
        // SAFETY: the caller guarantees the same.
        TextOut(unsafe { BytesOut::new(start.cast(), room_bytes as usize) })
    }

    /// Writes `text` and a NUL. Nothing is written if they do not both fit.
    pub fn write(&self, text: &[u8]) -> Outcome {
        self.0.write(&[text, &[0]].concat())
    }

    /// Writes as much of `text` as fits, and a NUL.
    pub fn write_truncated(&self, text: &[u8]) -> Outcome {
        let max_bytes = self.0.room_bytes.checked_sub(1).ok_or(NVML_ERROR_INVALID_ARGUMENT)?;
        self.write(&text[..text.len().min(max_bytes)])
    }
}

/// An output that is an array, whose length the program gives.
pub struct ArrayOut<T> {
    start: *mut T,
    len: usize,
}

impl<T> ArrayOut<T> {
    /// # Safety
    /// `start` must be null, or writable for `len` items.
    pub unsafe fn new(len: u32, start: *mut T) -> ArrayOut<T> {
        ArrayOut { start, len: len as usize }
    }

    /// Writes `items` until they end or the array is full.
    pub fn fill(&self, items: impl IntoIterator<Item = T>) -> Outcome {
        check_not_null(self.start)?;
        for (index, item) in items.into_iter().take(self.len).enumerate() {
            // SAFETY: the pointer is not null, and `index` is below the length that the caller of `new` guarantees.
            unsafe { self.start.add(index).write_unaligned(item) };
        }
        Ok(())
    }
}

/// An output that is a list. Its count holds the room for items before the call, and the number of items after it.
pub struct ListOut<T> {
    /// `None` if the pointer to the count is null.
    room: Option<u32>,
    count: Out<u32>,
    items: ArrayOut<T>,
}

impl<T> ListOut<T> {
    /// # Safety
    /// `count` must be null, or readable and writable. `items` must be null, or writable for `*count` items.
    pub unsafe fn new(count: *mut u32, items: *mut T) -> ListOut<T> {
        // SAFETY: the caller guarantees both pointers. The room is read once, before anything can overwrite it.
        unsafe {
            let room = In::new(count).read().ok();
            ListOut { room, count: Out::new(count), items: ArrayOut::new(room.unwrap_or(0), items) }
        }
    }

    /// Returns how many items fit.
    pub fn room(&self) -> Outcome<usize> {
        self.room.map(|room| room as usize).ok_or(NVML_ERROR_INVALID_ARGUMENT)
    }

    /// Writes only the number of items.
    pub fn write_count(&self, count: usize) -> Outcome {
        self.count.write(count as u32)
    }

    /// Writes the number of items, and then the items if they all fit.
    pub fn write(&self, items: Vec<T>) -> Outcome {
        self.write_count(items.len())?;
        if items.len() > self.room()? {
            return Err(NVML_ERROR_INSUFFICIENT_SIZE);
        }
        if items.is_empty() { Ok(()) } else { self.items.fill(items) }
    }
}

/// A structure whose first word holds its version and size. It is a whole `T` only if that word says so.
pub struct Versioned<T>(*mut T);

impl<T> Versioned<T> {
    /// # Safety
    /// `pointer` must be null, or point to a structure of the size that its first word holds.
    pub unsafe fn new(pointer: *mut T) -> Versioned<T> {
        Versioned(pointer)
    }

    /// Checks that the structure is version `number` of `T`, and returns its first word.
    fn check_version(&self, number: u8) -> Outcome<u32> {
        // SAFETY: the caller of `new` guarantees the first word.
        let found = unsafe { In::new(self.0.cast::<u32>()) }.read()?;
        let expected = u32::from(number) << 24 | size_of::<T>() as u32;
        if found == expected { Ok(found) } else { Err(NVML_ERROR_ARGUMENT_VERSION_MISMATCH) }
    }

    /// Returns the structure's first word and the structure as an output, if it is version `number` of `T`.
    pub fn into_out(self, number: u8) -> Outcome<(u32, Out<T>)> {
        let version = self.check_version(number)?;
        // SAFETY: the first word holds the size of `T`, so the caller of `new` guarantees a whole one.
        Ok((version, unsafe { Out::new(self.0) }))
    }
}

/// A UUID, in either form in which a program may give it.
pub enum Uuid {
    /// Text such as `GPU-` and 32 digits with dashes.
    Text(String),
    /// The 16 bytes.
    Bytes([u8; 16]),
}

/// An input that is an `nvmlUUID_t`.
pub struct UuidIn(Versioned<nvmlUUID_t>);

impl UuidIn {
    /// # Safety
    /// `pointer` must be null, or point to a structure of the size that its first word holds. The member of the union
    /// that the structure's type names must be set.
    pub unsafe fn new(pointer: *const nvmlUUID_t) -> UuidIn {
        // SAFETY: the caller guarantees the same, and nothing is written through the pointer.
        UuidIn(unsafe { Versioned::new(pointer.cast_mut()) })
    }

    /// Returns a copy of the UUID.
    pub fn read(&self) -> Outcome<Uuid> {
        /// The length of the union's text, without its NUL, which the program may have left out.
        const TEXT_BYTES: usize = 40;
        self.0.check_version(1)?;
        // SAFETY: the first word holds the structure's size, so the caller of `new` guarantees all of it.
        let uuid = unsafe { self.0.0.read_unaligned() };
        match uuid.type_ {
            NVML_UUID_TYPE_ASCII => {
                // SAFETY: the caller of `new` guarantees the member that the type names.
                let text = unsafe { uuid.value.str_ };
                let text = text[..TEXT_BYTES].as_bytes().split(|byte| *byte == 0).next().unwrap_or_default();
                Ok(Uuid::Text(String::from_utf8_lossy(text).into_owned()))
            }
            // SAFETY: the caller of `new` guarantees the member that the type names.
            NVML_UUID_TYPE_BINARY => Ok(Uuid::Bytes(unsafe { uuid.value.bytes })),
            _ => Err(NVML_ERROR_INVALID_ARGUMENT),
        }
    }
}

/// An `nvmlProcessDetailList_t`, which asks for one kind of program and points to the room for them.
pub struct DetailList(Versioned<nvmlProcessDetailList_t>);

impl DetailList {
    /// # Safety
    /// `pointer` must be null, or readable and writable for the size that its first word holds. The structure's array
    /// must be null, or writable for as many entries as the structure says.
    pub unsafe fn new(pointer: *mut nvmlProcessDetailList_t) -> DetailList {
        // SAFETY: the caller guarantees the same.
        DetailList(unsafe { Versioned::new(pointer) })
    }

    /// Returns the structure's mode, and its list.
    pub fn into_mode_and_list(self) -> Outcome<(u32, ListOut<nvmlProcessDetail_v1_t>)> {
        self.0.check_version(1)?;
        let pointer = self.0.0;
        // SAFETY: the first word holds the structure's size, so the caller of `new` guarantees it and its array.
        unsafe {
            let structure = pointer.read_unaligned();
            Ok((structure.mode, ListOut::new(&raw mut (*pointer).numProcArrayEntries, structure.procArray)))
        }
    }
}

/// An array of `nvmlFieldValue_t`, in which the program has filled in the ids.
pub struct FieldArray {
    start: *mut FieldValue,
    len: i32,
}

impl FieldArray {
    /// # Safety
    /// `start` must be null, or readable and writable for `len` items.
    pub unsafe fn new(len: i32, start: *mut nvmlFieldValue_t) -> FieldArray {
        FieldArray { start: start.cast(), len }
    }

    fn checked_len(&self) -> Outcome<u32> {
        check_not_null(self.start)?;
        u32::try_from(self.len).map_err(|_| NVML_ERROR_INVALID_ARGUMENT)
    }

    /// Returns the ids of the fields that the program asks for.
    pub fn ids(&self) -> Outcome<Vec<FieldId>> {
        let mut ids = Vec::new();
        for index in 0..self.checked_len()? as usize {
            // SAFETY: the caller of `new` guarantees this item, which starts with its id.
            let id = unsafe { In::new(self.start.add(index).cast::<FieldId>()) };
            ids.push(id.read()?);
        }
        Ok(ids)
    }

    /// Overwrites the array's items with `values`.
    pub fn write(&self, values: Vec<FieldValue>) -> Outcome {
        // SAFETY: the caller of `new` guarantees this many items, and a `FieldValue` has the size of one.
        unsafe { ArrayOut::new(self.checked_len()?, self.start) }.fill(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_never_passes_the_room_that_the_program_gave() {
        let mut buffer = [b'x'; 6];
        // SAFETY: the buffer is longer than the room, and outlives the wrapper's last use.
        let out = unsafe { TextOut::new(buffer.as_mut_ptr().cast(), 4) };
        assert_eq!(out.write(b"abcd"), Err(NVML_ERROR_INSUFFICIENT_SIZE));
        assert_eq!(out.write_truncated(b"abcdefgh"), Ok(()));
        assert_eq!(&buffer, b"abc\0xx");
    }

    #[test]
    fn a_list_keeps_to_its_first_room_after_a_larger_count_was_written() {
        let mut count = 1;
        let mut items = [0u8; 3];
        // SAFETY: the array is longer than the count, and both outlive the wrapper's last use.
        let list = unsafe { ListOut::new(&raw mut count, items.as_mut_ptr()) };
        for _ in 0..2 {
            assert_eq!(list.write(vec![1, 2, 3]), Err(NVML_ERROR_INSUFFICIENT_SIZE));
        }
        assert_eq!((count, items), (3, [0; 3]));
    }
}
