//! Drives the queue's state machine: it has the clock, and knows which connection waits for which job.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use outboard_base::units::wall_clock;
use outboard_protocol::control::pool::Advice;
use outboard_protocol::control::queue::WaitingJob;
use outboard_queue::{
    Assignment, Fleet, JobState, Move, Obstacle, Queue, Rebalancer, ServerId, Shares, Submission, Ticket,
};

use crate::ids::ConnectionId;
use crate::tokens::Snapshot;

/// How long a job keeps its place while its command does not ask, as after Ctrl-Z. If the command asks again, the job
/// is put back by the time that it has waited.
const WAITER_TIMEOUT: Duration = Duration::from_secs(15);
/// The shortest time between two passes over the queue, unless a job has come or was put back.
const PASS_INTERVAL: Duration = Duration::from_millis(100);

/// What a command has said of the job that it waits for.
pub struct Waiter {
    /// The job's id.
    pub job: String,
    /// The job's command line.
    pub command: String,
    /// How long the job has waited already.
    pub waited: Duration,
}

struct Entry {
    tenant: String,
    ticket: Ticket,
    waiter: Waiter,
    last_asked: Instant,
}

/// How a job stands.
pub enum Progress {
    /// The job has this place, and waits for this reason.
    Waiting(u32, Obstacle),
    /// The job may have these GPUs, if their server agrees.
    Granted(Assignment),
}

/// The queue, with all that its decisions depend on.
pub struct Dispatcher {
    /// What the servers have reported.
    pub fleet: Fleet,
    /// What the tenants have lately used.
    pub shares: Shares,
    /// Whether a job has come since this server started.
    pub has_had_jobs: bool,
    queue: Queue,
    rebalancer: Rebalancer,
    entries: HashMap<ConnectionId, Entry>,
    started: Instant,
    /// The time since 1970 at `started`. Stored use is dated by it, and a step of the wall clock does not disturb it.
    epoch: Duration,
    last_pass: Option<Instant>,
}

impl Dispatcher {
    /// Returns an empty queue, whose tenants have used `shares`.
    pub(super) fn new(mut shares: Shares) -> Dispatcher {
        let fleet = Fleet::default();
        let epoch = wall_clock();
        shares.advance(&fleet, epoch);
        Dispatcher {
            fleet,
            shares,
            has_had_jobs: false,
            queue: Queue::default(),
            rebalancer: Rebalancer::default(),
            entries: HashMap::new(),
            started: Instant::now(),
            epoch,
            last_pass: None,
        }
    }

    fn now(&self) -> Duration {
        self.epoch + self.started.elapsed()
    }

    /// Returns for how long this server has been the head.
    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// Returns whether the next question should be answered after a new pass.
    pub fn is_pass_due(&self) -> bool {
        self.last_pass.is_none_or(|last| last.elapsed() >= PASS_INTERVAL)
    }

    /// Drops the jobs whose commands have fallen silent, and decides which of the others start.
    pub fn pass(&mut self) {
        let now = self.now();
        for (_, entry) in self.entries.extract_if(|_, entry| entry.last_asked.elapsed() >= WAITER_TIMEOUT) {
            self.queue.remove(&entry.tenant, entry.ticket);
        }
        self.shares.advance(&self.fleet, now);
        self.queue.decide(&self.fleet, &self.shares, now);
        self.rebalancer.observe(&self.fleet, now);
        self.last_pass = Some(Instant::now());
    }

    /// Puts a connection's job in the queue, or notes that the connection still waits for it. Returns how it stands.
    pub fn ask(&mut self, connection: ConnectionId, submission: Submission, waiter: Waiter) -> Progress {
        let tenant = submission.tenant.clone();
        let is_same_job = |entry: &Entry| {
            let queued = self.queue.job(&entry.tenant, entry.ticket);
            entry.waiter.job == waiter.job && queued.is_some_and(|job| job.demand == submission.demand)
        };
        let ticket = match self.entries.get(&connection).filter(|entry| is_same_job(entry)) {
            Some(entry) => {
                self.queue.set_terms(&tenant, submission.terms);
                entry.ticket
            }
            None => {
                self.withdraw(connection);
                self.has_had_jobs = true;
                self.last_pass = None;
                self.queue.submit(submission, self.now().saturating_sub(waiter.waited))
            }
        };
        self.entries.insert(connection, Entry { tenant: tenant.clone(), ticket, waiter, last_asked: Instant::now() });
        if self.is_pass_due() {
            self.pass();
        }
        match self.queue.job(&tenant, ticket).map(|job| (job.place, &job.state)) {
            Some((_, JobState::Granted(assignment))) => Progress::Granted(assignment.clone()),
            Some((place, JobState::Waiting(obstacle))) => Progress::Waiting(place, *obstacle),
            None => Progress::Waiting(0, Obstacle::Busy),
        }
    }

    /// Takes a connection's job out of the queue, if it has one.
    pub fn withdraw(&mut self, connection: ConnectionId) {
        if let Some(entry) = self.entries.remove(&connection) {
            self.queue.remove(&entry.tenant, entry.ticket);
        }
    }

    /// Lets a connection's job wait again, as it did not get the GPUs that it was granted. Returns its place.
    pub fn put_back(&mut self, connection: ConnectionId) -> u32 {
        let Some((tenant, ticket)) = self.entries.get(&connection).map(|entry| (entry.tenant.clone(), entry.ticket))
        else {
            return 0;
        };
        self.queue.put_back(&tenant, ticket);
        self.pass();
        self.queue.job(&tenant, ticket).map_or(0, |job| job.place)
    }

    /// Describes the waiting jobs, by their place.
    pub fn waiting_jobs(&self) -> Vec<WaitingJob> {
        let now = self.now();
        let mut jobs = Vec::new();
        for Entry { tenant, ticket, waiter, .. } in self.entries.values() {
            let Some(job) = self.queue.job(tenant, *ticket) else { continue };
            let JobState::Waiting(obstacle) = job.state else { continue };
            jobs.push(WaitingJob {
                place: job.place,
                job: waiter.job.clone(),
                tenant: tenant.clone(),
                demand: job.demand.clone(),
                waited_seconds: now.saturating_sub(ticket.submitted).as_secs(),
                reason: obstacle.to_string(),
                command: waiter.command.clone(),
            });
        }
        jobs.sort_by_key(|job| job.place);
        jobs
    }

    /// Returns what `server` should know of the rest of the pool.
    pub fn advice_for(&self, server: ServerId, tokens: &Snapshot) -> Advice {
        let cards = self.fleet.status(server).map_or(&[][..], |status| &status.cards);
        let mut gpus_elsewhere = BTreeMap::new();
        for tenant in tokens.tenants_with_gpu_limits() {
            let here = cards.iter().filter(|card| card.tenants.contains_key(tenant)).count() as u32;
            if let elsewhere @ 1.. = self.fleet.gpus_of(tenant).saturating_sub(here) {
                gpus_elsewhere.insert(tenant.into(), elsewhere);
            }
        }
        Advice { awaited: self.queue.awaited_on(server), gpus_elsewhere }
    }

    /// Returns the next move that rebalancing asks for. `endpoints` has each server's `HOST:PORT`.
    pub fn next_move(&mut self, endpoints: &BTreeMap<ServerId, &str>) -> Option<Move> {
        let now = self.now();
        self.rebalancer.next_move(&self.fleet, endpoints, |server, gpu| self.queue.is_wanted(server, gpu), now)
    }
}
