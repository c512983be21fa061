//! One end of a link over TLS: the state that its threads share, the life of a generation, and closing.
//!
//! Generations never overlap. The next starts only when every thread of the last has left the rings alone.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::record::{Connection, Opener};
use super::segment::{Lane, Report};
use super::stream::{Incoming, Outgoing, Violation};
use super::{LONGEST_HEARTBEAT, LONGEST_WAIT, MAX_STRIPES, MISSED_HEARTBEATS};
use crate::channel::{Channel, Transport};
use crate::guest::{lock, spawn_without_signals};
use crate::socket::Socket;

/// How long closing waits for the goodbye to be written to a connection.
const GOODBYE_PATIENCE: Duration = Duration::from_millis(250);
/// When a peer leaves, a stripe's end can overtake the goodbye on the first connection. That gets this long to arrive.
const GOODBYE_LAG: Duration = Duration::from_millis(50);

pub(super) struct Session {
    pub channel: Arc<Channel>,
    state: Mutex<State>,
    /// For whoever waits on generations, or on the end.
    pub changed: Condvar,
    /// For stripes that wait for bytes to send.
    pub backlog: Condvar,
    /// For stripes that wait for room for what they receive.
    pub room: Condvar,
    /// The first connection's sender should look at the state again.
    pub nudged: AtomicBool,
}

pub(super) struct State {
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    /// `received`, as last reported.
    pub reported: u64,
    pub report_due: bool,
    /// The first connection's sender has bytes that it may not send, and so does not watch for more.
    pub parked: bool,
    pub closing: bool,
    pub peer_closing: bool,
    pub last_heard: Instant,
    pub generation: Generation,
}

#[derive(Default)]
pub(super) struct Generation {
    pub number: u64,
    pub heartbeat: Duration,
    /// Whether the peer has spoken in this generation, and so knows of it.
    pub confirmed: bool,
    pub saw_bulk: bool,
    /// Empty once it has broken.
    sockets: Vec<Arc<Socket>>,
    threads: usize,
    broken_by: Option<Break>,
}

impl Generation {
    pub fn is_live(&self) -> bool {
        !self.sockets.is_empty()
    }
}

pub(super) struct Break {
    pub cause: io::Error,
    /// A lively connection was closed or reset, as the kernel does for a process that has died.
    /// If the peer lives, it knows of the break by this time.
    pub noticed_by: Option<Instant>,
}

