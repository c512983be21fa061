//! The hash that names a piece of data, and a cheap sample that hints at it.

/// A BLAKE3 hash.
pub type Hash = [u8; 32];

/// A sample reads this many windows, spread evenly from a piece's start to its end.
const SAMPLE_WINDOWS: usize = 7;
const WINDOW_BYTES: usize = 128;

/// The hash of `bytes`.
pub fn hash(bytes: &[u8]) -> Hash {
    blake3::hash(bytes).into()
}

/// A hint at a piece's content that costs next to nothing. Equal pieces have equal samples.
pub fn sample(piece: &[u8]) -> u32 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&(piece.len() as u64).to_le_bytes());
    let last_start = piece.len().saturating_sub(WINDOW_BYTES);
    for window in 0..SAMPLE_WINDOWS {
        let start = last_start * window / (SAMPLE_WINDOWS - 1);
        let end = piece.len().min(start + WINDOW_BYTES);
        hasher.update(&piece[start..end]);
    }
    let [a, b, c, d, ..] = *hasher.finalize().as_bytes();
    u32::from_le_bytes([a, b, c, d])
}
