//! Memory that the driver takes for a session by itself. It counts against the tenant's limit, and never leaves the card.

use super::{Holding, Ledger, Standing};
use crate::sessions::SessionKey;

impl Holding {
    /// As it would be if the audit found `held_bytes` beside its context.
    fn measured_at(&self, held_bytes: u64) -> Holding {
        Holding { measured_bytes: held_bytes.saturating_sub(self.peak_bytes + self.imported_bytes), ..*self }
    }
}

impl Ledger {
    /// For what a worker is about to have the driver take. Less is never refused.
    pub fn declare_overhead(&mut self, session: SessionKey, device: usize, declared_bytes: u64) -> bool {
        self.change_overhead(session, device, Standing::Ending, |old| Holding { declared_bytes, ..*old })
    }

    /// Whether [`Ledger::declare_overhead`] would agree if only the `counted` sessions were there.
    pub fn could_declare_overhead(
        &self,
        session: SessionKey,
        device: usize,
        declared_bytes: u64,
        counted: Standing,
    ) -> bool {
        self.with_overhead(session, device, counted, |old| Holding { declared_bytes, ..*old }).is_some()
    }

    /// Returns whether anybody uses the GPU.
    pub fn begin_audit(&mut self, gpu: usize) -> bool {
        let holdings = self.accounts.values_mut().flat_map(|account| &mut account.holdings);
        holdings.filter(|holding| holding.gpu == gpu).for_each(|holding| holding.peak_bytes = holding.granted_bytes);
        self.on(gpu, Standing::Ending).next().is_some()
    }

    /// Counts what a session was seen to hold since the audit began. False if it cannot be granted that much.
    pub fn audit(&mut self, session: SessionKey, gpu: usize, held_bytes: u64) -> bool {
        let held_bytes = held_bytes.saturating_sub(self.budgets[gpu].context_bytes);
        let Some(device) = self.holdings(session).iter().position(|holding| holding.gpu == gpu) else {
            return held_bytes == 0;
        };
        // The memory is taken already, so what is certain to come back does not count against it.
        self.change_overhead(session, device, Standing::Doubtful, |old| old.measured_at(held_bytes))
    }

    /// Notes whether a session would still pass the audit if it held `held_bytes`.
    pub fn foresee_audit(&mut self, session: SessionKey, gpu: usize, held_bytes: u64) {
        let Some(device) = self.holdings(session).iter().position(|holding| holding.gpu == gpu) else { return };
        let held_bytes = held_bytes.saturating_sub(self.budgets[gpu].context_bytes);
        let passes =
            self.with_overhead(session, device, Standing::Doubtful, |old| old.measured_at(held_bytes)).is_some();
        if let Some(holding) = self.holding(session, device) {
            holding.driver_is_full = !passes;
        }
    }

    /// Whether a session may load more code or instantiate more graphs, whose size nobody knows beforehand.
    pub fn driver_may_grow(&self, session: SessionKey) -> bool {
        !self.holdings(session).iter().any(|holding| holding.driver_is_full)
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

    fn change_overhead(
        &mut self,
        session: SessionKey,
        device: usize,
        counted: Standing,
        change: impl Fn(&Holding) -> Holding,
    ) -> bool {
        let Some(new) = self.with_overhead(session, device, counted, change) else { return false };
        if let Some(old) = self.holding(session, device) {
            *old = new;
        }
        true
    }

    /// The changed holding, if it fits.
    fn with_overhead(
        &self,
        session: SessionKey,
        device: usize,
        counted: Standing,
        change: impl Fn(&Holding) -> Holding,
    ) -> Option<Holding> {
        let account = self.accounts.get(&session)?;
        let old = account.holdings.get(device)?;
        let new = change(old);
        let more_bytes = new.overhead_bytes().saturating_sub(old.overhead_bytes());
        let fits = more_bytes == 0
            || (more_bytes <= self.within_limit(new.gpu, &account.tenant, account.limit, counted)
                && self.prospect(Some(session), new.gpu, counted).allows(&new));
        fits.then_some(new)
    }
}
