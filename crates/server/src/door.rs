//! Accepting connections. Until a connection has shown a token it is a stranger: it has a deadline, and strangers are
//! few. A new one pushes out the oldest from the address that has the most, so silent ones keep no real client out.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outboard_link::{PREAMBLE_BYTES, Preamble, PreambleError, Refusal};
use outboard_protocol::supervisor::Order;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{SendFlags, Shutdown};

use crate::{Shared, control, lock, sessions};

const MAX_STRANGERS: usize = 256;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS_PER_TENANT: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Peer {
    Tcp(SocketAddr),
    Unix {
        uid: u32,
    },
    /// On the socket that containers are given, where nobody comes without a token.
    Guest,
}

impl Peer {
    /// Whether it is root or the server's own user, on the Unix socket.
    pub fn needs_no_token(self) -> bool {
        matches!(self, Peer::Unix { uid } if uid == 0 || uid == rustix::process::geteuid().as_raw())
    }
}

impl std::fmt::Display for Peer {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Peer::Tcp(address) => address.fmt(out),
            Peer::Unix { uid } => write!(out, "user {uid} on the Unix socket"),
            Peer::Guest => out.write_str("a client on the guests' socket"),
        }
    }
}

/// A blocking socket whose reads and writes fail with `TimedOut` at a deadline, however slowly bytes trickle in.
pub struct Socket {
    descriptor: Arc<OwnedFd>,
    pub deadline: Instant,
}

impl Socket {
    fn arm(&self, direction: Timeout) -> io::Result<()> {
        let left = self.deadline.checked_duration_since(Instant::now()).filter(|left| left.as_micros() > 0);
        Ok(sockopt::set_socket_timeout(self, direction, Some(left.ok_or(ErrorKind::TimedOut)?))?)
    }

    /// Closes without a reset, which could overtake and destroy what was just sent.
    pub fn linger(&mut self) {
        let _ = rustix::net::shutdown(&*self, Shutdown::Write);
        self.deadline = Instant::now() + Duration::from_secs(1);
        let _ = io::copy(&mut self.take(1 << 20), &mut io::sink());
    }
}

