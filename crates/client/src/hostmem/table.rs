//! The table of one session's mirrors, which the receiver, the sender thread and the pager use without the client's lock.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};
use std::time::Instant;

use outboard_protocol::calls::{BLOCK_LEN, shadow};
use parking_lot::Mutex;

use crate::hostmem::card::mirror::{CardMirror, Shadow};
use crate::hostmem::card::residence::KeepingBudget;
use crate::hostmem::card::writes::{CardPatch, WriteLog};
use crate::process::ids;
use crate::sys::pages::ShadowedPages;
use crate::sys::write_watch::WriteWatch;
use crate::transport::session::Session;

/// The program's memory behind a mirror, with its shadow copies.
pub enum Memory {
    /// The mirror is in the server's host memory.
    Host(ShadowedPages),
    /// The mirror is device memory.
    Card(CardMirror),
}

/// Changes that have left their mirror, and must be sent.
pub enum Patch {
    /// For the host mirror at an address.
    Host(u64, Vec<u8>),
    /// For a card mirror.
    Card(CardPatch),
}

/// The client's end of one mirror.
pub struct Mirror {
    /// The memory.
    pub memory: Memory,
    /// Tells the mirror from an earlier one at its address.
    serial: u64,
    /// Tells which pages need comparing. Without a watch, all do.
    pub watch: Option<WriteWatch>,
}

impl Mirror {
    fn len_bytes(&self) -> usize {
        match &self.memory {
            Memory::Host(memory) => memory.len_bytes(),
            Memory::Card(card) => (card.range.end - card.range.start) as usize,
        }
    }

    fn has_counters(&self) -> bool {
        matches!(&self.memory, Memory::Host(memory) if memory.has_counters())
    }

    fn is_paged(&self) -> bool {
        matches!(&self.memory, Memory::Card(card) if card.paged.is_some())
    }

    /// Returns the host addresses that have to be compared if nothing is known of the program's writes.
    pub fn candidates(&self) -> Vec<Range<u64>> {
        match &self.memory {
            Memory::Host(memory) => vec![memory.range()],
            Memory::Card(card) if card.paged.is_some() => vec![card.range.clone()],
            Memory::Card(card) => card.pages.populated(),
        }
    }

    /// Collects the changes in the highest part of some host addresses that takes only microseconds to compare, and
    /// takes that part off `range`. Returns whether there were any.
    pub fn collect_highest(&mut self, range: &mut Range<u64>, spare: &mut Shadow) -> bool {
        match &mut self.memory {
            Memory::Host(memory) => memory.collect_highest(range),
            Memory::Card(card) => {
                let highest = card.highest_held(range.start / BLOCK_LEN * BLOCK_LEN..range.end);
                range.end = highest.unwrap_or(range.start);
                highest.is_some_and(|address| card.collect(address, spare))
            }
        }
    }

    /// Whether some collected changes have not been taken as a patch.
    pub fn has_unsent(&self) -> bool {
        match &self.memory {
            Memory::Host(memory) => memory.has_unsent(),
            Memory::Card(card) => card.has_unsent(),
        }
    }
}

/// A mirror's place in the order in which changes are collected.
type ReadingOrder = (usize, Reverse<u64>);

/// All mirrors of a session.
///
/// Its lock is taken after the client's, and is never held while sending.
#[derive(Default)]
pub struct MirrorTable {
    /// By device address.
    all: BTreeMap<u64, Mirror>,
    /// The mirrors that may have changes, which are all but the paged ones that hold nothing.
    active: BTreeSet<ReadingOrder>,
    /// The size of all mirrors that are not paged.
    unpaged_bytes: usize,
    /// How many mirrors send their counters last.
    with_counters: usize,
    /// The writes to card mirrors.
    pub log: WriteLog,
    /// How long blocks of paged mirrors may be kept.
    pub budget: KeepingBudget,
    /// Since when the time of waiting for fetches has not been added to the budget.
    fetch_start: Option<Instant>,
    /// Whether kernels are running, which may be polling a mirror.
    pub is_gpu_busy: bool,
    /// Whether the sender thread is refreshing the mirrors.
    pub is_refreshing: bool,
}

impl MirrorTable {
    /// Adds a mirror at a device address.
    pub fn insert(&mut self, address: u64, memory: Memory, watch: Option<WriteWatch>) {
        let mirror = Mirror { memory, serial: ids::new_number(), watch };
        if !mirror.is_paged() {
            self.unpaged_bytes += mirror.len_bytes();
        }
        self.with_counters += usize::from(mirror.has_counters());
        self.active.insert(shadow::reading_order(address, mirror.len_bytes()));
        self.all.insert(address, mirror);
    }

