//! Finds out what a server has to work with: its GPUs, their memory, and its sandbox. This disturbs no running server.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use outboard_base::units::{Size, show_bytes};
use outboard_protocol::control::Card;
use outboard_protocol::supervisor::{self, Inventory, Setup};
use outboard_sched::{Scheduler, Settings};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::caches::Caches;
use crate::capacity::{Capacity, GpuCapacity};
use crate::config::{Config, Limits, Sharing};
use crate::confinement::{self, Audience};
use crate::host_budget::HostBudget;
use crate::ids::GpuIndex;
use crate::ledger::{Budget, Ledger};
use crate::mps::MpsHelpers;
use crate::nvml_helper::NvmlHelper;
use crate::session_files::Orphan;
use crate::spill::Spill;
use crate::start_error::StartError;
use crate::state_dir::StateDir;
use crate::swap::Swap;
use crate::table::Table;
use crate::turns::Turns;
use crate::workers::{SpareKinds, Spawner};
use crate::{audit, machine};

/// What NVIDIA's driver takes of a GPU for one process: 526 MiB for a bare context on an H200, and some for code.
const CONTEXT_BYTES: u64 = 600 << 20;

/// What a server has to work with.
pub struct Equipment {
    /// The source of workers, with its sandbox chosen.
    pub spawner: Spawner,
    /// What the probe has found.
    pub inventory: Inventory,
    /// The process that calls NVML.
    pub nvml_helper: Arc<NvmlHelper>,
    /// The processes that run MPS.
    pub mps_helpers: MpsHelpers,
    /// The memory that there is to share out.
    pub capacity: Capacity,
    /// An empty table for that memory.
    pub table: Table,
    /// Who may run programs.
    pub audience: Audience,
    /// Whether workers expect their tenant's folder for compiled code.
    pub has_jit_caches: bool,
    /// Where the audit learns what each process holds.
    pub audit_source: audit::Source,
    /// The GPUs that can be audited.
    pub audited_gpus: Vec<GpuIndex>,
}

/// Finds the GPUs and chooses the sandbox. Fails if the server could not adopt those of `orphans` that still run.
pub fn examine(config: &Config, caches: Arc<Caches>, orphans: &[Orphan]) -> Result<Equipment, StartError> {
    let earlier = capacity_of_orphans(&config.state_dir, orphans)?;
    let simulated_memory = create_simulated_memory(&config.worker)?;
    let workers_copy = simulated_memory.as_ref().map(OwnedFd::try_clone).transpose()?;
    let spawner = Spawner::start(config.launcher.clone(), config.worker.clone(), caches, workers_copy)?;
    let no_gpu = if simulated_memory.is_some() { StartError::Simulator } else { StartError::NoDriver };
    let (probe, mut inventory) = spawner.probe().map_err(no_gpu)?;
    let spare_kinds = SpareKinds::of(&inventory.cards, config.is_private());
    spawner.set_spare_kinds(spare_kinds.clone());
    let nvml_helper = Arc::new(NvmlHelper::new(config.nvml_helper.clone(), inventory.cards.clone()));

    // The probe also shows whether the audit can find a worker by its process id.
    let audit_source = match simulated_memory {
        Some(file) => audit::Source::Simulator(file.into(), config.simulated_holders),
        None => audit::Source::Nvml(nvml_helper.clone()),
    };
    let audited_count = if config.is_private() { 0 } else { inventory.cards.len() };
    let probe_pid = probe.process.id();
    let listed_while_alive = audit_source.listings(audited_count, probe_pid);
    drop(probe);

    let mut memory = machine::host_memory()?;
    if let Some(earlier) = &earlier {
        memory.free_bytes = earlier.free_host_bytes;
        for (measured, gpu) in inventory.free_bytes.iter_mut().zip(&earlier.gpus) {
            *measured = gpu.free_bytes.ok_or_else(|| "the last server could not, and its sessions still run".into());
        }
    }
    let budgets = budgets(&inventory, &spare_kinds, config.gpu_memory)?;
    let capacity = capacity(&inventory, &budgets, &memory, &config.sharing)?;
    if let Some(earlier) = &earlier {
        capacity.check_covers(earlier).map_err(StartError::Adoption)?;
    }
    let table = new_table(budgets, memory.total_bytes, capacity.swap_bytes, &config.sharing, &config.limits)?;

    let mut layers = None;
    let mut has_jit_caches = false;
    let mut audience = Audience::Everyone;
    if let Some(sandbox) = &config.worker.sandbox {
        let isolation = confinement::choose_sandbox(&spawner, sandbox, &inventory).map_err(StartError::Sandbox)?;
        layers = isolation.layers;
        has_jit_caches = layers.is_some() && sandbox.jit_cache.is_none();
        audience = isolation.audience;
    }
    let audited_gpus = audit::auditable(&listed_while_alive, &audit_source.listings(audited_count, probe_pid));
    Ok(Equipment {
        spawner,
        inventory,
        nvml_helper,
        mps_helpers: MpsHelpers::new(&config.state_dir, config.mps_helper.clone(), layers),
        capacity,
        table,
        audience,
        has_jit_caches,
        audit_source,
        audited_gpus,
    })
}

/// Returns the capacity from which the orphans have their promises, if any of them still runs. Fails if one of those
/// speaks another version.
fn capacity_of_orphans(state_dir: &StateDir, orphans: &[Orphan]) -> Result<Option<Capacity>, StartError> {
    let versions = Vec::from_iter(orphans.iter().filter_map(Orphan::running).map(|record| record.worker_version));
    if let Some(other) = versions.iter().find(|&&version| version != supervisor::VERSION) {
        let ours = supervisor::VERSION;
        return Err(StartError::Adoption(format!("their workers speak version {other}, and this release {ours}")));
    }
    if versions.is_empty() {
        return Ok(None);
    }
    Ok(Capacity::load(state_dir)?)
}

