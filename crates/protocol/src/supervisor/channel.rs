//! A Unix socket between a server and a child process. It carries JSON messages, each with its own descriptors.

use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use outboard_link::{MAX_DESCRIPTORS, receive_with_descriptors, send_with_descriptors};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control::{self, ReadError};

const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The most descriptors that come with one message.
pub const MAX_FILES: usize = 200;

/// One end of a socket that carries messages with descriptors. One thread at a time may send, and one may receive.
#[derive(Debug)]
pub struct Channel(UnixStream);

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Channel {
        Channel(socket.into())
    }
}

impl Channel {
    /// Returns one end of a new channel, and the socket from which the child process makes the other end.
    pub fn pair() -> io::Result<(Channel, OwnedFd)> {
        let (near, far) = UnixStream::pair()?;
        Ok((Channel(near), far.into()))
    }

    /// Returns the socket, so that the caller can set its time limits.
    pub fn socket(&self) -> &UnixStream {
        &self.0
    }

    /// Ends the channel for both sides, and wakes every thread that waits on it.
    pub fn shut_down(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }

    /// Sends a message with up to [`MAX_FILES`] descriptors.
    pub fn send(&self, message: &impl Serialize, files: &[impl AsFd]) -> io::Result<()> {
        let mut bytes = Vec::new();
        control::encode(message, &mut bytes);
        let files: Vec<BorrowedFd> = files.iter().map(AsFd::as_fd).collect();
        let mut batches = files.chunks(MAX_DESCRIPTORS);
        if files.len() > MAX_FILES || batches.len() > bytes.len() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "too many descriptors for one message"));
        }
        let mut sent_bytes = 0;
        while sent_bytes < bytes.len() {
            let batch = batches.next().unwrap_or_default();
            // Each batch of descriptors that is still to come needs a byte of its own to travel with.
            let end = bytes.len() - batches.len();
            sent_bytes += send_with_descriptors(&self.0, &bytes[sent_bytes..end], batch)?;
        }
        Ok(())
    }

    /// Sends a message with no descriptors.
    pub fn tell(&self, message: &impl Serialize) -> io::Result<()> {
        self.send(message, &[] as &[OwnedFd])
    }

    /// Waits for a message, and returns it with the descriptors that came along.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>), ReadError> {
        let mut reader = DescriptorReader { socket: &self.0, files: Vec::new() };
        let message = control::read(&mut reader, MAX_MESSAGE_BYTES)?;
        Ok((message, reader.files))
    }
}

/// A reader of a socket that keeps the descriptors which arrive with the bytes.
struct DescriptorReader<'a> {
    socket: &'a UnixStream,
    files: Vec<OwnedFd>,
}

impl Read for DescriptorReader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let read_bytes = receive_with_descriptors(self.socket, bytes, &mut self.files)?;
        if self.files.len() > MAX_FILES {
            return Err(io::Error::other("too many descriptors"));
        }
        Ok(read_bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;
    use crate::supervisor::WorkerMessage;

    #[test]
    fn many_files_arrive_in_order_and_with_their_own_message() {
        let (near, far) = Channel::pair().unwrap();
        let file = |number: u8| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&[number]).unwrap();
            file.rewind().unwrap();
            file
        };
        near.tell(&1).unwrap();
        near.send(&WorkerMessage::Publish { note: vec![], key: None }, &(0..200).map(file).collect::<Vec<_>>())
            .unwrap();
        near.send(&3, &[file(7)]).unwrap();
        let far = Channel::from(far);
        let contents = || {
            let (_, files) = far.receive::<serde_json::Value>().unwrap();
            let read = |file| io::BufReader::new(std::fs::File::from(file)).bytes().next().unwrap().unwrap();
            files.into_iter().map(read).collect::<Vec<u8>>()
        };
        assert_eq!([contents(), contents(), contents()], [vec![], (0..200).collect(), vec![7]]);
    }
}
