//! Who has been promised how much of each GPU's memory. The ledger does no I/O and reads no clock.
//!
//! What is granted can always be used: each session fits on the card beside what the others cannot take off it, and
//! swap has room for what they do take off. No grant takes a tenant past its limit on a GPU. What does not fit is
//! refused, and nothing is taken back from a live session, even if its limit is lowered.

mod holding;
mod limits;
mod parking;
mod reserves;

use std::collections::BTreeMap;

use outboard_base::units::Size;
use outboard_protocol::supervisor::DeviceHoldings;

pub use self::holding::{Holding, Residence};
use self::holding::{Occupancy, swap_needs};
pub use self::parking::Obstacle;
use crate::ids::{DeviceIndex, GpuIndex, SessionKey};
use crate::tokens::Tenant;

/// Credit beyond the need is granted in multiples of the driver's page size.
const GRANULE_BYTES: u64 = 2 << 20;
/// A card with room for fewer contexts than this may really be full, since the driver takes memory that nobody counts.
const MARGIN_CONTEXTS: u64 = 5;

/// How much of one GPU the pool may use.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The most that all sessions together may have on the card.
    pub pool_bytes: u64,
    /// What the driver itself takes for each process that uses the GPU.
    pub context_bytes: u64,
}

/// Whether a session's memory is about to be freed. A session that is doubtful or ending is said to be *leaving*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    /// The session goes on.
    Staying,
    /// The session's client has probably died. If the client dials again, the session stays.
    Doubtful,
    /// The session's worker is about to exit.
    Ending,
}

/// Which sessions a sum takes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counted {
    /// Every session, which gives the memory that is taken now.
    All,
    /// The sessions that are staying or doubtful.
    NotEnding,
    /// The sessions that will be left when those that are leaving have gone.
    Staying,
}

/// All that one session holds.
struct Account {
    tenant: String,
    /// The tenant's limit on each GPU.
    limit: Option<Size>,
    /// A limit that is as high as any that the session has had, and so covers all that it may hold.
    highest_limit: Option<Size>,
    /// How much of each GPU the tenant's sessions together keep from being swapped out.
    reserve: Option<Size>,
    status: Status,
    /// The holdings, by [`DeviceIndex`].
    holdings: Vec<Holding>,
}

impl Account {
    fn is_leaving(&self) -> bool {
        self.status != Status::Staying
    }

    fn is_counted(&self, counted: Counted) -> bool {
        match counted {
            Counted::All => true,
            Counted::NotEnding => self.status != Status::Ending,
            Counted::Staying => self.status == Status::Staying,
        }
    }
}

/// How busy a GPU is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// How many sessions have the GPU.
    pub sessions: u32,
    /// How much of their allocations is on the card.
    pub used_bytes: u64,
}

/// The accounts of all sessions.
pub struct Ledger {
    /// The budgets, by [`GpuIndex`].
    budgets: Vec<Budget>,
    accounts: BTreeMap<SessionKey, Account>,
    /// The room for what is off the cards, in host memory and on disk together.
    pub swap_bytes: u64,
}

// Opening and closing accounts.
impl Ledger {
    /// Returns an empty ledger, with no swap.
    pub fn new(budgets: Vec<Budget>) -> Ledger {
        Ledger { budgets, accounts: BTreeMap::new(), swap_bytes: 0 }
    }

    /// Opens an empty account on `gpus`.
    pub fn open(&mut self, session: SessionKey, tenant: &str, limit: Option<Size>, gpus: &[GpuIndex]) {
        let holdings = gpus.iter().map(|&gpu| Holding { gpu, ..Holding::default() }).collect();
        self.accounts.insert(
            session,
            Account {
                tenant: tenant.into(),
                limit,
                highest_limit: limit,
                reserve: None,
                status: Status::Staying,
                holdings,
            },
        );
    }

    /// Notes that a session's worker is about to exit.
    pub fn begin_closing(&mut self, session: SessionKey) {
        if let Some(account) = self.accounts.get_mut(&session) {
            account.status = Status::Ending;
        }
    }

    /// Notes that a session's client has probably died. Returns whether that changed anything.
    pub fn mark_doubtful(&mut self, session: SessionKey) -> bool {
        self.change_status(session, Status::Staying, Status::Doubtful)
    }

