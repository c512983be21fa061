//! The connection to a server that has given a ticket for a move.

use std::io::{self, Read, Write};
use std::time::Instant;

use outboard_link::{Address, ControlConnection};

use super::SILENCE_TIMEOUT;
use crate::control::{self, Answer, Done, Hello, Secret, Version};

/// A control connection that carries a move's frames. Each read and write has a time limit of its own.
pub struct TicketConnection(ControlConnection);

impl TicketConnection {
    /// Dials a server, and shows it a ticket.
    pub fn open(address: &Address, ticket: &Secret) -> io::Result<TicketConnection> {
        let mut connection = outboard_link::dial(address).map_err(io::Error::other)?;
        let mut hello = Vec::new();
        control::encode(&Hello { version: Version::ours(), token: ticket.0.as_str().map(String::from) }, &mut hello);
        connection.write_all(&hello)?;
        connection.flush()?;
        let answer: Answer<Done> =
            control::read(&mut connection, control::MAX_HELLO_BYTES).map_err(io::Error::other)?;
        answer.map_err(io::Error::other)?;
        Ok(TicketConnection(connection))
    }

    fn timed(&mut self) -> &mut ControlConnection {
        self.0.set_deadline(Some(Instant::now() + SILENCE_TIMEOUT));
        &mut self.0
    }
}

impl Read for TicketConnection {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.timed().read(bytes)
    }
}

impl Write for TicketConnection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.timed().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.timed().flush()
    }
}
