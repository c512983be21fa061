//! The pinned buffers through which graphs copy pageable memory. Each lives while a graph or an instance holds it.

use std::sync::Arc;

use outboard_protocol::calls::{Side, Transfer};

use crate::callback::Callback;
use crate::host::Source;
use crate::order::Scope;
use crate::prelude::*;

/// A hold on one buffer.
#[derive(Clone)]
pub struct Buffer {
    /// The buffer, as one end of its copy.
    pub side: Side,
    address: Arc<u64>,
}

#[derive(Default)]
pub struct Buffers {
    /// By context and copy. Equal copies share a buffer: two that ran at once would race for their destination anyway.
    all: Map<(Id, Transfer), (&'static Context, Buffer)>,
    /// Whether a holder has gone since all were last looked at.
    pub may_be_unheld: bool,
}

impl Buffers {
    /// For a context that takes its host memory with it.
    pub fn forget_context(&mut self, context: &Context) {
        self.all.retain(|(owner, _), _| *owner != context.id);
    }
}

impl Client {
    /// The buffer for a copy between a device and the program's own memory.
    pub fn buffer_for(&mut self, context: &'static Context, copy: Transfer) -> Outcome<Buffer> {
        if let Some((_, buffer)) = self.graphs.buffers.all.get(&(context.id, copy)) {
            return Ok(buffer.clone());
        }
        self.free_unheld_graph_buffers()?;
        let address = match self.allocate_graph_buffer(context, copy) {
            Err(CUDA_ERROR_OUT_OF_MEMORY) if self.graphs.buffers.may_be_unheld => {
                self.synchronize(Scope::Session(context.session))?;
                self.allocate_graph_buffer(context, copy)?
            }
            allocated => allocated?,
        };
        let buffer = Buffer { side: Side::packed(address, copy.extent), address: Arc::new(address) };
        // Another thread may have made one while this one waited.
        let kept = self.graphs.buffers.all.entry((context.id, copy)).or_insert((context, buffer)).1.clone();
        if *kept.address != address {
            self.drop_region(address)?;
        }
        Ok(kept)
    }

    fn allocate_graph_buffer(&mut self, context: &'static Context, copy: Transfer) -> Outcome<u64> {
        let address = self.allocate_host_memory(context, Source::Allocated, copy.extent.iter().product(), 0)?;
        self.reach_address(context.session, address).inspect_err(|_| _ = self.drop_region(address))?;
        Ok(address)
    }

    /// Frees the buffers that nothing holds, on servers that have no work of ours: unpinning waits for the GPU.
    pub fn free_unheld_graph_buffers(&mut self) -> Outcome {
        if !self.graphs.buffers.may_be_unheld {
            return Ok(());
        }
        let sessions = process()?.sessions.iter();
        let idle = Vec::from_iter(sessions.map(|session| self.busy_in(Scope::Session(session)).is_empty()));
        if !idle.contains(&true) {
            return Ok(());
        }
        let buffers = &mut self.graphs.buffers;
        buffers.may_be_unheld = idle.contains(&false);
        let unheld = buffers
            .all
            .extract_if(|_, (context, buffer)| idle[context.session.number] && Arc::strong_count(&buffer.address) == 1);
        for ((_, copy), (_, buffer)) in Vec::from_iter(unheld) {
            Callback::forget_copy(Transfer { to: buffer.side, ..copy });
            Callback::forget_copy(Transfer { from: buffer.side, ..copy });
            self.drop_region(*buffer.address)?;
        }
        Ok(())
    }
}
