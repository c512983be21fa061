//! A server's folder: its key, its tokens, its socket, and the record of where it listens.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use outboard_base::stored::{self, StoreError, Stored};
use outboard_base::{files, folders};
use outboard_link::{Identity, IdentityError};
use serde::{Deserialize, Serialize};

pub use crate::reserve::Reserve;

#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

/// Where the latest server listened. It outlasts the server, so that tokens can be made while none runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub pid: u32,
    pub listen: Option<SocketAddr>,
    /// The `HOST:PORT` that goes into addresses.
    pub advertise: Option<String>,
}

impl Stored for Record {
    const FORMAT: u32 = 1;
}

/// One file for both halves, so that a crash cannot leave a key with another's certificate.
#[derive(Default, Serialize, Deserialize)]
struct KeyFile {
    certificate: String,
    key: String,
}

impl Stored for KeyFile {
    const FORMAT: u32 = 1;
}

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{}: {cause}", path.display())]
    Identity { path: PathBuf, cause: IdentityError },
    #[error("cannot use {} as the state folder: {cause}; name another with --state-dir", path.display())]
    Unusable { path: PathBuf, cause: io::Error },
    #[error("a server is already running in {}; end it with `outboard stop`, or give another --state-dir", .0.display())]
    InUse(PathBuf),
}

impl StateDir {
    pub fn new(path: &Path) -> StateDir {
        StateDir(std::path::absolute(path).unwrap_or(path.into()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join(folders::SOCKET_NAME)
    }

    /// Holds only a second socket, on which even root needs a token, so it can be mounted into containers.
    pub fn guests(&self) -> PathBuf {
        self.0.join("guests")
    }

    /// The caller holds the folder's lock. The folder itself is kept, as containers may have it mounted.
    pub(crate) fn bind_guests(&self) -> io::Result<UnixListener> {
        let (folder, path) = (self.guests(), self.guests().join(folders::SOCKET_NAME));
        fs::create_dir_all(&folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666)).map(|()| listener)
    }

    pub fn tokens(&self) -> PathBuf {
        self.0.join("tokens.json")
    }

    /// The file that a running server holds a lock on. Only its user may open it.
    pub fn lock_file(&self) -> PathBuf {
        self.0.join("server.lock")
    }

    /// The disk space that is held back for replacing this folder's files.
    pub fn reserve(&self) -> Reserve<'_> {
        Reserve(self)
    }

    /// Where a detached server writes.
    pub fn log(&self) -> PathBuf {
        self.0.join("server.log")
    }

    pub fn create(&self) -> Result<(), StateError> {
        files::create_private_dir(&self.0).map_err(|cause| self.unusable(cause))
    }

    /// Makes this process the folder's only server, until the result is dropped or the process ends in any way.
    pub(crate) fn claim(&self) -> Result<File, StateError> {
        self.create()?;
        let file = files::open_lock(&self.lock_file()).map_err(|cause| self.unusable(cause))?;
        match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => Err(StateError::InUse(self.0.clone())),
            Err(TryLockError::Error(cause)) => Err(self.unusable(cause)),
        }
    }

    /// The server's key and certificate, which are made on first use.
    pub fn identity(&self) -> Result<Identity, StateError> {
        let path = self.0.join("key.json");
        let unusable = |cause| StateError::Identity { path: path.clone(), cause };
        if !path.exists() {
            stored::update(&path, |file: &mut KeyFile| {
                if file.key.is_empty() {
                    let Identity { certificate_pem, key_pem } = Identity::generate().map_err(unusable)?;
                    *file = KeyFile { certificate: certificate_pem, key: key_pem };
                }
                Ok::<_, StateError>(())
            })?;
        }
        let KeyFile { certificate, key } = stored::load(&path)?;
        let identity = Identity { certificate_pem: certificate, key_pem: key };
        identity.server_config().map_err(unusable)?;
        Ok(identity)
    }

    pub fn record(&self) -> Result<Record, StoreError> {
        stored::load(&self.0.join("server.json"))
    }

    pub(crate) fn save_record(&self, record: &Record) -> Result<(), StoreError> {
        let saved = self.reserve().lend(|| stored::save(&self.0.join("server.json"), record));
        // Commands need only to know where the server listens.
        let says_the_same = |old: Record| old.listen == record.listen && old.advertise == record.advertise;
        match saved {
            Err(error) if record.listen.is_some() && self.record().is_ok_and(says_the_same) => {
                log::warn!("{error}");
                Ok(())
            }
            saved => saved,
        }
    }

    fn unusable(&self, cause: io::Error) -> StateError {
        StateError::Unusable { path: self.0.clone(), cause }
    }
}
