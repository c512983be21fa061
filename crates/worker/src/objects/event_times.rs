//! The times of events that were recorded before their session moved here.
//!
//! The driver cannot give an event a time. So each such event is recorded again on arrival, just before a *base* event
//! of the worker's own, and this table says how much older than the base it really is.

use outboard_base::Map;
use outboard_protocol::calls::EventId;

use crate::driver::{CudaResult, Driver, EventHandle};

/// An event, with its id if it is one of the program's.
pub type TimedEvent = (Option<EventId>, EventHandle);

#[derive(Clone, Copy)]
struct Age {
    base: EventHandle,
    milliseconds: f64,
}

/// The ages of a session's moved events.
#[derive(Default)]
pub struct EventTimes {
    ages: Map<EventId, Age>,
}

impl EventTimes {
    /// Notes that an event, which has been recorded before `base`, stands for a time so much earlier than `base`.
    pub fn insert(&mut self, id: EventId, base: EventHandle, milliseconds: f64) {
        self.ages.insert(id, Age { base, milliseconds });
    }

    /// Returns an event's age, unless the program has recorded the event again.
    fn age_of(&self, driver: &Driver, (id, handle): TimedEvent) -> Option<Age> {
        let age = *self.ages.get(&id?)?;
        driver.elapsed_milliseconds(handle, age.base).is_ok_and(|until_base| until_base >= 0.0).then_some(age)
    }

    /// Returns the milliseconds between two events.
    pub fn between(&self, driver: &Driver, start: TimedEvent, end: TimedEvent) -> CudaResult<f64> {
        let measure = |start, end| driver.elapsed_milliseconds(start, end).map(f64::from);
        // The driver decides whether the two can be compared at all.
        let measured = measure(start.1, end.1)?;
        match (self.age_of(driver, start), self.age_of(driver, end)) {
            (None, None) => Ok(measured),
            (Some(start), None) => Ok(start.milliseconds + measure(start.base, end.1)?),
            (None, Some(end)) => Ok(measure(start.1, end.base)? - end.milliseconds),
            (Some(start), Some(end)) => Ok(start.milliseconds - end.milliseconds),
        }
    }
}
