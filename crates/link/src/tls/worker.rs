//! The worker's end over TLS: it admits the connections that prove the session's secret, and decides how long to wait
//! for a client that it has lost. A connection that proves nothing disturbs nothing.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::net::{Shutdown, sockopt};
use rustls::ServerConfig;
use serde::{Deserialize, Serialize};

use super::record::{Connection, Wait};
use super::segment::{GREETING_BYTES, Greeting, Header, Kind, Lane};
use super::session::{Session, wait_while};
use super::{LONGEST_HEARTBEAT, LONGEST_WAIT, SHORT_GRACE, SHORTEST_HEARTBEAT, handshake};
use crate::channel::Channel;
use crate::guest::{lock, spawn_without_signals};
use crate::identity::Secret;
use crate::ring::Ring;
use crate::socket::Socket;
use crate::{DIAL_TIMEOUT, Link, Refusal, WorkerCredentials};

/// Holds what is not yet acknowledged, so downloads reach at most this much in each round trip.
const OUTBOUND_BYTES: usize = 64 << 20;
const INBOUND_BYTES: usize = 16 << 20;
/// Connections that have not yet proved the secret. One more pushes out the oldest.
const MAX_STRANGERS: usize = 32;
/// A stripe that the client counts on must not be dropped for arriving late: that would break its generation.
const ADMIT_TIMEOUT: Duration = DIAL_TIMEOUT.saturating_mul(2);

impl Link {
    /// The worker's end over TLS. Does not wait for the client, which has `grace` to arrive.
    pub fn tls_worker(credentials: &WorkerCredentials, grace: Duration) -> io::Result<(Link, Acceptor)> {
        let channel = Channel::new(Ring::private(OUTBOUND_BYTES)?, Ring::private(INBOUND_BYTES)?, "the client".into());
        let door = Arc::new(Door {
            session: Session::new(channel.clone()),
            config: Arc::new(credentials.server_config().map_err(io::Error::other)?),
            secret: credentials.secret.clone(),
            arrivals: Mutex::default(),
            observer: OnceLock::new(),
        });
        let runner = door.clone();
        spawn_without_signals("outboard-send", move || runner.run(grace.min(LONGEST_WAIT)))?;
        Ok((Link::new(channel, door.session.clone(), None), Acceptor(door)))
    }
}

/// The state of a worker's connection to its client. `tunnelled` is the client's word that its path has a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConnectionEvent {
    /// The client has connected, or connected again.
    Connected { tunnelled: bool },
    /// A lively connection was closed or reset, as it is when the client's process ends.
    HungUp { tunnelled: bool },
    /// The connection was lost in another way, so the client has its whole grace period.
    Lost,
}

/// Takes a session's call connections for as long as it lasts: the first, further ones for bulk, and redials.
#[derive(Clone)]
pub struct Acceptor(Arc<Door>);

impl Acceptor {
    /// Has `observer` told of every later change of the connection, before any frame that follows the change arrives.
    /// Only the first call has an effect.
    pub fn observe(&self, observer: impl Fn(ConnectionEvent) + Send + Sync + 'static) {
        let _ = self.0.observer.set(Box::new(observer));
    }

    /// Takes a TCP socket, blocking or not, from which exactly the preamble was read. Returns at once.
    /// Once the link has ended, the client is told that the session is gone.
    pub fn accept(&self, socket: OwnedFd) {
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        let (door, socket) = (self.0.clone(), Arc::new(Socket::new(socket)));
        let mut arrivals = lock(&self.0.arrivals);
        arrivals.last_knock = Some(Instant::now());
        if arrivals.strangers.len() >= MAX_STRANGERS
            && let Some(oldest) = arrivals.strangers.pop_front()
        {
            oldest.shut_down();
        }
        let stranger = socket.clone();
        match spawn_without_signals("outboard-stripe", move || door.admit(socket)) {
            Ok(()) => arrivals.strangers.push_back(stranger),
            Err(error) => log::warn!("cannot take a connection: {error}; check the limit on threads"),
        }
    }
}

struct Door {
    session: Arc<Session>,
    config: Arc<ServerConfig>,
    secret: Secret,
    /// When both are held, the session's lock comes first.
    arrivals: Mutex<Arrivals>,
    observer: OnceLock<Box<dyn Fn(ConnectionEvent) + Send + Sync>>,
}

#[derive(Default)]
struct Arrivals {
    strangers: VecDeque<Arc<Socket>>,
    last_knock: Option<Instant>,
    newest_generation: u64,
    /// A first connection that waits for the last generation's threads to leave.
    next: Option<(Connection, Greeting)>,
}

