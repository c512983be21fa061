//! The driver's handles behind the client's ids.
//!
//! An object may have owners, and is forgotten with either of them, as the driver destroys it with them. So no handle
//! that is found here is stale.

use std::cell::RefCell;

use outboard_abi::cuda::CUDA_ERROR_OUT_OF_MEMORY;
use outboard_base::{Map, Set};
use outboard_protocol::calls::{AnyId, Kind, ObjectId, TypedId};

use crate::driver::{AnyHandle, CudaResult, Handle, HandleTable};

/// The objects with which an object dies.
#[derive(Clone, Copy, Default)]
pub struct Owners {
    /// The object that it is a part of, such as a node's graph or a stream's context.
    parent: Option<AnyId>,
    /// The context into which a part of some code was loaded.
    context: Option<AnyId>,
}

impl Owners {
    /// The object lives until it is destroyed itself.
    pub const NONE: Owners = Owners { parent: None, context: None };

    /// The object dies with `parent`, if there is one.
    pub fn parent(parent: Option<impl Into<AnyId>>) -> Owners {
        Owners { parent: parent.map(Into::into), context: None }
    }

    /// The object dies with `parent`, and also with `context` if there is one.
    pub fn parent_and_context(parent: impl Into<AnyId>, context: Option<impl Into<AnyId>>) -> Owners {
        Owners { parent: Some(parent.into()), context: context.map(Into::into) }
    }

    fn each(self) -> impl Iterator<Item = AnyId> {
        self.parent.into_iter().chain(self.context)
    }
}

/// Whether the client waits for the call that is being made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// The client waits, so the call can be refused.
    Waits,
    /// The client has gone on, so refusing the call would lose its context.
    HasGoneOn,
}

/// What one call has done with the table. A graph stands for its nodes, and for the graphs inside them.
#[derive(Default)]
pub struct Trace {
    /// The objects that the call has looked up, in that order.
    pub used: Vec<AnyId>,
    /// The objects that the call has made, or that the driver has named in its answer.
    pub named: Vec<AnyId>,
    /// Whether any of `named` is new.
    pub has_created: bool,
    /// How many ids the worker had made up before the call.
    pub made_up_ids: u64,
}

struct Entry {
    handle: AnyHandle,
    owners: Owners,
    /// The objects that die with this one.
    dependents: Set<AnyId>,
}

/// The table of a session's handles, which has a limit on its size.
pub struct Handles {
    entries: Map<AnyId, Entry>,
    /// The latest id for each value of a handle.
    ids: Map<usize, AnyId>,
    /// The session's number in its process, which is part of every id.
    session: usize,
    /// How many ids the worker has made up.
    pub made_up_ids: u64,
    /// The trace of the call that is being made, if that call is journalled.
    trace: RefCell<Option<Trace>>,
    limit: usize,
    caller: Caller,
    /// Whether the limit has refused a call, and the program has not been told why.
    has_unexplained_refusal: bool,
}

impl HandleTable for Handles {
    fn get<O: ObjectId>(&self, id: O) -> CudaResult<Handle<O::Target>> {
        self.add_to_trace(id.into(), |trace, id| trace.used.push(id));
        let entry = self.entries.get(&id.into());
        entry.and_then(|entry| entry.handle.downcast()).ok_or(O::KIND.bad_handle_error())
    }
}

impl Handles {
    /// Makes an empty table with room for `limit` objects.
    pub fn new(limit: usize) -> Handles {
        Handles {
            entries: Map::default(),
            ids: Map::default(),
            session: 0,
            made_up_ids: 0,
            trace: RefCell::default(),
            limit,
            caller: Caller::Waits,
            has_unexplained_refusal: false,
        }
    }

    /// Returns how many objects the session may have.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Sets the session's number in its process.
    pub fn set_session(&mut self, session: usize) {
        self.session = session;
    }

    /// Notes whether the client waits for the call that is about to be made.
    pub fn set_caller(&mut self, caller: Caller) {
        self.caller = caller;
    }

    /// Checks that the session may have one more object. This comes before each call that makes one.
    pub fn check_room(&mut self) -> CudaResult {
        let limit = match self.caller {
            Caller::Waits => self.limit,
            // The client waits for each new object once it has half the limit, so it never passes this margin.
            Caller::HasGoneOn => self.limit + self.limit / 2,
        };
        self.has_unexplained_refusal = self.entries.len() >= limit;
        if self.has_unexplained_refusal { Err(CUDA_ERROR_OUT_OF_MEMORY) } else { Ok(()) }
    }

    /// Checks that the session may have one more object, and that the id which the client chose for it is unused.
    pub fn check_vacant<I: TypedId>(&mut self, id: I) -> CudaResult {
        if self.contains(id) {
            return Err(I::KIND.bad_handle_error());
        }
        self.check_room()
    }

    /// Returns a line for the user if the limit has refused a call since the last time.
    pub fn take_refusal(&mut self) -> Option<String> {
        if !std::mem::take(&mut self.has_unexplained_refusal) {
            return None;
        }
        Some(format!(
            "this process is at the limit of {} handles (serve --max-handles); destroy the events, streams and graphs \
             that it no longer needs",
            self.limit
        ))
    }

