//! A running kernel. Its blocks start in order, a cluster at a time; with no clusters, each block is one.
//!
//! One cluster runs to its end before the next starts, which keeps the working set small. More are let in only
//! while those inside seem to wait, and never more than would fit on the device.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Instant, SystemTime};

use outboard_abi::cuda::*;

use super::collective::{open_barriers, open_cluster_barrier};
use super::memory::Memory;
use super::nested::{Child, Children};
use super::warp::{Wait, Warp};
use super::{Fault, Progress};
use crate::code::Function;
use crate::device::{self, CLOCK_KHZ, MULTIPROCESSORS};
use crate::lock;
use crate::program::*;
use crate::space::{self, Allocation, Space};
use crate::state::Handle;

/// How many instructions of warps a kernel runs before other work gets a turn.
const SLICE: usize = 8192;

/// A checked launch.
#[derive(Clone)]
pub struct Launch {
    pub function: Arc<Function>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: Option<[u32; 3]>,
    pub dynamic_shared_bytes: usize,
    pub cooperative: bool,
    /// The handle by which kernels may update it.
    pub updatable: Option<Handle>,
    /// Words keep them aligned.
    pub params: Vec<u64>,
}

fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).product()
}

fn coordinates(index: u64, size: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y]
}

impl Launch {
    /// With no attributes.
    pub fn plain(
        function: Arc<Function>,
        grid: [u32; 3],
        block: [u32; 3],
        dynamic_shared_bytes: usize,
        params: Vec<u64>,
    ) -> Launch {
        Launch {
            function,
            grid,
            block,
            cluster: None,
            dynamic_shared_bytes,
            cooperative: false,
            updatable: None,
            params,
        }
    }

    fn cluster_size(&self) -> [u32; 3] {
        self.cluster.unwrap_or([1; 3])
    }

    fn clusters(&self) -> [u32; 3] {
        std::array::from_fn(|axis| self.grid[axis] / self.cluster_size()[axis])
    }

    /// How many blocks the device holds at once.
    pub fn capacity(&self) -> u64 {
        let shared_bytes = self.function.kernel().shared_bytes + self.dynamic_shared_bytes;
        (device::blocks_per_multiprocessor(volume(self.block) as u32, shared_bytes) * MULTIPROCESSORS).into()
    }

    pub fn blocks(&self) -> u64 {
        volume(self.grid)
    }
}

#[derive(Default)]
struct Cluster {
    index: u64,
    /// Block after block.
    warps: Vec<Warp>,
    shared: Vec<Vec<u64>>,
}

/// What a warp sees while it runs, and what it reports.
pub struct Env<'a> {
    pub launch: &'a Launch,
    pub program: &'a Program,
    pub constants: &'a [Row],
    pub memory: Memory<'a>,
    fixed: &'a Fixed,
    cluster: u64,
    pub steps: usize,
    /// Counts instructions by which a thread may be waiting.
    pub polls: u64,
    /// Whether memory that another thread can see may have changed.
    pub changed: bool,
}

/// What stays the same while a kernel runs.
struct Fixed {
    id: u64,
    /// Each warp's thread coordinates.
    threads: Vec<[Row; 3]>,
    /// Holds the barrier of a cooperative launch.
    workspace: Option<Allocation>,
    /// The instance that it is part of, if kernels can launch that.
    graph: Handle,
    children: Mutex<Children>,
}

pub struct Grid {
    launch: Arc<Launch>,
    fixed: Fixed,
    started: u64,
    resident: VecDeque<Cluster>,
    /// How many clusters to keep resident.
    width: u64,
}