fn timed(result: rustix::io::Result<usize>) -> io::Result<usize> {
    result.map_err(|error| if error == rustix::io::Errno::AGAIN { ErrorKind::TimedOut.into() } else { error.into() })
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Read for Socket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.arm(Timeout::Recv)?;
        timed(rustix::io::read(&*self, bytes))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.arm(Timeout::Send)?;
        timed(rustix::net::send(&*self, bytes, SendFlags::NOSIGNAL))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Door {
    pub shared: Arc<Shared>,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    visitors: Mutex<Visitors>,
}

#[derive(Default)]
struct Visitors {
    arrived: u64,
    /// By order of arrival.
    strangers: BTreeMap<u64, (Option<IpAddr>, Arc<OwnedFd>)>,
    /// How many connections each tenant has.
    known: HashMap<String, usize>,
}

/// One connection's place among the visitors, which it leaves when this is dropped.
pub struct Visit {
    pub door: Arc<Door>,
    pub peer: Peer,
    number: u64,
    tenant: Option<String>,
}

impl Visit {
    /// Stops counting the connection as a stranger. The error is the limit that its tenant has reached.
    pub fn admit(&mut self, tenant: &str) -> Result<(), usize> {
        let mut visitors = lock(&self.door.visitors);
        let count = visitors.known.entry(tenant.into()).or_default();
        if *count >= MAX_CONNECTIONS_PER_TENANT {
            return Err(MAX_CONNECTIONS_PER_TENANT);
        }
        *count += 1;
        visitors.strangers.remove(&self.number);
        self.tenant = Some(tenant.into());
        Ok(())
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut visitors = lock(&self.door.visitors);
        visitors.strangers.remove(&self.number);
        if let Some(tenant) = &self.tenant
            && let Some(count) = visitors.known.remove(tenant).filter(|count| *count > 1)
        {
            visitors.known.insert(tenant.clone(), count - 1);
        }
    }
}

impl Visitors {
    fn arrive(&mut self, peer: Peer, socket: Arc<OwnedFd>) -> u64 {
        if self.strangers.len() >= MAX_STRANGERS {
            let mut counts = HashMap::<_, usize>::new();
            self.strangers.values().for_each(|(source, _)| *counts.entry(*source).or_default() += 1);
            let most = self.strangers.iter().min_by_key(|(_, (source, _))| std::cmp::Reverse(counts[source]));
            if let Some((_, socket)) = most.map(|(number, _)| *number).and_then(|it| self.strangers.remove(&it)) {
                let _ = rustix::net::shutdown(&socket, Shutdown::Both);
            }
        }
        let source = match peer {
            Peer::Tcp(address) => Some(address.ip()),
            Peer::Unix { .. } | Peer::Guest => None,
        };
        self.arrived += 1;
        self.strangers.insert(self.arrived, (source, socket));
        self.arrived
    }
}

impl Door {
    pub fn open(
        shared: Arc<Shared>,
        unix: UnixListener,
        tcp: Option<(TcpListener, rustls::ServerConfig)>,
    ) -> io::Result<()> {
        let (tcp, tls) = tcp.unzip();
        let door = Arc::new(Door { shared, tls: tls.map(Arc::new), visitors: Mutex::default() });
        door.clone().listen(move || {
            let (socket, _) = unix.accept()?;
            Ok((Peer::Unix { uid: sockopt::socket_peercred(&socket)?.uid.as_raw() }, socket.into()))
        })?;
        let Some(tcp) = tcp else { return Ok(()) };
        match door.shared.state_dir.bind_guests() {
            Ok(guests) => door.clone().listen(move || Ok((Peer::Guest, guests.accept()?.0.into())))?,
            Err(error) => log::warn!("cannot make the guests' socket, so containers must use the port: {error}"),
        }
        door.listen(move || {
            let (socket, address) = tcp.accept()?;
            socket.set_nodelay(true)?;
            Ok((Peer::Tcp(address), socket.into()))
        })
    }

    fn listen(self: Arc<Self>, accept: impl Fn() -> io::Result<(Peer, OwnedFd)> + Send + 'static) -> io::Result<()> {
        crate::spawn("door", move || {
            loop {
                if let Err(error) = accept().and_then(|(peer, socket)| self.greet(peer, socket)) {
                    log::warn!("cannot take a connection: {error}");
                    // What has run out, such as descriptors, needs time to come back.
                    std::thread::sleep(Duration::from_millis(100));
                }
            }
        })
    }

    fn greet(self: &Arc<Self>, peer: Peer, socket: OwnedFd) -> io::Result<()> {
        let socket = Socket { descriptor: Arc::new(socket), deadline: Instant::now() + STRANGER_TIMEOUT };
        let number = lock(&self.visitors).arrive(peer, socket.descriptor.clone());
        let visit = Visit { door: self.clone(), peer, number, tenant: None };
        crate::spawn("connection", move || {
            if let Err(error) = route(visit, socket) {
                log::debug!("dropped the connection from {peer}: {error}");
            }
        })
    }
}

fn route(visit: Visit, mut socket: Socket) -> io::Result<()> {
    let mut preamble = [0; PREAMBLE_BYTES];
    socket.read_exact(&mut preamble[..1])?;
    if !Preamble::may_start_with(&preamble[..1]) {
        return crate::web::serve(visit, socket, preamble[0]);
    }
    socket.read_exact(&mut preamble[1..])?;
    let refusal = match Preamble::parse(&preamble) {
        Ok(Preamble::Control) => {
            let shared = visit.door.shared.clone();
            let outcome = control::converse(visit, socket);
            sessions::note_closed_control_connection(&shared);
            return outcome;
        }
        Ok(Preamble::Calls(link)) => {
            let worker = lock(&visit.door.shared.table).worker_of_link(link);
            match worker {
                Some(worker) => {
                    log::debug!("passing the connection from {} to worker {}", visit.peer, worker.pid);
                    // It must not be pushed out as a stranger, nor keep our time limit, once the worker has it.
                    drop(visit);
                    sockopt::set_socket_timeout(&socket, Timeout::Recv, None)?;
                    return worker.order(&Order::Connection, &[socket.descriptor.try_clone()?]);
                }
                None => Refusal::SessionGone,
            }
        }
        Err(error @ PreambleError::Foreign) => return Err(io::Error::other(error)),
        Err(error) => {
            log::warn!("refused {}: {error}", visit.peer);
            Refusal::Version
        }
    };
    socket.write_all(&refusal.to_bytes())?;
    socket.linger();
    Ok(())
}
