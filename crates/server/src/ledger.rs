//! Who holds how much of each GPU's memory. It does no I/O and reads no clock.
//!
//! It promises that grants and contexts never pass a GPU's budget, and that a tenant's grants on one GPU never pass
//! its limit. What does not fit is refused: nothing is taken back from a live session.

use std::collections::HashMap;

use outboard_pool::units::Size;

use crate::sessions::SessionKey;

/// Credit beyond the need is granted in multiples of the driver's page size.
const GRANULE_BYTES: u64 = 2 << 20;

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
    /// Counted from the first request for memory: a process that is given eight GPUs often touches only one.
    has_context: bool,
}

struct Account {
    tenant: String,
    limit: Option<Size>,
    /// Its worker is on the way out, and what it holds will soon be free.
    ending: bool,
    holdings: Vec<Holding>,
}

pub struct Ledger {
    budgets: Vec<Budget>,
    accounts: HashMap<SessionKey, Account>,
}

/// How busy a GPU is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub sessions: u32,
    pub used_bytes: u64,
}

impl Ledger {
    pub fn new(budgets: Vec<Budget>) -> Ledger {
        Ledger { budgets, accounts: HashMap::new() }
    }

    pub fn open(&mut self, session: SessionKey, tenant: &str, limit: Option<Size>, gpus: &[usize]) {
        let holdings = gpus.iter().map(|&gpu| Holding { gpu, ..Holding::default() }).collect();
        self.accounts.insert(session, Account { tenant: tenant.into(), limit, ending: false, holdings });
    }

