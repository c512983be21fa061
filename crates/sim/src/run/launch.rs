//! [`Launch`]: the description of a kernel launch, and the sizes that follow from it.

use std::sync::Arc;

use crate::code::Function;
use crate::device::{self, MULTIPROCESSORS};
use crate::handle::DeviceNodeId;

/// A launch that has been checked.
#[derive(Clone)]
pub struct Launch {
    /// The kernel.
    pub function: Arc<Function>,
    /// The size of the grid, in blocks.
    pub grid: [u32; 3],
    /// The size of each block, in threads.
    pub block: [u32; 3],
    /// The size of each cluster in blocks, if the launch or the kernel asks for clusters.
    pub cluster: Option<[u32; 3]>,
    /// The size of each block's dynamic shared memory.
    pub dynamic_shared_bytes: usize,
    /// Whether the blocks may wait for each other.
    pub is_cooperative: bool,
    /// The id by which kernels may update the launch, if it is such a node of a graph.
    pub device_node: Option<DeviceNodeId>,
    /// The bytes of the kernel's arguments, in words so that they are aligned.
    pub arguments: Vec<u64>,
}

/// Returns the number of points in a box.
pub fn volume(size: [u32; 3]) -> u64 {
    size.into_iter().map(u64::from).product()
}

/// Returns the coordinates of the point that has an index in a box. The x axis counts fastest.
pub fn coordinates(index: u64, size: [u32; 3]) -> [u64; 3] {
    let [width, height, _] = size.map(u64::from);
    [index % width, index / width % height, index / width / height]
}

impl Launch {
    /// Describes a launch that has no attributes.
    pub fn new(
        function: Arc<Function>,
        grid: [u32; 3],
        block: [u32; 3],
        dynamic_shared_bytes: usize,
        arguments: Vec<u64>,
    ) -> Launch {
        Launch {
            function,
            grid,
            block,
            cluster: None,
            dynamic_shared_bytes,
            is_cooperative: false,
            device_node: None,
            arguments,
        }
    }

    /// Returns the size of each cluster, in blocks. With no clusters, each block counts as one.
    pub fn cluster_size(&self) -> [u32; 3] {
        self.cluster.unwrap_or([1; 3])
    }

    /// Returns the size of the grid, in clusters.
    pub fn cluster_counts(&self) -> [u32; 3] {
        std::array::from_fn(|axis| self.grid[axis] / self.cluster_size()[axis])
    }

    /// Returns the number of blocks in the grid.
    pub fn block_count(&self) -> u64 {
        volume(self.grid)
    }

    /// Returns the size of each block's static and dynamic shared memory together.
    pub fn shared_bytes(&self) -> usize {
        self.function.kernel().shared_bytes + self.dynamic_shared_bytes
    }

    /// Returns how many of the blocks the device holds at once.
    pub fn max_resident_blocks(&self) -> u64 {
        let per_multiprocessor = device::blocks_per_multiprocessor(volume(self.block) as u32, self.shared_bytes());
        (per_multiprocessor * MULTIPROCESSORS).into()
    }
}
