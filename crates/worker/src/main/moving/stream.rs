//! One worker's end of a move's connection, which is a Unix socket to the other worker or to its own server.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use outboard_link::{receive_with_descriptors, send_with_descriptors};
use outboard_protocol::calls::frame;
use outboard_protocol::transfer::{Header, SILENCE_TIMEOUT, SOCKET_BUFFER_BYTES};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::messages::Verdict;

/// A connection that carries the frames of [`outboard_protocol::transfer`].
pub struct MoveStream {
    socket: UnixStream,
    /// How much has been sent.
    pub sent_bytes: u64,
    /// A buffer for the next payload. Fresh pages for each would cost more than the copy.
    pub spare_buffer: Vec<u8>,
}

/// A frame that has been received.
pub struct Received<T> {
    /// The message.
    pub message: T,
    /// The bytes that followed the message.
    pub payload: Vec<u8>,
    /// The descriptors that came along.
    pub files: Vec<OwnedFd>,
}

/// Says that a move's connection has failed, for the user.
pub fn broken(error: io::Error) -> String {
    match error.kind() {
        ErrorKind::WouldBlock => format!("the other end was silent for {} s", SILENCE_TIMEOUT.as_secs()),
        _ => format!("the connection between the two workers broke ({})", error.kind()),
    }
}

impl MoveStream {
    /// Takes over a socket.
    pub fn new(socket: OwnedFd) -> io::Result<MoveStream> {
        let socket = UnixStream::from(socket);
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
        socket.set_read_timeout(Some(SILENCE_TIMEOUT))?;
        socket.set_write_timeout(Some(SILENCE_TIMEOUT))?;
        Ok(MoveStream { socket, sent_bytes: 0, spare_buffer: Vec::new() })
    }

    fn write(&mut self, message: &impl Serialize, payload: &[u8], files: &[OwnedFd], asks: bool) -> io::Result<()> {
        let mut encoded = Vec::new();
        frame::encode(message, &mut encoded);
        let header = Header::new(encoded.len(), payload.len(), asks).to_bytes();
        let files = Vec::from_iter(files.iter().map(AsFd::as_fd));
        let written = send_with_descriptors(&self.socket, &header, &files)?;
        for part in [&header[written..], &encoded, payload] {
            self.socket.write_all(part)?;
        }
        self.sent_bytes += (header.len() + encoded.len() + payload.len()) as u64;
        Ok(())
    }

    /// Sends a message that has no answer.
    pub fn send(&mut self, message: &impl Serialize, payload: &[u8]) -> Result<(), String> {
        self.write(message, payload, &[], false).map_err(broken)
    }

    /// Sends a message with some descriptors, and waits for the target's verdict.
    pub fn ask(&mut self, message: &impl Serialize, files: &[OwnedFd]) -> Verdict {
        self.write(message, &[], files, true).map_err(broken)?;
        self.receive().map_err(broken)?.message
    }

    /// Waits for a frame.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Received<T>> {
        let mut header = [0; Header::BYTES];
        let mut files = Vec::new();
        let read = receive_with_descriptors(&self.socket, &mut header, &mut files)?;
        self.socket.read_exact(&mut header[read..])?;
        let header = Header::parse(header)?;
        let mut encoded = vec![0; header.message_bytes()];
        self.socket.read_exact(&mut encoded)?;
        let mut payload = std::mem::take(&mut self.spare_buffer);
        payload.resize(header.payload_bytes(), 0);
        self.socket.read_exact(&mut payload)?;
        let message = frame::decode(&mut encoded.as_slice()).map_err(io::Error::other)?;
        Ok(Received { message, payload, files })
    }
}
