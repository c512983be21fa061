//! The client's end over TLS: it dials every connection, and decides when to give up.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustls::ClientConfig;

use super::record::Connection;
use super::segment::{Greeting, Lane};
use super::session::{OnBulk, Session, wait_while};
use super::{LONGEST_HEARTBEAT, LONGEST_WAIT, SHORT_GRACE, SHORTEST_HEARTBEAT, STRIPES, handshake};
use crate::channel::Channel;
use crate::dial::{connect, resolve};
use crate::guest::{lock, spawn_without_signals};
use crate::identity::Pin;
use crate::ring::Ring;
use crate::{ClientCredentials, DIAL_TIMEOUT, DialError, DialFailure, Endpoint, Link};

/// Holds what is not yet acknowledged, so uploads reach at most this much in each round trip.
const OUTBOUND_BYTES: usize = 32 << 20;
const INBOUND_BYTES: usize = 8 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How soon stripes that could not be opened are tried again.
const STRIPE_PAUSE: Duration = Duration::from_secs(10);

impl Link {
    /// The client's end over TLS. Waits for the first handshake, for at most [`DIAL_TIMEOUT`].
    pub fn tls_client(
        endpoint: &Endpoint,
        credentials: &ClientCredentials,
        grace: Duration,
    ) -> Result<Link, DialError> {
        start(endpoint, credentials, grace.min(LONGEST_WAIT), false).map_err(|cause| cause.at(endpoint))
    }

    /// The same, where `endpoint` is the near end of a tunnel that may close and be opened again. Neither end then takes
    /// a hang-up or a refusing port for the other's death.
    pub fn tunnelled_client(
        endpoint: &Endpoint,
        credentials: &ClientCredentials,
        grace: Duration,
    ) -> Result<Link, DialError> {
        start(endpoint, credentials, grace.min(LONGEST_WAIT), true).map_err(|cause| cause.at(endpoint))
    }
}

fn start(
    endpoint: &Endpoint,
    credentials: &ClientCredentials,
    grace: Duration,
    tunnelled: bool,
) -> Result<Link, DialFailure> {
    let deadline = Instant::now() + DIAL_TIMEOUT;
    let [outbound, inbound] =
        [OUTBOUND_BYTES, INBOUND_BYTES].map(|bytes| Ring::private(bytes).map_err(DialFailure::Local));
    let channel = Channel::new(outbound?, inbound?, format!("the worker at {endpoint}"));
    let dialler = Arc::new(Dialler {
        session: Session::new(channel.clone()),
        addresses: Mutex::new(resolve(endpoint, deadline)?),
        config: Pin::RawKey(credentials.worker).client_config().map_err(DialFailure::Handshake)?,
        credentials: credentials.clone(),
        grace,
        tunnelled,
        heartbeat: (grace / 8).clamp(SHORTEST_HEARTBEAT, LONGEST_HEARTBEAT),
        stripes: Mutex::default(),
    });
    let (session, connection) = (dialler.session.clone(), dialler.begin(1, deadline)?);
    spawn_without_signals("outboard-send", move || dialler.run(connection)).map_err(DialFailure::Local)?;
    Ok(Link::new(channel, session, None))
}

struct Dialler {
    session: Arc<Session>,
    /// The one that answered last comes first. The name is not looked up again: a broken path breaks lookups too.
    addresses: Mutex<Vec<SocketAddr>>,
    config: Arc<ClientConfig>,
    credentials: ClientCredentials,
    grace: Duration,
    tunnelled: bool,
    heartbeat: Duration,
    stripes: Mutex<Stripes>,
}

#[derive(Default)]
struct Stripes {
    generation: u64,
    /// Open, or being opened.
    count: usize,
    failed_at: Option<Instant>,
}

impl Dialler {
    fn open(&self, lane: Lane, generation: u64, deadline: Instant) -> Result<Connection, DialFailure> {
        let addresses = lock(&self.addresses).clone();
        let (socket, answered) = connect(&addresses, deadline)?;
        lock(&self.addresses).sort_by_key(|&address| address != answered);
        let mut connection = handshake::as_client(socket, self.config.clone(), self.credentials.session, deadline)?;
        let (report, secret) = (self.session.report(&self.session.state()), self.credentials.secret.clone());
        let greeting =
            Greeting { lane, tunnelled: self.tunnelled, heartbeat: self.heartbeat, generation, report, secret };
        connection.sealer.send(&[&greeting.to_bytes()]).map_err(DialFailure::of_exchange)?;
        log::debug!("connected to {}: generation {generation}, {lane:?}", self.session.channel.peer);
        Ok(connection)
    }

