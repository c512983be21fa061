//! The limits on what a session takes of the server's machine. A program sees only "out of memory", so each refusal
//! comes with a line that names the limit.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{Notice, OutputStream};

use crate::worker::{Outcome, Worker};

#[derive(Default)]
pub struct Limits {
    /// Pinned, managed and mirrored memory, and what `cuMemCreate` has put on the host.
    host_bytes: u64,
    /// Staging buffers, as far as the server has agreed to them.
    staging_bytes: u64,
    /// Whether there is more staging than that.
    tight: bool,
    /// The last line, as a program may try again and again.
    said: String,
}

impl Limits {
    /// Whether the server has refused more staging, so that copies should make do with little.
    pub fn is_tight(&self) -> bool {
        self.tight
    }
}

impl Worker {
    fn explain(&mut self, refusal: String) {
        if self.limits.said != refusal {
            self.outbox.send(&Notice::Output(OutputStream::Stderr), format!("outboard: {refusal}\n").as_bytes());
            self.limits.said = refusal;
        }
    }

    /// Runs `call`, which takes `bytes` of host memory if it succeeds.
    pub fn with_host_memory<T>(&mut self, bytes: u64, call: impl FnOnce(&mut Worker) -> Outcome<T>) -> Outcome<T> {
        let total_bytes = self.limits.host_bytes.saturating_add(bytes);
        let hold = |worker: &mut Worker| {
            worker.supervisor.hold_host_memory(total_bytes.saturating_add(worker.limits.staging_bytes))
        };
        let mut held = hold(self);
        if held.is_err() && self.has_spare_staging() && !self.progress.is_busy() {
            let context = self.current;
            self.free_spare_staging();
            context.some().map_or(Ok(()), |context| self.enter(context))?;
            held = hold(self);
        }
        if let Err(refusal) = held {
            self.explain(refusal);
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        self.limits.host_bytes = total_bytes;
        call(self).inspect_err(|_| self.free_host_memory(bytes))
    }

    pub fn free_host_memory(&mut self, bytes: u64) {
        self.limits.host_bytes = self.limits.host_bytes.saturating_sub(bytes);
        let _ = self.supervisor.hold_host_memory(self.limits.host_bytes + self.limits.staging_bytes);
    }

    /// A copy is never refused for its staging. Past the limit, each stream is held to one block instead.
    pub fn hold_staging_memory(&mut self, bytes: u64) {
        let limits = &mut self.limits;
        limits.tight =
            bytes != limits.staging_bytes && self.supervisor.hold_host_memory(limits.host_bytes + bytes).is_err();
        if !limits.tight {
            limits.staging_bytes = bytes;
        }
    }

    /// After a call has failed: says so if it was for want of a handle.
    pub fn explain_lack_of_handles(&mut self) {
        if self.handles.refused.take() {
            self.explain(format!(
                "this process is at the limit of {} handles (serve --max-handles); destroy the events, streams and \
                 graphs that it no longer needs",
                self.grant.max_handles
            ));
        }
    }
}
