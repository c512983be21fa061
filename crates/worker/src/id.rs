//! The key of the worker's tables: an id of any kind, or none. Requests and notices hold the protocol's typed ids.

use outboard_protocol::calls::{AnyId, Kind, TypedId};

use crate::worker::Outcome;

/// The bits of an id of any kind. Zero stands for no object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub u64);

impl Id {
    pub const NONE: Id = Id(0);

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

    pub fn is(self, kind: Kind) -> bool {
        AnyId::from_bits(self.0).is_some_and(|id| id.is(kind))
    }

    pub fn some(self) -> Option<Id> {
        (self != Id::NONE).then_some(self)
    }
}
