//! Who has been promised how much of each GPU's memory. It does no I/O and reads no clock.
//!
//! What is granted can always be used: each session fits on the card beside what the others cannot take off it, and
//! what they take off has a place to go. A tenant's grants on one GPU never pass its limit. What does not fit is
//! refused: nothing is taken back from a live session.

mod overhead;

use std::collections::BTreeMap;

use outboard_base::units::Size;

use crate::sessions::SessionKey;

/// Credit beyond the need is granted in multiples of the driver's page size.
const GRANULE_BYTES: u64 = 2 << 20;
/// A card with room for fewer contexts than this may really be full, since the driver takes memory that nobody counts.
const SURE_CONTEXTS: u64 = 5;

/// How much of one GPU the pool may use.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub pool_bytes: u64,
    /// What the driver itself takes for each process that uses the GPU.
    pub context_bytes: u64,
}

/// One session's part of one GPU.
#[derive(Clone, Debug, Default)]
pub struct Holding {
    pub gpu: usize,
    pub granted_bytes: u64,
    pub used_bytes: u64,
    /// Of what is used: what is off the card, and what can never leave it.
    pub swapped_bytes: u64,
    pub fixed_bytes: u64,
    /// Counted from the first use: a process that is given eight GPUs often touches only one.
    context_bytes: u64,
    /// What the driver holds beyond that and the grant: as the worker has declared, and as the audit has measured.
    declared_bytes: u64,
    measured_bytes: u64,
    /// Whether the audit found the driver to hold so much that a little more would end the session.
    driver_is_full: bool,
    /// The most that was granted since the audit began.
    peak_bytes: u64,
    /// The most that it may have mapped of other sessions' memory, which NVML may count as its own.
    imported_bytes: u64,
}

impl Holding {
    fn overhead_bytes(&self) -> u64 {
        self.declared_bytes.max(self.measured_bytes)
    }

    /// The most that it can have on the card.
    pub fn promised_bytes(&self) -> u64 {
        self.granted_bytes + self.context_bytes + self.overhead_bytes()
    }

    /// The least.
    pub fn floor_bytes(&self) -> u64 {
        self.fixed_bytes + self.context_bytes + self.overhead_bytes()
    }

    fn movable_bytes(&self) -> u64 {
        self.granted_bytes.saturating_sub(self.fixed_bytes)
    }
}

/// Whether a session's memory is about to come back. As an argument, it says up to which standing sessions are counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Staying,
    /// Its client has probably died. If that dials again, the session stays.
    Doubtful,
    /// Its worker is on the way out.
    Ending,
}

struct Account {
    tenant: String,
    limit: Option<Size>,
    standing: Standing,
    holdings: Vec<Holding>,
}

impl Account {
    fn is_leaving(&self) -> bool {
        self.standing != Standing::Staying
    }
}

pub struct Ledger {
    budgets: Vec<Budget>,
    accounts: BTreeMap<SessionKey, Account>,
    /// The room for what is off the cards, on the host and on disk together.
    pub swap_bytes: u64,
}

/// How busy a GPU is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub sessions: u32,
    pub used_bytes: u64,
}

/// What each of one GPU's holdings may have to put in swap. The scheduler evicts only what does not fit, but may take
/// all of that from any one of them, and each keeps its buffers for the next time.
fn swap_needs<'a>(pool_bytes: u64, holdings: impl Iterator<Item = &'a Holding> + Clone) -> impl Iterator<Item = u64> {
    let excess_bytes = holdings.clone().map(Holding::promised_bytes).sum::<u64>().saturating_sub(pool_bytes);
    holdings.map(move |holding| holding.movable_bytes().min(excess_bytes).max(holding.swapped_bytes))
}

/// One GPU, as somebody who wants to change a holding on it finds it.
struct Prospect<'a> {
    pool_bytes: u64,
    others: Vec<&'a Holding>,
    /// The swap that this GPU may use.
    swap_bytes: u64,
}

