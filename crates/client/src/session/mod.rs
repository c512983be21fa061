//! One connection to one worker, and waiting for what it reports. Nothing here takes the client's lock, so reports are
//! received even while a caller holds that lock and waits for room to send.

pub mod addresses;
mod greeting;
mod outbox;
mod receive;

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

use outboard_link::{Closed, LinkHandle};
use outboard_protocol::calls::{Side, Welcome};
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
    /// How many threads are polling the link.
    pollers: AtomicUsize,
    receiver: Mutex<receive::Receiver>,
    link: LinkHandle,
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
    /// Where threads sleep, by the ticket that they wait for, so that a notice wakes no others.
    sleepers: Map<u64, Arc<Condvar>>,
}

/// Stands for room among the offered pieces, where a ticket is wanted. Calls are numbered from 1.
const ROOM_TO_OFFER: u64 = 0;

impl Inbox {
    fn wake(&mut self, ticket: u64) {
        if let Some(sleepers) = self.sleepers.remove(&ticket) {
            sleepers.notify_all();
        }
    }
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

    /// Waits for a fence, and gives `CUDA_ERROR_NOT_READY` at the deadline.
    pub fn wait_until(&self, deadline: Option<Instant>) -> Outcome {
        self.session.wait(self.number, deadline, |inbox| (!inbox.fences.contains_key(&self.number)).then_some(()))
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
        let reply = self.session.wait(self.number, None, |inbox| inbox.replies.get_mut(&self.number)?.take());
        self.session.inbox.lock().replies.remove(&self.number);
        stats::count_wait(start.elapsed(), round_trip);
        reply
    }
}

/// Waits for fences. They were all on their way before the first was waited for, so they cost one round trip.
pub fn wait_for(tickets: &[Ticket], round_trip: bool) -> Outcome {
    let start = Instant::now();
    let waited = tickets.iter().try_for_each(|ticket| ticket.wait_until(None));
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

    /// Waits until `ready` gives a value, which a notice about `ticket` brings about.
    fn wait<T>(
        &'static self,
        ticket: u64,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Inbox) -> Option<T>,
    ) -> Outcome<T> {
        if let Some(value) = self.poll_for(&mut ready) {
            return Ok(value);
        }
        let mut inbox = self.inbox.lock();
        loop {
            if let Some(value) = ready(&mut inbox) {
                return Ok(value);
            }
            self.check()?;
            let wakeup = inbox.sleepers.entry(ticket).or_default().clone();
            match deadline {
                Some(deadline) if deadline <= Instant::now() => return Err(CUDA_ERROR_NOT_READY),
                Some(deadline) => _ = wakeup.wait_until(&mut inbox, deadline),
                None => wakeup.wait(&mut inbox),
            }
        }
    }

    /// Polls the link for a while, which saves two wake-ups. Only a few threads do so at once: more would take the
    /// cores from those with work.
    fn poll_for<T>(&'static self, ready: &mut impl FnMut(&mut Inbox) -> Option<T>) -> Option<T> {
        const MAX_POLLERS: usize = 2;
        self.pollers.fetch_update(Relaxed, Relaxed, |count| (count < MAX_POLLERS).then_some(count + 1)).ok()?;
        let _polling = self.link.start_polling();
        let mut seen = None;
        let mut found = None;
        let mut deadline = Instant::now() + self.spin;
        while found.is_none() && Instant::now() < deadline && self.check().is_ok() {
            let changes = Some(self.changes.load(Acquire));
            if seen != changes {
                seen = changes;
                found = ready(&mut self.inbox.lock());
            } else if self.poll() {
                deadline = Instant::now() + self.spin;
            } else {
                std::hint::spin_loop();
            }
        }
        self.pollers.fetch_sub(1, Relaxed);
        found
    }

    /// Keeps a copy of a piece that is about to be offered, once fewer than `max_bytes` are held.
    fn hold_offered(&'static self, piece: &[u8], max_bytes: usize) -> Outcome {
        self.wait(ROOM_TO_OFFER, None, |inbox| (inbox.offered_bytes < max_bytes).then_some(()))?;
        let (piece, mut inbox) = (piece.to_vec(), self.inbox.lock());
        inbox.offered_bytes += piece.len();
        inbox.offered.push_back(piece);
        Ok(())
    }

    /// Takes in what has arrived, unless another thread is doing so. Returns whether it did.
    pub fn poll(&'static self) -> bool {
        self.link.has_frames() && self.receiver.try_lock().map(|mut receiver| receiver.drain(self)).is_some()
    }

    fn change(&self, change: impl FnOnce(&mut Inbox)) {
        change(&mut self.inbox.lock());
        self.changes.fetch_add(1, Release);
    }

    fn end_waits(&self) {
        self.change(|inbox| {
            self.lost.store(true, Release);
            inbox.sleepers.drain().for_each(|(_, sleepers)| _ = sleepers.notify_all());
        });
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
        self.end_waits();
        LOST
    }

    pub fn close(&self) {
        self.end_waits();
        self.link.close(Duration::from_secs(1));
    }
}
