//! A handle as the program holds it: an id of any kind, null, or any other value. Requests and notices hold the
//! protocol's typed ids.

use outboard_protocol::calls::{AnyId, Kind, TypedId};

use crate::errors::Outcome;

/// The bits of a handle, which nobody has checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Id(pub u64);

impl Id {
    pub const NONE: Id = Id(0);
    pub const GRAPH_EVENTS: Id = Id(AnyId::GRAPH_EVENTS.bits());

    pub fn new(kind: Kind, session: usize, counter: u64) -> Id {
        Id::of(AnyId::new(kind, session, counter))
    }

    pub fn of(id: impl Into<AnyId>) -> Id {
        Id(id.into().bits())
    }

    pub fn of_optional(id: Option<impl Into<AnyId>>) -> Id {
        id.map_or(Id::NONE, Id::of)
    }

    /// Returns the typed id, or the driver's error for a bad handle of that kind.
    pub fn typed<T: TypedId>(self) -> Outcome<T> {
        T::from_handle(self.0)
    }

    /// As [`Id::typed`], where the handle may be null.
    pub fn typed_optional<T: TypedId>(self) -> Outcome<Option<T>> {
        self.some().map(Id::typed).transpose()
    }

    pub fn any(self) -> Option<AnyId> {
        AnyId::from_bits(self.0)
    }

    pub fn is(self, kind: Kind) -> bool {
        self.any().is_some_and(|id| id.is(kind))
    }

    pub fn session(self) -> usize {
        self.any().map_or(0, AnyId::session)
    }

    pub fn some(self) -> Option<Id> {
        (self != Id::NONE).then_some(self)
    }
}
