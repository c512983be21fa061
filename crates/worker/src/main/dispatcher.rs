//! The dispatcher's loop. Each round reads calls and makes those that are admitted, reports what the GPU has finished,
//! makes the parked calls that have become free, and follows the scheduler.
//!
//! Nothing here waits on the GPU, or one thread's blocked stream would stop the call that frees it.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use outboard_base::spin::SpinPolicy;
use outboard_link::LinkHandle;
use outboard_protocol::calls::{Malformed, Mode, PauseReason};
use outboard_protocol::supervisor::RunState;

use super::errands;
use super::worker::{Reading, Worker};
use crate::admission::{GpuState, MemoryRequest, Readiness, Step, WaitReason};
use crate::card_mirrors::{Demand, Situation};
use crate::completion::Pacing;
use crate::connection::{Call, WorkStatus};
use crate::ops::graph::callbacks;
use crate::vram::{ChunkParts, GpuWork};

/// How many calls are made between two looks at the GPU. A look costs about as much as a quarter of a launch.
const BATCH_CALLS: usize = 32;
/// How often a spin looks for news, which takes about a microsecond in all.
const LOOKS_PER_SPIN: usize = 24;
/// By how much the kernel may lengthen a sleep. The default of 50 µs would be most of a short one.
const TIMER_SLACK_NANOSECONDS: Option<NonZeroU64> = NonZeroU64::new(1000);

/// While the GPU is busy, a sleep is a 32nd of the time since anything happened, within these bounds.
const MIN_SLEEP_WHILE_BUSY: Duration = Duration::from_micros(20);
const MAX_SLEEP_WHILE_BUSY: Duration = Duration::from_micros(500);
const SLEEP_WHILE_COPYING: Duration = Duration::from_micros(50);
const SLEEP_WHILE_GIVING_WAY: Duration = Duration::from_micros(100);
const SLEEP_WHILE_STEPPING: Duration = Duration::from_millis(1);
/// How often the dispatcher retries what nobody will wake it for.
const RETRY_EVERY: Duration = Duration::from_millis(20);
/// Pinning a staging buffer costs more than filling it, so buffers outlast short pauses.
const KEEP_STAGING_FOR: Duration = Duration::from_secs(1);

/// What a look at the link has found.
#[derive(PartialEq, Eq)]
enum Received {
    Nothing,
    Frames,
    /// As many frames as one round reads, so there may be more.
    FullBatch,
    EndOfSession,
}

impl Worker {
    /// Serves the client until it leaves, sends something malformed, or has memory that cannot be swapped.
    pub fn run(&mut self) -> Result<(), Malformed> {
        let link = &self.link.clone();
        let _ = rustix::thread::set_current_timer_slack(TIMER_SLACK_NANOSECONDS);
        let spin = SpinPolicy::for_this_machine();
        let mut last_active = Instant::now();
        loop {
            let received = self.receive_calls()?;
            self.launch_run();
            if received == Received::EndOfSession {
                self.intake.flush_cache();
                return Ok(());
            }
            let mut is_active = received != Received::Nothing;
            is_active |=
                self.tracker.report_progress(&mut self.objects.contexts, &mut self.host_memory, &mut self.client);
            is_active |=
                callbacks::relay(&mut self.objects, &mut self.host_memory, &mut self.tracker, &mut self.client);
            is_active |= self.peers.report(&mut self.client);
            let parked_steps = self.make_parked_calls()?;
            self.launch_run();
            is_active |= parked_steps > 0;
            self.batcher.note_backlog(received == Received::FullBatch || parked_steps == BATCH_CALLS);
            let has_card_mirrors = !self.card_mirrors.is_empty();
            self.host_memory.mirrors.poll(self.tracker.gpu_activity(), has_card_mirrors, &mut self.client);
            is_active |= self.advance_card_mirrors();
            is_active |= errands::is_pending() && errands::run(self);
            is_active |= self.follow_scheduler()?;
            if self.vram.swap.has_failed() {
                return Ok(());
            }

            if is_active {
                last_active = Instant::now();
                continue;
            }
            let is_awaited = self.tracker.has_open_fences() || matches!(self.card_mirrors.demand(), Demand::Working);
            let spin_for = if is_awaited { spin.awaited } else { spin.idle };
            let quiet_for = last_active.elapsed();
            if quiet_for < spin_for {
                // This keeps the threads of a TLS link awake too, which a short wait would otherwise have to wake.
                let _polling = (is_awaited && quiet_for < spin.idle).then(|| link.start_polling());
                self.spin(link);
            } else {
                self.sleep(link, last_active);
            }
        }
    }

