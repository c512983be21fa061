//! What the ledger sets aside for sessions that are parked, and for their return.

use outboard_base::units::Size;

use super::{Counted, Holding, Ledger, Residence};
use crate::ids::SessionKey;

/// What keeps a parked session from returning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The tenant's other sessions have taken its limit.
    Limit,
    /// Other sessions have taken the card, or the swap.
    Room,
}

impl Ledger {
    /// Sets the residence of all of a session's holdings.
    pub fn set_residence(&mut self, session: SessionKey, residence: Residence) {
        for holding in self.accounts.get_mut(&session).into_iter().flat_map(|account| &mut account.holdings) {
            holding.residence = residence;
            holding.peak_bytes = holding.peak_bytes.max(holding.limited_bytes());
        }
    }

    /// Sets swap aside for all that a session holds. Returns whether there is that much.
    pub fn begin_parking(&mut self, session: SessionKey) -> bool {
        let most_bytes = self.needed_swap_bytes(Counted::All).max(self.swap_bytes);
        self.set_residence(session, Residence::Parking);
        let fits = self.needed_swap_bytes(Counted::All) <= most_bytes;
        if !fits {
            self.set_residence(session, Residence::Active);
        }
        fits
    }

    /// Checks that a parked session could hold all that it held before, if only the `counted` sessions were there.
    pub fn check_return(&self, session: SessionKey, counted: Counted) -> Result<(), Obstacle> {
        let Some(account) = self.accounts.get(&session) else { return Ok(()) };
        for parked in &account.holdings {
            let active = Holding { residence: Residence::Active, ..*parked };
            // A session that is larger than its lowered limit could otherwise never return.
            let limit_bytes = self.visible_bytes(parked.gpu, account.limit).max(active.limited_bytes());
            let limit = account.limit.and(Some(Size::Bytes(limit_bytes)));
            let left_bytes = self.left_of_limit_bytes(parked.gpu, &account.tenant, limit, counted);
            if active.limited_bytes() - parked.limited_bytes() > left_bytes {
                return Err(Obstacle::Limit);
            }
            if active.promised_bytes() > 0 && !self.occupancy(Some(session), parked.gpu, counted).allows(&active) {
                return Err(Obstacle::Room);
            }
        }
        Ok(())
    }
}
