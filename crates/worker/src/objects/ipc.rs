//! What a session offers to the other processes of its tenant.
//!
//! Exports travel through the server as descriptors, so no handle that a client holds means anything to another
//! tenant's driver.

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::IpcKey;

use crate::connection::{IpcExport, ServerChannel};
use crate::driver::CudaResult;

/// The session's exports. Memory with more descriptors than one export can hold takes a chain of exports.
pub struct IpcExports {
    server: ServerChannel,
    /// The export that follows each in its chain.
    next_in_chain: Map<IpcKey, IpcKey>,
}

impl IpcExports {
    /// Starts with no exports.
    pub fn new(server: ServerChannel) -> IpcExports {
        IpcExports { server, next_in_chain: Map::default() }
    }

    /// Publishes an export, which is withdrawn together with the chain that starts at `next`.
    ///
    /// A session that is moving here names the `key` that the export had before.
    pub fn publish(&mut self, export: IpcExport, next: Option<IpcKey>, key: Option<IpcKey>) -> CudaResult<IpcKey> {
        let key = self.server.publish(export, key).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        if let Some(next) = next {
            self.next_in_chain.insert(key, next);
        }
        Ok(key)
    }

    /// Returns the key and the note of each export.
    pub fn list(&self) -> Vec<(IpcKey, Vec<u8>)> {
        self.server.exports()
    }

    /// Takes back an export, and the rest of its chain.
    pub fn withdraw(&mut self, key: IpcKey) {
        let mut next = Some(key);
        while let Some(key) = next {
            self.server.withdraw(key);
            next = self.next_in_chain.remove(&key);
        }
    }

    /// Returns an export of any process of the tenant.
    pub fn fetch(&self, key: IpcKey) -> CudaResult<IpcExport> {
        self.server.fetch(key).ok_or(CUDA_ERROR_NOT_FOUND)
    }
}
