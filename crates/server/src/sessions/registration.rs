//! The guard that takes a session out of the table again.

use std::sync::Arc;

use crate::ids::SessionKey;
use crate::session_files::SessionFiles;
use crate::table::SharedTable;

/// A session's entry in the table. Dropping it frees all that the session held, so the worker must be gone first.
pub struct RegisteredSession {
    /// The table.
    pub table: Arc<SharedTable>,
    /// The session's key in the table.
    pub key: SessionKey,
    /// What users call the session.
    pub id: String,
    /// The name of the session's tenant.
    pub tenant: String,
    /// The session's files in the state folder.
    pub files: SessionFiles,
}

impl Drop for RegisteredSession {
    fn drop(&mut self) {
        self.files.remove();
        // Closing the exports' descriptors frees their memory, and is too slow to be done under the lock.
        let exports = self.table.lock().ipc_exports.withdraw_all(&self.tenant, self.key);
        drop(exports);
        self.table.lock().remove(self.key);
        self.table.notify();
    }
}
