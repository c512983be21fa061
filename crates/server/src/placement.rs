//! Which of this server's GPUs a new job gets. This module does no I/O, and is told the time.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use outboard_protocol::control::Gpu;

/// How long a placed job counts as load. A large Python program needs that long to reach its first CUDA call.
const EXPECTED_FOR: Duration = Duration::from_secs(30);
const MAX_EXPECTED: usize = 4096;

/// Jobs that were placed, and have not yet opened a session.
#[derive(Default)]
pub struct Placement {
    expected: VecDeque<Expected>,
}

struct Expected {
    job: String,
    gpus: Vec<u32>,
    until: Instant,
}

impl Placement {
    /// Picks the `count` best of `candidates` for `job`: those that have room, and then the least busy. Returns their
    /// indices in ascending order.
    pub fn place(&mut self, mut candidates: Vec<Gpu>, count: usize, job: String, now: Instant) -> Vec<u32> {
        candidates.sort_by_key(|gpu| (gpu.shortage(), gpu.rivals(), Reverse(gpu.free_bytes), gpu.sessions, gpu.index));
        let mut gpus: Vec<u32> = candidates.iter().take(count).map(|gpu| gpu.index).collect();
        gpus.sort_unstable();
        while self.expected.front().is_some_and(|oldest| oldest.until <= now || self.expected.len() >= MAX_EXPECTED) {
            self.expected.pop_front();
        }
        self.expected.push_back(Expected { job, gpus: gpus.clone(), until: now + EXPECTED_FOR });
        gpus
    }

    /// Notes that `job` has opened a session, which now counts as its load.
    pub fn arrived(&mut self, job: &str) {
        self.expected.retain(|expected| expected.job != job);
    }

    /// Returns how many placed jobs are still expected on a GPU.
    pub fn expected_on(&self, gpu: u32, now: Instant) -> u32 {
        self.expected.iter().filter(|expected| expected.until > now && expected.gpus.contains(&gpu)).count() as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_expected_until_it_arrives_or_is_late() {
        let mut placement = Placement::default();
        let now = Instant::now();
        let gpu = |index, sessions, free_bytes| Gpu { index, sessions, free_bytes, ..Gpu::default() };
        let gpus = vec![gpu(0, 1, 9), gpu(1, 0, 1), gpu(2, 0, 2)];
        assert_eq!(placement.place(gpus.clone(), 1, "a".into(), now), [2]);
        assert_eq!(placement.place(gpus, 2, "b".into(), now), [1, 2]);
        assert_eq!([0, 1, 2].map(|gpu| placement.expected_on(gpu, now)), [0, 1, 2]);
        placement.arrived("b");
        assert_eq!([1, 2].map(|gpu| placement.expected_on(gpu, now)), [0, 1]);
        assert_eq!(placement.expected_on(2, now + EXPECTED_FOR), 0);
        let gpus = vec![gpu(0, 1, 9), Gpu { resting: 3, ..gpu(1, 3, 0) }];
        assert_eq!(placement.place(gpus, 1, "c".into(), now), [1], "idle sessions keep nobody waiting");
    }
}
