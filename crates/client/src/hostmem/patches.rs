//! Sends the program's stores to the worker's mirrors, in time for the work that may read them.
//!
//! If the mirrors are tiny, the launching thread compares them. Otherwise the sender thread compares them, in rounds,
//! while the launch waits in the worker. A store made after the launch races with the kernel anyway, so a later
//! comparison is as good as one at the call.

use std::ops::Range;
use std::time::Instant;

use outboard_abi::cuda::*;
use outboard_protocol::calls::polling::{Pass, PollSchedule};
use outboard_protocol::calls::{self, PatchRound, Request};

use crate::errors::Outcome;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::pass::{self, FEW_PAGED_BYTES, Free, Held, Occasion, Rest};
use crate::hostmem::stored_pointers::{self, Moment};
use crate::hostmem::table::SessionMirrors;
use crate::ordering::host_writes::NO_ADDRESS;
use crate::queue::stream_ref::{Scope, StreamRef};
use crate::threads::{JobThread, SENDER_THREAD};
use crate::transport::session::{Session, Target};

/// Up to this size together, mirrors are compared by the launching thread. That takes less than a microsecond.
const INLINE_BYTES: usize = 8 << 10;

/// Sees to it that a stream's next work finds the program's stores so far in the mirrors.
pub fn sync_before<L: HasHostMemory>(lock: &mut L, stream: StreamRef) -> Outcome {
    with_synced(lock, stream, |_| Ok(()))
}

/// As [`sync_before`], for work that `send` queues. What that work need not wait for is done afterwards.
#[inline]
pub fn with_synced<L: HasHostMemory>(lock: &mut L, stream: StreamRef, send: impl FnOnce(&mut L) -> Outcome) -> Outcome {
    if stream.is_captured() || lock.host().of(stream.session()).mirror_count == 0 {
        return send(lock);
    }
    let rest = start_sync(lock, stream)?;
    send(lock).and(rest.finish(&mut Held(lock)))
}

fn start_sync<L: HasHostMemory>(lock: &mut L, stream: StreamRef) -> Outcome<Rest> {
    let session = stream.session();
    let mirrors = lock.host().of(session).mirrors;
    let table = mirrors.table.lock();
    let has_active = table.has_active();
    let paged_bytes = table.paged_bytes();
    let is_tiny = table.unpaged_bytes() <= INLINE_BYTES && paged_bytes <= FEW_PAGED_BYTES;
    let has_card_bytes = paged_bytes > 0 || !is_tiny;
    drop(table);
    let is_exclusive = has_card_bytes && lock.queue().find_busy(Scope::Session(session)).is_empty();

    // The changes may point to memory that a download is filling, which must be known before the next check.
    let is_inline = is_tiny || stored_pointers::may_find_download(lock);
    if is_inline {
        // This work will not wait for a round that is under way.
        lock.host().of(session).exclusive_round = None;
    }
    let mut rest = Rest::default();
    if is_inline && has_active {
        rest = pass::send_changes(&mut Held(lock), mirrors, Occasion::InCall { is_exclusive })?;
    }
    if !lock.host().of(session).postponed_pointers.is_empty() {
        let pointers = lock.host().of(session).postponed_pointers.drain().collect();
        stored_pointers::expose_targets(lock, session, pointers, Moment::AtCall)?;
    }
    let downloads = &mut lock.host().of(session).downloads;
    downloads.retain(|download| !download.is_done());
    if !downloads.is_empty() {
        // When the stream reaches the hold, each download that the stream follows has arrived.
        return run_in_stream(lock, stream, &SENDER_THREAD, NO_ADDRESS, || ()).map(|()| rest);
    }
    if is_inline {
        return Ok(rest);
    }
    let own = lock.host().of(session);
    let round = PatchRound(own.last_round.0 + 1);
    if own.awaiting_next_round.is_empty() {
        SENDER_THREAD.post(move || _ = send_round::<L>(session));
    }
    if is_exclusive {
        own.exclusive_round = Some(round);
    }
    if own.awaiting_next_round.insert(stream.id) {
        lock.queue().send(stream.target(), calls::AwaitPatchRound { round })?;
    }
    Ok(rest)
}

