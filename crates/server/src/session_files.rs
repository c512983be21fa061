//! What a server keeps in its state folder for each session, so that the next server can adopt it: a record, and the
//! socket on which the worker listens. No worker can reach the folder, so the records are trusted.

use std::fs;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::Duration;

use outboard_base::files;
use outboard_base::stored::{self, StoreError, Stored};
use outboard_base::units::Size;
use outboard_link::SessionId;
use outboard_protocol::control::Process;
use serde::{Deserialize, Serialize};

use crate::state_dir::{StateDir, StateError};
use crate::tokens::Caller;
use crate::workers::{OrphanProcess, ProcessIdentity};

/// The folder below the state folder. With a session's id, its name is no longer than that of the server's own socket,
/// so a state folder that has room for the one path has room for the others.
const FOLDER: &str = "live";
/// How long an orphan may take to go once it is killed.
const END_TIMEOUT: Duration = Duration::from_secs(10);

/// What the next server must know of a session, and cannot take its worker's word for.
#[derive(Serialize, Deserialize)]
pub struct SessionRecord {
    /// What users call the session.
    pub id: String,
    /// The release of the worker.
    pub release: String,
    /// The start of the arena in which the worker's driver has its addresses.
    pub arena: u64,
    /// The version of the conversation that the worker speaks.
    pub worker_version: u32,
    /// The worker's process.
    pub worker: ProcessIdentity,
    /// Who opened the session, with the highest memory limit that the session has had.
    pub caller: Caller,
    /// What the client said about itself.
    pub process: Process,
    /// The server's numbers for the session's GPUs.
    pub gpus: Vec<u32>,
    /// When the session was opened, as a time since 1970.
    pub opened: Duration,
    /// How long the session outlives a broken connection.
    pub keep: Duration,
    /// The id with which the session's call connections begin. A client on this host has none.
    pub link: Option<SessionId>,
    /// Whether the session came from another worker.
    pub has_moved_here: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct RecordFile {
    session: Option<SessionRecord>,
}

impl Stored for RecordFile {
    const FORMAT: u32 = 1;
}

/// The paths of one session's files.
pub struct SessionFiles {
    /// The name that the files have in common.
    pub name: String,
    /// The socket on which the worker listens for the next server.
    pub socket: PathBuf,
    record: PathBuf,
}

impl SessionFiles {
    /// Names a session's files, which need not exist.
    pub fn new(state_dir: &StateDir, name: &str) -> SessionFiles {
        let socket = state_dir.path().join(FOLDER).join(name);
        SessionFiles { name: name.into(), record: socket.with_extension("json"), socket }
    }

    /// Makes the files, and returns the socket for the worker.
    pub fn create(&self, record: SessionRecord) -> io::Result<UnixListener> {
        files::create_private_dir(self.socket.parent().unwrap_or(&self.socket))?;
        // The record comes first and goes last, as only records are looked for.
        stored::save_unsynced(&self.record, &RecordFile { session: Some(record) }).map_err(io::Error::other)?;
        UnixListener::bind(&self.socket).inspect_err(|_| self.remove())
    }

    /// Changes the memory limit in the session's record, if it has a record.
    pub fn record_memory_limit(&self, limit: Option<Size>) -> Result<(), StoreError> {
        let mut file: RecordFile = stored::load(&self.record)?;
        match &mut file.session {
            Some(record) if record.caller.tenant.memory != limit => record.caller.tenant.memory = limit,
            _ => return Ok(()),
        }
        stored::save_unsynced(&self.record, &file)
    }

    /// Returns whether the session has a record.
    pub fn exist(&self) -> bool {
        self.record.exists()
    }

    /// Deletes the files.
    pub fn remove(&self) {
        let _ = fs::remove_file(&self.socket);
        let _ = fs::remove_file(&self.record);
    }
}

/// A session that another server has recorded.
pub struct Orphan {
    /// What users call the session.
    pub id: String,
    /// The session's files.
    pub files: SessionFiles,
    /// The session's record with its worker's process, unless the record is damaged or the process has been reaped.
    pub found: Option<(SessionRecord, OrphanProcess)>,
}

impl Orphan {
    /// Returns the session's record, if its worker still runs.
    pub fn running(&self) -> Option<&SessionRecord> {
        let (record, process) = self.found.as_ref()?;
        (!process.has_exited()).then_some(record)
    }

    /// Ends the session's worker, and deletes its files.
    pub fn end(&self) {
        if let Some((_, process)) = &self.found {
            process.end_within(END_TIMEOUT);
        }
        self.files.remove();
    }
}

/// Returns the recorded sessions, the oldest first. This changes nothing.
pub fn find_orphans(state_dir: &StateDir) -> Result<Vec<Orphan>, StoreError> {
    let mut orphans = Vec::new();
    for entry in fs::read_dir(state_dir.path().join(FOLDER)).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(id) = name.to_str().and_then(|name| name.strip_suffix(".json")) else { continue };
        let record = match stored::load::<RecordFile>(&entry.path()) {
            Ok(file) => file.session,
            // Records are not synced, so a power cut can damage them.
            Err(StoreError::Damaged { .. } | StoreError::Undecodable { .. }) => None,
            Err(error) => return Err(error),
        };
        let process = record.as_ref().and_then(|record| OrphanProcess::find(&record.worker));
        let files = SessionFiles::new(state_dir, id);
        let id = record.as_ref().map_or(id, |record| &record.id).into();
        orphans.push(Orphan { id, files, found: record.zip(process) });
    }
    orphans.sort_by_key(|orphan| orphan.found.as_ref().map(|(record, _)| record.opened));
    Ok(orphans)
}

/// Ends the sessions that a killed server has left in `state_dir`, and returns how many were still running. It fails if
/// there are sessions and their server runs.
pub fn end_orphans(state_dir: &StateDir) -> Result<usize, StateError> {
    if find_orphans(state_dir)?.is_empty() {
        return Ok(0);
    }
    let _lock = state_dir.claim()?;
    let orphans = find_orphans(state_dir)?;
    let running = orphans.iter().filter_map(Orphan::running).count();
    outboard_base::threads::at_once(&orphans, Orphan::end);
    Ok(running)
}
