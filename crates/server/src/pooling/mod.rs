//! What the servers of a pool do with each other: a member's reports, and the head's work between requests.

mod as_head;
mod as_member;
mod moves;
mod rebalancing;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use self::as_head::{address_of_member, report_own_status, require_head, save_shares};
pub use self::as_member::{JoinError, has_pool_token_as_member, is_pool_token, join, require_recent_roster};
pub use self::moves::move_session;
use crate::shared::Shared;
use crate::threads;

/// How often a member reports, and the head looks at its own GPUs.
const INTERVAL: Duration = Duration::from_secs(1);

/// Starts the threads that play this server's part in its pool. Unless it `rebalances`, a head moves nothing.
pub fn start(shared: &Arc<Shared>, rebalances: bool) -> io::Result<()> {
    let for_thread = shared.clone();
    threads::spawn("pool", move || {
        // A member that is removed goes on as the head of a pool of one.
        as_member::report_until_removed(&for_thread, INTERVAL);
        as_head::keep_watch(&for_thread, INTERVAL);
    })?;
    if !rebalances {
        return Ok(());
    }
    let for_thread = shared.clone();
    threads::spawn("rebalancing", move || rebalancing::run(&for_thread, INTERVAL))
}
