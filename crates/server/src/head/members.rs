//! The members of the head's pool. Each change is stored before it takes effect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_protocol::control::pool::{Peer, SignedRoster};
use outboard_queue::{ServerId, Shares};

use crate::membership::{MemberRecord, PoolKey, Records, RecordsError, Roster};
use crate::state_dir::StateDir;
use crate::tokens::Snapshot;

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

/// The members, and the file that stores them.
pub struct Members {
    state_dir: StateDir,
    /// The records. A server gets them with its first invitation or its first job in the queue.
    records: Option<Records>,
    by_id: BTreeMap<ServerId, Member>,
    /// The latest roster, with the tokens that it was made from.
    roster: Option<(Arc<Snapshot>, Arc<SignedRoster>)>,
}

impl Members {
    /// Reads the records in `state_dir`, if it has any.
    pub(super) fn load(state_dir: &StateDir) -> Result<Members, RecordsError> {
        let mut members = Members { state_dir: state_dir.clone(), records: None, by_id: BTreeMap::new(), roster: None };
        if Records::path(state_dir).exists() {
            members.change(|_| Ok(()))?;
        }
        Ok(members)
    }

    pub(super) fn stored_shares(&self) -> Result<Shares, RecordsError> {
        self.records.as_ref().map_or(Ok(Shares::default()), Records::shares)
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
        self.state_dir.reserve().lend(|| write(records))?;
        let member = |record: MemberRecord| {
            let heard = self.by_id.get(&record.id).and_then(|member| member.heard);
            (record.id, Member { record, heard })
        };
        self.by_id = records.members()?.into_iter().map(member).collect();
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
        let signed = Arc::new(key.sign(&Roster { servers, tokens: tokens.for_whole_pool() }));
        self.roster = Some((tokens, signed.clone()));
        signed
    }
}
