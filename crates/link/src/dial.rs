//! Reaching a server. Every way of failing ends within [`DIAL_TIMEOUT`], in an error with address, cause and remedy.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustls::{CertificateError, ClientConnection};

use crate::guest::{lock, spawn_without_signals};
use crate::identity::{Pin, any_server_name};
use crate::socket::{Socket, poll};
use crate::{Address, Endpoint, Fingerprint, LINK_VERSION, Preamble, REFUSAL_BYTES, Refusal};

/// For the name's lookup, the connection and the handshake together.
pub const DIAL_TIMEOUT: Duration = Duration::from_millis(3500);
/// How long one of a host's addresses is tried alone before the next joins the race.
const HEAD_START: Duration = Duration::from_millis(250);
const TLS_HANDSHAKE_RECORD: u8 = 22;

#[derive(Debug, thiserror::Error)]
#[error("cannot reach {address}: {cause}")]
pub struct DialError {
    /// Without its token.
    pub address: String,
    pub cause: DialFailure,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DialFailure {
    #[error("the host name is not known ({0}); check its spelling and this machine's name service")]
    UnknownHost(io::Error),
    #[error("nothing listens there; check the address, and that `outboard serve` is running")]
    Refused,
    #[error("this user may not connect; check the permissions of the socket, or this machine's firewall")]
    Denied,
    #[error("the host does not answer ({0}); check that it is up and that no firewall blocks the port")]
    Unreachable(io::Error),
    #[error("the connection opened but nothing answered; check that the port leads to a running Outboard server")]
    Silent,
    #[error("the connection closed with no answer; check that the port leads to a running Outboard server")]
    HungUp,
    #[error("what listens there is not an Outboard server; check the port")]
    NotOutboard,
    #[error(
        "the server's key does not match the fingerprint, so it has changed or this is another server; \
         ask its operator for a new address"
    )]
    WrongFingerprint,
    #[error("the server speaks link version {0} and this client {LINK_VERSION}; upgrade the older one")]
    Version(u16),
    #[error("the server no longer has this session; see its log for the reason, and run the program again")]
    SessionGone,
    #[error("the server has too many connections; try again later")]
    Busy,
    #[error("the TLS handshake failed ({0}); check that nothing on the way alters the connection")]
    Handshake(rustls::Error),
    #[error("{0}; check this process's limits on open files, threads and memory")]
    Local(io::Error),
}

impl DialFailure {
    pub(crate) fn at(self, address: &impl ToString) -> DialError {
        DialError { address: address.to_string(), cause: self }
    }

    /// Classifies an error on a connection that is open.
    pub(crate) fn of_exchange(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::TimedOut => Self::Silent,
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::HungUp,
            _ => match error.downcast::<rustls::Error>() {
                Ok(rustls::Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure)) => {
                    Self::WrongFingerprint
                }
                Ok(error) => Self::Handshake(error),
                Err(error) => Self::Local(error),
            },
        }
    }

    fn of_connect(error: Errno) -> Self {
        match error {
            Errno::CONNREFUSED | Errno::NOENT | Errno::NOTDIR => Self::Refused,
            Errno::ACCESS | Errno::PERM => Self::Denied,
            Errno::PROTOTYPE => Self::NotOutboard,
            Errno::CONNRESET => Self::HungUp,
            Errno::AGAIN => Self::Busy,
            Errno::MFILE | Errno::NFILE | Errno::NOMEM => Self::Local(error.into()),
            _ => Self::Unreachable(error.into()),
        }
    }
}

/// A control connection. Reads and writes block, and fail with `TimedOut` at the deadline.
pub struct ControlConnection {
    socket: Socket,
    tls: Option<Box<ClientConnection>>,
    deadline: Option<Instant>,
    /// A Unix socket has no handshake, so a refusal would be the first thing read.
    may_be_refused: bool,
}

