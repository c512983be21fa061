//! The bookkeeping of the outbound stream: which bytes go on which connection, and which have arrived. No I/O.
//!
//! Each function takes `written`, the position up to which the link's user has written frames.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::segment::{Ack, MAX_SEGMENT_BYTES, Role};
use crate::ring::Violation;

/// A backlog up to this size stays on the primary connection, whose threads are awake. A frame of 64 KiB fits with its
/// message, which is what a page fault waits for.
const SMALL_BACKLOG_BYTES: u64 = 96 << 10;
/// Every end has at least this much room at the start, so the client may send before it has heard from the worker.
const INITIAL_WINDOW_BYTES: u64 = 4 << 20;
/// No link is faster than this, so a ring that allows this rate limits nothing.
const MAX_BYTES_PER_SECOND: f64 = 8e9;

/// The state of one outbound stream.
pub(super) struct Outgoing {
    acknowledged: u64,
    /// What lies before this position has been given to a connection of the current group.
    claimed: u64,
    /// The peer has room for what lies before this position.
    window_end: u64,
    /// After a break, nothing is sent until the peer says where to go on.
    is_resuming: bool,
    /// How many secondary connections the current group has.
    pub secondaries: usize,
    /// A position whose acknowledgement is being timed, and when the bytes before it were sent.
    timed: Option<(u64, Instant)>,
    /// The shortest time that an acknowledgement has taken.
    round_trip: Option<Duration>,
}

impl Outgoing {
    /// A stream of which nothing has been sent.
    pub fn new() -> Self {
        Self { window_end: INITIAL_WINDOW_BYTES, is_resuming: false, ..Self::resuming_from(0) }
    }

    /// A stream that the peer has up to `acknowledged` at least, and that goes on where the peer says.
    pub fn resuming_from(acknowledged: u64) -> Self {
        Self {
            acknowledged,
            claimed: acknowledged,
            window_end: acknowledged,
            is_resuming: true,
            secondaries: 0,
            timed: None,
            round_trip: None,
        }
    }

    /// Notes that the group has broken, so that what it sent may be lost.
    pub fn interrupt(&mut self) {
        self.is_resuming = true;
        self.secondaries = 0;
        // The next connections may take another path.
        self.timed = None;
        self.round_trip = None;
    }

    /// Starts to time the bytes that have just been claimed, unless others are being timed. `now` reads the clock.
    pub fn note_sending(&mut self, now: impl FnOnce() -> Instant) {
        if self.timed.is_none() && self.claimed > self.acknowledged {
            self.timed = Some((self.claimed, now()));
        }
    }

    /// Ends that timing, if the bytes have been acknowledged by `now`.
    pub fn note_round_trip(&mut self, now: Instant) {
        if let Some((_, sent_at)) = self.timed.take_if(|(position, _)| *position <= self.acknowledged) {
            let time = now.saturating_duration_since(sent_at);
            self.round_trip = Some(self.round_trip.map_or(time, |shortest| shortest.min(time)));
        }
    }

    /// The position before which the peer has every byte.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Takes an acknowledgement from the peer. The first after a break says where sending goes on.
    pub fn take_ack(&mut self, ack: Ack, written: u64) -> Result<(), Violation> {
        let sent = if self.is_resuming { written } else { self.claimed };
        if !(self.acknowledged..=sent).contains(&ack.received) {
            return Err(Violation("an impossible acknowledgement"));
        }
        self.acknowledged = ack.received;
        self.window_end = ack.window_end;
        if self.is_resuming {
            self.is_resuming = false;
            self.claimed = ack.received;
        }
        Ok(())
    }

    /// Whether the next bytes go on the secondary connections.
    ///
    /// The primary connection stays within the peer's window, so the peer can always read it, and with it this end's
    /// acknowledgements. Secondary connections run ahead of the window and wait in TCP's buffers, so a small ring at
    /// the peer does not bound the rate.
    pub fn is_for_secondaries(&self, written: u64) -> bool {
        let backlog = written - self.claimed;
        let can_send = !self.is_resuming && self.secondaries > 0 && backlog > 0;
        can_send && (backlog > SMALL_BACKLOG_BYTES || written > self.window_end)
    }

    /// Whether everything has been sent, so that only a new frame gives the primary connection more to do.
    pub fn is_drained(&self, written: u64) -> bool {
        !self.is_resuming && self.claimed == written
    }