    /// Notes that a session's client lives. Returns whether that changed anything. An ending session keeps ending.
    pub fn mark_staying(&mut self, session: SessionKey) -> bool {
        self.change_status(session, Status::Doubtful, Status::Staying)
    }

    fn change_status(&mut self, session: SessionKey, from: Status, to: Status) -> bool {
        match self.accounts.get_mut(&session) {
            Some(account) if account.status == from => {
                account.status = to;
                true
            }
            _ => false,
        }
    }

    /// Returns whether a session is open, and doubtful or ending.
    pub fn is_leaving(&self, session: SessionKey) -> bool {
        self.accounts.get(&session).is_some_and(Account::is_leaving)
    }

    /// Frees all that a session held. The session's worker must be gone.
    pub fn close(&mut self, session: SessionKey) {
        self.accounts.remove(&session);
    }
}

// Questions about GPUs and sessions.
impl Ledger {
    /// Returns the budget of a GPU.
    pub fn budget(&self, gpu: GpuIndex) -> Budget {
        self.budgets[gpu.0]
    }

    /// Returns a session's holdings, by [`DeviceIndex`].
    pub fn holdings(&self, session: SessionKey) -> &[Holding] {
        self.accounts.get(&session).map_or(&[], |account| &account.holdings)
    }

    /// Returns a session's holding on one of its devices.
    pub fn holding(&self, session: SessionKey, device: DeviceIndex) -> Option<&Holding> {
        self.holdings(session).get(device.0)
    }

    /// Returns a session's own number for a GPU, if the session has that GPU.
    pub fn device_of(&self, session: SessionKey, gpu: GpuIndex) -> Option<DeviceIndex> {
        self.holdings(session).iter().position(|holding| holding.gpu == gpu).map(DeviceIndex)
    }

    /// Returns how busy a GPU is with the sessions that are staying.
    pub fn load(&self, gpu: GpuIndex) -> Load {
        let mut load = Load::default();
        for holding in self.holdings_on(gpu, Counted::Staying).filter(|holding| !holding.is_parked()) {
            load.sessions += 1;
            load.used_bytes += holding.used_bytes - holding.swapped_bytes;
        }
        load
    }

    /// Returns the size that a tenant with this limit sees as the card's.
    pub fn visible_bytes(&self, gpu: GpuIndex, limit: Option<Size>) -> u64 {
        let Budget { pool_bytes, context_bytes } = self.budget(gpu);
        let whole_bytes = pool_bytes.saturating_sub(context_bytes);
        limit.map_or(whole_bytes, |limit| limit.of(whole_bytes).min(whole_bytes))
    }

    /// Returns what a tenant's new session could have without any swapping, once the leaving sessions have gone.
    pub fn free_bytes(&self, gpu: GpuIndex, tenant: &str, limit: Option<Size>) -> u64 {
        let taken_bytes: u64 = self.holdings_on(gpu, Counted::Staying).map(Holding::promised_bytes).sum();
        let unpromised_bytes = self.visible_bytes(gpu, None).saturating_sub(taken_bytes);
        unpromised_bytes.min(self.left_of_limit_bytes(gpu, tenant, limit, Counted::Staying))
    }

    /// Returns what a tenant's new session could be granted, with other sessions swapped out for it.
    pub fn room_for_new_session_bytes(&self, gpu: GpuIndex, tenant: &Tenant) -> u64 {
        let context_bytes = self.budget(gpu).context_bytes;
        let reserve_bytes = self.left_of_reserve_bytes(gpu, &tenant.name, tenant.reserve, None);
        let holding = Holding { gpu, context_bytes, reserve_bytes, ..Holding::default() };
        let most_bytes = self.left_of_limit_bytes(gpu, &tenant.name, tenant.memory, Counted::Staying);
        self.occupancy(None, gpu, Counted::Staying).room_bytes(&holding, most_bytes)
    }

    /// Returns what [`Ledger::request`] could grant, once the leaving sessions have gone.
    pub fn available_bytes(&self, session: SessionKey, device: DeviceIndex) -> u64 {
        self.room_bytes(session, device, Counted::Staying)
    }

