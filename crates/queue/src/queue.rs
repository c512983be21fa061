//! The queue: the order of the waiting jobs, and which of them start.
//!
//! Each tenant's jobs form a line. A pass visits all jobs, always taking the next one of the tenant with the lowest
//! rank, and grants each job that fits. Two rules keep a job from waiting for ever:
//!
//! - The first job that does not fit may be overtaken [`MAX_OVERTAKES`] times. Then GPUs are *earmarked* for it: later
//!   jobs get none of them.
//! - A job that has led its tenant's line for [`OVERDUE_AFTER`] goes before all others, and has GPUs earmarked.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use outboard_protocol::control::queue::Demand;

use crate::fleet::{Fleet, ServerId};
use crate::placement::{Assignment, Obstacle, Request, Room};
use crate::shares::{Shares, Terms, rank};

/// How many later jobs may start while the first job of the queue does not fit.
pub const MAX_OVERTAKES: u32 = 3;
/// How long a job may lead its tenant's line before weights and recent use no longer count against it.
pub const OVERDUE_AFTER: Duration = Duration::from_secs(4 * 3600);
/// The most jobs for which one pass earmarks GPUs. It bounds the time of a pass, and the GPUs that are kept idle.
const MAX_EARMARKS: usize = 4;

/// The name of a job in the queue. Tickets sort by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    /// When the job began to wait.
    pub submitted: Duration,
    serial: u64,
}

/// A job, as it is put in the queue.
#[derive(Clone, Debug, Default)]
pub struct Submission {
    /// The name of the job's tenant.
    pub tenant: String,
    /// What the tenant's token allows.
    pub terms: Terms,
    /// What the job needs.
    pub demand: Demand,
    /// The only server that will do.
    pub server: Option<ServerId>,
}

impl Submission {
    /// Returns whether some server of `fleet` could run the job if it were idle and took programs.
    pub fn is_possible(&self, fleet: &Fleet) -> bool {
        let request = Request { tenant: &self.tenant, terms: self.terms, demand: &self.demand, server: self.server };
        let gpus = self.demand.gpus;
        let mut servers = fleet.servers().filter(|(server, _)| self.server.is_none_or(|only| only == *server));
        self.terms.max_gpus.is_none_or(|limit| gpus <= limit)
            && servers.any(|(_, status)| {
                (0..).zip(&status.cards).filter(|(gpu, card)| request.suits(*gpu, card)).count() >= gpus as usize
            })
    }
}

/// How a job stands.
#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    /// The job cannot start yet.
    Waiting(Obstacle),
    /// The job has these GPUs. They count as taken until the job is removed or put back.
    Granted(Assignment),
}

/// A job in the queue.
#[derive(Debug)]
pub struct Job {
    /// What the job needs.
    pub demand: Demand,
    /// How the job stood after the last pass.
    pub state: JobState,
    /// The job's place in the last pass, from 1. A job that no pass has seen has 0.
    pub place: u32,
    server: Option<ServerId>,
    overtakes: u32,
    /// Since when the job has been the first waiting one of its line.
    leads_since: Option<Duration>,
}

/// The jobs of one tenant.
#[derive(Default)]
struct Line {
    terms: Terms,
    jobs: BTreeMap<Ticket, Job>,
}

/// The waiting jobs of a pool.
#[derive(Default)]
pub struct Queue {
    lines: BTreeMap<String, Line>,
    last_serial: u64,
    /// The GPUs that the first jobs which do not fit are waiting for.
    awaited: Vec<Assignment>,
    /// The GPUs of the jobs that were granted as of the last pass.
    granted: Vec<Assignment>,
}

/// The position of a job in a pass. A lower one goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Overdue { leads_since: Duration },
    Ranked(u64),
}

/// What a pass has yet to visit of one line.
struct Cursor<'a> {
    tenant: &'a str,
    terms: Terms,
    used_seconds: f64,
    /// The GPUs that the tenant has, and those that its visited jobs need.
    gpus: u32,
    /// The waiting jobs, with the oldest last.
    jobs: Vec<(Ticket, &'a mut Job)>,
}

impl Cursor<'_> {
    fn next_priority(&self, now: Duration) -> Option<(Priority, Ticket)> {
        let (ticket, job) = self.jobs.last()?;
        let priority = match job.leads_since {
            Some(leads_since) if now.saturating_sub(leads_since) >= OVERDUE_AFTER => Priority::Overdue { leads_since },
            _ => Priority::Ranked(rank(self.used_seconds, self.gpus, self.terms.weight)),
        };
        Some((priority, *ticket))
    }
}

impl Queue {
    /// Adds a job that has waited since `submitted`.
    pub fn submit(&mut self, Submission { tenant, terms, demand, server }: Submission, submitted: Duration) -> Ticket {
        self.last_serial += 1;
        let ticket = Ticket { submitted, serial: self.last_serial };
        let line = self.lines.entry(tenant).or_default();
        line.terms = terms;
        let state = JobState::Waiting(Obstacle::Busy);
        line.jobs.insert(ticket, Job { demand, state, place: 0, server, overtakes: 0, leads_since: None });
        ticket
    }

    /// Changes the terms of a tenant's waiting jobs.
    pub fn set_terms(&mut self, tenant: &str, terms: Terms) {
        if let Some(line) = self.lines.get_mut(tenant) {
            line.terms = terms;
        }
    }

