//! The head's records in `pool.sqlite`: invitations, members, and what each tenant has lately used.

use std::path::{Path, PathBuf};
use std::time::Duration;

use outboard_base::files;
use outboard_base::stored::StoreError;
use outboard_protocol::control::pool::Peer;
use outboard_queue::{ServerId, Shares};
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::etcd::EtcdError;
use crate::state_dir::{StateDir, StateError};

/// The version of the file's format, kept as SQLite's `user_version`.
const FORMAT: u32 = 1;
/// How long a write waits for a backup that is reading.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

const SCHEMA: &str = "
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS invitations (sha256 TEXT PRIMARY KEY, expires INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS members (
        id INTEGER PRIMARY KEY AUTOINCREMENT, secret_sha256 TEXT NOT NULL UNIQUE, endpoint TEXT NOT NULL,
        fingerprint TEXT NOT NULL, is_removed INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS recent_use (tenant TEXT PRIMARY KEY, seconds REAL NOT NULL, as_of INTEGER NOT NULL);
    PRAGMA user_version = 1;
    COMMIT;";

/// Why a pool's records cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum RecordsError {
    /// SQLite cannot read or write the file.
    #[error("cannot use {}: {cause}; check the file and its disk", path.display())]
    Database {
        /// The file.
        path: PathBuf,
        /// SQLite's error.
        cause: rusqlite::Error,
    },
    /// A file cannot be read or written.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The state folder cannot be used.
    #[error(transparent)]
    State(#[from] StateError),
    /// etcd does not answer.
    #[error(transparent)]
    Etcd(#[from] EtcdError),
    /// A value in etcd is unusable.
    #[error("the pool's key {key} in etcd {what}; check --store, or restore the pool from a backup")]
    Value {
        /// The key.
        key: String,
        /// What is wrong with its value.
        what: &'static str,
    },
    /// Another server has written to etcd since this one read.
    #[error("another server has changed the pool's records meanwhile; try again")]
    Overtaken,
    /// A member's copy of the roster does not have the head's signature.
    #[error("{} has been altered; delete it, and join the pool again with a new invitation", .0.display())]
    Altered(PathBuf),
    /// The file is no backup of a pool.
    #[error("{} was not written by `outboard pool backup`; name a file that was", .0.display())]
    NoBackup(PathBuf),
    /// The folder is not that of a head.
    #[error("{} is not the state folder of a pool's head; run this on the head, or give its --state-dir", .0.display())]
    NoHead(PathBuf),
    /// A backup or a restore would replace this file.
    #[error("{} exists already; move it away, or name another place", .0.display())]
    Exists(PathBuf),
}

/// One member, as the head stores it.
#[derive(Clone)]
pub(crate) struct MemberRecord {
    /// The member's number, from 1.
    pub id: ServerId,
    /// The hash of the member's secret.
    pub secret_sha256: String,
    /// The way to the member.
    pub peer: Peer,
}

/// All rows of the records, with the columns of [`SCHEMA`].
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Rows {
    invitations: Vec<(String, i64)>,
    members: Vec<(i64, String, String, String, bool)>,
    recent_use: Vec<(String, f64, i64)>,
}

/// The open file of records, or a copy in memory of those in etcd.
pub(crate) struct Records {
    path: PathBuf,
    database: Connection,
}

impl Records {
    /// Returns the path of the file in `state_dir`.
    pub fn path(state_dir: &StateDir) -> PathBuf {
        state_dir.path().join("pool.sqlite")
    }

    /// Opens the file, and makes it if there is none.
    pub fn open(path: &Path) -> Result<Records, RecordsError> {
        // SQLite would make a file that others can read.
        if !path.exists() {
            files::write_private(path, &[]).map_err(|cause| StoreError::Write { path: path.into(), cause })?;
        }
        let database = Connection::open(path).map_err(|cause| RecordsError::Database { path: path.into(), cause })?;
        let records = Records { path: path.into(), database };
        let found = records.with(|database| {
            database.busy_timeout(BUSY_TIMEOUT)?;
            database.pragma_query_value(None, "user_version", |row| row.get(0))
        })?;
        match found {
            0 => records.with(|database| database.execute_batch(SCHEMA))?,
            FORMAT => {}
            _ => return Err(StoreError::Newer { path: path.into(), found, known: FORMAT }.into()),
        }
        Ok(records)
    }

    /// Returns records that hold `rows`, and have no file.
    pub fn in_memory(rows: &Rows) -> Result<Records, RecordsError> {
        let path = PathBuf::from("the pool's records");
        let database =
            Connection::open_in_memory().map_err(|cause| RecordsError::Database { path: path.clone(), cause })?;
        let records = Records { path, database };
        records.with(|database| {
            database.execute_batch(SCHEMA)?;
            for row in &rows.invitations {
                database.execute("INSERT INTO invitations VALUES (?, ?)", row.clone())?;
            }
            for row in &rows.members {
                database.execute("INSERT INTO members VALUES (?, ?, ?, ?, ?)", row.clone())?;
            }
            for row in &rows.recent_use {
                database.execute("INSERT INTO recent_use VALUES (?, ?, ?)", row.clone())?;
            }
            Ok(())
        })?;
        Ok(records)
    }

    /// Returns all rows.
    pub fn rows(&self) -> Result<Rows, RecordsError> {
        fn all<T>(database: &Connection, table: &str) -> rusqlite::Result<Vec<T>>
        where
            T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>,
        {
            database.prepare(&format!("SELECT * FROM {table}"))?.query_map([], |row| row.try_into())?.collect()
        }
        self.with(|database| {
            let invitations = all(database, "invitations")?;
            Ok(Rows { invitations, members: all(database, "members")?, recent_use: all(database, "recent_use")? })
        })
    }

    /// Runs `statements`, and names the file in their error.
    pub(super) fn with<T>(
        &self,
        statements: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, RecordsError> {
        statements(&self.database).map_err(|cause| RecordsError::Database { path: self.path.clone(), cause })
    }

    /// Stores an invitation, and deletes those that have expired. Times are in seconds since 1970.
    pub fn add_invitation(&self, sha256: &str, expires: u64, now: u64) -> Result<(), RecordsError> {
        self.with(|database| {
            database.execute("DELETE FROM invitations WHERE expires <= ?", [integer(now)])?;
            database.execute("INSERT INTO invitations VALUES (?, ?)", params![sha256, integer(expires)])?;
            Ok(())
        })
    }

    /// Returns whether an invitation is unused and has not expired.
    pub fn has_invitation(&self, sha256: &str, now: u64) -> Result<bool, RecordsError> {
        let query = "SELECT 1 FROM invitations WHERE sha256 = ? AND expires > ?";
        self.with(|database| database.prepare(query)?.exists(params![sha256, integer(now)]))
    }

    /// Uses an invitation up, and adds a member in place of any at the same endpoint.
    pub fn add_member(&self, invitation_sha256: &str, secret_sha256: &str, peer: &Peer) -> Result<(), RecordsError> {
        self.with(|database| {
            let transaction = database.unchecked_transaction()?;
            transaction.execute("DELETE FROM invitations WHERE sha256 = ?", [invitation_sha256])?;
            transaction.execute("UPDATE members SET is_removed = 1 WHERE endpoint = ?", [&peer.endpoint])?;
            let insert = "INSERT INTO members (secret_sha256, endpoint, fingerprint) VALUES (?, ?, ?)";
            transaction.execute(insert, [secret_sha256, &peer.endpoint, &peer.fingerprint])?;
            transaction.commit()
        })
    }

    /// Stores a new way to a member.
    pub fn move_member(&self, id: ServerId, peer: &Peer) -> Result<(), RecordsError> {
        let update = "UPDATE members SET endpoint = ?, fingerprint = ? WHERE id = ?";
        self.with(|database| {
            database.execute(update, params![peer.endpoint, peer.fingerprint, integer(id.0)]).map(drop)
        })
    }

    /// Marks a member as removed. Its row stays, so that it can be told.
    pub fn remove_member(&self, id: ServerId) -> Result<(), RecordsError> {
        let update = "UPDATE members SET is_removed = 1 WHERE id = ?";
        self.with(|database| database.execute(update, [integer(id.0)]).map(drop))
    }

    /// Returns whether the secret with this hash is that of a removed member.
    pub fn is_removed(&self, secret_sha256: &str) -> Result<bool, RecordsError> {
        let query = "SELECT 1 FROM members WHERE secret_sha256 = ? AND is_removed";
        self.with(|database| database.prepare(query)?.exists([secret_sha256]))
    }

    /// Returns the members that have not been removed, in the order in which they joined.
    pub fn members(&self) -> Result<Vec<MemberRecord>, RecordsError> {
        let query = "SELECT id, secret_sha256, endpoint, fingerprint FROM members WHERE NOT is_removed ORDER BY id";
        let read = |row: &rusqlite::Row| {
            let peer = Peer { endpoint: row.get(2)?, fingerprint: row.get(3)?, token: None };
            Ok(MemberRecord { id: ServerId(row.get::<_, i64>(0)? as u64), secret_sha256: row.get(1)?, peer })
        };
        self.with(|database| database.prepare(query)?.query_map([], read)?.collect())
    }

    /// Returns what the tenants had lately used when that was last saved.
    pub fn shares(&self) -> Result<Shares, RecordsError> {
        self.with(|database| {
            let as_of: Option<i64> =
                database.query_row("SELECT as_of FROM recent_use", [], |row| row.get(0)).optional()?;
            let mut query = database.prepare("SELECT tenant, seconds FROM recent_use")?;
            let seconds_by_tenant =
                query.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<Result<_, _>>()?;
            Ok(Shares { as_of: Duration::from_secs(as_of.unwrap_or(0) as u64), seconds_by_tenant })
        })
    }

    /// Replaces what the tenants have lately used.
    pub fn save_shares(&self, shares: &Shares) -> Result<(), RecordsError> {
        self.with(|database| {
            let transaction = database.unchecked_transaction()?;
            transaction.execute("DELETE FROM recent_use", [])?;
            for (tenant, seconds) in &shares.seconds_by_tenant {
                let row = params![tenant, seconds, integer(shares.as_of.as_secs())];
                transaction.execute("INSERT INTO recent_use VALUES (?, ?, ?)", row)?;
            }
            transaction.commit()
        })
    }
}

/// Returns a number as SQLite stores it.
fn integer(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
