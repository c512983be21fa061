//! JSON files with a format version. A file that is damaged, or has a newer format, is reported and never replaced.

use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::files::{self, Durability};
use crate::text::{self, DecodeError};

/// The content of one kind of stored file.
pub trait Stored: Serialize + DeserializeOwned + Default {
    /// The version of the format. Adding a field that older releases may ignore needs no new version.
    const FORMAT: u32;
}

/// The fields of a stored file that only a newer release knows. They are written back as they were.
pub type Unknown = serde_json::Map<String, serde_json::Value>;

/// Why a stored file could not be loaded or saved.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The file exists, and cannot be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The file, its folder or its lock cannot be written.
    #[error("cannot write {}: {cause}; {}", path.display(), remedy_for_writing(path))]
    Write {
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The file is not the JSON that it should be. The message does not quote the text, which could hold a token.
    #[error("{} is damaged at line {line}, column {column}; mend it, or move it away to start afresh", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// The line of the fault, counted from 1.
        line: usize,
        /// The column of the fault.
        column: usize,
    },
    /// The file's bytes are not text.
    #[error("{} is damaged: {cause}", path.display())]
    Undecodable {
        /// The file.
        path: PathBuf,
        /// What is wrong with the bytes.
        cause: DecodeError,
    },
    /// A newer release wrote the file, in a format that this release cannot read.
    #[error("{} has format {found}, and this Outboard reads up to format {known}; upgrade Outboard", path.display())]
    Newer {
        /// The file.
        path: PathBuf,
        /// The version of the file's format.
        found: u32,
        /// The newest version that this release reads.
        known: u32,
    },
}

fn remedy_for_writing(path: &Path) -> &'static str {
    let is_in_config = crate::folders::config().is_ok_and(|config| path.starts_with(config));
    if is_in_config {
        "set OUTBOARD_CONFIG_DIR to a folder that can be written, or give addresses in OUTBOARD_SERVER"
    } else {
        "make room or allow writing there, or name another folder"
    }
}

/// A stored file as it is on disk: the fields of its content, and the version of its format.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// Returns a file's content, or the default if there is no such file. The file may be in any encoding that
/// [`text::decode`] reads, since users edit these files.
pub fn load<T: Stored>(path: &Path) -> Result<T, StoreError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let bytes = match std::fs::read(path) {
        Ok(bytes) => bytes,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(T::default()),
        Err(cause) => return Err(StoreError::Read { path: path.into(), cause }),
    };
    let json = text::decode(&bytes).map_err(|cause| StoreError::Undecodable { path: path.into(), cause })?;
    let damaged = |error: serde_json::Error| StoreError::Damaged {
        path: path.into(),
        line: error.line(),
        column: error.column(),
    };
    let found = serde_json::from_str::<Header>(&json).map_err(damaged)?.format;
    if found > T::FORMAT {
        return Err(StoreError::Newer { path: path.into(), found, known: T::FORMAT });
    }
    Ok(serde_json::from_str::<Versioned<T>>(&json).map_err(damaged)?.content)
}

/// Replaces a file with `content`, durably and for its owner only.
pub fn save<T: Stored>(path: &Path, content: &T) -> Result<(), StoreError> {
    save_with(path, content, files::write_private)
}

/// As [`save`], but does not wait for the disk. This is for files that mean nothing after a power cut.
pub fn save_unsynced<T: Stored>(path: &Path, content: &T) -> Result<(), StoreError> {
    save_with(path, content, |path, bytes| files::replace(path, bytes, files::PRIVATE_FILE_MODE, Durability::Unsynced))
}

fn save_with<T: Stored>(path: &Path, content: &T, write: fn(&Path, &[u8]) -> io::Result<()>) -> Result<(), StoreError> {
    let encode_and_write = || {
        let mut bytes = serde_json::to_vec_pretty(&Versioned { format: T::FORMAT, content })?;
        bytes.push(b'\n');
        write(path, &bytes)
    };
    encode_and_write().map_err(|cause| StoreError::Write { path: path.into(), cause })
}

/// Loads a file, applies `change` and saves the result. If `change` fails, nothing is saved.
///
/// A lock is held throughout, so commands that run at the same time lose none of each other's changes.
pub fn update<T: Stored, R, E: From<StoreError>>(
    path: &Path,
    change: impl FnOnce(&mut T) -> Result<R, E>,
) -> Result<R, E> {
    let lock = || {
        files::create_private_dir(path.parent().unwrap_or(path))?;
        files::lock(&path.with_extension("lock"))
    };
    let _lock = lock().map_err(|cause| StoreError::Write { path: path.into(), cause })?;
    let mut content = load(path)?;
    let result = change(&mut content)?;
    save(path, &content)?;
    Ok(result)
}
