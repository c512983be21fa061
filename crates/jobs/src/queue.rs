//! Deciding which task runs next, and where. It does no I/O and reads no clock, and no step's cost grows with the
//! number of tasks.
//!
//! A group of GPUs that tasks get together counts here as one GPU.
//!
//! A slot takes a task only when it is free, so faster GPUs take more. A GPU that is full or broken fails its tasks at
//! once, and would thus take nearly all of them. So a GPU is paused after a few failures in a row.

use std::collections::VecDeque;

use crate::ids::{GpuIndex, SlotIndex, TaskIndex};
use crate::plan::Coupling;

/// After this many failures in a row, a GPU is suspect.
const SUSPECT_AFTER_FAILURES: u32 = 3;
/// A suspect GPU's pause doubles with each further failure, at most this often.
const MAX_DOUBLINGS: u32 = 6;

/// How much of a GPU's memory a task could have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    /// The size that a task sees as the card's.
    pub total_bytes: u64,
    /// What programs outside the job leave of that size.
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
    /// Whether the GPU's server takes programs.
    is_usable: bool,
    room: Room,
    failures_in_a_row: u32,
    /// How many attempts must end on other GPUs before this one takes another.
    pause_attempts: u32,
    /// The tasks whose last attempt failed here, and that wait for another.
    retries: VecDeque<TaskIndex>,
}

/// The tasks that wait, and the slots that take them.
pub struct Queue {
    /// The tasks that have had no attempt.
    fresh: VecDeque<TaskIndex>,
    /// The tasks that wait for a GPU with the most free memory.
    short_of_memory: VecDeque<TaskIndex>,
    gpus: Vec<Gpu>,
    /// Whether each slot has a task.
    is_busy: Vec<bool>,
    /// Whether each slot may take a task. One that waits in the pool's queue may not.
    is_admitted: Vec<bool>,
    coupling: Coupling,
    max_running: Option<usize>,
}

impl Queue {
    /// Makes a queue in which all tasks wait.
    pub fn new(
        task_count: usize,
        gpu_count: usize,
        slots_per_gpu: usize,
        max_running: Option<usize>,
        coupling: Coupling,
    ) -> Queue {
        Queue {
            fresh: (0..task_count).map(TaskIndex).collect(),
            short_of_memory: VecDeque::new(),
            gpus: vec![Gpu { is_usable: true, ..Gpu::default() }; gpu_count],
            is_busy: vec![false; gpu_count * slots_per_gpu],
            is_admitted: vec![true; gpu_count * slots_per_gpu],
            coupling,
            max_running,
        }
    }

    /// Returns the GPU that a slot is on. Slots go round the GPUs, so no GPU gets a second task while another has none.
    pub fn gpu_of(&self, slot: SlotIndex) -> GpuIndex {
        GpuIndex(slot.0 % self.gpus.len())
    }

    /// Returns how many slots have a task.
    pub fn running(&self) -> usize {
        self.is_busy.iter().filter(|is_busy| **is_busy).count()
    }

    /// Returns how many tasks have yet to get a slot.
    pub fn waiting(&self) -> usize {
        let retries: usize = self.gpus.iter().map(|gpu| gpu.retries.len()).sum();
        self.fresh.len() + self.short_of_memory.len() + retries
    }

    /// Records whether a GPU's server takes programs.
    pub fn set_usable(&mut self, gpu: GpuIndex, is_usable: bool) {
        self.gpus[gpu.0].is_usable = is_usable;
    }

    /// Records whether a slot may take a task.
    pub fn set_admitted(&mut self, slot: SlotIndex, is_admitted: bool) {
        self.is_admitted[slot.0] = is_admitted;
    }

    /// Returns the slots that have no task, and might be given one if they were admitted.
    pub fn slots_in_demand(&self) -> Vec<SlotIndex> {
        if self.waiting() == 0 || self.max_running.is_some_and(|limit| self.running() >= limit) {
            return Vec::new();
        }
        let mut slots = self.free_slots();
        self.leave_out_paused(&mut slots);
        slots
    }

    /// Records how much memory a task could have on a GPU.
    pub fn set_room(&mut self, gpu: GpuIndex, room: Room) {
        self.gpus[gpu.0].room = room;
    }

