//! The worker's end over TLS. It accepts the connections that prove the session's secret, and decides how long to wait
//! for a client that it has lost. A connection that proves nothing disturbs nothing.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::net::{Shutdown, sockopt};
use rustls::ServerConfig;
use serde::{Deserialize, Serialize};

use super::connection::{Connection, WaitPolicy};
use super::group::{run_primary, run_secondary};
use super::handshake;
use super::segment::{Epoch, HELLO_BYTES, Header, Hello, Role, SegmentKind};
use super::timing::{LONGEST_HEARTBEAT, SHORT_GRACE, SHORTEST_HEARTBEAT};
use super::transport::{RingSizes, TlsTransport};
use crate::dial::DIAL_TIMEOUT;
use crate::identity::{Secret, WorkerCredentials};
use crate::link::Link;
use crate::preamble::Refusal;
use crate::socket::Socket;
use crate::sync::{FOREVER, lock, wait_while};
use crate::thread::spawn_without_signals;

/// The outbound ring never grows, since the worker that takes over in a move needs room for all of it.
const RING_SIZES: RingSizes =
    RingSizes { outbound_bytes: 64 << 20, max_outbound_bytes: 64 << 20, inbound_bytes: 16 << 20 };
/// The most connections that have not yet proved the secret. One more pushes out the oldest.
const MAX_UNAUTHENTICATED: usize = 32;
/// Longer than the client dials. Dropping a secondary connection that the client counts on would break its group.
const AUTHENTICATION_TIMEOUT: Duration = DIAL_TIMEOUT.saturating_mul(2);
/// The most that is read from a connection that has been turned away.
const MAX_DRAINED_BYTES: u64 = 1 << 20;

impl Link {
    /// Makes the worker's end over TLS, without waiting for the client. The link ends once nothing has come from the
    /// client for `grace`.
    pub fn tls_worker(credentials: &WorkerCredentials, grace: Duration) -> io::Result<(Link, Acceptor)> {
        let (transport, link) = TlsTransport::with_link(RING_SIZES, "the client".into())?;
        let listener = Arc::new(Listener {
            transport,
            config: Arc::new(credentials.server_config().map_err(io::Error::other)?),
            secret: credentials.secret.clone(),
            grace: grace.min(FOREVER),
            arrivals: Mutex::default(),
            observer: OnceLock::new(),
        });
        let for_thread = listener.clone();
        spawn_without_signals("outboard-send", move || for_thread.run())?;
        Ok((link, Acceptor(listener)))
    }
}

/// A change in a worker's connection to its client.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConnectionEvent {
    /// The client has connected, or connected again.
    Connected {
        /// The client says that its path has a tunnel.
        tunnelled: bool,
    },
    /// A working connection was closed or reset, as it is when the client's process ends.
    HungUp {
        /// The client said that its path has a tunnel, so it may be the tunnel that has ended.
        tunnelled: bool,
    },
    /// The connection was lost in another way, so the client has its whole grace period.
    Lost,
}

/// The entry for all of a session's call connections: the first, those for large transfers, and redials.
#[derive(Clone)]
pub struct Acceptor(Arc<Listener>);

impl Acceptor {
    /// Has `observer` told of every later [`ConnectionEvent`], before any frame that follows the event arrives.
    /// Only the first call has an effect.
    pub fn observe(&self, observer: impl Fn(ConnectionEvent) + Send + Sync + 'static) {
        let _ = self.0.observer.set(Box::new(observer));
    }

    /// Closes the connections that wait at a suspended link, so that the client dials again.
    pub fn hang_up(&self) {
        let mut arrivals = lock(&self.0.arrivals);
        arrivals.newest_epoch = Epoch::LAST;
        let waiting = arrivals.next_primary.take().map(|primary| primary.connection.socket());
        for socket in arrivals.unauthenticated.iter().chain(&waiting) {
            socket.shut_down();
        }
    }

