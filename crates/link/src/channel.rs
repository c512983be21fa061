//! What the users of a link and its transport share: two rings, and whether and why the link has ended.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::guest::Origin;
use crate::ring::Ring;

/// Why a link has ended, as one line with cause and remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Closed(pub Arc<str>);

pub(crate) trait Transport: Send + Sync {
    /// The reader has freed a good deal of room since the last call.
    fn room_freed(&self);
    /// Tries for at most `patience` to deliver what was sent, ends the channel and tells the peer.
    fn close(&self, patience: Duration);
}

pub(crate) struct Ending {
    pub reason: Closed,
    /// Frames before this position are still delivered.
    pub last_inbound: u64,
}

pub(crate) struct Channel {
    pub outbound: Ring,
    pub inbound: Ring,
    pub origin: Origin,
    /// The other end, as errors name it.
    pub peer: String,
    ending: OnceLock<Ending>,
}

impl Channel {
    pub fn new(outbound: Ring, inbound: Ring, peer: String) -> Arc<Self> {
        Arc::new(Self { outbound, inbound, origin: Origin::here(), peer, ending: OnceLock::new() })
    }

    #[inline]
    pub fn ending(&self) -> Option<&Ending> {
        self.ending.get()
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ending().is_some() || self.origin.is_forgotten()
    }

    pub fn wait_until_ended(&self) {
        self.ending.wait();
    }

    /// Why the link has ended, once it has.
    #[cold]
    pub fn reason(&self) -> Closed {
        match self.ending() {
            Some(ending) => ending.reason.clone(),
            None => Closed("the link belongs to the parent process; use a new process, or fork before using it".into()),
        }
    }

    /// The first reason given stands.
    pub fn end(&self, reason: &str) {
        let last_inbound = self.inbound.positions().written.0.load(Acquire);
        if self.ending.set(Ending { reason: Closed(reason.into()), last_inbound }).is_ok() {
            self.inbound.positions().frames.wake_regardless();
            self.outbound.positions().room.wake_regardless();
            log::debug!("link ended: {reason}");
        }
    }

    pub fn end_on_purpose(&self) {
        self.end("this process has closed the link");
    }

    pub fn end_by_peer(&self) {
        self.end(&format!("{} closed the link; if that is unexpected, see the server's log", self.peer));
    }

    pub fn end_for_violation(&self, what: &str) {
        let peer = &self.peer;
        self.end(&format!("{peer} sent {what}; check it for memory corruption, and that both ends are Outboard's own"));
    }
}