/// Opens a control connection: the preamble and, over TCP, a TLS handshake with the pinned certificate. The token is
/// not sent. The connection's first deadline is [`DIAL_TIMEOUT`] after this call began.
pub fn dial(address: &Address) -> Result<ControlConnection, DialError> {
    let deadline = Instant::now() + DIAL_TIMEOUT;
    let opened = match address {
        Address::Tls { endpoint, fingerprint, .. } => open_tls(endpoint, *fingerprint, deadline),
        Address::Unix(path) => open_unix(path, deadline).map(|socket| (socket, None)),
    };
    let (socket, tls) = opened.map_err(|cause| cause.at(address))?;
    log::debug!("connected to {address}");
    Ok(ControlConnection { socket, may_be_refused: tls.is_none(), tls, deadline: Some(deadline) })
}

impl ControlConnection {
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline;
    }

    /// Reads as `read` does, and appends the descriptors that came with those bytes. Over TCP there are none.
    pub fn read_with_descriptors(&mut self, bytes: &mut [u8], descriptors: &mut Vec<OwnedFd>) -> io::Result<usize> {
        if let Some(tls) = &mut self.tls {
            return rustls::Stream::new(&mut **tls, &mut self.socket.until(self.deadline)).read(bytes);
        }
        if self.may_be_refused {
            let mut first = [0; REFUSAL_BYTES];
            let count = self.socket.receive(&mut first, RecvFlags::PEEK, self.deadline)?;
            if count == REFUSAL_BYTES && Refusal::parse(&first).is_some() {
                return Err(io::Error::other(refusal(&first)));
            }
            self.may_be_refused = false;
        }
        self.socket.wait(PollFlags::IN, self.deadline)?;
        crate::receive_with_descriptors(self.socket.usable()?, bytes, descriptors)
    }

    /// The socket, which is non-blocking, if it is a Unix socket.
    pub fn unix_socket(&self) -> Option<BorrowedFd<'_>> {
        self.socket.usable().ok().filter(|_| self.tls.is_none())
    }
}

impl Read for ControlConnection {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.read_with_descriptors(bytes, &mut Vec::new())
    }
}

impl Write for ControlConnection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut socket = self.socket.until(self.deadline);
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut socket).write(bytes),
            None => socket.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket.until(self.deadline)).flush(),
            None => Ok(()),
        }
    }
}

fn open_unix(path: &Path, deadline: Instant) -> Result<Socket, DialFailure> {
    let connect = || {
        let socket = new_socket(AddressFamily::UNIX)?;
        let address = SocketAddrUnix::new(path)?;
        loop {
            match rustix::net::connect(&socket, &address) {
                // The listener's queue is full, and there is no event to wait for.
                Err(Errno::AGAIN) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
                result => return result.map(|()| Socket::new(socket)),
            }
        }
    };
    let socket = connect().map_err(DialFailure::of_connect)?;
    socket.until(Some(deadline)).write_all(&Preamble::Control.to_bytes()).map_err(DialFailure::of_exchange)?;
    Ok(socket)
}

fn open_tls(
    endpoint: &Endpoint,
    fingerprint: Fingerprint,
    deadline: Instant,
) -> Result<(Socket, Option<Box<ClientConnection>>), DialFailure> {
    let (socket, _) = connect(&resolve(endpoint, deadline)?, deadline)?;
    let config = Pin::Certificate(fingerprint).client_config().map_err(DialFailure::Handshake)?;
    let mut tls = Box::new(ClientConnection::new(config, any_server_name()).map_err(DialFailure::Handshake)?);
    let mut opening = Preamble::Control.to_bytes().to_vec();
    tls.write_tls(&mut opening).map_err(DialFailure::Local)?;
    greet(&socket, &opening, deadline)?;
    while tls.is_handshaking() || tls.wants_write() {
        tls.complete_io(&mut socket.until(Some(deadline))).map_err(DialFailure::of_exchange)?;
    }
    Ok((socket, Some(tls)))
}

/// Sends a preamble and a TLS greeting, and waits until the answer begins as a TLS handshake does.
pub(crate) fn greet(socket: &Socket, opening: &[u8], deadline: Instant) -> Result<(), DialFailure> {
    let mut stream = socket.until(Some(deadline));
    // A peer that has already hung up may have said why.
    let _ = stream.write_all(opening);
    let mut answer = [0; REFUSAL_BYTES];
    match socket.receive(&mut answer, RecvFlags::PEEK, Some(deadline)).map_err(DialFailure::of_exchange)? {
        0 => Err(DialFailure::HungUp),
        _ if answer[0] == TLS_HANDSHAKE_RECORD => Ok(()),
        count if Preamble::may_start_with(&answer[..count]) && stream.read_exact(&mut answer).is_ok() => {
            Err(refusal(&answer))
        }
        _ => Err(DialFailure::NotOutboard),
    }
}

