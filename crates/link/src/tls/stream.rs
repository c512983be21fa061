//! The bookkeeping of the two byte streams, with no I/O: which bytes go on which connection, and which have arrived.

use std::ops::Range;

use super::segment::{Lane, MAX_SEGMENT_BYTES, Report};

/// A backlog up to this stays on the first connection.
const SMALL_BYTES: u64 = 64 << 10;
/// Every end has at least this much room at the start, so the client may send before it has heard from the worker.
const FIRST_LIMIT: u64 = 4 << 20;
/// Honest gaps are stripes' segments, of which far fewer fit in a ring.
const MAX_PIECES: usize = 4096;

/// What the peer did that no honest one does.
pub(super) type Violation = &'static str;

pub(super) struct Outgoing {
    acknowledged: u64,
    /// What lies before this has been given to a connection of this generation.
    claimed: u64,
    limit: u64,
    /// After a break, nothing is sent until the peer says where to go on.
    resuming: bool,
    pub stripes: usize,
}

impl Outgoing {
    pub fn new() -> Self {
        Self { acknowledged: 0, claimed: 0, limit: FIRST_LIMIT, resuming: false, stripes: 0 }
    }

    pub fn interrupt(&mut self) {
        (self.resuming, self.stripes) = (true, 0);
    }

    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub fn take_report(&mut self, report: Report, written: u64) -> Result<(), Violation> {
        let sent = if self.resuming { written } else { self.claimed };
        if !(self.acknowledged..=sent).contains(&report.received) {
            return Err("an impossible acknowledgement");
        }
        (self.acknowledged, self.limit) = (report.received, report.limit);
        if std::mem::take(&mut self.resuming) {
            self.claimed = report.received;
        }
        Ok(())
    }

    /// The first connection stays within the peer's limit, so the peer can always read it, and with it our reports.
    /// Stripes run ahead of the limit and wait in TCP's buffers, so a small ring there does not bound the rate.
    pub fn is_for_stripes(&self, written: u64) -> bool {
        let backlog = written - self.claimed;
        !self.resuming && self.stripes > 0 && backlog > 0 && (backlog > SMALL_BYTES || written > self.limit)
    }

    /// Whether more frames alone would give the first connection something to do.
    pub fn is_drained(&self, written: u64) -> bool {
        !self.resuming && self.claimed == written
    }

    /// The bytes that `lane` is to send next, which may be none.
    pub fn claim(&mut self, lane: Lane, written: u64) -> Range<u64> {
        let start = self.claimed;
        let end = match (lane, self.is_for_stripes(written)) {
            (Lane::First, false) if !self.resuming => written.min(self.limit),
            (Lane::Stripe, true) => written,
            _ => start,
        };
        self.claimed = end.clamp(start, start + MAX_SEGMENT_BYTES);
        start..self.claimed
    }
}

#[derive(Default)]
pub(super) struct Incoming {
    received: u64,
    /// What is being written or has arrived beyond `received`: in order, and disjoint.
    pieces: Vec<Piece>,
}

struct Piece {
    range: Range<u64>,
    arrived: bool,
}

impl Incoming {
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Forgets what lies beyond a gap: the peer will send it again.
    pub fn interrupt(&mut self) {
        self.pieces.clear();
    }

    /// Gives the caller the sole right to write `range`, which is not empty.
    pub fn reserve(&mut self, range: Range<u64>) -> Result<(), Violation> {
        let index = self.pieces.partition_point(|piece| piece.range.end <= range.start);
        if range.start < self.received || self.pieces.get(index).is_some_and(|next| next.range.start < range.end) {
            return Err("the same bytes twice");
        }
        if self.pieces.len() >= MAX_PIECES {
            return Err("too many scattered segments");
        }
        self.pieces.insert(index, Piece { range, arrived: false });
        Ok(())
    }

    /// The reserved range that begins at `start` has been written.
    pub fn complete(&mut self, start: u64) {
        if let Some(piece) = self.pieces.iter_mut().find(|piece| piece.range.start == start) {
            piece.arrived = true;
        }
        self.pieces.dedup_by(|next, piece| {
            let joins = piece.arrived && next.arrived && piece.range.end == next.range.start;
            if joins {
                piece.range.end = next.range.end;
            }
            joins
        });
        if self.pieces.first().is_some_and(|piece| piece.arrived && piece.range.start == self.received) {
            self.received = self.pieces.remove(0).range.end;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_traffic_takes_the_first_connection_and_bulk_the_stripes() {
        let mut out = Outgoing { stripes: 1, ..Outgoing::new() };
        assert!(out.claim(Lane::Stripe, 100).is_empty());
        assert_eq!(out.claim(Lane::First, 100), 0..100);
        assert!(out.claim(Lane::First, 1 << 20).is_empty());
        assert_eq!(out.claim(Lane::Stripe, 1 << 20), 100..100 + MAX_SEGMENT_BYTES);
    }

    #[test]
    fn only_stripes_pass_the_limit() {
        let mut out = Outgoing::new();
        out.take_report(Report { received: 0, limit: 64 }, 100).unwrap();
        assert_eq!(out.claim(Lane::First, 100), 0..64);
        assert!(out.claim(Lane::First, 100).is_empty());
        out.stripes = 1;
        assert_eq!(out.claim(Lane::Stripe, 100), 64..100);
    }

    #[test]
    fn sending_resumes_where_the_peer_says_if_that_is_possible() {
        let report = |received| Report { received, limit: 1000 };
        let mut out = Outgoing::new();
        out.claim(Lane::First, 100);
        assert!(out.take_report(report(101), 200).is_err());
        out.take_report(report(10), 200).unwrap();
        out.interrupt();
        assert!(out.claim(Lane::First, 200).is_empty());
        assert!(out.take_report(report(9), 200).is_err() && out.take_report(report(201), 200).is_err());
        out.take_report(report(40), 200).unwrap();
        assert_eq!(out.claim(Lane::First, 200), 40..200);
    }

    #[test]
    fn segments_count_once_all_before_them_have_arrived() {
        let mut incoming = Incoming::default();
        for range in [20..30, 0..10, 10..20, 40..50] {
            incoming.reserve(range).unwrap();
        }
        let after = [20, 40, 0, 10].map(|start| {
            incoming.complete(start);
            incoming.received()
        });
        assert_eq!(after, [0, 0, 10, 30]);
        for twice in [29..31, 39..41, 49..60, 35..55] {
            assert!(incoming.reserve(twice).is_err());
        }
        assert!((0..=MAX_PIECES as u64).any(|index| incoming.reserve(100 + 2 * index..101 + 2 * index).is_err()));
    }
}