    /// Reads a batch of frames, and makes each call that admission lets through at once.
    fn receive_calls(&mut self) -> Result<Received, Malformed> {
        let mut received = Received::Nothing;
        for _ in 0..BATCH_CALLS {
            // A move has an errand for each piece of memory, and would crawl if each waited for a batch of slow calls.
            if received == Received::Frames && errands::is_pending() {
                return Ok(received);
            }
            if let Some(call) = self.next_call.take_if(|_| !self.card_mirrors.holds_calls_back()) {
                received = Received::Frames;
                self.admit(call)?;
            }
            if !self.can_read_frames() {
                return Ok(received);
            }
            let call = match self.reader.try_next() {
                Ok(Some(frame)) => self.intake.take(
                    &frame,
                    &mut self.admission,
                    &mut self.host_memory,
                    &mut self.card_mirrors,
                    &mut self.objects.contexts,
                    &mut self.client,
                )?,
                Ok(None) => return Ok(received),
                Err(closed) => {
                    log::debug!("the session has ended: {closed}");
                    return Ok(Received::EndOfSession);
                }
            };
            received = Received::Frames;
            if let Reading::OnlyToFinish(more) = &mut self.reading {
                *more = more.saturating_sub(1);
            }
            let Some(call) = call else {
                // A write should be on its way to the card while the next one is read.
                if self.card_mirrors.holds_calls_back() {
                    return Ok(received);
                }
                continue;
            };
            if self.card_mirrors.holds_calls_back() {
                self.next_call = Some(call);
            } else {
                self.admit(call)?;
            }
        }
        Ok(Received::FullBatch)
    }

    /// Whether the next frame could be taken. If not, a move or the jobs on card mirrors have to get further first.
    #[inline]
    fn can_read_frames(&self) -> bool {
        let is_wanted = match self.reading {
            Reading::All => true,
            Reading::OnlyToFinish(more) => more > 0 || self.is_waiting_for_frames(),
            Reading::Stopped => false,
        };
        is_wanted && self.next_call.is_none() && self.card_mirrors.can_receive()
    }

    /// Whether the calls so far can be finished only by further frames.
    fn is_waiting_for_frames(&self) -> bool {
        self.is_between_related_calls()
            || self.objects.host_nodes.any_waiting()
            || (!self.admission.is_empty() && !self.tracker.is_busy())
            || self.link.has_ended()
    }

    /// Passes a call to admission, and makes it if that lets it through at once.
    #[inline]
    fn admit(&mut self, call: Box<Call>) -> Result<(), Malformed> {
        if call.properties.is_fence() && call.route.mode != Mode::DryRun {
            self.tracker.open_fence(call.ticket);
        }
        let (admission, mut conditions) = self.admission_and_conditions();
        match admission.arrive(call, &mut conditions)? {
            Some(admitted) => self.execute(admitted),
            None => Ok(()),
        }
    }

    /// Takes the jobs on card mirrors further. Returns whether anything happened.
    fn advance_card_mirrors(&mut self) -> bool {
        if self.card_mirrors.is_unneeded() {
            return false;
        }
        let Worker { vram, host_memory, objects, client, .. } = self;
        let parts = ChunkParts { vram, host_memory, contexts: &mut objects.contexts, client };
        let situation = &mut Situation {
            parts,
            directive: self.scheduler.directive(),
            gpu: self.tracker.gpu_activity(),
            is_handed_over: self.reading == Reading::Stopped,
        };
        let has_advanced = self.card_mirrors.advance(situation);
        self.admission.note_other_work(match self.card_mirrors.demand() {
            Demand::Nothing => Readiness::Ready,
            // A client that has stopped reading must not keep the card from others.
            Demand::Working if self.client.has_link_backlog() => Readiness::Waiting,
            Demand::Working => Readiness::Allowed,
            Demand::HeldBack(chunk) => {
                Readiness::HeldBack(chunk.map(|chunk| MemoryRequest { device: chunk.device, bytes: chunk.len_bytes }))
            }
        });
        has_advanced
    }

