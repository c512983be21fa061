//! The first exchange of a peer connection, which a server makes for its worker.
//!
//! A worker may dial nothing itself. It gets the socket only once the other end has answered as an Outboard server, so a
//! tenant reaches no other service through it.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::connect::{DIAL_TIMEOUT, TcpConnection, connect_tcp, resolve};
use super::error::{DialError, DialFailure};
use crate::address::Endpoint;
use crate::preamble::{Preamble, REFUSAL_BYTES, SessionId};

/// The pause before a server that is restarting is dialled again.
const RESTART_PAUSE: Duration = Duration::from_millis(100);
/// How long such a server is waited for.
const RESTART_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns a socket to the server that expects the peer connection `id`. That server is at any one of `endpoints`.
pub fn dial_peer(endpoints: &[Endpoint], id: SessionId) -> Result<OwnedFd, DialError> {
    let names = Vec::from_iter(endpoints.iter().map(Endpoint::to_string)).join(" or ");
    let mut failure = DialFailure::Refused;
    let mut addresses = Vec::new();
    for endpoint in endpoints {
        match resolve(endpoint, Instant::now() + DIAL_TIMEOUT) {
            Ok(found) => addresses.extend(found),
            Err(cause) => failure = cause,
        }
    }
    if addresses.is_empty() {
        return Err(failure.at(&names));
    }
    try_addresses(addresses, id).map_err(|cause| cause.at(&names))
}

fn try_addresses(mut addresses: Vec<SocketAddr>, id: SessionId) -> Result<OwnedFd, DialFailure> {
    let start = Instant::now();
    loop {
        let deadline = Instant::now() + DIAL_TIMEOUT;
        let connection = connect_tcp(&addresses, deadline)?;
        match greet(&connection, id, deadline) {
            Ok(socket) => return Ok(socket),
            Err(DialFailure::Starting) if start.elapsed() < RESTART_TIMEOUT => std::thread::sleep(RESTART_PAUSE),
            // An address by which a client reaches that server may lead elsewhere from here.
            Err(cause) => {
                addresses.retain(|address| *address != connection.address);
                if addresses.is_empty() {
                    return Err(cause);
                }
            }
        }
    }
}

fn greet(connection: &TcpConnection, id: SessionId, deadline: Instant) -> Result<OwnedFd, DialFailure> {
    let mut stream = connection.socket.with_deadline(Some(deadline));
    let mut answer = [0; REFUSAL_BYTES];
    stream.write_all(&Preamble::Peer(id).to_bytes()).map_err(DialFailure::of_exchange)?;
    stream.read_exact(&mut answer).map_err(DialFailure::of_exchange)?;
    if answer != Preamble::peer_acceptance() {
        let is_echo = Preamble::Peer(id).to_bytes().starts_with(&answer);
        return Err(if is_echo { DialFailure::NotOutboard } else { DialFailure::of_refusal(&answer) });
    }
    connection.socket.fd().and_then(|socket| socket.try_clone_to_owned()).map_err(DialFailure::Local)
}
