//! The GPUs that this server has set aside for jobs from the queue.
//!
//! A reservation lasts while its job has a session here, and until its lease runs out. The job's `run` renews the
//! lease. Reservations are stored, so that they outlast a restart of this server and do not depend on the head.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use outboard_base::stored::{self, StoreError, Stored};
use outboard_protocol::control::pool::Advice;
use outboard_protocol::control::queue::Reserve;
use serde::{Deserialize, Serialize};

use crate::state_dir::StateDir;

/// How long a reservation outlasts the last sign of its job.
const LEASE: Duration = Duration::from_secs(20);

/// The file `reservations.json`.
#[derive(Default, Serialize, Deserialize)]
struct ReservationFile {
    reservations: Vec<Reserve>,
}

impl Stored for ReservationFile {
    const FORMAT: u32 = 1;
}

struct Leased {
    reservation: Reserve,
    until: Instant,
}

/// This server's reservations, and what the head has said of the rest of the pool.
#[derive(Default)]
pub struct Reservations {
    leased: Vec<Leased>,
    /// The folder in which they are stored.
    state_dir: Option<StateDir>,
    /// The head's latest advice.
    pub advice: Advice,
    /// How many statuses have been made.
    pub status_count: u64,
}

fn path(state_dir: &StateDir) -> PathBuf {
    state_dir.path().join("reservations.json")
}

impl Reservations {
    /// Reads the last server's reservations, and gives each a new lease.
    pub fn load(state_dir: &StateDir, now: Instant) -> Result<Reservations, StoreError> {
        let stored = stored::load::<ReservationFile>(&path(state_dir))?.reservations;
        let leased = stored.into_iter().map(|reservation| Leased { reservation, until: now + LEASE }).collect();
        Ok(Reservations { leased, state_dir: Some(state_dir.clone()), ..Reservations::default() })
    }

    /// Returns the reservations that include a GPU.
    pub fn on(&self, gpu: u32) -> impl Iterator<Item = &Reserve> {
        self.leased.iter().map(|leased| &leased.reservation).filter(move |reservation| reservation.gpus.contains(&gpu))
    }

    /// Returns a job's reservation.
    pub fn of(&self, tenant: &str, job: &str) -> Option<&Reserve> {
        self.position(tenant, job).map(|index| &self.leased[index].reservation)
    }

    /// Returns the GPUs of a tenant's reservations.
    pub fn gpus_of(&self, tenant: &str) -> impl Iterator<Item = u32> {
        let own = self.leased.iter().filter(move |leased| leased.reservation.tenant == tenant);
        own.flat_map(|leased| leased.reservation.gpus.iter().copied())
    }

    /// Adds a reservation.
    pub fn add(&mut self, reservation: Reserve, now: Instant) {
        self.leased.push(Leased { reservation, until: now + LEASE });
        self.save();
    }

    /// Gives a job's reservation a new lease. Returns whether the job has one.
    pub fn renew(&mut self, tenant: &str, job: &str, now: Instant) -> bool {
        let Some(index) = self.position(tenant, job) else { return false };
        self.leased[index].until = now + LEASE;
        true
    }

    /// Ends the lease of a job's reservation.
    pub fn release(&mut self, tenant: &str, job: &str, now: Instant) {
        if let Some(index) = self.position(tenant, job) {
            self.leased[index].until = now;
        }
    }

    /// Drops the reservations whose lease is over, unless `is_in_use` holds for them.
    pub fn expire(&mut self, now: Instant, is_in_use: impl Fn(&Reserve) -> bool) {
        let count = self.leased.len();
        self.leased.retain(|leased| leased.until > now || is_in_use(&leased.reservation));
        if self.leased.len() < count {
            self.save();
        }
    }

    fn position(&self, tenant: &str, job: &str) -> Option<usize> {
        self.leased.iter().position(|leased| leased.reservation.tenant == tenant && leased.reservation.job == job)
    }

    fn save(&self) {
        let Some(state_dir) = &self.state_dir else { return };
        let file = ReservationFile { reservations: self.leased.iter().map(|it| it.reservation.clone()).collect() };
        if let Err(error) = state_dir.reserve().lend(|| stored::save(&path(state_dir), &file)) {
            log::warn!("the reservations would not outlive this server: {error}");
        }
    }
}
