//! Links on one host. The worker makes the memory, so that it need not trust the client's.
//!
//! Each end sends a hello over a Unix socket, and a thread then watches that socket. The client's hello brings a pidfd,
//! which tells of its death even if a forked child keeps the socket open, in any pid namespace. The client watches no
//! process, since its worker may pass the link on to another.

use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::RecvFlags;
use rustix::process::PidfdFlags;

use crate::channel::{Channel, Transport};
use crate::descriptors::{receive_with_descriptors, send_with_descriptors};
use crate::fork::TrackedFd;
use crate::handover::Handover;
use crate::link::Link;
use crate::memfd;
use crate::preamble::LINK_VERSION;
use crate::ring::{Consumer, Producer, Ring, Violation};
use crate::socket::{Socket, poll};
use crate::thread::spawn_without_signals;

/// The size of [`Link::shared_file`].
pub const SHARED_FILE_BYTES: u64 = 1 << 40;

const RING_BYTES: usize = 8 << 20;
/// Where each ring lies in the file that holds both.
const TO_WORKER_OFFSET: u64 = 0;
const TO_CLIENT_OFFSET: u64 = Ring::file_bytes(RING_BYTES);

const RINGS_FILE_BYTES: u64 = 2 * Ring::file_bytes(RING_BYTES);
const HELLO: [u8; 2] = LINK_VERSION.to_le_bytes();
const GOODBYE: u8 = 0;

impl Link {
    /// Makes the worker's end on one host, without waiting for the client.
    ///
    /// The server makes a pair of Unix stream sockets. One is `socket`, and the other goes to
    /// [`Link::shared_memory_client`].
    pub fn shared_memory_worker(socket: OwnedFd) -> io::Result<Link> {
        let socket = Socket::new(socket);
        let rings = memfd::create_sealed("outboard-rings", RINGS_FILE_BYTES)?;
        let shared_file = memfd::create_sealed("outboard-shared", SHARED_FILE_BYTES)?;
        send_with_descriptors(socket.fd()?, &HELLO, &[rings.as_fd(), shared_file.as_fd()])?;
        Link::of_worker(socket, rings, shared_file, PeerPidfd::InNextHello)
    }

    /// Makes the worker's end from the descriptors of another worker's. Only [`crate::LinkHandle::take_over`] may be
    /// used until that worker has stopped.
    pub fn shared_memory_successor(files: Vec<OwnedFd>) -> io::Result<Link> {
        let mut files = files.into_iter();
        let (Some(socket), Some(rings), Some(shared_file)) = (files.next(), files.next(), files.next()) else {
            return Err(io::Error::new(ErrorKind::InvalidData, "the other worker sent no shared memory"));
        };
        memfd::require_sealed(rings.as_fd(), RINGS_FILE_BYTES)?;
        memfd::require_sealed(shared_file.as_fd(), SHARED_FILE_BYTES)?;
        Link::of_worker(Socket::new(socket), rings, shared_file, PeerPidfd::Received(files.next()))
    }

    fn of_worker(socket: Socket, rings: OwnedFd, shared_file: OwnedFd, pidfd: PeerPidfd) -> io::Result<Link> {
        let consumer = Consumer::map(rings.as_fd(), TO_WORKER_OFFSET, RING_BYTES)?;
        let producer = Producer::map(rings.as_fd(), TO_CLIENT_OFFSET, RING_BYTES)?;

        let channel = Channel::new(&producer, &consumer, "the client".into());
        let transport = SharedMemory::start(channel.clone(), socket, vec![rings, shared_file.try_clone()?], pidfd)?;
        Ok(Link { shared_file: Some(shared_file), ..Link::new(producer, consumer, channel, transport) })
    }

    /// Makes the client's end on one host. Waits for at most `timeout` until the worker has made its end.
    pub fn shared_memory_client(socket: OwnedFd, timeout: Duration) -> io::Result<Link> {
        let socket = Socket::new(socket);
        let mut descriptors = receive_hello(&socket, Instant::now().checked_add(timeout))?.into_iter();
        let (Some(rings), Some(shared_file)) = (descriptors.next(), descriptors.next()) else {
            return Err(io::Error::new(ErrorKind::InvalidData, "the worker sent no shared memory"));
        };
        memfd::require_sealed(shared_file.as_fd(), SHARED_FILE_BYTES)?;
        let producer = Producer::map(rings.as_fd(), TO_WORKER_OFFSET, RING_BYTES)?;
        let consumer = Consumer::map(rings.as_fd(), TO_CLIENT_OFFSET, RING_BYTES)?;
        // If the worker is gone already, the frames that it left are still worth reading.
        let _ = send_own_pidfd(&socket);

        let channel = Channel::new(&producer, &consumer, "the worker".into());
        let transport = SharedMemory::start(channel.clone(), socket, Vec::new(), PeerPidfd::Received(None))?;
        Ok(Link { shared_file: Some(shared_file), ..Link::new(producer, consumer, channel, transport) })
    }
}

/// Sends the link version, with a pidfd of this process.
fn send_own_pidfd(socket: &Socket) -> io::Result<()> {
    let pidfd = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty());
    // Kernels before 5.3, and some sandboxes, have no pidfds. The socket alone then tells the peer of this end's death.
    let descriptors = Vec::from_iter(pidfd.iter().map(AsFd::as_fd));
    send_with_descriptors(socket.fd()?, &HELLO, &descriptors)?;
    Ok(())
}

