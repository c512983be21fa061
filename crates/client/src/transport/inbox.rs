//! What the client expects of one worker, and the threads that sleep until it comes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Instant;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_link::Closed;
use outboard_protocol::calls::{self, ContextId, Declaration, PeerId, frame};
use parking_lot::{Condvar, Mutex};

use crate::errors::{Outcome, warn_once};
use crate::sys::rows::Rows;
use crate::threads::Job;

/// What every call answers once the link has ended.
const LOST: CUresult = CUDA_ERROR_DEVICE_UNAVAILABLE;

/// What the client does for a fence, besides noting that it is done.
pub enum FenceAction {
    /// Nothing more.
    None,
    /// The fence is a download, whose bytes go to these rows.
    Download(Rows),
    /// The receiver runs this job when the fence is done, so the job must only pass work on to another thread.
    Run(Job),
}

/// A worker's reply to a call.
pub struct Reply {
    /// The call's result.
    pub result: Outcome,
    /// The call's encoded answer. Some calls have one even if they fail.
    pub answer: Vec<u8>,
}

impl Reply {
    /// Returns the answer of a call that has succeeded, or else the call's error.
    pub fn into_answer<R: Declaration>(self) -> Outcome<R::Answer> {
        self.result?;
        decode_answer::<R>(&self.answer)
    }
}

/// Decodes the answer to a request of the type `R`.
pub fn decode_answer<R: Declaration>(mut answer: &[u8]) -> Outcome<R::Answer> {
    frame::decode(&mut answer).map_err(|_| CUDA_ERROR_UNKNOWN)
}

/// What a thread can wait for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Awaited {
    /// A call's reply, or its end.
    Call(calls::Ticket),
    /// Room among the pieces that have been offered by their hash.
    RoomToOffer,
    /// News of one end of a peer connection.
    Peer(PeerId),
}

/// What the worker has reported of one end of a peer connection.
#[derive(Default)]
pub struct PeerState {
    /// Whether the handshake is over.
    pub is_connected: bool,
    /// How many messages have been passed.
    pub passed_count: u64,
    /// The length of each such message that nobody has asked about, by its number from 0.
    pub lengths: Map<u64, u32>,
    /// Why the connection has ended, if it has.
    pub failure: Option<String>,
}

/// What the client expects of its worker.
#[derive(Default)]
pub struct Expected {
    /// The fences that are not done.
    pub fences: Map<calls::Ticket, FenceAction>,
    /// The calls whose replies nobody has taken. Each is `None` until its reply has come.
    pub replies: Map<calls::Ticket, Option<Reply>>,
    /// Where to store the error of each context, if it fails.
    pub failures: Map<ContextId, &'static AtomicU32>,
    /// The pieces that were offered by their hash, until the worker says whether it has them.
    pub offered: VecDeque<Vec<u8>>,
    /// The size of those pieces.
    pub offered_bytes: usize,
    /// The ends of peer connections that are open.
    pub peers: Map<PeerId, PeerState>,
    /// Where threads sleep, by what they wait for, so that a notice wakes no others.
    sleepers: Map<Awaited, Arc<Condvar>>,
}

impl Expected {
    /// Wakes the threads that wait for one thing.
    pub fn wake(&mut self, awaited: Awaited) {
        if let Some(sleepers) = self.sleepers.remove(&awaited) {
            sleepers.notify_all();
        }
    }
}

/// The meeting point of a session's receiver and the threads that wait.
pub struct Inbox {
    /// The server's address, for messages. It holds no token.
    pub server: String,
    /// What has not come yet.
    pub expected: Mutex<Expected>,
    /// Counts the changes of `expected`, so that it can be polled without its lock.
    changes: AtomicU64,
    is_lost: AtomicBool,
}

impl Inbox {
    /// Makes the inbox of a new session.
    pub fn new(server: String) -> Inbox {
        Inbox { server, expected: Mutex::default(), changes: AtomicU64::new(0), is_lost: AtomicBool::new(false) }
    }

    /// Fails once the link has ended.
    pub fn check(&self) -> Outcome {
        if self.is_lost.load(Acquire) { Err(LOST) } else { Ok(()) }
    }

    /// Returns a number that grows with every [`Inbox::change`].
    pub fn change_count(&self) -> u64 {
        self.changes.load(Acquire)
    }

    /// Makes a change that a waiting thread may be polling for.
    pub fn change<T>(&self, change: impl FnOnce(&mut Expected) -> T) -> T {
        let result = change(&mut self.expected.lock());
        self.changes.fetch_add(1, Release);
        result
    }

    /// Sleeps until `ready` gives a value. Fails with `CUDA_ERROR_NOT_READY` at the deadline.
    pub fn sleep_until<T>(
        &self,
        awaited: Awaited,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Expected) -> Option<T>,
    ) -> Outcome<T> {
        let mut expected = self.expected.lock();
        loop {
            if let Some(value) = ready(&mut expected) {
                return Ok(value);
            }
            self.check()?;
            let wakeup = expected.sleepers.entry(awaited).or_default().clone();
            match deadline {
                Some(deadline) if deadline <= Instant::now() => return Err(CUDA_ERROR_NOT_READY),
                Some(deadline) => _ = wakeup.wait_until(&mut expected, deadline),
                None => wakeup.wait(&mut expected),
            }
        }
    }

    /// Fails every wait, now and from now on.
    pub fn end_waits(&self) {
        self.change(|expected| {
            self.is_lost.store(true, Release);
            for (_, sleepers) in expected.sleepers.drain() {
                sleepers.notify_all();
            }
        });
    }

    /// Ends every wait because the link has failed, and tells the user why. Returns the error for the program.
    pub fn lose(&self, why: &Closed) -> CUresult {
        if self.check().is_ok() {
            let cause = why.to_string();
            match cause.contains(&self.server) {
                true => warn_once(cause),
                false => warn_once(format_args!("lost the GPU at {}: {cause}", self.server)),
            }
        }
        self.end_waits();
        LOST
    }
}
