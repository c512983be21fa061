//! A bounded queue of log lines, and the thread that writes them, so that a reader who stops reading stops nobody else.
//!
//! While the reader keeps up, a line has been written when [`Queue::push`] returns, so a crash loses none.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The size of the queue. Lines that do not fit are left out, and counted.
const CAPACITY_BYTES: usize = 1 << 20;
/// How long a line may take to be written before the reader counts as stalled.
const STALL_TIMEOUT: Duration = Duration::from_millis(250);

/// The log lines that are waiting to be written.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<String>,
    len_bytes: usize,
    /// How many lines have ever entered the queue.
    queued: u64,
    /// How many of those lines have been written.
    written: u64,
    /// How many lines have been left out since the last line was queued.
    dropped: u64,
    /// Whether the reader has stalled. If so, nobody waits for a line until the queue has emptied.
    is_stalled: bool,
}

impl State {
    fn append(&mut self, line: String) {
        self.len_bytes += line.len();
        self.queued += 1;
        self.lines.push_back(line);
    }

    /// Queues a line that says how many lines were left out, if any were.
    fn note_gap(&mut self) {
        let dropped = std::mem::take(&mut self.dropped);
        if dropped > 0 {
            self.append(format!("outboard: {dropped} lines are missing here, as the log's reader had stopped\n"));
        }
    }
}

impl Queue {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues a line that ends with a newline, and waits briefly for it to be written.
    pub fn push(&self, line: String) {
        let mut state = self.state();
        if state.len_bytes + line.len() > CAPACITY_BYTES {
            state.dropped += 1;
            return;
        }
        state.note_gap();
        state.append(line);
        self.changed.notify_all();
        if !state.is_stalled {
            self.await_written(state);
        }
    }

    /// Waits briefly for all queued lines to be written.
    pub fn flush(&self) {
        self.await_written(self.state());
    }

    fn await_written(&self, state: MutexGuard<'_, State>) {
        let last = state.queued;
        let waited = self.changed.wait_timeout_while(state, STALL_TIMEOUT, |state| state.written < last);
        let (mut state, timeout) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_stalled |= timeout.timed_out();
    }

    /// Writes the lines to `sink`, for ever.
    pub fn drain_into(&self, mut sink: impl Write) {
        let mut state = self.state();
        loop {
            if state.lines.is_empty() {
                state.note_gap();
            }
            let Some(line) = state.lines.pop_front() else {
                state.is_stalled = false;
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.len_bytes -= line.len();
            drop(state);
            let _ = sink.write_all(line.as_bytes());
            state = self.state();
            state.written += 1;
            self.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn lines_past_the_capacity_are_counted_and_the_others_keep_their_order() {
        let queue: &Queue = Box::leak(Box::default());
        let line = |number: usize| format!("{number:1023}\n");
        for number in 0..1030 {
            queue.push(line(number));
        }
        let (reader, writer) = std::io::pipe().unwrap();
        std::thread::spawn(move || queue.drain_into(writer));
        let mut lines = BufReader::new(reader).lines().map(|line| line.unwrap() + "\n");
        assert!(lines.by_ref().take(1024).eq((0..1024).map(line)));
        assert!(lines.next().unwrap().starts_with("outboard: 6 lines are missing"));
    }
}
