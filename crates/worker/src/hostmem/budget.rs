//! How much of the host's memory the server lets the session hold.

use crate::connection::ServerChannel;

/// The session's host memory, as far as the server has agreed to it.
pub struct Budget {
    server: ServerChannel,
    /// Pinned, managed and mirrored memory, and what `cuMemCreate` has put on the host.
    program_bytes: u64,
    staging_bytes: u64,
    is_staging_over_limit: bool,
}

impl Budget {
    /// Starts with nothing held.
    pub fn new(server: ServerChannel) -> Budget {
        Budget { server, program_bytes: 0, staging_bytes: 0, is_staging_over_limit: false }
    }

    /// Asks the server for `bytes` more for the program. An error is a line for the user, which names the limit.
    pub fn charge(&mut self, bytes: u64) -> Result<(), String> {
        let program_bytes = self.program_bytes.saturating_add(bytes);
        self.server.hold_host_memory(program_bytes.saturating_add(self.staging_bytes))?;
        self.program_bytes = program_bytes;
        Ok(())
    }

    /// Undoes [`Budget::charge`].
    pub fn refund(&mut self, bytes: u64) {
        self.program_bytes = self.program_bytes.saturating_sub(bytes);
        let _ = self.server.hold_host_memory(self.program_bytes + self.staging_bytes);
    }

    /// Tells the server how much staging there is now. A copy is never refused for its staging.
    pub fn set_staging(&mut self, bytes: u64) {
        let is_agreed = bytes == self.staging_bytes || self.server.hold_host_memory(self.program_bytes + bytes).is_ok();
        self.is_staging_over_limit = !is_agreed;
        if is_agreed {
            self.staging_bytes = bytes;
        }
    }

    /// Whether the server has refused the latest staging, so that each stream should use one block at a time.
    pub fn is_staging_over_limit(&self) -> bool {
        self.is_staging_over_limit
    }
}
