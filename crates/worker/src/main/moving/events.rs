//! Carries the times of events from the source of a move to the target.

use outboard_protocol::calls::{ContextId, EventId};

use super::card;
use crate::driver::{CudaResult, EventHandle, HandleTable, StreamHandle};
use crate::main::worker::Worker;
use crate::objects::TimedEvent;

/// Returns a new event that has happened just now.
fn record_now(worker: &Worker, stream: StreamHandle) -> CudaResult<EventHandle> {
    let event = worker.driver.create_timed_event()?;
    worker.driver.record_event(event, stream)?;
    worker.driver.synchronize_event(event)?;
    Ok(event)
}

/// Returns the age in milliseconds of each of a context's events that has a time.
pub fn ages_in(worker: &mut Worker, context: ContextId) -> CudaResult<Vec<(EventId, f64)>> {
    let now: TimedEvent = (None, card::in_context(worker, context, |worker, stream| record_now(worker, stream))?);
    let between = |start, end| worker.objects.event_times.between(worker.driver, start, end);
    let handles = &worker.objects.handles;
    let mut timed = Vec::new();
    for id in handles.all::<EventId>().filter(|id| handles.parent(*id) == Some(context.into())) {
        let event = (Some(id), handles.get(id)?);
        // An event that keeps no time, or has never been recorded, is as good as new.
        if let Ok(rough_age) = between(event, now) {
            timed.push((rough_age, id, event));
        }
    }
    // The driver's times have 24 bits, so an old event's age is summed from the gaps between neighbours.
    timed.sort_by(|one, other| one.0.total_cmp(&other.0));
    let mut ages = Vec::new();
    let mut younger = (now, 0.0);
    for (_, id, event) in timed {
        younger = (event, younger.1 + between(event, younger.0)?);
        ages.push((id, younger.1));
    }
    worker.driver.destroy_event(now.1)?;
    Ok(ages)
}

/// Gives a context's events the ages that they had at the source.
pub fn restore(worker: &mut Worker, context: ContextId, ages: &[(EventId, f64)]) -> CudaResult {
    if ages.is_empty() {
        return Ok(());
    }
    card::in_context(worker, context, |worker, stream| {
        for (id, _) in ages {
            worker.driver.record_event(worker.objects.handles.get(*id)?, stream)?;
        }
        let base = record_now(worker, stream)?;
        for (id, age) in ages {
            worker.objects.event_times.insert(*id, base, *age);
        }
        Ok(())
    })
}
