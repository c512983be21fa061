//! Links on one host. The worker makes the memory, so that it need not trust the client's.
//!
//! Each end sends a greeting over a Unix socket, with a pidfd of itself, and a thread watches the socket and the
//! peer's pidfd. The pidfd tells of the peer's death when a forked child keeps the socket open, in any pid namespace.

use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::RecvFlags;
use rustix::process::PidfdFlags;

use crate::channel::{Channel, Transport};
use crate::guest::{Tracked, spawn_without_signals};
use crate::ring::{Ring, require_sealed, sealed_file};
use crate::socket::{Socket, poll};
use crate::{LINK_VERSION, Link, receive_with_descriptors, send_with_descriptors};

/// The size of [`Link::shared_file`].
pub const SHARED_FILE_BYTES: u64 = 1 << 40;
const RING_BYTES: usize = 8 << 20;
const GREETING: [u8; 2] = LINK_VERSION.to_le_bytes();
const GOODBYE: u8 = 0;

impl Link {
    /// The worker's end on one host. `socket` is a Unix stream socket whose other end goes to [`Link::shared_memory_client`]:
    /// the server makes a socket pair and passes one end to each. Does not wait for the client.
    pub fn shared_memory_worker(socket: OwnedFd) -> io::Result<Link> {
        let socket = Socket::new(socket);
        let rings = sealed_file("outboard-rings", 2 * Ring::file_bytes(RING_BYTES))?;
        let shared_file = sealed_file("outboard-shared", SHARED_FILE_BYTES)?;
        let (to_worker, to_client) = map_rings(rings.as_fd())?;
        greet(&socket, &[rings.as_fd(), shared_file.as_fd()])?;
        let channel = Channel::new(to_client, to_worker, "the client".into());
        start(channel, socket, shared_file, |socket| Ok(read_greeting(socket, None)?.pop()))
    }

    /// The client's end on one host. Waits at most `patience` for the worker to make its end.
    pub fn shared_memory_client(socket: OwnedFd, patience: Duration) -> io::Result<Link> {
        let socket = Socket::new(socket);
        let mut descriptors = read_greeting(&socket, Instant::now().checked_add(patience))?.into_iter();
        let (Some(rings), Some(shared_file)) = (descriptors.next(), descriptors.next()) else {
            return Err(io::Error::new(ErrorKind::InvalidData, "the worker sent no shared memory"));
        };
        require_sealed(shared_file.as_fd(), SHARED_FILE_BYTES)?;
        let (to_worker, to_client) = map_rings(rings.as_fd())?;
        // If the worker is gone already, the frames that it left are still worth reading.
        let _ = greet(&socket, &[]);
        let (channel, process) = (Channel::new(to_worker, to_client, "the worker".into()), descriptors.next());
        start(channel, socket, shared_file, move |_| Ok(process))
    }
}

fn map_rings(file: BorrowedFd<'_>) -> io::Result<(Ring, Ring)> {
    Ok((Ring::map(file, 0, RING_BYTES)?, Ring::map(file, Ring::file_bytes(RING_BYTES), RING_BYTES)?))
}

fn greet(socket: &Socket, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    // Kernels before 5.3, and some sandboxes, have no pidfds. The socket alone then tells of our end.
    let process = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty()).ok();
    let descriptors: Vec<_> = files.iter().copied().chain(process.as_ref().map(AsFd::as_fd)).collect();
    send_with_descriptors(socket.usable()?, &GREETING, &descriptors).map(drop)
}

fn read_greeting(socket: &Socket, deadline: Option<Instant>) -> io::Result<Vec<OwnedFd>> {
    let (mut greeting, mut descriptors) = ([0; GREETING.len()], Vec::new());
    let explain = |kind, what| io::Error::new(kind, format!("the other end {what}; see the server's log"));
    socket.wait(PollFlags::IN, deadline).map_err(|error| explain(error.kind(), "did not start in time"))?;
    if receive_with_descriptors(socket.usable()?, &mut greeting, &mut descriptors)? != greeting.len() {
        return Err(explain(ErrorKind::UnexpectedEof, "ended before it made its link"));
    }
    if greeting != GREETING {
        let theirs = u16::from_le_bytes(greeting);
        let text = format!("the other end speaks link version {theirs} and this one {LINK_VERSION}; upgrade the older");
        return Err(io::Error::new(ErrorKind::InvalidData, text));
    }
    Ok(descriptors)
}

fn start(
    channel: Arc<Channel>,
    socket: Socket,
    shared_file: OwnedFd,
    peer_process: impl FnOnce(&Socket) -> io::Result<Option<OwnedFd>> + Send + 'static,
) -> io::Result<Link> {
    let transport = Arc::new(Shared { channel: channel.clone(), socket });
    let watcher = transport.clone();
    spawn_without_signals("outboard-watch", move || {
        let Shared { channel, socket } = &*watcher;
        match peer_process(socket).and_then(|process| watch(socket, process.map(Tracked::new))) {
            Ok(true) => channel.end_by_peer(),
            Err(error) if error.kind() == ErrorKind::InvalidData => channel.end(&error.to_string()),
            _ => channel
                .end(&format!("{}'s process has ended; if that is unexpected, see the server's log", channel.peer)),
        }
        socket.shut_down();
    })?;
    Ok(Link::new(channel, transport, Some(shared_file)))
}

/// Waits for the peer's end, and returns whether it said goodbye.
fn watch(socket: &Socket, process: Option<Tracked>) -> io::Result<bool> {
    let watched = [socket.usable()?].into_iter().chain(process.as_ref().map(AsFd::as_fd));
    poll(&mut watched.map(|each| PollFd::from_borrowed_fd(each, PollFlags::IN)).collect::<Vec<_>>(), None)?;
    Ok(socket.try_receive(&mut [GOODBYE], RecvFlags::empty())? == Some(1))
}

struct Shared {
    channel: Arc<Channel>,
    socket: Socket,
}

impl Transport for Shared {
    fn room_freed(&self) {
        self.channel.inbound.positions().room.wake();
    }

    /// What was sent is in the peer's memory already, so there is nothing to wait for.
    fn close(&self, _: Duration) {
        self.channel.end_on_purpose();
        let _ = self.socket.until(Some(Instant::now())).write(&[GOODBYE]);
        self.socket.shut_down();
    }
}
