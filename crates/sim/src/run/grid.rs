//! [`Grid`]: a running kernel. It starts the clusters in order, and gives their warps turns.
//!
//! With no clusters, each block counts as one. Usually one cluster runs to its end before the next starts, which keeps
//! the working set small. More become resident only while the resident ones seem to be waiting for others, and never
//! more than would fit on the device.

use std::collections::VecDeque;
use std::sync::Arc;

use outboard_abi::cuda::*;

use super::collective::{open_block_barriers, open_cluster_barrier};
use super::device_runtime::ChildLaunch;
use super::env::{Activity, Env, GridInfo};
use super::launch::volume;
use super::memory::Memory;
use super::warp::{Wait, Warp};
use super::{Fault, Launch, Progress};
use crate::handle::ExecId;
use crate::program::{ALL_LANES, WARP_SIZE};
use crate::space::{self, AddressSpace};

/// How many instructions a kernel's warps execute before other work gets a turn.
const SLICE_STEPS: usize = 8192;

/// A resident cluster.
#[derive(Default)]
struct Cluster {
    /// The cluster's number in the grid.
    index: u64,
    /// The warps of each block in turn.
    warps: Vec<Warp>,
    /// The shared memory of each block, in words so that it is aligned.
    shared: Vec<Vec<u64>>,
}

/// A kernel that has started.
pub struct Grid {
    launch: Arc<Launch>,
    info: GridInfo,
    started_clusters: u64,
    /// The clusters that have started and not ended, in the order of their turns.
    resident: VecDeque<Cluster>,
    /// How many clusters to keep resident.
    target_residency: u64,
}

impl Grid {
    /// Prepares a launch to run. `device_exec` is the graph that it is part of, if kernels may launch that graph.
    pub fn new(launch: Arc<Launch>, device_exec: Option<ExecId>) -> Result<Grid, Fault> {
        let no_memory = |code| Fault::new(code, "the host has no memory for the launch");
        let info = GridInfo::new(&launch, device_exec).map_err(no_memory)?;
        if launch.function.kernel().uses_heap {
            launch.function.instance.context.ensure_heap().map_err(no_memory)?;
        }
        Ok(Grid { launch, info, started_clusters: 0, resident: VecDeque::new(), target_residency: 1 })
    }

    /// Returns what the kernel's threads have launched, in order.
    pub fn into_children(self) -> Vec<ChildLaunch> {
        self.info.children.into_inner().unwrap_or_default().launched
    }

    /// Runs the kernel for one time slice.
    pub fn advance(&mut self) -> Result<Progress, Fault> {
        self.run_slice(&space::read()).map_err(|fault| {
            Fault::new(fault.code, format!("{}, in kernel {:?}", fault.message, self.launch.function.kernel().name))
        })
    }

    fn run_slice(&mut self, space: &AddressSpace) -> Result<Progress, Fault> {
        let cluster_count = volume(self.launch.cluster_counts());
        let mut steps = 0;
        let mut seems_to_wait = false;
        let mut has_stored = false;
        let mut has_ended_cluster = false;
        // The storage of a cluster that has ended, for the next one to reuse.
        let mut spare = None;
        // How many clusters in a row have had all their threads asleep.
        let mut sleeping_clusters = 0;
        while steps < SLICE_STEPS {
            while self.started_clusters < cluster_count && (self.resident.len() as u64) < self.target_residency {
                let cluster = self.start_cluster(spare.take().unwrap_or_default())?;
                self.resident.push_back(cluster);
            }
            let Some(mut cluster) = self.resident.pop_front() else { return Ok(Progress::Done) };
            let activity = self.run_round(space, &mut cluster)?;
            steps += activity.steps;
            seems_to_wait |= activity.polls > 0;
            has_stored |= activity.has_stored;
            if cluster.warps.iter().all(|warp| warp.alive == 0) {
                spare = Some(cluster);
                has_ended_cluster = true;
                continue;
            }
            self.resident.push_back(cluster);
            sleeping_clusters = if activity.steps == 0 { sleeping_clusters + 1 } else { 0 };
            if sleeping_clusters >= self.resident.len() {
                seems_to_wait = true;
                break;
            }
        }
        if has_ended_cluster || !seems_to_wait {
            return Ok(Progress::Working);
        }
        // The resident clusters may be waiting for one that has not started.
        let fitting_clusters = self.launch.max_resident_blocks() / volume(self.launch.cluster_size());
        let max_residency = fitting_clusters.clamp(1, cluster_count);
        if self.target_residency < max_residency {
            self.target_residency = max_residency.min(self.target_residency * 2);
            return Ok(Progress::Working);
        }
        Ok(if has_stored { Progress::Working } else { Progress::Waiting })
    }

