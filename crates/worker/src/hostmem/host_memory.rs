//! The part of the worker that owns the session's host memory, and pays for it from one budget.

use std::os::fd::OwnedFd;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, MemoryRef, Transfer};

use super::budget::Budget;
use super::mirrors::{GpuActivity, Mirrors};
use super::staging::Staging;
use crate::connection::{ClientLink, ServerChannel};
use crate::driver::{AddressSpace, CheckedCopy, CudaResult, Driver, StagingSlot};
use crate::objects::Contexts;

/// A session's host memory.
pub struct HostMemory {
    /// The addresses that the client has too, and the program's pinned memory among them.
    pub space: AddressSpace,
    /// The memory that is kept in step with the client's.
    pub mirrors: Mirrors,
    /// The pinned buffers through which uploads and downloads pass.
    pub staging: Staging,
    budget: Budget,
}

impl HostMemory {
    /// Starts with no memory. `shared_file` holds the client's own pages, if the client is on this host.
    pub fn new(driver: &'static Driver, server: ServerChannel, shared_file: Option<OwnedFd>) -> HostMemory {
        HostMemory {
            space: AddressSpace::new(shared_file),
            mirrors: Mirrors::default(),
            staging: Staging::new(driver),
            budget: Budget::new(server),
        }
    }

    /// Has the server agree to `bytes` more of host memory for the program, or else tells the user which limit applies.
    pub fn charge(
        &mut self,
        bytes: u64,
        gpu: GpuActivity,
        contexts: &mut Contexts,
        client: &mut ClientLink,
    ) -> CudaResult {
        let mut charged = self.budget.charge(bytes);
        if charged.is_err() && self.staging.has_spare() && gpu == GpuActivity::Idle {
            let callers_context = contexts.current();
            self.free_spare_staging(contexts);
            if let Some(context) = callers_context {
                contexts.enter(context)?;
            }
            charged = self.budget.charge(bytes);
        }
        if let Err(refusal) = charged {
            client.explain_refusal(refusal);
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        Ok(())
    }

    /// Undoes [`HostMemory::charge`].
    pub fn refund(&mut self, bytes: u64) {
        self.budget.refund(bytes);
    }

    /// Takes a staging slot of a context. If the staging has to grow, that context becomes current.
    pub fn take_slot(
        &mut self,
        context: ContextId,
        len_bytes: usize,
        contexts: &mut Contexts,
    ) -> CudaResult<StagingSlot> {
        self.staging.take(context, len_bytes, contexts, &mut self.budget)
    }

    /// Whether the server has refused more staging, so that copies should make do with little.
    pub fn is_staging_over_limit(&self) -> bool {
        self.budget.is_staging_over_limit()
    }

    /// Frees the staging that is not in use. The GPU must be idle.
    pub fn free_spare_staging(&mut self, contexts: &mut Contexts) {
        self.staging.free_spare(contexts, &mut self.budget);
    }

    /// Frees the staging of a context that is about to be destroyed.
    pub fn free_staging_of(&mut self, context: ContextId) {
        self.staging.remove_context(context, &mut self.budget);
    }

    /// Checks a copy between memory of the program.
    ///
    /// A copy within host memory is refused, as the driver would block this thread for it. The client makes those.
    pub fn check_copy(&self, transfer: &Transfer) -> CudaResult<CheckedCopy> {
        if let (MemoryRef::Host(_), MemoryRef::Host(_)) = (transfer.from.base, transfer.to.base) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let from = self.space.check_side(transfer.from, transfer.extent)?;
        let to = self.space.check_side(transfer.to, transfer.extent)?;
        CheckedCopy::new(from, to)
    }
}
