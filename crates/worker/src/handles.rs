//! The driver's handles behind the client's ids. Only a handle found here is ever given to the driver.

use std::cell::Cell;

use outboard_abi::cuda::CUDA_ERROR_OUT_OF_MEMORY;
use outboard_base::{Map, Set};
use outboard_protocol::calls::{AnyId, Kind, ObjectId};

use crate::id::Id;
use crate::worker::Outcome;

struct Entry {
    raw: usize,
    owners: [Id; 2],
    /// Those that die with this one.
    owned: Set<Id>,
}

#[derive(Default)]
pub struct Handles {
    pub session: usize,
    entries: Map<Id, Entry>,
    ids: Map<usize, Id>,
    found: u64,
    limit: usize,
    /// Whether the limit has refused a call that has not been explained yet.
    pub refused: Cell<bool>,
    /// Whether nobody waits for the call being made, so that refusing it would lose its context.
    pub is_queued_call: bool,
}

impl Handles {
    pub fn with_room_for(limit: usize) -> Handles {
        Handles { limit, ..Handles::default() }
    }

    /// Comes before each call that makes an object.
    pub fn check_room(&self) -> Outcome {
        // Our client waits for each new object once it has half the limit, so it never passes this allowance.
        let allowance = if self.is_queued_call { self.limit / 2 } else { 0 };
        self.refused.set(self.entries.len() >= self.limit + allowance);
        if self.refused.get() { Err(CUDA_ERROR_OUT_OF_MEMORY) } else { Ok(()) }
    }

    pub fn raw(&self, kind: Kind, id: Id) -> Outcome<usize> {
        self.entries.get(&id).filter(|_| id.is(kind)).map(|entry| entry.raw).ok_or(kind.bad_handle_error())
    }

    pub fn get<O: ObjectId>(&self, id: Id) -> Outcome<*mut O::Target> {
        self.raw(O::KIND, id).map(|raw| raw as _)
    }

    pub fn all<O: ObjectId>(&self, ids: &[O]) -> Outcome<Vec<*mut O::Target>> {
        ids.iter().map(|id| self.get::<O>(Id::of(*id))).collect()
    }

    pub fn contains(&self, id: Id) -> bool {
        self.entries.contains_key(&id)
    }

    /// Checks an id that the client made for a new object.
    pub fn vacant(&self, kind: Kind, id: Id) -> Outcome {
        if id.is(kind) && !self.contains(id) { self.check_room() } else { Err(kind.bad_handle_error()) }
    }

    pub fn insert(&mut self, id: Id, raw: usize, owners: [Id; 2]) {
        for owner in owners {
            if let Some(owner) = self.entries.get_mut(&owner) {
                owner.owned.insert(id);
            }
        }
        self.entries.insert(id, Entry { raw, owners, owned: Set::default() });
        self.ids.insert(raw, id);
    }

    pub fn id_of<O: ObjectId>(&self, raw: *mut O::Target) -> Id {
        self.ids.get(&(raw as usize)).copied().filter(|id| id.is(O::KIND)).unwrap_or_default()
    }

    /// The id of an object that the driver has named, made up now if it is new.
    pub fn found<O: ObjectId>(&mut self, raw: *mut O::Target, owner: Id) -> Id {
        if raw.is_null() {
            return Id::NONE;
        }
        self.id_of::<O>(raw).some().unwrap_or_else(|| {
            self.found += 1;
            let id = Id::of(AnyId::found(O::KIND, self.session, self.found));
            self.insert(id, raw as usize, [owner, Id::NONE]);
            id
        })
    }

    /// For an object that had no owner, and dies with `owner` from now on.
    pub fn hand_over(&mut self, id: Id, owner: Id) {
        self.entries.entry(id).and_modify(|entry| entry.owners[0] = owner);
        self.entries.entry(owner).and_modify(|entry| _ = entry.owned.insert(id));
    }

    pub fn owner(&self, id: Id) -> Id {
        self.entries.get(&id).map_or(Id::NONE, |entry| entry.owners[0])
    }

    /// The last in the chain of an object's owners.
    pub fn outermost_owner(&self, id: Id) -> Id {
        let chain = std::iter::successors(Some(id), |id| self.owner(*id).some());
        chain.take(self.entries.len()).last().unwrap_or(id)
    }

    /// Forgets an object and all that it owns.
    pub fn remove(&mut self, id: Id) {
        let mut doomed = vec![id];
        while let Some(id) = doomed.pop() {
            let Some(entry) = self.entries.remove(&id) else { continue };
            if self.ids.get(&entry.raw) == Some(&id) {
                self.ids.remove(&entry.raw);
            }
            for owner in entry.owners {
                if let Some(owner) = self.entries.get_mut(&owner) {
                    owner.owned.remove(&id);
                }
            }
            doomed.extend(entry.owned);
        }
    }
}

#[cfg(test)]
mod tests {
    use outboard_protocol::calls::{GraphId, NodeId};

    use super::*;

    #[test]
    fn nodes_keep_their_ids_and_die_with_their_graph() {
        let mut handles = Handles::default();
        let graph = handles.found::<GraphId>(8 as _, Id::NONE);
        let node = handles.found::<NodeId>(16 as _, graph);
        assert_eq!(handles.found::<NodeId>(16 as _, graph), node);
        assert!(handles.get::<GraphId>(node).is_err(), "a node is no graph");
        handles.remove(graph);
        assert!(handles.get::<NodeId>(node).is_err() && handles.ids.is_empty());
    }
}