impl Prospect<'_> {
    fn allows(&self, holding: &Holding) -> bool {
        let all = self.others.iter().copied().chain([holding]);
        let floors: u64 = all.clone().map(Holding::floor_bytes).sum();
        let largest = all.clone().map(Holding::movable_bytes).max().unwrap_or(0);
        floors + largest <= self.pool_bytes && swap_needs(self.pool_bytes, all).sum::<u64>() <= self.swap_bytes
    }

    /// The most that could be granted to `holding`, up to `most_bytes`.
    fn room(&self, holding: &Holding, mut most_bytes: u64) -> u64 {
        let mut least_bytes = 0;
        while least_bytes < most_bytes {
            let bytes = least_bytes.midpoint(most_bytes + 1);
            match self.allows(&Holding { granted_bytes: holding.granted_bytes + bytes, ..*holding }) {
                true => least_bytes = bytes,
                false => most_bytes = bytes - 1,
            }
        }
        least_bytes
    }
}

impl Ledger {
    /// With no swap, until that is set.
    pub fn new(budgets: Vec<Budget>) -> Ledger {
        Ledger { budgets, accounts: BTreeMap::new(), swap_bytes: 0 }
    }

    pub fn budgets(&self) -> &[Budget] {
        &self.budgets
    }

    pub fn open(&mut self, session: SessionKey, tenant: &str, limit: Option<Size>, gpus: &[usize]) {
        let holdings = gpus.iter().map(|&gpu| Holding { gpu, ..Holding::default() }).collect();
        self.accounts.insert(session, Account { tenant: tenant.into(), limit, standing: Standing::Staying, holdings });
    }

    pub fn begin_closing(&mut self, session: SessionKey) {
        self.accounts.entry(session).and_modify(|account| account.standing = Standing::Ending);
    }

    /// Says whether a session's client has probably died, and returns whether that is news. One that is ending stays so.
    pub fn set_doubtful(&mut self, session: SessionKey, doubtful: bool) -> bool {
        let standing = if doubtful { Standing::Doubtful } else { Standing::Staying };
        match self.accounts.get_mut(&session) {
            Some(account) if account.standing != Standing::Ending => {
                std::mem::replace(&mut account.standing, standing) != standing
            }
            _ => false,
        }
    }

    /// Whether a session is open, and doubtful or ending.
    pub fn is_leaving(&self, session: SessionKey) -> bool {
        self.accounts.get(&session).is_some_and(Account::is_leaving)
    }

    /// Frees all that a session held. Its worker must be gone.
    pub fn close(&mut self, session: SessionKey) {
        self.accounts.remove(&session);
    }

    /// The size that a tenant with this limit sees as the card's.
    pub fn visible_bytes(&self, gpu: usize, limit: Option<Size>) -> u64 {
        let Budget { pool_bytes, context_bytes } = self.budgets[gpu];
        let whole_bytes = pool_bytes.saturating_sub(context_bytes);
        limit.map_or(whole_bytes, |limit| limit.of(whole_bytes).min(whole_bytes))
    }

    /// What a new session of this tenant could have without any swapping, once those that are leaving have gone.
    pub fn free_bytes(&self, gpu: usize, tenant: &str, limit: Option<Size>) -> u64 {
        let taken_bytes: u64 = self.on(gpu, Standing::Staying).map(|(.., holding)| holding.promised_bytes()).sum();
        self.visible_bytes(gpu, None).saturating_sub(taken_bytes).min(self.within_limit(
            gpu,
            tenant,
            limit,
            Standing::Staying,
        ))
    }

    /// What it could be granted, with others swapped out for it.
    pub fn newcomers_bytes(&self, gpu: usize, tenant: &str, limit: Option<Size>) -> u64 {
        let holding = Holding { gpu, context_bytes: self.budgets[gpu].context_bytes, ..Holding::default() };
        self.prospect(None, gpu, Standing::Staying)
            .room(&holding, self.within_limit(gpu, tenant, limit, Standing::Staying))
    }

    /// What `request` could grant, once the sessions that are leaving have gone.
    pub fn available_bytes(&self, session: SessionKey, device: usize) -> u64 {
        self.room_for(session, device, Standing::Staying)
    }

    /// What the other sessions on a device could be made to take off it.
    pub fn evictable_bytes(&self, session: SessionKey, device: usize) -> u64 {
        let Some(holding) = self.holdings(session).get(device) else { return 0 };
        let others = self
            .on(holding.gpu, Standing::Ending)
            .filter(|(key, account, _)| *key != session && (account.is_leaving() || self.swap_bytes > 0));
        others.map(|(_, account, it)| if account.is_leaving() { it.promised_bytes() } else { it.movable_bytes() }).sum()
    }