    /// Removes the mirror at a device address, and returns whether there was one.
    pub fn remove(&mut self, address: u64) -> bool {
        let Some(mirror) = self.all.remove(&address) else { return false };
        if !mirror.is_paged() {
            self.unpaged_bytes -= mirror.len_bytes();
        }
        self.with_counters -= usize::from(mirror.has_counters());
        self.active.remove(&shadow::reading_order(address, mirror.len_bytes()));
        true
    }

    /// Removes the mirrors that begin in a range of device addresses.
    pub fn remove_all_in(&mut self, range: Range<u64>) {
        for address in Vec::from_iter(self.all.range(range).map(|(address, _)| *address)) {
            self.remove(address);
        }
    }

    /// Whether a mirror has counters, for whose next step a kernel may be waiting.
    pub fn has_counters(&self) -> bool {
        self.with_counters > 0
    }

    /// Returns the mirror at a device address.
    pub fn at(&mut self, address: u64) -> Option<&mut Mirror> {
        self.all.get_mut(&address)
    }

    /// Returns a mirror, if it still exists.
    pub fn get(&mut self, mirror: &MirrorRef) -> Option<&mut Mirror> {
        self.at(mirror.address).filter(|found| found.serial == mirror.serial)
    }

    /// Returns a mirror, if it still exists and is a card mirror.
    pub fn card_mirror(&mut self, mirror: &MirrorRef) -> Option<&mut CardMirror> {
        match &mut self.get(mirror)?.memory {
            Memory::Card(card) => Some(card),
            Memory::Host(_) => None,
        }
    }

    /// Returns the card mirror that has an address, and the log of writes.
    pub fn find_card_mirror(&mut self, address: u64) -> Option<(&mut CardMirror, &WriteLog)> {
        match &mut self.all.range_mut(..=address).next_back()?.1.memory {
            Memory::Card(card) if card.range.contains(&address) => Some((card, &self.log)),
            _ => None,
        }
    }

    /// Returns all card mirrors.
    pub fn card_mirrors(&mut self) -> impl Iterator<Item = &mut CardMirror> {
        self.all.values_mut().filter_map(|mirror| match &mut mirror.memory {
            Memory::Card(card) => Some(card),
            Memory::Host(_) => None,
        })
    }

    /// Takes a mirror's collected changes at the lowest addresses. See [`CardMirror::take_patch`].
    pub fn take_patch(&mut self, mirror: &MirrorRef, is_exclusive: bool) -> Option<Patch> {
        match &mut self.all.get_mut(&mirror.address).filter(|found| found.serial == mirror.serial)?.memory {
            Memory::Host(memory) => Some(Patch::Host(mirror.address, memory.take_patch()?)),
            Memory::Card(card) => card.take_patch(is_exclusive, &mut self.log).map(Patch::Card),
        }
    }

    /// Whether any mirror may have changes.
    pub fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Returns the size of the mirrors that are not paged.
    pub fn unpaged_bytes(&self) -> usize {
        self.unpaged_bytes
    }

    /// Returns how much the paged mirrors hold.
    pub fn paged_bytes(&self) -> u64 {
        let held_bytes = |(_, Reverse(address)): &ReadingOrder| match &self.all.get(address)?.memory {
            Memory::Card(card) if card.paged.is_some() => Some(card.held_bytes()),
            _ => None,
        };
        self.active.iter().filter_map(held_bytes).sum()
    }

    /// Notes that a block has been fetched into the paged mirror that has an address.
    pub fn activate(&mut self, address: u64) {
        if let Some((start, mirror)) = self.all.range(..=address).next_back() {
            self.active.insert(shadow::reading_order(*start, mirror.len_bytes()));
            let is_waiting = matches!(&mirror.memory, Memory::Card(card) if card.has_requested());
            let now = Instant::now();
            if let Some(start) = self.fetch_start.take_if(|_| !is_waiting) {
                self.budget.earn(now - start);
            }
        }
    }

    /// Leaves a mirror out of later passes, if it is paged and holds nothing.
    pub fn deactivate_if_empty(&mut self, mirror: &MirrorRef) {
        if self.card_mirror(mirror).is_some_and(|card| card.held_bytes() == 0) {
            self.active.remove(&shadow::reading_order(mirror.address, mirror.len_bytes));
        }
    }