    /// Whether a ring of `capacity` limits the rate, as `ack` arrives: the path is long, the ring is nearly full, all of
    /// it has been sent, and the peer has room. On a slow path bytes wait to be sent, and a slow peer has no room.
    pub fn is_limited_by(&self, capacity: u64, written: u64, ack: Ack) -> bool {
        let is_long = self.round_trip.is_some_and(|time| time.as_secs_f64() * MAX_BYTES_PER_SECOND > capacity as f64);
        let is_full = written - self.acknowledged >= capacity - capacity / 8;
        let has_peer_room = ack.window_end.saturating_sub(ack.received) >= INITIAL_WINDOW_BYTES;
        is_long && is_full && self.is_drained(written) && has_peer_room
    }

    /// Gives a connection the bytes that it is to send next, which may be none.
    pub fn claim(&mut self, role: Role, written: u64) -> Range<u64> {
        let start = self.claimed;
        let is_for_secondaries = self.is_for_secondaries(written);
        let end = match role {
            Role::Primary if !is_for_secondaries && !self.is_resuming => written.min(self.window_end),
            Role::Secondary if is_for_secondaries => written,
            Role::Primary | Role::Secondary => start,
        };
        self.claimed = end.clamp(start, start + MAX_SEGMENT_BYTES);
        start..self.claimed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_traffic_takes_the_primary_connection_and_large_the_secondaries() {
        let mut out = Outgoing { secondaries: 1, ..Outgoing::new() };
        assert!(out.claim(Role::Secondary, 100).is_empty());
        assert_eq!(out.claim(Role::Primary, 100), 0..100);
        assert!(out.claim(Role::Primary, 1 << 20).is_empty());
        assert_eq!(out.claim(Role::Secondary, 1 << 20), 100..100 + MAX_SEGMENT_BYTES);
    }

    #[test]
    fn only_secondaries_pass_the_window() {
        let mut out = Outgoing::new();
        out.take_ack(Ack { received: 0, window_end: 64 }, 100).unwrap();
        assert_eq!(out.claim(Role::Primary, 100), 0..64);
        assert!(out.claim(Role::Primary, 100).is_empty());
        out.secondaries = 1;
        assert_eq!(out.claim(Role::Secondary, 100), 64..100);
    }

    #[test]
    fn the_ring_is_the_limit_only_on_a_long_path_if_it_is_full_and_sent_and_the_peer_has_room() {
        const CAPACITY: u64 = 32 << 20;
        let roomy = Ack { received: 0, window_end: 16 << 20 };
        let mut out = Outgoing { secondaries: 1, round_trip: Some(Duration::from_millis(10)), ..Outgoing::new() };
        assert!(!out.is_limited_by(CAPACITY, CAPACITY, roomy));
        while !out.claim(Role::Secondary, CAPACITY).is_empty() {}
        assert!(out.is_limited_by(CAPACITY, CAPACITY, roomy));
        assert!(!out.is_limited_by(2 * CAPACITY, CAPACITY, roomy));
        assert!(!out.is_limited_by(CAPACITY, CAPACITY, Ack { received: 15 << 20, ..roomy }));

        let sent_at = Instant::now();
        out.note_sending(|| sent_at);
        out.take_ack(Ack { received: CAPACITY, window_end: 2 * CAPACITY }, CAPACITY).unwrap();
        out.note_round_trip(sent_at + Duration::from_millis(4));
        while !out.claim(Role::Secondary, 2 * CAPACITY).is_empty() {}
        assert!(!out.is_limited_by(CAPACITY, 2 * CAPACITY, roomy));
    }

    #[test]
    fn sending_resumes_where_the_peer_says_if_that_is_possible() {
        let ack = |received| Ack { received, window_end: 1000 };
        let mut out = Outgoing::new();
        out.claim(Role::Primary, 100);
        assert!(out.take_ack(ack(101), 200).is_err());
        out.take_ack(ack(10), 200).unwrap();
        out.interrupt();
        assert!(out.claim(Role::Primary, 200).is_empty());
        assert!(out.take_ack(ack(9), 200).is_err() && out.take_ack(ack(201), 200).is_err());
        out.take_ack(ack(40), 200).unwrap();
        assert_eq!(out.claim(Role::Primary, 200), 40..200);
    }
}
