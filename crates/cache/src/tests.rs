//! Both caches on real files.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::pieces::key_of;
use crate::ring::{self, RingFile};
use crate::{AnswerCache, PieceCache, hash, sample};

fn piece(seed: u32) -> Vec<u8> {
    (0..25_000u32).flat_map(|index| (index * 31 + seed).to_le_bytes()).collect()
}

fn has(pieces: &PieceCache, seed: u32) -> bool {
    let wanted = piece(seed);
    let mut out = vec![0; 100_000];
    let found = pieces.get(&hash(&wanted), &mut out);
    assert!(!found || out == wanted);
    found
}

#[test]
fn the_oldest_pieces_make_room_and_the_file_stays_bounded() {
    let file = tempfile::tempfile().unwrap();
    let pieces = PieceCache::new(file.try_clone().unwrap(), 1_000_000);
    for seed in 0..35 {
        pieces.put(&piece(seed));
    }
    assert_eq!(Vec::from_iter((0..35).filter(|seed| has(&pieces, *seed))), Vec::from_iter(25..35));
    let mut samples = pieces.samples();
    let mut expected = Vec::from_iter((25..35).map(|seed| sample(&piece(seed))));
    samples.sort_unstable();
    expected.sort_unstable();
    assert_eq!(samples, expected);
    assert_eq!(file.metadata().unwrap().len(), ring::VALUES_OFFSET + 1_000_000);
}

#[test]
fn the_file_holds_neither_a_piece_nor_its_hash_nor_what_was_there_in_the_clear() {
    let named = tempfile::NamedTempFile::new().unwrap();
    let earlier = RingFile::new(named.reopen().unwrap(), *b"OBCACHE1", 1 << 20);
    for seed in 1..4 {
        earlier.put(&hash(&piece(seed)), 0, &piece(seed)).unwrap();
    }
    let pieces = PieceCache::new(named.reopen().unwrap(), 1 << 20);
    pieces.put(&piece(1));
    assert!(has(&pieces, 1));
    let stored = std::fs::read(named.path()).unwrap();
    let holds = |bytes: &[u8]| stored.windows(16).any(|window| window == &bytes[..16]);
    assert!(![&piece(1)[..], &piece(3), &hash(&piece(1)), &key_of(&hash(&piece(1)))].into_iter().any(holds));
}

#[test]
fn damage_anywhere_is_a_miss_and_heals() {
    for (at, len) in [(0, 64), (0, ring::VALUES_OFFSET), (ring::VALUES_OFFSET + 40, 1)] {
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
    for file in [File::open(named.path()).unwrap(), File::options().read(true).write(true).open("/dev/full").unwrap()] {
        let pieces = PieceCache::new(file, 1 << 20);
        pieces.put(&piece(1));
        assert!(!has(&pieces, 1) && pieces.samples().is_empty());
    }
}
