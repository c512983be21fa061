//! [`Env`]: all that a running warp sees beyond its own registers, including the special registers.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::{Instant, SystemTime};

use super::Launch;
use super::device_runtime::Children;
use super::launch::{coordinates, volume};
use super::memory::Memory;
use crate::device::{CLOCK_KHZ, MULTIPROCESSORS};
use crate::handle::ExecId;
use crate::program::{Program, Row, Special, WARP_SIZE};
use crate::space::Allocation;

/// What all blocks of a running kernel share.
pub struct GridInfo {
    /// The launch's number in this process.
    id: u64,
    /// For each warp of a block, each lane's thread coordinates.
    thread_coordinates: Vec<[Row; 3]>,
    /// The memory in which cooperative groups keep the barrier of a cooperative launch.
    workspace: Option<Allocation>,
    /// The graph that the launch is part of, if kernels may launch that graph.
    device_exec: Option<ExecId>,
    /// The kernel's arguments, as the memory of the `.param` space.
    pub arguments: Vec<AtomicU64>,
    /// What the kernel's threads are launching.
    pub children: Mutex<Children>,
}

impl GridInfo {
    /// Prepares for a launch. The caller must not hold the address space's lock.
    pub fn new(launch: &Launch, device_exec: Option<ExecId>) -> crate::Result<GridInfo> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let workspace = if launch.is_cooperative { Some(Allocation::new(256)?) } else { None };
        let mut thread_coordinates = Vec::new();
        for first_thread in (0..volume(launch.block)).step_by(WARP_SIZE) {
            let along =
                |axis: usize| std::array::from_fn(|lane| coordinates(first_thread + lane as u64, launch.block)[axis]);
            thread_coordinates.push([along(0), along(1), along(2)]);
        }
        Ok(GridInfo {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            thread_coordinates,
            workspace,
            device_exec,
            arguments: launch.arguments.iter().copied().map(AtomicU64::new).collect(),
            children: Mutex::default(),
        })
    }

    /// Returns the number of warps in each block.
    pub fn warps_per_block(&self) -> usize {
        self.thread_coordinates.len()
    }
}

/// What a cluster's warps have done, from which the grid judges whether they are only waiting.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    /// The number of instructions executed and barriers opened.
    pub steps: usize,
    /// The number of instructions by which a thread may be waiting: ordered loads, atomics, fences, clocks and sleeps.
    pub polls: u64,
    /// Whether memory that another thread can see may have changed.
    pub has_stored: bool,
}

/// The surroundings of a warp during its turn.
pub struct Env<'a> {
    /// The launch.
    pub launch: &'a Launch,
    /// The code.
    pub program: &'a Program,
    /// The value of each of the program's constants.
    pub constants: &'a [Row],
    /// The memory that the warp's block can reach.
    pub memory: Memory<'a>,
    /// What all blocks share.
    pub grid: &'a GridInfo,
    /// The number of the warp's cluster in the grid.
    pub cluster_index: u64,
    /// What the cluster's warps have done in this round.
    pub activity: Activity,
}

impl Env<'_> {
    fn cluster_coordinates(&self) -> [u64; 3] {
        coordinates(self.cluster_index, self.launch.cluster_counts())
    }

    fn coordinates_in_cluster(&self) -> [u64; 3] {
        coordinates(self.memory.block_rank as u64, self.launch.cluster_size())
    }

    /// Returns the running block's coordinates in the grid.
    pub fn block_coordinates(&self) -> [u64; 3] {
        let size = self.launch.cluster_size();
        let cluster = self.cluster_coordinates();
        let within = self.coordinates_in_cluster();
        std::array::from_fn(|axis| cluster[axis] * u64::from(size[axis]) + within[axis])
    }

    /// Returns a thread's coordinates in its block.
    pub fn thread_coordinates(&self, warp: usize, lane: usize) -> [u64; 3] {
        self.grid.thread_coordinates[warp].each_ref().map(|axis| axis[lane])
    }

    /// Reads a special register, for a warp in which the lanes of `active_mask` execute the read.
    pub fn read_special(&mut self, which: Special, warp: usize, active_mask: u32) -> Row {
        static CLOCK_START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let launch = self.launch;
        let value = match which {
            Special::Thread(axis) => return self.grid.thread_coordinates[warp][axis],
            Special::Lane => return std::array::from_fn(|lane| lane as u64),
            Special::LaneMask { below, own, above } => {
                let [below, own, above] = [below, own, above].map(u64::from);
                return std::array::from_fn(|lane| {
                    below * ((1 << lane) - 1) + own * (1 << lane) + above * (!1 << lane)
                });
            }
            Special::BlockSize(axis) => launch.block[axis].into(),
            Special::Block(axis) => self.block_coordinates()[axis],
            Special::GridSize(axis) => launch.grid[axis].into(),
            Special::Cluster(axis) => self.cluster_coordinates()[axis],
            Special::ClusterCount(axis) => launch.cluster_counts()[axis].into(),
            Special::BlockInCluster(axis) => self.coordinates_in_cluster()[axis],
            Special::ClusterSize(axis) => launch.cluster_size()[axis].into(),
            Special::ClusterRank => self.memory.block_rank as u64,
            Special::ClusterBlocks => volume(launch.cluster_size()),
            Special::IsExplicitCluster => launch.cluster.is_some().into(),
            Special::Warp => warp as u64,
            Special::Multiprocessor => self.cluster_index % u64::from(MULTIPROCESSORS),
            Special::ActiveMask => active_mask.into(),
            Special::Clock { shift } => {
                self.activity.polls += 1;
                let cycles = CLOCK_START.elapsed().as_nanos() * u128::from(CLOCK_KHZ) / 1_000_000;
                cycles as u64 >> shift
            }
            Special::Timer { shift } => {
                self.activity.polls += 1;
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64 >> shift
            }
            Special::Workspace { shift } => self.grid.workspace.as_ref().map_or(0, Allocation::address) >> shift,
            Special::GridId => self.grid.id,
            Special::CurrentGraph => self.grid.device_exec.map_or(0, u64::from),
            Special::DynamicSharedBytes => launch.dynamic_shared_bytes as u64,
            Special::TotalSharedBytes => launch.shared_bytes() as u64,
        };
        [value; WARP_SIZE]
    }
}
