//! One connection to one worker, and waiting for what it reports. Nothing here takes the client's lock, so reports are
//! received even while a caller holds that lock and waits for room to send.

mod greeting;
mod outbox;
mod receive;

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

use outboard_link::{Bell, Closed};
use outboard_wire::shapes::{Side, Welcome};
use parking_lot::{Condvar, Mutex};

use crate::host::mirror::Mirrors;
use crate::prelude::*;
use crate::threads::Job;
use crate::{errors, stats};
pub use outbox::{MIN_CACHED_BYTES, Outbox};

/// What every call answers once the link has ended.
pub const LOST: CUresult = CUDA_ERROR_DEVICE_UNAVAILABLE;

pub struct Session {
    pub number: usize,
    /// For messages. Holds no token.
    pub server: String,
    pub welcome: Welcome,
    /// Reserved at both ends.
    pub device_range: Range<u64>,
    pub host_range: Range<u64>,
    /// On one host, what backs `host_range`.
    pub shared_file: Option<OwnedFd>,
    pub mirrors: Mutex<Mirrors>,
    pub inbox: Mutex<Inbox>,
    /// Counts changes of the inbox, so that it can be watched without its lock.
    changes: AtomicU64,
    changed: Condvar,
    receiver: Mutex<receive::Receiver>,
    bell: Bell,
    lost: AtomicBool,
    spin: Duration,
}

/// What the client expects of its worker, by ticket.
#[derive(Default)]
pub struct Inbox {
    pub fences: Map<u64, Fence>,
    /// `None` until the reply has come.
    pub replies: Map<u64, Option<Reply>>,
    pub contexts: Map<Id, &'static Context>,
    /// Pieces that were offered by their hash, until the worker says whether it has them.
    offered: VecDeque<Vec<u8>>,
    offered_bytes: usize,
}

pub enum Fence {
    Plain,
    /// Where in the program's memory the rows go.
    Download(Side, [u64; 3]),
    /// Run by the receiver, so it must only pass work on.
    Then(Job),
}

pub struct Reply {
    pub result: Outcome,
    pub answer: Vec<u8>,
}

/// Names a call that was sent.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub session: &'static Session,
    pub number: u64,
}

impl Ticket {
    /// For a fence.
    pub fn is_done(&self) -> bool {
        !self.session.inbox.lock().fences.contains_key(&self.number)
    }

    pub fn is_answered(&self) -> bool {
        self.session.inbox.lock().replies.get(&self.number).is_some_and(Option::is_some)
    }

    /// For a call that asked for a reply.
    pub fn reply(self) -> Outcome<Reply> {
        self.reply_costing(true)
    }

    /// A reply costs no `round_trip` if it has come, or travels with another that was waited for.
    pub fn reply_costing(self, round_trip: bool) -> Outcome<Reply> {
        let start = Instant::now();
        let reply = self.session.wait(|inbox| inbox.replies.get_mut(&self.number)?.take());
        self.session.inbox.lock().replies.remove(&self.number);
        stats::count_wait(start.elapsed(), round_trip);
        reply
    }
}

/// Waits for fences. They were all on their way before the first was waited for, so they cost one round trip.
pub fn wait_for(tickets: &[Ticket], round_trip: bool) -> Outcome {
    let start = Instant::now();
    let waited = tickets
        .iter()
        .try_for_each(|ticket| ticket.session.wait(|inbox| (!inbox.fences.contains_key(&ticket.number)).then_some(())));
    stats::count_wait(start.elapsed(), round_trip);
    waited
}

impl Session {
    pub fn target(&'static self) -> Target {
        Target::new(self, Default::default())
    }

    pub fn check(&self) -> Outcome {
        if self.lost.load(Acquire) { Err(LOST) } else { Ok(()) }
    }

    /// Polls the link itself for a while, which saves two wake-ups, then leaves it to the receiving thread.
    fn wait<T>(&'static self, mut ready: impl FnMut(&mut Inbox) -> Option<T>) -> Outcome<T> {
        let polling = self.bell.polling();
        let (mut seen, mut deadline) = (None, Instant::now() + self.spin);
        while Instant::now() < deadline && self.check().is_ok() {
            let changes = Some(self.changes.load(Acquire));
            if std::mem::replace(&mut seen, changes) != changes
                && let Some(value) = ready(&mut self.inbox.lock())
            {
                return Ok(value);
            }
            if self.poll() {
                deadline = Instant::now() + self.spin;
            }
            std::hint::spin_loop();
        }
        drop(polling);
        let mut inbox = self.inbox.lock();
        loop {
            if let Some(value) = ready(&mut inbox) {
                return Ok(value);
            }
            self.check()?;
            self.changed.wait(&mut inbox);
        }
    }

    /// Keeps a copy of a piece that is about to be offered, once fewer than `max_bytes` are held.
    fn hold_offered(&'static self, piece: &[u8], max_bytes: usize) -> Outcome {
        self.wait(|inbox| (inbox.offered_bytes < max_bytes).then_some(()))?;
        let (piece, mut inbox) = (piece.to_vec(), self.inbox.lock());
        inbox.offered_bytes += piece.len();
        inbox.offered.push_back(piece);
        Ok(())
    }

    /// Takes in what has arrived, unless another thread is doing so. Returns whether it did.
    pub fn poll(&'static self) -> bool {
        self.bell.has_frames() && self.receiver.try_lock().map(|mut receiver| receiver.drain(self)).is_some()
    }

    fn change(&self, change: impl FnOnce(&mut Inbox)) {
        change(&mut self.inbox.lock());
        self.changes.fetch_add(1, Release);
        self.changed.notify_all();
    }

    /// Ends every wait, and says why, once.
    pub fn lose(&self, why: &Closed) -> CUresult {
        if self.check().is_ok() {
            let cause = why.to_string();
            match cause.contains(&self.server) {
                true => errors::say_once(cause),
                false => errors::say_once(format_args!("lost the GPU at {}: {cause}", self.server)),
            }
        }
        self.change(|_| self.lost.store(true, Release));
        LOST
    }

    pub fn close(&self) {
        self.change(|_| self.lost.store(true, Release));
        self.bell.close(Duration::from_secs(1));
    }
}
