//! What a server knows as the head of a pool. A server that is no member of another's pool is the head of its own.
//!
//! A thread that holds the head's lock may take the session table's, and never the other way round.

mod dispatcher;
mod members;

use outboard_queue::ServerId;

pub use self::dispatcher::{Dispatcher, Progress, Waiter};
pub use self::members::Members;
use crate::membership::RecordsError;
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
    /// Reads the records in `state_dir`, if it has any.
    pub fn load(state_dir: &StateDir) -> Result<Head, RecordsError> {
        let members = Members::load(state_dir)?;
        let dispatcher = Dispatcher::new(members.stored_shares()?);
        Ok(Head { members, dispatcher })
    }
}
