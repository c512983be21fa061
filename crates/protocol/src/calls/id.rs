//! Names for driver objects. The client makes them up, so creating an object costs no round trip.

use serde::{Deserialize, Serialize};

/// The numbers are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Context = 1,
    Stream = 2,
    Event = 3,
    /// A module or a library.
    Code = 4,
    Kernel = 5,
    Function = 6,
    Graph = 7,
    GraphExec = 8,
    Node = 9,
    Array = 10,
    Mipmap = 11,
    Memory = 12,
    Pool = 13,
    Linker = 14,
    UserObject = 15,
    ResourceSet = 16,
    GreenContext = 17,
    /// Stands for an ordering rule, not an object.
    Rule = 18,
    TextureRef = 19,
    SurfaceRef = 20,
}

/// From the lowest bit: four zeros, so that it passes for an aligned pointer; the kind (6 bits); the session (6);
/// whether the worker made it (1); a counter. Ids are never reused, so a stale handle is always recognised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(pub u64);

impl Id {
    pub const NONE: Id = Id(0);
    /// Graph launches read this, and calls on an event that a graph names write it.
    pub const GRAPH_EVENTS: Id = Id::new(Kind::Rule, 0, 0);
    pub const MAX_SESSIONS: usize = 64;

    pub const fn new(kind: Kind, session: usize, count: u64) -> Id {
        Id(count << 17 | (session as u64 % 64) << 10 | (kind as u64) << 4)
    }

    /// For an object that the driver made on its own, such as a captured node.
    pub const fn found(kind: Kind, session: usize, count: u64) -> Id {
        Id(Id::new(kind, session, count).0 | 1 << 16)
    }

    pub fn is(self, kind: Kind) -> bool {
        self.0 & 0x3ff == (kind as u64) << 4
    }

    pub fn session(self) -> usize {
        (self.0 >> 10) as usize % 64
    }

    pub fn some(self) -> Option<Id> {
        (self != Id::NONE).then_some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_tells_its_kind_and_session() {
        let id = Id::new(Kind::Event, 63, 1 << 40);
        assert!(id.is(Kind::Event) && !id.is(Kind::Stream));
        assert_eq!(id.session(), 63);
        assert_ne!(id, Id::found(Kind::Event, 63, 1 << 40));
        assert!(!Id(id.0 + 1).is(Kind::Event));
    }
}
