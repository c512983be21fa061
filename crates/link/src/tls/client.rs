//! The client's end over TLS. It dials every connection, and decides when to give up on the worker.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustls::ClientConfig;

use super::connection::Connection;
use super::group::{run_primary, run_secondary};
use super::handshake;
use super::segment::{Epoch, Hello, Role};
use super::timing::{LONGEST_HEARTBEAT, SHORT_GRACE, SHORTEST_HEARTBEAT};
use super::transport::{OpenSecondaries, RingSizes, TlsTransport};
use crate::address::Endpoint;
use crate::dial::{DIAL_TIMEOUT, DialError, DialFailure, connect_tcp, resolve};
use crate::identity::{ClientCredentials, Pin};
use crate::link::Link;
use crate::preamble::{Preamble, Redirect};
use crate::randomness;
use crate::sync::{FOREVER, lock, wait_while};
use crate::thread::spawn_without_signals;

const RING_SIZES: RingSizes =
    RingSizes { outbound_bytes: 32 << 20, max_outbound_bytes: 128 << 20, inbound_bytes: 8 << 20 };
/// One thread cannot encrypt and send as fast as plain TCP sends, so large transfers take this many connections
/// (`examples/speed.rs`).
const SECONDARIES: usize = 4;
/// How soon secondary connections that could not be opened are tried again.
const SECONDARY_RETRY: Duration = Duration::from_secs(10);
/// The bounds on the pause between redials, which doubles each time.
const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const LONGEST_BACKOFF: Duration = Duration::from_millis(500);
/// After this long without its worker, the client tells its user what it is waiting for.
const EXPLAIN_AFTER: Duration = Duration::from_secs(15);
const HEARTBEATS_PER_GRACE: u32 = 8;

impl Link {
    /// Makes the client's end over TLS. Waits for the first handshake, for at most [`DIAL_TIMEOUT`].
    ///
    /// After a break the client dials again, until it has heard nothing from the worker for `grace`.
    pub fn tls_client(
        endpoint: &Endpoint,
        credentials: &ClientCredentials,
        grace: Duration,
    ) -> Result<Link, DialError> {
        start(endpoint, credentials, grace, Route::Direct).map_err(|cause| cause.at(endpoint))
    }

    /// As [`Link::tls_client`], where `endpoint` is the near end of a tunnel that may close and be opened again.
    /// Neither end then takes a hang-up or a refusing port for the other's death.
    pub fn tunnelled_client(
        endpoint: &Endpoint,
        credentials: &ClientCredentials,
        grace: Duration,
    ) -> Result<Link, DialError> {
        start(endpoint, credentials, grace, Route::Tunnel).map_err(|cause| cause.at(endpoint))
    }
}

/// What lies between the client and the server's port.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Direct,
    Tunnel,
}

fn start(
    endpoint: &Endpoint,
    credentials: &ClientCredentials,
    grace: Duration,
    route: Route,
) -> Result<Link, DialFailure> {
    let deadline = Instant::now() + DIAL_TIMEOUT;
    // From here on, an exit is noticed in time for the link's own threads.
    randomness::prepare_thread();
    let peer = format!("the worker at {endpoint}");
    let (transport, link) = TlsTransport::with_link(RING_SIZES, peer).map_err(DialFailure::Local)?;
    let dialler = Arc::new(Dialler {
        transport,
        addresses: Mutex::new(resolve(endpoint, deadline)?),
        config: Pin::RawKey(credentials.worker).client_config().map_err(DialFailure::Handshake)?,
        credentials: credentials.clone(),
        grace: grace.min(FOREVER),
        route: Mutex::new(route),
        heartbeat: (grace / HEARTBEATS_PER_GRACE).clamp(SHORTEST_HEARTBEAT, LONGEST_HEARTBEAT),
        secondaries: Mutex::default(),
    });
    let connection = dialler.start_group(Epoch::FIRST, deadline)?;
    spawn_without_signals("outboard-send", move || dialler.run(connection)).map_err(DialFailure::Local)?;
    Ok(link)
}

