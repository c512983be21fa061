//! Backing a head up, and restoring it. A backup is a copy of `pool.sqlite` with one more table, which holds the head's
//! key, tokens, port, options and usage records. The backup of a server with `--store` is that of a head with the pool's
//! records and tokens from etcd.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use outboard_base::files;
use outboard_base::stored::StoreError;
use rusqlite::{Connection, OpenFlags, params};
use tempfile::NamedTempFile;

use super::member_file::Membership;
use super::records::{Records, RecordsError};
use super::store::Store;
use crate::state_dir::StateDir;
use crate::tokens;

const KEY_FILE: &str = "key.json";
const TOKENS_FILE: &str = "tokens.json";
/// The files of a state folder that a backup holds, beside those in [`USAGE_FOLDER`].
const FILES: [&str; 4] = [KEY_FILE, TOKENS_FILE, "server.json", "options.json"];
const USAGE_FOLDER: &str = "usage";

/// What a backup holds.
#[derive(Clone, Copy, Debug)]
pub struct Contents {
    /// The number of members, without the head.
    pub members: usize,
    /// The number of tokens.
    pub tokens: usize,
}

/// Writes a backup of the head in `state_dir`, which may be running, to the new file `output`.
pub fn back_up(state_dir: &StateDir, output: &Path) -> Result<Contents, RecordsError> {
    let membership = Membership::load(state_dir)?;
    let store = membership.as_ref().and_then(Store::of);
    if !state_dir.path().join(KEY_FILE).exists() || (membership.is_some() && store.is_none()) {
        return Err(RecordsError::NoHead(state_dir.path().into()));
    }
    let scratch = tempfile::tempdir_in(state_dir.path()).map_err(cannot_write(state_dir.path()))?;
    let mut tokens_path = state_dir.tokens();
    let records = match store.zip(membership) {
        Some((store, membership)) => {
            let own_tokens = tokens::list(&tokens_path)?;
            // The server's own tokens for people must not come back as the pool's.
            let kept = own_tokens.into_iter().filter(|entry| !entry.is_for_whole_pool());
            let entries = store.tokens()?.0.into_iter().chain(kept);
            tokens_path = scratch.path().join(TOKENS_FILE);
            tokens::edit(&tokens_path, |stored| stored.extend(entries))?;
            let (records, _) = store.records()?;
            let own_row = "DELETE FROM members WHERE secret_sha256 = ?";
            records.with(|database| database.execute(own_row, [membership.secret_sha256()]))?;
            records
        }
        None => Records::open(&Records::path(state_dir))?,
    };
    let tokens = tokens::list(&tokens_path)?.len();
    let draft = draft_of(output)?;
    records.with(|database| database.execute("VACUUM INTO ?", [draft.path().to_string_lossy()]))?;

    let backup = Records::open(draft.path())?;
    backup
        .with(|database| database.execute_batch("BEGIN; CREATE TABLE files (name TEXT PRIMARY KEY, content BLOB)"))?;
    for name in names_of_files(state_dir)? {
        let path = if name == TOKENS_FILE { tokens_path.clone() } else { state_dir.path().join(&name) };
        let Some(content) = read_if_present(&path)? else { continue };
        backup.with(|database| database.execute("INSERT INTO files VALUES (?, ?)", params![name, content]))?;
    }
    backup.with(|database| database.execute_batch("COMMIT"))?;
    let members = backup.members()?.len();
    publish(draft, output)?;
    Ok(Contents { members, tokens })
}

