//! A model of servers that do what the queue grants. The tests and the benchmark share it.

use std::collections::BTreeMap;
use std::time::Duration;

use outboard_protocol::control::pool::{CardStatus, ServerStatus};
use outboard_protocol::control::queue::Demand;
use outboard_queue::{Assignment, Fleet, Queue, ServerId, Shares, Submission, Ticket};

pub const GIB: u64 = 1 << 30;
pub const CARD_BYTES: u64 = 80 * GIB;

/// A seeded source of numbers: a linear congruential generator, of which only the high bits are used.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % bound
    }
}

/// A job of `tenant` for `gpus` GPUs: with `gib` of each, or with each to itself if that is 0.
pub fn job(tenant: &str, gpus: u32, gib: u64) -> Submission {
    let demand = Demand { gpus, memory_bytes: gib * GIB, exclusive: gib == 0, ..Demand::default() };
    Submission { tenant: tenant.into(), demand, ..Submission::default() }
}

/// A head with its servers.
#[derive(Default)]
pub struct Pool {
    pub fleet: Fleet,
    pub shares: Shares,
    pub queue: Queue,
    pub now: Duration,
    /// The number of GPUs of each server.
    pub sizes: Vec<u32>,
    pub waiting: BTreeMap<Ticket, Submission>,
    pub running: BTreeMap<Ticket, (Submission, Assignment)>,
}

impl Pool {
    pub fn new(sizes: &[u32]) -> Pool {
        let mut pool = Pool { sizes: sizes.into(), ..Pool::default() };
        (0..sizes.len()).for_each(|server| pool.report(ServerId(server as u64)));
        pool
    }

    /// Has a server report the jobs that run on it, and checks that they fit there.
    fn report(&mut self, server: ServerId) {
        let idle =
            CardStatus { name: "A".into(), total_bytes: CARD_BYTES, free_bytes: CARD_BYTES, ..CardStatus::default() };
        let mut cards = vec![idle; self.sizes[server.0 as usize] as usize];
        for (job, place) in self.running.values().filter(|(_, place)| place.server == server) {
            for &gpu in &place.gpus {
                let card = &mut cards[gpu as usize];
                assert!(card.jobs == 0 || !(card.is_exclusive || job.demand.exclusive), "an exclusive GPU is shared");
                card.free_bytes = card.free_bytes.checked_sub(job.demand.memory_bytes).expect("a GPU is overfull");
                card.jobs += 1;
                card.is_exclusive = job.demand.exclusive;
                *card.tenants.entry(job.tenant.clone()).or_default() += job.demand.memory_bytes;
            }
        }
        self.fleet.report(server, ServerStatus { is_open: true, cards, ..ServerStatus::default() });
    }

    pub fn submit(&mut self, job: Submission) -> Ticket {
        let ticket = self.queue.submit(job.clone(), self.now);
        self.waiting.insert(ticket, job);
        ticket
    }

    pub fn advance(&mut self, time: Duration) {
        self.now += time;
        self.shares.advance(&self.fleet, self.now);
    }

    pub fn decide(&mut self) -> Vec<(Ticket, Assignment)> {
        self.queue.decide(&self.fleet, &self.shares, self.now)
    }

    /// Has a server reserve what a job was granted.
    pub fn start(&mut self, ticket: Ticket, place: Assignment) {
        let job = self.waiting.remove(&ticket).expect("a job starts twice");
        assert_eq!(place.gpus.len(), job.demand.gpus as usize);
        assert!(place.gpus.is_sorted_by(|one, next| one < next));
        self.queue.remove(&job.tenant, ticket);
        let server = place.server;
        self.running.insert(ticket, (job, place));
        self.report(server);
    }

    /// Makes a pass, starts all that it grants, and returns those jobs.
    pub fn step(&mut self) -> Vec<Ticket> {
        let granted = self.decide();
        granted.iter().for_each(|(ticket, place)| self.start(*ticket, place.clone()));
        granted.into_iter().map(|(ticket, _)| ticket).collect()
    }

    pub fn finish(&mut self, ticket: Ticket) {
        let (_, place) = self.running.remove(&ticket).expect("the job runs");
        self.report(place.server);
    }
}
