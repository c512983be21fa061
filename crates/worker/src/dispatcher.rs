//! The worker's one loop: it reads calls, makes those that are free, parks the rest, and reports what has finished.
//!
//! It never waits on the GPU, or one thread's blocked stream would stop the call that frees it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use outboard_link::{LinkHandle, Reader};
use outboard_protocol::calls::{Completion, LegacyOrder, Malformed, Mode, OrderedFence, Payload, Request, Ticket};

use crate::id::Id;
use crate::intake::{Cache, Intake};
use crate::queues::{Claims, Queues};
use crate::stream::Class;
use crate::worker::{Call, Worker};

/// Calls made between two looks at the GPU. A look costs about as much as a quarter of a launch.
const BATCH_CALLS: usize = 32;
/// About a microsecond.
const PAUSE_LOOKS: usize = 24;
/// Pinning a staging buffer costs more than filling it, so buffers outlast short pauses.
const KEEP_STAGING_FOR: Duration = Duration::from_secs(1);
/// Our client throttles itself far below this.
const MAX_PARKED_BYTES: usize = 4 << 30;

pub struct Dispatcher {
    worker: Worker,
    link: LinkHandle,
    queues: Queues<Call>,
    /// The tickets that a barrier waits for, and the calls that stand behind it, behind a call that lacks a piece, or
    /// behind the gate.
    barrier: Vec<Ticket>,
    behind_barrier: VecDeque<Call>,
    parked_bytes: usize,
    intake: Intake,
}

fn weight(call: &Call) -> usize {
    size_of::<Call>() + call.bulk.len() + call.staged.as_ref().map_or(0, |slot| slot.capacity_bytes())
}

impl Dispatcher {
    pub fn new(worker: Worker, link: LinkHandle) -> Dispatcher {
        Dispatcher {
            worker,
            link,
            queues: Queues::default(),
            barrier: Vec::new(),
            behind_barrier: VecDeque::new(),
            parked_bytes: 0,
            intake: Intake::default(),
        }
    }

    pub fn run(&mut self, mut reader: Reader) -> Result<(), Malformed> {
        // The default slack of 50 µs would be most of a short nap.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000));
        let spin = outboard_base::spin::SpinPolicy::for_this_machine();
        let mut last_active = Instant::now();
        loop {
            let mut active = false;
            for _ in 0..BATCH_CALLS {
                let call = match reader.try_next() {
                    Ok(Some(frame)) => self.intake.take(&frame, &mut self.worker, &mut self.behind_barrier)?,
                    Ok(None) => break,
                    Err(closed) => {
                        log::debug!("the session has ended: {closed}");
                        self.worker.cache.as_mut().map(Cache::flush);
                        return Ok(());
                    }
                };
                active = true;
                call.map_or(Ok(()), |call| self.arrive(call))?;
            }
            active |= self.worker.report_progress();
            active |= self.worker.relay_callbacks();
            active |= self.unpark()?;
            active |= self.worker.tend_gate()?;
            if self.worker.swap.failed {
                return Ok(());
            }
            self.worker.refresh_polled_mirrors();

            if active {
                last_active = Instant::now();
            } else if last_active.elapsed()
                < if self.worker.progress.open.is_empty() { spin.idle } else { spin.awaited }
            {
                self.pause();
            } else {
                // With all work marked, "no markers" means that the GPU is idle and only the client can wake us.
                self.worker.mark_all();
                let nap = self.nap_after(last_active.elapsed());
                self.link.sleep(self.worker.gate_timeout(nap));
            }
        }
    }

    /// Does what can wait until the GPU is idle, and gives the longest that the dispatcher may then sleep.
    fn nap_after(&mut self, quiet: Duration) -> Option<Duration> {
        if self.worker.progress.is_busy() {
            return Some((quiet / 32).clamp(Duration::from_micros(20), Duration::from_micros(500)));
        }
        self.worker.free_dead_events();
        if !self.worker.has_spare_staging() {
            return None;
        }
        if quiet < KEEP_STAGING_FOR {
            return Some(KEEP_STAGING_FOR - quiet);
        }
        self.worker.free_spare_staging();
        None
    }