    /// Whether a request would be refused now, but granted when the sessions that are leaving have gone.
    pub fn worth_waiting(&self, session: SessionKey, device: usize, need_bytes: u64) -> bool {
        self.room_for(session, device, Standing::Ending) < need_bytes
            && need_bytes <= self.room_for(session, device, Standing::Staying)
    }

    /// The sessions that are leaving a GPU, if a new context should wait for them: they hold a large part of it, or it is
    /// nearly full.
    pub fn in_the_way(&self, gpu: usize) -> Vec<SessionKey> {
        let Budget { pool_bytes, context_bytes } = self.budgets[gpu];
        let all = self.on(gpu, Standing::Ending);
        let leaving = all.clone().filter(|(_, account, _)| account.is_leaving());
        let leaving_bytes: u64 = leaving.clone().map(|(.., holding)| holding.promised_bytes()).sum();
        let free_bytes = pool_bytes.saturating_sub(all.map(|(.., holding)| holding.promised_bytes()).sum());
        if leaving_bytes > pool_bytes / 8 || free_bytes < SURE_CONTEXTS * context_bytes {
            return leaving.map(|(key, ..)| key).collect();
        }
        Vec::new()
    }

    /// Grants between `need_bytes` and `want_bytes`, or 0. Credit never takes more than half of what is left, and where
    /// much lies unspent, no more than half of what the session uses.
    pub fn request(&mut self, session: SessionKey, device: usize, need_bytes: u64, want_bytes: u64) -> u64 {
        let room_bytes = self.room_for(session, device, Standing::Ending);
        let Some(mut holding) = self.with_context(session, device).filter(|_| need_bytes <= room_bytes) else {
            return 0;
        };
        // Credit is never taken back, so a crowd of small programs must not sit on the whole card.
        let unspent = self.on(holding.gpu, Standing::Staying).map(|(.., other)| other.granted_bytes - other.used_bytes);
        let crowded = unspent.sum::<u64>() > self.budgets[holding.gpu].pool_bytes / 8;
        let fair_bytes = if crowded { holding.used_bytes } else { u64::MAX };
        let credit_bytes = (room_bytes - need_bytes).min(fair_bytes) / 2 / GRANULE_BYTES * GRANULE_BYTES;
        let bytes = want_bytes.clamp(need_bytes, need_bytes + credit_bytes);
        holding.granted_bytes += bytes;
        holding.peak_bytes = holding.peak_bytes.max(holding.granted_bytes);
        self.holding(session, device).filter(|_| bytes > 0).into_iter().for_each(|old| *old = holding.clone());
        bytes
    }

    /// Whether a session could keep a context, and this much of its grant, on the card for good.
    pub fn could_fix(&self, session: SessionKey, device: usize, fixed_bytes: u64, counted: Standing) -> bool {
        let Some(new) = self.with_context(session, device).filter(|it| fixed_bytes <= it.granted_bytes) else {
            return false;
        };
        let new = Holding { fixed_bytes, ..new };
        new.floor_bytes() <= self.holdings(session)[device].floor_bytes()
            || self.prospect(Some(session), new.gpu, counted).allows(&new)
    }

    pub fn fix(&mut self, session: SessionKey, device: usize, fixed_bytes: u64) -> bool {
        let new = self
            .with_context(session, device)
            .filter(|_| self.could_fix(session, device, fixed_bytes, Standing::Ending));
        self.holding(session, device).zip(new).map(|(old, new)| *old = Holding { fixed_bytes, ..new }).is_some()
    }

    pub fn give_back(&mut self, session: SessionKey, device: usize, bytes: u64) {
        if let Some(holding) = self.holding(session, device) {
            holding.granted_bytes = holding.granted_bytes.saturating_sub(bytes);
            for part in [&mut holding.used_bytes, &mut holding.swapped_bytes, &mut holding.fixed_bytes] {
                *part = holding.granted_bytes.min(*part);
            }
        }
    }

    pub fn report(&mut self, session: SessionKey, device: usize, used_bytes: u64, swapped_bytes: u64) {
        if let Some(holding) = self.holding(session, device) {
            holding.used_bytes = used_bytes.min(holding.granted_bytes);
            holding.swapped_bytes = swapped_bytes.min(holding.used_bytes);
        }
    }

    pub fn holdings(&self, session: SessionKey) -> &[Holding] {
        self.accounts.get(&session).map_or(&[], |account| &account.holdings)
    }

