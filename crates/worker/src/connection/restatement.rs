//! The worker's own copy of all that its server knows of the session, which it restates to the next server.

use std::io;
use std::os::fd::OwnedFd;

use outboard_base::Map;
use outboard_protocol::calls::IpcKey;
use outboard_protocol::supervisor::{Channel, DeviceHoldings, Directive, Holdings, Restated, Status};

/// Memory or an event that one session offers to the other sessions of its tenant.
#[derive(Debug)]
pub struct IpcExport {
    /// The descriptors of the memory, or of the event's page. There are at most [`IpcExport::MAX_FILES`].
    pub files: Vec<OwnedFd>,
    /// What an importer needs to know beside the descriptors, in at most 4 KiB. The server does not read it.
    pub note: Vec<u8>,
}

impl IpcExport {
    /// The most descriptors that the server takes in one export.
    pub const MAX_FILES: usize = 200;
}

/// What a server must be told when it adopts this worker.
#[derive(Default)]
pub struct Restatement {
    /// All that needs no descriptor.
    pub holdings: Holdings,
    /// The session's IPC exports.
    pub exports: Map<IpcKey, IpcExport>,
    /// The session's spill file.
    pub spill_file: Option<OwnedFd>,
    /// The file in which the simulator counts memory.
    pub simulated_memory: Option<OwnedFd>,
}

impl Restatement {
    /// Returns what the session holds of one of its devices.
    pub fn device(&mut self, device: usize) -> Option<&mut DeviceHoldings> {
        self.holdings.devices.get_mut(device)
    }

    /// Notes a directive, unless a newer one has come before it.
    pub fn note_directive(&mut self, directive: &Directive) {
        if directive.serial < self.holdings.directive.serial {
            return;
        }
        for (held, &allowed_bytes) in self.holdings.devices.iter_mut().zip(&directive.allowed_bytes) {
            held.highest_allowance_bytes = held.highest_allowance_bytes.max(allowed_bytes);
        }
        self.holdings.directive.clone_from(directive);
    }

    /// Notes a status. Once that confirms the newest directive, the earlier allowances no longer count.
    pub fn note_status(&mut self, status: &Status) {
        let Holdings { devices, directive, .. } = &mut self.holdings;
        if status.serial == directive.serial {
            for (held, &allowed_bytes) in devices.iter_mut().zip(&directive.allowed_bytes) {
                held.highest_allowance_bytes = allowed_bytes;
            }
        }
        self.holdings.status.clone_from(status);
    }

    /// Sends all of it to a server.
    pub fn send(&self, server: &Channel) -> io::Result<()> {
        for (&key, export) in &self.exports {
            server.send(&Restated::Export { key, note: export.note.clone() }, &export.files)?;
        }
        if let Some(file) = &self.spill_file {
            server.send(&Restated::SpillFile, &[file])?;
        }
        if let Some(file) = &self.simulated_memory {
            server.send(&Restated::SimulatedMemory, &[file])?;
        }
        server.tell(&Restated::Holdings(self.holdings.clone()))
    }
}
