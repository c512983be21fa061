//! Times calls on the GPU for a client that traces, with an event before and an event after each.
//!
//! Events tell only the time between each other. Two facts place them on this machine's clock: the GPU passes an event
//! after the worker has recorded it, and before the worker sees the next marker.

use std::ops::Range;
use std::time::Instant;

use outboard_base::Map;
use outboard_protocol::calls::{ContextId, Notice, Ticket, Timing, TimingOutcome};

use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver, EventHandle, StreamHandle};

/// The events around one call.
pub struct Timer {
    ticket: Ticket,
    start: EventHandle,
    end: EventHandle,
    /// A moment just before `start` was recorded.
    recorded_at: Instant,
}

/// The last event that has been placed on the clock, from which the next are measured.
struct Reference {
    event: EventHandle,
    seen_at: Instant,
    /// How long before `seen_at` the GPU passed the event.
    age_ns: i64,
}

#[derive(Default)]
struct ContextTimers {
    spare_events: Vec<EventHandle>,
    reference: Option<Reference>,
}

/// A session's events for timing.
pub struct Timers {
    driver: &'static Driver,
    contexts: Map<ContextId, ContextTimers>,
    /// The timer of the call that is being made.
    running: Option<(Timer, ContextId)>,
}

/// Tells the client that a call has no time.
pub fn report_untimed(ticket: Ticket, outcome: TimingOutcome, client: &mut ClientLink) {
    client.send(&Notice::Timings(vec![Timing { ticket, outcome }]), &[]);
}

impl Timers {
    /// Starts with no events.
    pub fn new(driver: &'static Driver) -> Timers {
        Timers { driver, contexts: Map::default(), running: None }
    }

    /// Records the event before a call. The stream's context must be current.
    pub fn start(&mut self, ticket: Ticket, context: ContextId, stream: StreamHandle) -> CudaResult {
        let spare_events = &mut self.contexts.entry(context).or_default().spare_events;
        let mut take_event = || spare_events.pop().map_or_else(|| self.driver.create_timed_event(), Ok);
        let timer = Timer { ticket, start: take_event()?, end: take_event()?, recorded_at: Instant::now() };
        self.driver.record_event(timer.start, stream)?;
        self.running = Some((timer, context));
        Ok(())
    }

    /// Records the event after the call that is being timed, if one is.
    pub fn stop(&mut self, stream: StreamHandle, client: &mut ClientLink) -> Option<Timer> {
        let (timer, _) = self.running.take()?;
        if self.driver.record_event(timer.end, stream).is_err() {
            report_untimed(timer.ticket, TimingOutcome::Lost, client);
            return None;
        }
        Some(timer)
    }

    /// Takes back the events of a call that the driver has refused.
    pub fn cancel(&mut self) {
        if let Some((timer, context)) = self.running.take() {
            self.contexts.entry(context).or_default().spare_events.extend([timer.start, timer.end]);
        }
    }

    /// Forgets the events of a context that is about to be destroyed.
    pub fn remove_context(&mut self, context: ContextId) {
        self.contexts.remove(&context);
    }

    /// Reports the timers of one stream, which the GPU has just been seen to pass. Their context must be current.
    pub fn report(&mut self, context: ContextId, timers: Vec<Timer>, client: &mut ClientLink) {
        let driver = self.driver;
        let state = self.contexts.entry(context).or_default();
        let now = Instant::now();
        let spans = measure(driver, &timers, state.reference.as_ref(), now).unwrap_or_default();
        let timing = |(index, timer): (usize, &Timer)| {
            let to_client = |ns| client.timeline.client_ns(now, ns);
            let span = spans.get(index).map(|span| to_client(span.start)..to_client(span.end));
            Timing { ticket: timer.ticket, outcome: span.map_or(TimingOutcome::Lost, TimingOutcome::Ran) }
        };
        let notice = Notice::Timings(timers.iter().enumerate().map(timing).collect());
        client.send(&notice, &[]);

        state.spare_events.extend(state.reference.take().map(|reference| reference.event));
        state.spare_events.extend(timers.iter().flat_map(|timer| [timer.start, timer.end]));
        if let Some(last) = spans.last() {
            let reference = |event| Reference { event, seen_at: now, age_ns: -last.end };
            state.reference = state.spare_events.pop().map(reference);
        }
    }
}

/// Returns each timer's span, in nanoseconds from `now`.
fn measure(
    driver: &Driver,
    timers: &[Timer],
    reference: Option<&Reference>,
    now: Instant,
) -> CudaResult<Vec<Range<i64>>> {
    let (Some(first), Some(last)) = (timers.first(), timers.last()) else { return Ok(Vec::new()) };
    let between = |from, to| driver.elapsed_milliseconds(from, to).map(|time| (f64::from(time) * 1e6) as i64);
    let since_now = |moment: Instant| -((now - moment).as_nanos() as i64);
    // This returns at once. A marker that is a flag can be seen before the driver knows of the events before it.
    driver.synchronize_event(last.end)?;

    let mut spans = Vec::new();
    let mut earliest_ns = i64::MIN;
    for timer in timers {
        let start = between(first.start, timer.start)?;
        spans.push(start..start + between(timer.start, timer.end)?);
        earliest_ns = earliest_ns.max(since_now(timer.recorded_at) - start);
    }
    let latest_ns = -spans.last().map_or(0, |span| span.end);
    let from_reference =
        |it: &Reference| Some(since_now(it.seen_at) - it.age_ns + between(it.event, first.start).ok()?);
    let first_ns = reference.and_then(from_reference).unwrap_or(latest_ns).max(earliest_ns).min(latest_ns);
    Ok(spans.into_iter().map(|span| first_ns + span.start..first_ns + span.end).collect())
}
