//! What the scheduler knows of one session.

use std::time::Duration;

use outboard_protocol::control::Class;
use outboard_protocol::supervisor::{BusyWord, Directive, Holdings, RunState, Status, Usage};

/// A session that gets work after having none for this long is taken for an interactive one.
const LONG_IDLE: Duration = Duration::from_millis(500);

/// The scheduler's name for a session. Its caller chooses the numbers, and never reuses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId(pub u64);

/// The name of a gang, which is the number of a session that was once its only member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GangId(pub u64);

/// A session's memory on one GPU.
#[derive(Clone, Default)]
pub struct Holding {
    /// The GPU's number on the server.
    pub gpu: usize,
    /// All that the session has been promised.
    pub promised_bytes: u64,
    /// How much of the promise can never leave the card.
    pub fixed_bytes: u64,
    /// What the worker last reported.
    pub usage: Usage,
    /// The session's allowance.
    pub allowed_bytes: u64,
    /// The most that the session can have on the card: its allowance, or more until it has confirmed a lower one.
    pub held_bytes: u64,
    /// The serial of the directive that last lowered the allowance.
    pub lowered_in: u64,
    /// Whether the session is to take memory off this GPU.
    pub is_evicting: bool,
}

impl Holding {
    /// Returns what must be on the card for the session's next call to run.
    pub fn need_bytes(&self) -> u64 {
        self.usage.need_bytes.min(self.promised_bytes)
    }

    /// Returns what no eviction can take off the card.
    pub fn floor_bytes(&self) -> u64 {
        self.fixed_bytes.min(self.usage.resident_bytes)
    }
}

/// A session's right to be wholly on the card.
#[derive(Clone, Copy)]
pub struct Turn {
    pub began: Duration,
    /// The time spent waiting for memory to move.
    pub cost: Duration,
    /// The time spent wholly on the card.
    pub used: Duration,
    /// Whether the turn has had its time. From then on it lasts only until somebody has a better claim.
    pub is_over: bool,
    /// Whether the session got the turn for having waited too long.
    pub was_overdue: bool,
}

/// The last time that a session's memory was brought back to the card.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SwapIn {
    /// How many such times there have been.
    pub count: u64,
    /// How much memory came back.
    pub bytes: u64,
    /// The time from when memory could first move until all of it was in place.
    pub time: Duration,
}

/// A move of memory to the card that is under way.
#[derive(Clone, Copy)]
pub struct Loading {
    /// When memory could first move.
    pub began: Duration,
    /// How much was off the card then.
    pub bytes: u64,
}

/// One session.
#[derive(Default)]
pub struct Session {
    pub tenant: String,
    /// The tenant's weight.
    pub weight: f64,
    pub class: Class,
    /// Whether the session runs under its tenant's MPS, all of whose clients count as one process to the driver.
    pub uses_mps: bool,
    pub gang: GangId,
    /// One holding for each GPU, in the session's order of devices.
    pub holdings: Vec<Holding>,
    /// Whether the worker is on its way out.
    pub is_leaving: bool,
    /// The value for [`Directive::host_bytes`].
    pub host_bytes: Option<u64>,

    /// The last [`Status::has_work`].
    pub has_work: bool,
    /// The last [`Status::has_work_in_driver`].
    pub has_work_in_driver: bool,
    /// When the session last ran out of work, unless it has work now.
    pub idle_since: Option<Duration>,
    /// Whether the session has got work after a rest, and has had no turn since. How long a rest depends on its class.
    pub is_interactive: bool,
    /// When the session began to wait for its next turn.
    pub waiting_since: Duration,
    pub turn: Option<Turn>,
    pub loading: Option<Loading>,
    pub last_swap_in: SwapIn,
    /// Since when others have been waiting for this session's memory, and have got none.
    pub blocking_since: Option<Duration>,
    /// Since when the session has been paused for being ahead of its tenant's share of time.
    pub paused_since: Option<Duration>,
    /// Whether the session has been paused since it last had its GPUs to its own tenant.
    pub was_paused: bool,
    /// The end of a break in a long pause.
    pub unpausable_until: Duration,

    /// The last [`Status::busy_percent`].
    pub busy_percent: u8,
    /// For an interactive session: by how much it has used less than its share of the time.
    pub saved_seconds: f64,
    /// Whether the session is interactive, and counts as normal until it has saved up some time.
    pub is_over_share: bool,
    /// The value for [`Directive::own_word`].
    pub own_word: Option<BusyWord>,
    /// The value for [`Directive::gives_way_to`].
    pub gives_way_to: Vec<BusyWord>,

    /// The newest directive, and when it was last sent.
    pub directive: Directive,
    pub directive_sent: Duration,
    /// The serial of the newest directive that the worker has confirmed.
    pub confirmed_serial: u64,
    /// The serial of the first directive after the last that let work go to the driver.
    pub stopped_in: u64,
}