    /// Makes a batch of the parked calls that have become free. Returns how many got further.
    fn make_parked_calls(&mut self) -> Result<usize, Malformed> {
        for steps in 0..BATCH_CALLS {
            let (admission, mut conditions) = self.admission_and_conditions();
            match admission.unpark(&mut conditions)? {
                Step::Make(admitted) => self.execute(admitted)?,
                Step::Advanced => {}
                Step::Blocked => return Ok(steps),
            }
        }
        Ok(BATCH_CALLS)
    }

    /// Follows the newest directive, and tells the scheduler what has changed. Returns whether anything happened.
    fn follow_scheduler(&mut self) -> Result<bool, Malformed> {
        let mut is_active = self.scheduler.refresh_directive();
        let now = Instant::now();
        let run_state = self.scheduler.directive().run_state;
        let is_tight = Pacing::of(self.scheduler.directive()) == Pacing::Tight;
        if run_state != RunState::Running || (is_tight && !self.admission.is_empty()) {
            // The scheduler or a parked call waits for the work to end, which only a marker can show.
            self.tracker.mark_all(&mut self.objects.contexts, &mut self.client);
        }
        self.precedence.update(now, self.scheduler.directive(), self.tracker.is_using_gpu(&self.objects.host_nodes));
        self.admission.observe_streams(now, run_state, self.tracker.busy_streams().map(|(id, _)| id));
        is_active |= self.advance_swap();
        is_active |= self.client.flush();
        loop {
            let (admission, conditions) = self.admission_and_conditions();
            let Some(admitted) = admission.take_deferred(&conditions) else { break };
            self.execute(admitted)?;
        }
        self.report_round(now);
        if self.client.timeline.is_wanted() {
            let is_swapping = self.vram.swap.is_moving();
            let is_evicting = run_state == RunState::Evicting;
            self.client.note_pause(PauseReason::WaitingForTurn, self.admission.is_waiting_for_scheduler());
            self.client.note_pause(PauseReason::SwappingOut, is_swapping && is_evicting);
            self.client.note_pause(PauseReason::SwappingIn, is_swapping && !is_evicting);
        }
        Ok(is_active)
    }

    fn advance_swap(&mut self) -> bool {
        let directive = self.scheduler.directive();
        if self.vram.swap.is_unneeded(directive) {
            return false;
        }
        // Jobs on card mirrors start only while all memory is on the card.
        let is_mirroring = directive.run_state == RunState::Evicting
            && self.vram.swap.is_all_resident()
            && self.card_mirrors.is_using_card(&mut self.objects.contexts);
        let work = if is_mirroring || self.tracker.is_using_gpu(&self.objects.host_nodes) {
            GpuWork::Running
        } else if self.tracker.is_busy() {
            GpuWork::Stopped
        } else {
            GpuWork::None
        };
        self.vram.advance_swap(directive, work, &mut self.objects.contexts, &mut self.client)
    }

    /// Whether the session has its turn, and the cards have room for all its memory.
    fn may_swap_in(&self) -> bool {
        let directive = self.scheduler.directive();
        let accounts = &self.vram.accounts;
        directive.run_state == RunState::Running && accounts.is_covered_by(directive) && !accounts.has_shortage()
    }

