//! Tenants' reserves: the memory that stays on a card whatever other sessions need.
//!
//! A reserve covers the first memory that its tenant's sessions are granted on a GPU. What it covers counts as fixed, so
//! a grant within the reserve is refused if it could not stay on the card.

use outboard_base::units::Size;

use super::{Counted, Holding, Ledger};
use crate::ids::{DeviceIndex, GpuIndex, SessionKey};

impl Ledger {
    /// Changes the reserve of a session's tenant. [`Ledger::settle_reserves`] applies it to what is granted already.
    pub fn set_reserve(&mut self, session: SessionKey, reserve: Option<Size>) {
        if let Some(account) = self.accounts.get_mut(&session) {
            account.reserve = reserve;
        }
    }

    /// Lets each reserve cover as much as it should, as when it has changed or one of its sessions has ended. A change
    /// that would break a promise to another session is left for a later call. Returns the sessions that have changed.
    pub fn settle_reserves(&mut self) -> Vec<SessionKey> {
        let mut changed = Vec::new();
        for session in Vec::from_iter(self.accounts.keys().copied()) {
            for device in (0..self.holdings(session).len()).map(DeviceIndex) {
                if self.fit_to_reserve(session, device) {
                    changed.push(session);
                }
            }
        }
        changed
    }

    /// Gives a holding what its tenant's other sessions leave of the reserve, if that fits. Returns whether that
    /// changed anything.
    pub(super) fn fit_to_reserve(&mut self, session: SessionKey, device: DeviceIndex) -> bool {
        let (Some(old), Some(new)) = (self.holding(session, device), self.for_growth(session, device)) else {
            return false;
        };
        if new.reserved_bytes() == old.reserved_bytes() {
            return false;
        }
        let fits = self.occupancy(Some(session), new.gpu, Counted::All).allows(&new);
        self.store(session, device, fits.then_some(new))
    }

    /// Returns a copy of a holding to which a grant can be added: it has a context, and its part of the reserve.
    pub(super) fn for_growth(&self, session: SessionKey, device: DeviceIndex) -> Option<Holding> {
        let account = self.accounts.get(&session)?;
        let holding = self.with_context(session, device)?;
        let reserve_bytes = self.left_of_reserve_bytes(holding.gpu, &account.tenant, account.reserve, Some(session));
        Some(Holding { reserve_bytes, ..holding })
    }

    /// Returns what a tenant's staying sessions, but for `left_out`, leave of its reserve on a GPU.
    pub(super) fn left_of_reserve_bytes(
        &self,
        gpu: GpuIndex,
        tenant: &str,
        reserve: Option<Size>,
        left_out: Option<SessionKey>,
    ) -> u64 {
        if reserve.is_none() {
            return 0;
        }
        let accounts = self.accounts_on(gpu, Counted::Staying);
        let others = accounts.filter(|(key, account, _)| account.tenant == tenant && Some(*key) != left_out);
        let covered_bytes = others.map(|(.., holding)| holding.reserved_bytes()).sum();
        self.visible_bytes(gpu, reserve).saturating_sub(covered_bytes)
    }
}
