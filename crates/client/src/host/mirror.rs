//! Keeps the worker's mirrors of host memory in step with the program's stores.
//!
//! A few small mirrors are compared at every launch. The others are compared by the feeder thread, in rounds, while
//! the launch waits in the worker: a store made after the launch races with the kernel anyway, so a later look is as
//! good as one at the call.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use outboard_protocol::calls::shadow::{self, POLLED_BYTES, ShadowCopy};
use outboard_protocol::calls::{Malformed, PatchRound, PinnedPages};

use super::dirty::{self, Watch};
use super::{Reach, Region, Source};
use crate::errors::say_once;
use crate::order::ANYWHERE;
use crate::prelude::*;
use crate::session::Fence;
use crate::stream::Lane;
use crate::threads::FEEDER;

pub const SETTING: &str = "OUTBOARD_HOST_MEMORY";
/// Comparing this much costs less than a microsecond.
const INLINE_BYTES: usize = 8 << 10;
const REFRESH_EVERY: Duration = Duration::from_millis(1);

/// Regions that the GPU cannot reach, counted where the receiver can see them.
static UNREACHED: AtomicIsize = AtomicIsize::new(0);

pub(super) fn note_unreached(more: isize) {
    UNREACHED.fetch_add(more, Relaxed);
}

pub fn explain_fault() {
    if UNREACHED.load(Relaxed) > 0 {
        say_once(format_args!(
            "a kernel used an address that the GPU cannot reach; if that was pinned host memory which it found through a stored pointer, set {SETTING}=all"
        ));
    }
}

struct Mirror {
    twin: ShadowCopy,
    inline: bool,
    /// Tells it from an earlier mirror at its address.
    serial: u64,
    /// Tells which of its pages need comparing. Without one, all do.
    watch: Option<Watch>,
}

/// One session's mirrors, by device address. Locked after the client's lock, and never while sending.
#[derive(Default)]
pub struct Mirrors {
    all: BTreeMap<u64, Mirror>,
    busy: bool,
    refreshing: bool,
}

impl Mirrors {
    /// A patch for a mirror that has gone is dropped.
    pub fn apply(&mut self, address: u64, patch: &[u8]) -> Result<(), Malformed> {
        self.all.get_mut(&address).map_or(Ok(()), |mirror| mirror.twin.apply(patch))
    }
}

/// What the client's lock guards of a session's mirrors.
#[derive(Default)]
pub struct Steps {
    inline: Vec<u64>,
    inline_bytes: usize,
    others: usize,
    /// The last round that the feeder has begun, and whether it has been asked for another.
    begun: u64,
    asked: bool,
    /// Unfinished downloads to memory that has become mirrored since. Their bytes reach the mirror by way of the client.
    downloads: Vec<Ticket>,
}

impl Client {
    /// Starts keeping a region in step. The worker has been told.
    pub(super) fn start_mirror(&mut self, region: &Region) {
        let (session, words, serial) = (region.context.session, region.device_words(), self.new_number());
        let len_bytes = (words.end - words.start) as usize;
        // SAFETY: these are the region's words, which lie in its pages, and the mirror is stopped before the region
        // goes. Atomics allow the program to write them meanwhile.
        let memory = unsafe { std::slice::from_raw_parts((region.address & !7) as *const AtomicU64, len_bytes / 8) };
        let steps = &mut self.host.steps[session.number];
        let inline = steps.inline_bytes + len_bytes <= INLINE_BYTES;
        steps.inline.extend(inline.then_some(words.start));
        if inline {
            steps.inline_bytes += len_bytes
        } else {
            steps.others += 1
        }
        // The program's own pages may be shared with whatever writes them behind this process's back.
        let watch = (region.source != Source::Registered).then(|| Watch::new(region.address, len_bytes)).flatten();
        session.mirrors.lock().all.insert(words.start, Mirror { twin: ShadowCopy::new(memory), inline, serial, watch });
    }

    pub(super) fn stop_mirror(&mut self, session: &Session, address: u64) {
        let Some(mirror) = session.mirrors.lock().all.remove(&address) else { return };
        let steps = &mut self.host.steps[session.number];
        steps.inline.retain(|other| *other != address);
        if mirror.inline { steps.inline_bytes -= mirror.twin.len_bytes() } else { steps.others -= 1 }
    }

    /// If an address is in host memory of this session, lets the GPU reach that memory from now on.
    pub fn reach_address(&mut self, session: &Session, address: u64) -> Outcome {
        let unreached =
            |region: &&Region| region.reach == Reach::None && region.context.session.number == session.number;
        if let Some(mut region) = self.host.find(address).map(|found| found.0).filter(unreached).cloned() {
            let words = region.device_words();
            log::debug!("keeping {} bytes of host memory at {:#x} in step", region.len_bytes, region.address);
            let request =
                calls::Pin { address: words.start, len_bytes: words.end - words.start, pages: PinnedPages::Mirrored };
            // A server that has no room must refuse this call, and not the context's later work. The lock is kept, so
            // that no other thread finds the region half made.
            self.post(region.context.target().replying(), &request.into(), &[], Fence::Plain)?.reply()?.result?;
            let downloads =
                Vec::from_iter(self.order.writers(&region.range()).filter(|it| it.1 != ANYWHERE).map(|it| it.0));
            self.host.steps[session.number].downloads.extend(downloads);
            self.start_mirror(&region);
            region.reach = Reach::Mirrored;
            self.host.regions.insert(region.address, region);
            self.host.reached += 1;
            note_unreached(-1);
        }
        Ok(())
    }