/// Why a thread leaves its connection.
pub(super) enum Stop {
    Io(io::Error),
    Violation(Violation),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Violation> for Stop {
    fn from(what: Violation) -> Self {
        Self::Violation(what)
    }
}

/// Called by a first connection's threads, with no lock held, after they have moved bulk in the given generation.
pub(super) type OnBulk = Arc<dyn Fn(u64) + Send + Sync>;

impl Session {
    pub fn new(channel: Arc<Channel>) -> Arc<Self> {
        let state = State {
            outgoing: Outgoing::new(),
            incoming: Incoming::default(),
            reported: 0,
            report_due: false,
            parked: false,
            closing: false,
            peer_closing: false,
            last_heard: Instant::now(),
            generation: Generation { heartbeat: LONGEST_HEARTBEAT, ..Generation::default() },
        };
        let [changed, backlog, room] = [const { Condvar::new() }; 3];
        Arc::new(Self { channel, state: Mutex::new(state), changed, backlog, room, nudged: AtomicBool::new(false) })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn written(&self) -> u64 {
        self.channel.outbound.positions().written.0.load(Acquire)
    }

    pub fn limit(&self) -> u64 {
        self.channel.inbound.positions().freed.0.load(Acquire) + self.channel.inbound.capacity()
    }

    pub fn report(&self, state: &State) -> Report {
        Report { received: state.incoming.received(), limit: self.limit() }
    }

    pub fn nudge(&self) {
        self.nudged.store(true, SeqCst);
        self.channel.outbound.positions().frames.wake();
    }

    /// Makes `connection` the first of a new generation. The last one must have been run to its end.
    pub fn begin(&self, state: &mut State, number: u64, heartbeat: Duration, connection: &Connection) {
        let sockets = vec![connection.sealer.socket.clone()];
        state.generation = Generation { number, heartbeat, sockets, threads: 1, ..Generation::default() };
        state.report_due = true;
    }

    /// Sends on the connection given to [`Self::begin`] until its generation is over.
    pub fn run_first(self: &Arc<Self>, connection: Connection, on_bulk: Option<OnBulk>) -> Break {
        let Connection { mut sealer, opener } = connection;
        let started = self.start_receiver(opener, Lane::First, on_bulk.clone());
        self.leave(Lane::First, started.and_then(|()| self.send_first(&mut sealer, on_bulk.as_ref())));
        let mut state = wait_while(&self.changed, self.state(), None, |state| state.generation.threads > 0);
        state.outgoing.interrupt();
        state.incoming.interrupt();
        let broken_by = state.generation.broken_by.take();
        broken_by.unwrap_or_else(|| Break { cause: ErrorKind::ConnectionAborted.into(), noticed_by: None })
    }

    /// Sends on a stripe until its generation is over, which it may be already.
    pub fn run_stripe(self: &Arc<Self>, connection: Connection, number: u64) {
        let Connection { mut sealer, opener } = connection;
        let mut state = self.state();
        if state.generation.number != number || !state.generation.is_live() || state.outgoing.stripes >= MAX_STRIPES {
            return;
        }
        state.generation.sockets.push(sealer.socket.clone());
        state.generation.threads += 1;
        state.outgoing.stripes += 1;
        drop(state);
        let started = self.start_receiver(opener, Lane::Stripe, None);
        self.leave(Lane::Stripe, started.and_then(|()| self.send_stripe(&mut sealer)));
    }

    fn start_receiver(self: &Arc<Self>, mut opener: Opener, lane: Lane, on_bulk: Option<OnBulk>) -> Result<(), Stop> {
        self.state().generation.threads += 1;
        let session = self.clone();
        let spawned = spawn_without_signals("outboard-recv", move || {
            session.leave(lane, session.receive(&mut opener, lane, on_bulk.as_ref()))
        });
        spawned.inspect_err(|_| self.state().generation.threads -= 1).map_err(Stop::Io)
    }

    /// Every thread of a generation ends here, and takes the others with it.
    fn leave(&self, lane: Lane, outcome: Result<(), Stop>) {
        let cause = match outcome {
            Ok(()) => ErrorKind::ConnectionAborted.into(),
            Err(Stop::Io(error)) => error,
            Err(Stop::Violation(what)) => {
                self.channel.end_for_violation(what);
                ErrorKind::InvalidData.into()
            }
        };
        let mut state = self.state();
        if lane == Lane::Stripe {
            let deadline = Instant::now() + GOODBYE_LAG;
            state = wait_while(&self.changed, state, Some(deadline), |state| state.generation.is_live());
        }
        state.generation.threads -= 1;
        self.break_generation(&mut state, cause);
    }

    pub fn break_generation(&self, state: &mut State, cause: io::Error) {
        if state.generation.is_live() {
            let heartbeat = state.generation.heartbeat;
            let noticed_by = match cause.kind() {
                // After missed heartbeats, a hang-up is somebody giving up on a bad path, which may yet mend.
                _ if state.last_heard.elapsed() >= 2 * heartbeat => None,
                ErrorKind::UnexpectedEof => Some(Instant::now()),
                // Resets also come from a firewall, or from the peer's old address, while the peer hears only silence.
                ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    Some(Instant::now() + MISSED_HEARTBEATS * heartbeat)
                }
                _ => None,
            };
            state.generation.broken_by = Some(Break { cause, noticed_by });
            state.generation.sockets.drain(..).for_each(|socket| socket.shut_down());
            self.backlog.notify_all();
            self.room.notify_all();
            self.nudge();
        }
        self.changed.notify_all();
    }
}

impl Transport for Session {
    fn room_freed(&self) {
        self.state().report_due = true;
        self.room.notify_all();
        self.nudge();
    }

    fn close(&self, patience: Duration) {
        let (written, mut state) = (self.written(), self.state());
        let undelivered = |state: &mut State| state.outgoing.acknowledged() < written && !self.channel.has_ended();
        if undelivered(&mut state) {
            (state.closing, state.report_due) = (true, true);
            self.nudge();
            state = wait_while(&self.changed, state, Some(Instant::now() + patience.min(LONGEST_WAIT)), undelivered);
        }
        self.channel.end_on_purpose();
        self.nudge();
        let deadline = Instant::now() + GOODBYE_PATIENCE;
        state = wait_while(&self.changed, state, Some(deadline), |state| state.generation.is_live());
        self.break_generation(&mut state, ErrorKind::ConnectionAborted.into());
    }
}

pub(super) fn wait_while<'a, T>(
    condvar: &Condvar,
    guard: MutexGuard<'a, T>,
    deadline: Option<Instant>,
    condition: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    let left = deadline.map_or(LONGEST_WAIT, |deadline| deadline.saturating_duration_since(Instant::now()));
    condvar.wait_timeout_while(guard, left, condition).unwrap_or_else(PoisonError::into_inner).0
}
