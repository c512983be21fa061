//! The state that the threads of one end share, under one lock. No thread holds the lock while it encrypts or waits.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::outgoing::Outgoing;
use super::segment::{Ack, Epoch, MAX_SEGMENT_BYTES};
use super::timing::{LONGEST_HEARTBEAT, MISSED_HEARTBEATS};
use crate::channel::{Channel, Transport};
use crate::handover::Handover;
use crate::link::Link;
use crate::ring::{Producer, ReceiveBuffer, SendBuffer, Violation};
use crate::socket::Socket;
use crate::sync::{FOREVER, lock, wait_while};

/// How long closing waits for the goodbye to be written to a connection.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(250);

/// The sizes of one end's rings.
pub(super) struct RingSizes {
    /// The outbound ring holds what is not yet acknowledged, so an end sends at most this much in each round trip.
    pub outbound_bytes: usize,
    /// What the outbound ring may grow to.
    pub max_outbound_bytes: usize,
    pub inbound_bytes: usize,
}

/// One end of a link over TLS.
pub(super) struct TlsTransport {
    pub channel: Arc<Channel>,
    state: Mutex<State>,
    /// Signalled when a group breaks or loses a thread, when the link ends, and at acknowledgements while it closes.
    pub changed: Condvar,
    /// Signalled when the secondary connections may have bytes to send.
    pub backlog_grew: Condvar,
    /// Signalled when the secondary connections may have room for what they receive.
    pub window_grew: Condvar,
    /// The primary connection's sender should look at the state again.
    pub is_sender_woken: AtomicBool,
    /// What the outbound ring holds now. It can be read without the lock.
    outbound_capacity: AtomicU64,
    max_outbound_capacity: u64,
    /// The connections have stood idle for want of room in the outbound ring.
    is_growth_due: AtomicBool,
}

/// What the lock of a [`TlsTransport`] guards.
pub(super) struct State {
    pub outgoing: Outgoing,
    pub send_buffer: SendBuffer,
    pub receive_buffer: ReceiveBuffer,
    /// The `received` of the last acknowledgement that this end sent.
    pub last_acknowledged: u64,
    /// The primary connection should send an acknowledgement now, even with no bytes to carry it.
    pub is_ack_due: bool,
    /// The primary connection's sender has bytes that it may not send, and so does not watch for more.
    pub is_sender_blocked: bool,
    /// This end is waiting for its last bytes to be acknowledged.
    pub is_closing: bool,
    /// The peer is waiting for its last bytes to be acknowledged.
    pub is_peer_closing: bool,
    /// No group may start, since the link is being passed from one worker to another.
    pub is_suspended: bool,
    /// When the peer was last heard. The grace period counts from here.
    pub last_heard: Instant,
    pub group: Group,
}

impl State {
    /// The acknowledgement that this end would send now.
    pub fn ack(&self) -> Ack {
        Ack { received: self.receive_buffer.received(), window_end: self.receive_buffer.window_end() }
    }

    /// Starts a group with the primary connection on `socket`. Every thread of the last group must have left.
    pub fn start_group(&mut self, epoch: Epoch, heartbeat: Duration, socket: Arc<Socket>) {
        self.group = Group { epoch, heartbeat, sockets: vec![socket], threads: 1, ..Group::default() };
        self.is_ack_due = true;
    }
}

/// The connections that exist together: a primary one and its secondaries.
#[derive(Default)]
pub(super) struct Group {
    pub epoch: Epoch,
    /// The time between heartbeats.
    pub heartbeat: Duration,
    /// Whether the peer has spoken in this group, and so knows of it.
    pub is_confirmed: bool,
    /// Whether a full segment has passed since the client last asked for secondary connections.
    has_carried_full_segment: bool,
    /// Empty once the group has broken.
    pub sockets: Vec<Arc<Socket>>,
    /// How many threads send or receive for the group.
    pub threads: usize,
    /// What broke the group first.
    pub failure: Option<Failure>,
}

impl Group {
    /// Whether no connection of the group has failed yet.
    pub fn is_live(&self) -> bool {
        !self.sockets.is_empty()
    }

    /// Counts a segment of `len_bytes`. Returns the group's epoch if secondary connections are now worth opening.
    fn count_segment(&mut self, len_bytes: u64) -> Option<Epoch> {
        self.has_carried_full_segment |= len_bytes == MAX_SEGMENT_BYTES;
        if !self.is_confirmed || !self.has_carried_full_segment {
            return None;
        }
        self.has_carried_full_segment = false;
        Some(self.epoch)
    }
}

