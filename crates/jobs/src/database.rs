//! The SQLite file behind the records: its tables, and opening one that another release wrote.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use rusqlite::Connection;

/// The version of the file's format, kept as SQLite's `user_version`. Adding a column or a table does not change it,
/// so earlier releases go on reading the file.
const FORMAT: u32 = 1;

const FIRST_SCHEMA: &str = "
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL, command BLOB NOT NULL, marker TEXT,
        folder BLOB NOT NULL, inputs_hash TEXT NOT NULL, created REAL NOT NULL);
    CREATE TABLE tasks (
        job INTEGER NOT NULL, number INTEGER NOT NULL, input BLOB NOT NULL, state TEXT NOT NULL DEFAULT 'pending',
        attempts INTEGER NOT NULL DEFAULT 0, server TEXT, gpu INTEGER, gpu_name TEXT, started REAL, seconds REAL,
        exit_status INTEGER, error TEXT, PRIMARY KEY (job, number)) WITHOUT ROWID;";

/// The columns that are not in the first schema, each as its table, name and type. Such a column is null in the rows
/// of a release that did not know it.
const ADDED_COLUMNS: &[(&str, &str, &str)] = &[
    ("jobs", "options", "BLOB"),
    ("jobs", "program", "TEXT"),
    ("tasks", "stamp", "TEXT"),
    ("jobs", "columns", "TEXT"),
    ("tasks", "further_gpus", "TEXT"),
];

/// The `f_type` of file systems that several machines may mount.
const NETWORK_FILE_SYSTEMS: &[u32] = &[
    0x6969,      // NFS
    0xff53_4d42, // CIFS
    0xfe53_4d42, // SMB 2
    0x5346_414f, // OpenAFS
    0x6b41_4653, // the kernel's AFS
    0x00c3_6400, // Ceph
    0x0bd0_0bd0, // Lustre
    0x4750_4653, // GPFS
    0x1983_0326, // BeeGFS
    0xaad7_aaea, // PanFS
    0x1803_1977, // WekaFS
    0x0116_1970, // GFS2
    0x7461_636f, // OCFS2
    0x6573_5546, // FUSE, as for GlusterFS and sshfs
];

/// Opens or makes the file, and gives it the columns that it lacks. No other process may open it meanwhile.
pub fn open(path: &Path) -> Result<Connection> {
    let file_system = rustix::fs::statfs(path.parent().unwrap_or(path))?.f_type as u32;
    open_on(path, file_system)
}

fn open_on(path: &Path, file_system: u32) -> Result<Connection> {
    let database = Connection::open(path)?;
    database.busy_timeout(Duration::from_secs(120))?;
    let format: u32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let is_new = format == 0;
    ensure!(format <= FORMAT, "they have format {format}, and this release reads {FORMAT}; upgrade Outboard");
    // The write-ahead log needs shared memory, so two machines that use it corrupt the file. The machine that exports
    // the folder sees a local file system, and must not turn the log on again.
    if NETWORK_FILE_SYSTEMS.contains(&file_system) {
        database.execute_batch("PRAGMA journal_mode = DELETE;")?;
    } else if is_new {
        database.execute_batch("PRAGMA journal_mode = WAL;")?;
    }
    database.execute_batch("PRAGMA synchronous = NORMAL;")?;
    if is_new {
        database.execute_batch(&format!("BEGIN; {FIRST_SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"))?;
    }
    for (table, column, kind) in ADDED_COLUMNS {
        let sql = "SELECT count(*) > 0 FROM pragma_table_info(?) WHERE name = ?";
        let exists: bool = database.query_row(sql, [table, column], |row| row.get(0))?;
        if !exists {
            database.execute_batch(&format!("ALTER TABLE {table} ADD COLUMN {column} {kind};"))?;
        }
    }
    Ok(database)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_was_opened_over_the_network_never_uses_shared_memory_again() {
        const EXT4: u32 = 0xef53;
        const NFS: u32 = 0x6969;
        let folder = tempfile::tempdir().unwrap();
        let journal = |file_system| -> String {
            let database = open_on(&folder.path().join("jobs.sqlite"), file_system).unwrap();
            database.pragma_query_value(None, "journal_mode", |row| row.get(0)).unwrap()
        };
        assert_eq!([EXT4, EXT4, NFS, EXT4].map(journal), ["wal", "wal", "delete", "delete"]);
    }
}
