//! Sends the program's stores to the worker's mirrors, in time for the work that may read them.
//!
//! If the mirrors are tiny, the launching thread compares them. Otherwise the sender thread compares them, in rounds,
//! while the launch waits in the worker. A store made after the launch races with the kernel anyway, so a later
//! comparison is as good as one at the call.

use std::ops::Range;
use std::time::Instant;

use outboard_abi::cuda::*;
use outboard_protocol::calls::polling::{Pass, PollSchedule};
use outboard_protocol::calls::{self, PatchRound, Request, shadow};
use parking_lot::Mutex;

use crate::errors::Outcome;
use crate::hostmem::mirrors::{HasHostMemory, Mirror, MirrorTable, SessionMirrors};
use crate::hostmem::stored_pointers::{self, Moment};
use crate::ordering::host_writes::NO_ADDRESS;
use crate::queue::stream_ref::StreamRef;
use crate::sys::write_watch::{self, WriteWatch};
use crate::threads::{JobThread, SENDER_THREAD};
use crate::transport::session::{Session, Target};

/// Up to this size together, mirrors are compared by the launching thread. That takes less than a microsecond.
const INLINE_BYTES: usize = 8 << 10;
/// How often the written pages of a mirror are asked for in one pass, before all its pages are compared instead.
const MAX_WATCH_ROUNDS: usize = 4;

/// Sees to it that a stream's next work finds the program's stores so far in the mirrors.
pub fn sync_before<L: HasHostMemory>(lock: &mut L, stream: StreamRef) -> Outcome {
    if stream.is_captured() {
        return Ok(());
    }
    let session = stream.session();
    let mirrored_bytes = lock.host().of(session).mirrored_bytes;
    if mirrored_bytes == 0 {
        return Ok(());
    }
    // The changes may point to memory that a download is filling, which must be known before the next check.
    let is_inline = mirrored_bytes <= INLINE_BYTES || stored_pointers::may_find_download(lock);
    if is_inline {
        send_changes_inline(lock, session)?;
    }
    let downloads = &mut lock.host().of(session).downloads;
    downloads.retain(|download| !download.is_done());
    if !downloads.is_empty() {
        // When the stream reaches the hold, each download that the stream follows has arrived.
        return run_in_stream(lock, stream, &SENDER_THREAD, NO_ADDRESS, || ());
    }
    if is_inline {
        return Ok(());
    }
    let own = lock.host().of(session);
    if own.awaiting_next_round.is_empty() {
        SENDER_THREAD.post(move || _ = send_round::<L>(session));
    }
    let round = PatchRound(own.last_round.0 + 1);
    if own.awaiting_next_round.insert(stream.id) {
        lock.queue().send(stream.target(), calls::AwaitPatchRound { round })?;
    }
    Ok(())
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
    let has_mirrors = !mirrors.table.lock().all.is_empty();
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
        let total_bytes = table.all.values().map(|mirror| mirror.memory.len_bytes()).sum();
        let schedule = PollSchedule::new(Instant::now(), total_bytes);
        SENDER_THREAD.post(move || refresh::<L>(mirrors, schedule));
    }
}

fn refresh<L: HasHostMemory>(mirrors: SessionMirrors, mut schedule: PollSchedule) {
    let start = Instant::now();
    let pass = schedule.pass_at(start);
    let sent = send_changes::<L>(mirrors, pass).and(mirrors.session.check());
    let end = Instant::now();
    schedule.note_pass(pass, start, end);
    let mut table = mirrors.table.lock();
    table.is_refreshing = table.is_gpu_busy && sent.is_ok();
    if table.is_refreshing {
        SENDER_THREAD.post_later(schedule.next_due() - end, move || refresh::<L>(mirrors, schedule));
    }
}

fn send_round<L: HasHostMemory>(session: &'static Session) -> Outcome {
    let mut lock = L::acquire()?;
    let own = lock.host().of(session);
    own.last_round.0 += 1;
    own.awaiting_next_round.clear();
    let round = own.last_round;
    let mirrors = own.mirrors;
    drop(lock);
    send_changes::<L>(mirrors, Pass::All)?;
    let mut lock = L::acquire()?;
    lock.host().of(session).finished_round = round;
    lock.queue().send(session.target(), calls::EndPatchRound { round })?;
    Ok(())
}

