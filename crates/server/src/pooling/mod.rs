//! What the servers of a pool do with each other: a member's reports, the choice of the head, and the head's work
//! between requests.

mod as_head;
mod as_member;
mod election;
mod founding;
mod moves;
mod rebalancing;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::as_head::{address_of_member, report_own_status, require_head, save_shares};
pub use self::as_member::{JoinError, is_of_pool, is_pool_token, join, require_recent_roster};
pub use self::founding::found;
pub use self::moves::move_session;
use crate::shared::Shared;
use crate::threads;

/// How often a member reports, the head looks at its own GPUs, and a server with a store looks at the lease.
const INTERVAL: Duration = Duration::from_secs(1);

/// Starts the threads that play this server's part in its pool. Unless it `rebalances`, a head moves nothing. A server
/// that `has_founded` a pool in etcd is its head when this returns.
pub fn start(shared: &Arc<Shared>, rebalances: bool, has_founded: bool) -> io::Result<()> {
    if shared.membership.lock().as_ref().is_some_and(|membership| membership.store.is_some()) {
        let mut candidacy = election::Candidacy::default();
        if has_founded {
            candidacy.step(shared);
        }
        let for_thread = shared.clone();
        threads::spawn("election", move || repeat(|| candidacy.step(&for_thread)))?;
    }
    let for_thread = shared.clone();
    threads::spawn("pool", move || play_part(&for_thread))?;
    if !rebalances {
        return Ok(());
    }
    let for_thread = shared.clone();
    threads::spawn("rebalancing", move || repeat(|| rebalancing::step(&for_thread)))
}

fn repeat(mut step: impl FnMut()) {
    loop {
        step();
        std::thread::sleep(INTERVAL);
    }
}

/// Acts as the head or as a member, whichever the server is. A member that is removed is the head of a pool of one.
fn play_part(shared: &Shared) {
    let mut reporter = as_member::Reporter::default();
    let mut shares_saved = Instant::now();
    repeat(|| {
        if election::is_elected(shared) {
            reporter.follow_own_roster(shared);
        }
        match require_head(shared) {
            Ok(()) => as_head::look_at_servers(shared, &mut shares_saved),
            Err(_) => reporter.report(shared),
        }
    });
}
