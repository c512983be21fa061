//! Cutting a job's GPUs into groups. A task gets all the GPUs of one group.

use anyhow::{Result, ensure};
use outboard_link::Address;

use crate::gpus::ChosenGpu;
use crate::records::Gpu;

/// The GPUs that one task gets, in the order in which it numbers them. There is at least one.
pub struct GpuGroup {
    gpus: Vec<ChosenGpu>,
}

impl GpuGroup {
    fn new(mut gpus: Vec<ChosenGpu>) -> GpuGroup {
        gpus.sort_by_key(|chosen| (chosen.gpu.server.clone(), chosen.gpu.index));
        GpuGroup { gpus }
    }

    /// Makes a group of each GPU by itself.
    pub fn singles(gpus: &[ChosenGpu]) -> Vec<GpuGroup> {
        gpus.iter().map(|gpu| GpuGroup::new(vec![gpu.clone()])).collect()
    }

    /// Cuts `gpus`, which have the best first, into groups of `size`. The GPUs that fill no group are left out.
    ///
    /// A group spans servers only if no server has a whole one, as only the GPUs of one server can reach each other's
    /// memory.
    pub fn cut(gpus: &[ChosenGpu], size: usize) -> Result<Vec<GpuGroup>> {
        ensure!(
            size <= gpus.len(),
            "each task is to get {size} GPUs, but the job has only {}; lower --gpus-per-task, or use more of the pool",
            gpus.len()
        );
        let mut groups = Vec::new();
        let mut ungrouped: Vec<ChosenGpu> = Vec::new();
        for gpu in gpus {
            ungrouped.push(gpu.clone());
            if ungrouped.iter().filter(|other| other.address == gpu.address).count() == size {
                groups.push(GpuGroup::new(ungrouped.extract_if(.., |other| other.address == gpu.address).collect()));
            }
        }
        if groups.is_empty() {
            groups.extend(gpus.chunks_exact(size).map(|gpus| GpuGroup::new(gpus.into())));
        }
        Ok(groups)
    }

    /// Returns the group's GPUs.
    pub fn gpus(&self) -> &[ChosenGpu] {
        &self.gpus
    }

    /// Returns the group's GPUs as the records name them.
    pub(crate) fn records(&self) -> Vec<Gpu> {
        self.gpus.iter().map(|chosen| chosen.gpu.clone()).collect()
    }

    /// Returns the servers of the group's GPUs, each once.
    pub(crate) fn servers(&self) -> Vec<Address> {
        let mut servers: Vec<Address> = self.gpus.iter().map(|gpu| gpu.address.clone()).collect();
        servers.dedup();
        servers
    }

    /// Returns whether one of the group's GPUs is on `server`.
    pub(crate) fn uses(&self, server: &Address) -> bool {
        self.gpus.iter().any(|gpu| gpu.address == *server)
    }
}