/// Sends all changes without releasing the client's lock.
fn send_changes_inline(lock: &mut impl HasHostMemory, session: &'static Session) -> Outcome {
    let mut table = lock.host().of(session).mirrors.table.lock();
    let mut mirrors = table.in_reading_order();
    for (_, mirror) in &mut mirrors {
        mirror.memory.collect_all();
    }
    let mut patches = Vec::new();
    for (address, mirror) in mirrors.into_iter().rev() {
        while let Some(patch) = mirror.memory.take_patch() {
            patches.push((address, patch));
        }
    }
    drop(table);
    // The patches have left their mirrors, so all are sent even if one holds a pointer that is refused.
    let mut outcome = Ok(());
    for (address, patch) in patches {
        outcome = outcome.and(stored_pointers::send_patch(lock, session, address, &patch, Moment::AtCall));
    }
    outcome
}

/// Names a mirror while the table is not locked. The program may free the mirror meanwhile.
struct MirrorRef {
    table: &'static Mutex<MirrorTable>,
    address: u64,
    serial: u64,
    len_bytes: usize,
}

impl MirrorRef {
    /// Calls a function with the table locked, if the mirror still exists.
    fn with<T>(&self, function: impl FnOnce(&mut Mirror) -> T) -> Option<T> {
        self.table.lock().all.get_mut(&self.address).filter(|mirror| mirror.serial == self.serial).map(function)
    }

    /// Collects the changes in some ranges of bytes, which are in ascending order. Returns whether there were any.
    fn collect_in(&self, ranges: &[Range<usize>]) -> bool {
        let mut has_changes = false;
        for words in ranges.iter().rev().flat_map(|bytes| shadow::pieces_of(bytes.start / 8..bytes.end / 8)) {
            has_changes |= self.with(|mirror| mirror.memory.collect(words)) == Some(true);
        }
        has_changes
    }

    /// Collects all changes, and returns whether there were any.
    ///
    /// A flag may be set, and its data stored, after the watch has named the written pages. So the watch is asked again
    /// until its pages hold nothing new.
    fn collect(&self) -> bool {
        let mut has_changes = false;
        for _ in 0..MAX_WATCH_ROUNDS {
            let written = self.with(|mirror| mirror.watch.as_mut().and_then(WriteWatch::take_written));
            let Some(written) = written.flatten() else { break };
            if !self.collect_in(&written) {
                return has_changes;
            }
            has_changes = true;
        }
        let whole = 0..self.len_bytes;
        self.collect_in(&[whole]) || has_changes
    }
}

/// Sends the changes that a pass finds, in the order that lets data arrive before its flag.
///
/// The comparing needs no lock of the client's. A collected change stays in its mirror until it is sent, under that
/// lock.
fn send_changes<L: HasHostMemory>(SessionMirrors { session, table }: SessionMirrors, pass: Pass) -> Outcome {
    let mut mirrors = Vec::new();
    for (address, mirror) in table.lock().in_reading_order() {
        mirrors.push(MirrorRef { table, address, serial: mirror.serial, len_bytes: mirror.memory.len_bytes() });
    }
    let mut has_changes = false;
    for mirror in &mirrors {
        if pass.ends_before(mirror.len_bytes, has_changes) {
            return Ok(());
        }
        has_changes |= mirror.collect();
    }
    distrust_watches_if_devices_write(table);

    for mirror in mirrors.iter().rev() {
        while mirror.with(|mirror| mirror.memory.has_unsent()) == Some(true) {
            let mut lock = L::acquire()?;
            if let Some(patch) = mirror.with(|mirror| mirror.memory.take_patch()).flatten() {
                stored_pointers::send_patch(&mut lock, session, mirror.address, &patch, Moment::Later)?;
            }
        }
    }
    Ok(())
}

/// Has the next pass compare all pages, if a device may be writing to some of them unseen.
fn distrust_watches_if_devices_write(table: &Mutex<MirrorTable>) {
    let any_is_watched = table.lock().all.values().any(|mirror| mirror.watch.is_some());
    if any_is_watched && write_watch::devices_may_write() {
        for watch in table.lock().all.values_mut().filter_map(|mirror| mirror.watch.as_mut()) {
            watch.distrust();
        }
    }
}
