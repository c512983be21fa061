//! The host copies of allocations that are back on the card. They are kept so that the next eviction has to copy only
//! what has changed since, which for a model's weights is nothing.

use std::collections::BTreeMap;

use outboard_base::Map;
use outboard_blocks::Digest;

use super::allocations::AllocationId;
use super::swap_store::{HostSlot, SavedContents, SwapStore};

/// The contents that an allocation had when it last left the card.
pub struct KeptCopy {
    /// Where the contents are.
    pub slots: Vec<HostSlot>,
    /// The digest of each of their blocks.
    pub digests: Vec<Digest>,
}

/// The kept copies, and what is known of each allocation's habits.
#[derive(Default)]
pub struct KeptCopies {
    copies: BTreeMap<AllocationId, KeptCopy>,
    /// The digests of the allocations that are off the card.
    digests: Map<AllocationId, Vec<Digest>>,
    /// Whether each allocation had changed when it was last compared with its kept copy.
    had_changed: Map<AllocationId, bool>,
}

impl KeptCopies {
    /// Returns a number by which allocations are sorted, the dearest to evict first.
    pub fn cheapness(&self, id: AllocationId) -> u8 {
        match (self.had_changed.get(&id) == Some(&true), self.copies.contains_key(&id)) {
            (true, false) => 0,
            (true, true) => 1,
            (false, false) => 2,
            (false, true) => 3,
        }
    }

    /// Whether an allocation was found unchanged when it last left the card.
    pub fn was_unchanged(&self, id: AllocationId) -> bool {
        self.had_changed.get(&id) == Some(&false)
    }

    /// Takes the copy of an allocation that is about to leave the card.
    pub fn take(&mut self, id: AllocationId) -> Option<KeptCopy> {
        self.copies.remove(&id)
    }

    /// Notes an allocation that has left the card. `has_changed` is unknown if it had no kept copy.
    pub fn note_departure(&mut self, id: AllocationId, digests: Option<Vec<Digest>>, has_changed: Option<bool>) {
        self.digests.extend(digests.map(|digests| (id, digests)));
        self.had_changed.extend(has_changed.map(|has_changed| (id, has_changed)));
    }

    /// Keeps the slots from which an allocation has come back, if their digests are known.
    pub fn note_return(&mut self, id: AllocationId, slots: Vec<HostSlot>, store: &mut SwapStore) {
        match self.digests.remove(&id) {
            Some(digests) => _ = self.copies.insert(id, KeptCopy { slots, digests }),
            None => store.give_back(SavedContents::InMemory(slots)),
        }
    }

    /// Forgets an allocation that has been freed.
    pub fn forget(&mut self, id: AllocationId, store: &mut SwapStore) {
        self.digests.remove(&id);
        self.had_changed.remove(&id);
        if let Some(copy) = self.copies.remove(&id) {
            store.give_back(SavedContents::InMemory(copy.slots));
        }
    }

    /// Gives up the copy that is least likely to be of use. Returns whether there was one.
    pub fn give_up_one(&mut self, store: &mut SwapStore) -> bool {
        let changing = self.copies.keys().find(|id| self.had_changed.get(id) == Some(&true));
        let Some(&id) = changing.or(self.copies.keys().next()) else { return false };
        if let Some(copy) = self.copies.remove(&id) {
            store.give_back(SavedContents::InMemory(copy.slots));
        }
        true
    }
}
