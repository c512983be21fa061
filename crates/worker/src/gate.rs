//! The gate between a session's calls and a shared GPU. It keeps to the scheduler's terms, and reports back.
//!
//! It promises that nothing which can touch device memory runs while any of that memory is off the card, and that the
//! session never grows beyond its allowance. A session that is left in peace pays a few comparisons for each call.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use outboard_protocol::calls::{Allocates, Malformed, Mode, Needs, Notice, OutputStream, Urgency};
use outboard_protocol::supervisor::{Directive, RunState, Status, Usage};
use outboard_sched::Drain;

use crate::id::Id;
use crate::stream::Stream;
use crate::worker::{Call, Worker};

/// A session counts as having work for this long after its last.
const GAP: Duration = Duration::from_millis(25);
const EXPLAIN_AFTER: Duration = Duration::from_secs(3);
const RETRY_EVERY: Duration = Duration::from_millis(20);
const NAP_WHILE_MOVING: Duration = Duration::from_micros(50);
const NAP_WHILE_STEPPING: Duration = Duration::from_millis(1);
/// How long an allocation waits for memory that the card should have and has not.
const SHORTAGE_PATIENCE: Duration = Duration::from_secs(10);
/// The work that a paced stream may have in the driver.
const IN_FLIGHT: Duration = Duration::from_millis(50);

static POSTED: Mutex<Option<Directive>> = Mutex::new(None);
static ANY_POSTED: AtomicBool = AtomicBool::new(false);

/// Hands the scheduler's terms to the session. Any thread may call it, and terms may come out of order.
pub fn post_terms(terms: Directive) {
    let mut posted = POSTED.lock().unwrap_or_else(PoisonError::into_inner);
    if posted.as_ref().is_none_or(|newest| newest.serial <= terms.serial) {
        *posted = Some(terms);
        ANY_POSTED.store(true, SeqCst);
        crate::callback::wake();
    }
}

/// How many of a stream's calls take about [`IN_FLIGHT`]. Two are enough to keep the GPU fed with long ones.
#[derive(Clone, Copy)]
pub struct Window(u32);

impl Default for Window {
    fn default() -> Window {
        Window(8)
    }
}

impl Window {
    /// Learns from `calls` that were in the driver together, and took `time` to finish.
    pub fn observe(&mut self, calls: u32, time: Duration) {
        if time > IN_FLIGHT {
            self.0 = self.0.min((f64::from(calls) * IN_FLIGHT.div_duration_f64(time)) as u32).max(2);
        } else if time < IN_FLIGHT / 2 {
            self.0 = self.0.max(calls * 2);
        }
    }
}

/// The device on which a call takes memory, and how much beside a context.
fn price(call: &Call) -> Option<(u32, u64)> {
    match call.properties.allocates {
        Allocates::Context { device } => Some((device, 0)),
        Allocates::Credit { device, bytes } => Some((device, bytes)),
        Allocates::Nothing | Allocates::UnknownAmount => None,
    }
}

pub struct Gate {
    pub terms: Directive,
    /// The last that the server was told.
    told: Status,
    /// Since the last look: whether a call has passed, whether one was held back, and the memory that it asked for.
    used: Cell<bool>,
    refused: Cell<bool>,
    asked: Cell<Option<(u32, u64)>>,
    began: Instant,
    last_work: Option<Instant>,
    waiting_since: Option<Instant>,
    short_since: Option<Instant>,
    explained: bool,
    drain: Option<Drain<Id>>,
    /// Urgent calls that found the memory away, and the releases that must follow them.
    deferred: VecDeque<Call>,
}

impl Gate {
    pub fn new(devices: usize) -> Gate {
        Gate {
            terms: Directive { allowed_bytes: vec![0; devices], ..Directive::default() },
            told: Status { devices: vec![Usage::default(); devices], ..Status::default() },
            used: Cell::new(false),
            refused: Cell::new(false),
            asked: Cell::new(None),
            began: Instant::now(),
            last_work: None,
            waiting_since: None,
            short_since: None,
            explained: false,
            drain: None,
            deferred: VecDeque::new(),
        }
    }

    /// Takes in terms that have been posted. Returns whether there were any.
    pub fn refresh(&mut self) -> bool {
        let any = ANY_POSTED.load(SeqCst) && ANY_POSTED.swap(false, SeqCst);
        if any && let Some(terms) = &*POSTED.lock().unwrap_or_else(PoisonError::into_inner) {
            self.terms.clone_from(terms);
        }
        any
    }

