//! A server's folder: its key, its tokens, its socket, and the record of where it listens.

mod reserve;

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

pub use self::reserve::Reserve;

/// The folder in which a server keeps its state.
#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

/// Where the latest server listened. The record outlasts the server, so that tokens can be made while none runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The server's process id.
    pub pid: u32,
    /// The TCP address that the server bound, unless it had no port.
    pub listen: Option<SocketAddr>,
    /// The `HOST:PORT` that goes into addresses.
    pub advertise: Option<String>,
}

impl Stored for Record {
    const FORMAT: u32 = 1;
}

/// The server's key and certificate. They share a file, so that a crash cannot leave a key with another's certificate.
#[derive(Default, Serialize, Deserialize)]
struct KeyFile {
    certificate: String,
    key: String,
}

impl Stored for KeyFile {
    const FORMAT: u32 = 1;
}

/// Why a state folder cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum StateError {
    /// One of the folder's files cannot be read or written.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The key or the certificate is unusable.
    #[error("{}: {cause}", path.display())]
    Identity {
        /// The key file.
        path: PathBuf,
        /// What is wrong with it.
        cause: IdentityError,
    },
    /// The folder cannot be made or locked.
    #[error("cannot use {} as the state folder: {cause}; name another with --state-dir", path.display())]
    Unusable {
        /// The folder.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// Another server runs in this folder.
    #[error("a server is already running in {}; end it with `outboard stop`, or give another --state-dir", .0.display())]
    InUse(PathBuf),
}

impl StateDir {
    /// Names the state folder at `path`, which need not exist.
    pub fn new(path: &Path) -> StateDir {
        StateDir(std::path::absolute(path).unwrap_or(path.into()))
    }

    /// Returns the folder's absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the path of the server's own Unix socket.
    pub fn socket(&self) -> PathBuf {
        self.0.join(folders::SOCKET_NAME)
    }

    /// Returns the folder that can be mounted into containers. It holds only a second socket, on which even root needs
    /// a token.
    pub fn guests(&self) -> PathBuf {
        self.0.join("guests")
    }

    /// Makes the socket in [`StateDir::guests`]. The caller must hold the state folder's lock. An existing folder is
    /// kept, as containers may have it mounted.
    pub(crate) fn bind_guests(&self) -> io::Result<UnixListener> {
        let folder = self.guests();
        let path = folder.join(folders::SOCKET_NAME);
        fs::create_dir_all(&folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    }

    /// Returns the path of the file of tokens.
    pub fn tokens(&self) -> PathBuf {
        self.0.join("tokens.json")
    }

    /// Returns the path of the file that a running server holds a lock on. Only the server's user may open it.
    pub fn lock_file(&self) -> PathBuf {
        self.0.join("server.lock")
    }

    /// Returns the disk space that is held back for replacing this folder's files.
    pub fn reserve(&self) -> Reserve {
        Reserve { folder: self.0.clone(), tokens: self.tokens() }
    }

    /// Returns the path of a detached server's log.
    pub fn log(&self) -> PathBuf {
        self.0.join("server.log")
    }

    /// Makes the folder, for this user alone, unless it exists.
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

    /// Returns the server's key and certificate, which are made on first use.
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

    /// Reads where the latest server listened.
    pub fn record(&self) -> Result<Record, StoreError> {
        stored::load(&self.0.join("server.json"))
    }

    /// Saves where this server listens. A failure is only logged if the old record says the same of that.
    pub(crate) fn save_record(&self, record: &Record) -> Result<(), StoreError> {
        let saved = self.reserve().lend(|| stored::save(&self.0.join("server.json"), record));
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