    pub fn begin_closing(&mut self, session: SessionKey) {
        self.accounts.entry(session).and_modify(|account| account.ending = true);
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

    /// What a new session of this tenant could be granted, once the sessions that are ending have gone.
    pub fn free_bytes(&self, gpu: usize, tenant: &str, limit: Option<Size>) -> u64 {
        self.room(gpu, tenant, limit, false, false)
    }

    /// What `request` could grant, once the sessions that are ending have gone.
    pub fn available_bytes(&self, session: SessionKey, device: usize) -> u64 {
        self.room_for(session, device, false)
    }

    /// Whether a request would be refused now, but granted when the sessions that are ending have gone.
    pub fn worth_waiting(&self, session: SessionKey, device: usize, need_bytes: u64) -> bool {
        self.room_for(session, device, true) < need_bytes && need_bytes <= self.room_for(session, device, false)
    }

    /// Whether sessions that are ending still hold a large part of a GPU.
    pub fn is_clearing(&self, gpu: usize) -> bool {
        let ending = self.on(gpu).filter(|(account, _)| account.ending);
        ending.map(|(_, holding)| holding.granted_bytes).sum::<u64>() > self.budgets[gpu].pool_bytes / 8
    }

    /// Grants between `need_bytes` and `want_bytes`, or 0. Credit never takes more than half of what is left.
    pub fn request(&mut self, session: SessionKey, device: usize, need_bytes: u64, want_bytes: u64) -> u64 {
        let room_bytes = self.room_for(session, device, true);
        let Some(holding) = self.holding(session, device).filter(|_| need_bytes <= room_bytes) else { return 0 };
        let credit_bytes = (room_bytes - need_bytes) / 2 / GRANULE_BYTES * GRANULE_BYTES;
        let bytes = want_bytes.clamp(need_bytes, need_bytes + credit_bytes);
        holding.has_context |= bytes > 0;
        holding.granted_bytes += bytes;
        bytes
    }

    pub fn give_back(&mut self, session: SessionKey, device: usize, bytes: u64) {
        if let Some(holding) = self.holding(session, device) {
            holding.granted_bytes = holding.granted_bytes.saturating_sub(bytes);
            holding.used_bytes = holding.used_bytes.min(holding.granted_bytes);
        }
    }

    pub fn report(&mut self, session: SessionKey, device: usize, used_bytes: u64) {
        if let Some(holding) = self.holding(session, device) {
            holding.used_bytes = used_bytes.min(holding.granted_bytes);
        }
    }

    pub fn holdings(&self, session: SessionKey) -> &[Holding] {
        self.accounts.get(&session).map_or(&[], |account| &account.holdings)
    }

    pub fn load(&self, gpu: usize) -> Load {
        let live = self.on(gpu).filter(|(account, _)| !account.ending);
        live.fold(Load::default(), |sum, (_, holding)| Load {
            sessions: sum.sessions + 1,
            used_bytes: sum.used_bytes + holding.used_bytes,
        })
    }

    fn holding(&mut self, session: SessionKey, device: usize) -> Option<&mut Holding> {
        self.accounts.get_mut(&session)?.holdings.get_mut(device)
    }

    fn on(&self, gpu: usize) -> impl Iterator<Item = (&Account, &Holding)> {
        let all = self.accounts.values().flat_map(|account| account.holdings.iter().map(move |it| (account, it)));
        all.filter(move |(_, holding)| holding.gpu == gpu)
    }

    fn room_for(&self, session: SessionKey, device: usize, count_ending: bool) -> u64 {
        let Some(account) = self.accounts.get(&session) else { return 0 };
        let Some(holding) = account.holdings.get(device) else { return 0 };
        self.room(holding.gpu, &account.tenant, account.limit, holding.has_context, count_ending)
    }

    fn room(&self, gpu: usize, tenant: &str, limit: Option<Size>, has_context: bool, count_ending: bool) -> u64 {
        let Budget { pool_bytes, context_bytes } = self.budgets[gpu];
        let (mut taken_bytes, mut tenant_bytes) = (if has_context { 0 } else { context_bytes }, 0);
        for (account, holding) in self.on(gpu).filter(|(account, _)| count_ending || !account.ending) {
            taken_bytes += holding.granted_bytes + if holding.has_context { context_bytes } else { 0 };
            tenant_bytes += if account.tenant == tenant { holding.granted_bytes } else { 0 };
        }
        pool_bytes.saturating_sub(taken_bytes).min(self.visible_bytes(gpu, limit).saturating_sub(tenant_bytes))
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
    fn credit_leaves_room_for_others() {
        let mut ledger = ledger();
        ledger.open(A, "a", None, &[0]);
        assert_eq!(ledger.request(A, 0, 8 * MIB, 64 * MIB), 64 * MIB);
        assert_eq!(ledger.request(A, 0, 136 * MIB, u64::MAX), 536 * MIB);
    }

    #[test]
    fn an_ending_sessions_memory_is_promised_but_not_granted_until_it_has_gone() {
        let mut ledger = ledger();
        ledger.open(A, "a", None, &[0]);
        ledger.open(B, "b", None, &[0]);
        ledger.request(A, 0, 900 * MIB, 0);
        assert!(!ledger.worth_waiting(B, 0, 900 * MIB) && !ledger.is_clearing(0));
        ledger.begin_closing(A);
        assert!(ledger.worth_waiting(B, 0, 900 * MIB) && ledger.is_clearing(0) && !ledger.is_clearing(1));
        assert_eq!(ledger.request(B, 0, 900 * MIB, 0), 0);
        ledger.close(A);
        assert_eq!(ledger.request(B, 0, 900 * MIB, 0), 900 * MIB);
    }

    #[test]
    fn a_workers_false_figures_gain_it_nothing() {
        let mut ledger = ledger();
        ledger.open(A, "a", None, &[0]);
        assert_eq!(ledger.request(A, 7, 1, 1), 0);
        assert_eq!(ledger.request(A, 0, u64::MAX, u64::MAX), 0);
        ledger.give_back(A, 0, u64::MAX);
        ledger.report(A, 0, u64::MAX);
        assert_eq!((ledger.available_bytes(A, 0), ledger.load(0).used_bytes), (1000 * MIB, 0));
    }
}
