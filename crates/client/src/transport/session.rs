//! One session with one worker, and waiting for what the worker reports.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use outboard_link::{Link, LinkHandle};
use outboard_protocol::calls::{self, AnyId, CardMessage, OutgoingCardMessage, Route, Welcome, frame};
use parking_lot::Mutex;

use crate::errors::{Outcome, require};
use crate::stats::{self, WaitCost};
use crate::sys::addresses::Claim;
use crate::threads;
use crate::transport::inbox::{Awaited, Expected, Inbox, Reply};
use crate::transport::receiver::{NoticeHandler, Receiver};
use crate::transport::sender::Sender;

/// How many threads may poll one link at once. More would take the cores from threads that have work.
const MAX_POLLERS: usize = 2;

/// A session. It lives for as long as the process.
pub struct Session {
    /// The session's number in this process.
    pub number: usize,
    /// The worker's answer to the greeting.
    pub welcome: Welcome,
    /// The addresses that the session hands out.
    pub addresses: SessionAddresses,
    /// On one host, the file that backs the host addresses at both ends.
    pub shared_file: Option<OwnedFd>,
    /// What the client expects of the worker.
    pub inbox: Inbox,
    /// How long a request takes to the worker. It is known once the worker has agreed to time calls.
    pub one_way_ns: OnceLock<u64>,
    sender: Mutex<Sender>,
    receiver: Mutex<Receiver>,
    link: LinkHandle,
    /// How many threads are polling the link.
    pollers: AtomicUsize,
    /// How long a waiting thread polls before it sleeps.
    poll_time: Duration,
}

/// The addresses that client and worker have both reserved.
pub struct SessionAddresses {
    /// The part for device memory.
    pub device: Range<u64>,
    /// The part for card mirrors, which are device memory to the worker. It follows the part for device memory.
    pub mirrors: Range<u64>,
    /// The part for other pinned and managed memory, which comes last.
    pub host: Range<u64>,
    /// This process's hold on all parts.
    pub claim: Claim,
}

/// A session, and where in that session a call is to run.
#[derive(Clone, Copy)]
pub struct Target {
    /// The session.
    pub session: &'static Session,
    /// The call's context and stream, and what the call must not overtake.
    pub route: Route,
    /// Whether later runs are likely to send the same payload, so that the server should keep it.
    pub is_payload_reusable: bool,
}

/// The name of a call that has been sent.
#[derive(Clone, Copy)]
pub struct Ticket {
    /// The call's session.
    pub session: &'static Session,
    /// The call's number in that session.
    pub number: calls::Ticket,
}

