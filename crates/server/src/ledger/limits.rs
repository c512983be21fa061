//! Changing the memory limit of a session that is open.

use outboard_base::units::Size;

use super::Ledger;
use crate::ids::SessionKey;

impl Ledger {
    /// Changes a session's limit. The session keeps what it holds, and gets no more while its tenant is past the limit.
    pub fn set_limit(&mut self, session: SessionKey, limit: Option<Size>) {
        let mut highest_limit = self.highest_limit(session);
        let gpus = || self.holdings(session).iter().map(|holding| holding.gpu);
        if gpus().any(|gpu| self.visible_bytes(gpu, limit) > self.visible_bytes(gpu, highest_limit)) {
            // A percentage may be above a size on one GPU, and below it on another.
            let sizes = gpus().flat_map(|gpu| [limit, highest_limit].map(|limit| self.visible_bytes(gpu, limit)));
            highest_limit = limit.and(sizes.max().map(Size::Bytes));
        }
        if let Some(account) = self.accounts.get_mut(&session) {
            account.limit = limit;
            account.highest_limit = highest_limit;
        }
    }

    /// Returns a limit that is as high as any that a session has had.
    pub fn highest_limit(&self, session: SessionKey) -> Option<Size> {
        self.accounts.get(&session)?.highest_limit
    }
}
