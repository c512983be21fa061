//! Disk space that the state folder holds back, so that its small files can be replaced when the disk is full.
//!
//! A file is replaced by writing a new one beside it. Without room for that, no token could be revoked and no server
//! could start.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

/// What is held back beyond the size of the file of tokens.
const MARGIN_BYTES: u64 = 1 << 20;

/// The file `reserve` in a state folder. Whoever changes the file holds a lock on the folder.
pub struct Reserve {
    pub(super) folder: PathBuf,
    /// The file of tokens, which is the largest that may need replacing.
    pub(super) tokens: PathBuf,
}

impl Reserve {
    fn path(&self) -> PathBuf {
        self.folder.join("reserve")
    }

    /// Makes the reserve as large as it should be, or as the disk allows.
    pub(crate) fn fill(&self) {
        if let Ok(folder) = File::open(&self.folder)
            && folder.try_lock().is_ok()
        {
            let _ = self.grow();
        }
    }

    /// Frees the reserve for as long as `write` takes. Where no server has made one, it only calls `write`.
    pub fn lend<T>(&self, write: impl FnOnce() -> T) -> T {
        // Without the lock, the server could fill the reserve again before `write` has had the room.
        let _folder = File::open(&self.folder).and_then(|folder| folder.lock().map(|()| folder));
        let is_freed = fs::remove_file(self.path()).is_ok();
        let outcome = write();
        if is_freed {
            let _ = self.grow();
        }
        outcome
    }

    fn grow(&self) -> io::Result<()> {
        let wanted_bytes = MARGIN_BYTES + fs::metadata(&self.tokens).map_or(0, |tokens| tokens.len());
        let lacking_bytes = wanted_bytes.saturating_sub(fs::metadata(self.path()).map_or(0, |reserve| reserve.len()));
        if lacking_bytes > 0 {
            let mut file = File::options().create(true).append(true).mode(0o600).open(self.path())?;
            // Zeros would take no room on a file system that compresses.
            io::copy(&mut File::open("/dev/urandom")?.take(lacking_bytes), &mut file)?;
        }
        Ok(())
    }
}
