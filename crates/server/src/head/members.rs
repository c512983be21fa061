//! The members of the head's pool. Each change is stored before it takes effect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_protocol::control::pool::{Peer, SignedRoster};
use outboard_queue::{ServerId, Shares};

use crate::etcd::Revision;
use crate::membership::{MemberRecord, PoolKey, Records, RecordsError, Roster, Store};
use crate::state_dir::StateDir;
use crate::tokens::{Entry, Snapshot};

/// How long a member may be silent before it counts as unreachable.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// One member.
pub struct Member {
    /// What is stored of the member.
    pub record: MemberRecord,
    /// When the member last reported, if it has since this server started.
    pub heard: Option<Instant>,
}

impl Member {
    /// Returns whether the member has lately reported.
    pub fn is_reachable(&self) -> bool {
        self.heard.is_some_and(|heard| heard.elapsed() < SILENCE_LIMIT)
    }
}

/// What a head has read of a pool whose records are in etcd.
pub struct FromStore {
    /// The pool's keys in etcd.
    pub store: Store,
    /// The hash of the head's own secret. The records list the head among the members.
    pub own_secret_sha256: String,
    /// The revision of the records.
    pub records_revision: Revision,
    /// The pool's tokens, with their revision.
    pub tokens: (Vec<Entry>, Revision),
}

/// The members, and the records that store them.
pub struct Members {
    state_dir: StateDir,
    /// The records. A server gets them with its first invitation or its first job in the queue.
    records: Option<Records>,
    from_store: Option<FromStore>,
    by_id: BTreeMap<ServerId, Member>,
    /// The latest roster, with the tokens that it was made from.
    roster: Option<(Arc<Snapshot>, Arc<SignedRoster>)>,
}

impl Members {
    /// Returns no members, as a server has while another is the head.
    pub(super) fn none(state_dir: &StateDir) -> Members {
        Members { state_dir: state_dir.clone(), records: None, from_store: None, by_id: BTreeMap::new(), roster: None }
    }

    /// Takes in what has been read from etcd, unless a later change has overtaken it.
    pub fn follow_store(&mut self, records: Records, mut read: FromStore) -> Result<(), RecordsError> {
        if let Some(known) = &self.from_store
            && known.records_revision >= read.records_revision
        {
            if known.tokens.1 != read.tokens.1 {
                read.records_revision = known.records_revision;
                self.from_store = Some(read);
                self.roster = None;
            }
            return Ok(());
        }
        self.from_store = Some(read);
        self.records = Some(records);
        self.read_members()
    }

    /// Reads the records in `state_dir`, if it has any.
    pub(super) fn load(state_dir: &StateDir) -> Result<Members, RecordsError> {
        let mut members = Members::none(state_dir);
        if Records::path(state_dir).exists() {
            members.change(|_| Ok(()))?;
        }
        Ok(members)
    }

    pub(super) fn stored_shares(&self) -> Result<Shares, RecordsError> {
        self.records.as_ref().map_or(Ok(Shares::default()), Records::shares)
    }

    /// Returns whether the members and the tokens have been read from etcd.
    pub fn is_from_store(&self) -> bool {
        self.from_store.is_some()
    }

    /// Returns the records, if the server has any.
    pub fn records(&self) -> Option<&Records> {
        self.records.as_ref()
    }

    /// Lets `write` change the records, also on a full disk, and then reads the members from them.
    pub fn change(&mut self, write: impl FnOnce(&Records) -> Result<(), RecordsError>) -> Result<(), RecordsError> {
        let records = match &mut self.records {
            Some(records) => records,
            none => none.insert(Records::open(&Records::path(&self.state_dir))?),
        };
        match &mut self.from_store {
            Some(from_store) => {
                let draft = Records::in_memory(&records.rows()?)?;
                write(&draft)?;
                from_store.records_revision = from_store.store.put_records(&draft, from_store.records_revision)?;
                *records = draft;
            }
            None => self.state_dir.reserve().lend(|| write(records))?,
        }
        self.read_members()
    }

    fn read_members(&mut self) -> Result<(), RecordsError> {
        let mut stored = self.records.as_ref().map_or(Ok(Vec::new()), Records::members)?;
        if let Some(from_store) = &self.from_store {
            stored.retain(|record| record.secret_sha256 != from_store.own_secret_sha256);
        }
        let member = |record: MemberRecord| {
            let heard = self.by_id.get(&record.id).and_then(|member| member.heard);
            (record.id, Member { record, heard })
        };
        self.by_id = stored.into_iter().map(member).collect();
        self.roster = None;
        Ok(())
    }

    /// Returns the members, in the order in which they joined.
    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.by_id.values()
    }

    /// Returns one member.
    pub fn get(&self, id: ServerId) -> Option<&Member> {
        self.by_id.get(&id)
    }

    /// Notes that a member has reported.
    pub fn note_heard(&mut self, id: ServerId) {
        if let Some(member) = self.by_id.get_mut(&id) {
            member.heard = Some(Instant::now());
        }
    }

    /// Returns the roster for the present members and `tokens`. `own` is the way to the head.
    pub fn roster(&mut self, key: &PoolKey, own: Peer, tokens: Arc<Snapshot>) -> Arc<SignedRoster> {
        if let Some((known, signed)) = &self.roster
            && Arc::ptr_eq(known, &tokens)
        {
            return signed.clone();
        }
        let servers = [own].into_iter().chain(self.iter().map(|member| member.record.peer.clone())).collect();
        let roster = match &self.from_store {
            Some(read) => Roster { servers, tokens: read.tokens.0.clone(), store_key: Some(read.store.secret.clone()) },
            None => Roster { servers, tokens: tokens.for_whole_pool(), store_key: None },
        };
        let signed = Arc::new(key.sign(&roster));
        self.roster = Some((tokens, signed.clone()));
        signed
    }
}