    /// Whether an object exists.
    pub fn contains(&self, id: impl Into<AnyId>) -> bool {
        self.entries.contains_key(&id.into())
    }

    /// Returns the ids of all objects of one kind.
    pub fn all<I: TypedId>(&self) -> impl Iterator<Item = I> {
        self.entries.keys().copied().filter_map(I::from_any)
    }

    /// Starts to note what a call does with the table.
    pub fn begin_trace(&mut self) {
        *self.trace.get_mut() = Some(Trace { made_up_ids: self.made_up_ids, ..Trace::default() });
    }

    /// Returns what has been noted since [`Handles::begin_trace`].
    pub fn end_trace(&mut self) -> Trace {
        self.trace.take().unwrap_or_default()
    }

    #[inline]
    fn add_to_trace(&self, id: AnyId, add: impl FnOnce(&mut Trace, AnyId)) {
        let Some(trace) = &mut *self.trace.borrow_mut() else { return };
        let is_in_graph = |id: &AnyId| id.is(Kind::Graph) || id.is(Kind::Node);
        let chain = std::iter::successors(Some(id), |id| self.parent(*id)).take(self.entries.len());
        add(trace, chain.take_while(is_in_graph).last().unwrap_or(id));
    }

    /// Returns the handles of several objects.
    pub fn get_all<O: ObjectId>(&self, ids: &[O]) -> CudaResult<Vec<Handle<O::Target>>> {
        ids.iter().map(|id| self.get(*id)).collect()
    }

    /// Records a new object.
    pub fn insert(&mut self, id: impl Into<AnyId>, handle: impl Into<AnyHandle>, owners: Owners) {
        let id = id.into();
        let handle = handle.into();
        for owner in owners.each() {
            if let Some(owner) = self.entries.get_mut(&owner) {
                owner.dependents.insert(id);
            }
        }
        self.entries.insert(id, Entry { handle, owners, dependents: Set::default() });
        self.ids.insert(handle.address(), id);
        self.add_to_trace(id, |trace, id| {
            trace.named.push(id);
            trace.has_created = true;
        });
    }

    /// Returns the id of the live object of this kind whose handle has the value `address`.
    pub fn id_at<I: TypedId>(&self, address: usize) -> Option<I> {
        I::from_any(*self.ids.get(&address)?)
    }

    /// Returns the id of an object that the driver has named, or `None` for a null handle.
    ///
    /// An object that is new to the table gets an id of the worker's making, and dies with `parent`.
    pub fn identify<O: ObjectId>(&mut self, handle: Handle<O::Target>, parent: Option<AnyId>) -> Option<O> {
        if handle.is_null() {
            return None;
        }
        if let Some(known) = self.id_at::<O>(handle.address()) {
            self.add_to_trace(known.into(), |trace, id| trace.named.push(id));
            return Some(known);
        }
        self.made_up_ids += 1;
        let id = AnyId::found(O::KIND, self.session, self.made_up_ids);
        self.insert(id, handle, Owners::parent(parent));
        O::from_any(id)
    }

    /// Makes an object that had no owner die with `parent` from now on.
    pub fn set_parent(&mut self, id: impl Into<AnyId>, parent: impl Into<AnyId>) {
        let id = id.into();
        let parent = parent.into();
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.owners.parent = Some(parent);
        }
        if let Some(entry) = self.entries.get_mut(&parent) {
            entry.dependents.insert(id);
        }
    }

    /// Returns the object that an object is a part of.
    pub fn parent(&self, id: impl Into<AnyId>) -> Option<AnyId> {
        self.entries.get(&id.into())?.owners.parent
    }

    /// Returns the last in the chain of an object's parents, or the object itself if it has none.
    pub fn outermost_parent(&self, id: impl Into<AnyId>) -> AnyId {
        let id = id.into();
        let chain = std::iter::successors(Some(id), |id| self.parent(*id));
        // A client could make the chain a circle.
        chain.take(self.entries.len()).last().unwrap_or(id)
    }

    /// Forgets an object, and all that die with it.
    pub fn remove(&mut self, id: impl Into<AnyId>) {
        let mut to_remove = vec![id.into()];
        while let Some(id) = to_remove.pop() {
            let Some(entry) = self.entries.remove(&id) else { continue };
            if self.ids.get(&entry.handle.address()) == Some(&id) {
                self.ids.remove(&entry.handle.address());
            }
            for owner in entry.owners.each() {
                if let Some(owner) = self.entries.get_mut(&owner) {
                    owner.dependents.remove(&id);
                }
            }
            to_remove.extend(entry.dependents);
        }
    }
}

#[cfg(test)]
mod tests {
    use outboard_protocol::calls::{GraphId, NodeId};

    use super::*;

    #[test]
    fn nodes_keep_their_ids_and_die_with_their_graph() {
        let mut handles = Handles::new(0);
        let graph: GraphId = handles.identify(Handle::for_test(8), None).unwrap();
        let node: NodeId = handles.identify(Handle::for_test(16), Some(graph.into())).unwrap();
        assert_eq!(handles.identify(Handle::for_test(16), Some(graph.into())), Some(node));
        assert!(handles.get_by_bits::<GraphId>(node.bits()).is_err(), "a node is no graph");
        handles.remove(graph);
        assert!(handles.get(node).is_err() && handles.ids.is_empty());
    }
}