fn refusal(answer: &[u8; REFUSAL_BYTES]) -> DialFailure {
    match Refusal::parse(answer) {
        Some((Refusal::SessionGone, _)) => DialFailure::SessionGone,
        Some((Refusal::Busy, _)) => DialFailure::Busy,
        Some((Refusal::Version, version)) => DialFailure::Version(version),
        None => DialFailure::NotOutboard,
    }
}

pub(crate) fn resolve(endpoint: &Endpoint, deadline: Instant) -> Result<Vec<SocketAddr>, DialFailure> {
    if let Ok(ip) = endpoint.host.parse::<IpAddr>() {
        return Ok(vec![SocketAddr::new(ip, endpoint.port)]);
    }
    // `getaddrinfo` takes no time limit, so it runs on a thread that can be abandoned.
    let answer = Arc::new((Mutex::new(None), Condvar::new()));
    let (query, theirs) = ((endpoint.host.clone(), endpoint.port), answer.clone());
    spawn_without_signals("outboard-lookup", move || {
        let found = query.to_socket_addrs().map(Vec::from_iter);
        *lock(&theirs.0) = Some(found);
        theirs.1.notify_one();
    })
    .map_err(DialFailure::Local)?;
    let left = deadline.saturating_duration_since(Instant::now());
    let waited = answer.1.wait_timeout_while(lock(&answer.0), left, |found| found.is_none());
    let found = waited.unwrap_or_else(PoisonError::into_inner).0.take();
    found.unwrap_or_else(|| Err(io::Error::other("the lookup timed out"))).map_err(DialFailure::UnknownHost)
}

/// Races a host's addresses, so that one which swallows packets, as IPv6 often does, does not use up the time.
pub(crate) fn connect(addresses: &[SocketAddr], deadline: Instant) -> Result<(Socket, SocketAddr), DialFailure> {
    let mut untried = addresses.iter().copied();
    let mut racing: Vec<(Socket, SocketAddr)> = Vec::new();
    let mut errors = Vec::new();
    loop {
        if let Some(address) = untried.next() {
            match start_connecting(address) {
                Ok(socket) => racing.push((socket, address)),
                Err(error) => {
                    errors.push(error);
                    continue;
                }
            }
        }
        if racing.is_empty() || Instant::now() >= deadline {
            // A refusal says more than another address's lack of a route.
            let telling = errors.iter().find(|&&error| error == Errno::CONNREFUSED).or(errors.last());
            return Err(DialFailure::of_connect(*telling.filter(|_| racing.is_empty()).unwrap_or(&Errno::TIMEDOUT)));
        }
        let descriptors = racing.iter().map(|(socket, _)| socket.usable()).collect::<io::Result<Vec<_>>>();
        let descriptors = descriptors.map_err(DialFailure::Local)?;
        let mut polled: Vec<_> = descriptors.iter().map(|descriptor| PollFd::new(descriptor, PollFlags::OUT)).collect();
        match poll(&mut polled, Some(deadline.min(Instant::now() + HEAD_START))) {
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(DialFailure::Local(error)),
            _ => {}
        }
        if let Some(index) = polled.iter().position(|descriptor| !descriptor.revents().is_empty()) {
            let outcome = sockopt::socket_error(descriptors[index]).and_then(|outcome| outcome);
            let finished = racing.swap_remove(index);
            match outcome {
                Ok(()) => return Ok(finished),
                Err(error) => errors.push(error),
            }
        }
    }
}

fn start_connecting(address: SocketAddr) -> Result<Socket, Errno> {
    let socket = new_socket(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // Control connections have no heartbeats, and relays drop quiet flows within minutes.
    let _ =
        sockopt::set_socket_keepalive(&socket, true).and(sockopt::set_tcp_keepidle(&socket, Duration::from_secs(30)));
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(Socket::new(socket)),
        Err(error) => Err(error),
    }
}

fn new_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}
