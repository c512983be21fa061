//! Sends calls, and tells ordering about each.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, Declaration, Payload, Piece, Request, StreamId, TypedId};

use crate::errors::Outcome;
use crate::ordering::host_writes::{HostWrites, NO_ADDRESS};
use crate::ordering::progress::Progress;
use crate::ordering::tracker::{Tail, WorkTracker};
use crate::ordering::upload_window::UploadWindow;
use crate::process::connected::process;
use crate::queue::stream_ref::{Scope, StreamRef};
use crate::queue::tracing;
use crate::stats::WaitCost;
use crate::threads::JobThread;
use crate::trace::listeners::is_tracing;
use crate::transport::inbox::{FenceAction, Reply};
use crate::transport::outbox::Outbox;
use crate::transport::session::{Target, Ticket};

impl Progress for Ticket {
    fn is_done(&self) -> bool {
        Ticket::is_done(self)
    }
}

/// Whether the client knows that the driver will accept a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Validity {
    /// The call can be queued. If the driver refuses it after all, its context is lost.
    Certain,
    /// The driver must be asked first, so that the program gets the driver's own error from the call.
    Uncertain,
}

impl Validity {
    /// Returns [`Validity::Certain`] if a check has passed.
    pub fn certain_if(has_passed: bool) -> Validity {
        if has_passed { Validity::Certain } else { Validity::Uncertain }
    }
}

/// The outboxes of all sessions, and the record of the work that has gone through them. No method here waits for a
/// worker's answer.
#[derive(Default)]
pub struct Queue {
    /// By the number of their session.
    outboxes: Vec<Outbox>,
    /// Each stream's unfinished work.
    pub work: WorkTracker<Ticket>,
    /// The unfinished work that may write the program's memory, or that holds its stream back.
    pub host_writes: HostWrites<Ticket>,
    /// The uploads that the GPU may not have taken yet.
    pub uploads: UploadWindow<Ticket>,
}

impl Queue {
    /// Adds the outbox of the next session.
    pub fn add_session(&mut self, outbox: Outbox) {
        self.outboxes.push(outbox);
    }

    /// Queues a call that has no payload.
    pub fn send(&mut self, target: Target, request: impl Into<Request>) -> Outcome<Ticket> {
        self.send_call(target, &request.into(), &[], FenceAction::None)
    }

    /// Queues a call. `action` matters only if the call is a fence.
    pub fn send_call(
        &mut self,
        target: Target,
        request: &Request,
        payload: &[u8],
        action: FenceAction,
    ) -> Outcome<Ticket> {
        let properties = request.properties();
        let outbox = &mut self.outboxes[target.session.number];
        if is_tracing() {
            tracing::announce(outbox, target, request)?;
        }
        let ticket = outbox.send_call(target, request, &properties, payload, action)?;
        if let Some(stream) = target.route.stream
            && target.route.mode == calls::Mode::Run
        {
            self.work.note_call(stream, &properties, payload.len(), ticket);
        }
        Ok(ticket)
    }

    /// Sends a piece that was offered by its hash, and that the worker's cache turned out to lack.
    pub fn supply_piece(&mut self, session: usize, piece: &[u8]) -> Outcome {
        self.outboxes[session].send_piece(Piece::AfterCacheMiss, piece)
    }

    /// Whether a call might be parked behind a stream that waits for the program. A captured call never is.
    pub fn may_be_held(&mut self, Target { route, .. }: Target) -> bool {
        let can_be_parked = route.stream.is_some() || route.writes.is_some();
        route.mode != calls::Mode::Capture && can_be_parked && self.host_writes.may_hold_a_stream()
    }

    /// Returns the streams of a scope that may have unfinished work.
    pub fn find_busy(&mut self, scope: Scope) -> Vec<StreamId> {
        self.work.find_busy(scope.streams())
    }

    /// Returns a fence after all work so far of a stream, or `None` if the stream is known to have none.
    pub fn fence(&mut self, stream: StreamId) -> Outcome<Option<Ticket>> {
        let (context, tail) = self.work.tail_of(stream).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        match tail {
            Tail::Idle => Ok(None),
            Tail::Fenced(fence) => Ok(Some(fence)),
            Tail::Unfenced => {
                let mut target = self.outboxes[stream.session()].session.target();
                target.route.context = Some(context);
                target.route.stream = Some(stream);
                self.send(target, calls::Fence).map(Some)
            }
        }
    }

    /// Returns fences after all work so far of some streams.
    pub fn fence_all(&mut self, streams: &[StreamId]) -> Outcome<Vec<Ticket>> {
        streams.iter().filter_map(|stream| self.fence(*stream).transpose()).collect()
    }