    /// Returns what the other sessions on a device could be made to take off it.
    pub fn evictable_bytes(&self, session: SessionKey, device: DeviceIndex) -> u64 {
        let Some(own) = self.holding(session, device) else { return 0 };
        let mut bytes = 0;
        for (_, account, holding) in self.accounts_on(own.gpu, Counted::All).filter(|(key, ..)| *key != session) {
            if account.is_leaving() {
                bytes += holding.promised_bytes();
            } else if self.swap_bytes > 0 {
                bytes += holding.movable_bytes();
            }
        }
        bytes
    }

    /// Returns whether a request would be refused now, but granted when the leaving sessions have gone.
    pub fn is_worth_waiting(&self, session: SessionKey, device: DeviceIndex, need_bytes: u64) -> bool {
        self.room_bytes(session, device, Counted::All) < need_bytes
            && need_bytes <= self.room_bytes(session, device, Counted::Staying)
    }

    /// Returns the leaving sessions for which a new context on `gpu` should wait. There are some only if they hold a
    /// large part of the GPU, or if the GPU is nearly full.
    pub fn in_the_way(&self, gpu: GpuIndex) -> Vec<SessionKey> {
        let Budget { pool_bytes, context_bytes } = self.budget(gpu);
        let leaving = self.accounts_on(gpu, Counted::All).filter(|(_, account, _)| account.is_leaving());
        let leaving_bytes: u64 = leaving.clone().map(|(.., holding)| holding.promised_bytes()).sum();
        let taken_bytes: u64 = self.holdings_on(gpu, Counted::All).map(Holding::promised_bytes).sum();
        let free_bytes = pool_bytes.saturating_sub(taken_bytes);
        if leaving_bytes > pool_bytes / 8 || free_bytes < MARGIN_CONTEXTS * context_bytes {
            return leaving.map(|(key, ..)| key).collect();
        }
        Vec::new()
    }

    /// Returns the swap that is set aside for the `counted` sessions together.
    pub fn needed_swap_bytes(&self, counted: Counted) -> u64 {
        self.gpus().map(|gpu| self.needed_swap_bytes_on(gpu, counted)).sum()
    }

    /// Returns the swap that is set aside for each session.
    pub fn swap_by_session(&self) -> BTreeMap<SessionKey, u64> {
        let mut by_session = BTreeMap::new();
        for gpu in self.gpus() {
            let needs = swap_needs(self.budget(gpu).pool_bytes, self.holdings_on(gpu, Counted::All));
            for ((key, ..), bytes) in self.accounts_on(gpu, Counted::All).zip(needs) {
                *by_session.entry(key).or_default() += bytes;
            }
        }
        by_session
    }
}

// Grants.
impl Ledger {
    /// Grants between `need_bytes` and `want_bytes`, or 0, and returns the amount.
    ///
    /// Credit beyond the need never takes more than half of what is left. Where much credit lies unspent, it takes no
    /// more than half of what the session uses.
    pub fn request(&mut self, session: SessionKey, device: DeviceIndex, need_bytes: u64, want_bytes: u64) -> u64 {
        let Some(mut holding) = self.for_growth(session, device) else { return 0 };
        let room_bytes = self.room_bytes(session, device, Counted::All);
        if need_bytes > room_bytes {
            return 0;
        }
        // Credit is never taken back, so a crowd of small programs must not sit on the whole card.
        let staying = self.holdings_on(holding.gpu, Counted::Staying);
        let unspent_bytes: u64 = staying.map(|other| other.granted_bytes - other.used_bytes).sum();
        let is_crowded = unspent_bytes > self.budget(holding.gpu).pool_bytes / 8;
        let fair_bytes = if is_crowded { holding.used_bytes } else { u64::MAX };
        let credit_bytes = (room_bytes - need_bytes).min(fair_bytes) / 2 / GRANULE_BYTES * GRANULE_BYTES;
        let bytes = want_bytes.clamp(need_bytes, need_bytes + credit_bytes);
        if bytes > 0 {
            holding.granted_bytes += bytes;
            holding.peak_bytes = holding.peak_bytes.max(holding.granted_bytes);
            self.store(session, device, Some(holding));
        }
        bytes
    }

    /// Lets a session keep a context, and `fixed_bytes` of its grant, on the card for good. Returns whether they fit.
    pub fn fix(&mut self, session: SessionKey, device: DeviceIndex, fixed_bytes: u64) -> bool {
        let changed = self.with_fixed(session, device, fixed_bytes, Counted::All);
        self.store(session, device, changed)
    }

