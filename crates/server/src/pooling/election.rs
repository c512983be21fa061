//! Which member is the head of a pool whose records are in etcd: the one whose lease holds the pool's head key.
//!
//! A head stops acting as one before its lease can have run out. Even two heads at once would do no harm, since each
//! server has the last word on its GPUs, and etcd takes only changes to the records as they are.

use std::time::{Duration, Instant};

use crate::etcd::{LeaseId, Revision};
use crate::head::{FromStore, Head};
use crate::membership::{Membership, RecordsError, Store};
use crate::shared::Shared;

/// How long a head may be silent before another takes over.
const LEASE: Duration = Duration::from_secs(10);
/// How long after renewing its lease a server acts as the head.
const TERM: Duration = Duration::from_secs(8);

/// Returns whether this server holds its pool's lease.
pub fn is_elected(shared: &Shared) -> bool {
    shared.head_until.lock().is_some_and(|until| Instant::now() < until)
}

/// One server's part in the choice of the head.
#[derive(Default)]
pub(super) struct Candidacy {
    /// The store of the last step, which keeps its connections.
    store: Option<Store>,
    lease: Option<LeaseId>,
    last_problem: Option<String>,
}

impl Candidacy {
    /// Renews this server's lease, or takes the lease if nobody has it. A head then reads what has changed.
    pub fn step(&mut self, shared: &Shared) {
        let began = Instant::now();
        let membership = shared.membership.lock().clone();
        let outcome = membership.map_or(Ok(false), |membership| self.contend(shared, &membership));
        let problem = outcome.as_ref().err().map(ToString::to_string);
        if let Some(problem) = problem.as_ref().filter(|_| self.last_problem.is_none()) {
            log::warn!("{problem}");
        }
        self.last_problem = problem;
        match outcome {
            Ok(true) => *shared.head_until.lock() = Some(began + TERM),
            Err(_) if is_elected(shared) => {}
            Ok(false) | Err(_) => {
                if shared.head_until.lock().take().is_some() {
                    *shared.head.lock() = Head::none(&shared.state_dir);
                    log::warn!("this server is no longer the pool's head");
                }
            }
        }
    }

    /// Returns whether this server is the head, with the present records and tokens.
    fn contend(&mut self, shared: &Shared, membership: &Membership) -> Result<bool, RecordsError> {
        if self.store.as_ref().map(|store| &store.secret) != membership.roster.store_key.as_ref() {
            self.store = Store::of(membership);
        }
        let (Some(store), Ok(own)) = (&self.store, shared.own_peer()) else { return Ok(false) };
        let holder = store.etcd.get(&store.head_key())?;
        // A key with this server's own fingerprint is from before it was restarted.
        if holder.as_ref().is_some_and(|holder| holder.value != own.fingerprint.as_bytes()) {
            return Ok(false);
        }
        let own_secret_sha256 = membership.secret_sha256();
        let (records, records_revision) = store.records()?;
        let tokens = store.tokens()?;
        if !records.members()?.iter().any(|member| member.secret_sha256 == own_secret_sha256) {
            return Ok(false);
        }
        let held = self.lease.filter(|lease| holder.as_ref().is_some_and(|holder| holder.lease == Some(*lease)));
        let is_holder = match held {
            Some(lease) => store.etcd.renew(lease)?,
            None => {
                self.lease = Some(store.etcd.grant(LEASE)?);
                let known = holder.map_or(Revision::default(), |holder| holder.revision);
                store.etcd.put(&store.head_key(), own.fingerprint.as_bytes(), known, self.lease)?.is_some()
            }
        };
        if !is_holder {
            return Ok(false);
        }
        let read = FromStore { store: store.clone(), own_secret_sha256, records_revision, tokens };
        if shared.head_until.lock().is_some() {
            shared.head.lock().members.follow_store(records, read)?;
        } else {
            *shared.head.lock() = Head::elected(&shared.state_dir, records, read)?;
            log::info!("this server is now the pool's head");
        }
        Ok(true)
    }
}
