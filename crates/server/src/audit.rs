//! Checks what workers really hold of the GPUs against what they were granted, since a worker may have been taken over.
//!
//! An honest worker holds more than its grant too, as the driver allocates for code and graphs without asking. So a
//! margin is free, and what lies beyond the margin is granted afterwards if it can be. A worker is ended only if it
//! holds more than it could have been granted: more than the card that it was shown, or memory promised to others.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use outboard_base::units::show_bytes;

use crate::config::SimulatedHolders;
use crate::ids::{GpuIndex, SessionKey};
use crate::nvml_helper::{Holders, NvmlHelper};
use crate::table::{SharedTable, Table};
use crate::threads;

const INTERVAL: Duration = Duration::from_secs(1);
/// How many audits in a row a worker must fail to be ended. Memory that is being freed may still show in one or two.
const MAX_FAILURES: u32 = 3;
/// The free margin beside a context: for code, graphs, and what the worker does not declare of stacks and heaps.
const MARGIN_BYTES: u64 = 2 << 30;
/// The margin on the simulator, which takes nothing for itself but rounds arrays up.
const SIMULATED_MARGIN_BYTES: u64 = 64 << 20;

/// How many audits of one GPU each session has failed in a row.
type Failures = BTreeMap<SessionKey, u32>;

/// Where the audit learns what each process holds.
pub enum Source {
    /// NVIDIA's NVML.
    Nvml(Arc<NvmlHelper>),
    /// The file in which the simulator counts memory, with the function that reads it.
    Simulator(File, SimulatedHolders),
}

/// Whether a [`Source`] lists a process on a GPU.
#[derive(Clone, Copy)]
pub enum Listing {
    /// The source lists the process.
    Listed,
    /// The source lists the GPU's processes, and this is not among them.
    NotListed,
    /// The source cannot tell.
    Unknown,
}

impl Source {
    fn holders(&self, gpu: GpuIndex) -> Option<Holders> {
        match self {
            Source::Nvml(helper) => helper.holders(gpu),
            Source::Simulator(file, read) => read(file, gpu.0).ok(),
        }
    }

    fn margin_bytes(&self) -> u64 {
        match self {
            Source::Nvml(_) => MARGIN_BYTES,
            Source::Simulator(..) => SIMULATED_MARGIN_BYTES,
        }
    }

    /// Returns whether the process `pid` is listed on each of the first `gpu_count` GPUs.
    pub fn listings(&self, gpu_count: usize, pid: u32) -> Vec<Listing> {
        let listing = |gpu| match self.holders(gpu) {
            Some(holders) if holders.iter().any(|(holder, _)| *holder == pid) => Listing::Listed,
            Some(_) => Listing::NotListed,
            None => Listing::Unknown,
        };
        GpuIndex::all(gpu_count).map(listing).collect()
    }
}

/// Returns the GPUs that can be audited: those on which a worker was listed while it lived, and not after.
///
/// In a container, NVML may give the host's process ids. One of those could by chance be the id of an innocent worker.
pub fn auditable(while_alive: &[Listing], after_exit: &[Listing]) -> Vec<GpuIndex> {
    let mut gpus = Vec::new();
    for gpu in GpuIndex::all(while_alive.len()) {
        let cause = match (while_alive[gpu.0], after_exit[gpu.0]) {
            (Listing::Listed, Listing::NotListed) => {
                gpus.push(gpu);
                continue;
            }
            (Listing::Unknown, _) | (_, Listing::Unknown) => "NVML does not tell how much each process holds",
            _ => {
                "NVML does not show workers under their process ids, as in a container with ids of its own; \
                 give it the host's (docker run --pid host)"
            }
        };
        log::warn!("the memory that workers hold of GPU {gpu} is not audited: {cause}");
    }
    gpus
}

/// Starts the thread that audits `gpus` once a second.
pub fn start(table: Arc<SharedTable>, source: Source, gpus: Vec<GpuIndex>) -> io::Result<()> {
    if gpus.is_empty() {
        return Ok(());
    }
    log::info!("the memory that workers hold is audited on GPUs {gpus:?}");
    threads::spawn("audit", move || {
        let mut failures_by_gpu = vec![Failures::new(); gpus.len()];
        loop {
            std::thread::sleep(INTERVAL);
            for (&gpu, failures) in gpus.iter().zip(&mut failures_by_gpu) {
                // A reading is compared with the most that was granted while it was taken.
                let is_used = table.lock().ledger.begin_audit(gpu);
                if is_used && let Some(holders) = source.holders(gpu) {
                    *failures = audit_gpu(&mut table.lock(), gpu, &holders, source.margin_bytes(), failures);
                }
            }
        }
    })
}

/// Audits each worker on one GPU, ends those that have failed too often, and returns the new counts of failures.
fn audit_gpu(table: &mut Table, gpu: GpuIndex, holders: &Holders, margin_bytes: u64, earlier: &Failures) -> Failures {
    let mut workers = Vec::new();
    for (key, session) in table.live_sessions() {
        if let Some(worker) = &session.worker {
            workers.push((key, session.id.clone(), worker.pid));
        }
    }
    let mut failures = Failures::new();
    for (key, id, pid) in workers {
        let held_bytes =
            holders.iter().filter(|(holder, _)| *holder == pid).map(|(_, bytes)| *bytes).max().unwrap_or(0);
        let granted_bytes = table.ledger.granted_on(key, gpu);
        if held_bytes > 0 {
            log::debug!("session {id} holds {held_bytes} bytes of GPU {gpu}, and was granted {granted_bytes}");
        }
        // From half the margin on, a program with no room is refused more code and graphs, so it need not be ended.
        table.ledger.foresee_audit(key, gpu, held_bytes.saturating_sub(margin_bytes / 2));
        if table.ledger.audit(key, gpu, held_bytes.saturating_sub(margin_bytes)) {
            table.provide_swap();
            table.pass_on_promises(key);
            continue;
        }
        let count = earlier.get(&key).unwrap_or(&0) + 1;
        failures.insert(key, count);
        if count >= MAX_FAILURES {
            let held = show_bytes(held_bytes);
            let granted = show_bytes(granted_bytes);
            let reason = format!("its worker held {held} of GPU {gpu}, but was granted {granted} and can have no more");
            table.end(key, &reason);
        }
    }
    failures
}
