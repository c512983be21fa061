//! The session's part in classes: it shows when it is busy, and holds its work back for sessions that go first.

use std::time::Instant;

use outboard_protocol::supervisor::Directive;

use crate::admission::{BusyMeter, GivingWay};
use crate::connection::BusyWords;

/// The session's standing among its neighbours.
#[derive(Default)]
pub struct Precedence {
    words: BusyWords,
    giving_way: GivingWay,
    meter: BusyMeter,
}

impl Precedence {
    /// Shows that work is about to go to the driver.
    #[inline]
    pub fn note_work(&mut self, directive: &Directive) {
        if directive.own_word.is_some() {
            self.words.show(directive.own_word, true);
        }
    }

    /// Shows whether the session is busy at the time `now`, and looks at the others. The dispatcher does this each round.
    pub fn update(&mut self, now: Instant, directive: &Directive, is_busy: bool) {
        self.words.refresh();
        self.words.show(directive.own_word, is_busy);
        if directive.own_word.is_some() {
            self.meter.observe(now, is_busy);
        }
        if !directive.gives_way_to.is_empty() {
            self.giving_way.observe(now, self.words.is_any_set(&directive.gives_way_to));
        }
    }

    /// Whether the session is to give the GPU no work now.
    pub fn is_held(&self, directive: &Directive) -> bool {
        self.words.is_any_set(&directive.gives_way_to) && !self.giving_way.is_exempt()
    }

    /// Returns for how much of the last moments the session was busy.
    pub fn busy_percent(&self) -> u8 {
        self.meter.percent()
    }
}