/// Checks the peer's link version, and returns the descriptors that came with it.
fn receive_hello(socket: &Socket, deadline: Option<Instant>) -> io::Result<Vec<OwnedFd>> {
    let explain = |kind, what| io::Error::new(kind, format!("the other end {what}; see the server's log"));
    socket.wait(PollFlags::IN, deadline).map_err(|error| explain(error.kind(), "did not start in time"))?;

    let mut hello = [0; HELLO.len()];
    let mut descriptors = Vec::new();
    if receive_with_descriptors(socket.fd()?, &mut hello, &mut descriptors)? != hello.len() {
        return Err(explain(ErrorKind::UnexpectedEof, "ended before it made its link"));
    }
    if hello != HELLO {
        let theirs = u16::from_le_bytes(hello);
        let text = format!("the other end speaks link version {theirs} and this one {LINK_VERSION}; upgrade the older");
        return Err(io::Error::new(ErrorKind::InvalidData, text));
    }
    Ok(descriptors)
}

/// Where the watching thread gets the peer's pidfd from.
enum PeerPidfd {
    /// The peer's hello has been read, and had this pidfd or none.
    Received(Option<OwnedFd>),
    InNextHello,
}

/// How the peer left.
enum PeerExit {
    SaidGoodbye,
    Died,
}

/// The transport on one host. The frames need no carrying, so it only watches for the peer's end.
struct SharedMemory {
    channel: Arc<Channel>,
    socket: Socket,
    /// At the worker's end, the files of the rings and of the shared memory.
    files: Vec<OwnedFd>,
    /// The client's pidfd, once that has come.
    peer: OnceLock<Option<TrackedFd>>,
}

impl SharedMemory {
    fn start(channel: Arc<Channel>, socket: Socket, files: Vec<OwnedFd>, pidfd: PeerPidfd) -> io::Result<Arc<Self>> {
        let transport = Arc::new(Self { channel, socket, files, peer: OnceLock::new() });
        let watcher = transport.clone();
        spawn_without_signals("outboard-watch", move || watcher.watch(pidfd))?;
        Ok(transport)
    }

    /// Ends the channel when the peer leaves.
    fn watch(&self, pidfd: PeerPidfd) {
        let channel = &self.channel;
        match self.wait_for_peer_exit(pidfd) {
            Ok(PeerExit::SaidGoodbye) => channel.end_by_peer(),
            Err(error) if error.kind() == ErrorKind::InvalidData => channel.end(&error.to_string()),
            Ok(PeerExit::Died) | Err(_) => {
                let peer = &channel.peer;
                channel.end(&format!("{peer}'s process has ended; if that is unexpected, see the server's log"));
            }
        }
        self.socket.shut_down();
    }

    fn wait_for_peer_exit(&self, pidfd: PeerPidfd) -> io::Result<PeerExit> {
        let pidfd = match pidfd {
            PeerPidfd::Received(pidfd) => pidfd,
            PeerPidfd::InNextHello => receive_hello(&self.socket, None)?.pop(),
        };
        let pidfd = self.peer.get_or_init(|| pidfd.map(TrackedFd::new));
        let mut watched = vec![PollFd::from_borrowed_fd(self.socket.fd()?, PollFlags::IN)];
        if let Some(pidfd) = pidfd {
            watched.push(PollFd::from_borrowed_fd(pidfd.get()?, PollFlags::IN));
        }
        poll(&mut watched, None)?;
        match self.socket.try_receive(&mut [GOODBYE], RecvFlags::empty())? {
            Some(1) => Ok(PeerExit::SaidGoodbye),
            _ => Ok(PeerExit::Died),
        }
    }
}

impl Transport for SharedMemory {
    fn grow_if_due(&self, _producer: &mut Producer) {}

    fn outbound_capacity(&self) -> u64 {
        RING_BYTES as u64
    }

    fn room_freed(&self) {
        self.channel.inbound.room_event().wake();
    }

    /// What was sent is in the peer's memory already, so there is nothing to wait for.
    fn close(&self, _timeout: Duration) {
        self.channel.end_on_purpose();
        let _ = self.socket.with_deadline(Some(Instant::now())).write(&[GOODBYE]);
        self.socket.shut_down();
    }

    /// The rings stay where they are, and the client goes on filling its own.
    fn suspend(&self) -> Handover {
        Handover { read: self.channel.inbound.freed(), written: self.channel.outbound.written(), ..Handover::default() }
    }

    fn take_over(&self, _: &Handover) -> Result<(), Violation> {
        Ok(())
    }

    fn resume(&self) {}

    fn files_for_successor(&self) -> io::Result<Vec<OwnedFd>> {
        let pidfd = self.peer.get().ok_or_else(|| io::Error::other("the client has not answered yet"))?;
        let mut files = vec![self.socket.fd()?];
        files.extend(self.files.iter().map(AsFd::as_fd));
        files.extend(pidfd.as_ref().map(TrackedFd::get).transpose()?);
        files.into_iter().map(|file| file.try_clone_to_owned()).collect()
    }
}