/// Makes `state_dir` the folder of the head that `input` is a backup of. It replaces no file, and so loses nothing.
pub fn restore(state_dir: &StateDir, input: &Path) -> Result<Contents, RecordsError> {
    let bytes = fs::read(input).map_err(|cause| StoreError::Read { path: input.into(), cause })?;
    let stored_files = files_in(input).ok_or_else(|| RecordsError::NoBackup(input.into()))?;
    let _no_server = state_dir.claim()?;
    let records_path = Records::path(state_dir);
    if let Some(path) = [records_path.clone(), Membership::path(state_dir)].into_iter().find(|path| path.exists()) {
        return Err(RecordsError::Exists(path));
    }
    for (name, content) in &stored_files {
        let path = state_dir.path().join(name);
        // A file with the same content is from a restore that was cut short.
        if read_if_present(&path)?.is_some_and(|present| present != *content) {
            return Err(RecordsError::Exists(path));
        }
    }

    let draft = draft_of(&records_path)?;
    fs::write(draft.path(), bytes).map_err(cannot_write(&records_path))?;
    let records = Records::open(draft.path())?;
    // An invitation may have been used since the backup was made.
    records.with(|database| database.execute_batch("DROP TABLE files; DELETE FROM invitations; VACUUM"))?;
    let members = records.members()?.len();
    let usage_folder = state_dir.path().join(USAGE_FOLDER);
    files::create_private_dir(&usage_folder).map_err(cannot_write(&usage_folder))?;
    for (name, content) in &stored_files {
        let path = state_dir.path().join(name);
        files::write_private(&path, content).map_err(cannot_write(&path))?;
    }
    publish(draft, &records_path)?;
    Ok(Contents { members, tokens: tokens::list(&state_dir.tokens())?.len() })
}

/// Returns the name and the content of each file in a backup, unless it is no backup.
fn files_in(backup: &Path) -> Option<Vec<(String, Vec<u8>)>> {
    let database =
        Connection::open_with_flags(std::path::absolute(backup).ok()?, OpenFlags::SQLITE_OPEN_READ_ONLY).ok()?;
    let mut query = database.prepare("SELECT name, content FROM files").ok()?;
    let rows = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).ok()?;
    let found: Vec<(String, Vec<u8>)> = rows.collect::<Result<_, _>>().ok()?;
    let has_key = found.iter().any(|(name, _)| name == KEY_FILE);
    (has_key && found.iter().all(|(name, _)| is_backed_up(name))).then_some(found)
}

/// Returns whether a backup may hold a file of this name. No such name leads out of the state folder.
fn is_backed_up(name: &str) -> bool {
    match name.split_once('/') {
        Some((USAGE_FOLDER, file)) => file.ends_with(".json") && !file.contains('/'),
        _ => FILES.contains(&name),
    }
}

fn names_of_files(state_dir: &StateDir) -> Result<Vec<String>, StoreError> {
    let folder = state_dir.path().join(USAGE_FOLDER);
    let mut names = Vec::from(FILES.map(String::from));
    if folder.exists() {
        let unreadable = |cause| StoreError::Read { path: folder.clone(), cause };
        for entry in fs::read_dir(&folder).map_err(unreadable)? {
            names.push(format!("{USAGE_FOLDER}/{}", entry.map_err(unreadable)?.file_name().display()));
        }
    }
    names.retain(|name| is_backed_up(name));
    Ok(names)
}

fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    match fs::read(path) {
        Ok(content) => Ok(Some(content)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(StoreError::Read { path: path.into(), cause }),
    }
}

/// Makes an empty, private file beside `path`.
fn draft_of(path: &Path) -> Result<NamedTempFile, StoreError> {
    let absolute = std::path::absolute(path).map_err(cannot_write(path))?;
    NamedTempFile::new_in(absolute.parent().unwrap_or(&absolute)).map_err(cannot_write(path))
}

/// Gives a finished draft its name, unless a file has that name.
fn publish(draft: NamedTempFile, path: &Path) -> Result<(), RecordsError> {
    draft.as_file().sync_all().map_err(cannot_write(path))?;
    match draft.persist_noclobber(path) {
        Ok(_) => Ok(()),
        Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Err(RecordsError::Exists(path.into())),
        Err(failure) => Err(cannot_write(path)(failure.error).into()),
    }
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    let path = PathBuf::from(path);
    |cause| StoreError::Write { path, cause }
}