    /// Tells the scheduler what the session is doing, and the user why the session has waited long.
    fn report_round(&mut self, now: Instant) {
        let is_using_gpu = self.tracker.is_using_gpu(&self.objects.host_nodes);
        let is_all_resident = self.vram.swap.is_all_resident();
        let is_swapping_unhindered = self.scheduler.is_evicting_all() || (!is_all_resident && self.may_swap_in());
        let gpu = GpuState { is_in_use: is_using_gpu, is_all_resident, is_swapping_unhindered };
        let summary = self.admission.end_round(now, gpu);
        if let Some(reason) = summary.reason_to_explain {
            let why = match reason {
                _ if self.server.is_server_gone() => "its server is restarting or has crashed",
                WaitReason::TimeShare => "this tenant has had more than its share of the time",
                WaitReason::Memory => "other programs hold the memory that this one needs",
            };
            self.client.print_line(&format!("waiting for a turn on the GPU, as {why}; see `outboard ps`"));
        }
        let busy_percent = self.precedence.busy_percent();
        self.scheduler.report(WorkStatus { has_work: summary.has_work, is_using_gpu, busy_percent }, |device| {
            let mut usage = self.vram.accounts.usage(device).unwrap_or_default();
            if let Some(wanted) = summary.wanted_memory.filter(|wanted| wanted.device == device) {
                usage.need_bytes += wanted.bytes;
            }
            usage
        });
    }

    /// Waits a moment with loads alone. A whole round is slower to notice anything, and takes more from a thread that
    /// shares the core.
    fn spin(&self, link: &LinkHandle) {
        let flag = self.tracker.flag_word(&self.host_memory);
        for _ in 0..LOOKS_PER_SPIN {
            if link.has_frames() || flag.is_some_and(|flag| flag.load(Acquire) != 0) {
                return;
            }
            std::hint::spin_loop();
        }
    }

    /// Sleeps until the client or another thread wakes the dispatcher, or until something has to be looked at again.
    fn sleep(&mut self, link: &LinkHandle, last_active: Instant) {
        // With all work marked, having no markers means that the GPU is idle, and that nothing needs polling.
        self.tracker.mark_all(&mut self.objects.contexts, &mut self.client);
        let quiet_for = last_active.elapsed();
        let own_timeout = if self.tracker.is_busy() {
            Some((quiet_for / 32).clamp(MIN_SLEEP_WHILE_BUSY, MAX_SLEEP_WHILE_BUSY))
        } else {
            self.tidy_while_idle(quiet_for)
        };
        let polling = [self.host_memory.mirrors.poll_timeout(), self.card_mirrors.poll_timeout()];
        let timeout = [own_timeout, self.scheduling_timeout()].into_iter().chain(polling).flatten().min();
        if self.can_read_frames() {
            link.sleep(timeout);
        } else {
            // The frames that are waiting would end the link's sleep at once.
            std::thread::sleep(timeout.unwrap_or(SLEEP_WHILE_STEPPING).min(SLEEP_WHILE_STEPPING));
        }
    }

    /// Frees what the driver frees only by waiting for the GPU. Returns how soon there will be more to free.
    fn tidy_while_idle(&mut self, quiet_for: Duration) -> Option<Duration> {
        self.objects.shared_events.free_destroyed(&mut self.objects.contexts);
        if !self.host_memory.staging.has_spare() {
            return None;
        }
        if quiet_for < KEEP_STAGING_FOR {
            return Some(KEEP_STAGING_FOR - quiet_for);
        }
        self.host_memory.free_spare_staging(&mut self.objects.contexts);
        None
    }

    /// Returns how soon swapping, a held-back call or the next report to the scheduler needs another round.
    fn scheduling_timeout(&self) -> Option<Duration> {
        let is_mirroring = matches!(self.card_mirrors.demand(), Demand::Working) && !self.client.has_link_backlog();
        if self.vram.swap.is_moving() || is_mirroring {
            return Some(SLEEP_WHILE_COPYING);
        }
        if self.admission.is_waiting_for_scheduler() && !self.scheduler.directive().gives_way_to.is_empty() {
            return Some(SLEEP_WHILE_GIVING_WAY);
        }
        if errands::is_pending() || matches!(self.scheduler.directive().run_state, RunState::Stepping(_)) {
            return Some(SLEEP_WHILE_STEPPING);
        }
        if self.admission.is_waiting_for_scheduler() || self.vram.swap.is_stalled() || self.client.has_backlog() {
            return Some(RETRY_EVERY);
        }
        Some(self.admission.work_expiry()?.saturating_duration_since(Instant::now()))
    }
}