    /// Returns whether [`Ledger::fix`] would agree if only the `counted` sessions were there.
    pub fn could_fix(&self, session: SessionKey, device: DeviceIndex, fixed_bytes: u64, counted: Counted) -> bool {
        self.with_fixed(session, device, fixed_bytes, counted).is_some()
    }

    /// Enters what an adopted session says that an earlier server granted it. Returns whether that fits its tenant's
    /// limit and the card. Swap is not checked, as there may be less of it than when the grant was made.
    pub fn restore(
        &mut self,
        session: SessionKey,
        device: DeviceIndex,
        held: &DeviceHoldings,
        residence: Residence,
        imports: bool,
    ) -> bool {
        let Some(account) = self.accounts.get(&session) else { return false };
        let Some(&Holding { gpu, .. }) = account.holdings.get(device.0) else { return false };
        let left_bytes = self.left_of_limit_bytes(gpu, &account.tenant, account.limit, Counted::All);
        if held.granted_bytes.saturating_add(held.overhead_bytes) > self.visible_bytes(gpu, account.limit) {
            return false;
        }
        let has_context = held.has_context || held.granted_bytes > 0;
        let holding = Holding {
            gpu,
            residence,
            granted_bytes: held.granted_bytes,
            peak_bytes: held.granted_bytes,
            fixed_bytes: held.fixed_bytes.min(held.granted_bytes),
            declared_bytes: held.overhead_bytes,
            context_bytes: if has_context { self.budget(gpu).context_bytes } else { 0 },
            // The size of the imports is not known, so they count as the most that `note_import` allows.
            imported_bytes: if imports { self.visible_bytes(gpu, account.limit) } else { 0 },
            ..Holding::default()
        };
        let occupancy = Occupancy { swap_bytes: u64::MAX, ..self.occupancy(Some(session), gpu, Counted::All) };
        let fits = holding.limited_bytes() <= left_bytes && occupancy.allows(&holding);
        let is_restored = self.store(session, device, fits.then_some(holding));
        self.fit_to_reserve(session, device);
        is_restored
    }

    /// Takes back credit that a worker returns.
    pub fn give_back(&mut self, session: SessionKey, device: DeviceIndex, bytes: u64) {
        if let Some(holding) = self.holding_mut(session, device) {
            holding.granted_bytes = holding.granted_bytes.saturating_sub(bytes);
            for part in [&mut holding.used_bytes, &mut holding.swapped_bytes, &mut holding.fixed_bytes] {
                *part = holding.granted_bytes.min(*part);
            }
        }
    }

    /// Notes what a worker says that it uses of its grant. Figures that cannot be true are cut down.
    pub fn report(&mut self, session: SessionKey, device: DeviceIndex, used_bytes: u64, swapped_bytes: u64) {
        if let Some(holding) = self.holding_mut(session, device) {
            holding.used_bytes = used_bytes.min(holding.granted_bytes);
            holding.swapped_bytes = swapped_bytes.min(holding.used_bytes);
        }
    }
}

// Overhead: the memory that the driver takes for a session by itself.
impl Ledger {
    /// Counts the overhead that a worker is about to cause. Returns whether it fits. Less than before always does.
    pub fn declare_overhead(&mut self, session: SessionKey, device: DeviceIndex, declared_bytes: u64) -> bool {
        let changed = self.with_overhead(session, device, Counted::All, |old| Holding { declared_bytes, ..*old });
        self.store(session, device, changed)
    }

    /// Returns whether [`Ledger::declare_overhead`] would agree if only the `counted` sessions were there.
    pub fn could_declare_overhead(
        &self,
        session: SessionKey,
        device: DeviceIndex,
        declared_bytes: u64,
        counted: Counted,
    ) -> bool {
        self.with_overhead(session, device, counted, |old| Holding { declared_bytes, ..*old }).is_some()
    }

    /// Begins to note the peak of each grant on a GPU. Returns whether any session has the GPU.
    pub fn begin_audit(&mut self, gpu: GpuIndex) -> bool {
        let mut is_used = false;
        let holdings = self.accounts.values_mut().flat_map(|account| &mut account.holdings);
        for holding in holdings.filter(|holding| holding.gpu == gpu) {
            holding.peak_bytes = if holding.is_parked() { holding.limited_bytes() } else { holding.granted_bytes };
            is_used = true;
        }
        is_used
    }

