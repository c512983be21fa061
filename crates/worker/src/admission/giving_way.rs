//! Decides when a session holds its work back for a session of a higher class, and measures how busy a session is.

use std::time::{Duration, Instant};

/// A session that gives way still gets one part in this many of the time.
const PARTS: u32 = 20;
/// How long a session that has been held back for too long then runs.
const FREE_TIME: Duration = Duration::from_millis(50);
/// Over how long a time a session's use is measured.
const MEASURE_OVER: Duration = Duration::from_millis(100);

/// Whether a session is being held back, and for how long it has been.
#[derive(Default)]
pub struct GivingWay {
    is_held: bool,
    is_exempt: bool,
    last_look: Option<Instant>,
    /// By how much the session has been held back for more than its part allows.
    owed: Duration,
    free_until: Option<Instant>,
}

impl GivingWay {
    /// Takes in whether a session that goes first has work at the time `now`.
    pub fn observe(&mut self, now: Instant, is_other_busy: bool) {
        // A session that has been asleep had no work to hold back.
        let elapsed = self.last_look.replace(now).map_or(Duration::ZERO, |last| (now - last).min(FREE_TIME));
        self.owed = if self.is_held { self.owed + elapsed } else { self.owed.saturating_sub(elapsed * (PARTS - 1)) };
        if self.owed >= FREE_TIME * (PARTS - 1) {
            self.free_until = Some(now + FREE_TIME);
        }
        self.is_exempt = self.free_until.is_some_and(|until| now < until);
        self.is_held = is_other_busy && !self.is_exempt;
    }

    /// Whether the session may run whatever the others do, as it has been held back for too long.
    pub fn is_exempt(&self) -> bool {
        self.is_exempt
    }
}

/// Measures for which part of the time a session is busy.
#[derive(Default)]
pub struct BusyMeter {
    began: Option<Instant>,
    busy_since: Option<Instant>,
    busy_time: Duration,
    percent: u8,
}

impl BusyMeter {
    /// Takes in whether the session is busy at the time `now`.
    pub fn observe(&mut self, now: Instant, is_busy: bool) {
        if let Some(since) = std::mem::replace(&mut self.busy_since, is_busy.then_some(now)) {
            self.busy_time += now - since;
        }
        let measured = now - *self.began.get_or_insert(now);
        if measured >= MEASURE_OVER {
            self.percent = (100.0 * std::mem::take(&mut self.busy_time).div_duration_f64(measured)).round() as u8;
            self.began = Some(now);
        }
    }

    /// Returns the last whole measurement.
    pub fn percent(&self) -> u8 {
        self.percent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the milliseconds out of 100,000 in which a session is not held although the other is busy.
    fn milliseconds_in_the_way(is_other_busy: impl Fn(u64) -> bool) -> usize {
        let (start, mut giving_way) = (Instant::now(), GivingWay::default());
        let is_in_the_way = |millisecond: &u64| {
            giving_way.observe(start + Duration::from_millis(*millisecond), is_other_busy(*millisecond));
            is_other_busy(*millisecond) && giving_way.is_exempt()
        };
        (1..=100_000).filter(is_in_the_way).count()
    }

    #[test]
    fn a_session_always_gives_way_unless_it_would_get_under_a_twentieth_of_the_time() {
        assert_eq!(milliseconds_in_the_way(|millisecond| millisecond % 10 != 0), 0);
        assert_eq!(milliseconds_in_the_way(|millisecond| millisecond % 1000 < 900), 0);
        assert_eq!(milliseconds_in_the_way(|_| true), 5000);
    }

    #[test]
    fn the_meter_gives_the_part_of_the_time_that_was_busy() {
        let (start, mut meter) = (Instant::now(), BusyMeter::default());
        (0..=200).for_each(|it| meter.observe(start + Duration::from_millis(it), it % 10 < 3));
        assert_eq!(meter.percent(), 30);
    }
}