    /// Notes that a stream's work so far may write some host addresses. Returns the fence after that work.
    pub fn note_host_write(&mut self, stream: StreamRef, addresses: Range<u64>) -> Outcome<Option<Ticket>> {
        if stream.is_captured() {
            return Ok(None);
        }
        let fence = self.fence(stream.id)?;
        if let Some(fence) = fence {
            self.host_writes.add_write(fence, addresses);
        }
        Ok(fence)
    }

    /// Notes that a stream's last call holds the stream back, and that some host addresses may be written meanwhile.
    pub fn note_hold(&mut self, stream: StreamRef, addresses: Range<u64>) -> Outcome {
        if let Some(fence) = self.note_host_write(stream, addresses)? {
            self.host_writes.add_hold(fence);
        }
        Ok(())
    }

    /// Holds a stream back, and has `thread` run `job` when the stream gets here. The job must send a `Release`.
    pub fn hold(
        &mut self,
        stream: StreamRef,
        written: Range<u64>,
        thread: &'static JobThread,
        job: impl FnOnce() + Send + 'static,
    ) -> Outcome {
        let action = FenceAction::Run(Box::new(move || thread.post(job)));
        self.send_call(stream.target(), &calls::Hold.into(), &[], action)?;
        self.note_hold(stream, written)
    }

    /// Makes a stream's later work follow a fence of the same session.
    pub fn follow(&mut self, stream: StreamRef, fence: Ticket) -> Outcome {
        self.send(stream.target(), calls::AwaitFence { ticket: fence.number })?;
        self.note_hold(stream, NO_ADDRESS)
    }

    /// Gives a call that does nothing in the driver its place in the legacy stream's implicit order.
    pub fn keep_implicit_order(&mut self, stream: StreamRef) -> Outcome {
        if !stream.is_captured() && self.find_busy(Scope::BeforeNext(stream)).iter().any(|busy| *busy != stream.id) {
            self.send(stream.target(), calls::OrderedFence)?;
        }
        Ok(())
    }

    /// Counts an upload that has just been sent to a stream.
    pub fn count_upload(&mut self, stream: StreamRef, len_bytes: usize) -> Outcome {
        let Some(unfenced) = self.uploads.count(stream.id, len_bytes) else { return Ok(()) };
        let latest = self.fence(stream.id)?;
        for (other, len_bytes) in unfenced {
            // A stream that counts as idle may have left its uploads before a barrier, which the latest one follows.
            if let Some(fence) = self.fence(other).unwrap_or_default().or(latest) {
                self.uploads.add_fenced(other, fence, len_bytes);
            }
        }
        Ok(())
    }
}

/// The client's lock, held, with access to the [`Queue`]. The provided methods may release the lock while they wait.
pub trait HasQueue: Sized + 'static {
    /// Takes the lock. This is for the client's own threads.
    fn acquire() -> Outcome<Self>;

    /// Runs `body` with the lock released.
    fn unlocked<T>(&mut self, body: impl FnOnce() -> T) -> T;

    /// Returns the queue.
    fn queue(&mut self) -> &mut Queue;

    /// Waits for some fences.
    fn wait_for(&mut self, fences: &[Ticket]) -> Outcome {
        self.unlocked(|| Ticket::wait_for_all(fences, WaitCost::RoundTrip))
    }

    /// Waits for the reply to a call that asked for one.
    fn reply_to(&mut self, call: Ticket) -> Outcome<Reply> {
        self.unlocked(|| call.reply(WaitCost::RoundTrip))
    }

    /// Sends a call and waits for its reply, which may have an answer even if the call failed.
    fn exchange(&mut self, target: Target, request: &Request, payload: &[u8]) -> Outcome<Reply> {
        let call = self.queue().send_call(target.replying(), request, payload, FenceAction::None)?;
        self.reply_to(call)
    }

    /// Sends a call that has no payload, and waits for its answer.
    fn ask<R: Declaration + Into<Request>>(&mut self, target: Target, request: R) -> Outcome<R::Answer> {
        self.exchange(target, &request.into(), &[])?.into_answer::<R>()
    }

    /// Queues a call that is certain to be accepted. For any other, gets the driver's verdict first.
    fn submit(&mut self, target: Target, request: &Request, payload: &[u8], validity: Validity) -> Outcome {
        let wants_verdict = validity == Validity::Uncertain || process()?.is_launch_blocking;
        if wants_verdict && !self.queue().may_be_held(target) {
            return self.exchange(target, request, payload)?.result;
        }
        // Behind a held stream the reply might never come, so the driver checks the call apart from the stream.
        if validity == Validity::Uncertain && request.properties().has_dry_run() && target.route.writes.is_none() {
            let checked = if request.properties().payload == Payload::Rows { &[] } else { payload };
            self.exchange(target.dry_run(), request, checked)?.result?;
        }
        self.queue().send_call(target, request, payload, FenceAction::None)?;
        Ok(())
    }
}
