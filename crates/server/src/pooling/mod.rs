//! What the servers of a pool do with each other: a member's reports, and the head's work between requests.

mod as_head;
mod as_member;
mod rebalancing;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use self::as_head::{address_of_member, report_own_status, require_head, save_shares};
pub use self::as_member::{JoinError, is_pool_token, join, require_recent_roster};
use crate::config::Launcher;
use crate::shared::Shared;
use crate::threads;

/// How often a member reports, and the head looks at its own GPUs.
const INTERVAL: Duration = Duration::from_secs(1);

/// Starts the threads that play this server's part in its pool. With a `mover`, a head rebalances.
pub fn start(shared: &Arc<Shared>, mover: Option<Launcher>) -> io::Result<()> {
    let for_thread = shared.clone();
    threads::spawn("pool", move || {
        // A member that is removed goes on as the head of a pool of one.
        as_member::report_until_removed(&for_thread, INTERVAL);
        as_head::keep_watch(&for_thread, INTERVAL);
    })?;
    let Some(mover) = mover else { return Ok(()) };
    let for_thread = shared.clone();
    threads::spawn("rebalancing", move || rebalancing::run(&for_thread, &mover, INTERVAL))
}