/// Why a group broke.
pub(super) struct Failure {
    pub cause: io::Error,
    /// Set if a working connection was closed or reset, as the kernel does for a process that has died. If the peer
    /// lives, it knows of the break by this time.
    pub peer_notices_by: Option<Instant>,
}

/// Why a thread has to leave its connection.
pub(super) enum ConnectionError {
    /// Breaks the group.
    Io(io::Error),
    /// Ends the link.
    Violation(Violation),
}

impl From<io::Error> for ConnectionError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Violation> for ConnectionError {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

/// The client's function that opens secondary connections for the group of an epoch. Called with no lock held.
pub(super) type OpenSecondaries = Arc<dyn Fn(Epoch) + Send + Sync>;

/// Counts a segment of `len_bytes` and releases the lock. Then calls `open_secondaries`, if they are worth opening.
pub(super) fn count_segment_and_unlock(
    mut state: MutexGuard<'_, State>,
    len_bytes: u64,
    open_secondaries: Option<&OpenSecondaries>,
) {
    let Some(open_secondaries) = open_secondaries else { return };
    let wanted_for = state.group.count_segment(len_bytes);
    drop(state);
    if let Some(epoch) = wanted_for {
        open_secondaries(epoch);
    }
}

impl TlsTransport {
    /// Makes an end that has no connection yet, and the link on top of it. `peer` names the other end in errors.
    pub fn with_link(sizes: RingSizes, peer: String) -> io::Result<(Arc<Self>, Link)> {
        let (send_buffer, producer) = SendBuffer::with_producer(sizes.outbound_bytes)?;
        let (receive_buffer, consumer) = ReceiveBuffer::with_consumer(sizes.inbound_bytes)?;
        let channel = Channel::new(&producer, &consumer, peer);
        let state = State {
            outgoing: Outgoing::new(),
            send_buffer,
            receive_buffer,
            last_acknowledged: 0,
            is_ack_due: false,
            is_sender_blocked: false,
            is_closing: false,
            is_peer_closing: false,
            is_suspended: false,
            last_heard: Instant::now(),
            group: Group { heartbeat: LONGEST_HEARTBEAT, ..Group::default() },
        };
        let transport = Arc::new(Self {
            channel: channel.clone(),
            state: Mutex::new(state),
            changed: Condvar::new(),
            backlog_grew: Condvar::new(),
            window_grew: Condvar::new(),
            is_sender_woken: AtomicBool::new(false),
            outbound_capacity: AtomicU64::new(sizes.outbound_bytes as u64),
            max_outbound_capacity: sizes.max_outbound_bytes as u64,
            is_growth_due: AtomicBool::new(false),
        });
        Ok((transport.clone(), Link::new(producer, consumer, channel, transport)))
    }

    /// Takes the lock.
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The position up to which the link's user has written frames.
    pub fn written(&self) -> u64 {
        self.channel.outbound.written()
    }

    /// Makes the primary connection's sender look at the state again.
    pub fn wake_sender(&self) {
        self.is_sender_woken.store(true, SeqCst);
        self.channel.outbound.frames_event().wake();
    }

    /// Wakes the primary connection's sender if it is blocked and the next bytes may now be its own.
    pub fn unblock_sender_if_due(&self, state: &mut State) {
        if state.is_sender_blocked && !state.outgoing.is_for_secondaries(self.written()) {
            state.is_sender_blocked = false;
            self.wake_sender();
        }
    }

    /// Takes an acknowledgement from the peer, and frees the room of what has arrived there.
    pub fn take_ack(&self, state: &mut State, ack: Ack) -> Result<(), Violation> {
        let acknowledged_before = state.outgoing.acknowledged();
        let capacity = state.send_buffer.capacity();
        if capacity < self.max_outbound_capacity && state.outgoing.is_limited_by(capacity, self.written(), ack) {
            self.is_growth_due.store(true, SeqCst);
        }
        state.outgoing.take_ack(ack, self.written())?;
        if ack.received > acknowledged_before {
            state.outgoing.note_round_trip(state.last_heard);
            state.send_buffer.acknowledge(ack.received);
            if state.is_closing {
                self.changed.notify_all();
            }
        }
        self.unblock_sender_if_due(state);
        Ok(())
    }