impl Grid {
    pub fn new(launch: Arc<Launch>, graph: Handle) -> Result<Grid, Fault> {
        static LAUNCHES: AtomicU64 = AtomicU64::new(1);
        let no_memory = |code| Fault(code, "the host has no memory for the launch".into());
        let workspace = launch.cooperative.then(|| Allocation::new(256)).transpose().map_err(no_memory)?;
        if launch.function.kernel().uses_heap {
            launch.function.instance.context.create_heap().map_err(no_memory)?;
        }
        let thread = |warp: u64, lane: usize| coordinates(warp * WARP_SIZE as u64 + lane as u64, launch.block);
        let warp = |warp| std::array::from_fn(|axis| std::array::from_fn(|lane| thread(warp, lane)[axis]));
        let threads = (0..volume(launch.block).div_ceil(WARP_SIZE as u64)).map(warp).collect();
        let fixed = Fixed {
            id: LAUNCHES.fetch_add(1, Ordering::Relaxed),
            threads,
            workspace,
            graph,
            children: Mutex::default(),
        };
        Ok(Grid { launch, fixed, started: 0, resident: VecDeque::new(), width: 1 })
    }

    pub fn into_children(self) -> Vec<(Child, bool)> {
        std::mem::take(&mut lock(&self.fixed.children).launched)
    }

    pub fn advance(&mut self) -> Result<Progress, Fault> {
        self.slice(&space::read()).map_err(|Fault(code, what)| {
            Fault(code, format!("{what}, in kernel {:?}", self.launch.function.kernel().name))
        })
    }

    fn slice(&mut self, space: &Space) -> Result<Progress, Fault> {
        let total = volume(self.launch.clusters());
        let (mut steps, mut polled, mut changed, mut finished) = (0, false, false, false);
        let (mut spare, mut asleep) = (None, 0);
        while steps < SLICE {
            while self.started < total && (self.resident.len() as u64) < self.width {
                let cluster = self.start(spare.take().unwrap_or_default())?;
                self.resident.push_back(cluster);
            }
            let Some(mut cluster) = self.resident.pop_front() else { return Ok(Progress::Done) };
            let round = self.round(space, &mut cluster)?;
            (steps, polled, changed) = (steps + round.steps, polled | round.polled, changed | round.changed);
            if cluster.warps.iter().all(|warp| warp.alive == 0) {
                (spare, finished) = (Some(cluster), true);
                continue;
            }
            self.resident.push_back(cluster);
            asleep = if round.steps == 0 { asleep + 1 } else { 0 };
            if asleep >= self.resident.len() {
                polled = true;
                break;
            }
        }
        let limit = (self.launch.capacity() / volume(self.launch.cluster_size())).clamp(1, total);
        if polled && !finished && self.width < limit {
            self.width = (self.width * 2).min(limit);
            return Ok(Progress::Working);
        }
        Ok(if polled && !changed && !finished { Progress::Waiting } else { Progress::Working })
    }

    /// Starts the next cluster, in the storage of an old one.
    fn start(&mut self, mut cluster: Cluster) -> Result<Cluster, Fault> {
        let (launch, warps_per_block) = (&self.launch, self.fixed.threads.len());
        let (kernel, blocks) = (launch.function.kernel(), volume(launch.cluster_size()) as usize);
        // A real card gives shared memory in coarse steps too, and some libraries read a little past their end.
        let shared_bytes = (kernel.dynamic_start + launch.dynamic_shared_bytes + 16).next_multiple_of(256);
        cluster.shared.resize_with(blocks, || vec![0; shared_bytes / 8]);
        cluster.warps.resize_with(blocks * warps_per_block, Warp::default);
        for (warp, index) in cluster.warps.iter_mut().zip((0..warps_per_block).cycle()) {
            let threads = (volume(launch.block) as usize - index * WARP_SIZE).min(WARP_SIZE);
            warp.start(&launch.function.instance.program, kernel.function, index, u32::MAX >> (WARP_SIZE - threads))?;
        }
        cluster.index = self.started;
        self.started += 1;
        Ok(cluster)
    }

