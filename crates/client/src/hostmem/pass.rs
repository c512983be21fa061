//! One pass over a session's mirrors, which finds the program's changes and sends them.
//!
//! All changes are collected before any is sent, and they are sent in the reverse of the order in which they were read.
//! That makes data arrive before its flag.

use std::time::{Duration, Instant};

use outboard_protocol::calls::PatchRound;
use outboard_protocol::calls::polling::Pass;

use crate::errors::Outcome;
use crate::hostmem::card::eviction::{self, IfChanged, Keep};
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::stored_pointers::{self, Moment};
use crate::hostmem::table::{Found, MirrorRef, SessionMirrors};
use crate::sys::{os, page_file, write_watch};

/// Up to this much of paged memory is kept whatever has become of it before, for as long as the budget lasts.
pub const FEW_PAGED_BYTES: u64 = 256 << 10;

/// Why a pass is made.
#[derive(Clone, Copy)]
pub enum Occasion {
    /// Work is about to be queued, and the caller holds the client's lock.
    InCall {
        /// Whether the session has no unfinished work.
        is_exclusive: bool,
    },
    /// Work waits in the worker for this round.
    Round(PatchRound),
    /// Work that is running, or that a host function has held back, may be waiting for the program.
    Running(Pass),
}

/// A way to get at the client's lock for one step of a pass.
pub trait LockAccess<L> {
    /// Runs a step with the lock held.
    fn with<T>(&mut self, step: impl FnOnce(&mut L) -> Outcome<T>) -> Outcome<T>;
}

/// The caller holds the lock throughout.
pub struct Held<'a, L>(pub &'a mut L);

impl<L> LockAccess<L> for Held<'_, L> {
    fn with<T>(&mut self, step: impl FnOnce(&mut L) -> Outcome<T>) -> Outcome<T> {
        step(self.0)
    }
}

/// The lock is taken for each step, so that the program's calls go on in between.
pub struct Free;

impl<L: HasHostMemory> LockAccess<L> for Free {
    fn with<T>(&mut self, step: impl FnOnce(&mut L) -> Outcome<T>) -> Outcome<T> {
        step(&mut L::acquire()?)
    }
}

impl Occasion {
    /// Whether the client knows all that the GPU has written, and no work can run until this pass is over.
    fn is_exclusive(self, lock: &mut impl HasHostMemory, mirrors: SessionMirrors) -> bool {
        match self {
            Occasion::InCall { is_exclusive } => is_exclusive,
            Occasion::Round(round) => lock.host().of(mirrors.session).exclusive_round == Some(round),
            Occasion::Running(_) => false,
        }
    }

    fn moment(self) -> Moment {
        if let Occasion::InCall { .. } = self { Moment::AtCall } else { Moment::Later }
    }
}

/// Makes a pass. A collected change stays in its mirror until it is sent, under the client's lock.
pub fn run<L: HasHostMemory>(access: &mut impl LockAccess<L>, mirrors: SessionMirrors, occasion: Occasion) -> Outcome {
    send_changes(access, mirrors, occasion)?.finish(access)
}

/// The end of a pass, which gives up unchanged blocks. No work has to wait for that.
#[derive(Default)]
#[must_use]
pub struct Rest(Option<PagedMirrors>);

struct PagedMirrors {
    all: Vec<MirrorRef>,
    keep: Option<Keep>,
    /// What keeping their blocks has cost this pass.
    compared_for: Duration,
    occasion: Occasion,
}

impl Rest {
    /// Ends the pass.
    #[inline]
    pub fn finish<L: HasHostMemory>(self, access: &mut impl LockAccess<L>) -> Outcome {
        let Some(PagedMirrors { all, keep, mut compared_for, occasion }) = self.0 else { return Ok(()) };
        for mirror in &all {
            evict(access, mirror, keep, IfChanged::Stay, occasion)?;
            let mut table = mirror.mirrors.table.lock();
            table.deactivate_if_empty(mirror);
            if !matches!(occasion, Occasion::Running(_)) {
                table.budget.spend(std::mem::take(&mut compared_for));
            }
        }
        Ok(())
    }
}

