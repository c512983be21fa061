//! The frames in which a session moves from one worker to another.
//!
//! A frame is a [`Header`], a message and a payload. The source sends, and the target speaks only to answer a frame that
//! asks. So the servers and the command that lie between the two can [`relay`] frames without reading them.

#[cfg(feature = "channel")]
mod ticket;

use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

#[cfg(feature = "channel")]
pub use self::ticket::TicketConnection;
use crate::calls::frame::MAX_PAYLOAD_BYTES;

/// A move is given up when one end has been silent for this long. Either may have to wait for its turn on the GPU.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// Less than a socket's buffer, so that the processes on either side of a relay work while the relay does.
const RELAY_BUFFER_BYTES: usize = 256 << 10;
/// The send buffer that a move's Unix sockets ask for. The kernel may grant less.
pub const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// The start of a frame.
#[derive(Clone, Copy)]
pub struct Header {
    message_bytes: u32,
    payload_bytes: u32,
    asks: bool,
}

impl Header {
    /// The length of a header.
    pub const BYTES: usize = 12;

    /// Describes a frame. `asks` says that a frame in the other direction comes next.
    pub fn new(message_bytes: usize, payload_bytes: usize, asks: bool) -> Header {
        Header { message_bytes: message_bytes as u32, payload_bytes: payload_bytes as u32, asks }
    }

    /// Returns the header as it is sent.
    pub fn to_bytes(self) -> [u8; Header::BYTES] {
        zerocopy::transmute!([self.message_bytes, self.payload_bytes, self.asks.into()].map(u32::to_le))
    }

    /// Reads a header, unless its lengths pass their limits.
    pub fn parse(bytes: [u8; Header::BYTES]) -> io::Result<Header> {
        let words: [u32; 3] = zerocopy::transmute!(bytes);
        let [message_bytes, payload_bytes, asks] = words.map(u32::from_le);
        if message_bytes as usize > MAX_MESSAGE_BYTES || payload_bytes as usize > MAX_PAYLOAD_BYTES {
            return Err(ErrorKind::InvalidData.into());
        }
        Ok(Header { message_bytes, payload_bytes, asks: asks != 0 })
    }

    /// Returns the length of the frame's message.
    pub fn message_bytes(self) -> usize {
        self.message_bytes as usize
    }

    /// Returns the length of the frame's payload.
    pub fn payload_bytes(self) -> usize {
        self.payload_bytes as usize
    }
}

/// Passes a move's frames on, until either side closes or fails. Returns the error that ended it.
pub fn relay(source: &mut (impl Read + Write), target: &mut (impl Read + Write)) -> io::Error {
    let mut buffer = vec![0; RELAY_BUFFER_BYTES];
    loop {
        let passed = match pass_frame(source, target, &mut buffer) {
            Ok(header) if header.asks => pass_frame(target, source, &mut buffer),
            passed => passed,
        };
        if let Err(error) = passed {
            return error;
        }
    }
}

fn pass_frame(from: &mut impl Read, to: &mut impl Write, buffer: &mut [u8]) -> io::Result<Header> {
    let mut bytes = [0; Header::BYTES];
    from.read_exact(&mut bytes)?;
    let header = Header::parse(bytes)?;
    to.write_all(&bytes)?;
    let mut left_bytes = header.message_bytes() + header.payload_bytes();
    while left_bytes > 0 {
        let part = &mut buffer[..left_bytes.min(RELAY_BUFFER_BYTES)];
        from.read_exact(part)?;
        to.write_all(part)?;
        left_bytes -= part.len();
    }
    to.flush()?;
    Ok(header)
}
