//! The layout of one frame of a session, in either direction.
//!
//! | Bytes | Content |
//! |---|---|
//! | 4 | the length of the message, little-endian |
//! | that length | the message, in postcard |
//! | the rest | the payload, or one piece of a payload |

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The length of the number that begins a frame.
pub const PREFIX_BYTES: usize = 4;
/// The longest message, its payload aside.
pub const MAX_MESSAGE_BYTES: usize = (1 << 20) - PREFIX_BYTES;
/// The most payload in one frame. A longer payload is sent ahead of its message, in pieces.
pub const PIECE_BYTES: usize = 1 << 20;
/// The longest payload. Code images are the largest: NCCL has one of 168 MiB.
pub const MAX_PAYLOAD_BYTES: usize = 2 << 30;

/// The error for a frame that breaks the protocol, with what is wrong. Such a frame ends the session.
#[derive(Debug, thiserror::Error)]
#[error("malformed message: {0}")]
pub struct Malformed(pub &'static str);

/// The error for a message that is longer than [`MAX_MESSAGE_BYTES`].
#[derive(Debug, thiserror::Error)]
#[error("a message is longer than the limit of 1 MiB")]
pub struct TooLong;

/// Postcard's output, appended to a vector that the caller keeps, so that encoding allocates nothing.
struct Append<'a>(&'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Append<'_> {
    type Output = ();

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        match bytes {
            // Most numbers of a launch take one byte, for which a call of `memcpy` would cost more than all the rest.
            [byte] => self.0.push(*byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// Appends `value` to `out`.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    // Only a sequence of unknown length can fail to encode, and no message has one.
    let _ = postcard::serialize_with_flavor(value, Append(out));
}

/// Takes one value off the front of `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T, Malformed> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(|_| Malformed("it cannot be decoded"))?;
    *bytes = rest;
    Ok(value)
}

/// Replaces the content of `out` by the start of a frame for `message`. Only the payload has to follow.
pub fn begin(message: &impl Serialize, out: &mut Vec<u8>) -> Result<(), TooLong> {
    out.clear();
    out.extend_from_slice(&[0; PREFIX_BYTES]);
    encode(message, out);
    let message_bytes = out.len() - PREFIX_BYTES;
    if message_bytes > MAX_MESSAGE_BYTES {
        return Err(TooLong);
    }
    out[..PREFIX_BYTES].copy_from_slice(&(message_bytes as u32).to_le_bytes());
    Ok(())
}

/// Copies a frame's message into `message`, and returns the offset at which the frame's payload begins.
///
/// `read(offset, out)` fills `out` from the frame. The message is copied before it is decoded, because the frame may
/// lie in memory that the peer can still write.
pub fn read_message(
    frame_bytes: usize,
    read: impl Fn(usize, &mut [u8]),
    message: &mut Vec<u8>,
) -> Result<usize, Malformed> {
    let rest_bytes = frame_bytes.checked_sub(PREFIX_BYTES).ok_or(Malformed("the frame is too short"))?;
    let mut prefix = [0; PREFIX_BYTES];
    read(0, &mut prefix);
    let message_bytes = u32::from_le_bytes(prefix) as usize;
    if message_bytes > rest_bytes || rest_bytes - message_bytes > PIECE_BYTES {
        return Err(Malformed("its length does not fit its frame"));
    }
    message.resize(message_bytes, 0);
    read(PREFIX_BYTES, message);
    Ok(PREFIX_BYTES + message_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::calls::Raw;

    type Message = (u64, Raw<[u32; 2]>);

    fn opened(frame: &[u8]) -> Result<(Message, usize), Malformed> {
        let read = |offset: usize, out: &mut [u8]| out.copy_from_slice(&frame[offset..][..out.len()]);
        let mut message = Vec::new();
        let payload_at = read_message(frame.len(), read, &mut message)?;
        Ok((decode(&mut &message[..])?, payload_at))
    }

    #[test]
    fn a_frame_gives_back_its_message_and_payload() {
        let mut frame = Vec::new();
        assert!(begin(&(300u64, Raw([7u32, 9])), &mut frame).is_ok());
        frame.extend(b"rows");
        let ((number, Raw(pair)), payload_at) = opened(&frame).unwrap();
        assert_eq!((number, pair, &frame[payload_at..]), (300, [7, 9], &b"rows"[..]));
    }

    #[test]
    fn every_truncated_frame_is_refused() {
        let mut frame = Vec::new();
        begin(&(300u64, Raw([7u32, 9])), &mut frame).unwrap();
        for len in 0..frame.len() {
            assert!(opened(&frame[..len]).is_err(), "{len} bytes");
        }
    }
}
