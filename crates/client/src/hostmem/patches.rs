//! Sends the program's stores to the worker's mirrors, in time for the work that may read them.
//!
//! A few small mirrors are compared at every launch. The sender thread compares the others, in rounds, while the launch
//! waits in the worker. A store made after the launch races with the kernel anyway, so a later comparison is as good as
//! one at the call.

use std::ops::Range;
use std::time::Duration;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, PatchRound, Request, shadow};

use crate::errors::Outcome;
use crate::hostmem::mirrors::{HasHostMemory, Mirror, MirrorTable, SessionMirrors};
use crate::ordering::host_writes::NO_ADDRESS;
use crate::queue::send::Queue;
use crate::queue::stream_ref::StreamRef;
use crate::sys::write_watch::{self, WriteWatch};
use crate::threads::{JobThread, SENDER_THREAD};
use crate::transport::inbox::FenceAction;
use crate::transport::session::{Session, Target};

/// How often small mirrors are compared while kernels run.
const REFRESH_INTERVAL: Duration = Duration::from_millis(1);

/// Sees to it that a stream's next work finds the program's stores so far in the mirrors.
pub fn sync_before<L: HasHostMemory>(lock: &mut L, stream: StreamRef) -> Outcome {
    if stream.is_captured() {
        return Ok(());
    }
    let session = stream.session();
    let downloads = &mut lock.host().of(session).downloads;
    downloads.retain(|download| !download.is_done());
    if !downloads.is_empty() {
        // When the stream reaches the hold, each download that the stream follows has arrived.
        return run_in_stream(lock, stream, &SENDER_THREAD, NO_ADDRESS, || ());
    }
    send_inline_changes(lock, session)?;
    let own = lock.host().of(session);
    if own.other_mirror_count == 0 {
        return Ok(());
    }
    if own.awaiting_next_round.is_empty() {
        SENDER_THREAD.post(move || _ = send_round::<L>(session));
    }
    let round = PatchRound(own.last_round.0 + 1);
    if own.awaiting_next_round.insert(stream.id) {
        lock.queue().send(stream.target(), calls::AwaitPatchRound { round })?;
    }
    Ok(())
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
        SENDER_THREAD.post(move || _ = send_changes::<L>(mirrors, usize::MAX).and_then(|()| send()));
    } else {
        let _ = send();
    }
}

/// Sends all of the program's stores so far, and waits until they are on their way.
pub fn flush<L: HasHostMemory>(lock: &mut L, session: &Session) -> Outcome {
    let mirrors = lock.host().of(session).mirrors;
    let (sender, receiver) = std::sync::mpsc::channel();
    SENDER_THREAD.post(move || _ = sender.send(send_changes::<L>(mirrors, usize::MAX)));
    lock.unlocked(|| receiver.recv()).unwrap_or(Err(CUDA_ERROR_UNKNOWN))
}

/// Starts or stops to refresh the small mirrors, which running kernels may be polling for the program's stores.
pub fn note_gpu_activity<L: HasHostMemory>(mirrors: SessionMirrors, is_busy: bool) {
    let mut table = mirrors.table.lock();
    table.is_gpu_busy = is_busy;
    if is_busy && !table.is_refreshing {
        table.is_refreshing = true;
        SENDER_THREAD.post(move || refresh::<L>(mirrors));
    }
}

fn refresh<L: HasHostMemory>(mirrors: SessionMirrors) {
    let sent = send_changes::<L>(mirrors, shadow::POLLED_BYTES).and(mirrors.session.check());
    let mut table = mirrors.table.lock();
    table.is_refreshing = table.is_gpu_busy && sent.is_ok();
    if table.is_refreshing {
        SENDER_THREAD.post_later(REFRESH_INTERVAL, move || refresh::<L>(mirrors));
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
    send_changes::<L>(mirrors, usize::MAX)?;
    L::acquire()?.queue().send(session.target(), calls::EndPatchRound { round })?;
    Ok(())
}

fn send_patch(queue: &mut Queue, session: &'static Session, address: u64, patch: &[u8]) -> Outcome {
    queue.send_call(session.target(), &calls::PatchMirror { address }.into(), patch, FenceAction::None)?;
    Ok(())
}

fn send_inline_changes(lock: &mut impl HasHostMemory, session: &'static Session) -> Outcome {
    let mut patch = Vec::new();
    for index in 0..lock.host().of(session).inline_mirrors.len() {
        let own = lock.host().of(session);
        let address = own.inline_mirrors[index];
        if let Some(Mirror { memory, .. }) = own.mirrors.table.lock().all.get_mut(&address) {
            for words in memory.pieces() {
                memory.diff(words, &mut patch);
            }
        }
        if !patch.is_empty() {
            send_patch(lock.queue(), session, address, &patch)?;
            patch.clear();
        }
    }
    Ok(())
}

/// The words of one mirror that may have changed.
struct Suspects {
    address: u64,
    serial: u64,
    pieces: Vec<Range<usize>>,
}

/// Finds what must be compared in the mirrors of up to `max_bytes` that are not inline.
fn find_suspects(table: &mut MirrorTable, max_bytes: usize) -> Vec<Suspects> {
    let mut suspects = Vec::new();
    let mut any_is_watched = false;
    for (&address, mirror) in &mut table.all {
        if mirror.is_inline || mirror.memory.len_bytes() > max_bytes {
            continue;
        }
        any_is_watched |= mirror.watch.is_some();
        let pieces_of = |bytes: Range<usize>| shadow::pieces_of(bytes.start / 8..bytes.end / 8);
        let pieces = match mirror.watch.as_mut().and_then(WriteWatch::take_written) {
            Some(written) => written.into_iter().flat_map(pieces_of).collect(),
            None => mirror.memory.pieces().collect(),
        };
        suspects.push(Suspects { address, serial: mirror.serial, pieces });
    }
    if any_is_watched && write_watch::devices_may_write() {
        for watch in table.all.values_mut().filter_map(|mirror| mirror.watch.as_mut()) {
            watch.distrust();
        }
    }
    suspects
}

/// Sends what has changed in the mirrors of up to `max_bytes`.
///
/// Only the sender thread calls this, so it may compare without the client's lock. No other thread can then find a
/// change gone from a shadow copy before that change has been sent.
fn send_changes<L: HasHostMemory>(SessionMirrors { session, table }: SessionMirrors, max_bytes: usize) -> Outcome {
    send_inline_changes(&mut L::acquire()?, session)?;
    let suspects = find_suspects(&mut table.lock(), max_bytes);
    let mut patch = Vec::new();
    for Suspects { address, serial, pieces } in suspects {
        for words in pieces {
            if let Some(mirror) = table.lock().all.get_mut(&address).filter(|mirror| mirror.serial == serial) {
                mirror.memory.diff(words, &mut patch);
            }
            if patch.is_empty() {
                continue;
            }
            let mut lock = L::acquire()?;
            let still_exists = table.lock().all.get(&address).is_some_and(|mirror| mirror.serial == serial);
            if still_exists {
                send_patch(lock.queue(), session, address, &patch)?;
            }
            patch.clear();
        }
    }
    Ok(())
}