/// What the client needs to open connections to its worker.
struct Dialler {
    transport: Arc<TlsTransport>,
    /// The host's addresses, with the one that answered last in front. The name is not looked up again, as a broken
    /// path breaks lookups too.
    addresses: Mutex<Vec<SocketAddr>>,
    config: Arc<ClientConfig>,
    credentials: ClientCredentials,
    grace: Duration,
    route: Mutex<Route>,
    heartbeat: Duration,
    secondaries: Mutex<Secondaries>,
}

/// The secondary connections that the client has asked for in one group.
#[derive(Default)]
struct Secondaries {
    epoch: Epoch,
    /// How many are open, or being opened.
    count: usize,
    failed_at: Option<Instant>,
}

/// What carries over from one redial to the next.
struct Redial {
    /// The epoch of the last attempt.
    epoch: Epoch,
    /// The pause before the next attempt. It is zero after a group in which the worker has spoken.
    backoff: Duration,
    /// Whether the last group in which the worker has spoken was closed or reset, as it is when the worker dies.
    was_hung_up: bool,
}

impl Dialler {
    /// Dials one connection, and sends the hello.
    fn open(&self, role: Role, epoch: Epoch, deadline: Instant) -> Result<Connection, DialFailure> {
        let addresses = lock(&self.addresses).clone();
        let tcp = connect_tcp(&addresses, deadline)?;
        lock(&self.addresses).sort_by_key(|&address| address != tcp.address);
        let preamble = Preamble::Calls(self.credentials.session);
        let mut connection = handshake::as_client(tcp.socket, self.config.clone(), Some(preamble), deadline)?;
        let hello = Hello {
            role,
            is_tunnelled: *lock(&self.route) == Route::Tunnel,
            heartbeat: self.heartbeat,
            epoch,
            ack: self.transport.state().ack(),
            secret: self.credentials.secret.clone(),
        };
        connection.sender.send(&[&hello.to_bytes()]).map_err(DialFailure::of_exchange)?;
        log::debug!("connected to {}: epoch {epoch}, {role:?}", self.transport.channel.peer);
        Ok(connection)
    }

    /// Dials the primary connection of a new group.
    fn start_group(&self, epoch: Epoch, deadline: Instant) -> Result<Connection, DialFailure> {
        let connection = self.open(Role::Primary, epoch, deadline)?;
        self.transport.state().start_group(epoch, self.heartbeat, connection.socket());
        Ok(connection)
    }

    /// Serves one group after another, until the link ends.
    fn run(self: Arc<Self>, mut connection: Connection) {
        randomness::prepare_thread();
        let transport = &self.transport;
        let channel = &transport.channel;
        let dialler = self.clone();
        let open_secondaries: OpenSecondaries = Arc::new(move |epoch| dialler.open_secondaries(epoch));
        let mut redial = Redial { epoch: Epoch::FIRST, backoff: Duration::ZERO, was_hung_up: false };
        loop {
            let failure = run_primary(transport, connection, Some(open_secondaries.clone()));
            if channel.has_ended() {
                return;
            }
            log::debug!("lost the connection to {}: {}", channel.peer, failure.cause);
            if transport.state().group.is_confirmed {
                redial.backoff = Duration::ZERO;
                redial.was_hung_up = failure.peer_notices_by.is_some();
            }
            match self.redial(&mut redial) {
                Ok(next) => connection = next,
                Err(cause) => {
                    channel.end(&format!("lost {} and cannot reach it again: {cause}", channel.peer));
                    // A thread that is closing the link tests for the end under the lock.
                    let _state = transport.state();
                    transport.changed.notify_all();
                    return;
                }
            }
        }
    }