    /// Takes a TCP socket, blocking or not, from which exactly the preamble was read. Returns at once.
    /// Once the link has ended, the client is told that the session is gone.
    pub fn accept(&self, socket: OwnedFd) {
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        let socket = Arc::new(Socket::new(socket));
        let mut arrivals = lock(&self.0.arrivals);
        arrivals.last_arrival = Some(Instant::now());
        if arrivals.unauthenticated.len() >= MAX_UNAUTHENTICATED
            && let Some(oldest) = arrivals.unauthenticated.pop_front()
        {
            oldest.shut_down();
        }

        let listener = self.0.clone();
        let for_thread = socket.clone();
        match spawn_without_signals("outboard-conn", move || listener.serve_connection(for_thread)) {
            Ok(()) => arrivals.unauthenticated.push_back(socket),
            Err(error) => log::warn!("cannot take a connection: {error}; check the limit on threads"),
        }
    }
}

/// What the worker needs to accept connections from its client.
struct Listener {
    transport: Arc<TlsTransport>,
    config: Arc<ServerConfig>,
    secret: Secret,
    grace: Duration,
    /// A thread that needs both this lock and the transport's takes the transport's first.
    arrivals: Mutex<Arrivals>,
    observer: OnceLock<Box<dyn Fn(ConnectionEvent) + Send + Sync>>,
}

/// The connections that belong to no group yet.
#[derive(Default)]
struct Arrivals {
    /// The connections that have not yet proved the secret, oldest first.
    unauthenticated: VecDeque<Arc<Socket>>,
    /// When the last connection came, whatever became of it.
    last_arrival: Option<Instant>,
    newest_epoch: Epoch,
    /// A primary connection that waits for the last group's threads to leave.
    next_primary: Option<Authenticated>,
}

/// A connection that has proved the secret.
struct Authenticated {
    connection: Connection,
    hello: Hello,
}

impl Listener {
    /// Authenticates a connection. Then serves it if it is a secondary one, or else hands it to [`Listener::run`].
    fn serve_connection(&self, socket: Arc<Socket>) {
        let outcome = self.authenticate(&socket);
        lock(&self.arrivals).unauthenticated.retain(|other| !Arc::ptr_eq(other, &socket));
        let client = match outcome {
            Ok(client) => client,
            Err(error) => {
                log::debug!("turned a connection away: {error}");
                return;
            }
        };
        let Hello { role, epoch, .. } = client.hello;
        log::debug!("the client connected: epoch {epoch}, {role:?}");
        match role {
            Role::Primary => self.replace_group(client),
            Role::Secondary => run_secondary(&self.transport, client.connection, epoch),
        }
    }

    fn authenticate(&self, socket: &Arc<Socket>) -> io::Result<Authenticated> {
        let deadline = Instant::now() + AUTHENTICATION_TIMEOUT;
        if self.transport.channel.has_ended() {
            socket.with_deadline(Some(deadline)).write_all(&Refusal::SessionGone.to_bytes())?;
            drain(socket, deadline);
            return Err(io::Error::other("the link has ended"));
        }
        let mut connection = handshake::as_worker(socket.clone(), self.config.clone(), deadline)?;
        let mut bytes = [0; HELLO_BYTES];
        let policy = WaitPolicy { silence_timeout: AUTHENTICATION_TIMEOUT, spin: None };
        connection.receiver.read_exact(&mut bytes, policy)?;
        let hello = Hello::parse(&bytes).ok_or(ErrorKind::InvalidData)?;
        if aws_lc_rs::constant_time::verify_slices_are_equal(&hello.secret.0, &self.secret.0).is_err() {
            connection.sender.send(&[&Header::bare(SegmentKind::Rejected).to_bytes()])?;
            drain(socket, deadline);
            return Err(io::Error::other("wrong secret"));
        }
        Ok(Authenticated { connection, hello })
    }

