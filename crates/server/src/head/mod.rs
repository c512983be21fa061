//! What a server knows as the head of a pool. A server that is no member of another's pool is the head of its own.
//! In a pool whose records are in etcd, the member that holds the lease is the head.
//!
//! A thread that holds the head's lock may take the session table's, and never the other way round.

mod dispatcher;
mod members;

use outboard_queue::{ServerId, Shares};

pub use self::dispatcher::{Dispatcher, Progress, Waiter};
pub use self::members::{FromStore, Members};
use crate::membership::{Records, RecordsError};
use crate::state_dir::StateDir;

/// The head's own number among the pool's servers.
pub const OWN_ID: ServerId = ServerId(0);

/// The head's state.
pub struct Head {
    /// The pool's other servers, and the records on disk.
    pub members: Members,
    /// The queue, and what it depends on.
    pub dispatcher: Dispatcher,
}

impl Head {
    /// Returns the state of a server that is not the head.
    pub fn none(state_dir: &StateDir) -> Head {
        Head { members: Members::none(state_dir), dispatcher: Dispatcher::new(Shares::default()) }
    }

    /// Returns the state of a server that has just become the head, with what it has read from etcd.
    pub fn elected(state_dir: &StateDir, records: Records, read: FromStore) -> Result<Head, RecordsError> {
        let dispatcher = Dispatcher::new(records.shares()?);
        let mut members = Members::none(state_dir);
        members.follow_store(records, read)?;
        Ok(Head { members, dispatcher })
    }

    /// Reads the records in `state_dir`, if it has any.
    pub fn load(state_dir: &StateDir) -> Result<Head, RecordsError> {
        let members = Members::load(state_dir)?;
        let dispatcher = Dispatcher::new(members.stored_shares()?);
        Ok(Head { members, dispatcher })
    }
}
