//! The steps that control and call connections share: looking up a name, connecting, and the first exchange.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::error::DialFailure;
use crate::address::Endpoint;
use crate::preamble::{Preamble, REFUSAL_BYTES, Redirect, Refusal};
use crate::record::HANDSHAKE;
use crate::socket::{Socket, poll};
use crate::thread::spawn_without_signals;

/// The time limit for the name's lookup, the connection and the handshake together.
pub const DIAL_TIMEOUT: Duration = Duration::from_millis(3500);
/// How long one of a host's addresses is tried before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// The pause before another try at a Unix socket whose queue is full.
const UNIX_RETRY_PAUSE: Duration = Duration::from_millis(5);
/// Control connections have no heartbeats, and relays drop quiet flows within minutes.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);

/// A TCP socket, and the address that it connects to.
pub(crate) struct TcpConnection {
    pub socket: Socket,
    pub address: SocketAddr,
}

/// Looks up the addresses of `endpoint`.
pub(crate) fn resolve(endpoint: &Endpoint, deadline: Instant) -> Result<Vec<SocketAddr>, DialFailure> {
    if let Ok(ip) = endpoint.host.parse::<IpAddr>() {
        return Ok(vec![SocketAddr::new(ip, endpoint.port)]);
    }
    // `getaddrinfo` takes no time limit, so it runs on a thread that can be abandoned.
    let query = (endpoint.host.clone(), endpoint.port);
    let (sender, receiver) = mpsc::channel();
    let look_up = move || {
        // Sending fails if the caller has given up.
        let _ = sender.send(query.to_socket_addrs());
    };
    spawn_without_signals("outboard-lookup", look_up).map_err(DialFailure::Local)?;
    match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
        Ok(Ok(addresses)) => Ok(addresses.collect()),
        Ok(Err(error)) => Err(DialFailure::UnknownHost(error)),
        Err(_) => Err(DialFailure::UnknownHost(io::Error::other("the lookup timed out"))),
    }
}

/// Connects to whichever of a host's addresses answers first.
///
/// The attempts overlap, so that an address which swallows packets, as IPv6 often does, does not use up the time.
pub(crate) fn connect_tcp(addresses: &[SocketAddr], deadline: Instant) -> Result<TcpConnection, DialFailure> {
    let mut untried = addresses.iter().copied();
    let mut attempts = Vec::new();
    let mut errors = Vec::new();
    loop {
        if let Some(address) = untried.next() {
            match start_connecting(address) {
                Ok(attempt) => attempts.push(attempt),
                Err(error) => {
                    errors.push(error);
                    continue;
                }
            }
        }
        if attempts.is_empty() {
            return Err(DialFailure::of_connect(most_telling(&errors)));
        }
        if Instant::now() >= deadline {
            return Err(DialFailure::of_connect(Errno::TIMEDOUT));
        }
        let next_start = deadline.min(Instant::now() + HEAD_START);
        let Some(index) = wait_for_any(&attempts, next_start).map_err(DialFailure::Local)? else { continue };
        let finished = attempts.swap_remove(index);
        match sockopt::socket_error(finished.socket.fd().map_err(DialFailure::Local)?) {
            Ok(Ok(())) => return Ok(finished),
            Ok(Err(error)) | Err(error) => errors.push(error),
        }
    }
}

/// The error to report when every address has failed. A refusal says more than another address's lack of a route.
fn most_telling(errors: &[Errno]) -> Errno {
    if errors.contains(&Errno::CONNREFUSED) {
        return Errno::CONNREFUSED;
    }
    errors.last().copied().unwrap_or(Errno::TIMEDOUT)
}

/// Returns the index of an attempt that has succeeded or failed, or `None` at the deadline.
fn wait_for_any(attempts: &[TcpConnection], deadline: Instant) -> io::Result<Option<usize>> {
    let mut polled = Vec::new();
    for attempt in attempts {
        polled.push(PollFd::from_borrowed_fd(attempt.socket.fd()?, PollFlags::OUT));
    }
    match poll(&mut polled, Some(deadline)) {
        Ok(()) => Ok(polled.iter().position(|descriptor| !descriptor.revents().is_empty())),
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        Err(error) => Err(error),
    }
}

fn start_connecting(address: SocketAddr) -> Result<TcpConnection, Errno> {
    let socket = new_socket(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // A connection works without keep-alive, so a kernel that refuses these options is no reason to fail.
    let _ = sockopt::set_socket_keepalive(&socket, true);
    let _ = sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE);
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(TcpConnection { socket: Socket::new(socket), address }),
        Err(error) => Err(error),
    }
}

/// Connects to the Unix socket at `path`.
pub(super) fn connect_unix(path: &Path, deadline: Instant) -> Result<Socket, Errno> {
    let socket = new_socket(AddressFamily::UNIX)?;
    let address = SocketAddrUnix::new(path)?;
    loop {
        match rustix::net::connect(&socket, &address) {
            Ok(()) => return Ok(Socket::new(socket)),
            // The listener's queue is full, and there is no event to wait for.
            Err(Errno::AGAIN) if Instant::now() < deadline => std::thread::sleep(UNIX_RETRY_PAUSE),
            Err(error) => return Err(error),
        }
    }
}

fn new_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}

/// Sends `opening`, which is a preamble and a TLS ClientHello, and waits until the answer begins as a TLS handshake
/// does. The answer stays in the socket.
pub(crate) fn send_opening(socket: &Socket, opening: &[u8], deadline: Instant) -> Result<(), DialFailure> {
    let mut stream = socket.with_deadline(Some(deadline));
    // A peer that has already hung up may have said why, so read on even if this fails.
    let _ = stream.write_all(opening);

    let mut answer = [0; REFUSAL_BYTES];
    let count = socket.receive(&mut answer, RecvFlags::PEEK, Some(deadline)).map_err(DialFailure::of_exchange)?;
    if count == 0 {
        return Err(DialFailure::HungUp);
    }
    if answer[0] == HANDSHAKE {
        return Ok(());
    }
    // A refusal starts as a preamble does.
    if !Preamble::may_start_with(&answer[..count]) {
        return Err(DialFailure::NotOutboard);
    }
    stream.read_exact(&mut answer).map_err(|_| DialFailure::NotOutboard)?;
    if answer == Refusal::Moved.to_bytes() {
        return Err(Redirect::read(stream).map_or(DialFailure::HungUp, DialFailure::Moved));
    }
    Err(DialFailure::of_refusal(&answer))
}