    /// Lets the GPU reach the host memory whose addresses are among a kernel's parameters.
    pub fn reach_params(&mut self, session: &Session, params: &[u8]) -> Outcome {
        if self.host.reached == self.host.regions.len() {
            return Ok(());
        }
        let words = params.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
        words.filter(|word| session.host_range.contains(word)).try_for_each(|word| self.reach_address(session, word))
    }

    fn send_inline_changes(&mut self, session: &'static Session) -> Outcome {
        let mut patch = Vec::new();
        for index in 0..self.host.steps[session.number].inline.len() {
            let address = self.host.steps[session.number].inline[index];
            if let Some(Mirror { twin, .. }) = session.mirrors.lock().all.get_mut(&address) {
                twin.pieces().for_each(|words| twin.diff(words, &mut patch));
            }
            if !patch.is_empty() {
                self.send(session.target(), &calls::PatchMirror { address }.into(), &patch)?;
                patch.clear();
            }
        }
        Ok(())
    }

    /// Sends all of the program's stores so far.
    pub(super) fn flush_mirrors(&mut self, session: &'static Session) -> Outcome {
        let (done, sent) = std::sync::mpsc::channel();
        FEEDER.post(move || _ = done.send(send_changes(session, usize::MAX)));
        self.unlocked(|| sent.recv()).unwrap_or(Err(CUDA_ERROR_UNKNOWN))
    }

    /// Sees that the next work in a stream finds the program's stores so far in the mirrors.
    pub fn step_before(&mut self, lane: Lane) -> Outcome {
        let session = lane.context.session;
        if lane.capture.is_some() {
            return Ok(());
        }
        let downloads = &mut self.host.steps[session.number].downloads;
        downloads.retain(|ticket| !ticket.is_done());
        if !downloads.is_empty() {
            // When the stream gets here, each download that it follows has arrived.
            return self.hold_for(lane, &FEEDER, 0..0, || ());
        }
        self.send_inline_changes(session)?;
        let steps = &mut self.host.steps[session.number];
        if steps.others == 0 {
            return Ok(());
        }
        let step = steps.begun + 1;
        if !std::mem::replace(&mut steps.asked, true) {
            FEEDER.post(move || _ = round(session));
        }
        match std::mem::replace(&mut self.streams.get(lane.id)?.step, step) == step {
            true => Ok(()),
            false => self.send(lane.target(), &calls::AwaitPatchRound { round: PatchRound(step) }.into(), &[]),
        }
    }
}

/// Sends what has changed in mirrors of up to `max_bytes`. Only the feeder calls this, so it may compare without the
/// client's lock: nobody else can find a change gone from a twin before it has been sent.
fn send_changes(session: &'static Session, max_bytes: usize) -> Outcome {
    lock()?.send_inline_changes(session)?;
    let (mut due, mut patch, mut any_watched) = (Vec::new(), Vec::new(), false);
    let mut mirrors = session.mirrors.lock();
    for (&address, mirror) in mirrors.all.iter_mut().filter(|(_, it)| !it.inline && it.twin.len_bytes() <= max_bytes) {
        any_watched |= mirror.watch.is_some();
        let pieces = match mirror.watch.as_mut().and_then(Watch::take_written) {
            Some(written) => {
                written.into_iter().flat_map(|bytes| shadow::pieces_of(bytes.start / 8..bytes.end / 8)).collect()
            }
            None => Vec::from_iter(mirror.twin.pieces()),
        };
        due.push((address, mirror.serial, pieces));
    }
    if any_watched && dirty::devices_may_write() {
        mirrors.all.values_mut().filter_map(|mirror| mirror.watch.as_mut()).for_each(Watch::doubt);
    }
    drop(mirrors);
    for (address, serial, pieces) in due {
        for words in pieces {
            if let Some(mirror) = session.mirrors.lock().all.get_mut(&address).filter(|mirror| mirror.serial == serial)
            {
                mirror.twin.diff(words, &mut patch);
            }
            if !patch.is_empty() {
                let mut client = lock()?;
                if session.mirrors.lock().all.get(&address).is_some_and(|mirror| mirror.serial == serial) {
                    client.send(session.target(), &calls::PatchMirror { address }.into(), &patch)?;
                }
                patch.clear();
            }
        }
    }
    Ok(())
}

fn round(session: &'static Session) -> Outcome {
    let step = {
        let mut client = lock()?;
        let steps = &mut client.host.steps[session.number];
        (steps.begun, steps.asked) = (steps.begun + 1, false);
        steps.begun
    };
    send_changes(session, usize::MAX)?;
    lock()?.send(session.target(), &calls::EndPatchRound { round: PatchRound(step) }.into(), &[])
}

/// Sends the request that lets work go on after a host function, once that function's stores are in the mirrors.
pub fn send_after_changes(target: Target, request: impl FnOnce() -> Request + Send + 'static) {
    let has_mirrors = !target.session.mirrors.lock().all.is_empty();
    let send = move || _ = lock().and_then(|mut client| client.send(target, &request(), &[]));
    match has_mirrors {
        true => FEEDER.post(move || _ = send_changes(target.session, usize::MAX).map(|()| send())),
        false => send(),
    }
}

/// While the GPU is `busy`, kernels may be polling small mirrors for the program's stores.
pub fn refresh_while(session: &'static Session, busy: bool) {
    let mut mirrors = session.mirrors.lock();
    mirrors.busy = busy;
    if busy && !std::mem::replace(&mut mirrors.refreshing, true) {
        FEEDER.post(move || refresh(session));
    }
}

fn refresh(session: &'static Session) {
    let sent = send_changes(session, POLLED_BYTES).and(session.check());
    let mut mirrors = session.mirrors.lock();
    mirrors.refreshing = mirrors.busy && sent.is_ok();
    if mirrors.refreshing {
        FEEDER.post_later(REFRESH_EVERY, move || refresh(session));
    }
}
