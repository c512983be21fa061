//! The layout of one frame of a session: the length of its message (u32), the message in postcard, then bulk bytes.

use outboard_abi::Plain;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The most bulk bytes in one frame. Longer bulk is sent ahead of its message, in pieces.
pub const PIECE_BYTES: usize = 1 << 20;
/// The longest message, bulk aside.
pub const MAX_MESSAGE_BYTES: usize = (1 << 20) - PREFIX_BYTES;
/// The longest bulk. Code images are the largest: NCCL has one of 168 MiB.
pub const MAX_BULK_BYTES: usize = 2 << 30;
pub const PREFIX_BYTES: usize = 4;

/// What the other end sent makes no sense. It ends the session.
#[derive(Debug, thiserror::Error)]
#[error("malformed message: {0}")]
pub struct Malformed(pub &'static str);

struct Append<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Append<'_> {
    type Output = ();

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// Appends `value` to `out`.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    // Only a sequence of unknown length can fail, and no message has one.
    let _ = postcard::serialize_with_flavor(value, Append(out));
}

/// Takes one value off the front of `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, Malformed> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(|_| Malformed("it cannot be decoded"))?;
    *bytes = rest;
    Ok(value)
}

/// Makes `out` the start of a frame. False if the message is too long.
pub fn begin(message: &impl Serialize, out: &mut Vec<u8>) -> bool {
    out.clear();
    out.extend_from_slice(&[0; PREFIX_BYTES]);
    encode(message, out);
    let len = out.len() - PREFIX_BYTES;
    out[..PREFIX_BYTES].copy_from_slice(&(len as u32).to_le_bytes());
    len <= MAX_MESSAGE_BYTES
}

/// Decodes the message of a frame that `read(offset, out)` copies from, and says where its bulk begins.
pub fn open<T: DeserializeOwned>(
    frame_bytes: usize,
    read: impl Fn(usize, &mut [u8]),
    scratch: &mut Vec<u8>,
) -> Result<(T, usize), Malformed> {
    let room = frame_bytes.checked_sub(PREFIX_BYTES).ok_or(Malformed("the frame is too short"))?;
    let mut prefix = [0; PREFIX_BYTES];
    read(0, &mut prefix);
    let len = u32::from_le_bytes(prefix) as usize;
    if len > room || room - len > PIECE_BYTES {
        return Err(Malformed("its length does not fit its frame"));
    }
    scratch.resize(len, 0);
    read(PREFIX_BYTES, scratch);
    Ok((decode(&mut &scratch[..])?, PREFIX_BYTES + len))
}

/// A C structure that travels as its bytes.
#[derive(Clone, Copy)]
pub struct Raw<T>(pub T);

impl<T: Plain> std::fmt::Debug for Raw<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "<{} bytes>", size_of::<T>())
    }
}

impl<T: Plain> Serialize for Raw<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.bytes())
    }
}

impl<'de, T: Plain> Deserialize<'de> for Raw<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        T::from_bytes(bytes).map(Raw).ok_or_else(|| D::Error::custom("a structure of the wrong size"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Message = (u64, Raw<[u32; 2]>);

    fn opened(frame: &[u8]) -> Result<(Message, usize), Malformed> {
        open(frame.len(), |offset, out| out.copy_from_slice(&frame[offset..][..out.len()]), &mut Vec::new())
    }

    #[test]
    fn a_frame_gives_back_its_message_and_bulk() {
        let mut frame = Vec::new();
        assert!(begin(&(300u64, Raw([7u32, 9])), &mut frame));
        frame.extend(b"bulk");
        let ((number, Raw(pair)), bulk_at) = opened(&frame).unwrap();
        assert_eq!((number, pair, &frame[bulk_at..]), (300, [7, 9], &b"bulk"[..]));
    }

    #[test]
    fn every_truncated_frame_is_refused() {
        let mut frame = Vec::new();
        begin(&(300u64, Raw([7u32, 9])), &mut frame);
        for len in 0..frame.len() {
            assert!(opened(&frame[..len]).is_err(), "{len} bytes");
        }
    }
}
