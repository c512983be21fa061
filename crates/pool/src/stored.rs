//! JSON files with a format version. A damaged one, or one of a newer format, is reported and never replaced.

use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::files;
use crate::text::{self, DecodeError};

/// A kind of stored file. Adding a field that older releases may ignore needs no new format.
pub trait Stored: Serialize + DeserializeOwned + Default {
    const FORMAT: u32;
}

/// Fields that a newer release wrote. They are written back as they were.
pub type Unknown = serde_json::Map<String, serde_json::Value>;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}; {}", path.display(), another_place(path))]
    Write { path: PathBuf, cause: io::Error },
    /// Says where and not what, since the text could be a token.
    #[error("{} is damaged at line {line}, column {column}; mend it, or move it away to start afresh", path.display())]
    Damaged { path: PathBuf, line: usize, column: usize },
    #[error("{} is damaged: {cause}", path.display())]
    Undecodable { path: PathBuf, cause: DecodeError },
    #[error("{} has format {found}, and this Outboard reads up to format {known}; upgrade Outboard", path.display())]
    Newer { path: PathBuf, found: u32, known: u32 },
}

fn another_place(path: &Path) -> &'static str {
    match crate::folders::config().is_ok_and(|config| path.starts_with(config)) {
        true => "set OUTBOARD_CONFIG_DIR to a folder that can be written, or give addresses in OUTBOARD_SERVER",
        false => "make room or allow writing there, or name another folder",
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// The file's content, or the default if there is no such file. An editor may have saved it in its own way.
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

pub fn save<T: Stored>(path: &Path, content: &T) -> Result<(), StoreError> {
    let write = || {
        let mut bytes = serde_json::to_vec_pretty(&Versioned { format: T::FORMAT, content })?;
        bytes.push(b'\n');
        files::write_private(path, &bytes)
    };
    write().map_err(|cause| StoreError::Write { path: path.into(), cause })
}

/// Loads, changes and saves under a lock, so that commands that run at once lose nothing. An error saves nothing.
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