    pub fn load(&self, gpu: usize) -> Load {
        self.on(gpu, Standing::Staying).fold(Load::default(), |sum, (.., holding)| Load {
            sessions: sum.sessions + 1,
            used_bytes: sum.used_bytes + holding.used_bytes - holding.swapped_bytes,
        })
    }

    /// The swap that is set aside for all sessions together.
    pub fn needed_swap_bytes(&self, counted: Standing) -> u64 {
        (0..self.budgets.len()).map(|gpu| self.needed_swap_bytes_on(gpu, counted)).sum()
    }

    fn needed_swap_bytes_on(&self, gpu: usize, counted: Standing) -> u64 {
        swap_needs(self.budgets[gpu].pool_bytes, self.on(gpu, counted).map(|(.., holding)| holding)).sum()
    }

    /// The swap that is set aside for each session.
    pub fn swap_by_session(&self) -> BTreeMap<SessionKey, u64> {
        let mut all = BTreeMap::new();
        for (gpu, budget) in self.budgets.iter().enumerate() {
            let needs = swap_needs(budget.pool_bytes, self.on(gpu, Standing::Ending).map(|(.., holding)| holding));
            self.on(gpu, Standing::Ending)
                .zip(needs)
                .for_each(|((key, ..), bytes)| *all.entry(key).or_default() += bytes);
        }
        all
    }

    fn holding(&mut self, session: SessionKey, device: usize) -> Option<&mut Holding> {
        self.accounts.get_mut(&session)?.holdings.get_mut(device)
    }

    fn with_context(&self, session: SessionKey, device: usize) -> Option<Holding> {
        let holding = self.holdings(session).get(device)?;
        Some(Holding { context_bytes: self.budgets[holding.gpu].context_bytes, ..*holding })
    }

    fn on(&self, gpu: usize, counted: Standing) -> impl Iterator<Item = (SessionKey, &Account, &Holding)> + Clone {
        let accounts = self.accounts.iter().filter(move |(_, account)| account.standing <= counted);
        accounts
            .filter_map(move |(key, account)| Some((*key, account, account.holdings.iter().find(|it| it.gpu == gpu)?)))
    }