impl Session {
    /// Makes a session of a link that has been greeted, and starts the thread that receives while no caller does.
    pub fn start(
        number: usize,
        welcome: Welcome,
        addresses: SessionAddresses,
        inbox: Inbox,
        link: Link,
        handler: Box<dyn NoticeHandler>,
    ) -> Outcome<&'static Session> {
        let session: &'static Session = Box::leak(Box::new(Session {
            number,
            welcome,
            addresses,
            shared_file: link.shared_file,
            inbox,
            one_way_ns: OnceLock::new(),
            sender: Mutex::new(Sender::new(link.writer)),
            receiver: Mutex::new(Receiver::new(link.reader, handler)),
            link: link.handle,
            pollers: AtomicUsize::new(0),
            poll_time: outboard_base::spin::SpinPolicy::for_this_machine().awaited,
        }));
        threads::spawn("outboard-recv", move || {
            while session.check().is_ok() {
                session.receiver.lock().drain(&session.inbox);
                session.link.sleep(None);
            }
        })?;
        Ok(session)
    }

    /// Returns the target for a call that needs no context.
    pub fn target(&'static self) -> Target {
        Target { session: self, route: Route::default(), is_payload_reusable: false }
    }

    /// Returns the server's address, for messages.
    pub fn server(&self) -> &str {
        &self.inbox.server
    }

    /// Whether client and worker are on one host, and can share pages.
    pub fn shares_pages(&self) -> bool {
        self.shared_file.is_some()
    }

    /// Returns how many bytes the link can have on their way to the worker.
    pub fn outbound_capacity(&self) -> usize {
        self.link.outbound_capacity() as usize
    }

    /// Fails once the link has ended.
    pub fn check(&self) -> Outcome {
        self.inbox.check()
    }

    /// Writes one frame. Its payload must not lie in paged memory.
    #[inline]
    pub fn send_frame(&self, message: &[u8], payload: &[u8]) -> Outcome {
        let sent = self.sender.lock().send(message, payload);
        sent.map_err(|closed| self.inbox.lose(&closed))
    }

    /// Sends a message about card mirrors. This needs no lock of the caller's.
    pub fn send_card_message(&self, message: &CardMessage, payload: &[u8]) -> Outcome {
        self.check()?;
        let mut bytes = Vec::new();
        require(frame::begin(&OutgoingCardMessage(message), &mut bytes).is_ok())?;
        self.send_frame(&bytes, payload)
    }

    /// Returns a piece of a payload as an LZ4 block, if that pays on this link.
    pub fn compress(&self, piece: &[u8]) -> Option<Vec<u8>> {
        if self.shares_pages() { None } else { self.sender.lock().compressor.compress(piece) }
    }

    /// Acts on what arrives until `is_done` holds, but for no longer than `limit` or a waiting thread would poll.
    pub fn poll_until(&self, limit: Duration, is_done: impl Fn() -> bool) {
        let _polling = self.link.start_polling();
        let deadline = Instant::now() + limit.min(self.poll_time);
        while !is_done() && Instant::now() < deadline {
            if !self.poll() {
                std::hint::spin_loop();
            }
        }
    }

    /// Acts on what has arrived, unless another thread is doing so. Returns whether this thread did.
    pub fn poll(&self) -> bool {
        if !self.link.has_frames() {
            return false;
        }
        let Some(mut receiver) = self.receiver.try_lock() else { return false };
        receiver.drain(&self.inbox);
        true
    }

    /// Waits until `ready` gives a value. Fails with `CUDA_ERROR_NOT_READY` at the deadline.
    pub fn wait<T>(
        &self,
        awaited: Awaited,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Expected) -> Option<T>,
    ) -> Outcome<T> {
        match self.poll_for(&mut ready) {
            Some(value) => Ok(value),
            None => self.inbox.sleep_until(awaited, deadline, ready),
        }
    }

    /// Polls the link for a while, which saves two wake-ups.
    fn poll_for<T>(&self, ready: &mut impl FnMut(&mut Expected) -> Option<T>) -> Option<T> {
        self.pollers.fetch_update(Relaxed, Relaxed, |count| (count < MAX_POLLERS).then_some(count + 1)).ok()?;
        let _polling = self.link.start_polling();
        let mut seen_changes = None;
        let mut found = None;
        let mut deadline = Instant::now() + self.poll_time;
        while found.is_none() && Instant::now() < deadline && self.check().is_ok() {
            let changes = Some(self.inbox.change_count());
            if seen_changes != changes {
                seen_changes = changes;
                found = ready(&mut self.inbox.expected.lock());
            } else if self.poll() {
                deadline = Instant::now() + self.poll_time;
            } else {
                std::hint::spin_loop();
            }
        }
        self.pollers.fetch_sub(1, Relaxed);
        found
    }

    /// Ends the session, for a process that is exiting.
    pub fn close(&self) {
        self.inbox.end_waits();
        self.link.close(Duration::from_secs(1));
    }
}

impl Target {
    /// Makes the call follow the earlier calls that write an object.
    pub fn reading(mut self, object: impl Into<AnyId>) -> Target {
        self.route.reads = Some(object.into());
        self
    }

    /// Makes the call follow the earlier calls that read or write an object.
    pub fn writing(mut self, object: impl Into<AnyId>) -> Target {
        self.route.writes = Some(object.into());
        self
    }

    /// Has the driver only check a call of a stream, which needs no wait for that stream.
    pub fn dry_run(mut self) -> Target {
        self.route.stream = None;
        self.route.mode = calls::Mode::DryRun;
        self
    }

    /// Asks for a reply to the call.
    pub fn replying(mut self) -> Target {
        self.route.wants_reply = true;
        self
    }
}

impl Ticket {
    /// Whether the call, which is a fence, is done.
    pub fn is_done(&self) -> bool {
        !self.session.inbox.expected.lock().fences.contains_key(&self.number)
    }

    /// Waits for the call, which is a fence. Fails with `CUDA_ERROR_NOT_READY` at the deadline.
    pub fn wait_until(&self, deadline: Option<Instant>) -> Outcome {
        let is_done = |expected: &mut Expected| (!expected.fences.contains_key(&self.number)).then_some(());
        self.session.wait(Awaited::Call(self.number), deadline, is_done)
    }

    /// Whether the call's reply has come.
    pub fn is_answered(&self) -> bool {
        self.session.inbox.expected.lock().replies.get(&self.number).is_some_and(Option::is_some)
    }

    /// Waits for the call's reply, and takes it.
    pub fn reply(self, cost: WaitCost) -> Outcome<Reply> {
        let start = Instant::now();
        let take = |expected: &mut Expected| expected.replies.get_mut(&self.number)?.take();
        let reply = self.session.wait(Awaited::Call(self.number), None, take);
        self.session.inbox.expected.lock().replies.remove(&self.number);
        stats::count_wait(start.elapsed(), cost);
        reply
    }

    /// Waits for some fences. All were on their way before the first is waited for, so they cost one wait together.
    pub fn wait_for_all(fences: &[Ticket], cost: WaitCost) -> Outcome {
        let start = Instant::now();
        let waited = fences.iter().try_for_each(|fence| fence.wait_until(None));
        stats::count_wait(start.elapsed(), cost);
        waited
    }
}
