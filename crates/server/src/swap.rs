//! The room for memory that is swapped off the cards: host memory, and spill files if the operator named a folder.

use std::fs::File;
use std::io;

use crate::ids::SessionKey;
use crate::ledger::Ledger;
use crate::spill::Spill;

/// The room for swapped memory.
pub struct Swap {
    /// The host memory for swapping, as long as pinned memory leaves that much.
    most_host_bytes: u64,
    spill: Option<Spill>,
}

impl Swap {
    /// Returns swap of at most `most_host_bytes` in host memory, with the rest in `spill`.
    pub fn new(most_host_bytes: u64, spill: Option<Spill>) -> Swap {
        Swap { most_host_bytes, spill }
    }

    /// Returns how much of the `needed_bytes` of swap has been promised in host memory, and not on disk.
    pub fn host_part_bytes(&self, needed_bytes: u64) -> u64 {
        self.spill.as_ref().map_or(needed_bytes, |spill| spill.given_host_bytes().min(needed_bytes))
    }

    /// Finds room for what the ledger has promised, and tells the ledger how much swap there is in all. At most
    /// `unpinned_bytes` of it is host memory. An error means that the disk lacks room.
    pub fn provide(&mut self, unpinned_bytes: u64, ledger: &mut Ledger) -> io::Result<()> {
        let host_bytes = self.most_host_bytes.min(unpinned_bytes);
        let Some(spill) = &mut self.spill else {
            ledger.swap_bytes = host_bytes;
            return Ok(());
        };
        spill.host_bytes = host_bytes;
        let provided = spill.provide(&ledger.swap_by_session());
        ledger.swap_bytes = spill.capacity_bytes();
        provided
    }

    /// Notes the room that an earlier server gave a session: its limit in host memory and its file, if it has them.
    /// [`Swap::provide`] must follow.
    pub fn restore(&mut self, key: SessionKey, host_bytes: Option<u64>, file: Option<File>) {
        if let Some(spill) = &mut self.spill {
            spill.restore(key, host_bytes, file);
        }
    }

    /// Returns the host memory of each session that has a spill file for the rest.
    pub fn host_limits(&self) -> impl Iterator<Item = (SessionKey, u64)> {
        self.spill.iter().flat_map(Spill::limits)
    }

    /// Takes the spill files that their workers have not been sent yet.
    pub fn take_unsent_files(&mut self) -> Vec<(SessionKey, File)> {
        match &mut self.spill {
            Some(spill) => std::mem::take(&mut spill.unsent),
            None => Vec::new(),
        }
    }
}
