//! The file of a store: a header, a table of entries, and values in a ring, where the newest overwrite the oldest.
//!
//! The header is a mark that names the format, and how many bytes the ring has taken in all. An entry is a key, the
//! value's position in that count, its length and a note. Numbers are little-endian. A file with another mark is empty.
//!
//! A ring never fills its disk: where it may not grow, it starts over from its beginning, as at its capacity.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::Hash;

const TABLE_AT: u64 = 64;
const ENTRY_BYTES: usize = 48;
/// A key may stand in any of its bucket's entries.
const BUCKET_ENTRIES: usize = 16;
const BUCKET_BYTES: usize = BUCKET_ENTRIES * ENTRY_BYTES;
const BUCKETS: usize = 2048;
pub const DATA_AT: u64 = TABLE_AT + (BUCKETS * BUCKET_BYTES) as u64;
const MAX_VALUE_BYTES: u32 = 4 << 20;
/// Far more than a ring will ever take, and far from overflow.
const MAX_POSITION: u64 = 1 << 62;
/// A file grows only while the disk has this much free beyond twice the file's length.
const KEPT_FREE_BYTES: u64 = 16 << 20;

pub struct Ring {
    file: File,
    mark: [u8; 8],
    capacity_bytes: u64,
}

pub struct Entry {
    key: Hash,
    position: u64,
    pub len_bytes: u32,
    pub note: u32,
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

impl Entry {
    fn parse(bytes: &[u8]) -> Entry {
        let (position, len_bytes, note) = (field(bytes, 32), field(bytes, 40), field(bytes, 44));
        Entry {
            key: field(bytes, 0),
            position: u64::from_le_bytes(position),
            len_bytes: u32::from_le_bytes(len_bytes),
            note: u32::from_le_bytes(note),
        }
    }
}

fn bucket_at(key: &Hash) -> u64 {
    TABLE_AT + (usize::from(u16::from_le_bytes(field(key, 0))) % BUCKETS * BUCKET_BYTES) as u64
}

impl Ring {
    pub fn new(file: File, mark: [u8; 8], capacity_bytes: u64) -> Ring {
        Ring { file, mark, capacity_bytes: capacity_bytes.max(1) }
    }

    fn head(&self) -> Option<u64> {
        let mut header = [0; 16];
        self.file.read_exact_at(&mut header, 0).ok()?;
        Some(u64::from_le_bytes(field(&header, 8))).filter(|head| header[..8] == self.mark && *head < MAX_POSITION)
    }

    /// Each entry of a part of the table, or `None` where the ring does not hold a value.
    fn table(&self, at: u64, len_bytes: usize) -> Vec<Option<Entry>> {
        let (head, mut bytes) = (self.head().unwrap_or(0), vec![0; len_bytes]);
        // What cannot be read stays zero, which is an empty entry.
        let _ = self.file.read_exact_at(&mut bytes, at);
        let held = |entry: &Entry| {
            let age = head.checked_sub(entry.position);
            (1..=MAX_VALUE_BYTES).contains(&entry.len_bytes)
                && age.is_some_and(|age| (1..=self.capacity_bytes).contains(&age))
        };
        bytes.chunks_exact(ENTRY_BYTES).map(|bytes| Some(Entry::parse(bytes)).filter(held)).collect()
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.table(TABLE_AT, BUCKETS * BUCKET_BYTES).into_iter().flatten()
    }

    pub fn find(&self, key: &Hash) -> Option<Entry> {
        self.table(bucket_at(key), BUCKET_BYTES).into_iter().flatten().find(|entry| entry.key == *key)
    }

    pub fn read(&self, entry: &Entry, out: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(out, DATA_AT + entry.position % self.capacity_bytes)
    }

    /// Whether values may reach up to the offset `end` in the ring.
    fn has_room(&self, end: u64) -> io::Result<bool> {
        if end > self.capacity_bytes {
            return Ok(false);
        }
        let len_bytes = DATA_AT + end;
        if len_bytes <= self.file.metadata()?.len() {
            return Ok(true);
        }
        let disk = rustix::fs::fstatvfs(&self.file)?;
        // A file system that has no size reports no blocks.
        Ok(disk.f_blocks == 0 || disk.f_bavail.saturating_mul(disk.f_frsize) >= 2 * len_bytes + KEPT_FREE_BYTES)
    }

    pub fn put(&self, key: &Hash, note: u32, value: &[u8]) -> io::Result<()> {
        let len = value.len() as u64;
        if len > self.capacity_bytes.min(MAX_VALUE_BYTES.into()) {
            return Ok(());
        }
        // No lock, which a stopped process could hold for ever: two writers that collide only lose their values.
        let mut position = match self.head() {
            Some(head) => head,
            None => self.file.set_len(0).map(|()| 0)?,
        };
        if !self.has_room(position % self.capacity_bytes + len)? {
            position = position.next_multiple_of(self.capacity_bytes);
            if !self.has_room(len)? {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        self.file.write_all_at(&[self.mark, (position + len).to_le_bytes()].concat(), 0)?;
        self.file.write_all_at(value, DATA_AT + position % self.capacity_bytes)?;

        // Its own old entry, else an empty one, else the oldest.
        let rank = |entry: &Option<Entry>| {
            entry.as_ref().map_or(1, |entry| if entry.key == *key { 0 } else { 2 + entry.position })
        };
        let bucket = self.table(bucket_at(key), BUCKET_BYTES);
        let slot = (0..BUCKET_ENTRIES).min_by_key(|slot| rank(&bucket[*slot])).unwrap_or(0);
        let entry = [&key[..], &position.to_le_bytes(), &(len as u32).to_le_bytes(), &note.to_le_bytes()].concat();
        self.file.write_all_at(&entry, bucket_at(key) + (slot * ENTRY_BYTES) as u64)
    }
}