    pub fn allowed_bytes(&self, device: u32) -> u64 {
        self.terms.allowed_bytes.get(device as usize).copied().unwrap_or(0)
    }

    /// Whether a stream needs a marker sooner than usual, so that room in its window is noticed.
    pub fn wants_marker(&self, stream: &Stream) -> bool {
        self.terms.is_paced && stream.unmarked.load.calls >= (stream.window.0 / 4).max(1)
    }

    fn note(&self, passes: bool) -> bool {
        if passes { &self.used } else { &self.refused }.set(true);
        passes
    }
}

impl Worker {
    /// Whether a call that is otherwise free to go to the driver may do so now.
    pub fn passes_gate(&self, call: &Call, stream: Option<&Stream>) -> bool {
        let gate = &self.gate;
        let gives_work = call.stream != Id::NONE && call.route.mode != Mode::Capture;
        match (call.properties.needs, stream) {
            (Needs::Nothing | Needs::Release | Needs::Fence(_) | Needs::PatchRound(_), _) => true,
            // The driver would wait for the context's work, which may be a host function that waits for this thread.
            (Needs::IdleContext, _) => {
                let works = |stream: &Stream| stream.context == call.context && stream.in_driver.calls > 0;
                !self.swap.is_moving() && !self.streams.values().any(works)
            }
            (Needs::SwapAtRest, _) => !self.swap.is_moving(),
            (Needs::Turn, _) if gives_work && self.outbox.is_backed_up() => false,
            (Needs::Turn, Some(stream)) if gives_work => {
                let steps = |pause| stream.in_driver.calls == 0 && stream.progressed.elapsed() >= pause;
                let helps = |drain: &Drain<Id>| drain.may_step(&call.stream) && steps(drain.step_pause());
                let open = match gate.terms.run_state {
                    RunState::Running if !gate.terms.is_paced => true,
                    RunState::Running => stream.markers.is_empty() || stream.in_driver.calls < stream.window.0,
                    RunState::Stepping(pause) => steps(pause),
                    RunState::Paused | RunState::Evicting => gate.drain.as_ref().is_some_and(helps),
                };
                gate.note(open && self.swap.is_whole())
            }
            (Needs::ResidentMemory | Needs::CodeLoading | Needs::Turn, _) => {
                gate.note(self.is_allowed(call) && self.swap.is_whole())
            }
        }
    }

    fn is_allowed(&self, call: &Call) -> bool {
        let Some((device, bytes)) = price(call) else { return true };
        // What has not been paid for goes on, and fails.
        let Some(need_bytes) = self.memory.need_with(device, bytes) else { return true };
        let allowed = need_bytes <= self.gate.allowed_bytes(device);
        if !allowed {
            self.gate.asked.set(Some((device, bytes)));
        }
        allowed
    }

    /// Whether a call may leave the line of arrival. One that has no stream keeps its place there until it can run,
    /// since later calls count on it without saying so.
    pub fn may_proceed(&mut self, call: &Call) -> bool {
        if call.stream != Id::NONE {
            return true;
        }
        if let Allocates::Context { device } = call.properties.allocates {
            self.claim_context(device);
        }
        if !self.passes_gate(call, None) {
            self.gate.short_since = None;
            return false;
        }
        let Some((device, bytes)) = price(call) else { return true };
        if self.is_short(device, bytes)
            && self.gate.short_since.get_or_insert_with(Instant::now).elapsed() < SHORTAGE_PATIENCE
        {
            self.gate.asked.set(Some((device, bytes)));
            return self.gate.note(false);
        }
        self.gate.short_since = None;
        true
    }

    /// Makes an urgent call, as soon as the memory that it writes is there.
    pub fn execute_urgent(&mut self, call: Call, overtakes: bool) -> Result<(), Malformed> {
        let must_wait = match call.properties.urgency {
            Urgency::OnceResident => !self.swap.is_whole(),
            Urgency::AfterUrgentCalls => !self.gate.deferred.is_empty(),
            Urgency::OnArrival | Urgency::InOrder => false,
        };
        if !must_wait {
            return self.execute(call, overtakes);
        }
        self.gate.deferred.push_back(call);
        Ok(())
    }