    /// Counts what a session was seen to hold since the audit began. Returns whether it can be granted that much.
    pub fn audit(&mut self, session: SessionKey, gpu: GpuIndex, held_bytes: u64) -> bool {
        let held_bytes = held_bytes.saturating_sub(self.budget(gpu).context_bytes);
        let Some(device) = self.device_of(session, gpu) else { return held_bytes == 0 };
        if let Some(parked) = self.holding(session, device).filter(|holding| holding.is_parked()) {
            return held_bytes <= parked.peak_bytes + parked.imported_bytes + parked.overhead_bytes();
        }
        // The memory is taken already, so the memory of ending sessions does not count against it.
        let changed = self.with_overhead(session, device, Counted::NotEnding, |old| old.measured_at(held_bytes));
        self.store(session, device, changed)
    }

    /// Notes whether a session would still pass the audit if it held `held_bytes`, for [`Ledger::driver_may_grow`].
    pub fn foresee_audit(&mut self, session: SessionKey, gpu: GpuIndex, held_bytes: u64) {
        let Some(device) = self.device_of(session, gpu) else { return };
        let held_bytes = held_bytes.saturating_sub(self.budget(gpu).context_bytes);
        let changed = self.with_overhead(session, device, Counted::NotEnding, |old| old.measured_at(held_bytes));
        if let Some(holding) = self.holding_mut(session, device) {
            holding.driver_is_full = changed.is_none();
        }
    }

    /// Returns whether a session may load more code or instantiate more graphs, whose size nobody knows beforehand.
    pub fn driver_may_grow(&self, session: SessionKey) -> bool {
        !self.holdings(session).iter().any(|holding| holding.driver_is_full)
    }

    /// Returns a session's grant on a GPU, with its overhead.
    pub fn granted_on(&self, session: SessionKey, gpu: GpuIndex) -> u64 {
        let holding = self.holdings(session).iter().find(|holding| holding.gpu == gpu);
        holding.map_or(0, |holding| holding.granted_bytes + holding.overhead_bytes())
    }

    /// Notes that `session` has fetched an IPC export of `owner`. The export's size is not known, but it is part of the
    /// owner's fixed memory.
    pub fn note_import(&mut self, session: SessionKey, owner: SessionKey) {
        let shared_bytes: u64 = self.holdings(owner).iter().map(|holding| holding.fixed_bytes).sum();
        let limit = self.highest_limit(session);
        for device in 0..self.holdings(session).len() {
            let most_bytes = self.visible_bytes(self.holdings(session)[device].gpu, limit);
            if let Some(holding) = self.holding_mut(session, DeviceIndex(device)) {
                holding.imported_bytes = most_bytes.min(holding.imported_bytes + shared_bytes);
            }
        }
    }
}

// The sums behind the above.
impl Ledger {
    fn gpus(&self) -> impl Iterator<Item = GpuIndex> {
        GpuIndex::all(self.budgets.len())
    }

    fn holding_mut(&mut self, session: SessionKey, device: DeviceIndex) -> Option<&mut Holding> {
        self.accounts.get_mut(&session)?.holdings.get_mut(device.0)
    }

    /// Replaces a holding with `changed`, if there is one. Returns whether it did.
    fn store(&mut self, session: SessionKey, device: DeviceIndex, changed: Option<Holding>) -> bool {
        let (Some(holding), Some(changed)) = (self.holding_mut(session, device), changed) else { return false };
        *holding = changed;
        true
    }

    /// Returns a copy of a holding in which the context is counted.
    fn with_context(&self, session: SessionKey, device: DeviceIndex) -> Option<Holding> {
        let holding = self.holding(session, device)?;
        Some(Holding { context_bytes: self.budget(holding.gpu).context_bytes, ..*holding })
    }

