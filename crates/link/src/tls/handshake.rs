//! The TLS handshake of a call connection. It reads record by record, so that what follows stays in the socket.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Instant;

use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use rustls::{ClientConfig, ServerConfig};

use super::record::{Connection, HEAD_BYTES, body_bytes};
use crate::dial::greet;
use crate::identity::any_server_name;
use crate::socket::Socket;
use crate::{DialFailure, Preamble, SessionId};

/// Far above our largest flight, which is under 2 KiB.
const MAX_FLIGHT_BYTES: usize = 32 << 10;

pub(super) fn as_client(
    socket: Socket,
    config: Arc<ClientConfig>,
    session: SessionId,
    deadline: Instant,
) -> Result<Connection, DialFailure> {
    let mut tls = UnbufferedClientConnection::new(config, any_server_name()).map_err(DialFailure::Handshake)?;
    let mut flights = Flights { incoming: Vec::new(), outgoing: Preamble::Calls(session).to_bytes().into() };
    let mut advance = |flights: &mut Flights| {
        while flights.step(|incoming, outgoing| handle(tls.process_tls_records(incoming), outgoing))? {}
        Ok(tls.is_handshaking())
    };
    advance(&mut flights).map_err(DialFailure::of_exchange)?;
    greet(&socket, &std::mem::take(&mut flights.outgoing), deadline)?;
    flights.run(&socket, deadline, advance).map_err(DialFailure::of_exchange)?;
    let keys = tls.dangerous_into_kernel_connection().map_err(DialFailure::Handshake)?;
    Connection::new(Arc::new(socket), keys).map_err(DialFailure::Local)
}

pub(super) fn as_worker(socket: Arc<Socket>, config: Arc<ServerConfig>, deadline: Instant) -> io::Result<Connection> {
    let mut tls = UnbufferedServerConnection::new(config).map_err(io::Error::other)?;
    Flights::default().run(&socket, deadline, |flights| {
        while flights.step(|incoming, outgoing| handle(tls.process_tls_records(incoming), outgoing))? {}
        Ok(tls.is_handshaking())
    })?;
    Connection::new(socket, tls.dangerous_into_kernel_connection().map_err(io::Error::other)?)
}

#[derive(Default)]
struct Flights {
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

struct Step {
    used_bytes: usize,
    /// Whether rustls has more to do before it needs another record.
    more: bool,
}

impl Flights {
    /// `advance` lets rustls do what it can, and returns whether the handshake goes on.
    fn run(
        mut self,
        socket: &Socket,
        deadline: Instant,
        mut advance: impl FnMut(&mut Self) -> io::Result<bool>,
    ) -> io::Result<()> {
        let mut stream = socket.until(Some(deadline));
        loop {
            let unfinished = advance(&mut self)?;
            stream.write_all(&std::mem::take(&mut self.outgoing))?;
            if !unfinished {
                return Ok(());
            }
            let mut head = [0; HEAD_BYTES];
            stream.read_exact(&mut head)?;
            self.incoming.extend(head);
            let start = self.incoming.len();
            if start + body_bytes(&head) > MAX_FLIGHT_BYTES {
                return Err(io::Error::other(rustls::Error::PeerSentOversizedRecord));
            }
            self.incoming.resize(start + body_bytes(&head), 0);
            stream.read_exact(&mut self.incoming[start..])?;
        }
    }

    fn step(&mut self, process: impl FnOnce(&mut [u8], &mut Vec<u8>) -> io::Result<Step>) -> io::Result<bool> {
        let step = process(&mut self.incoming, &mut self.outgoing)?;
        self.incoming.drain(..step.used_bytes);
        Ok(step.more)
    }
}

fn handle<Side>(status: UnbufferedStatus<'_, '_, Side>, outgoing: &mut Vec<u8>) -> io::Result<Step> {
    let more = match status.state.map_err(io::Error::other)? {
        ConnectionState::EncodeTlsData(mut data) => {
            let mut record = vec![0; MAX_FLIGHT_BYTES];
            let len = data.encode(&mut record).map_err(io::Error::other)?;
            outgoing.extend_from_slice(&record[..len]);
            true
        }
        ConnectionState::TransmitTlsData(data) => {
            data.done();
            true
        }
        ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_) => false,
        _ => return Err(io::ErrorKind::UnexpectedEof.into()),
    };
    Ok(Step { used_bytes: status.discard, more })
}
