//! The two compressions of a fatbin's entries.
//!
//! Each function returns `None` unless the data decompresses to exactly `len_bytes`. That length comes from the image,
//! so neither lets a false one claim much memory.

/// LZ4 expands by less than this factor.
const MAX_LZ4_RATIO: usize = 256;

/// Decompresses one block of LZ4.
pub(crate) fn decompress_lz4(compressed: &[u8], len_bytes: usize) -> Option<Vec<u8>> {
    if len_bytes / MAX_LZ4_RATIO > compressed.len() {
        return None;
    }
    let plain = lz4_flex::block::decompress(compressed, len_bytes).ok()?;
    (plain.len() == len_bytes).then_some(plain)
}

/// Decompresses one frame of Zstandard.
///
/// This is most of what a cold start spends on an image, so it uses the reference library, which is about five times
/// as fast as a decoder in safe Rust.
pub(crate) fn decompress_zstd(compressed: &[u8], len_bytes: usize) -> Option<Vec<u8>> {
    let frame = compressed.get(..zstd_safe::find_frame_compressed_size(compressed).ok()?)?;
    // Reserving takes only addresses. A page takes memory once the decoder has data for it.
    let mut plain = Vec::new();
    plain.try_reserve_exact(len_bytes).ok()?;
    zstd_safe::decompress(&mut plain, frame).ok()?;
    (plain.len() == len_bytes).then_some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts_only_the_true_length(decompress: fn(&[u8], usize) -> Option<Vec<u8>>, compressed: &[u8], plain: &[u8]) {
        assert_eq!(decompress(compressed, plain.len()).unwrap(), plain);
        for false_len in [0, plain.len() - 1, plain.len() + 1, crate::MAX_IMAGE_BYTES] {
            assert_eq!(decompress(compressed, false_len), None);
        }
        for cut in 0..compressed.len() {
            assert_eq!(decompress(&compressed[..cut], plain.len()), None);
        }
    }

    #[test]
    fn lz4_must_give_the_claimed_length() {
        let plain = b"mov.b32 %r1, %r2;".repeat(20);
        accepts_only_the_true_length(decompress_lz4, &lz4_flex::block::compress(&plain), &plain);
    }

    #[test]
    #[cfg_attr(miri, ignore = "the decoder is written in C")]
    fn zstd_must_give_the_claimed_length_and_may_have_padding() {
        let plain = b"mov.b32 %r1, %r2;".repeat(20);
        let mut compressed = Vec::with_capacity(1000);
        zstd_safe::compress(&mut compressed, &plain, 3).unwrap();
        accepts_only_the_true_length(decompress_zstd, &compressed, &plain);
        compressed.extend([0; 7]);
        assert_eq!(decompress_zstd(&compressed, plain.len()).unwrap(), plain);
    }
}