    /// Gives each warp of a cluster one turn.
    fn round(&self, space: &Space, cluster: &mut Cluster) -> Result<Round, Fault> {
        let function = &self.launch.function;
        let env = &mut Env {
            launch: &self.launch,
            program: &function.instance.program,
            constants: function.constants(),
            memory: Memory::new(space, function.instance.context.device, &self.launch.params, &mut cluster.shared),
            fixed: &self.fixed,
            cluster: cluster.index,
            steps: 0,
            polls: 0,
            changed: false,
        };
        for (rank, block) in cluster.warps.chunks_mut(self.fixed.threads.len()).enumerate() {
            env.memory.rank = rank;
            block.iter_mut().try_for_each(|warp| warp.take_turn(env))?;
            env.steps += usize::from(open_barriers(env.program, block));
        }
        env.steps += usize::from(open_cluster_barrier(&mut cluster.warps));
        let waits = || cluster.warps.iter().flat_map(|warp| &warp.paths).map(|path| path.wait);
        if env.steps == 0 && !waits().any(|wait| matches!(wait, Wait::Until(_))) {
            if !waits().any(|wait| wait == Wait::Collective) {
                // A real card would hang.
                return Err(Fault(CUDA_ERROR_LAUNCH_FAILED, "threads wait at barriers that can never open".into()));
            }
            cluster.warps.iter_mut().for_each(|warp| warp.meet(env, true));
            env.steps += 1;
        }
        Ok(Round { steps: env.steps, polled: env.polls > 0, changed: env.changed })
    }
}

struct Round {
    steps: usize,
    polled: bool,
    changed: bool,
}

impl Env<'_> {
    pub fn children(&self) -> MutexGuard<'_, Children> {
        lock(&self.fixed.children)
    }

    pub fn block(&self) -> [u64; 3] {
        let size = self.launch.cluster_size();
        let (cluster, within) =
            (coordinates(self.cluster, self.launch.clusters()), coordinates(self.memory.rank as u64, size));
        std::array::from_fn(|axis| cluster[axis] * u64::from(size[axis]) + within[axis])
    }

    pub fn thread(&self, warp: usize, lane: usize) -> [u64; 3] {
        self.fixed.threads[warp].each_ref().map(|axis| axis[lane])
    }

    pub fn special(&mut self, which: Special, warp: usize, active: u32) -> Row {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let launch = self.launch;
        self.polls += u64::from(matches!(which, Special::Clock(_) | Special::Timer(_)));
        let value = match which {
            Special::Thread(axis) => return self.fixed.threads[warp][axis],
            Special::Lane => return std::array::from_fn(|lane| lane as u64),
            Special::LaneMask(wanted) => {
                let [below, own, above] = wanted.map(u64::from);
                return std::array::from_fn(|lane| below * ((1 << lane) - 1) + (own << lane) + above * (!1 << lane));
            }
            Special::BlockSize(axis) => launch.block[axis].into(),
            Special::Block(axis) => self.block()[axis],
            Special::GridSize(axis) => launch.grid[axis].into(),
            Special::Cluster(axis) => coordinates(self.cluster, launch.clusters())[axis],
            Special::Clusters(axis) => launch.clusters()[axis].into(),
            Special::BlockInCluster(axis) => coordinates(self.memory.rank as u64, launch.cluster_size())[axis],
            Special::ClusterSize(axis) => launch.cluster_size()[axis].into(),
            Special::ClusterRank => self.memory.rank as u64,
            Special::ClusterBlocks => volume(launch.cluster_size()),
            Special::IsExplicitCluster => launch.cluster.is_some().into(),
            Special::Warp => warp as u64,
            Special::Multiprocessor => self.cluster % u64::from(MULTIPROCESSORS),
            Special::ActiveMask => active.into(),
            Special::Clock(shift) => (START.elapsed().as_nanos() * u128::from(CLOCK_KHZ) / 1_000_000) as u64 >> shift,
            Special::Timer(shift) => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64 >> shift,
            Special::Workspace(shift) => self.fixed.workspace.as_ref().map_or(0, Allocation::address) >> shift,
            Special::GridId => self.fixed.id,
            Special::Graph => self.fixed.graph as u64,
            Special::DynamicShared => launch.dynamic_shared_bytes as u64,
            Special::TotalShared => (launch.function.kernel().shared_bytes + launch.dynamic_shared_bytes) as u64,
        };
        [value; WARP_SIZE]
    }
}