impl Session {
    /// Takes in what the worker has reported.
    pub fn receive_status(&mut self, status: &Status, now: Duration) {
        self.confirmed_serial = status.serial.min(self.directive.serial);
        if status.has_work && !self.has_work {
            let idle_since = self.idle_since.take();
            self.is_interactive = match self.class {
                Class::Interactive => true,
                Class::Normal => idle_since.is_none_or(|since| now.saturating_sub(since) >= LONG_IDLE),
                Class::Batch => false,
            };
            self.waiting_since = now;
        } else if self.has_work && !status.has_work {
            self.idle_since = Some(now);
        }
        self.has_work = status.has_work;
        self.has_work_in_driver = status.has_work_in_driver;
        self.busy_percent = status.busy_percent.min(100);
        for (holding, reported) in self.holdings.iter_mut().zip(&status.devices) {
            // A tenant may have taken over its worker, so no figure may get a session more than it was given.
            let usage = Usage {
                resident_bytes: reported.resident_bytes.min(holding.held_bytes),
                swapped_bytes: reported.swapped_bytes.min(holding.promised_bytes),
                short_bytes: reported.short_bytes.min(holding.promised_bytes),
                ..*reported
            };
            if holding.is_evicting && usage.resident_bytes < holding.usage.resident_bytes {
                self.blocking_since = Some(now);
            }
            holding.usage = usage;
            if self.confirmed_serial >= holding.lowered_in {
                holding.held_bytes = holding.allowed_bytes.max(usage.resident_bytes);
                holding.is_evicting &= usage.resident_bytes > holding.allowed_bytes;
            }
        }
    }

    /// Takes in what the worker restates of another scheduler's directives. No figure counts beyond the promises.
    pub fn resume(&mut self, restated: &Holdings, now: Duration) {
        let Holdings { devices, directive, status, .. } = restated;
        // The serials go on from the worker's, which must leave room to count.
        let serial = directive.serial.min(u64::MAX / 2);
        self.directive.serial = serial;
        self.directive.run_state = directive.run_state;
        self.stopped_in = serial;
        for (device, holding) in self.holdings.iter_mut().enumerate() {
            let allowed_bytes = directive.allowed_bytes.get(device).copied().unwrap_or(0);
            let highest_bytes = devices.get(device).map_or(0, |held| held.highest_allowance_bytes);
            let resident_bytes = status.devices.get(device).map_or(0, |usage| usage.resident_bytes);
            holding.allowed_bytes = allowed_bytes.min(holding.promised_bytes);
            holding.held_bytes = allowed_bytes.max(highest_bytes).max(resident_bytes).min(holding.promised_bytes);
            // This brings a new directive about, and nothing counts as free until the worker has confirmed that.
            holding.lowered_in = serial + 1;
        }
        self.receive_status(status, now);
    }

    /// Notes that the worker is on its way out.
    pub fn begin_leaving(&mut self) {
        self.is_leaving = true;
        self.has_work = false;
    }

    /// Returns the class that the session counts as now.
    pub fn rank(&self) -> Class {
        if self.is_over_share { self.class.min(Class::Normal) } else { self.class }
    }

    /// Returns the class within which the session takes turns by weight. A turn is too long for any to go first.
    pub fn turn_class(&self) -> Class {
        self.class.min(Class::Normal)
    }

    /// Returns for which part of the time the session is busy while it has work. Only an interactive one is measured.
    pub fn busy_fraction(&self) -> f64 {
        let is_measured = self.class == Class::Interactive && self.own_word.is_some();
        if is_measured { f64::from(self.busy_percent) / 100.0 } else { 1.0 }
    }

    /// Returns the session's holding on a GPU of the server, if the GPU is one of its devices.
    pub fn holding(&self, gpu: usize) -> Option<&Holding> {
        self.holdings.iter().find(|holding| holding.gpu == gpu)
    }

    pub fn holding_mut(&mut self, gpu: usize) -> Option<&mut Holding> {
        self.holdings.iter_mut().find(|holding| holding.gpu == gpu)
    }

    /// Returns the GPUs that the session uses. A process that is given eight often touches only one.
    pub fn gpus(&self) -> impl Iterator<Item = usize> {
        self.holdings.iter().filter(|holding| holding.promised_bytes > 0).map(|holding| holding.gpu)
    }

    /// Whether a GPU is among [`Session::gpus`].
    pub fn uses(&self, gpu: usize) -> bool {
        self.gpus().any(|used| used == gpu)
    }

    /// Returns how much of the session's memory is off its cards.
    pub fn swapped_bytes(&self) -> u64 {
        self.holdings.iter().map(|holding| holding.usage.swapped_bytes).sum()
    }

    /// Whether memory is no obstacle to the session's next call.
    pub fn is_loaded(&self) -> bool {
        self.holdings.iter().all(|it| it.usage.swapped_bytes == 0 && it.need_bytes() <= it.allowed_bytes)
    }

    /// Whether the session is to take memory off any GPU.
    pub fn is_evicting(&self) -> bool {
        self.holdings.iter().any(|holding| holding.is_evicting)
    }

    /// Whether the session has work and no turn.
    pub fn is_waiting(&self) -> bool {
        self.has_work && self.turn.is_none()
    }

    /// Whether the session runs unless it is paused.
    pub fn is_runnable(&self) -> bool {
        self.has_work && self.turn.is_some() && self.is_loaded()
    }

    /// Whether the session has nothing in the driver, and can put nothing there.
    pub fn is_stopped(&self) -> bool {
        let is_told = matches!(self.directive.run_state, RunState::Paused | RunState::Evicting);
        is_told && self.confirmed_serial >= self.stopped_in && !self.has_work_in_driver
    }

    /// Sets the allowance on a GPU. The allowance may rise above what is held only by what the caller knows to be free.
    pub fn allow(&mut self, gpu: usize, bytes: u64) {
        let next_serial = self.directive.serial + 1;
        let Some(holding) = self.holding_mut(gpu) else { return };
        if bytes < holding.allowed_bytes {
            holding.lowered_in = next_serial;
        }
        holding.allowed_bytes = bytes;
        holding.held_bytes = holding.held_bytes.max(bytes);
    }
}