    /// Dials until a new group starts or the client gives up.
    ///
    /// After a working group it dials at once, even if the grace period is over: the worker takes a client that does
    /// not for dead.
    fn redial(&self, redial: &mut Redial) -> Result<Connection, DialFailure> {
        let transport = &self.transport;
        let channel = &transport.channel;
        let give_up_at = transport.state().last_heard + self.grace;
        let mut cause = DialFailure::HungUp;
        let mut refused_since = None;
        let mut explain_at = Some(Instant::now() + EXPLAIN_AFTER);
        loop {
            let pause_end = Instant::now() + redial.backoff;
            drop(wait_while(&transport.changed, transport.state(), Some(pause_end), |_| !channel.has_ended()));
            let now = Instant::now();
            if channel.has_ended() || (now >= give_up_at && !redial.backoff.is_zero()) {
                return Err(cause);
            }

            redial.backoff = (2 * redial.backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
            redial.epoch = redial.epoch.next();
            let deadline = give_up_at.clamp(now + LONGEST_BACKOFF, now + DIAL_TIMEOUT);
            cause = match self.start_group(redial.epoch, deadline) {
                Ok(connection) => return Ok(connection),
                Err(cause) => cause,
            };
            log::debug!("cannot reach {}: {cause}", channel.peer);
            if explain_at.take_if(|at| now >= *at).is_some() {
                log::warn!("still trying to reach {}, which keeps this program's state: {cause}", channel.peer);
            }
            match cause {
                DialFailure::Moved(ref redirect) => {
                    self.follow(redirect, deadline);
                    refused_since = None;
                }
                DialFailure::SessionGone | DialFailure::Version(_) => return Err(cause),
                // A tunnel's port refuses while the tunnel is being opened again.
                DialFailure::Refused if *lock(&self.route) == Route::Tunnel => {}
                // A worker outlives its server, so a refusing port alone does not show that the worker has died.
                DialFailure::Refused if !redial.was_hung_up => {}
                DialFailure::Refused => {
                    let since = *refused_since.get_or_insert(now);
                    if now - since >= SHORT_GRACE {
                        return Err(cause);
                    }
                }
                _ => refused_since = None,
            }
        }
    }

    /// Dials the server that a session has moved to from now on. If its name is not found, the old one is asked again.
    fn follow(&self, redirect: &Redirect, deadline: Instant) {
        match resolve(&redirect.endpoint, deadline) {
            Ok(addresses) => {
                *lock(&self.addresses) = addresses;
                *lock(&self.route) = if redirect.is_tunnelled { Route::Tunnel } else { Route::Direct };
            }
            Err(cause) => log::debug!("cannot follow the session to {}: {cause}", redirect.endpoint),
        }
    }

    /// Starts a thread for each secondary connection that the group of `epoch` lacks.
    fn open_secondaries(self: &Arc<Self>, epoch: Epoch) {
        let mut secondaries = lock(&self.secondaries);
        if secondaries.epoch != epoch {
            *secondaries = Secondaries { epoch, ..Secondaries::default() };
        }
        if secondaries.failed_at.is_some_and(|failed_at| failed_at.elapsed() <= SECONDARY_RETRY) {
            return;
        }
        while secondaries.count < SECONDARIES {
            let dialler = self.clone();
            if spawn_without_signals("outboard-conn", move || dialler.serve_secondary(epoch)).is_err() {
                secondaries.failed_at = Some(Instant::now());
                return;
            }
            secondaries.count += 1;
        }
    }

    fn serve_secondary(&self, epoch: Epoch) {
        if !randomness::prepare_thread() {
            return;
        }
        match self.open(Role::Secondary, epoch, Instant::now() + DIAL_TIMEOUT) {
            Ok(connection) => run_secondary(&self.transport, connection, epoch),
            Err(cause) => {
                log::debug!("cannot open a further connection to {}: {cause}", self.transport.channel.peer);
                let mut secondaries = lock(&self.secondaries);
                if secondaries.epoch == epoch {
                    secondaries.count -= 1;
                    secondaries.failed_at = Some(Instant::now());
                }
            }
        }
    }
}