    /// Removes a job: it has given up, or its server's status now shows its GPUs as taken.
    pub fn remove(&mut self, tenant: &str, ticket: Ticket) {
        let Some(line) = self.lines.get_mut(tenant) else { return };
        line.jobs.remove(&ticket);
        if line.jobs.is_empty() {
            self.lines.remove(tenant);
        }
    }

    /// Lets a job wait again, in its old place, since its server did not have the granted GPUs after all.
    pub fn put_back(&mut self, tenant: &str, ticket: Ticket) {
        if let Some(job) = self.lines.get_mut(tenant).and_then(|line| line.jobs.get_mut(&ticket)) {
            job.state = JobState::Waiting(Obstacle::Busy);
        }
    }

    /// Returns a job.
    pub fn job(&self, tenant: &str, ticket: Ticket) -> Option<&Job> {
        self.lines.get(tenant)?.jobs.get(&ticket)
    }

    /// Returns whether no job is in the queue.
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Returns the GPUs of `server` that the first jobs which do not fit are waiting for.
    pub fn awaited_on(&self, server: ServerId) -> Vec<u32> {
        let here = self.awaited.iter().filter(|assignment| assignment.server == server);
        here.flat_map(|assignment| assignment.gpus.iter().copied()).collect()
    }

    /// Returns whether a GPU is awaited, or is granted to a job that has yet to reserve it.
    pub fn is_wanted(&self, server: ServerId, gpu: u32) -> bool {
        self.awaited.iter().chain(&self.granted).any(|it| it.server == server && it.gpus.contains(&gpu))
    }

    /// Makes a pass, which gives each waiting job its place and its state. Returns the jobs that it has granted.
    pub fn decide(&mut self, fleet: &Fleet, shares: &Shares, now: Duration) -> Vec<(Ticket, Assignment)> {
        self.awaited.clear();
        self.granted.clear();
        if self.lines.is_empty() {
            return Vec::new();
        }
        let mut room = Room::new(fleet);
        let mut cursors = Vec::new();
        for (tenant, line) in &mut self.lines {
            cursors.push(open_line(tenant, line, &mut room, fleet, shares, now));
        }
        let mut next_jobs = BinaryHeap::new();
        for (index, cursor) in cursors.iter().enumerate() {
            next_jobs.extend(cursor.next_priority(now).map(|key| Reverse((key, index))));
        }

        let mut granted = Vec::new();
        let mut place = 0;
        // The first job that does not fit, while later ones may still overtake it, with the GPUs that it waits for.
        let mut overtaken: Option<(&mut Job, Assignment)> = None;
        while let Some(Reverse(((priority, _), index))) = next_jobs.pop() {
            let cursor = &mut cursors[index];
            let Some((ticket, job)) = cursor.jobs.pop() else { continue };
            cursor.gpus = cursor.gpus.saturating_add(job.demand.gpus);
            next_jobs.extend(cursor.next_priority(now).map(|key| Reverse((key, index))));
            place += 1;
            job.place = place;
            if let Some((_, gpus)) = overtaken.take_if(|(first, _)| first.overtakes >= MAX_OVERTAKES) {
                room.earmark(&gpus);
            }
            let request =
                Request { tenant: cursor.tenant, terms: cursor.terms, demand: &job.demand, server: job.server };
            match room.find(request) {
                Ok(assignment) => {
                    room.take(request, &assignment);
                    if let Some((first, _)) = &mut overtaken {
                        first.overtakes += 1;
                    }
                    job.state = JobState::Granted(assignment.clone());
                    granted.push((ticket, assignment));
                }
                Err(obstacle) => {
                    job.state = JobState::Waiting(obstacle);
                    let is_overdue = matches!(priority, Priority::Overdue { .. });
                    let may_await = self.awaited.is_empty() || (is_overdue && self.awaited.len() < MAX_EARMARKS);
                    // Only the job that leads a line may await GPUs, so a pass searches once for each tenant at most.
                    if !may_await || obstacle == Obstacle::Limit || job.leads_since.is_none() {
                        continue;
                    }
                    let Some(gpus) = room.nearest(request) else { continue };
                    self.awaited.push(gpus.clone());
                    if is_overdue {
                        room.earmark(&gpus);
                    } else {
                        overtaken = Some((job, gpus));
                    }
                }
            }
        }
        for job in self.lines.values().flat_map(|line| line.jobs.values()) {
            if let JobState::Granted(assignment) = &job.state {
                self.granted.push(assignment.clone());
            }
        }
        granted
    }
}

/// Takes the GPUs of a line's granted jobs out of `room`, and returns a cursor over its other jobs.
fn open_line<'a>(
    tenant: &'a str,
    line: &'a mut Line,
    room: &mut Room,
    fleet: &Fleet,
    shares: &Shares,
    now: Duration,
) -> Cursor<'a> {
    let terms = line.terms;
    let mut gpus = fleet.gpus_of(tenant);
    let mut jobs = Vec::new();
    for (ticket, job) in &mut line.jobs {
        if let JobState::Granted(assignment) = &job.state {
            room.take(Request { tenant, terms, demand: &job.demand, server: job.server }, assignment);
            gpus = gpus.saturating_add(job.demand.gpus);
            continue;
        }
        job.leads_since = if jobs.is_empty() { job.leads_since.or(Some(now)) } else { None };
        jobs.push((*ticket, job));
    }
    jobs.reverse();
    Cursor { tenant, terms, used_seconds: shares.seconds_of(tenant), gpus, jobs }
}