    /// Follows the terms, and tells the server what has changed. Returns whether anything happened.
    pub fn tend_gate(&mut self) -> Result<bool, Malformed> {
        let (mut active, now) = (self.gate.refresh(), Instant::now());
        if self.gate.terms.run_state != RunState::Running {
            self.mark_all();
        }
        if matches!(self.gate.terms.run_state, RunState::Paused | RunState::Evicting) {
            let busy = self.streams.iter().filter(|(_, stream)| stream.in_driver.calls > 0).map(|(id, _)| *id);
            let since = now - self.gate.began;
            self.gate.drain.get_or_insert_with(|| Drain::new(since)).update(since, busy.collect());
        } else {
            self.gate.drain = None;
        }
        active |= self.tend_swap() | self.outbox.flush();
        while let Some(call) = self.gate.deferred.pop_front_if(|_| self.swap.is_whole()) {
            self.execute(call, true)?;
        }

        let refused = self.gate.refused.take() || !self.gate.deferred.is_empty();
        let (used, busy) = (self.gate.used.take(), self.is_using_gpu());
        if used || refused || busy {
            self.gate.last_work = Some(now);
        }
        self.gate.last_work.take_if(|last| now - *last >= GAP);
        let waiting = refused && !used && !busy;
        self.gate.waiting_since = waiting.then(|| self.gate.waiting_since.unwrap_or(now));
        if self.gate.waiting_since.is_some_and(|since| now - since >= EXPLAIN_AFTER) {
            self.explain_wait();
        }
        self.report_status(busy, refused);
        Ok(active)
    }

    fn explain_wait(&mut self) {
        if !std::mem::replace(&mut self.gate.explained, true) {
            let why = match self.swap.is_whole() && self.gate.asked.get().is_none() {
                true => "this tenant has had more than its share of the time",
                false => "other programs hold the memory that this one needs",
            };
            let line = format!("outboard: waiting for a turn on the GPU, as {why}; see `outboard ps`\n");
            self.outbox.send(&Notice::Output(OutputStream::Stderr), line.as_bytes());
        }
    }

    fn report_status(&mut self, busy: bool, refused: bool) {
        let gate = &mut self.gate;
        let now = (gate.terms.serial, gate.last_work.is_some(), busy && gate.terms.run_state != RunState::Running);
        let told = &mut gate.told;
        let mut changed = now != (told.serial, told.has_work, told.has_work_in_driver);
        (told.serial, told.has_work, told.has_work_in_driver) = now;
        let asked = gate.asked.take().filter(|_| refused);
        for (device, told) in (0..).zip(&mut told.devices) {
            let usage = self.memory.usage(device, asked.filter(|asked| asked.0 == device).map_or(0, |asked| asked.1));
            changed |= std::mem::replace(told, usage) != usage;
        }
        if changed {
            self.supervisor.report(&gate.told);
        }
    }

    /// Tells the server what is in use now, and not only at the end of the round. A parked call's need stays.
    pub fn report_usage(&mut self, device: u32) {
        let mut usage = self.memory.usage(device, 0);
        let Some(told) = self.gate.told.devices.get_mut(device as usize) else { return };
        usage.need_bytes = usage.need_bytes.max(told.need_bytes);
        if std::mem::replace(told, usage) != usage {
            self.supervisor.report(&self.gate.told);
        }
    }

    /// How long the dispatcher may sleep, given its own wish.
    pub fn gate_timeout(&self, nap: Option<Duration>) -> Option<Duration> {
        let ours = match self.gate.last_work {
            _ if self.swap.is_moving() => Some(NAP_WHILE_MOVING),
            _ if matches!(self.gate.terms.run_state, RunState::Stepping(_)) => Some(NAP_WHILE_STEPPING),
            _ if self.gate.waiting_since.is_some() || self.swap.is_stalled() || self.outbox.is_backed_up() => {
                Some(RETRY_EVERY)
            }
            last => last.map(|last| GAP.saturating_sub(last.elapsed())),
        };
        nap.into_iter().chain(ours).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_follows_the_length_of_the_calls_and_grows_only_when_used() {
        let mut window = Window::default();
        let mut after = |calls, milliseconds| {
            window.observe(calls, Duration::from_millis(milliseconds));
            window.0
        };
        assert_eq!(
            [after(1, 1), after(8, 1), after(16, 1), after(32, 40), after(32, 160), after(10, 9000)],
            [8, 16, 32, 32, 10, 2]
        );
    }
}