    /// Shuts down every connection of the group, which makes all its threads leave. The first `cause` stands.
    pub fn break_group(&self, state: &mut State, cause: io::Error) {
        if state.group.is_live() {
            let peer_notices_by = when_peer_notices(state, &cause);
            state.group.failure = Some(Failure { cause, peer_notices_by });
            for socket in state.group.sockets.drain(..) {
                socket.shut_down();
            }
            self.backlog_grew.notify_all();
            self.window_grew.notify_all();
            self.wake_sender();
        }
        self.changed.notify_all();
    }
}

/// The time by which a living peer knows that the group has broken, if `cause` suggests that the peer has died.
fn when_peer_notices(state: &State, cause: &io::Error) -> Option<Instant> {
    let heartbeat = state.group.heartbeat;
    // After missed heartbeats, a hang-up is somebody giving up on a bad path, which may yet mend.
    if state.last_heard.elapsed() >= 2 * heartbeat {
        return None;
    }
    match cause.kind() {
        ErrorKind::UnexpectedEof => Some(Instant::now()),
        // Resets also come from a firewall, or from the peer's old address, while the peer hears only silence.
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Some(Instant::now() + MISSED_HEARTBEATS * heartbeat),
        _ => None,
    }
}

impl Transport for TlsTransport {
    fn grow_if_due(&self, producer: &mut Producer) {
        if !self.is_growth_due.load(SeqCst) {
            return;
        }
        let mut state = self.state();
        self.is_growth_due.store(false, SeqCst);
        // Without the memory for a larger ring, the link goes on at its present rate.
        if state.send_buffer.grow(producer).is_ok() {
            self.outbound_capacity.store(state.send_buffer.capacity(), SeqCst);
            log::debug!("the ring to {} now holds {} MiB", self.channel.peer, state.send_buffer.capacity() >> 20);
        }
    }

    fn outbound_capacity(&self) -> u64 {
        self.outbound_capacity.load(SeqCst)
    }

    fn room_freed(&self) {
        self.state().is_ack_due = true;
        self.window_grew.notify_all();
        self.wake_sender();
    }

    fn close(&self, timeout: Duration) {
        let written = self.written();
        let mut state = self.state();
        let is_undelivered = |state: &mut State| state.outgoing.acknowledged() < written && !self.channel.has_ended();
        if is_undelivered(&mut state) {
            state.is_closing = true;
            state.is_ack_due = true;
            self.wake_sender();
            let deadline = Instant::now() + timeout.min(FOREVER);
            state = wait_while(&self.changed, state, Some(deadline), is_undelivered);
        }

        // The primary connection's sender sees the end, says goodbye, and breaks the group as it leaves.
        self.channel.end_on_purpose();
        self.wake_sender();
        let deadline = Instant::now() + GOODBYE_TIMEOUT;
        state = wait_while(&self.changed, state, Some(deadline), |state| state.group.is_live());
        self.break_group(&mut state, ErrorKind::ConnectionAborted.into());
    }

    fn suspend(&self) -> Handover {
        let mut state = self.state();
        state.is_suspended = true;
        self.break_group(&mut state, ErrorKind::ConnectionAborted.into());
        let state = wait_while(&self.changed, state, None, |state| state.group.threads > 0);
        let (read, unread) = state.receive_buffer.unread();
        Handover { read, unread, written: self.written(), unacknowledged: state.send_buffer.unacknowledged() }
    }

    fn take_over(&self, handover: &Handover) -> Result<(), Violation> {
        let mut state = self.state();
        if !state.is_suspended || state.group.epoch != Epoch::default() {
            return Err(Handover::IMPOSSIBLE);
        }
        state.send_buffer.start_with(&handover.unacknowledged, handover.written).ok_or(Handover::IMPOSSIBLE)?;
        state.outgoing = Outgoing::resuming_from(handover.written - handover.unacknowledged.len() as u64);
        state.receive_buffer.start_with(handover.read, &handover.unread)
    }

    fn resume(&self) {
        let mut state = self.state();
        if std::mem::take(&mut state.is_suspended) {
            state.last_heard = Instant::now();
            self.changed.notify_all();
        }
    }

    fn files_for_successor(&self) -> io::Result<Vec<OwnedFd>> {
        Ok(Vec::new())
    }
}
