//! What each graph, instance and capture holds of memory: its allocations, and the buffers of its copies.

use std::ops::Range;

use outboard_base::Map;
use outboard_protocol::calls::{AnyId, GraphId, NodeId, StreamId};

use crate::errors::Outcome;
use crate::hostmem::graph_buffers::{GraphBuffer, HasGraphBuffers};
use crate::memory::allocations::Allocation;
use crate::memory::graph_pages::{self, HasGraphPages, PageNeeds};
use crate::process::device::Device;
use crate::queue::stream_ref::CaptureId;
use crate::transport::session::Ticket;

/// Something that holds memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Holder {
    /// A graph or an instance.
    Object(AnyId),
    /// A capture that has not ended.
    Capture(CaptureId),
}

impl Holder {
    /// Returns the holder that a graph or an instance is.
    pub fn of(id: impl Into<AnyId>) -> Holder {
        Holder::Object(id.into())
    }
}

/// The memory that one holder is concerned with.
#[derive(Clone, Default)]
pub struct Holdings {
    /// The addresses of the holder's allocations.
    pub allocated: Vec<u64>,
    /// The allocations that it frees, its own or other graphs'. With each is the captured stream, if any, whose later
    /// nodes follow the free.
    pub freed: Map<u64, Option<StreamId>>,
    /// The unused end of its latest page.
    pub room: Range<u64>,
    /// For an instance: whether a launch first frees what the last launch left.
    pub frees_on_launch: bool,
    /// The buffers, by the node that uses them. Those of captured and cloned copies are under no node.
    pub buffers: Map<Option<NodeId>, Vec<GraphBuffer>>,
}

impl Holdings {
    /// Whether there is a node that allocates or frees.
    pub fn has_memory_nodes(&self) -> bool {
        !self.allocated.is_empty() || !self.freed.is_empty()
    }

    /// Notes that a captured stream's dependencies are replaced, so that its later nodes may run beside its frees.
    pub fn forget_order_in(&mut self, stream: StreamId) {
        for freeing_stream in self.freed.values_mut().filter(|freeing_stream| **freeing_stream == Some(stream)) {
            *freeing_stream = None;
        }
    }
}

/// The holdings of all that hold any.
#[derive(Default)]
pub struct GraphHoldings(Map<Holder, Holdings>);

/// The client's lock, held, with access to the [`GraphHoldings`].
pub trait HasGraphHoldings: HasGraphPages + HasGraphBuffers {
    /// Returns the holdings.
    fn holdings(&mut self) -> &mut GraphHoldings;
}

impl GraphHoldings {
    /// Returns a holder's holdings, if it has any.
    pub fn get(&self, holder: Holder) -> Option<&Holdings> {
        self.0.get(&holder)
    }

    /// Returns a holder's holdings, which may be new and empty.
    pub fn entry(&mut self, holder: Holder) -> &mut Holdings {
        self.0.entry(holder).or_default()
    }

    /// Takes a holder's holdings away.
    pub fn take(&mut self, holder: Holder) -> Holdings {
        self.0.remove(&holder).unwrap_or_default()
    }

    /// Whether a graph has a node that allocates or frees.
    pub fn has_memory_nodes(&self, graph: GraphId) -> bool {
        self.get(Holder::of(graph)).is_some_and(Holdings::has_memory_nodes)
    }

    /// Returns the buffers of a graph, for another graph that gets a copy of it.
    pub fn buffers_of(&self, graph: GraphId) -> Vec<GraphBuffer> {
        self.get(Holder::of(graph)).into_iter().flat_map(|held| held.buffers.values().flatten().cloned()).collect()
    }

    /// Whether any graph or instance holds a buffer for a node.
    pub fn has_buffers_for(&self, node: NodeId) -> bool {
        self.0.values().any(|held| held.buffers.contains_key(&Some(node)))
    }

    /// Adds to a graph's holdings.
    pub fn add_to(&mut self, graph: GraphId, more: Holdings) {
        if !more.has_memory_nodes() && more.buffers.is_empty() {
            return;
        }
        let holdings = self.entry(Holder::of(graph));
        holdings.allocated.extend(more.allocated);
        holdings.freed.extend(more.freed);
        holdings.room = more.room;
        for (node, buffers) in more.buffers {
            holdings.buffers.entry(node).or_default().extend(buffers);
        }
    }
}

/// Gives a node of a graph or of an instance the buffers of its new parameters, in place of its old ones.
pub fn set_buffers(lock: &mut impl HasGraphHoldings, holder: Holder, node: Option<NodeId>, buffers: Vec<GraphBuffer>) {
    let old = lock.holdings().0.get_mut(&holder).and_then(|holdings| holdings.buffers.remove(&node));
    lock.graph_buffers().may_be_unheld |= old.is_some();
    if !buffers.is_empty() {
        lock.holdings().entry(holder).buffers.insert(node, buffers);
    }
}

/// Returns the pages that a launch with these holdings needs.
pub fn page_needs(lock: &mut impl HasGraphPages, holdings: &Holdings) -> PageNeeds {
    let mut needs = PageNeeds::new();
    for address in &holdings.allocated {
        let Some(range) = lock.allocations().all.get(address).map(Allocation::range) else { continue };
        for page in lock.graph_pages().under(&range) {
            *needs.entry(page).or_default() |= !holdings.freed.contains_key(address);
        }
    }
    needs
}

/// Returns a device's pages whose blocks could be given up, each with its unfinished uses.
///
/// Those pages hold no data, and no capture is about to name them to the driver.
fn spare_pages(lock: &mut impl HasGraphHoldings, device: &Device) -> Vec<(u64, Vec<Ticket>)> {
    let captures = lock.holdings().0.iter().filter(|(holder, _)| matches!(holder, Holder::Capture(_)));
    let allocated = captures.flat_map(|(_, holdings)| holdings.allocated.iter().copied()).collect();
    let captured = page_needs(lock, &Holdings { allocated, ..Holdings::default() });
    let spare = lock.graph_pages().without_data(device).filter(|(address, _)| !captured.contains_key(address));
    spare.map(|(address, uses)| (address, uses.to_vec())).collect()
}

/// Gives up the memory that no graph is using. Returns whether any page lost its block.
pub fn trim(lock: &mut impl HasGraphHoldings, device: &Device) -> Outcome<bool> {
    let mut spare = spare_pages(lock, device);
    spare.retain(|(_, uses)| uses.iter().all(Ticket::is_done));
    for (address, _) in &spare {
        graph_pages::unmap_page(lock, *address)?;
    }
    Ok(!spare.is_empty())
}

/// Waits for the launches whose memory could then be given up. Returns whether there were any.
pub fn wait_for_launches(lock: &mut impl HasGraphHoldings, device: &Device) -> Outcome<bool> {
    let uses = Vec::from_iter(spare_pages(lock, device).into_iter().flat_map(|(_, uses)| uses));
    if uses.is_empty() {
        return Ok(false);
    }
    lock.wait_for(&uses)?;
    Ok(true)
}
