//! The ends of peer connections, on which one worker sends pinned memory straight to another.

use std::ops::Range;
use std::time::Instant;

use outboard_abi::cuda::CUresult;
use outboard_pool::peers::{self, Rendezvous};
use outboard_protocol::calls::{self, PeerId, PeerRole, PeerUse};

use crate::errors;
use crate::process::ids;
use crate::queue::send::{HasQueue, Queue};
use crate::transport::inbox::{Awaited, Expected, PeerState};
use crate::transport::session::Session;

/// The result of a step on a peer connection. An error is its cause, for the user.
pub type PeerOutcome<T = ()> = Result<T, String>;

/// One end of a peer connection, in a session's worker. It stays there until it is [closed](PeerEnd::close).
pub struct PeerEnd {
    /// The session.
    pub session: &'static Session,
    id: PeerId,
    message_count: u64,
}

/// A message that has been given to an end.
#[derive(Clone, Copy)]
pub struct Message {
    session: &'static Session,
    end: PeerId,
    number: u64,
}

/// Turns the error of a call into the cause of a failed step.
pub fn cause_of(session: &Session) -> impl Fn(CUresult) -> String {
    |error| format!("the session at {} answered {}", session.server(), errors::name_of(error))
}

/// Returns what `look` finds in the state of an end, or why it never will.
fn look_at<T>(
    expected: &mut Expected,
    end: PeerId,
    look: impl FnOnce(&mut PeerState) -> Option<T>,
) -> Option<PeerOutcome<T>> {
    let Some(state) = expected.peers.get_mut(&end) else { return Some(Err("it has been closed".into())) };
    look(state).map(Ok).or_else(|| state.failure.clone().map(Err))
}

impl PeerEnd {
    /// Opens an end that receives, and returns what its sender needs.
    pub fn listen(
        lock: &mut impl HasQueue,
        session: &'static Session,
        used_by: PeerUse,
    ) -> PeerOutcome<(PeerEnd, Rendezvous)> {
        PeerEnd::open(lock, session, PeerRole::Receiver, used_by, |end| peers::expect(session.number, end.id))
    }

    /// Opens an end that sends, and waits until it is connected.
    pub fn connect(
        lock: &mut impl HasQueue,
        session: &'static Session,
        rendezvous: &Rendezvous,
        used_by: PeerUse,
    ) -> PeerOutcome<PeerEnd> {
        let connect = |end: &PeerEnd| {
            peers::dial(session.number, end.id, rendezvous)?;
            // The worker's handshake has a time limit.
            end.wait_until_connected(None).map(drop)
        };
        Ok(PeerEnd::open(lock, session, PeerRole::Sender, used_by, connect)?.0)
    }

    /// Opens an end, and then runs `arrange` with the lock released. If that fails, the end is closed again.
    fn open<T>(
        lock: &mut impl HasQueue,
        session: &'static Session,
        role: PeerRole,
        used_by: PeerUse,
        arrange: impl FnOnce(&PeerEnd) -> PeerOutcome<T>,
    ) -> PeerOutcome<(PeerEnd, T)> {
        let end = PeerEnd { session, id: PeerId(ids::new_number()), message_count: 0 };
        session.inbox.expected.lock().peers.insert(end.id, PeerState::default());
        let opened = lock.ask(session.target(), calls::OpenPeer { id: end.id, role, used_by });
        match opened.map_err(cause_of(session)).and_then(|()| lock.unlocked(|| arrange(&end))) {
            Ok(arranged) => Ok((end, arranged)),
            Err(cause) => {
                end.close(lock.queue());
                Err(cause)
            }
        }
    }

    /// Returns whether the end is connected by the deadline. The caller does not hold the client's lock.
    pub fn wait_until_connected(&self, deadline: Option<Instant>) -> PeerOutcome<bool> {
        let look = |expected: &mut Expected| look_at(expected, self.id, |state| state.is_connected.then_some(true));
        match self.session.inbox.sleep_until(Awaited::Peer(self.id), deadline, look) {
            Ok(outcome) => outcome,
            Err(_) => self.session.check().map(|()| false).map_err(cause_of(self.session)),
        }
    }

    /// Fails if the connection has ended.
    pub fn check(&self) -> PeerOutcome {
        look_at(&mut self.session.inbox.expected.lock(), self.id, |_| None).unwrap_or(Ok(()))
    }

    /// Has the end send some pinned memory as its next message, or receive its next message there.
    pub fn pass(&mut self, queue: &mut Queue, memory: Range<u64>) -> PeerOutcome<Message> {
        queue
            .send(self.session.target(), calls::PassMessage { id: self.id, memory })
            .map_err(cause_of(self.session))?;
        self.message_count += 1;
        Ok(Message { session: self.session, end: self.id, number: self.message_count - 1 })
    }

    /// Closes the end. What it has sent still arrives.
    pub fn close(self, queue: &mut Queue) {
        self.session.inbox.expected.lock().peers.remove(&self.id);
        let _ = queue.send(self.session.target(), calls::ClosePeer { id: self.id });
    }
}

impl Message {
    fn take_length(self, expected: &mut Expected) -> Option<PeerOutcome<u32>> {
        look_at(expected, self.end, |state| state.lengths.remove(&self.number))
    }

    /// Returns the message's length if it has been passed, but only once.
    pub fn poll(self) -> PeerOutcome<Option<u32>> {
        self.session.poll();
        self.session.check().map_err(cause_of(self.session))?;
        self.take_length(&mut self.session.inbox.expected.lock()).transpose()
    }

    /// Waits until the message has been passed, and returns its length. The caller does not hold the client's lock.
    pub fn wait(self) -> PeerOutcome<u32> {
        let waited = self.session.wait(Awaited::Peer(self.end), None, |expected| self.take_length(expected));
        waited.map_err(cause_of(self.session))?
    }
}