    fn prospect(&self, session: Option<SessionKey>, gpu: usize, counted: Standing) -> Prospect<'_> {
        let in_swap = |gpu| self.needed_swap_bytes_on(gpu, counted);
        let elsewhere_bytes = (0..self.budgets.len()).filter(|other| *other != gpu).map(in_swap).sum();
        Prospect {
            pool_bytes: self.budgets[gpu].pool_bytes,
            others: self
                .on(gpu, counted)
                .filter(|(key, ..)| Some(*key) != session)
                .map(|(.., holding)| holding)
                .collect(),
            // Memory moves in whole pieces, so a little more may be in swap than was set aside.
            swap_bytes: self.swap_bytes.saturating_sub(elsewhere_bytes).max(in_swap(gpu)),
        }
    }

    /// With no limit, each of a tenant's processes may have the whole card.
    fn within_limit(&self, gpu: usize, tenant: &str, limit: Option<Size>, counted: Standing) -> u64 {
        let ours = self.on(gpu, counted).filter(|(_, account, _)| limit.is_some() && account.tenant == tenant);
        let taken_bytes = ours.map(|(.., holding)| holding.granted_bytes + holding.overhead_bytes()).sum();
        self.visible_bytes(gpu, limit).saturating_sub(taken_bytes)
    }

    fn room_for(&self, session: SessionKey, device: usize, counted: Standing) -> u64 {
        let (Some(account), Some(holding)) = (self.accounts.get(&session), self.with_context(session, device)) else {
            return 0;
        };
        let most_bytes = self.within_limit(holding.gpu, &account.tenant, account.limit, counted);
        self.prospect(Some(session), holding.gpu, counted).room(&holding, most_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const A: SessionKey = SessionKey(1);
    const B: SessionKey = SessionKey(2);
    const C: SessionKey = SessionKey(3);

    fn ledger() -> Ledger {
        Ledger::new(vec![Budget { pool_bytes: 1100 * MIB, context_bytes: 100 * MIB }; 2])
    }

    #[test]
    fn a_lone_session_gets_all_that_it_sees_and_each_context_is_counted() {
        let mut ledger = ledger();
        ledger.open(A, "a", None, &[0, 1]);
        ledger.open(B, "b", None, &[1, 0]);
        assert_eq!(ledger.visible_bytes(0, None), 1000 * MIB);
        assert_eq!(ledger.request(A, 0, 1000 * MIB + 1, u64::MAX), 0);
        assert_eq!(ledger.request(A, 0, 1000 * MIB, u64::MAX), 1000 * MIB);
        ledger.give_back(A, 0, 400 * MIB);
        assert_eq!([0, 1].map(|device| ledger.available_bytes(B, device)), [1000 * MIB, 300 * MIB]);
    }

    #[test]
    fn a_limit_covers_all_of_a_tenants_sessions() {
        let (mut ledger, limit) = (ledger(), Some(Size::Percent(30.0)));
        ledger.open(A, "a", limit, &[0]);
        ledger.open(B, "a", limit, &[0]);
        ledger.open(C, "c", None, &[0]);
        assert_eq!(ledger.request(A, 0, 200 * MIB, 0), 200 * MIB);
        assert_eq!(ledger.request(B, 0, 101 * MIB, 0), 0);
        assert_eq!(ledger.request(B, 0, 100 * MIB, 0), 100 * MIB);
        assert_eq!(ledger.available_bytes(C, 0), 500 * MIB);
    }

    #[test]
    fn with_swap_each_gets_the_card_less_what_the_others_cannot_take_off_it() {
        let mut ledger = Ledger { swap_bytes: 2000 * MIB, ..ledger() };
        [A, B, C].into_iter().for_each(|session| ledger.open(session, "a", None, &[0]));
        assert_eq!(ledger.request(A, 0, 700 * MIB, 0), 700 * MIB);
        assert!(ledger.fix(A, 0, 50 * MIB));
        assert_eq!(ledger.available_bytes(B, 0), 850 * MIB);
        assert_eq!(ledger.request(B, 0, 750 * MIB, 0), 750 * MIB);
        assert_eq!(Vec::from_iter(ledger.swap_by_session().into_values()), [550 * MIB, 550 * MIB, 0]);
        // A and B would then go out whole, which leaves 600 MiB of swap.
        assert_eq!(ledger.available_bytes(C, 0), 600 * MIB);
        assert!(ledger.fix(C, 0, 0));
        assert!(!ledger.fix(A, 0, 51 * MIB), "B would no longer fit");
    }

    #[test]
    fn credit_leaves_room_for_others() {
        let mut ledger = ledger();
        ledger.open(A, "a", None, &[0]);
        assert_eq!(ledger.request(A, 0, 8 * MIB, 64 * MIB), 64 * MIB);
        assert_eq!(ledger.request(A, 0, 136 * MIB, u64::MAX), 536 * MIB);
    }

    #[test]
    fn a_crowds_credit_does_not_fill_the_card() {
        let mut ledger = Ledger::new(vec![Budget { pool_bytes: 1000 * MIB, context_bytes: 0 }]);
        for session in (0..200).map(SessionKey) {
            ledger.open(session, "a", None, &[0]);
            assert!(ledger.request(session, 0, 4 * MIB, 32 * MIB) >= 4 * MIB);
            ledger.report(session, 0, 4 * MIB, 0);
        }
        assert_eq!(ledger.free_bytes(0, "a", None), (1000 - 200 * 4 - 5 * 28) * MIB);
    }

    #[test]
    fn an_ending_sessions_memory_is_promised_but_not_granted_until_it_has_gone() {
        let mut ledger = ledger();
        ledger.open(A, "a", None, &[0]);
        ledger.open(B, "b", None, &[0]);
        ledger.request(A, 0, 900 * MIB, 0);
        assert!(!ledger.worth_waiting(B, 0, 900 * MIB) && ledger.in_the_way(0).is_empty());
        ledger.begin_closing(A);
        assert!(
            ledger.worth_waiting(B, 0, 900 * MIB) && ledger.in_the_way(0) == [A] && ledger.in_the_way(1).is_empty()
        );
        assert_eq!(ledger.request(B, 0, 900 * MIB, 0), 0);
        ledger.close(A);
        assert_eq!(ledger.request(B, 0, 900 * MIB, 0), 900 * MIB);
    }

    #[test]
    fn a_context_and_stacks_wait_for_a_doubtful_session_which_loses_nothing_if_it_stays() {
        let mut ledger = ledger();
        [A, B].into_iter().for_each(|session| ledger.open(session, "a", None, &[0]));
        ledger.request(A, 0, 1000 * MIB, 0);
        let fits = |ledger: &Ledger, counted| {
            [ledger.could_fix(B, 0, 0, counted), ledger.could_declare_overhead(B, 0, MIB, counted)]
        };
        assert!(ledger.set_doubtful(A, true) && !ledger.set_doubtful(A, true));
        assert_eq!([fits(&ledger, Standing::Staying), fits(&ledger, Standing::Ending)], [[true; 2], [false; 2]]);
        assert!(ledger.in_the_way(0) == [A] && !ledger.fix(B, 0, 0) && !ledger.declare_overhead(B, 0, MIB));
        assert!(ledger.set_doubtful(A, false));
        assert_eq!((fits(&ledger, Standing::Staying), ledger.granted_on(A, 0)), ([false; 2], 1000 * MIB));
        ledger.begin_closing(A);
        assert!(!ledger.set_doubtful(A, false) && ledger.is_leaving(A));
    }

    #[test]
    fn on_a_nearly_full_card_even_a_small_session_that_leaves_is_in_the_way() {
        let mut ledger = ledger();
        [A, B].into_iter().for_each(|session| ledger.open(session, "a", None, &[0]));
        ledger.request(A, 0, 2 * MIB, 0);
        ledger.begin_closing(A);
        assert_eq!(ledger.in_the_way(0), []);
        ledger.request(B, 0, 700 * MIB, 0);
        assert_eq!(ledger.in_the_way(0), [A]);
    }

    #[test]
    fn what_the_driver_takes_is_granted_afterwards_as_far_as_a_limit_and_other_promises_allow() {
        let mut ledger = ledger();
        ledger.open(A, "a", Some(Size::Bytes(500 * MIB)), &[1]);
        ledger.open(B, "b", None, &[1]);
        ledger.request(A, 0, 300 * MIB, 0);
        assert!(ledger.audit(A, 1, 600 * MIB) && !ledger.audit(A, 1, 601 * MIB));
        assert_eq!([A, B].map(|session| ledger.available_bytes(session, 0)), [0, 400 * MIB]);
        assert!(ledger.audit(A, 1, 400 * MIB));
        assert_eq!(ledger.request(B, 0, 550 * MIB, 0), 550 * MIB);
        assert!(ledger.audit(A, 1, 450 * MIB) && !ledger.audit(A, 1, 451 * MIB));
        assert!(!ledger.declare_overhead(B, 0, 1) && !ledger.declare_overhead(B, 0, u64::MAX));
    }

    #[test]
    fn memory_that_was_freed_during_a_reading_or_is_another_sessions_is_no_excess() {
        let (mut ledger, limit) = (ledger(), Some(Size::Bytes(500 * MIB)));
        [A, B].into_iter().for_each(|session| ledger.open(session, "a", limit, &[0]));
        ledger.request(A, 0, 500 * MIB, 0);
        ledger.give_back(A, 0, 500 * MIB);
        ledger.request(B, 0, 500 * MIB, 0);
        assert!(ledger.audit(A, 0, 600 * MIB));
        assert!(ledger.begin_audit(0) && !ledger.audit(A, 0, 600 * MIB));
        ledger.fix(B, 0, 500 * MIB);
        ledger.note_import(A, B);
        assert!(ledger.audit(A, 0, 600 * MIB));
    }

    #[test]
    fn a_driver_near_the_audits_margin_may_grow_only_while_there_is_room() {
        let mut ledger = ledger();
        ledger.open(A, "a", None, &[0]);
        assert_eq!(ledger.request(A, 0, 900 * MIB, 900 * MIB), 900 * MIB);
        for (held_mib, may_grow) in [(1100, true), (1101, false), (1000, true)] {
            ledger.begin_audit(0);
            ledger.foresee_audit(A, 0, held_mib * MIB);
            assert_eq!(ledger.driver_may_grow(A), may_grow, "{held_mib} MiB");
        }
    }

    #[test]
    fn a_workers_false_figures_gain_it_nothing() {
        let mut ledger = ledger();
        ledger.open(A, "a", None, &[0]);
        assert_eq!(ledger.request(A, 7, 1, 1), 0);
        assert_eq!(ledger.request(A, 0, u64::MAX, u64::MAX), 0);
        ledger.give_back(A, 0, u64::MAX);
        ledger.report(A, 0, u64::MAX, u64::MAX);
        assert!(!ledger.fix(A, 0, 1));
        assert_eq!((ledger.available_bytes(A, 0), ledger.load(0).used_bytes), (1000 * MIB, 0));
    }
}