    /// Returns a copy of a holding with a context and `fixed_bytes`, if that fits.
    fn with_fixed(
        &self,
        session: SessionKey,
        device: DeviceIndex,
        fixed_bytes: u64,
        counted: Counted,
    ) -> Option<Holding> {
        let old = self.holding(session, device)?;
        if fixed_bytes > old.granted_bytes {
            return None;
        }
        let new = Holding { fixed_bytes, ..self.with_context(session, device)? };
        let fits =
            new.floor_bytes() <= old.floor_bytes() || self.occupancy(Some(session), new.gpu, counted).allows(&new);
        fits.then_some(new)
    }

    /// Returns a copy of a holding with the overhead that `change` gives it, if that fits.
    fn with_overhead(
        &self,
        session: SessionKey,
        device: DeviceIndex,
        counted: Counted,
        change: impl Fn(&Holding) -> Holding,
    ) -> Option<Holding> {
        let account = self.accounts.get(&session)?;
        let old = account.holdings.get(device.0)?;
        let new = change(old);
        let more_bytes = new.overhead_bytes().saturating_sub(old.overhead_bytes());
        let fits = more_bytes == 0
            || (more_bytes <= self.left_of_limit_bytes(new.gpu, &account.tenant, account.limit, counted)
                && self.occupancy(Some(session), new.gpu, counted).allows(&new));
        fits.then_some(new)
    }

    /// Returns the `counted` sessions that have a GPU, each with its holding there.
    fn accounts_on(
        &self,
        gpu: GpuIndex,
        counted: Counted,
    ) -> impl Iterator<Item = (SessionKey, &Account, &Holding)> + Clone {
        let accounts = self.accounts.iter().filter(move |(_, account)| account.is_counted(counted));
        accounts.filter_map(move |(key, account)| {
            let holding = account.holdings.iter().find(|holding| holding.gpu == gpu)?;
            Some((*key, account, holding))
        })
    }

    fn holdings_on(&self, gpu: GpuIndex, counted: Counted) -> impl Iterator<Item = &Holding> + Clone {
        self.accounts_on(gpu, counted).map(|(.., holding)| holding)
    }

    fn needed_swap_bytes_on(&self, gpu: GpuIndex, counted: Counted) -> u64 {
        swap_needs(self.budget(gpu).pool_bytes, self.holdings_on(gpu, counted)).sum()
    }

    /// Returns a GPU with the holdings of the `counted` sessions, but for the session `left_out`.
    fn occupancy(&self, left_out: Option<SessionKey>, gpu: GpuIndex, counted: Counted) -> Occupancy<'_> {
        let other_gpus = self.gpus().filter(|other| *other != gpu);
        let elsewhere_bytes = other_gpus.map(|other| self.needed_swap_bytes_on(other, counted)).sum();
        let others = self.accounts_on(gpu, counted).filter(|(key, ..)| Some(*key) != left_out);
        Occupancy {
            pool_bytes: self.budget(gpu).pool_bytes,
            others: others.map(|(.., holding)| holding).collect(),
            // Memory moves in whole pieces, so a little more may be in swap than was set aside.
            swap_bytes: self.swap_bytes.saturating_sub(elsewhere_bytes).max(self.needed_swap_bytes_on(gpu, counted)),
        }
    }

    /// Returns what a tenant's limit leaves of a GPU. With no limit, each of its sessions may have the whole card.
    fn left_of_limit_bytes(&self, gpu: GpuIndex, tenant: &str, limit: Option<Size>, counted: Counted) -> u64 {
        let visible_bytes = self.visible_bytes(gpu, limit);
        if limit.is_none() {
            return visible_bytes;
        }
        let own = self.accounts_on(gpu, counted).filter(|(_, account, _)| account.tenant == tenant);
        let taken_bytes = own.map(|(.., holding)| holding.limited_bytes()).sum();
        visible_bytes.saturating_sub(taken_bytes)
    }

    /// Returns the most that could be added to a session's grant, if only the `counted` sessions were there.
    fn room_bytes(&self, session: SessionKey, device: DeviceIndex, counted: Counted) -> u64 {
        let Some(account) = self.accounts.get(&session) else { return 0 };
        let Some(holding) = self.for_growth(session, device) else { return 0 };
        let most_bytes = self.left_of_limit_bytes(holding.gpu, &account.tenant, account.limit, counted);
        self.occupancy(Some(session), holding.gpu, counted).room_bytes(&holding, most_bytes)
    }
}

#[cfg(test)]
mod tests;
