//! What the scheduler knows of one session.

use std::time::Duration;

use outboard_protocol::supervisor::{Directive, RunState, Status, Usage};

/// A session that wakes after this long is taken for an interactive one.
const LONG_IDLE: Duration = Duration::from_millis(500);

/// A session's part of one GPU.
#[derive(Clone, Default)]
pub struct Part {
    pub gpu: usize,
    /// All that it has been promised, and how much of that can never leave the card.
    pub promised_bytes: u64,
    pub fixed_bytes: u64,
    pub usage: Usage,
    pub allowed_bytes: u64,
    /// The most that it can have on the card: its allowance, or more until it has confirmed a lower one.
    pub held_bytes: u64,
    /// The terms that last lowered the allowance.
    pub lowered_in: u64,
    pub evicting: bool,
}

impl Part {
    pub fn need_bytes(&self) -> u64 {
        self.usage.need_bytes.min(self.promised_bytes)
    }

    /// What no eviction can take.
    pub fn floor_bytes(&self) -> u64 {
        self.fixed_bytes.min(self.usage.resident_bytes)
    }

    pub fn is_used(&self) -> bool {
        self.promised_bytes > 0
    }
}

/// A claim to be wholly on the card.
#[derive(Clone, Copy)]
pub struct Turn {
    pub began: Duration,
    /// The time spent waiting for memory to move, and the time spent running.
    pub cost: Duration,
    pub used: Duration,
    /// From now on it lasts only until somebody has a better claim.
    pub over: bool,
}

/// The last time that a session was brought back to the card.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Switch {
    /// How many there have been.
    pub count: u64,
    pub bytes: u64,
    /// From when memory could first move until all of it was in place.
    pub time: Duration,
}

#[derive(Default)]
pub struct Session {
    pub tenant: String,
    pub weight: f64,
    pub gang: u64,
    pub parts: Vec<Part>,
    pub leaving: bool,
    pub host_bytes: Option<u64>,

    pub wants: bool,
    pub working: bool,
    pub idle_since: Option<Duration>,
    /// It has woken from a long rest, and has had no turn since.
    pub fresh: bool,
    pub waiting_since: Duration,
    pub turn: Option<Turn>,
    /// When memory began to move for this turn, and how much was off the card.
    pub loading: Option<(Duration, u64)>,
    pub switch: Switch,
    /// Since when others have been waiting for its memory and have got none.
    pub ousted_since: Option<Duration>,
    /// Since when it has been held back for being ahead of its share of time.
    pub paused_since: Option<Duration>,
    pub was_paused: bool,
    pub spared_until: Duration,

    pub terms: Directive,
    pub terms_sent: Duration,
    /// The newest terms that the worker has confirmed, and those that shut the gate.
    pub confirmed: u64,
    pub shut_in: u64,
}

impl Session {
    pub fn hear(&mut self, status: &Status, now: Duration) {
        self.confirmed = status.serial.min(self.terms.serial);
        if status.has_work && !self.wants {
            self.fresh = self.idle_since.take().is_none_or(|since| now.saturating_sub(since) >= LONG_IDLE);
            self.waiting_since = now;
        } else if self.wants && !status.has_work {
            self.idle_since = Some(now);
        }
        (self.wants, self.working) = (status.has_work, status.has_work_in_driver);
        for (part, usage) in self.parts.iter_mut().zip(&status.devices) {
            // A tenant may have taken over its worker, so no figure can get it more than it was given.
            let resident_bytes = usage.resident_bytes.min(part.held_bytes);
            if part.evicting && resident_bytes < part.usage.resident_bytes {
                self.ousted_since = Some(now);
            }
            let [swapped_bytes, short_bytes] =
                [usage.swapped_bytes, usage.short_bytes].map(|it| it.min(part.promised_bytes));
            part.usage = Usage { resident_bytes, swapped_bytes, short_bytes, ..*usage };
            if self.confirmed >= part.lowered_in {
                part.held_bytes = part.allowed_bytes.max(resident_bytes);
                part.evicting &= resident_bytes > part.allowed_bytes;
            }
        }
    }

    pub fn part(&self, gpu: usize) -> Option<&Part> {
        self.parts.iter().find(|part| part.gpu == gpu)
    }

    /// The GPUs that it uses. A process that is given eight often touches only one.
    pub fn gpus(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().filter(|part| part.is_used()).map(|part| part.gpu)
    }

    pub fn swapped_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.usage.swapped_bytes).sum()
    }

    /// Whether memory is no obstacle to its next call.
    pub fn is_loaded(&self) -> bool {
        self.parts.iter().all(|part| part.usage.swapped_bytes == 0 && part.need_bytes() <= part.allowed_bytes)
    }

    pub fn is_waiting(&self) -> bool {
        self.wants && self.turn.is_none()
    }

    pub fn is_runnable(&self) -> bool {
        self.wants && self.turn.is_some() && self.is_loaded()
    }

    /// Whether it has nothing in the driver, and can put nothing there.
    pub fn is_quiet(&self) -> bool {
        matches!(self.terms.run_state, RunState::Paused | RunState::Evicting)
            && self.confirmed >= self.shut_in
            && !self.working
    }

    /// Sets an allowance. It may rise above what is held only by what the caller knows to be free.
    pub fn allow(&mut self, gpu: usize, bytes: u64) {
        let next_serial = self.terms.serial + 1;
        let Some(part) = self.parts.iter_mut().find(|part| part.gpu == gpu) else { return };
        if bytes < part.allowed_bytes {
            part.lowered_in = next_serial;
        }
        part.allowed_bytes = bytes;
        part.held_bytes = part.held_bytes.max(bytes);
    }
}