    /// Notes that blocks have been asked for.
    pub fn note_fetch_start(&mut self) {
        self.fetch_start.get_or_insert_with(Instant::now);
    }

    /// Returns the watches of all mirrors.
    pub fn watches(&mut self) -> impl Iterator<Item = &mut WriteWatch> {
        self.all.values_mut().filter_map(|mirror| mirror.watch.as_mut())
    }
}

/// A session, with its table of mirrors.
#[derive(Clone, Copy)]
pub struct SessionMirrors {
    /// The session.
    pub session: &'static Session,
    /// The table.
    pub table: &'static Mutex<MirrorTable>,
}

impl SessionMirrors {
    /// Names the mirror at a device address.
    pub fn at(self, address: u64) -> Option<MirrorRef> {
        self.name(&self.table.lock(), address)
    }

    /// Names the next mirror that may have changes, in the order in which changes are collected.
    pub fn next_after(self, last: Option<&MirrorRef>) -> Option<MirrorRef> {
        let table = self.table.lock();
        let start =
            last.map_or(Bound::Unbounded, |last| Bound::Excluded(shadow::reading_order(last.address, last.len_bytes)));
        let (_, Reverse(address)) = table.active.range((start, Bound::Unbounded)).next()?;
        self.name(&table, *address)
    }

    fn name(self, table: &MirrorTable, address: u64) -> Option<MirrorRef> {
        let mirror = table.all.get(&address)?;
        Some(MirrorRef {
            mirrors: self,
            address,
            serial: mirror.serial,
            len_bytes: mirror.len_bytes(),
            is_paged: mirror.is_paged(),
            is_watched: mirror.watch.is_some(),
        })
    }
}

/// What collecting has found in a mirror.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Found {
    /// The mirror's watch named no page.
    Untouched,
    /// Pages were compared, and held nothing new.
    NoChanges,
    /// There are changes.
    Changes,
}

/// Names a mirror while the table is not locked. The program may free the mirror meanwhile.
pub struct MirrorRef {
    /// The mirror's session.
    pub mirrors: SessionMirrors,
    address: u64,
    serial: u64,
    /// The mirror's size.
    pub len_bytes: usize,
    /// Whether the mirror is paged.
    pub is_paged: bool,
    /// Whether the mirror has a watch.
    pub is_watched: bool,
}

impl MirrorRef {
    /// How often the written pages of a mirror are asked for in one pass, before all its pages are compared instead.
    const MAX_WATCH_ROUNDS: usize = 4;

    /// Calls a function with the table locked, if the mirror still exists.
    pub fn with<T>(&self, function: impl FnOnce(&mut Mirror) -> T) -> Option<T> {
        self.mirrors.table.lock().get(self).map(function)
    }

    /// Collects the changes in some ranges of host addresses, which are ascending. Returns whether there were any.
    fn collect_in(&self, ranges: Vec<Range<u64>>) -> bool {
        let mut has_changes = false;
        let mut spare = None;
        let mut compared_from = u64::MAX;
        for mut range in ranges.into_iter().rev() {
            range.end = range.end.min(compared_from);
            while range.start < range.end {
                let Some(found) = self.with(|mirror| mirror.collect_highest(&mut range, &mut spare)) else { break };
                has_changes |= found;
                compared_from = range.end;
            }
        }
        has_changes
    }

    /// Collects all changes.
    ///
    /// A flag may be set, and its data stored, after the watch has named the written pages. So the watch is asked again
    /// until its pages hold nothing new.
    pub fn collect(&self) -> Found {
        let mut found = Found::Untouched;
        for _ in 0..if self.is_watched { MirrorRef::MAX_WATCH_ROUNDS } else { 0 } {
            let written = self.with(|mirror| mirror.watch.as_mut().and_then(WriteWatch::take_written));
            let Some(written) = written.flatten() else { break };
            if written.is_empty() {
                return found;
            }
            if !self.collect_in(written) {
                return found.max(Found::NoChanges);
            }
            found = Found::Changes;
        }
        let has_changes = self.collect_in(self.with(|mirror| mirror.candidates()).unwrap_or_default());
        if has_changes { Found::Changes } else { found.max(Found::NoChanges) }
    }

    /// Notes that all the mirror's collected changes have been sent, so that work may be using it from now on.
    pub fn note_sent(&self) {
        if let Some(card) = self.mirrors.table.lock().card_mirror(self) {
            card.is_new = false;
        }
    }
}
