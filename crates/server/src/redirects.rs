//! The records of where sessions have gone, by which their clients find them.
//!
//! Storing a record is what decides a move to another server, so it is synced to the disk. The records of a group count
//! only once a further record has been stored under the id of its departure, which decides for all at once.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use outboard_base::files;
use outboard_base::stored::{self, Stored};
use outboard_base::units::wall_clock;
use outboard_link::{Redirect, SessionId};
use outboard_protocol::control::moves::MoveId;
use serde::{Deserialize, Serialize};

use crate::state_dir::StateDir;

/// The folder below the state folder.
const FOLDER: &str = "moved";

/// Where one session has gone.
#[derive(Default, Serialize, Deserialize)]
pub struct RedirectRecord {
    /// The name of the session's tenant.
    pub tenant: String,
    endpoint: String,
    is_tunnelled: bool,
    /// The departure whose record must be there for this one to count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    group: Option<MoveId>,
    /// When the client will have given up, as a time since 1970.
    expires: Duration,
}

impl Stored for RedirectRecord {
    const FORMAT: u32 = 1;
}

impl RedirectRecord {
    /// Returns where the session's client is to dial.
    pub fn redirect(&self) -> Option<Redirect> {
        Some(Redirect { endpoint: self.endpoint.parse().ok()?, is_tunnelled: self.is_tunnelled })
    }
}

fn path_of(state_dir: &StateDir, link: SessionId) -> PathBuf {
    state_dir.path().join(FOLDER).join(format!("{link}.json"))
}

/// Records where the session of `link` has gone, for a client that may come at any time within `keep`.
///
/// With a `group`, the record counts only after [`decide`].
pub fn store(
    state_dir: &StateDir,
    link: SessionId,
    tenant: &str,
    to: &Redirect,
    group: Option<MoveId>,
    keep: Duration,
) -> io::Result<()> {
    let record = RedirectRecord {
        tenant: tenant.into(),
        endpoint: to.endpoint.to_string(),
        is_tunnelled: to.is_tunnelled,
        group,
        expires: wall_clock().saturating_add(keep),
    };
    save(state_dir, link, &record)
}

/// Records that all sessions of a group have moved, for as long as `keep`.
pub fn decide(state_dir: &StateDir, group: MoveId, keep: Duration) -> io::Result<()> {
    let record = RedirectRecord { expires: wall_clock().saturating_add(keep), ..RedirectRecord::default() };
    save(state_dir, SessionId(group), &record)
}

/// Returns whether [`decide`] has succeeded for a group.
pub fn is_decided(state_dir: &StateDir, group: MoveId) -> bool {
    load(state_dir, SessionId(group)).is_some()
}

fn save(state_dir: &StateDir, link: SessionId, record: &RedirectRecord) -> io::Result<()> {
    let folder = state_dir.path().join(FOLDER);
    files::create_private_dir(&folder)?;
    for path in fs::read_dir(folder)?.flatten().map(|entry| entry.path()) {
        if stored::load::<RedirectRecord>(&path).is_ok_and(|old| old.expires < wall_clock()) {
            let _ = fs::remove_file(path);
        }
    }
    // A failure may come after the file is in place, and the session then stays.
    stored::save(&path_of(state_dir, link), record).inspect_err(|_| remove(state_dir, link)).map_err(io::Error::other)
}

fn load(state_dir: &StateDir, link: SessionId) -> Option<RedirectRecord> {
    stored::load::<RedirectRecord>(&path_of(state_dir, link)).ok().filter(|record| record.expires >= wall_clock())
}

/// Returns the record of a session that has moved away.
pub fn find(state_dir: &StateDir, link: SessionId) -> Option<RedirectRecord> {
    load(state_dir, link).filter(|record| record.group.is_none_or(|group| is_decided(state_dir, group)))
}

/// Deletes a session's record.
pub fn remove(state_dir: &StateDir, link: SessionId) {
    let _ = fs::remove_file(path_of(state_dir, link));
}