    /// Whether other programs hold memory on this GPU, and leave more on another.
    pub fn is_crowded(&self, gpu: GpuIndex) -> bool {
        let Room { total_bytes, free_bytes } = self.gpus[gpu.0].room;
        is_clearly_less(free_bytes, total_bytes) && !self.has_most_room(gpu)
    }

    /// Counts an attempt that succeeded on `gpu`, which ends any suspicion of that GPU.
    pub fn count_success(&mut self, gpu: GpuIndex) {
        self.shorten_pauses();
        let gpu = &mut self.gpus[gpu.0];
        gpu.failures_in_a_row = 0;
        gpu.pause_attempts = 0;
    }

    /// Counts an attempt that failed on `gpu`, and pauses that GPU if it is suspect.
    pub fn count_failure(&mut self, gpu: GpuIndex) {
        self.shorten_pauses();
        let gpu = &mut self.gpus[gpu.0];
        gpu.failures_in_a_row = gpu.failures_in_a_row.saturating_add(1);
        if let Some(further_failures) = gpu.failures_in_a_row.checked_sub(SUSPECT_AFTER_FAILURES) {
            gpu.pause_attempts = 2 << further_failures.min(MAX_DOUBLINGS);
        }
    }

    /// Frees `slot`, in which `task` ran.
    pub fn release(&mut self, slot: SlotIndex, task: TaskIndex, next: Next) {
        self.is_busy[slot.0] = false;
        let gpu = self.gpu_of(slot);
        match next {
            Next::Done => {}
            Next::Retry => self.gpus[gpu.0].retries.push_back(task),
            Next::MoreMemory => self.short_of_memory.push_back(task),
        }
    }

    /// Gives a waiting task a free slot, and returns both. Call this until it returns `None`.
    pub fn assign(&mut self) -> Option<(SlotIndex, TaskIndex)> {
        let (slot, task) = match self.coupling {
            Coupling::Ranks => {
                let task = self.fresh.pop_front()?;
                (SlotIndex(task.0), task)
            }
            Coupling::Independent => self.take_independent_task()?,
        };
        self.is_busy[slot.0] = true;
        Some((slot, task))
    }

    fn take_independent_task(&mut self) -> Option<(SlotIndex, TaskIndex)> {
        if self.max_running.is_some_and(|limit| self.running() >= limit) {
            return None;
        }
        let mut free_slots = self.free_slots();
        free_slots.retain(|slot| self.is_admitted[slot.0]);
        if !self.short_of_memory.is_empty()
            && let Some(&slot) = free_slots.iter().find(|slot| self.has_most_room(self.gpu_of(**slot)))
        {
            return Some((slot, self.short_of_memory.pop_front()?));
        }

        self.leave_out_paused(&mut free_slots);
        if let Some(assignment) = self.take_retry_for_another_gpu(&free_slots) {
            return Some(assignment);
        }

        // A task goes back to the GPU that it failed on only when no fresh task is left.
        let slot = *free_slots.first()?;
        let gpu = self.gpu_of(slot);
        let task = match self.fresh.pop_front() {
            Some(task) => task,
            None => self.gpus[gpu.0].retries.pop_front()?,
        };
        Some((slot, task))
    }

    fn leave_out_paused(&self, slots: &mut Vec<SlotIndex>) {
        // If every GPU is suspect, the tasks are at fault, and no GPU is paused.
        if self.gpus.iter().any(|gpu| gpu.is_usable && gpu.failures_in_a_row < SUSPECT_AFTER_FAILURES) {
            slots.retain(|slot| self.gpus[self.gpu_of(*slot).0].pause_attempts == 0);
        }
    }

    fn take_retry_for_another_gpu(&mut self, free_slots: &[SlotIndex]) -> Option<(SlotIndex, TaskIndex)> {
        for failed_on in (0..self.gpus.len()).map(GpuIndex) {
            if !self.gpus[failed_on.0].retries.is_empty()
                && let Some(&slot) = free_slots.iter().find(|slot| self.gpu_of(**slot) != failed_on)
            {
                return Some((slot, self.gpus[failed_on.0].retries.pop_front()?));
            }
        }
        None
    }

    fn free_slots(&self) -> Vec<SlotIndex> {
        let slots = (0..self.is_busy.len()).map(SlotIndex);
        slots.filter(|&slot| !self.is_busy[slot.0] && self.gpus[self.gpu_of(slot).0].is_usable).collect()
    }

