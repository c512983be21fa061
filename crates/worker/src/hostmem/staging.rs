//! The staging pools of all contexts, which grow with the copies under way and shrink when the GPU is idle.

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::ContextId;

use super::budget::Budget;
use crate::driver::{CudaResult, Driver, StagingPool, StagingSlot, trim_heap};
use crate::objects::Contexts;

/// A context may always have one block for each size of slot, so that a tenant at its limit can still copy.
const UNCOUNTED_BLOCKS: usize = StagingPool::CLASSES;

/// Returns the part of a pool that counts against the tenant's limit on host memory.
fn counted_bytes(pool: &StagingPool) -> u64 {
    (pool.block_count().saturating_sub(UNCOUNTED_BLOCKS) * StagingPool::BLOCK_BYTES) as u64
}

/// Whether freeing a block of a pool would lower what the tenant holds.
fn has_spare_block(pool: &StagingPool) -> bool {
    counted_bytes(pool) > 0 && pool.has_unused_block()
}

/// One staging pool for each context.
pub struct Staging {
    driver: &'static Driver,
    pools: Map<ContextId, StagingPool>,
}

impl Staging {
    /// Starts with no pools.
    pub fn new(driver: &'static Driver) -> Staging {
        Staging { driver, pools: Map::default() }
    }

    /// Gives a new context an empty pool.
    pub fn add_context(&mut self, context: ContextId) {
        self.pools.insert(context, StagingPool::new());
    }

    /// Frees the pool of a context that is about to be destroyed.
    pub fn remove_context(&mut self, context: ContextId, budget: &mut Budget) {
        if let Some(pool) = self.pools.remove(&context) {
            pool.free(self.driver);
        }
        self.update(budget);
    }

    /// Returns a context's pool.
    pub fn pool(&self, context: ContextId) -> CudaResult<&StagingPool> {
        self.pools.get(&context).ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }

    /// Returns a context's pool, to fill a slot or to give one back.
    pub fn pool_mut(&mut self, context: ContextId) -> CudaResult<&mut StagingPool> {
        self.pools.get_mut(&context).ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }

    /// Takes a slot from a context's pool. If the pool has to grow, that context becomes current.
    pub fn take(
        &mut self,
        context: ContextId,
        len_bytes: usize,
        contexts: &mut Contexts,
        budget: &mut Budget,
    ) -> CudaResult<StagingSlot> {
        let driver = self.driver;
        let pool = self.pool_mut(context)?;
        if let Some(slot) = pool.take(len_bytes)? {
            return Ok(slot);
        }
        contexts.enter(context)?;
        pool.grow(driver, len_bytes)?;
        let slot = pool.take(len_bytes)?;
        self.update(budget);
        slot.ok_or(CUDA_ERROR_OUT_OF_MEMORY)
    }

    /// Whether [`Staging::free_spare`] would free anything.
    pub fn has_spare(&self) -> bool {
        self.pools.values().any(has_spare_block)
    }

    /// Frees the blocks that count and are not in use. The GPU must be idle, since freeing pinned memory waits for it.
    pub fn free_spare(&mut self, contexts: &mut Contexts, budget: &mut Budget) {
        for (context, pool) in &mut self.pools {
            if contexts.enter(*context).is_err() {
                continue;
            }
            while has_spare_block(pool) {
                pool.free_unused_block(self.driver);
            }
        }
        // Uploads that found no staging have waited on the heap.
        trim_heap();
        self.update(budget);
    }

    fn update(&self, budget: &mut Budget) {
        budget.set_staging(self.pools.values().map(counted_bytes).sum());
    }
}