/// Creates the file in which all workers count the memory of simulated GPUs, unless the GPUs are real.
fn create_simulated_memory(setup: &Setup) -> io::Result<Option<OwnedFd>> {
    if setup.simulation.is_none() {
        return Ok(None);
    }
    Ok(Some(memfd_create("outboard-simulated-memory", MemfdFlags::CLOEXEC)?))
}

fn capacity(
    inventory: &Inventory,
    budgets: &[Budget],
    memory: &machine::HostMemory,
    sharing: &Sharing,
) -> Result<Capacity, StartError> {
    let swap_bytes = sharing.swap.map_or(memory.free_bytes / 2, |size| size.of(memory.total_bytes));
    if swap_bytes > memory.total_bytes {
        return Err(StartError::Swap { asked: show_bytes(swap_bytes), most: show_bytes(memory.total_bytes) });
    }
    let gpus = inventory.cards.iter().enumerate().map(|(gpu, card)| GpuCapacity {
        uuid: card.uuid,
        total_bytes: card.total_bytes,
        free_bytes: inventory.free_bytes.get(gpu).cloned().and_then(Result::ok),
        pool_bytes: budgets[gpu].pool_bytes,
    });
    let can_spill = sharing.spill.is_some();
    Ok(Capacity { gpus: gpus.collect(), free_host_bytes: memory.free_bytes, swap_bytes, can_spill })
}

fn new_table(
    budgets: Vec<Budget>,
    machine_bytes: u64,
    swap_bytes: u64,
    sharing: &Sharing,
    limits: &Limits,
) -> Result<Table, StartError> {
    let spill = match sharing.spill.clone() {
        Some(path) => Some(Spill::open(&path, swap_bytes).map_err(|cause| StartError::Spill { path, cause })?),
        None => None,
    };
    let settings = Settings { longest_turn: sharing.longest_turn, deadline: sharing.deadline };
    let scheduler = Scheduler::new(budgets.iter().map(|budget| budget.pool_bytes), settings);
    let host_budget = HostBudget::new(machine_bytes, limits.host_memory, limits.total_host_memory, swap_bytes);
    Ok(Table::new(Ledger::new(budgets), Turns::new(scheduler), Swap::new(swap_bytes, spill), host_budget))
}

/// Returns how much of each GPU the pool may use. `asked` is the operator's `--gpu-memory`.
fn budgets(inventory: &Inventory, spare_kinds: &SpareKinds, asked: Option<Size>) -> Result<Vec<Budget>, StartError> {
    let mut budgets = Vec::new();
    for (gpu, card) in inventory.cards.iter().enumerate() {
        // The probe measures only real GPUs.
        let Some(measured) = inventory.free_bytes.get(gpu) else {
            budgets.push(Budget { pool_bytes: card.total_bytes, context_bytes: 0 });
            continue;
        };
        let spares_bytes = if spare_kinds.all().contains(&Some(GpuIndex(gpu))) { CONTEXT_BYTES } else { 0 };
        let free_bytes = measured.clone().map(|bytes| bytes.saturating_sub(spares_bytes));
        budgets.push(budget(gpu, card, &free_bytes, asked)?);
    }
    Ok(budgets)
}

/// Returns the budget of a real GPU.
///
/// `free_bytes` was measured beside the probe's own context. So the size of one context stays out of the pool, as a
/// reserve for what the driver allocates unseen: code, stacks and page tables.
fn budget(
    gpu: usize,
    card: &Card,
    free_bytes: &Result<u64, String>,
    asked: Option<Size>,
) -> Result<Budget, StartError> {
    if let Err(cause) = free_bytes {
        log::warn!("cannot measure the free memory of GPU {gpu}: {cause}");
    }
    let free_bytes = free_bytes.clone().unwrap_or(0);
    let pool_bytes = asked.map_or(free_bytes, |size| size.of(card.total_bytes));
    if asked.is_some() && !(CONTEXT_BYTES + 1..=card.total_bytes).contains(&pool_bytes) {
        let [asked, least, most] = [pool_bytes, CONTEXT_BYTES, card.total_bytes].map(show_bytes);
        return Err(StartError::Memory { asked, gpu, name: card.name.clone(), least, most });
    }
    if pool_bytes > free_bytes {
        log::warn!("GPU {gpu} has only {} free, so allocations may fail early", show_bytes(free_bytes));
    } else if asked.is_none() && free_bytes < card.total_bytes / 2 {
        log::warn!("other programs hold most of GPU {gpu}; to offer more than is free now, give --gpu-memory");
    }
    Ok(Budget { pool_bytes, context_bytes: CONTEXT_BYTES })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_gpus_pool_is_what_is_free_or_what_is_asked() {
        let card = Card { name: "Card".into(), total_bytes: 80 << 30, ..Card::default() };
        let pool = |asked: Option<&str>| {
            let budget = budget(0, &card, &Ok(70 << 30), asked.map(|text| text.parse().unwrap()));
            budget.map(|budget| budget.pool_bytes >> 30).map_err(|error| error.to_string())
        };
        assert_eq!([None, Some("8G"), Some("50%")].map(pool), [Ok(70), Ok(8), Ok(40)]);
        let refusal = "--gpu-memory is 81 GiB, but GPU 0 (Card) allows more than 600 MiB and at most 80 GiB";
        assert_eq!(pool(Some("81G")), Err(refusal.into()));
        assert!(pool(Some("512M")).is_err());
    }
}
