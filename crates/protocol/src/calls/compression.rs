//! Compresses bulk bytes, but only on a link that is slower than compressing, and only those that shrink.

use std::time::{Duration, Instant};

use crate::calls::frame::Malformed;

/// LZ4 does several times this on one core.
const SLOW_BYTES_PER_SECOND: f64 = 100e6;
/// Compressing relieves the link, so it is taken to be slow for a while after it last held up a sender.
const SLOW_FOR: Duration = Duration::from_secs(2);
const SAMPLE_BYTES: usize = 8 << 10;
/// Smaller pieces tell nothing of a link's rate, and gain nothing.
const MIN_PIECE_BYTES: usize = 64 << 10;

/// One direction of one link.
#[derive(Default)]
pub struct Compressor {
    slow_until: Option<Instant>,
    /// Bytes and time since the rate was last judged. One long stall may only mean that the other end was busy.
    sent: (usize, Duration),
    stalls: u32,
}

fn shrinks(packed: &[u8], plain: &[u8]) -> bool {
    packed.len() < plain.len() / 8 * 7
}

impl Compressor {
    /// Sends a piece of this length with `send`, and learns from how long the link made it wait.
    pub fn time<T>(&mut self, len_bytes: usize, send: impl FnOnce() -> T) -> T {
        if len_bytes < MIN_PIECE_BYTES {
            return send();
        }
        let (start, sent) = (Instant::now(), send());
        self.note(len_bytes, start.elapsed(), start);
        sent
    }

    fn note(&mut self, len_bytes: usize, time: Duration, now: Instant) {
        self.sent = (self.sent.0 + len_bytes, self.sent.1 + time);
        if self.sent.0 >= 4 << 20 {
            let (bytes, time) = std::mem::take(&mut self.sent);
            let slow = (bytes as f64) < time.as_secs_f64() * SLOW_BYTES_PER_SECOND;
            self.stalls = if slow { self.stalls + 1 } else { 0 };
            if self.stalls >= 2 {
                self.slow_until = Some(now + time * 4 + SLOW_FOR);
            }
        }
    }

    /// The piece compressed, if that is worth it.
    pub fn pack(&self, piece: &[u8]) -> Option<Vec<u8>> {
        if piece.len() < MIN_PIECE_BYTES || self.slow_until.is_none_or(|until| until < Instant::now()) {
            return None;
        }
        let sample = &piece[piece.len() / 2..][..SAMPLE_BYTES];
        let promising = shrinks(&lz4_flex::block::compress(sample), sample);
        promising.then(|| lz4_flex::block::compress(piece)).filter(|packed| shrinks(packed, piece))
    }
}

/// Fills all of `out`.
pub fn unpack(packed: &[u8], out: &mut [u8]) -> Result<(), Malformed> {
    match lz4_flex::block::decompress_into(packed, out) {
        Ok(len) if len == out.len() => Ok(()),
        _ => Err(Malformed("a compressed piece is damaged")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(milliseconds: &[u64]) -> Compressor {
        let mut squeezer = Compressor::default();
        milliseconds.iter().for_each(|time| squeezer.note(4 << 20, Duration::from_millis(*time), Instant::now()));
        squeezer
    }

    #[test]
    fn only_what_shrinks_is_compressed_and_only_on_a_slow_link() {
        let text = b"the same few words again ".repeat(10_000);
        let mut seed = 1u64;
        let noise = Vec::from_iter((0..250_000).map(|_| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            (seed >> 56) as u8
        }));
        assert_eq!(after(&[2, 2, 2]).pack(&text), None);
        assert_eq!(after(&[2, 5000, 2]).pack(&text), None, "one stall is no slow link");
        assert_eq!(after(&[4000, 4000]).pack(&noise), None);

        let (packed, mut out) = (after(&[4000, 4000]).pack(&text).unwrap(), vec![0; text.len()]);
        unpack(&packed, &mut out).unwrap();
        assert!(out == text && packed.len() < text.len() / 10);
        assert!(unpack(&packed, &mut out[1..]).is_err() && unpack(&packed[1..], &mut out).is_err());
    }
}