impl Door {
    fn admit(&self, socket: Arc<Socket>) {
        let proved = self.examine(&socket);
        lock(&self.arrivals).strangers.retain(|stranger| !Arc::ptr_eq(stranger, &socket));
        let (connection, greeting) = match proved {
            Ok(proved) => proved,
            Err(error) => return log::debug!("turned a connection away: {error}"),
        };
        log::debug!("the client connected: generation {}, {:?}", greeting.generation, greeting.lane);
        if greeting.lane == Lane::Stripe {
            return self.session.run_stripe(connection, greeting.generation);
        }
        let (mut state, mut arrivals) = (self.session.state(), lock(&self.arrivals));
        if greeting.generation > arrivals.newest_generation && !self.session.channel.has_ended() {
            arrivals.newest_generation = greeting.generation;
            arrivals.next = Some((connection, greeting));
            self.session.break_generation(&mut state, io::Error::other("the client has dialled again"));
        }
    }

    fn examine(&self, socket: &Arc<Socket>) -> io::Result<(Connection, Greeting)> {
        let deadline = Instant::now() + ADMIT_TIMEOUT;
        if self.session.channel.has_ended() {
            socket.until(Some(deadline)).write_all(&Refusal::SessionGone.to_bytes())?;
            return Err(see_off(socket, deadline, "the link has ended"));
        }
        let mut connection = handshake::as_worker(socket.clone(), self.config.clone(), deadline)?;
        let mut bytes = [0; GREETING_BYTES];
        connection.opener.read_exact(&mut bytes, Wait { silence: ADMIT_TIMEOUT, spin: None })?;
        let greeting = Greeting::parse(&bytes).ok_or(ErrorKind::InvalidData)?;
        if aws_lc_rs::constant_time::verify_slices_are_equal(&greeting.secret.0, &self.secret.0).is_err() {
            connection.sealer.send(&[&Header::bare(Kind::Rejected).to_bytes()])?;
            return Err(see_off(socket, deadline, "wrong secret"));
        }
        Ok((connection, greeting))
    }

    fn report(&self, contact: ConnectionEvent) {
        if let Some(observer) = self.observer.get() {
            observer(contact);
        }
    }

    fn run(&self, grace: Duration) {
        let mut noticed_by = None;
        while let Some((connection, tunnelled)) = self.await_client(grace, noticed_by) {
            self.report(ConnectionEvent::Connected { tunnelled });
            let broken = self.session.run_first(connection, None);
            noticed_by = broken.noticed_by.filter(|_| !tunnelled);
            if !self.session.channel.has_ended() {
                log::debug!("lost the connection to the client: {}", broken.cause);
                self.report(if broken.noticed_by.is_some() {
                    ConnectionEvent::HungUp { tunnelled }
                } else {
                    ConnectionEvent::Lost
                });
            }
        }
        let _state = self.session.state();
        lock(&self.arrivals).next = None;
        self.session.changed.notify_all();
    }

    /// Begins the next generation, or ends the link. A client that lives dials again as soon as it notices a
    /// break, so a hang-up with no dialling after it gets only a short wait. Also tells whether the path has a tunnel.
    fn await_client(&self, grace: Duration, noticed_by: Option<Instant>) -> Option<(Connection, bool)> {
        let (session, channel) = (&self.session, &self.session.channel);
        let mut state = session.state();
        while !channel.has_ended() {
            let mut arrivals = lock(&self.arrivals);
            if let Some((connection, greeting)) = arrivals.next.take() {
                if let Err(what) = session.take_report(&mut state, greeting.report) {
                    channel.end_for_violation(what);
                    break;
                }
                state.last_heard = Instant::now();
                let heartbeat = greeting.heartbeat.clamp(SHORTEST_HEARTBEAT, LONGEST_HEARTBEAT);
                session.begin(&mut state, greeting.generation, heartbeat, &connection);
                return Some((connection, greeting.tunnelled));
            }
            let long = state.last_heard + grace;
            let short = noticed_by.map(|at| arrivals.last_knock.map_or(at, |knock| knock.max(at)) + SHORT_GRACE);
            let deadline = short.map_or(long, |short| short.min(long));
            drop(arrivals);
            if Instant::now() < deadline {
                let idle = |_: &mut _| lock(&self.arrivals).next.is_none() && !channel.has_ended();
                state = wait_while(&session.changed, state, Some(deadline), idle);
            } else if short.is_some() {
                channel.end("the client hung up and did not dial again, so its process has probably ended");
            } else {
                channel.end(&format!("nothing came from the client for {grace:?}; check its machine and network"));
            }
        }
        None
    }
}

/// Reads to the end, as closing with bytes unread would reset the connection and could lose our last words.
fn see_off(socket: &Socket, deadline: Instant, why: &str) -> io::Error {
    if let Ok(descriptor) = socket.usable() {
        let _ = rustix::net::shutdown(descriptor, Shutdown::Write);
        let _ = io::copy(&mut socket.until(Some(deadline)).take(1 << 20), &mut io::sink());
    }
    io::Error::other(why)
}
