//! One session's part of one GPU, and the rule that says whether the holdings of a GPU fit together.

use crate::ids::GpuIndex;

/// How much of a holding is set aside on the card. In every state but the first, swap is set aside for all the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Residence {
    /// The session is not parked.
    #[default]
    Active,
    /// The session is being parked, and may still have all its memory on the card.
    Parking,
    /// The session is parked, and only what cannot be swapped is on the card.
    FloorOnly,
    /// The session is parked, and has nothing on the card.
    Off,
    /// As [`Residence::Off`], but the tenant's limit still counts the holding. This shows whether parking would help.
    SupposedlyOff,
}

/// One session's part of one GPU.
#[derive(Clone, Debug, Default)]
pub struct Holding {
    /// The GPU.
    pub gpu: GpuIndex,
    /// Whether the session is parked.
    pub residence: Residence,
    /// The credit that the worker has been granted.
    pub granted_bytes: u64,
    /// The part of the grant that the program has allocated.
    pub used_bytes: u64,
    /// The part of the allocations that is off the card.
    pub swapped_bytes: u64,
    /// The part of the grant that can never leave the card.
    pub fixed_bytes: u64,
    /// How much of the grant its tenant's reserve may cover. That part is not swapped out, unless the session is parked.
    pub(super) reserve_bytes: u64,
    /// The size of the driver's context. It counts only from the first use, since a process that is given eight GPUs
    /// often touches only one.
    pub(super) context_bytes: u64,
    /// The overhead that the worker has declared.
    pub(super) declared_bytes: u64,
    /// The overhead that the audit has measured.
    pub(super) measured_bytes: u64,
    /// Whether the audit found the driver to hold so much that a little more would end the session.
    pub(super) driver_is_full: bool,
    /// The most that was granted since the current audit began.
    pub(super) peak_bytes: u64,
    /// The most that the session may have mapped of other sessions' memory, which NVML may count as its own.
    pub(super) imported_bytes: u64,
}

impl Holding {
    /// Returns the overhead: what the driver holds by itself, beyond the context and the grant. Overhead counts against
    /// the tenant's limit, and never leaves the card.
    pub(super) fn overhead_bytes(&self) -> u64 {
        self.declared_bytes.max(self.measured_bytes)
    }

    /// Returns the part of the grant that is kept on the card for its tenant's reserve.
    pub fn reserved_bytes(&self) -> u64 {
        if self.is_parked() { 0 } else { self.granted_bytes.min(self.reserve_bytes) }
    }

    /// Returns the part of the grant that no other session can have swapped out.
    fn unswappable_bytes(&self) -> u64 {
        self.fixed_bytes.max(self.reserved_bytes())
    }

    /// Returns the most that the session can have on the card.
    pub fn promised_bytes(&self) -> u64 {
        self.floor_bytes() + self.movable_bytes()
    }

    /// Whether the session is parked.
    pub fn is_parked(&self) -> bool {
        !matches!(self.residence, Residence::Active | Residence::Parking)
    }

    /// Returns what counts against the tenant's limit.
    pub(super) fn limited_bytes(&self) -> u64 {
        match self.residence {
            Residence::Off => 0,
            Residence::FloorOnly => self.fixed_bytes + self.overhead_bytes(),
            _ => self.granted_bytes + self.overhead_bytes(),
        }
    }

    /// Returns what parking the session takes of swap.
    fn parked_bytes(&self) -> u64 {
        match self.residence {
            Residence::Active => 0,
            Residence::FloorOnly => self.used_bytes.saturating_sub(self.fixed_bytes),
            _ => self.used_bytes + self.context_bytes + self.overhead_bytes(),
        }
    }

    /// Returns what stays on the card when the session is swapped out.
    pub fn floor_bytes(&self) -> u64 {
        match self.residence {
            Residence::Off | Residence::SupposedlyOff => 0,
            _ => self.unswappable_bytes() + self.context_bytes + self.overhead_bytes(),
        }
    }

    /// Returns the part of the grant that can be swapped out.
    pub(super) fn movable_bytes(&self) -> u64 {
        if self.is_parked() { 0 } else { self.granted_bytes.saturating_sub(self.unswappable_bytes()) }
    }

    /// Returns the holding as it would be if the audit found `held_bytes` beside the context.
    pub(super) fn measured_at(&self, held_bytes: u64) -> Holding {
        Holding { measured_bytes: held_bytes.saturating_sub(self.peak_bytes + self.imported_bytes), ..*self }
    }
}

/// Returns what each of one GPU's holdings may have to put in swap.
///
/// The scheduler evicts only what does not fit. But it may take all of that from any one holding, and each worker keeps
/// its buffers for the next time.
pub fn swap_needs<'a>(
    pool_bytes: u64,
    holdings: impl Iterator<Item = &'a Holding> + Clone,
) -> impl Iterator<Item = u64> {
    let promised_bytes: u64 = holdings.clone().map(Holding::promised_bytes).sum();
    let excess_bytes = promised_bytes.saturating_sub(pool_bytes);
    holdings.map(move |holding| {
        holding.movable_bytes().min(excess_bytes).max(holding.swapped_bytes).max(holding.parked_bytes())
    })
}

/// One GPU with the holdings of all sessions but one. It tells what that one session could hold.
pub struct Occupancy<'a> {
    /// How much of the GPU the pool may use.
    pub pool_bytes: u64,
    /// The holdings of the other sessions.
    pub others: Vec<&'a Holding>,
    /// The swap that this GPU may use.
    pub swap_bytes: u64,
}

impl Occupancy<'_> {
    /// Returns whether `holding` fits: each session could be wholly on the card while all others are swapped out, and
    /// swap has room for what leaves the card.
    pub fn allows(&self, holding: &Holding) -> bool {
        let all = self.others.iter().copied().chain([holding]);
        let floors_bytes: u64 = all.clone().map(Holding::floor_bytes).sum();
        let largest_bytes = all.clone().map(Holding::movable_bytes).max().unwrap_or(0);
        floors_bytes + largest_bytes <= self.pool_bytes
            && swap_needs(self.pool_bytes, all).sum::<u64>() <= self.swap_bytes
    }

    /// Returns the most that could be added to the grant of `holding`, up to `most_bytes`, by a binary search.
    pub fn room_bytes(&self, holding: &Holding, mut most_bytes: u64) -> u64 {
        let mut least_bytes = 0;
        while least_bytes < most_bytes {
            let bytes = least_bytes.midpoint(most_bytes + 1);
            if self.allows(&Holding { granted_bytes: holding.granted_bytes + bytes, ..*holding }) {
                least_bytes = bytes;
            } else {
                most_bytes = bytes - 1;
            }
        }
        least_bytes
    }
}
