//! The client's parts, and the one lock that guards them.

use std::ops::{Deref, DerefMut};

use outboard_abi::cuda::*;
use parking_lot::{Mutex, MutexGuard};

use crate::errors::Outcome;
use crate::hostmem::bounce::{BounceBuffers, HasBounceBuffers};
use crate::hostmem::graph_buffers::{GraphBuffers, HasGraphBuffers};
use crate::hostmem::mirrors::{HasHostMemory, HostMemory};
use crate::hostmem::peer_copy::{HasPeerCopies, PeerCopies};
use crate::memory::allocations::{Allocations, HasAllocations};
use crate::memory::credit::{Credits, HasCredits};
use crate::memory::deferred::{DeferredCleanups, HasDeferredCleanups};
use crate::memory::graph_holdings::{GraphHoldings, HasGraphHoldings};
use crate::memory::graph_pages::{GraphPages, HasGraphPages};
use crate::memory::heap::{HasHeaps, Heaps};
use crate::memory::host_pools::{HasHostPools, HostPools};
use crate::memory::mappings::{HasMappings, Mappings};
use crate::memory::pools::{HasPools, Pools};
use crate::objects::arrays::{Arrays, HasArrays};
use crate::objects::captures::{Captures, HasCaptures};
use crate::objects::code::code_table::{CodeTable, HasCode};
use crate::objects::contexts::{Contexts, HasContexts};
use crate::objects::events::{Events, HasEvents};
use crate::objects::graphs::Graphs;
use crate::objects::handle_limit::CountsHandles;
use crate::objects::streams::{HasStreams, Streams};
use crate::objects::textures::Textures;
use crate::process::connected::process;
use crate::queue::answers::{Answers, HasAnswers};
use crate::queue::send::{HasQueue, Queue};
use crate::status;
use crate::sys::published::Published;

/// The parts of the client. Each owns its state, and knows only the parts of lower layers.
#[derive(Default)]
pub struct Parts {
    /// The outboxes, and the unfinished work.
    pub queue: Queue,
    /// The remembered answers.
    pub answers: Answers,
    /// Pinned, registered and managed memory.
    pub host: HostMemory,
    /// The buffers for large copies of pageable memory.
    pub bounce_buffers: BounceBuffers,
    /// The buffers for graphs' copies of pageable memory.
    pub graph_buffers: GraphBuffers,
    /// The connections and the buffers for copies from server to server.
    pub peer_copies: PeerCopies,
    /// Each device's credit.
    pub credits: Credits,
    /// Each device's heap.
    pub heaps: Heaps,
    /// The table of device memory.
    pub allocations: Allocations,
    /// The reservations and the physical memory of the virtual memory calls.
    pub mappings: Mappings,
    /// The stream-ordered pools.
    pub pools: Pools,
    /// The regions of pools on the host.
    pub host_pools: HostPools,
    /// The memory behind graphs' allocations.
    pub graph_pages: GraphPages,
    /// What each graph holds of memory.
    pub holdings: GraphHoldings,
    /// The cleanups that wait for unfinished work.
    pub cleanups: DeferredCleanups,
    /// The contexts.
    pub contexts: Contexts,
    /// The streams.
    pub streams: Streams,
    /// The stream captures.
    pub captures: Captures,
    /// The events.
    pub events: Events,
    /// The modules, libraries, kernels and functions.
    pub code: CodeTable,
    /// The arrays and mipmaps.
    pub arrays: Arrays,
    /// The textures and surfaces.
    pub textures: Textures,
    /// The nodes and instances of graphs.
    pub graphs: Graphs,
}

/// Set just before the process is published.
pub static PARTS: Published<Mutex<Parts>> = Published::new();

/// The client's lock, held. It gives access to the [`Parts`].
pub struct Client(MutexGuard<'static, Parts>);

/// Takes the client's lock.
pub fn lock() -> Outcome<Client> {
    if status::is_in_callback() {
        return Err(CUDA_ERROR_NOT_PERMITTED);
    }
    process()?;
    Ok(Client(PARTS.get().ok_or(CUDA_ERROR_NOT_INITIALIZED)?.lock()))
}

impl Deref for Client {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl DerefMut for Client {
    fn deref_mut(&mut self) -> &mut Parts {
        &mut self.0
    }
}

impl HasQueue for Client {
    fn acquire() -> Outcome<Client> {
        lock()
    }

    fn unlocked<T>(&mut self, body: impl FnOnce() -> T) -> T {
        MutexGuard::unlocked(&mut self.0, body)
    }

    fn queue(&mut self) -> &mut Queue {
        &mut self.queue
    }
}

impl CountsHandles for Client {
    fn handle_count(&self) -> usize {
        self.events.count() + self.queue.work.stream_count() + self.code.function_count()
    }
}

/// Implements each part's trait, whose one method has the name of the part's field.
macro_rules! give_access {
    ($($access:ident::$field:ident -> $part:ty;)*) => {$(
        impl $access for Client {
            fn $field(&mut self) -> &mut $part {
                &mut self.$field
            }
        }
    )*};
}

give_access! {
    HasAnswers::answers -> Answers;
    HasHostMemory::host -> HostMemory;
    HasBounceBuffers::bounce_buffers -> BounceBuffers;
    HasGraphBuffers::graph_buffers -> GraphBuffers;
    HasPeerCopies::peer_copies -> PeerCopies;
    HasCredits::credits -> Credits;
    HasHeaps::heaps -> Heaps;
    HasAllocations::allocations -> Allocations;
    HasMappings::mappings -> Mappings;
    HasPools::pools -> Pools;
    HasHostPools::host_pools -> HostPools;
    HasGraphPages::graph_pages -> GraphPages;
    HasGraphHoldings::holdings -> GraphHoldings;
    HasDeferredCleanups::cleanups -> DeferredCleanups;
    HasContexts::contexts -> Contexts;
    HasStreams::streams -> Streams;
    HasCaptures::captures -> Captures;
    HasEvents::events -> Events;
    HasCode::code -> CodeTable;
    HasArrays::arrays -> Arrays;
}