    fn has_most_room(&self, gpu: GpuIndex) -> bool {
        let usable = self.gpus.iter().filter(|other| other.is_usable);
        let most_bytes = usable.map(|other| other.room.free_bytes).max().unwrap_or(0);
        !is_clearly_less(self.gpus[gpu.0].room.free_bytes, most_bytes)
    }

    fn shorten_pauses(&mut self) {
        for gpu in &mut self.gpus {
            gpu.pause_attempts = gpu.pause_attempts.saturating_sub(1);
        }
    }
}

/// Whether `bytes` is less by more than an eighth. A smaller difference may be only a context or a chunk.
fn is_clearly_less(bytes: u64, than_bytes: u64) -> bool {
    bytes < than_bytes - than_bytes / 8
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The next slot and task, as plain numbers.
    fn next(queue: &mut Queue) -> Option<(usize, usize)> {
        queue.assign().map(|(slot, task)| (slot.0, task.0))
    }

    fn drain(queue: &mut Queue) -> Vec<(usize, usize)> {
        std::iter::from_fn(|| next(queue)).collect()
    }

    fn end(queue: &mut Queue, (slot, task): (usize, usize), succeeded: bool) {
        let gpu = queue.gpu_of(SlotIndex(slot));
        if succeeded {
            queue.count_success(gpu);
        } else {
            queue.count_failure(gpu);
        }
        queue.release(SlotIndex(slot), TaskIndex(task), Next::Done);
    }

    #[test]
    fn tasks_spread_before_they_share_and_stop_at_the_limit() {
        let mut queue = Queue::new(9, 2, 2, Some(3), Coupling::Independent);
        assert_eq!(drain(&mut queue), [(0, 0), (1, 1), (2, 2)]);
        assert_eq!([0, 1, 2].map(|slot| queue.gpu_of(SlotIndex(slot)).0), [0, 1, 0]);
        queue.release(SlotIndex(1), TaskIndex(1), Next::Done);
        assert_eq!(drain(&mut queue), [(1, 3)]);
    }

    #[test]
    fn a_second_attempt_prefers_another_gpu_but_does_not_wait_for_one() {
        let mut queue = Queue::new(3, 2, 1, None, Coupling::Independent);
        drain(&mut queue);
        queue.release(SlotIndex(0), TaskIndex(0), Next::Retry);
        assert_eq!(drain(&mut queue), [(0, 2)]);
        queue.release(SlotIndex(0), TaskIndex(2), Next::Done);
        queue.release(SlotIndex(1), TaskIndex(1), Next::Done);
        assert_eq!(drain(&mut queue), [(1, 0)]);
        queue.set_usable(GpuIndex(0), false);
        queue.release(SlotIndex(1), TaskIndex(0), Next::Retry);
        assert_eq!(drain(&mut queue), [(1, 0)]);
    }

    #[test]
    fn a_task_that_was_short_of_memory_waits_for_the_most_room_that_is_left() {
        let mut queue = Queue::new(3, 3, 1, None, Coupling::Independent);
        for (gpu, total_bytes, free_bytes) in [(0, 80, 10), (1, 24, 24), (2, 80, 75)] {
            queue.set_room(GpuIndex(gpu), Room { total_bytes, free_bytes });
        }
        assert_eq!([0, 1, 2].map(|gpu| queue.is_crowded(GpuIndex(gpu))), [true, false, false]);
        drain(&mut queue);
        queue.release(SlotIndex(0), TaskIndex(0), Next::MoreMemory);
        queue.release(SlotIndex(1), TaskIndex(1), Next::Done);
        assert_eq!((drain(&mut queue), queue.waiting()), (vec![], 1));
        queue.set_usable(GpuIndex(2), false);
        assert_eq!(drain(&mut queue), [(1, 0)]);
    }

    #[test]
    fn a_gpu_that_fails_at_once_gets_few_tasks_and_is_used_again_when_it_works() {
        let mut queue = Queue::new(1000, 2, 1, None, Coupling::Independent);
        let mut failed = 0;
        // In each round, GPU 0 fails all that it is given while GPU 1 does one task.
        for _ in 0..100 {
            let mut slow = None;
            while let Some(started) = next(&mut queue) {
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
        let mut queue = Queue::new(20, 2, 1, None, Coupling::Independent);
        for _ in 0..10 {
            let started = drain(&mut queue);
            assert_eq!(started.len(), 2);
            started.into_iter().for_each(|started| end(&mut queue, started, false));
        }
    }
}
