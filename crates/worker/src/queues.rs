//! Parked calls, and the order in which they may go to the driver. Knows nothing of the driver.
//!
//! A call stands in one lane (its stream, or the object that it changes), and claims objects for reading or writing.
//! It is free when it is first in its lane and no earlier parked call holds a claim that conflicts with its own.

use std::collections::VecDeque;

use outboard_base::Map;

use crate::id::Id;

/// `Id::NONE` claims nothing.
#[derive(Clone, Copy, Default)]
pub struct Claims {
    pub lane: Id,
    pub reads: [Id; 2],
    pub writes: [Id; 2],
}

impl Claims {
    /// Each object, and whether it is written.
    fn each(&self) -> impl Iterator<Item = (Id, bool)> + use<> {
        let claims = self.reads.map(|id| (id, false)).into_iter().chain(self.writes.map(|id| (id, true)));
        claims.filter(|(id, _)| *id != Id::NONE)
    }
}

/// A lane, and a position in the order of parking.
type Place = (Id, u64);

struct Parked<T> {
    position: u64,
    claims: Claims,
    after: Vec<Place>,
    item: T,
}

/// The last writer of an object, and the last reader since then in each lane.
#[derive(Default)]
struct Holders {
    writer: Option<Place>,
    readers: Vec<Place>,
}

pub struct Queues<T> {
    /// No lane is empty.
    lanes: Map<Id, VecDeque<Parked<T>>>,
    holders: Map<Id, Holders>,
    parked: u64,
}

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Queues { lanes: Map::default(), holders: Map::default(), parked: 0 }
    }
}

impl<T> Queues<T> {
    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    /// Whether a new call would overtake one that it must follow.
    pub fn blocks(&self, claims: &Claims) -> bool {
        !self.is_empty() && (self.lanes.contains_key(&claims.lane) || self.conflicts(claims).next().is_some())
    }

    fn conflicts(&self, claims: &Claims) -> impl Iterator<Item = Place> {
        claims.each().filter_map(|(id, write)| Some((self.holders.get(&id)?, write))).flat_map(|(holders, write)| {
            holders.writer.into_iter().chain(holders.readers.iter().copied().filter(move |_| write))
        })
    }

    pub fn park(&mut self, claims: Claims, item: T) {
        self.parked += 1;
        let place = (claims.lane, self.parked);
        let after = self.conflicts(&claims).filter(|(lane, _)| *lane != claims.lane).collect();
        for (id, write) in claims.each() {
            let holders = self.holders.entry(id).or_default();
            holders.readers.retain(|(lane, _)| !write && *lane != claims.lane);
            if write { holders.writer = Some(place) } else { holders.readers.push(place) }
        }
        self.lanes.entry(claims.lane).or_default().push_back(Parked { position: self.parked, claims, after, item });
    }

    /// Takes the earliest free call that `ready` accepts.
    pub fn take(&mut self, ready: impl Fn(&T) -> bool) -> Option<T> {
        let passed = |&(lane, position): &Place| {
            self.lanes.get(&lane).and_then(VecDeque::front).is_none_or(|first| first.position > position)
        };
        let firsts = self.lanes.values().filter_map(VecDeque::front);
        let free = firsts.filter(|first| first.after.iter().all(passed) && ready(&first.item));
        let lane = free.min_by_key(|first| first.position)?.claims.lane;

        let calls = self.lanes.get_mut(&lane)?;
        let Parked { position, claims, item, .. } = calls.pop_front()?;
        if calls.is_empty() {
            self.lanes.remove(&lane);
        }
        for (id, _) in claims.each() {
            let Some(holders) = self.holders.get_mut(&id) else { continue };
            holders.writer.take_if(|place| place.1 == position);
            holders.readers.retain(|place| place.1 != position);
            if holders.writer.is_none() && holders.readers.is_empty() {
                self.holders.remove(&id);
            }
        }
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVENT: Id = Id(9);

    fn claims(lane: u64, reads: Id, writes: Id) -> Claims {
        Claims { lane: Id(lane), reads: [reads, Id::NONE], writes: [writes, Id::NONE] }
    }

    #[test]
    fn a_wait_follows_its_record_and_other_streams_go_on() {
        let mut queues = Queues::default();
        queues.park(claims(1, Id::NONE, Id::NONE), "hold");
        queues.park(claims(1, Id::NONE, EVENT), "record");
        assert!(queues.blocks(&claims(2, EVENT, Id::NONE)));
        assert!(!queues.blocks(&claims(2, Id::NONE, Id::NONE)));
        queues.park(claims(2, EVENT, Id::NONE), "wait");
        assert_eq!(queues.take(|call| *call != "hold"), None);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queues.take(|_| true))), ["hold", "record", "wait"]);
    }

    #[test]
    fn conflicting_calls_never_swap_and_nothing_is_left_behind() {
        let mut seed = 1u64;
        let mut random = |below: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % below
        };
        let calls = Vec::from_iter((0..2000).map(|_| claims(1 + random(5), Id(random(4) * 10), Id(random(4) * 10))));
        let (mut queues, mut order) = (Queues::default(), Vec::new());
        for (index, call) in calls.iter().enumerate() {
            queues.park(*call, index);
            let stalled = Id(1 + random(5));
            if random(3) != 0 {
                order.extend(queues.take(|index| calls[*index].lane != stalled));
            }
        }
        order.extend(std::iter::from_fn(|| queues.take(|_| true)));
        assert_eq!(order.len(), calls.len());
        assert!(queues.is_empty() && queues.holders.is_empty());
        assert!(!order.is_sorted(), "the test must let some calls overtake");
        for (at, &first) in order.iter().enumerate() {
            for &second in order[at..].iter().filter(|second| **second < first) {
                let (a, b) = (calls[first], calls[second]);
                let clash = a.each().any(|(x, writes)| b.each().any(|(y, too)| x == y && (writes || too)));
                assert!(a.lane != b.lane && !clash, "{first} overtook {second}");
            }
        }
    }
}
