//! Compresses pieces of payloads with LZ4, but only on a link that is slower than compressing, and only those pieces
//! that shrink. Both ends send by the same rule.

use std::time::{Duration, Instant};

use super::frame::Malformed;

/// A link below this rate is slow. LZ4 compresses several times as fast on one core.
const SLOW_BYTES_PER_SECOND: f64 = 100e6;
/// The link's rate is judged each time that this much has been sent.
const JUDGED_BYTES: usize = 4 << 20;
/// How many judgements in a row must find the link slow. One long stall may only mean that the other end was busy.
const SLOW_JUDGEMENTS: u32 = 2;
/// Compressing relieves the link, so the link still counts as slow for this long after it last held up a sender.
const SLOW_FOR: Duration = Duration::from_secs(2);
/// How much of a piece is compressed on trial.
const SAMPLE_BYTES: usize = 8 << 10;
/// Smaller pieces tell nothing of a link's rate, and gain nothing from compression.
const MIN_PIECE_BYTES: usize = 64 << 10;

/// The judge of whether to compress in one direction of one link.
#[derive(Default)]
pub struct Compressor {
    /// When the link stops counting as slow.
    slow_until: Option<Instant>,
    /// What has been sent since the rate was last judged.
    sent_bytes: usize,
    /// How long the link took to accept those bytes.
    send_time: Duration,
    /// How many of the latest judgements in a row found the link slow.
    slow_judgements: u32,
}

impl Compressor {
    /// Calls `send` for a piece of this length, and learns the link's rate from how long that takes.
    pub fn time_sending<T>(&mut self, len_bytes: usize, send: impl FnOnce() -> T) -> T {
        if len_bytes < MIN_PIECE_BYTES {
            return send();
        }
        let start = Instant::now();
        let result = send();
        self.note_sent(len_bytes, start.elapsed(), start);
        result
    }

    fn note_sent(&mut self, len_bytes: usize, time: Duration, now: Instant) {
        self.sent_bytes += len_bytes;
        self.send_time += time;
        if self.sent_bytes < JUDGED_BYTES {
            return;
        }
        let sent_bytes = std::mem::take(&mut self.sent_bytes);
        let send_time = std::mem::take(&mut self.send_time);
        let is_slow = (sent_bytes as f64) < send_time.as_secs_f64() * SLOW_BYTES_PER_SECOND;
        self.slow_judgements = if is_slow { self.slow_judgements + 1 } else { 0 };
        if self.slow_judgements >= SLOW_JUDGEMENTS {
            // On a very slow link, the next judgement is several such times away.
            self.slow_until = Some(now + send_time * 4 + SLOW_FOR);
        }
    }

    /// Returns the piece as an LZ4 block, if the link is slow and the piece shrinks.
    pub fn compress(&self, piece: &[u8]) -> Option<Vec<u8>> {
        if piece.len() < MIN_PIECE_BYTES || self.slow_until.is_none_or(|until| until < Instant::now()) {
            return None;
        }
        let sample = &piece[piece.len() / 2..][..SAMPLE_BYTES];
        compress_if_it_shrinks(sample)?;
        compress_if_it_shrinks(piece)
    }
}

/// Compresses `bytes`, unless that saves no more than an eighth of them.
fn compress_if_it_shrinks(bytes: &[u8]) -> Option<Vec<u8>> {
    let block = lz4_flex::block::compress(bytes);
    (block.len() < bytes.len() / 8 * 7).then_some(block)
}

/// Decompresses an LZ4 block, which must fill all of `out`.
pub fn decompress(block: &[u8], out: &mut [u8]) -> Result<(), Malformed> {
    match lz4_flex::block::decompress_into(block, out) {
        Ok(len_bytes) if len_bytes == out.len() => Ok(()),
        _ => Err(Malformed("a compressed piece is damaged")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A compressor that has seen each of several runs of 4 MiB take so long.
    fn after(milliseconds: &[u64]) -> Compressor {
        let mut compressor = Compressor::default();
        for &time in milliseconds {
            compressor.note_sent(4 << 20, Duration::from_millis(time), Instant::now());
        }
        compressor
    }

    #[test]
    fn only_what_shrinks_is_compressed_and_only_on_a_slow_link() {
        let text = b"the same few words again ".repeat(10_000);
        let mut seed = 1u64;
        let mut noise = Vec::new();
        for _ in 0..250_000 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            noise.push((seed >> 56) as u8);
        }
        assert_eq!(after(&[2, 2, 2]).compress(&text), None);
        assert_eq!(after(&[2, 5000, 2]).compress(&text), None, "one stall is no slow link");
        assert_eq!(after(&[4000, 4000]).compress(&noise), None);

        let block = after(&[4000, 4000]).compress(&text).unwrap();
        let mut out = vec![0; text.len()];
        decompress(&block, &mut out).unwrap();
        assert!(out == text && block.len() < text.len() / 10);
        assert!(decompress(&block, &mut out[1..]).is_err() && decompress(&block[1..], &mut out).is_err());
    }
}
