//! Which task runs next, and where. No I/O and no clock, and no step's cost grows with the number of tasks.
//!
//! A slot takes a task only when it is free, so faster GPUs take more. A GPU that is full or broken fails its tasks at
//! once, and would thus take nearly all of them; it is paused after a few failures in a row.

use std::collections::VecDeque;

/// After this many failures in a row, a GPU is suspect.
const SUSPECT_AFTER_FAILURES: u32 = 3;
/// A suspect GPU's pause doubles with each further failure, at most this often.
const MAX_DOUBLINGS: u32 = 6;

/// How much of a GPU's memory a task could have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    /// The size that a task sees as the card's.
    pub total_bytes: u64,
    /// What programs outside the job leave of that.
    pub free_bytes: u64,
}

/// What becomes of a task whose attempt has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    /// It does not run again.
    Done,
    /// It runs again, on another GPU if one is free.
    Retry,
    /// It runs again on a GPU with the most free memory, and waits for one.
    MoreMemory,
}

#[derive(Clone, Default)]
struct Gpu {
    usable: bool,
    room: Room,
    failures_in_a_row: u32,
    /// How many tasks must end on other GPUs before this one takes another.
    pause_tasks: u32,
    /// The tasks that last failed here.
    retries: VecDeque<usize>,
}

/// The tasks that wait, and the slots that take them. A task is known by its place in the run.
pub struct Queue {
    fresh: VecDeque<usize>,
    short_of_memory: VecDeque<usize>,
    gpus: Vec<Gpu>,
    /// Slot `s` is on GPU `s % gpus`, so that no GPU gets a second task while another has none.
    busy: Vec<bool>,
    /// Task `n` may run only in slot `n`.
    pinned: bool,
    limit: usize,
}

/// A smaller difference may be only a context or a chunk.
fn is_clearly_less(bytes: u64, than_bytes: u64) -> bool {
    bytes < than_bytes - than_bytes / 8
}

impl Queue {
    /// A queue in which all tasks wait. At most `limit` run at once.
    pub fn new(tasks: usize, gpus: usize, per_gpu: usize, limit: usize, pinned: bool) -> Queue {
        Queue {
            fresh: (0..tasks).collect(),
            short_of_memory: VecDeque::new(),
            gpus: vec![Gpu { usable: true, ..Gpu::default() }; gpus],
            busy: vec![false; gpus * per_gpu],
            pinned,
            limit,
        }
    }

    /// The GPU that a slot is on.
    pub fn gpu_of(&self, slot: usize) -> usize {
        slot % self.gpus.len()
    }

    /// How many slots have a task.
    pub fn running(&self) -> usize {
        self.busy.iter().filter(|busy| **busy).count()
    }

    /// How many tasks have yet to get a slot.
    pub fn waiting(&self) -> usize {
        self.fresh.len() + self.short_of_memory.len() + self.gpus.iter().map(|gpu| gpu.retries.len()).sum::<usize>()
    }

    /// Says whether a GPU's server takes programs.
    pub fn set_usable(&mut self, gpu: usize, usable: bool) {
        self.gpus[gpu].usable = usable;
    }

    /// Says how much memory a task could have on a GPU.
    pub fn set_room(&mut self, gpu: usize, room: Room) {
        self.gpus[gpu].room = room;
    }

    /// Whether other programs hold memory on this GPU, and leave more on another.
    pub fn is_crowded(&self, gpu: usize) -> bool {
        let Room { total_bytes, free_bytes } = self.gpus[gpu].room;
        is_clearly_less(free_bytes, total_bytes) && !self.has_most_room(gpu)
    }

    /// Counts an attempt that ran to its end on `gpu`.
    pub fn count_result(&mut self, gpu: usize, succeeded: bool) {
        for any in &mut self.gpus {
            any.pause_tasks = any.pause_tasks.saturating_sub(1);
        }
        let gpu = &mut self.gpus[gpu];
        gpu.failures_in_a_row = if succeeded { 0 } else { gpu.failures_in_a_row.saturating_add(1) };
        gpu.pause_tasks = match gpu.failures_in_a_row.checked_sub(SUSPECT_AFTER_FAILURES) {
            Some(further_failures) => 2 << further_failures.min(MAX_DOUBLINGS),
            None => 0,
        };
    }

    /// Frees `slot`, in which `task` ran.
    pub fn release(&mut self, slot: usize, task: usize, next: Next) {
        self.busy[slot] = false;
        let gpu = self.gpu_of(slot);
        match next {
            Next::Done => {}
            Next::Retry => self.gpus[gpu].retries.push_back(task),
            Next::MoreMemory => self.short_of_memory.push_back(task),
        }
    }

    /// A slot and the task to start in it.
    pub fn next(&mut self) -> Option<(usize, usize)> {
        let (slot, task) = if self.pinned { self.fresh.pop_front().map(|task| (task, task)) } else { self.choose() }?;
        self.busy[slot] = true;
        Some((slot, task))
    }

    fn has_most_room(&self, gpu: usize) -> bool {
        let usable = self.gpus.iter().filter(|other| other.usable);
        let most_bytes = usable.map(|other| other.room.free_bytes).max().unwrap_or(0);
        !is_clearly_less(self.gpus[gpu].room.free_bytes, most_bytes)
    }

