//! The scheduler as a part of the table. This module gives the scheduler a clock and an alarm, and puts the sessions
//! of one job into one gang. The module `scheduling` sends the scheduler's decisions to the workers.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::thread::Thread;
use std::time::{Duration, Instant};

use outboard_protocol::control::{Class, SwapIns};
use outboard_protocol::supervisor::{BusyWord, Directive, Holdings, Status};
use outboard_sched::{Action, Scheduler, SessionId, State};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use crate::ids::{DeviceIndex, GpuIndex, SessionKey};
use crate::ledger::Holding;
use crate::session::SessionState;
use crate::tokens::Tenant;

/// One job of one tenant.
#[derive(PartialEq)]
struct Job {
    tenant: String,
    id: String,
}

/// The scheduler, with its clock.
pub struct Turns {
    scheduler: Scheduler,
    /// The job of each session that names one.
    jobs: BTreeMap<SessionKey, Job>,
    /// The zero of the scheduler's clock.
    started: Instant,
    /// The thread that has the scheduler decide when only time has passed.
    timer: Option<Thread>,
    /// When the timer thread will next wake by itself, on the scheduler's clock.
    alarm: Option<Duration>,
    busy_words: Option<OwnedFd>,
}

fn new_page_of_words() -> io::Result<OwnedFd> {
    let file = memfd_create("outboard-busy-words", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, u64::from(BusyWord::COUNT) * size_of::<u32>() as u64)?;
    // A worker that changed the size would make the others crash, or refuse the page.
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

fn id(key: SessionKey) -> SessionId {
    SessionId(key.0)
}

impl Turns {
    /// Starts the clock of `scheduler`.
    pub fn new(scheduler: Scheduler) -> Turns {
        Turns { scheduler, jobs: BTreeMap::new(), started: Instant::now(), timer: None, alarm: None, busy_words: None }
    }

    /// Adds a session. The processes of one job may be ranks that wait for each other, so they form a gang.
    pub fn open(&mut self, key: SessionKey, tenant: &Tenant, job: &str, gpus: &[GpuIndex]) {
        let gpus: Vec<usize> = gpus.iter().map(|gpu| gpu.0).collect();
        self.scheduler.open(id(key), &tenant.name, tenant.weight, &gpus);
        if tenant.mps {
            self.scheduler.note_mps(id(key));
        }
        if job.is_empty() {
            return;
        }
        let job = Job { tenant: tenant.name.clone(), id: job.into() };
        if let Some((&sibling, _)) = self.jobs.iter().find(|(_, other)| **other == job) {
            self.join(key, sibling);
        }
        self.jobs.insert(key, job);
    }

    /// Changes the weight of a session's tenant.
    pub fn set_weight(&mut self, key: SessionKey, weight: u32) {
        self.scheduler.set_weight(id(key), weight);
    }

    /// Changes a session's class.
    pub fn set_class(&mut self, key: SessionKey, class: Class) {
        self.scheduler.set_class(id(key), class);
    }

    /// Returns the file of the page in which workers show whether they are busy. It is made when it is first needed.
    pub fn busy_words(&mut self) -> io::Result<OwnedFd> {
        match &self.busy_words {
            Some(file) => file.try_clone(),
            None => self.busy_words.insert(new_page_of_words()?).try_clone(),
        }
    }

    /// Puts two sessions into one gang.
    pub fn join(&mut self, one: SessionKey, other: SessionKey) {
        self.scheduler.join(id(one), id(other));
    }

    /// Notes that a session's worker is about to exit.
    pub fn begin_closing(&mut self, key: SessionKey) {
        self.scheduler.begin_closing(id(key));
        self.wake_timer();
    }

    /// Removes a session whose worker has gone.
    pub fn close(&mut self, key: SessionKey) {
        self.scheduler.close(id(key));
        self.jobs.remove(&key);
        self.wake_timer();
    }

    /// Notes what the ledger has promised to a session on one device.
    pub fn promise(&mut self, key: SessionKey, device: DeviceIndex, holding: &Holding) {
        self.scheduler.promise(id(key), device.0, holding.promised_bytes(), holding.floor_bytes());
    }

    /// Goes on from where an earlier server's scheduler left a session, which must have been given its promises.
    pub fn resume(&mut self, key: SessionKey, restated: &Holdings) {
        self.scheduler.resume(id(key), restated, self.started.elapsed());
    }

    /// Notes how much of a session's swapped memory may stay in host memory.
    pub fn limit_host_memory(&mut self, key: SessionKey, bytes: u64) {
        self.scheduler.limit_host(id(key), Some(bytes));
    }

    /// Notes what a worker says that it is doing.
    pub fn receive_status(&mut self, key: SessionKey, status: &Status) {
        self.scheduler.receive_status(id(key), status, self.started.elapsed());
    }

    /// Has the scheduler decide now. If the next decision is then due before the alarm, the timer thread is woken.
    pub fn decide(&mut self) -> Vec<Action> {
        let actions = self.scheduler.decide(self.started.elapsed());
        if let Some(next) = self.scheduler.next_decision()
            && self.alarm.is_none_or(|alarm| next < alarm)
        {
            self.alarm = Some(next);
            self.wake_timer();
        }
        actions
    }

    /// Returns a session's newest directive.
    pub fn directive(&self, key: SessionKey) -> Option<Directive> {
        self.scheduler.directive(id(key)).cloned()
    }

    /// Returns how long a session may keep others from a GPU's memory, once its turn is over.
    pub fn switch_deadline(&self) -> Duration {
        self.scheduler.settings().deadline
    }

    /// Returns the state of a session that has a worker and is not ending.
    pub fn state(&self, key: SessionKey) -> SessionState {
        match self.scheduler.state(id(key)) {
            Some(State::Running) => SessionState::Running,
            Some(State::Waiting) => SessionState::Waiting,
            Some(State::Swapped) => SessionState::Swapped,
            Some(State::Idle) | None => SessionState::Idle,
        }
    }

    /// Returns the times that a session's memory was brought back to the card.
    pub fn swap_ins(&self, key: SessionKey) -> SwapIns {
        let last = self.scheduler.last_swap_in(id(key));
        SwapIns { count: last.count, last_bytes: last.bytes, last_seconds: last.time.as_secs_f64() }
    }

    /// Returns for how long a session has had no work, unless it has work or has never had any.
    pub fn idle_time(&self, key: SessionKey) -> Option<Duration> {
        self.scheduler.idle_time(id(key), self.started.elapsed())
    }

    /// Returns how many of a GPU's sessions have had no work for a while.
    pub fn resting_on(&self, gpu: GpuIndex) -> u32 {
        self.scheduler.resting_on(gpu.0, self.started.elapsed()) as u32
    }

    /// Makes the calling thread the timer thread.
    pub fn register_timer(&mut self) {
        self.timer = Some(std::thread::current());
    }

    /// Notes that the timer thread is awake. The alarm is put in the past, so that no decision wakes the thread again.
    pub fn note_timer_awake(&mut self) {
        self.alarm = Some(Duration::ZERO);
    }

    /// Sets the alarm to the scheduler's next decision, and returns the time until then. With `None`, none is due.
    pub fn set_alarm(&mut self) -> Option<Duration> {
        self.alarm = self.scheduler.next_decision();
        Some(self.alarm?.saturating_sub(self.started.elapsed()))
    }

    fn wake_timer(&self) {
        if let Some(timer) = &self.timer {
            timer.unpark();
        }
    }
}