    /// Starts the next cluster in the storage of an old one, which is not cleared.
    fn start_cluster(&mut self, mut cluster: Cluster) -> Result<Cluster, Fault> {
        let launch = &self.launch;
        let kernel = launch.function.kernel();
        let blocks = volume(launch.cluster_size()) as usize;
        let warps_per_block = self.info.warps_per_block();
        // A real GPU gives shared memory in coarse steps too, and some libraries read a little past their end.
        let shared_bytes = (kernel.dynamic_shared_start + launch.dynamic_shared_bytes + 16).next_multiple_of(256);
        cluster.shared.resize_with(blocks, || vec![0; shared_bytes / 8]);
        cluster.warps.resize_with(blocks * warps_per_block, Warp::default);
        for block in cluster.warps.chunks_mut(warps_per_block) {
            for (index, warp) in block.iter_mut().enumerate() {
                let threads = (volume(launch.block) as usize - index * WARP_SIZE).min(WARP_SIZE);
                let mask = ALL_LANES >> (WARP_SIZE - threads);
                warp.start(&launch.function.instance.program, kernel.function, index, mask)?;
            }
        }
        cluster.index = self.started_clusters;
        self.started_clusters += 1;
        Ok(cluster)
    }

    /// Gives each warp of a cluster one turn, and opens the barriers at which all threads have arrived.
    fn run_round(&self, space: &AddressSpace, cluster: &mut Cluster) -> Result<Activity, Fault> {
        let function = &self.launch.function;
        let env = &mut Env {
            launch: &self.launch,
            program: &function.instance.program,
            constants: function.constants(),
            memory: Memory::new(space, function.instance.context.device, &self.info.arguments, &mut cluster.shared),
            grid: &self.info,
            cluster_index: cluster.index,
            activity: Activity::default(),
        };
        for (rank, block) in cluster.warps.chunks_mut(self.info.warps_per_block()).enumerate() {
            env.memory.block_rank = rank;
            for warp in block.iter_mut() {
                warp.take_turn(env)?;
            }
            env.activity.steps += open_block_barriers(env.program, block);
        }
        env.activity.steps += open_cluster_barrier(&mut cluster.warps);
        if env.activity.steps == 0 {
            break_deadlock(env, &mut cluster.warps)?;
        }
        Ok(env.activity)
    }
}

/// Deals with a cluster in which no thread could run. That is no deadlock if a thread is asleep.
fn break_deadlock(env: &mut Env, warps: &mut [Warp]) -> Result<(), Fault> {
    let waits = || warps.iter().flat_map(|warp| &warp.paths).map(|path| path.wait);
    if waits().any(|wait| matches!(wait, Wait::Until(_))) {
        return Ok(());
    }
    if !waits().any(|wait| wait == Wait::Collective) {
        // A real GPU would hang.
        return Err(Fault::new(CUDA_ERROR_LAUNCH_FAILED, "threads wait at barriers that can never open"));
    }
    for warp in warps {
        warp.force_collectives(env);
    }
    env.activity.steps += 1;
    Ok(())
}
