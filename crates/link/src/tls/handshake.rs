//! The TLS handshake of a call connection. It reads record by record, so that what follows stays in the socket.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Instant;

use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use rustls::{ClientConfig, ServerConfig};

use super::connection::Connection;
use crate::dial::{DialFailure, send_opening};
use crate::identity::any_server_name;
use crate::preamble::Preamble;
use crate::record::{RECORD_HEADER_BYTES, RecordLayer, body_bytes};
use crate::socket::Socket;

/// The bound on one flight of handshake messages. The largest real one is under 2 KiB.
const MAX_FLIGHT_BYTES: usize = 32 << 10;

/// Sends the preamble, unless a server has done so, and makes the client's side of the handshake.
pub(super) fn as_client(
    socket: Socket,
    config: Arc<ClientConfig>,
    preamble: Option<Preamble>,
    deadline: Instant,
) -> Result<Connection, DialFailure> {
    let tls = UnbufferedClientConnection::new(config, any_server_name()).map_err(DialFailure::Handshake)?;
    let outgoing = preamble.into_iter().flat_map(Preamble::to_bytes).collect();
    let mut handshake = Handshake { tls, incoming: Vec::new(), outgoing };
    handshake.advance().map_err(DialFailure::of_exchange)?;
    send_opening(&socket, &std::mem::take(&mut handshake.outgoing), deadline)?;
    let tls = handshake.finish(&socket, deadline).map_err(DialFailure::of_exchange)?;

    let (secrets, key_schedule) = tls.dangerous_into_kernel_connection().map_err(DialFailure::Handshake)?;
    let records = RecordLayer::after_handshake(secrets, key_schedule).map_err(DialFailure::Local)?;
    Ok(Connection::new(Arc::new(socket), records))
}

/// Makes the worker's side of the handshake, on a socket from which the preamble has been read.
pub(super) fn as_worker(socket: Arc<Socket>, config: Arc<ServerConfig>, deadline: Instant) -> io::Result<Connection> {
    let tls = UnbufferedServerConnection::new(config).map_err(io::Error::other)?;
    let tls = Handshake { tls, incoming: Vec::new(), outgoing: Vec::new() }.finish(&socket, deadline)?;

    let (secrets, key_schedule) = tls.dangerous_into_kernel_connection().map_err(io::Error::other)?;
    Ok(Connection::new(socket, RecordLayer::after_handshake(secrets, key_schedule)?))
}

/// Either side of rustls's unbuffered API, whose two types share no trait.
trait Side {
    type Data;
    fn process<'c, 'i>(&'c mut self, incoming: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data>;
    fn is_finished(&self) -> bool;
}

impl Side for UnbufferedClientConnection {
    type Data = ClientConnectionData;

    fn process<'c, 'i>(&'c mut self, incoming: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(incoming)
    }

    fn is_finished(&self) -> bool {
        !self.is_handshaking()
    }
}

impl Side for UnbufferedServerConnection {
    type Data = ServerConnectionData;

    fn process<'c, 'i>(&'c mut self, incoming: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(incoming)
    }

    fn is_finished(&self) -> bool {
        !self.is_handshaking()
    }
}

/// A handshake in progress.
struct Handshake<S> {
    tls: S,
    /// Records that were received, and that rustls has not used yet.
    incoming: Vec<u8>,
    /// Bytes that are still to be sent.
    outgoing: Vec<u8>,
}

impl<S: Side> Handshake<S> {
    /// Exchanges records until the handshake is over.
    fn finish(mut self, socket: &Socket, deadline: Instant) -> io::Result<S> {
        let mut stream = socket.with_deadline(Some(deadline));
        loop {
            self.advance()?;
            stream.write_all(&self.outgoing)?;
            self.outgoing.clear();
            if self.tls.is_finished() {
                return Ok(self.tls);
            }
            self.receive_record(&mut stream)?;
        }
    }

    /// Lets rustls do all that it can without another record.
    fn advance(&mut self) -> io::Result<()> {
        let mut needs_record = false;
        while !needs_record {
            let UnbufferedStatus { discard, state } = self.tls.process(&mut self.incoming);
            match state.map_err(io::Error::other)? {
                ConnectionState::EncodeTlsData(mut data) => {
                    let mut record = vec![0; MAX_FLIGHT_BYTES];
                    let len = data.encode(&mut record).map_err(io::Error::other)?;
                    self.outgoing.extend_from_slice(&record[..len]);
                }
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_) => needs_record = true,
                _ => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
            self.incoming.drain(..discard);
        }
        Ok(())
    }

    fn receive_record(&mut self, stream: &mut impl Read) -> io::Result<()> {
        let mut header = [0; RECORD_HEADER_BYTES];
        stream.read_exact(&mut header)?;
        self.incoming.extend(header);

        let body_start = self.incoming.len();
        let body_end = body_start + body_bytes(&header);
        if body_end > MAX_FLIGHT_BYTES {
            return Err(io::Error::other(rustls::Error::PeerSentOversizedRecord));
        }
        self.incoming.resize(body_end, 0);
        stream.read_exact(&mut self.incoming[body_start..])
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;
    use crate::identity::{Pin, session_credentials};
    use crate::preamble::PREAMBLE_BYTES;
    use crate::tls::connection::WaitPolicy;

    /// The peer is rustls's own record layer, which checks every record and key update against the standard.
    #[test]
    fn records_and_key_updates_agree_with_rustls() {
        let (client, worker) = session_credentials().unwrap();
        let (near, mut far) = UnixStream::pair().unwrap();
        let message: Vec<u8> = (0..1_000_000u32).map(|index| (index % 251 * (index % 3)) as u8).collect();
        let expected = message.clone();
        let peer = std::thread::spawn(move || {
            far.read_exact(&mut [0; PREAMBLE_BYTES]).unwrap();
            let tls = rustls::ServerConnection::new(Arc::new(worker.server_config().unwrap())).unwrap();
            let mut stream = rustls::StreamOwned::new(tls, far);
            let mut received = vec![0; expected.len()];
            stream.read_exact(&mut received).unwrap();
            assert!(received == expected);
            for piece in received.chunks(100_001) {
                stream.conn.refresh_traffic_keys().unwrap();
                stream.write_all(piece).unwrap();
            }
            stream
        });
        let config = Pin::RawKey(client.worker).client_config().unwrap();
        let deadline = Instant::now() + Duration::from_secs(30);
        let mut connection =
            as_client(Socket::new(near.into()), config, Some(Preamble::Calls(client.session)), deadline).unwrap();
        connection.sender.sealer.limit_records_per_key(7);
        connection.sender.send(&[&message[..5], &[], &message[5..]]).unwrap();
        assert!(connection.sender.sealer.records_under_key() <= 7);

        let mut echo = vec![0; message.len()];
        let policy = WaitPolicy { silence_timeout: Duration::from_secs(30), spin: None };
        for piece in echo.chunks_mut(40_000) {
            connection.receiver.read_exact(piece, policy).unwrap();
        }
        assert!(echo == message);
        peer.join().unwrap();
    }
}
