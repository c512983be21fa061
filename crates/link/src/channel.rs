//! What the users of a link and its transport share: the two rings, and whether and why the link has ended.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::fork::Origin;
use crate::handover::Handover;
use crate::ring::{Consumer, Producer, Ring, Violation};

/// The error of a link that has ended: one line with the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Closed(pub Arc<str>);

/// What connects the rings to the peer: shared memory, or threads that speak TLS.
pub(crate) trait Transport: Send + Sync {
    /// Tells the peer that the reader has freed a good deal of room since the last call.
    fn room_freed(&self);
    /// Gives a writer that has found its ring full a larger one, if the ring is what limits the rate.
    fn grow_if_due(&self, producer: &mut Producer);
    /// Returns how many bytes the outbound ring holds now.
    fn outbound_capacity(&self) -> u64;
    /// Tries for at most `timeout` to deliver what was sent, ends the channel and tells the peer.
    fn close(&self, timeout: Duration);

    /// Stops carrying bytes, and returns where the link stands.
    fn suspend(&self) -> Handover;

    /// Goes on from where another worker's end stood. This end must never have been used.
    fn take_over(&self, handover: &Handover) -> Result<(), Violation>;

    /// Carries bytes again.
    fn resume(&self);

    /// Returns the descriptors from which another worker can make this end.
    fn files_for_successor(&self) -> io::Result<Vec<OwnedFd>>;
}

/// How a link ended.
pub(crate) struct Ending {
    /// The error that every later call returns.
    pub reason: Closed,
    /// The inbound position before which frames are still delivered.
    pub inbound_end: u64,
}

/// The state of one end of a link that does not depend on the transport.
pub(crate) struct Channel {
    /// The ring of frames for the peer.
    pub outbound: Arc<Ring>,
    /// The ring of frames from the peer.
    pub inbound: Arc<Ring>,
    /// The process that made the link.
    pub origin: Origin,
    /// The other end, as errors name it.
    pub peer: String,
    ending: OnceLock<Ending>,
}

impl Channel {
    /// A channel that sends through the ring of `producer` and receives through that of `consumer`.
    pub fn new(producer: &Producer, consumer: &Consumer, peer: String) -> Arc<Self> {
        Arc::new(Self {
            outbound: producer.ring().clone(),
            inbound: consumer.ring().clone(),
            origin: Origin::current(),
            peer,
            ending: OnceLock::new(),
        })
    }

    /// How the link ended, once it has.
    #[inline]
    pub fn ending(&self) -> Option<&Ending> {
        self.ending.get()
    }

    /// Whether the link has ended, or belongs to the parent of a fork.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ending().is_some() || self.origin.is_forgotten()
    }

    /// Blocks until [`Channel::end`] is called.
    pub fn wait_until_ended(&self) {
        self.ending.wait();
    }

    /// Why the link has ended. Call it only once [`Channel::has_ended`].
    #[cold]
    pub fn reason(&self) -> Closed {
        match self.ending() {
            Some(ending) => ending.reason.clone(),
            None => Closed("the link belongs to the parent process; use a new process, or fork before using it".into()),
        }
    }

    /// Ends the link, and wakes its reader and its writer. The first reason that is given stands.
    pub fn end(&self, reason: &str) {
        let ending = Ending { reason: Closed(reason.into()), inbound_end: self.inbound.written() };
        if self.ending.set(ending).is_ok() {
            self.inbound.frames_event().force_wake();
            self.outbound.room_event().force_wake();
            log::debug!("link ended: {reason}");
        }
    }

    /// Ends the link because this process has closed it.
    pub fn end_on_purpose(&self) {
        self.end("this process has closed the link");
    }

    /// Ends the link because the peer has said goodbye.
    pub fn end_by_peer(&self) {
        self.end(&format!("{} closed the link; if that is unexpected, see the server's log", self.peer));
    }

    /// Ends the link because the peer has broken its rules.
    pub fn end_for_violation(&self, Violation(what): Violation) {
        let peer = &self.peer;
        self.end(&format!("{peer} sent {what}; check it for memory corruption, and that both ends are Outboard's own"));
    }
}
