//! Passes a worker's notices on to the parts that they concern.

use std::ops::Range;

use outboard_abi::cuda::CUresult;
use outboard_pool::trace::Record;
use outboard_protocol::calls::{CallbackId, CardBlocks, HostNodeRun, Malformed, PauseReason, Timing};
use parking_lot::Mutex;

use crate::client::root::{Client, lock};
use crate::hostmem::card::receiving;
use crate::hostmem::table::{Memory, MirrorTable, SessionMirrors};
use crate::hostmem::{callbacks, exposure, patches};
use crate::process::connected::process;
use crate::sys::os;
use crate::threads::SENDER_THREAD;
use crate::trace::{file, operations};
use crate::transport::receiver::NoticeHandler;

/// The handler of one session's notices.
pub struct NoticeRouter {
    /// The session's number.
    pub session: usize,
    /// The session's mirrors.
    pub mirror_table: &'static Mutex<MirrorTable>,
}

impl NoticeRouter {
    /// The notices that need this follow calls of the program's, so the process has connected by then.
    fn mirrors(&self) -> Option<SessionMirrors> {
        let session = process().ok()?.sessions.get(self.session)?;
        Some(SessionMirrors { session, table: self.mirror_table })
    }
}

impl NoticeHandler for NoticeRouter {
    fn cache_miss(&self, piece: Vec<u8>) {
        let session = self.session;
        SENDER_THREAD.post(move || {
            if let Ok(mut client) = lock() {
                let _ = client.queue.supply_piece(session, &piece);
            }
        });
    }

    fn moved(&self, new_place: &[u8]) {
        outboard_pool::following::note_move(self.session, new_place);
        file::write(|| Record::Moved { session: self.session, at_ns: os::monotonic_ns() });
    }

    fn timings(&self, timings: Vec<Timing>) {
        operations::take_timings(self.session, timings);
    }

    fn pause(&self, reason: PauseReason, span_ns: Range<u64>) {
        file::write(|| Record::Pause { session: self.session, reason, span_ns });
    }

    fn illegal_address(&self) {
        exposure::explain_fault();
    }

    fn patch_mirror(&self, address: u64, patch: &[u8]) -> Result<(), Malformed> {
        match self.mirror_table.lock().at(address).map(|mirror| &mut mirror.memory) {
            Some(Memory::Host(memory)) => memory.apply(patch),
            // The program has freed the memory meanwhile.
            _ => Ok(()),
        }
    }

    fn card_blocks(&self, description: &CardBlocks, payload: &[u8]) -> Result<(), Malformed> {
        receiving::take_blocks(&mut self.mirror_table.lock(), description, payload)
    }

    fn card_writes_applied(&self, count: u64) {
        self.mirror_table.lock().log.confirm(count);
    }

    fn card_blocks_lost(&self, error: CUresult) {
        receiving::note_loss(&mut self.mirror_table.lock(), error);
    }

    fn gpu_activity(&self, is_busy: bool) {
        if let Some(mirrors) = self.mirrors() {
            patches::note_gpu_activity::<Client>(mirrors, is_busy);
        }
    }

    fn host_node(&self, callback: CallbackId, run: HostNodeRun) {
        if let Some(mirrors) = self.mirrors() {
            callbacks::run_host_node::<Client>(mirrors, callback, run);
        }
    }

    fn destructor(&self, callback: CallbackId) {
        callbacks::run_destructor(callback);
    }
}
