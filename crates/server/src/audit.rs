//! Checks what workers really hold of the GPUs against what they were granted, since a worker may have been taken over.
//!
//! An honest worker holds more than its grant too: the driver allocates for code and graphs without asking. So a margin
//! is free, and what lies beyond it is granted afterwards if it can be. Only a worker that holds more than it could have
//! been granted is ended: more than the card that it was shown, or memory that others were promised.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use outboard_base::units::show_bytes;
use outboard_protocol::control::Card;

use crate::monitor::Monitor;
use crate::sessions::{SessionKey, Table};
use crate::{Shared, lock};

const EVERY: Duration = Duration::from_secs(1);
/// Audits in a row that a worker must fail. Memory that is being freed may still show in one or two.
const STRIKES: u32 = 3;
/// Beside a context: code, graphs, and what the worker does not declare of stacks and heaps.
const MARGIN_BYTES: u64 = 2 << 30;
/// The simulator takes nothing for itself, but rounds arrays up.
const SIMULATED_MARGIN_BYTES: u64 = 64 << 20;

/// Each process that uses a GPU, and the bytes that it holds there.
pub(crate) type Holders = Vec<(u32, u64)>;
/// Reads them from the file in which a simulation counts memory.
pub type SimulatedHolders = fn(&File, usize) -> std::io::Result<Vec<(u32, u64)>>;

pub enum Source {
    Nvml,
    Simulator(File, SimulatedHolders),
}

impl Source {
    fn holders(&self, monitor: &Monitor, cards: &[Card], gpu: usize) -> Option<Holders> {
        match self {
            Source::Nvml => monitor.holders(cards, gpu),
            Source::Simulator(file, read) => read(file, gpu).ok(),
        }
    }

    /// For each GPU, whether `pid` is shown there. `None` where nothing is known.
    pub fn shows(&self, monitor: &Monitor, cards: &[Card], pid: u32) -> Vec<Option<bool>> {
        let shows = |gpu| Some(self.holders(monitor, cards, gpu)?.iter().any(|holder| holder.0 == pid));
        (0..cards.len()).map(shows).collect()
    }
}

/// The GPUs that can be audited: those on which a worker was shown while it lived, and not after. In a container NVML
/// may give the host's process ids, and one of those could by chance be the number of an innocent worker.
pub fn auditable(alive: &[Option<bool>], dead: &[Option<bool>]) -> Vec<usize> {
    let can = |&gpu: &usize| {
        let cause = match (alive[gpu], dead[gpu]) {
            (Some(true), Some(false)) => return true,
            (Some(_), Some(_)) => {
                "NVML does not show workers under their process ids, as in a container with ids of its own; \
                 give it the host's (docker run --pid host)"
            }
            _ => "NVML does not tell how much each process holds",
        };
        log::warn!("the memory that workers hold of GPU {gpu} is not audited: {cause}");
        false
    };
    (0..alive.len()).filter(can).collect()
}

pub fn start(shared: Arc<Shared>, source: Source, gpus: Vec<usize>) -> std::io::Result<()> {
    if gpus.is_empty() {
        return Ok(());
    }
    log::info!("the memory that workers hold is audited on GPUs {gpus:?}");
    crate::spawn("audit", move || {
        let mut strikes = vec![BTreeMap::new(); shared.cards.len()];
        loop {
            std::thread::sleep(EVERY);
            for &gpu in &gpus {
                // A reading is compared with the most that was granted while it was taken.
                if !lock(&shared.table).ledger.begin_audit(gpu) {
                    continue;
                }
                let Some(holders) = source.holders(&shared.monitor, &shared.cards, gpu) else { continue };
                let margin_bytes = if shared.cards[gpu].simulated { SIMULATED_MARGIN_BYTES } else { MARGIN_BYTES };
                strikes[gpu] = judge(&mut lock(&shared.table), gpu, &holders, margin_bytes, &strikes[gpu]);
            }
        }
    })
}

/// Returns the sessions that have failed this audit, and how many each has failed in a row.
fn judge(
    table: &mut Table,
    gpu: usize,
    holders: &Holders,
    margin_bytes: u64,
    strikes: &BTreeMap<SessionKey, u32>,
) -> BTreeMap<SessionKey, u32> {
    let live = table.sessions.iter().filter(|(_, session)| session.ending.is_none());
    let workers = Vec::from_iter(live.filter_map(|(&key, it)| Some((key, it.id.clone(), it.worker.as_ref()?.pid))));
    let mut failed = BTreeMap::new();
    for (key, id, pid) in workers {
        let held_bytes = holders.iter().filter(|holder| holder.0 == pid).map(|holder| holder.1).max().unwrap_or(0);
        let granted_bytes = table.ledger.granted_on(key, gpu);
        if held_bytes > 0 {
            log::debug!("session {id} holds {held_bytes} bytes of GPU {gpu}, and was granted {granted_bytes}");
        }
        // From half the margin on, a program with no room is refused more code and graphs, so that it need not be ended.
        table.ledger.foresee_audit(key, gpu, held_bytes.saturating_sub(margin_bytes / 2));
        if table.ledger.audit(key, gpu, held_bytes.saturating_sub(margin_bytes)) {
            table.provide_swap();
            table.pass_on_promises(key);
            continue;
        }
        let count = strikes.get(&key).unwrap_or(&0) + 1;
        failed.insert(key, count);
        if count >= STRIKES {
            let [held, granted] = [held_bytes, granted_bytes].map(show_bytes);
            let why = format!("its worker held {held} of GPU {gpu}, but was granted {granted} and can have no more");
            table.end_where(&why, |session| session.id == id);
        }
    }
    failed
}
