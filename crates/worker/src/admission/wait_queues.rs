//! Parked calls, and the order in which they may go to the driver.
//!
//! A call waits in one queue, and claims objects for reading or writing. It is free when it is first in its queue, and
//! no earlier parked call holds a claim that conflicts with its own.

use std::collections::VecDeque;

use outboard_base::Map;
use outboard_protocol::calls::AnyId;

/// The name of a queue: a call's stream, or else an object that the call names. Calls that name nothing share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueId(pub Option<AnyId>);

/// What orders a call with others.
#[derive(Clone, Copy)]
pub struct Claims {
    /// The queue in which the call waits.
    pub queue: QueueId,
    /// The objects whose earlier writers the call follows.
    pub reads: [Option<AnyId>; 2],
    /// The objects whose earlier readers and writers the call follows.
    pub writes: [Option<AnyId>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Write,
}

impl Claims {
    fn each(&self) -> impl Iterator<Item = (AnyId, Access)> + use<> {
        let reads = self.reads.into_iter().flatten().map(|id| (id, Access::Read));
        let writes = self.writes.into_iter().flatten().map(|id| (id, Access::Write));
        reads.chain(writes)
    }
}

/// The name of one parked call.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ParkedId {
    queue: QueueId,
    /// The call's number in the order of parking.
    number: u64,
}

struct Parked<T> {
    id: ParkedId,
    claims: Claims,
    /// The calls in other queues that this call must follow.
    predecessors: Vec<ParkedId>,
    item: T,
}

/// The parked calls that claim one object.
#[derive(Default)]
struct Claimants {
    last_writer: Option<ParkedId>,
    /// In each queue, the last reader since `last_writer`.
    readers: Vec<ParkedId>,
}

/// The queues of all parked calls, each of which is a `T`.
pub struct WaitQueues<T> {
    /// No queue here is empty.
    queues: Map<QueueId, VecDeque<Parked<T>>>,
    claimants: Map<AnyId, Claimants>,
    parked_count: u64,
}

impl<T> Default for WaitQueues<T> {
    fn default() -> Self {
        WaitQueues { queues: Map::default(), claimants: Map::default(), parked_count: 0 }
    }
}

impl<T> WaitQueues<T> {
    /// Whether no call is parked.
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Whether a new call must follow one that is parked.
    #[inline]
    pub fn blocks(&self, claims: &Claims) -> bool {
        !self.is_empty() && (self.queues.contains_key(&claims.queue) || self.conflicts(claims).next().is_some())
    }

    /// Returns the latest parked calls whose claims conflict with those of a new call.
    fn conflicts(&self, claims: &Claims) -> impl Iterator<Item = ParkedId> {
        let claimed = claims.each().filter_map(|(object, access)| Some((self.claimants.get(&object)?, access)));
        claimed.flat_map(|(claimants, access)| {
            let readers = if access == Access::Write { &claimants.readers[..] } else { &[] };
            claimants.last_writer.iter().chain(readers).copied()
        })
    }

    /// Parks a call behind all that it must follow.
    pub fn park(&mut self, claims: Claims, item: T) {
        self.parked_count += 1;
        let id = ParkedId { queue: claims.queue, number: self.parked_count };
        let predecessors = self.conflicts(&claims).filter(|other| other.queue != id.queue).collect();
        for (object, access) in claims.each() {
            let claimants = self.claimants.entry(object).or_default();
            match access {
                Access::Read => {
                    claimants.readers.retain(|reader| reader.queue != id.queue);
                    claimants.readers.push(id);
                }
                Access::Write => {
                    claimants.readers.clear();
                    claimants.last_writer = Some(id);
                }
            }
        }
        self.queues.entry(id.queue).or_default().push_back(Parked { id, claims, predecessors, item });
    }

    fn has_left(&self, id: ParkedId) -> bool {
        let first = self.queues.get(&id.queue).and_then(VecDeque::front);
        first.is_none_or(|first| first.id.number > id.number)
    }

    /// Takes the earliest free call that `accept` accepts. `accept` is asked about every free call.
    pub fn take(&mut self, mut accept: impl FnMut(&T) -> bool) -> Option<T> {
        let firsts = self.queues.values().filter_map(VecDeque::front);
        let free = firsts.filter(|first| first.predecessors.iter().all(|other| self.has_left(*other)));
        let earliest = free.filter(|first| accept(&first.item)).min_by_key(|first| first.id.number)?.id;

        let queue = self.queues.get_mut(&earliest.queue)?;
        let parked = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(&earliest.queue);
        }
        for (object, _) in parked.claims.each() {
            self.drop_claim(object, earliest);
        }
        Some(parked.item)
    }

    fn drop_claim(&mut self, object: AnyId, id: ParkedId) {
        let Some(claimants) = self.claimants.get_mut(&object) else { return };
        if claimants.last_writer == Some(id) {
            claimants.last_writer = None;
        }
        claimants.readers.retain(|reader| *reader != id);
        if claimants.last_writer.is_none() && claimants.readers.is_empty() {
            self.claimants.remove(&object);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTHING: u64 = 0;
    const EVENT: u64 = 9;

    fn claims(queue: u64, reads: u64, writes: u64) -> Claims {
        let id = AnyId::from_bits;
        Claims { queue: QueueId(id(queue)), reads: [id(reads), None], writes: [id(writes), None] }
    }

    #[test]
    fn a_wait_follows_its_record_and_other_streams_go_on() {
        let mut queues = WaitQueues::default();
        queues.park(claims(1, NOTHING, NOTHING), "hold");
        queues.park(claims(1, NOTHING, EVENT), "record");
        assert!(queues.blocks(&claims(2, EVENT, NOTHING)));
        assert!(!queues.blocks(&claims(2, NOTHING, NOTHING)));
        queues.park(claims(2, EVENT, NOTHING), "wait");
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
        let calls = Vec::from_iter((0..2000).map(|_| claims(1 + random(5), random(4) * 10, random(4) * 10)));
        let mut queues = WaitQueues::default();
        let mut order = Vec::new();
        for (index, call) in calls.iter().enumerate() {
            queues.park(*call, index);
            let stalled = QueueId(AnyId::from_bits(1 + random(5)));
            if random(3) != 0 {
                order.extend(queues.take(|index| calls[*index].queue != stalled));
            }
        }
        order.extend(std::iter::from_fn(|| queues.take(|_| true)));
        assert_eq!(order.len(), calls.len());
        assert!(queues.is_empty() && queues.claimants.is_empty());
        assert!(!order.is_sorted(), "the test must let some calls overtake");
        let conflict = |a: (AnyId, Access), b: (AnyId, Access)| a.0 == b.0 && [a.1, b.1].contains(&Access::Write);
        for (position, &first) in order.iter().enumerate() {
            for &second in order[position..].iter().filter(|second| **second < first) {
                let clash = calls[first].each().any(|a| calls[second].each().any(|b| conflict(a, b)));
                assert!(calls[first].queue != calls[second].queue && !clash, "{first} overtook {second}");
            }
        }
    }
}
