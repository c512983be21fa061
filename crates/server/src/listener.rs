//! Accepts connections, gives each a thread, and tells by its first bytes what it is: a control connection, a call
//! connection or a peer connection for a worker, or HTTP.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use outboard_link::{PREAMBLE_BYTES, Preamble, PreambleError, Refusal, SessionId};
use outboard_protocol::supervisor::Order;
use rustix::net::sockopt;

use crate::connections::{Peer, Registration, Registry, Socket};
use crate::listening_sockets::ListeningSockets;
use crate::shared::Shared;
use crate::{control, redirects, sessions, threads, web};

/// How long a new connection has to show a token.
const ANONYMOUS_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after accepting has failed. What has run out, such as descriptors, needs time to come back.
const FAILURE_PAUSE: Duration = Duration::from_millis(100);

/// The threads that accept connections. They may start before the server is ready.
#[derive(Clone, Default)]
pub struct Listener {
    shared: Arc<OnceLock<Arc<Shared>>>,
    registry: Registry,
}

impl Listener {
    /// Starts a thread for each of the server's sockets.
    pub fn start(&self, sockets: &ListeningSockets) -> io::Result<()> {
        if let Some(own) = &sockets.own {
            let own = own.try_clone()?;
            self.listen(move || {
                let (socket, _) = own.accept()?;
                let uid = sockopt::socket_peercred(&socket)?.uid.as_raw();
                Ok((Peer::Unix { uid }, socket.into()))
            })?;
        }
        if let Some(guests) = &sockets.guests {
            let guests = guests.try_clone()?;
            self.listen(move || Ok((Peer::Guest, guests.accept()?.0.into())))?;
        }
        let Some(tcp) = &sockets.tcp else { return Ok(()) };
        let tcp = tcp.try_clone()?;
        self.listen(move || {
            let (socket, address) = tcp.accept()?;
            socket.set_nodelay(true)?;
            Ok((Peer::Tcp(address), socket.into()))
        })
    }

    /// Lets connections be served. Until then, clients are told to dial again, and HTTP requests wait.
    pub fn begin_serving(&self, shared: Arc<Shared>) {
        self.shared.get_or_init(|| shared);
    }

    /// Starts a thread that calls `accept` for ever.
    fn listen(&self, accept: impl Fn() -> io::Result<(Peer, OwnedFd)> + Send + 'static) -> io::Result<()> {
        let listener = self.clone();
        threads::spawn("listener", move || {
            loop {
                let served = accept().and_then(|(peer, socket)| listener.start_serving(peer, socket));
                if let Err(error) = served {
                    log::warn!("cannot take a connection: {error}");
                    std::thread::sleep(FAILURE_PAUSE);
                }
            }
        })
    }

    /// Registers a new connection, and starts its thread.
    fn start_serving(&self, peer: Peer, socket: OwnedFd) -> io::Result<()> {
        let socket = Socket::new(socket, ANONYMOUS_TIMEOUT);
        let connection = self.registry.register(peer, &socket);
        let shared = self.shared.clone();
        threads::spawn("connection", move || {
            if let Err(error) = route(&shared, connection, socket) {
                log::debug!("dropped the connection from {peer}: {error}");
            }
        })
    }
}

/// Reads a connection's first bytes, and serves it as they ask.
fn route(shared: &OnceLock<Arc<Shared>>, connection: Registration, mut socket: Socket) -> io::Result<()> {
    let mut preamble = [0; PREAMBLE_BYTES];
    socket.read_exact(&mut preamble[..1])?;
    if !Preamble::may_start_with(&preamble[..1]) {
        return web::serve(shared.wait(), connection, socket, preamble[0]);
    }
    socket.read_exact(&mut preamble[1..])?;
    let Some(shared) = shared.get() else { return refuse(socket, &Refusal::Starting.to_bytes()) };
    match Preamble::parse(&preamble) {
        Ok(Preamble::Control) => {
            let id = connection.id;
            let outcome = control::serve(shared, connection, socket);
            sessions::note_closed_control_connection(&shared.table, id);
            shared.head.lock().dispatcher.withdraw(id);
            outcome
        }
        Ok(Preamble::Calls(link)) => pass_to_worker(shared, connection, socket, link),
        Ok(Preamble::Peer(id)) => pass_to_receiver(shared, connection, socket, id),
        Err(error @ PreambleError::Foreign) => Err(io::Error::other(error)),
        Err(error) => {
            log::warn!("refused {}: {error}", connection.peer);
            refuse(socket, &Refusal::Version.to_bytes())
        }
    }
}

fn pass_to_worker(shared: &Shared, connection: Registration, socket: Socket, link: SessionId) -> io::Result<()> {
    let worker = shared.table.lock().worker_of_link(link);
    let Some(worker) = worker else {
        return match redirects::find(&shared.state_dir, link).and_then(|record| record.redirect()) {
            Some(redirect) => refuse(socket, &redirect.to_bytes()),
            None => refuse(socket, &Refusal::SessionGone.to_bytes()),
        };
    };
    log::debug!("passing the connection from {} to worker {}", connection.peer, worker.pid);
    // Once the worker has the connection, the registry must not push it out as anonymous.
    drop(connection);
    worker.order(&Order::Connection, &[socket.hand_over()?])
}

fn pass_to_receiver(shared: &Shared, connection: Registration, mut socket: Socket, id: SessionId) -> io::Result<()> {
    let worker = shared.table.lock().worker_of_peer(id);
    let Some(worker) = worker else { return refuse(socket, &Refusal::SessionGone.to_bytes()) };
    log::debug!("passing the peer connection from {} to worker {}", connection.peer, worker.pid);
    drop(connection);
    socket.write_all(&Preamble::peer_acceptance())?;
    worker.order(&Order::IncomingPeer(id), &[socket.hand_over()?])
}

fn refuse(mut socket: Socket, refusal: &[u8]) -> io::Result<()> {
    socket.write_all(refusal)?;
    socket.linger();
    Ok(())
}
