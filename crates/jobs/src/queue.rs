//! Which task runs next, and where. No I/O and no clock, and no step's cost grows with the number of tasks.
//!
//! A slot takes a task only when it is free, so faster GPUs take more.

use std::collections::VecDeque;

pub struct Queue {
    fresh: VecDeque<usize>,
    /// By the GPU on which they last failed.
    again: Vec<VecDeque<usize>>,
    /// Slot `s` is on GPU `s % gpus`, so that no GPU gets a second task while another has none.
    busy: Vec<bool>,
    usable: Vec<bool>,
    /// Task `n` may run only in slot `n`.
    pinned: bool,
    limit: usize,
}

impl Queue {
    pub fn new(tasks: usize, gpus: usize, per_gpu: usize, limit: usize, pinned: bool) -> Queue {
        let (again, busy, usable) = (vec![VecDeque::new(); gpus], vec![false; gpus * per_gpu], vec![true; gpus]);
        Queue { fresh: (0..tasks).collect(), again, busy, usable, pinned, limit }
    }

    pub fn gpu_of(&self, slot: usize) -> usize {
        slot % self.usable.len()
    }

    pub fn running(&self) -> usize {
        self.busy.iter().filter(|busy| **busy).count()
    }

    pub fn waiting(&self) -> usize {
        self.fresh.len() + self.again.iter().map(VecDeque::len).sum::<usize>()
    }

    pub fn set_usable(&mut self, gpu: usize, usable: bool) {
        self.usable[gpu] = usable;
    }

    /// Frees `slot`. Its task is given as `again` if it is to run once more.
    pub fn release(&mut self, slot: usize, again: Option<usize>) {
        self.busy[slot] = false;
        let gpu = self.gpu_of(slot);
        self.again[gpu].extend(again);
    }

    /// A slot and the task to start in it. A second attempt goes to another GPU if one is free, as the first may be broken.
    pub fn next(&mut self) -> Option<(usize, usize)> {
        let (slot, task) = if self.pinned { self.fresh.pop_front().map(|task| (task, task)) } else { self.choose() }?;
        self.busy[slot] = true;
        Some((slot, task))
    }

    fn choose(&mut self) -> Option<(usize, usize)> {
        if self.running() >= self.limit {
            return None;
        }
        let gpus = self.usable.len();
        let free: Vec<usize> =
            (0..self.busy.len()).filter(|&slot| !self.busy[slot] && self.usable[slot % gpus]).collect();
        let first = *free.first()?;
        for (gpu, tasks) in self.again.iter_mut().enumerate().filter(|(_, tasks)| !tasks.is_empty()) {
            if let Some(&slot) = free.iter().find(|slot| *slot % gpus != gpu) {
                return Some((slot, tasks.pop_front()?));
            }
        }
        Some((first, self.fresh.pop_front().or_else(|| self.again[first % gpus].pop_front())?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(queue: &mut Queue) -> Vec<(usize, usize)> {
        std::iter::from_fn(|| queue.next()).collect()
    }

    #[test]
    fn tasks_spread_before_they_share_and_stop_at_the_limit() {
        let mut queue = Queue::new(9, 2, 2, 3, false);
        assert_eq!(drain(&mut queue), [(0, 0), (1, 1), (2, 2)]);
        assert_eq!([0, 1, 2].map(|slot| queue.gpu_of(slot)), [0, 1, 0]);
        queue.release(1, None);
        assert_eq!(drain(&mut queue), [(1, 3)]);
    }

    #[test]
    fn a_second_attempt_prefers_another_gpu_but_does_not_wait_for_one() {
        let mut queue = Queue::new(3, 2, 1, usize::MAX, false);
        drain(&mut queue);
        queue.release(0, Some(0));
        assert_eq!(drain(&mut queue), [(0, 2)]);
        queue.release(0, None);
        queue.release(1, None);
        assert_eq!(drain(&mut queue), [(1, 0)]);
        queue.set_usable(0, false);
        queue.release(1, Some(0));
        assert_eq!(drain(&mut queue), [(1, 0)]);
    }
}