    fn begin(&self, generation: u64, deadline: Instant) -> Result<Connection, DialFailure> {
        let connection = self.open(Lane::First, generation, deadline)?;
        self.session.begin(&mut self.session.state(), generation, self.heartbeat, &connection);
        Ok(connection)
    }

    fn run(self: Arc<Self>, mut connection: Connection) {
        let (channel, dialler) = (&self.session.channel, self.clone());
        let on_bulk: OnBulk = Arc::new(move |generation| dialler.open_stripes(generation));
        let (mut generation, mut pause) = (1, Duration::ZERO);
        loop {
            let broken = self.session.run_first(connection, Some(on_bulk.clone()));
            if channel.has_ended() {
                return;
            }
            log::debug!("lost the connection to {}: {}", channel.peer, broken.cause);
            if self.session.state().generation.confirmed {
                pause = Duration::ZERO;
            }
            match self.redial(&mut generation, &mut pause) {
                Ok(next) => connection = next,
                Err(cause) => {
                    channel.end(&format!("lost {} and cannot reach it again: {cause}", channel.peer));
                    // Closing tests for the end under the lock.
                    let _state = self.session.state();
                    return self.session.changed.notify_all();
                }
            }
        }
    }

    /// Dials at least once, and the first time at once: the worker takes a client that does not for dead.
    fn redial(&self, generation: &mut u64, pause: &mut Duration) -> Result<Connection, DialFailure> {
        let session = &self.session;
        let give_up = session.state().last_heard + self.grace;
        let (mut cause, mut refused_since) = (DialFailure::HungUp, None);
        loop {
            let until = Instant::now() + *pause;
            drop(wait_while(&session.changed, session.state(), Some(until), |_| !session.channel.has_ended()));
            let now = Instant::now();
            if session.channel.has_ended() || (now >= give_up && !pause.is_zero()) {
                return Err(cause);
            }
            *pause = (2 * *pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            *generation += 1;
            cause = match self.begin(*generation, give_up.clamp(now + LONGEST_PAUSE, now + DIAL_TIMEOUT)) {
                Ok(connection) => return Ok(connection),
                Err(cause) => cause,
            };
            log::debug!("cannot reach {}: {cause}", session.channel.peer);
            match cause {
                DialFailure::SessionGone | DialFailure::Version(_) => return Err(cause),
                DialFailure::Refused if self.tunnelled => {}
                DialFailure::Refused if now - *refused_since.get_or_insert(now) >= SHORT_GRACE => return Err(cause),
                DialFailure::Refused => {}
                _ => refused_since = None,
            }
        }
    }

    fn open_stripes(self: &Arc<Self>, generation: u64) {
        let mut stripes = lock(&self.stripes);
        if stripes.generation != generation {
            *stripes = Stripes { generation, ..Stripes::default() };
        }
        while stripes.count < STRIPES && stripes.failed_at.is_none_or(|failed_at| failed_at.elapsed() > STRIPE_PAUSE) {
            let dialler = self.clone();
            match spawn_without_signals("outboard-stripe", move || dialler.run_stripe(generation)) {
                Ok(()) => stripes.count += 1,
                Err(_) => stripes.failed_at = Some(Instant::now()),
            }
        }
    }

    fn run_stripe(&self, generation: u64) {
        match self.open(Lane::Stripe, generation, Instant::now() + DIAL_TIMEOUT) {
            Ok(connection) => self.session.run_stripe(connection, generation),
            Err(cause) => {
                log::debug!("cannot open a further connection to {}: {cause}", self.session.channel.peer);
                let mut stripes = lock(&self.stripes);
                if stripes.generation == generation {
                    (stripes.count, stripes.failed_at) = (stripes.count - 1, Some(Instant::now()));
                }
            }
        }
    }
}
