//! Memory that the driver takes for a session by itself. It counts against the tenant's limit, and never leaves the card.

use super::{Holding, Ledger};
use crate::sessions::SessionKey;

impl Ledger {
    /// For what a worker is about to have the driver take. Less is never refused.
    pub fn declare_overhead(&mut self, session: SessionKey, device: usize, declared_bytes: u64) -> bool {
        self.change_overhead(session, device, |old| Holding { declared_bytes, ..*old })
    }

    /// Returns whether anybody uses the GPU.
    pub fn begin_audit(&mut self, gpu: usize) -> bool {
        let holdings = self.accounts.values_mut().flat_map(|account| &mut account.holdings);
        holdings.filter(|holding| holding.gpu == gpu).for_each(|holding| holding.peak_bytes = holding.granted_bytes);
        self.on(gpu, true).next().is_some()
    }

    /// Counts what a session was seen to hold since the audit began. False if it cannot be granted that much.
    pub fn audit(&mut self, session: SessionKey, gpu: usize, held_bytes: u64) -> bool {
        let held_bytes = held_bytes.saturating_sub(self.budgets[gpu].context_bytes);
        let Some(device) = self.holdings(session).iter().position(|holding| holding.gpu == gpu) else {
            return held_bytes == 0;
        };
        self.change_overhead(session, device, |old| Holding {
            measured_bytes: held_bytes.saturating_sub(old.peak_bytes + old.imported_bytes),
            ..*old
        })
    }

    pub fn granted_on(&self, session: SessionKey, gpu: usize) -> u64 {
        let holding = self.holdings(session).iter().find(|holding| holding.gpu == gpu);
        holding.map_or(0, |holding| holding.granted_bytes + holding.overhead_bytes())
    }

    /// `session` has been handed something that `owner` shares, which is among what that keeps on the card for good.
    pub fn note_import(&mut self, session: SessionKey, owner: SessionKey) {
        let shared_bytes: u64 = self.holdings(owner).iter().map(|holding| holding.fixed_bytes).sum();
        let limit = self.accounts.get(&session).and_then(|account| account.limit);
        for device in 0..self.holdings(session).len() {
            let most_bytes = self.visible_bytes(self.holdings(session)[device].gpu, limit);
            if let Some(holding) = self.holding(session, device) {
                holding.imported_bytes = most_bytes.min(holding.imported_bytes + shared_bytes);
            }
        }
    }

    fn change_overhead(&mut self, session: SessionKey, device: usize, change: impl Fn(&Holding) -> Holding) -> bool {
        let (Some(account), Some(old)) = (self.accounts.get(&session), self.holdings(session).get(device)) else {
            return false;
        };
        let new = change(old);
        let more_bytes = new.overhead_bytes().saturating_sub(old.overhead_bytes());
        let fits = more_bytes == 0
            || (more_bytes <= self.within_limit(new.gpu, &account.tenant, account.limit, false)
                && self.prospect(Some(session), new.gpu, false).allows(&new));
        self.holding(session, device).filter(|_| fits).map(|old| *old = new).is_some()
    }
}
