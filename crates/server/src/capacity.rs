//! The memory that a server has to share out, as it is stored for the next server.
//!
//! A server that adopts sessions cannot measure what is free, since they hold some of it. So it goes by the earlier
//! measurements. It must also keep the promises that the sessions have, so it may not offer less than there was.

use std::path::PathBuf;

use outboard_base::stored::{self, StoreError, Stored};
use outboard_base::units::show_bytes;
use serde::{Deserialize, Serialize};

use crate::state_dir::StateDir;

/// What a server found to be free, and what it offers of that.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Capacity {
    /// The GPUs, in the server's order.
    pub gpus: Vec<GpuCapacity>,
    /// The host's free memory.
    pub free_host_bytes: u64,
    /// The host memory for what is swapped out.
    pub swap_bytes: u64,
    /// Whether memory may spill to disk.
    pub can_spill: bool,
}

/// What a server has of one GPU.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuCapacity {
    /// The GPU's UUID.
    pub uuid: [u8; 16],
    /// The size of the card.
    pub total_bytes: u64,
    /// What the probe found to be free, if it could measure that.
    pub free_bytes: Option<u64>,
    /// How much of the card the pool may use.
    pub pool_bytes: u64,
}

impl Stored for Capacity {
    const FORMAT: u32 = 1;
}

fn path(state_dir: &StateDir) -> PathBuf {
    state_dir.path().join("capacity.json")
}

impl Capacity {
    /// Reads the latest server's capacity, if that was stored.
    pub fn load(state_dir: &StateDir) -> Result<Option<Capacity>, StoreError> {
        let capacity: Capacity = stored::load(&path(state_dir))?;
        Ok((!capacity.gpus.is_empty()).then_some(capacity))
    }

    /// Stores this server's capacity. A failure is only logged, as a server must start on a full disk.
    pub fn save(&self, state_dir: &StateDir) {
        if let Err(error) = state_dir.reserve().lend(|| stored::save_unsynced(&path(state_dir), self)) {
            log::warn!("{error}");
        }
    }

    /// Checks that this capacity can keep all promises that were made of the `earlier` one. The error says what lacks.
    pub fn check_covers(&self, earlier: &Capacity) -> Result<(), String> {
        let card = |gpu: &GpuCapacity| (gpu.uuid, gpu.total_bytes);
        if !self.gpus.iter().map(card).eq(earlier.gpus.iter().map(card)) {
            return Err("the GPUs are not the same as before".into());
        }
        for (index, (gpu, before)) in self.gpus.iter().zip(&earlier.gpus).enumerate() {
            if gpu.pool_bytes < before.pool_bytes {
                let before = show_bytes(before.pool_bytes);
                return Err(format!("--gpu-memory gives less of GPU {index} than the {before} from before"));
            }
        }
        if self.swap_bytes < earlier.swap_bytes {
            return Err(format!("--swap is less than the {} from before", show_bytes(earlier.swap_bytes)));
        }
        if earlier.can_spill && !self.can_spill {
            return Err("--spill is missing, and was given before".into());
        }
        Ok(())
    }
}
