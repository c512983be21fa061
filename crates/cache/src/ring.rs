//! The file of a cache: a header, a hash table of entries, and the values in a ring, where the newest overwrite the
//! oldest. Nothing here checks a value.
//!
//! A value's *position* counts the bytes that the ring had taken before it, and never wraps. A value is not split at
//! the ring's end. A file with another magic number counts as empty.
//!
//! A ring never fills its disk. Where the file may not grow, the ring starts over as it does at its capacity.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::hashing::Hash;

/// A key may stand in any entry of its bucket.
const BUCKET_ENTRIES: usize = 16;
const BUCKETS: usize = 2048;
const TABLE_OFFSET: u64 = 64;
/// Where the ring starts in the file.
pub const VALUES_OFFSET: u64 = TABLE_OFFSET + (BUCKETS * size_of::<Bucket>()) as u64;

const MAX_VALUE_BYTES: usize = 4 << 20;
/// Far more than a ring will ever take, and far from overflow.
const MAX_POSITION: u64 = 1 << 62;
/// A file grows only while the disk has this much free beyond twice the file's length.
const KEPT_FREE_BYTES: u64 = 16 << 20;

/// The start of the file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    /// The position after the newest value.
    head: U64,
}

/// An entry of the table, as it is stored. Zeroes are an empty entry.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    key: Hash,
    position: U64,
    len_bytes: U32,
    tag: U32,
}

impl Entry {
    /// The length of the value.
    pub fn len_bytes(&self) -> usize {
        self.len_bytes.get() as usize
    }

    /// The number that was stored beside the value.
    pub fn tag(&self) -> u32 {
        self.tag.get()
    }
}

type Bucket = [Entry; BUCKET_ENTRIES];

fn bucket_offset(key: &Hash) -> u64 {
    let index = usize::from(u16::from_le_bytes([key[0], key[1]])) % BUCKETS;
    TABLE_OFFSET + (index * size_of::<Bucket>()) as u64
}

/// A cache's file. Several processes may use it at once.
pub struct RingFile {
    file: File,
    magic: [u8; 8],
    capacity_bytes: u64,
}

impl RingFile {
    /// Uses `file` for up to `capacity_bytes` of values, in the format that `magic` names.
    pub fn new(file: File, magic: [u8; 8], capacity_bytes: u64) -> RingFile {
        RingFile { file, magic, capacity_bytes: capacity_bytes.max(1) }
    }

