//! Bounded stores on disk, by hash. Each is one file, so that a sandboxed worker needs nothing but a descriptor.
//!
//! Everything read is checked against its hash, and every failure is a miss: a damaged, full or read-only file, or
//! another process writing it meanwhile, costs time and never a wrong byte.
//!
//! [`ScratchFile`] is no cache, and shares only the cipher with them.

#![forbid(unsafe_code)]

mod cipher;
mod ring;
mod scratch;

use std::fs::File;

use cipher::apply_keystream;
use ring::Ring;
pub use scratch::ScratchFile;

pub type Hash = [u8; 32];

pub fn hash(bytes: &[u8]) -> Hash {
    blake3::hash(bytes).into()
}

/// A hint at a piece's content that costs next to nothing. Equal pieces have equal samples.
pub fn sample(piece: &[u8]) -> u32 {
    const WINDOW_BYTES: usize = 128;
    let mut hasher = blake3::Hasher::new();
    hasher.update(&(piece.len() as u64).to_le_bytes());
    let last = piece.len().saturating_sub(WINDOW_BYTES);
    for start in (0..=6).map(|sixth| last * sixth / 6) {
        hasher.update(&piece[start..piece.len().min(start + WINDOW_BYTES)]);
    }
    let hash = hasher.finalize();
    u32::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}

/// Pieces of uploads and of code, by the hash of their content.
///
/// Each piece is encrypted under a key that is derived from its hash, and filed under another derivation. The hash is
/// stored nowhere, so only somebody who has had a piece can read it.
pub struct PieceCache(Ring);

fn name_of(hash: &Hash) -> Hash {
    blake3::derive_key("Outboard cache 2: the name of a piece", hash)
}

/// A key encrypts only the one piece that it comes from, so it needs no nonce.
fn key_of(hash: &Hash) -> [u8; 32] {
    blake3::derive_key("Outboard cache 2: the key of a piece", hash)
}

impl PieceCache {
    /// A store in `file` that holds up to `capacity_bytes` of pieces.
    pub fn new(file: File, capacity_bytes: u64) -> PieceCache {
        PieceCache(Ring::new(file, *b"OBCACHE2", capacity_bytes))
    }

    /// Keeps a piece, if the file takes it.
    pub fn put(&self, piece: &[u8]) {
        let hash = hash(piece);
        let mut encrypted = piece.to_vec();
        if apply_keystream(&key_of(&hash), 0, &mut encrypted).is_ok() {
            let _ = self.0.put(&name_of(&hash), sample(piece), &encrypted);
        }
    }

    /// Fills `out` with the piece whose hash is `wanted`, if it is there and has that length.
    pub fn get(&self, wanted: &Hash, out: &mut [u8]) -> bool {
        let Some(entry) = self.0.find(&name_of(wanted)).filter(|entry| entry.len_bytes as usize == out.len()) else {
            return false;
        };
        self.0.read(&entry, out).is_ok() && apply_keystream(&key_of(wanted), 0, out).is_ok() && hash(out) == *wanted
    }

    /// The samples of the pieces that are probably there.
    pub fn samples(&self) -> Vec<u32> {
        self.0.entries().map(|entry| entry.note).collect()
    }
}

/// Answers, by their question.
pub struct AnswerCache(Ring);

fn seal(key: &Hash, answer: &[u8]) -> Hash {
    blake3::keyed_hash(key, answer).into()
}

impl AnswerCache {
    pub fn new(file: File, capacity_bytes: u64) -> AnswerCache {
        AnswerCache(Ring::new(file, *b"OBCACHE1", capacity_bytes))
    }

    pub fn put(&self, question: &[u8], answer: &[u8]) {
        let key = hash(question);
        let _ = self.0.put(&key, 0, &[&seal(&key, answer), answer].concat());
    }

    pub fn get(&self, question: &[u8]) -> Option<Vec<u8>> {
        let key = hash(question);
        let entry = self.0.find(&key)?;
        let mut bytes = vec![0; entry.len_bytes as usize];
        self.0.read(&entry, &mut bytes).ok()?;
        let (check, answer) = bytes.split_first_chunk()?;
        (*check == seal(&key, answer)).then(|| answer.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    fn piece(seed: u32) -> Vec<u8> {
        (0..25_000u32).flat_map(|index| (index * 31 + seed).to_le_bytes()).collect()
    }

    fn has(pieces: &PieceCache, seed: u32) -> bool {
        let (wanted, mut out) = (piece(seed), vec![0; 100_000]);
        let found = pieces.get(&hash(&wanted), &mut out);
        assert!(!found || out == wanted);
        found
    }

    #[test]
    fn the_oldest_pieces_make_room_and_the_file_stays_bounded() {
        let file = tempfile::tempfile().unwrap();
        let pieces = PieceCache::new(file.try_clone().unwrap(), 1_000_000);
        (0..35).for_each(|seed| pieces.put(&piece(seed)));
        assert_eq!(Vec::from_iter((0..35).filter(|seed| has(&pieces, *seed))), Vec::from_iter(25..35));
        let (mut samples, mut expected) = (pieces.samples(), Vec::from_iter((25..35).map(|seed| sample(&piece(seed)))));
        samples.sort_unstable();
        expected.sort_unstable();
        assert_eq!(samples, expected);
        assert_eq!(file.metadata().unwrap().len(), ring::DATA_AT + 1_000_000);
    }

    #[test]
    fn the_file_holds_neither_a_piece_nor_its_hash_nor_what_was_there_in_the_clear() {
        let named = tempfile::NamedTempFile::new().unwrap();
        let earlier = Ring::new(named.reopen().unwrap(), *b"OBCACHE1", 1 << 20);
        (1..4).for_each(|seed| earlier.put(&hash(&piece(seed)), 0, &piece(seed)).unwrap());
        let pieces = PieceCache::new(named.reopen().unwrap(), 1 << 20);
        pieces.put(&piece(1));
        assert!(has(&pieces, 1));
        let stored = std::fs::read(named.path()).unwrap();
        let holds = |bytes: &[u8]| stored.windows(16).any(|window| window == &bytes[..16]);
        assert!(![&piece(1)[..], &piece(3), &hash(&piece(1)), &key_of(&hash(&piece(1)))].into_iter().any(holds));
    }

    #[test]
    fn damage_anywhere_is_a_miss_and_heals() {
        for (at, len) in [(0, 64), (0, ring::DATA_AT), (ring::DATA_AT + 40, 1)] {
            let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
            let pieces = PieceCache::new(files[0].try_clone().unwrap(), 1 << 20);
            let answers = AnswerCache::new(files[1].try_clone().unwrap(), 1 << 20);
            for damaged in [true, false] {
                pieces.put(&piece(1));
                answers.put(b"question", &[7; 20]);
                for file in files.iter().filter(|_| damaged) {
                    file.write_all_at(&vec![0xff; len as usize], at).unwrap();
                }
                assert_eq!(has(&pieces, 1), !damaged);
                assert_eq!(answers.get(b"question"), (!damaged).then(|| vec![7; 20]));
                assert_eq!(answers.get(b"another"), None);
            }
        }
    }

    #[test]
    fn a_read_only_or_full_store_holds_nothing_new() {
        let named = tempfile::NamedTempFile::new().unwrap();
        for file in
            [File::open(named.path()).unwrap(), File::options().read(true).write(true).open("/dev/full").unwrap()]
        {
            let pieces = PieceCache::new(file, 1 << 20);
            pieces.put(&piece(1));
            assert!(!has(&pieces, 1) && pieces.samples().is_empty());
        }
    }
}