    /// Waits a moment with loads alone. A whole round of the loop is slower to notice anything, and takes more from a
    /// thread that shares the core.
    fn pause(&self) {
        for _ in 0..PAUSE_LOOKS {
            if self.link.has_frames() || self.worker.progress.has_raised_flag() {
                return;
            }
            std::hint::spin_loop();
        }
    }

    fn arrive(&mut self, call: Call) -> Result<(), Malformed> {
        if call.properties.is_fence() && call.route.mode != Mode::DryRun {
            self.worker.progress.open.insert(call.ticket);
        }
        if call.properties.is_urgent() {
            let overtakes = !self.behind_barrier.is_empty() || self.queues.blocks(&self.claims(&call));
            return self.worker.execute_urgent(call, overtakes);
        }
        let first = self.barrier.is_empty() && self.behind_barrier.is_empty();
        if first && !self.intake.lacks(&call) && self.worker.may_proceed(&call) {
            return self.admit(call);
        }
        self.count_parked(&call)?;
        self.behind_barrier.push_back(call);
        Ok(())
    }

    fn admit(&mut self, mut call: Call) -> Result<(), Malformed> {
        if let Request::Barrier(barrier) = &mut call.request {
            self.barrier = std::mem::take(&mut barrier.tickets);
            return Ok(());
        }
        // The fence tells the client that the stream is here. The call itself then stands parked until it may go on.
        if call.properties.stream.is_some_and(|stream| stream.completion == Completion::ReportedAtStart) {
            let request = Request::from(OrderedFence);
            self.admit(Call { properties: request.properties(), request, bulk: Vec::new(), staged: None, ..call })?;
        }
        if call.properties.payload == Payload::Code {
            self.worker.output.note_code(&call.bulk);
        }
        let claims = self.claims(&call);
        if !self.queues.blocks(&claims) && self.worker.is_ready(&call) {
            return self.worker.execute(call, false);
        }
        self.count_parked(&call)?;
        self.queues.park(claims, call);
        Ok(())
    }

    fn count_parked(&mut self, call: &Call) -> Result<(), Malformed> {
        self.parked_bytes += weight(call);
        if self.parked_bytes > MAX_PARKED_BYTES {
            return Err(Malformed("more than the limit of 4 GiB of calls are waiting"));
        }
        Ok(())
    }

    fn unpark(&mut self) -> Result<bool, Malformed> {
        for made in 0..BATCH_CALLS {
            if let Some(call) = self.queues.take(|call| self.worker.is_ready(call)) {
                self.parked_bytes -= weight(&call);
                self.worker.execute(call, false)?;
                continue;
            }
            self.barrier.retain(|ticket| self.worker.progress.open.contains(ticket));
            let free =
                |call: &mut Call| self.barrier.is_empty() && !self.intake.lacks(call) && self.worker.may_proceed(call);
            let Some(call) = self.behind_barrier.pop_front_if(free) else { return Ok(made > 0) };
            self.parked_bytes -= weight(&call);
            self.admit(call)?;
        }
        Ok(true)
    }

    /// The legacy stream's implicit order is a claim on its context: it writes, and blocking streams read.
    fn claims(&self, call: &Call) -> Claims {
        let Call { context, stream, .. } = *call;
        let reads = Id::of_optional(call.route.reads);
        let writes = Id::of_optional(call.route.writes);
        // A call that names nothing has no lane. Later calls count on it, so it must never stand behind one that does.
        let lane = stream.some().or(writes.some()).unwrap_or(reads);
        let mut claims = Claims { lane, reads: [reads, Id::NONE], writes: [writes, Id::NONE] };
        if call.properties.stream.is_some_and(|stream| stream.legacy_order == LegacyOrder::Joins) {
            match self.worker.streams.get(&stream).map(|stream| stream.class) {
                Some(Class::Legacy) => claims.writes[1] = context,
                Some(Class::Blocking) => claims.reads[1] = context,
                _ => {}
            }
        }
        claims
    }
}