    fn choose(&mut self) -> Option<(usize, usize)> {
        if self.running() >= self.limit {
            return None;
        }
        let is_free = |slot: &usize| !self.busy[*slot] && self.gpus[self.gpu_of(*slot)].usable;
        let mut free: Vec<usize> = (0..self.busy.len()).filter(is_free).collect();
        if !self.short_of_memory.is_empty()
            && let Some(&slot) = free.iter().find(|slot| self.has_most_room(self.gpu_of(**slot)))
        {
            return Some((slot, self.short_of_memory.pop_front()?));
        }
        // Where tasks fail on every GPU, the tasks are at fault.
        if self.gpus.iter().any(|gpu| gpu.usable && gpu.failures_in_a_row < SUSPECT_AFTER_FAILURES) {
            free.retain(|slot| self.gpus[self.gpu_of(*slot)].pause_tasks == 0);
        }
        let first = *free.first()?;
        for gpu in (0..self.gpus.len()).filter(|gpu| !self.gpus[*gpu].retries.is_empty()) {
            if let Some(&slot) = free.iter().find(|slot| self.gpu_of(**slot) != gpu) {
                return Some((slot, self.gpus[gpu].retries.pop_front()?));
            }
        }
        let gpu = self.gpu_of(first);
        Some((first, self.fresh.pop_front().or_else(|| self.gpus[gpu].retries.pop_front())?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(queue: &mut Queue) -> Vec<(usize, usize)> {
        std::iter::from_fn(|| queue.next()).collect()
    }

    fn end(queue: &mut Queue, (slot, task): (usize, usize), succeeded: bool) {
        queue.count_result(queue.gpu_of(slot), succeeded);
        queue.release(slot, task, Next::Done);
    }

    #[test]
    fn tasks_spread_before_they_share_and_stop_at_the_limit() {
        let mut queue = Queue::new(9, 2, 2, 3, false);
        assert_eq!(drain(&mut queue), [(0, 0), (1, 1), (2, 2)]);
        assert_eq!([0, 1, 2].map(|slot| queue.gpu_of(slot)), [0, 1, 0]);
        queue.release(1, 1, Next::Done);
        assert_eq!(drain(&mut queue), [(1, 3)]);
    }

    #[test]
    fn a_second_attempt_prefers_another_gpu_but_does_not_wait_for_one() {
        let mut queue = Queue::new(3, 2, 1, usize::MAX, false);
        drain(&mut queue);
        queue.release(0, 0, Next::Retry);
        assert_eq!(drain(&mut queue), [(0, 2)]);
        queue.release(0, 2, Next::Done);
        queue.release(1, 1, Next::Done);
        assert_eq!(drain(&mut queue), [(1, 0)]);
        queue.set_usable(0, false);
        queue.release(1, 0, Next::Retry);
        assert_eq!(drain(&mut queue), [(1, 0)]);
    }

    #[test]
    fn a_task_that_was_short_of_memory_waits_for_the_most_room_that_is_left() {
        let mut queue = Queue::new(3, 3, 1, usize::MAX, false);
        for (gpu, total_bytes, free_bytes) in [(0, 80, 10), (1, 24, 24), (2, 80, 75)] {
            queue.set_room(gpu, Room { total_bytes, free_bytes });
        }
        assert_eq!([0, 1, 2].map(|gpu| queue.is_crowded(gpu)), [true, false, false]);
        drain(&mut queue);
        queue.release(0, 0, Next::MoreMemory);
        queue.release(1, 1, Next::Done);
        assert_eq!((drain(&mut queue), queue.waiting()), (vec![], 1));
        queue.set_usable(2, false);
        assert_eq!(drain(&mut queue), [(1, 0)]);
    }

    #[test]
    fn a_gpu_that_fails_at_once_gets_few_tasks_and_is_used_again_when_it_works() {
        let mut queue = Queue::new(1000, 2, 1, usize::MAX, false);
        let mut failed = 0;
        // In each round, GPU 0 fails all that it is given while GPU 1 does one task.
        for _ in 0..100 {
            let mut slow = None;
            while let Some(started) = queue.next() {
                if started.0 == 0 {
                    end(&mut queue, started, false);
                    failed += 1;
                } else {
                    slow = Some(started);
                }
            }
            end(&mut queue, slow.unwrap(), true);
        }
        assert_eq!(failed, 8);
        let mut slots_by_round = Vec::new();
        for _ in 0..50 {
            let started = drain(&mut queue);
            slots_by_round.push(started.len());
            started.into_iter().for_each(|started| end(&mut queue, started, true));
        }
        assert_eq!(slots_by_round, [vec![1; 26], vec![2; 24]].concat());
    }

    #[test]
    fn tasks_that_fail_everywhere_still_use_every_gpu() {
        let mut queue = Queue::new(20, 2, 1, usize::MAX, false);
        for _ in 0..10 {
            let started = drain(&mut queue);
            assert_eq!(started.len(), 2);
            started.into_iter().for_each(|started| end(&mut queue, started, false));
        }
    }
}
