//! Where each session's swapped memory goes: host memory while there is some, and a file for the rest.
//!
//! Each session has a file of its own, with no name. Its blocks are allocated before the memory that may need them is
//! granted, so a disk that fills refuses new allocations and loses no old ones.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, Mode};

use crate::ids::SessionKey;
use crate::machine::free_disk_bytes;

/// Memory moves in whole chunks, so a file may get up to two more of the largest than the sums say.
const MARGIN_BYTES: u64 = 128 << 20;
/// Files grow in steps of this.
const STEP_BYTES: u64 = 64 << 20;
/// What the files together leave free, as the disk may be the state folder's or the system's.
const KEPT_FREE_BYTES: u64 = 64 << 20;

/// The room that one session has for its swapped memory.
#[derive(Default)]
struct Allotment {
    host_bytes: u64,
    disk_bytes: u64,
    file: Option<File>,
}

/// The room of all sessions, on a server that may swap to disk.
pub struct Spill {
    folder: PathBuf,
    /// The host memory that sessions may be given. Lowering it takes nothing back.
    pub host_bytes: u64,
    allotments: BTreeMap<SessionKey, Allotment>,
    /// Files that their workers have not been sent yet.
    pub unsent: Vec<(SessionKey, File)>,
}

/// Creates a private file with no name. On a file system that cannot do that, as in some containers, the file loses its
/// name before anything is in it.
fn create(folder: &Path) -> io::Result<File> {
    let file = tempfile::tempfile_in(folder)?;
    rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    Ok(file)
}

impl Spill {
    /// Makes `folder`, and checks that files can be allocated in it. A disk that is full for now is no error.
    pub fn open(folder: &Path, host_bytes: u64) -> io::Result<Spill> {
        outboard_base::files::create_private_dir(folder)?;
        match create(folder).and_then(|file| Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, 4096)?)) {
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                log::warn!("nothing can spill to {} until its disk has room: {error}", folder.display());
            }
            tried => tried?,
        }
        Ok(Spill { folder: folder.into(), host_bytes, allotments: BTreeMap::new(), unsent: Vec::new() })
    }

    /// Returns what host memory and the disk could hold between them.
    pub fn capacity_bytes(&self) -> u64 {
        let free_bytes = free_disk_bytes(&self.folder).unwrap_or(0);
        let ours_bytes: u64 = self.allotments.values().map(|allotment| allotment.disk_bytes).sum();
        self.host_bytes + (ours_bytes + free_bytes).saturating_sub(2 * MARGIN_BYTES)
    }

    /// Returns the host memory that sessions have been given.
    pub fn given_host_bytes(&self) -> u64 {
        self.allotments.values().map(|allotment| allotment.host_bytes).sum()
    }

    /// Notes the room that an earlier server gave a session. [`Spill::provide`] must follow, and cuts the host memory
    /// down to the session's need.
    pub fn restore(&mut self, key: SessionKey, host_bytes: Option<u64>, file: Option<File>) {
        // The length of a file from a worker says nothing of the blocks that it has.
        let metadata = file.as_ref().and_then(|file| file.metadata().ok());
        let disk_bytes = metadata.map_or(0, |metadata| metadata.len().min(metadata.blocks() * 512));
        self.allotments.insert(key, Allotment { host_bytes: host_bytes.unwrap_or(u64::MAX), disk_bytes, file });
    }

    /// Finds each session room for what it may have to swap: in host memory while there is some, and else on disk.
    pub fn provide(&mut self, needs: &BTreeMap<SessionKey, u64>) -> io::Result<()> {
        self.allotments.retain(|key, _| needs.contains_key(key));
        for (key, allotment) in &mut self.allotments {
            allotment.host_bytes = allotment.host_bytes.min(needs[key]);
        }
        let mut free_bytes = self.host_bytes.saturating_sub(self.given_host_bytes());
        for (&key, &need_bytes) in needs {
            let allotment = self.allotments.entry(key).or_default();
            let more_bytes = (need_bytes - allotment.host_bytes).min(free_bytes);
            allotment.host_bytes += more_bytes;
            free_bytes -= more_bytes;
            let rest_bytes = need_bytes - allotment.host_bytes;
            let disk_bytes = (rest_bytes + MARGIN_BYTES).next_multiple_of(STEP_BYTES);
            if rest_bytes == 0 || disk_bytes <= allotment.disk_bytes {
                continue;
            }
            let room_bytes = free_disk_bytes(&self.folder).unwrap_or(u64::MAX).saturating_sub(KEPT_FREE_BYTES);
            if disk_bytes - allotment.disk_bytes > room_bytes {
                return Err(ErrorKind::StorageFull.into());
            }
            let file = match &allotment.file {
                Some(file) => file.try_clone()?,
                None => create(&self.folder)?,
            };
            if let Err(error) = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, disk_bytes) {
                // A failure may leave some of the blocks allocated.
                let _ = file.set_len(allotment.disk_bytes);
                return Err(error.into());
            }
            if allotment.file.is_none() {
                self.unsent.push((key, file.try_clone()?));
            }
            allotment.disk_bytes = disk_bytes;
            allotment.file = Some(file);
        }
        Ok(())
    }

    /// Returns the host memory of each session that has a file for the rest.
    pub fn limits(&self) -> impl Iterator<Item = (SessionKey, u64)> {
        let with_file = self.allotments.iter().filter(|(_, allotment)| allotment.file.is_some());
        with_file.map(|(key, allotment)| (*key, allotment.host_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_memory_comes_first_and_a_full_disk_takes_nothing_away() {
        const MIB: u64 = 1 << 20;
        let folder = tempfile::tempdir().unwrap();
        let [a, b] = [1, 2].map(SessionKey);
        let mut spill = Spill::open(folder.path(), 100 * MIB).unwrap();
        spill.provide(&[(a, 64 * MIB), (b, 64 * MIB)].into()).unwrap();
        assert_eq!(Vec::from_iter(spill.limits()), [(b, 36 * MIB)]);
        assert!(spill.provide(&[(a, 64 * MIB), (b, 1 << 62)].into()).is_err());
        assert_eq!(spill.unsent[0].1.metadata().unwrap().len(), 192 * MIB);
        spill.provide(&[(b, 64 * MIB)].into()).unwrap();
        assert_eq!((Vec::from_iter(spill.limits()), spill.unsent.len()), (vec![(b, 64 * MIB)], 1));
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
