//! A keyed digest of 128 bits that a GPU computes as fast as it can read its memory.
//!
//! The layout suits a warp. A block is 128 rows of 512 bytes, and each of 32 lanes takes 16 bytes of every row.
//!
//! 1. Each lane hashes its bytes with NH (RFC 4418), four times, with the key moved on by two words each time.
//! 2. Each of the four passes then adds up its lanes' sums by multiply-shift hashing, which leaves 32 bits.
//!
//! For two different blocks, a pass collides for at most 3 in 2^32 keys, and all four for fewer than 1 in 2^121. The
//! digest is no defence against someone who knows the key. The worker's `digest.ptx` computes the same function.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::{BLOCK_BYTES, Block};

const LANES: usize = 32;
const PASSES: usize = 4;
/// Each lane has two pairs of 32-bit words in a row.
const PAIRS_IN_ROW: usize = 2 * LANES;
const ROW_BYTES: usize = PAIRS_IN_ROW * size_of::<u64>();
const ROWS: usize = BLOCK_BYTES / ROW_BYTES;

/// The random bytes from which a key is made.
pub type Seed = [u8; 32];

/// The digest of one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, FromBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Digest(pub [u32; PASSES]);

/// The key of the digests, in the layout that the GPU reads.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct DigestKey {
    /// For each lane and pass, the factors of the lower and of the upper half of the lane's sum.
    factors: [[[u64; 2]; PASSES]; LANES],
    /// The key of NH, in pairs of words. All lanes use the same.
    pairs: [[u32; 2]; 2 * ROWS + PASSES],
}

impl DigestKey {
    /// Makes the key that belongs to a seed.
    pub fn new(seed: &Seed) -> Box<DigestKey> {
        let mut key = Box::new(DigestKey::new_zeroed());
        blake3::Hasher::new_keyed(seed).finalize_xof().fill(key.as_mut_bytes());
        key
    }

    /// Returns the digest of a block.
    pub fn digest(&self, block: &Block) -> Digest {
        #[cfg(target_arch = "x86_64")]
        return crate::x86::with_avx2(
            #[inline(always)]
            || self.compute(block),
        );
        #[cfg(not(target_arch = "x86_64"))]
        self.compute(block)
    }

    #[inline(always)]
    fn compute(&self, block: &Block) -> Digest {
        let mut sums = [[0_u64; PAIRS_IN_ROW]; PASSES];
        for (index, row) in block.as_chunks::<ROW_BYTES>().0.iter().enumerate() {
            for (pass, sums) in sums.iter_mut().enumerate() {
                add_row(sums, row, [self.pairs[2 * index + pass], self.pairs[2 * index + pass + 1]]);
            }
        }
        Digest(std::array::from_fn(|pass| {
            let mut total = 0_u64;
            for ([first, second], factors) in sums[pass].as_chunks().0.iter().zip(&self.factors) {
                let sum = first.wrapping_add(*second);
                let [of_lower, of_upper] = factors[pass];
                total = total.wrapping_add(of_lower.wrapping_mul(sum & u64::from(u32::MAX)));
                total = total.wrapping_add(of_upper.wrapping_mul(sum >> 32));
            }
            (total >> 32) as u32
        }))
    }
}

/// Adds one row's products to the sums of one pass.
///
/// The halves are added within whole words, as the compiler turns that form into vector instructions.
#[inline(always)]
fn add_row(sums: &mut [u64; PAIRS_IN_ROW], row: &[u8; ROW_BYTES], key: [[u32; 2]; 2]) {
    const LOWER: u64 = u32::MAX as u64;
    let lower_keys = key.map(|[lower, _]| u64::from(lower));
    let upper_keys = key.map(|[_, upper]| u64::from(upper));
    let pairs = row.as_chunks::<8>().0;
    for (sums, pairs) in sums.as_chunks_mut::<2>().0.iter_mut().zip(pairs.as_chunks::<2>().0) {
        for at in 0..2 {
            let pair = u64::from_le_bytes(pairs[at]);
            let lower = pair.wrapping_add(lower_keys[at]) & LOWER;
            let upper = (pair >> 32).wrapping_add(upper_keys[at]) & LOWER;
            sums[at] = sums[at].wrapping_add(lower.wrapping_mul(upper));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{ZEROS, boxed};

    #[test]
    fn a_change_anywhere_changes_every_word_of_the_digest() {
        let key = DigestKey::new(&[1; 32]);
        let mut block = boxed(&ZEROS);
        let Digest(of_zeros) = key.digest(&block);
        let mut seen = HashSet::new();
        for at in (0..BLOCK_BYTES).step_by(13) {
            block[at] = 1 << (at % 8);
            let Digest(words) = key.digest(&block);
            assert!(words.iter().zip(of_zeros).all(|(word, other)| *word != other), "byte {at}");
            assert!(seen.insert(words), "byte {at}");
            block[at] = 0;
        }
    }

    #[test]
    fn moved_data_and_another_key_give_other_digests() {
        let key = DigestKey::new(&[1; 32]);
        let block = boxed(&std::array::from_fn(|at| (at * 7 / 5) as u8));
        for distance in [4, 8, 16, ROW_BYTES] {
            let mut swapped = block.clone();
            swapped[..2 * distance].rotate_left(distance);
            assert_ne!(key.digest(&swapped), key.digest(&block), "{distance} bytes");
        }
        assert_ne!(DigestKey::new(&[2; 32]).digest(&block), key.digest(&block));
    }
}