/// Makes a pass up to the point at which all changes have been sent.
pub fn send_changes<L: HasHostMemory>(
    access: &mut impl LockAccess<L>,
    mirrors: SessionMirrors,
    occasion: Occasion,
) -> Outcome<Rest> {
    let pass = if let Occasion::Running(pass) = occasion { pass } else { Pass::All };
    let mut visited = Vec::<MirrorRef>::new();
    let mut has_changes = false;
    let mut has_seen_watch = false;
    let mut has_touched_watch = false;
    // What is kept is decided at the first paged mirror, with the time from which keeping is paid for.
    let mut keeping = None;
    let mut outcome = Ok(());
    while let Some(mirror) = mirrors.next_after(visited.last()) {
        if pass.ends_before(mirror.len_bytes, has_changes) {
            return Ok(Rest::default());
        }
        if mirror.is_watched && !std::mem::replace(&mut has_seen_watch, true) {
            distrust_watches_if_swapped(mirrors);
        }
        if mirror.is_paged {
            let (keep, _) = *keeping.get_or_insert_with(|| (choose_kept(mirrors, occasion), Instant::now()));
            // A few blocks are compared in place, which holds the work up for less time than moving them.
            let keep = keep.filter(|_| !matches!(occasion, Occasion::InCall { .. }));
            outcome = outcome.and(evict(access, &mirror, keep, IfChanged::Send, occasion));
        }
        let found = mirror.collect();
        has_changes |= found == Found::Changes;
        has_touched_watch |= mirror.is_watched && found != Found::Untouched;
        visited.push(mirror);
    }
    // A page counts as touched when it is handed to a device, which may write it much later.
    if has_touched_watch && write_watch::devices_may_write() {
        mirrors.table.lock().watches().for_each(|watch| watch.distrust());
    }

    for mirror in visited.iter().rev() {
        while mirror.with(|mirror| mirror.has_unsent()) == Some(true) {
            // A patch that has left its mirror is sent even if it holds a pointer that is refused, and so are the others.
            let sent = access.with(|lock| {
                let is_exclusive = occasion.is_exclusive(lock, mirrors);
                let patch = mirrors.table.lock().take_patch(mirror, is_exclusive);
                Ok(patch.map_or(Ok(()), |patch| stored_pointers::send_patch(lock, mirrors, patch, occasion.moment())))
            });
            outcome = outcome.and(sent?);
        }
        mirror.note_sent();
    }

    outcome?;
    visited.retain(|mirror| mirror.is_paged);
    Ok(Rest(keeping.map(|(keep, start)| PagedMirrors { all: visited, keep, compared_for: start.elapsed(), occasion })))
}

/// Returns which held blocks stay, or `None` if all do.
fn choose_kept(mirrors: SessionMirrors, occasion: Occasion) -> Option<Keep> {
    if matches!(occasion, Occasion::Running(_)) || os::is_traced() {
        return None;
    }
    let table = mirrors.table.lock();
    match table.budget.allows_keeping() {
        false => Some(Keep::Nothing),
        true if table.paged_bytes() <= FEW_PAGED_BYTES => None,
        true => Some(Keep::Worthwhile),
    }
}

/// Gives up a paged mirror's blocks, from its end. With [`IfChanged::Send`], it goes on only while that is safe.
///
/// A new mirror is given up whatever `keep` says, which saves making shadow copies of all that the program has put there.
fn evict<L: HasHostMemory>(
    access: &mut impl LockAccess<L>,
    mirror: &MirrorRef,
    keep: Option<Keep>,
    if_changed: IfChanged,
    occasion: Occasion,
) -> Outcome {
    let mut below = Some(u64::MAX);
    while let Some(end) = below {
        below = access.with(|lock| {
            let is_new = mirror.mirrors.table.lock().card_mirror(mirror).is_some_and(|card| card.is_new);
            let is_safe = if_changed == IfChanged::Stay || occasion.is_exclusive(lock, mirror.mirrors);
            let keep = if is_new { Some(Keep::Nothing) } else { keep.filter(|_| is_safe) };
            let Some(keep) = keep else { return Ok(None) };
            eviction::evict_next(lock, mirror, end, keep, if_changed, occasion.moment())
        })?;
    }
    Ok(())
}

fn distrust_watches_if_swapped(mirrors: SessionMirrors) {
    let any_is_blind = mirrors.table.lock().watches().any(|watch| watch.is_blind_to_swapping());
    if any_is_blind {
        let count = page_file::reclaim_count();
        let mut table = mirrors.table.lock();
        table.watches().filter(|watch| watch.is_blind_to_swapping()).for_each(|watch| watch.note_reclaim(count));
    }
}
