//! The pinned buffers through which graphs copy pageable memory. Each lives while a graph or an instance holds it.

use std::sync::Arc;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{ContextId, Side, Transfer, TypedId};

use crate::errors::Outcome;
use crate::hostmem::callbacks::Callback;
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::regions::RegionSource;
use crate::hostmem::{exposure, pinning};
use crate::process::connected::process;
use crate::process::context::Context;
use crate::queue::stream_ref::Scope;
use crate::queue::waits;
use crate::sys::rows::Rows;

/// A hold on one buffer.
#[derive(Clone)]
pub struct GraphBuffer {
    /// The buffer, as one side of its copy.
    pub rows: Rows,
    /// The buffer's address. Its count of references is the number of holds.
    address: Arc<u64>,
}

/// All such buffers.
#[derive(Default)]
pub struct GraphBuffers {
    /// By context and copy. Equal copies share a buffer: two that ran at once would race for their destination anyway.
    all: Map<(ContextId, Transfer), GraphBuffer>,
    /// Whether a hold has been dropped since all buffers were last looked at.
    pub may_be_unheld: bool,
}

/// The client's lock, held, with access to the [`GraphBuffers`].
pub trait HasGraphBuffers: HasHostMemory {
    /// Returns the buffers.
    fn graph_buffers(&mut self) -> &mut GraphBuffers;
}

impl GraphBuffers {
    /// Forgets the buffers of a context that is about to free all its host memory.
    pub fn forget_context(&mut self, context: ContextId) {
        self.all.retain(|(owner, _), _| *owner != context);
    }
}

/// Returns the buffer for a copy between a device and the program's own memory.
pub fn for_copy(lock: &mut impl HasGraphBuffers, context: &'static Context, copy: Transfer) -> Outcome<GraphBuffer> {
    if let Some(buffer) = lock.graph_buffers().all.get(&(context.id, copy)) {
        return Ok(buffer.clone());
    }
    free_unheld(lock)?;
    let buffer = match allocate(lock, context, copy.extent) {
        Err(CUDA_ERROR_OUT_OF_MEMORY) if lock.graph_buffers().may_be_unheld => {
            waits::wait_for_scope(lock, Scope::Session(context.session))?;
            free_unheld(lock)?;
            allocate(lock, context, copy.extent)?
        }
        allocated => allocated?,
    };
    let address = *buffer.address;
    // Another thread may have made a buffer while this one waited.
    let kept = lock.graph_buffers().all.entry((context.id, copy)).or_insert(buffer).clone();
    if *kept.address != address {
        pinning::free(lock, address)?;
    }
    Ok(kept)
}

fn allocate(lock: &mut impl HasHostMemory, context: &'static Context, extent: [u64; 3]) -> Outcome<GraphBuffer> {
    let address = pinning::allocate(lock, context, RegionSource::Allocated, extent.iter().product(), 0)?;
    if let Err(error) = exposure::expose(lock, context.session, address) {
        let _ = pinning::free(lock, address);
        return Err(error);
    }
    let region = lock.host().regions.at(address).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let rows = Rows::in_pages(&region.pages, Side::packed(address, extent), extent)?;
    Ok(GraphBuffer { rows, address: Arc::new(address) })
}

/// Frees the buffers that nothing holds, in sessions that have no unfinished work. Unpinning waits for the GPU.
pub fn free_unheld(lock: &mut impl HasGraphBuffers) -> Outcome {
    if !lock.graph_buffers().may_be_unheld {
        return Ok(());
    }
    let sessions = process()?.sessions.iter();
    let is_idle = Vec::from_iter(sessions.map(|session| lock.queue().find_busy(Scope::Session(session)).is_empty()));
    if !is_idle.contains(&true) {
        return Ok(());
    }
    let buffers = lock.graph_buffers();
    buffers.may_be_unheld = is_idle.contains(&false);
    let unheld = buffers
        .all
        .extract_if(|(context, _), buffer| is_idle[context.session()] && Arc::strong_count(&buffer.address) == 1);
    for ((_, copy), buffer) in Vec::from_iter(unheld) {
        Callback::forget_copy(Transfer { to: buffer.rows.side(), ..copy });
        Callback::forget_copy(Transfer { from: buffer.rows.side(), ..copy });
        pinning::free(lock, *buffer.address)?;
    }
    Ok(())
}