    /// Breaks the current group in favour of `primary`, unless a later attempt of the client has overtaken it.
    fn replace_group(&self, primary: Authenticated) {
        let mut state = self.transport.state();
        let mut arrivals = lock(&self.arrivals);
        if primary.hello.epoch > arrivals.newest_epoch && !self.transport.channel.has_ended() {
            arrivals.newest_epoch = primary.hello.epoch;
            arrivals.next_primary = Some(primary);
            self.transport.break_group(&mut state, io::Error::other("the client has dialled again"));
        }
    }

    fn report(&self, event: ConnectionEvent) {
        if let Some(observer) = self.observer.get() {
            observer(event);
        }
    }

    /// Serves one group after another, until the link ends.
    fn run(&self) {
        let transport = &self.transport;
        let mut redial_expected_by = None;
        while let Some(Authenticated { connection, hello }) = self.start_next_group(redial_expected_by) {
            let tunnelled = hello.is_tunnelled;
            self.report(ConnectionEvent::Connected { tunnelled });
            let failure = run_primary(transport, connection, None);
            // A client behind a tunnel that has closed cannot dial, however soon it notices.
            redial_expected_by = if tunnelled { None } else { failure.peer_notices_by };
            if !transport.channel.has_ended() {
                log::debug!("lost the connection to the client: {}", failure.cause);
                self.report(match failure.peer_notices_by {
                    Some(_) => ConnectionEvent::HungUp { tunnelled },
                    None => ConnectionEvent::Lost,
                });
            }
        }
        let _state = transport.state();
        lock(&self.arrivals).next_primary = None;
        transport.changed.notify_all();
    }

    /// Waits for the client's next primary connection, and starts a group with it. Returns `None` if the link ends.
    ///
    /// A client that lives dials again as soon as it notices a break. So with `redial_expected_by` the worker waits
    /// only for [`SHORT_GRACE`] after that time, or after the last connection that arrived.
    fn start_next_group(&self, mut redial_expected_by: Option<Instant>) -> Option<Authenticated> {
        let transport = &self.transport;
        let channel = &transport.channel;
        let mut state = transport.state();
        while !channel.has_ended() {
            if state.is_suspended {
                // The client's next connection waits meanwhile, so that it can be answered or closed at once.
                state = wait_while(&transport.changed, state, None, |it| it.is_suspended && !channel.has_ended());
                redial_expected_by = None;
                continue;
            }
            let mut arrivals = lock(&self.arrivals);
            if let Some(primary) = arrivals.next_primary.take() {
                if let Err(violation) = transport.take_ack(&mut state, primary.hello.ack) {
                    channel.end_for_violation(violation);
                    return None;
                }
                state.last_heard = Instant::now();
                let heartbeat = primary.hello.heartbeat.clamp(SHORTEST_HEARTBEAT, LONGEST_HEARTBEAT);
                state.start_group(primary.hello.epoch, heartbeat, primary.connection.socket());
                return Some(primary);
            }

            let mut deadline = state.last_heard + self.grace;
            if let Some(expected_by) = redial_expected_by {
                let last_sign_of_life = arrivals.last_arrival.map_or(expected_by, |arrival| arrival.max(expected_by));
                deadline = deadline.min(last_sign_of_life + SHORT_GRACE);
            }
            drop(arrivals);

            if Instant::now() < deadline {
                state = wait_while(&transport.changed, state, Some(deadline), |state| {
                    lock(&self.arrivals).next_primary.is_none() && !state.is_suspended && !channel.has_ended()
                });
            } else if redial_expected_by.is_some() {
                channel.end("the client hung up and did not dial again, so its process has probably ended");
            } else {
                let grace = self.grace;
                channel.end(&format!("nothing came from the client for {grace:?}; check its machine and network"));
            }
        }
        None
    }
}

/// Reads a connection to its end. Closing it with bytes unread would reset it, and could lose what was just sent.
fn drain(socket: &Socket, deadline: Instant) {
    if let Ok(descriptor) = socket.fd() {
        let _ = rustix::net::shutdown(descriptor, Shutdown::Write);
        let _ = io::copy(&mut socket.with_deadline(Some(deadline)).take(MAX_DRAINED_BYTES), &mut io::sink());
    }
}