/// Waits until the changes that earlier work counts on have been searched for pointers.
///
/// The search may expose memory, and a copy of that memory must then go by way of its mirror.
pub fn finish_rounds<L: HasHostMemory>(lock: &mut L, session: &Session) -> Outcome {
    let own = lock.host().of(session);
    if own.awaiting_next_round.is_empty() && own.finished_round == own.last_round {
        return Ok(());
    }
    await_sender_thread(lock, || Ok(()))
}

/// Has the sender thread run a job after those that it has already, and waits for that with the lock released.
fn await_sender_thread(lock: &mut impl HasHostMemory, job: impl FnOnce() -> Outcome + Send + 'static) -> Outcome {
    let (sender, receiver) = std::sync::mpsc::channel();
    SENDER_THREAD.post(move || _ = sender.send(job()));
    lock.unlocked(|| receiver.recv()).unwrap_or(Err(CUDA_ERROR_UNKNOWN))
}

/// Runs `function` on `thread` when a stream gets here, and holds the stream meanwhile.
///
/// The function may write the host addresses in `written`. The stream goes on once those stores are in the mirrors.
pub fn run_in_stream<L: HasHostMemory>(
    lock: &mut L,
    stream: StreamRef,
    thread: &'static JobThread,
    written: Range<u64>,
    function: impl FnOnce() + Send + 'static,
) -> Outcome {
    let mirrors = lock.host().of(stream.session()).mirrors;
    lock.queue().hold(stream, written, thread, move || {
        function();
        send_after_changes::<L>(mirrors, stream.target(), calls::Release.into());
    })
}

/// Sends a request after the program's stores so far. The caller does not hold the client's lock.
pub fn send_after_changes<L: HasHostMemory>(mirrors: SessionMirrors, target: Target, request: Request) {
    let send = move || L::acquire()?.queue().send(target, request);
    let has_mirrors = mirrors.table.lock().has_active();
    if has_mirrors {
        SENDER_THREAD.post(move || _ = send_changes::<L>(mirrors, Pass::All).and_then(|()| send()));
    } else {
        let _ = send();
    }
}

/// Sends all of the program's stores so far, and waits until they are on their way.
pub fn flush<L: HasHostMemory>(lock: &mut L, session: &Session) -> Outcome {
    let mirrors = lock.host().of(session).mirrors;
    await_sender_thread(lock, move || send_changes::<L>(mirrors, Pass::All))
}

/// Starts or stops to refresh the mirrors, which running kernels may be polling for the program's stores.
pub fn note_gpu_activity<L: HasHostMemory>(mirrors: SessionMirrors, is_busy: bool) {
    let mut table = mirrors.table.lock();
    table.is_gpu_busy = is_busy;
    if is_busy && !table.is_refreshing {
        table.is_refreshing = true;
        let total_bytes = table.unpaged_bytes() + table.paged_bytes() as usize;
        let schedule = PollSchedule::new(Instant::now(), total_bytes);
        SENDER_THREAD.post(move || refresh::<L>(mirrors, schedule));
    }
}

fn refresh<L: HasHostMemory>(mirrors: SessionMirrors, mut schedule: PollSchedule) {
    let start = Instant::now();
    let pass = schedule.pass_at(start);
    let sent = send_changes::<L>(mirrors, pass).and(mirrors.session.check());
    let end = Instant::now();
    let mut table = mirrors.table.lock();
    if table.has_counters() {
        schedule.hurry_for_counters();
    }
    schedule.note_pass(pass, start, end);
    table.is_refreshing = table.is_gpu_busy && sent.is_ok();
    if table.is_refreshing {
        SENDER_THREAD.post_later(schedule.next_due() - end, move || refresh::<L>(mirrors, schedule));
    }
}

fn send_changes<L: HasHostMemory>(mirrors: SessionMirrors, pass: Pass) -> Outcome {
    pass::run::<L>(&mut Free, mirrors, Occasion::Running(pass))
}

fn send_round<L: HasHostMemory>(session: &'static Session) -> Outcome {
    let mut lock = L::acquire()?;
    let own = lock.host().of(session);
    own.last_round.0 += 1;
    own.awaiting_next_round.clear();
    let round = own.last_round;
    let mirrors = own.mirrors;
    drop(lock);
    pass::run::<L>(&mut Free, mirrors, Occasion::Round(round))?;
    let mut lock = L::acquire()?;
    lock.host().of(session).finished_round = round;
    lock.queue().send(session.target(), calls::EndPatchRound { round })?;
    Ok(())
}