    /// The entries whose values the ring still holds.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        let mut table = vec![Entry::new_zeroed(); BUCKETS * BUCKET_ENTRIES];
        let head = self.read_entries(TABLE_OFFSET, &mut table);
        table.into_iter().filter(move |entry| self.holds(entry, head))
    }

    /// The entry for `key`, if the ring still holds its value.
    pub fn find(&self, key: &Hash) -> Option<Entry> {
        let mut bucket = Bucket::new_zeroed();
        let head = self.read_entries(bucket_offset(key), &mut bucket);
        bucket.into_iter().find(|entry| entry.key == *key && self.holds(entry, head))
    }

    /// Fills `out` with the value of `entry`, or with whatever has overwritten it meanwhile.
    pub fn read(&self, entry: &Entry, out: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(out, self.offset_of(entry.position.get()))
    }

    /// Stores `value` and `tag` under `key`. A value that is too large for the ring is left out.
    ///
    /// There is no lock, which a stopped process could hold for ever. Two writers that collide only lose their values.
    pub fn put(&self, key: &Hash, tag: u32, value: &[u8]) -> io::Result<()> {
        let len_bytes = value.len() as u64;
        if value.len() > MAX_VALUE_BYTES || len_bytes > self.capacity_bytes {
            return Ok(());
        }
        let position = self.next_position(len_bytes)?;
        let header = Header { magic: self.magic, head: U64::new(position + len_bytes) };
        self.file.write_all_at(header.as_bytes(), 0)?;
        self.file.write_all_at(value, self.offset_of(position))?;

        let entry =
            Entry { key: *key, position: position.into(), len_bytes: U32::new(len_bytes as u32), tag: tag.into() };
        let slot = self.slot_for(key);
        self.file.write_all_at(entry.as_bytes(), bucket_offset(key) + (slot * size_of::<Entry>()) as u64)
    }

    /// The position after the newest value, unless the file is empty, damaged or of another format.
    fn read_head(&self) -> Option<u64> {
        let mut header = Header::new_zeroed();
        self.file.read_exact_at(header.as_mut_bytes(), 0).ok()?;
        let head = header.head.get();
        (header.magic == self.magic && head < MAX_POSITION).then_some(head)
    }

    /// Fills `entries`, which are zeroed, from `offset` in the table. Returns the head that they are judged by.
    fn read_entries(&self, offset: u64, entries: &mut [Entry]) -> u64 {
        let head = self.read_head().unwrap_or(0);
        // What cannot be read stays zero, which is an empty entry.
        let _ = self.file.read_exact_at(entries.as_mut_bytes(), offset);
        head
    }

    /// Whether `entry` has a value that was written before `head`, and not yet overwritten.
    fn holds(&self, entry: &Entry, head: u64) -> bool {
        let age_bytes = head.saturating_sub(entry.position.get());
        (1..=MAX_VALUE_BYTES).contains(&entry.len_bytes()) && (1..=self.capacity_bytes).contains(&age_bytes)
    }

    fn offset_of(&self, position: u64) -> u64 {
        VALUES_OFFSET + position % self.capacity_bytes
    }

    /// Chooses the position for a new value: the head, or else the ring's beginning. Empties a file that has no head.
    fn next_position(&self, len_bytes: u64) -> io::Result<u64> {
        let head = match self.read_head() {
            Some(head) => head,
            None => {
                self.file.set_len(0)?;
                0
            }
        };
        if self.may_fill(head % self.capacity_bytes + len_bytes)? {
            return Ok(head);
        }
        if self.may_fill(len_bytes)? {
            return Ok(head.next_multiple_of(self.capacity_bytes));
        }
        Err(io::ErrorKind::StorageFull.into())
    }

    /// Whether the capacity and the disk allow values in the first `ring_bytes` of the ring.
    fn may_fill(&self, ring_bytes: u64) -> io::Result<bool> {
        if ring_bytes > self.capacity_bytes {
            return Ok(false);
        }
        let file_bytes = VALUES_OFFSET + ring_bytes;
        if file_bytes <= self.file.metadata()?.len() {
            return Ok(true);
        }
        let disk = rustix::fs::fstatvfs(&self.file)?;
        // A file system that has no size reports no blocks.
        let is_unbounded = disk.f_blocks == 0;
        let free_bytes = disk.f_bavail.saturating_mul(disk.f_frsize);
        Ok(is_unbounded || free_bytes >= 2 * file_bytes + KEPT_FREE_BYTES)
    }

    /// The index in its bucket of the entry that `key` takes: its own old one, else an empty one, else the oldest.
    fn slot_for(&self, key: &Hash) -> usize {
        #[derive(PartialEq, Eq, PartialOrd, Ord)]
        enum Preference {
            SameKey,
            Empty,
            InUse { position: u64 },
        }

        let mut bucket = Bucket::new_zeroed();
        let head = self.read_entries(bucket_offset(key), &mut bucket);
        let preference = |entry: &Entry| {
            if !self.holds(entry, head) {
                Preference::Empty
            } else if entry.key == *key {
                Preference::SameKey
            } else {
                Preference::InUse { position: entry.position.get() }
            }
        };
        (0..BUCKET_ENTRIES).min_by_key(|&slot| preference(&bucket[slot])).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAGIC: [u8; 8] = *b"TESTRING";

    /// A ring in a file that has its full length already, as Miri cannot ask how full a disk is.
    fn ring(capacity_bytes: u64) -> RingFile {
        let path = std::env::temp_dir().join(format!("outboard-ring-{}-{capacity_bytes}", std::process::id()));
        let file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        file.write_all_at(&MAGIC, 0).unwrap();
        file.set_len(VALUES_OFFSET + capacity_bytes).unwrap();
        RingFile::new(file, MAGIC, capacity_bytes)
    }

    /// Keys that differ, and share the second bucket.
    fn key(number: u8) -> Hash {
        let mut key = [number; 32];
        key[..2].copy_from_slice(&[1, 0]);
        key
    }

    fn value(ring: &RingFile, number: u8) -> Option<Vec<u8>> {
        let entry = ring.find(&key(number))?;
        let mut value = vec![0; entry.len_bytes()];
        ring.read(&entry, &mut value).unwrap();
        Some(value)
    }

    #[test]
    fn the_file_keeps_its_layout_and_a_value_is_not_split_at_the_end() {
        let ring = ring(10);
        ring.put(&key(1), 0, b"first!").unwrap();
        ring.put(&key(2), 9, b"second").unwrap();
        let stored = |offset, len| {
            let mut bytes = vec![0; len];
            ring.file.read_exact_at(&mut bytes, offset).unwrap();
            bytes
        };
        assert_eq!(stored(0, 16), b"TESTRING\x10\0\0\0\0\0\0\0");
        assert_eq!(stored(64 + 768, 48), [&key(2)[..], b"\x0a\0\0\0\0\0\0\0\x06\0\0\0\x09\0\0\0"].concat());
        assert_eq!(stored(64 + 2048 * 768, 6), b"second");
        assert_eq!(value(&ring, 1), None);
    }

    #[test]
    fn a_key_takes_its_own_entry_or_else_the_oldest_of_a_full_bucket() {
        let ring = ring(1000);
        for number in 0..16 {
            ring.put(&key(number), 0, &[number]).unwrap();
        }
        ring.put(&key(0), 0, b"again").unwrap();
        ring.put(&key(16), 0, &[16]).unwrap();
        assert_eq!(value(&ring, 0).unwrap(), b"again");
        assert_eq!(value(&ring, 1), None);
        for number in 2..=16 {
            assert_eq!(value(&ring, number).unwrap(), [number]);
        }
    }
}
