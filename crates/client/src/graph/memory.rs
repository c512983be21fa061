//! What graphs hold of memory: their allocations, and the buffers of their copies. An allocation stays while a graph or
//! an instance holds it, or while a launch has left it allocated.

use std::ops::Range;

use outboard_protocol::calls::{Edges, NodeParams};

use super::buffers::Buffer;
use super::pages::{Launcher, Needs, Pages};
use super::{StandIn, nodes, read_edges};
use crate::device::device;
use crate::memory::location::Home;
use crate::memory::pools::HOSTED_IN_GRAPH;
use crate::memory::{Allocation, Origin};
use crate::prelude::*;
use crate::stream::Lane;

/// The memory that a graph, an instance or a capture is concerned with.
#[derive(Clone, Default)]
pub struct Holdings {
    /// Its allocations, by address.
    made: Vec<u64>,
    /// Its own or other graphs' that it frees, each with the stream whose later nodes follow the free.
    freed: Map<u64, Id>,
    /// The unused end of its latest page.
    room: Range<u64>,
    /// For an instance: whether a launch first frees what the last one left.
    auto_free: bool,
    /// By the node that uses them. Those of captured copies are under no node.
    buffers: Map<Id, Vec<Buffer>>,
}

impl Holdings {
    pub fn add_buffers(&mut self, node: Id, buffers: impl IntoIterator<Item = Buffer>) {
        for buffer in buffers {
            self.buffers.entry(node).or_default().push(buffer);
        }
    }

    /// For a captured stream whose dependencies are replaced, so that its later nodes may run beside its earlier ones.
    pub fn forget_order_in(&mut self, stream: Id) {
        self.freed.values_mut().filter(|freer| **freer == stream).for_each(|freer| *freer = Id::NONE);
    }

    fn has_memory_nodes(&self) -> bool {
        !self.made.is_empty() || !self.freed.is_empty()
    }
}

#[derive(Default)]
pub struct GraphMemory {
    held: Map<Id, Holdings>,
    pub(super) pages: Pages,
}

impl GraphMemory {
    pub fn has_memory_nodes(&self, graph: Id) -> bool {
        self.held.get(&graph).is_some_and(Holdings::has_memory_nodes)
    }

    /// The buffers of a graph, for one that gets a copy of it.
    pub fn buffers_of(&self, graph: Id) -> Vec<Buffer> {
        self.held.get(&graph).into_iter().flat_map(|held| held.buffers.values().flatten().cloned()).collect()
    }

    /// Whether any graph or instance holds a buffer for a node.
    pub fn has_buffers_for(&self, node: Id) -> bool {
        self.held.values().any(|held| held.buffers.contains_key(&node))
    }

    /// For a graph that has been moved into another.
    pub fn hand_over(&mut self, child: Id, parent: Id) {
        self.held.remove(&child).into_iter().for_each(|holdings| self.add_to(parent, holdings));
    }

    pub fn add_to(&mut self, graph: Id, more: Holdings) {
        if more.has_memory_nodes() || !more.buffers.is_empty() {
            let holdings = self.held.entry(graph).or_default();
            holdings.made.extend(more.made);
            holdings.freed.extend(more.freed);
            holdings.room = more.room;
            more.buffers.into_iter().for_each(|(node, buffers)| holdings.add_buffers(node, buffers));
        }
    }
}

fn range_of(allocation: &Allocation) -> Range<u64> {
    allocation.address..allocation.end()
}

impl Client {
    /// Gives a node of a graph or of an instance the buffers of its new parameters, in place of its old ones.
    pub(super) fn set_node_buffers(&mut self, holder: Id, node: Id, buffers: Vec<Buffer>) {
        let graphs = &mut self.graphs;
        let held = &mut graphs.memory.held;
        if let Some(holdings) = held.get_mut(&holder) {
            graphs.buffers.may_be_unheld |= holdings.buffers.remove(&node).is_some();
        }
        if !buffers.is_empty() {
            held.entry(holder).or_default().add_buffers(node, buffers);
        }
    }

    /// How many hold a graph's allocation, and whether it is allocated.
    fn graph_allocation(&mut self, address: u64) -> Outcome<(&mut u32, &mut bool)> {
        match self.memory.allocations.get_mut(&address) {
            Some(Allocation { origin: Origin::Graph { holders, allocated }, .. }) => Ok((holders, allocated)),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    /// The pages that a launch needs.
    pub(super) fn needs_of(&self, holdings: &Holdings) -> Needs {
        let mut needs = Needs::new();
        for allocation in holdings.made.iter().filter_map(|address| self.memory.allocations.get(address)) {
            for page in self.graphs.memory.pages.under(&range_of(allocation)) {
                *needs.entry(page).or_default() |= !holdings.freed.contains_key(&allocation.address);
            }
        }
        needs
    }

    /// Maps the pages of some allocations, since the driver checks the addresses in nodes long before any launch.
    fn map_for_checks(&mut self, holdings: &Holdings) -> Outcome {
        let mut needs = self.needs_of(holdings);
        needs.values_mut().for_each(|keeps_data| *keeps_data = false);
        self.map_graph_pages(&needs, None)
    }

    /// Maps a graph's allocation again if it has been trimmed, for a call that is about to name it to the driver.
    pub fn restore_graph_allocation(&mut self, address: u64) -> Outcome {
        match self.memory.find(address) {
            Some(found @ Allocation { origin: Origin::Graph { .. }, .. })
                if !self.graphs.memory.pages.is_mapped(&range_of(found)) =>
            {
                self.map_for_checks(&Holdings { made: vec![found.address], ..Holdings::default() })
            }
            _ => Ok(()),
        }
    }

    /// Makes an allocation that is to join `others`, and gives holdings of just that one.
    fn allocate_for_graph(&mut self, ordinal: CUdevice, len_bytes: u64, others: &Holdings) -> Outcome<Holdings> {
        let mut room = others.room.clone();
        let address = self.take_graph_addresses(ordinal, len_bytes, &mut room)?.start;
        let origin = Origin::Graph { holders: 1, allocated: false };
        self.add_allocation(Allocation::new(address, len_bytes, ordinal, Id::NONE, origin));
        let new = Holdings { made: vec![address], room, ..Holdings::default() };
        if self.graphs.memory.pages.is_mapped(&(address..address + len_bytes)) {
            return Ok(new);
        }
        let all = Holdings { made: [&others.made[..], &new.made].concat(), ..Holdings::default() };
        match self.map_for_checks(&all) {
            Ok(()) => Ok(new),
            Err(error) => self.release_holdings(new).and(Err(error)),
        }
    }

    pub fn allocate_in_capture(&mut self, lane: Lane, ordinal: CUdevice, len_bytes: u64) -> Outcome<u64> {
        let holdings = self.capture(lane)?.holdings.clone();
        let room = |address: &u64| {
            self.memory.allocations.get(address).filter(|it| it.ordinal == ordinal).map_or(0, |it| it.len_bytes)
        };
        let reusable = holdings.made.iter().copied().filter(|address| holdings.freed.get(address) == Some(&lane.id));
        if let Some(address) = reusable.filter(|address| room(address) >= len_bytes).min_by_key(room) {
            self.capture(lane)?.holdings.freed.remove(&address);
            return Ok(address);
        }
        let new = self.allocate_for_graph(ordinal, len_bytes, &holdings)?;
        let holdings = &mut self.capture(lane)?.holdings;
        holdings.made.extend(&new.made);
        holdings.room = new.room;
        Ok(new.made[0])
    }

    pub fn free_in_capture(&mut self, lane: Lane, address: u64) -> Outcome {
        self.graph_allocation(address)?;
        let freed = &mut self.capture(lane)?.holdings.freed;
        require(!freed.contains_key(&address))?;
        freed.insert(address, lane.id);
        Ok(())
    }

    fn set_allocated(&mut self, address: u64, now: bool) -> Outcome {
        let (_, allocated) = self.graph_allocation(address)?;
        if std::mem::replace(allocated, now) != now {
            let range = self.memory.allocations.get(&address).map(range_of).unwrap_or_default();
            self.graphs.memory.pages.set_allocated(&range, now);
        }
        Ok(())
    }

    /// Frees what a launch has left allocated. Work before `last_use` may still be using it.
    pub fn free_graph_allocation(&mut self, address: u64, last_use: Option<Ticket>) -> Outcome {
        self.set_allocated(address, false)?;
        if let Some((range, ticket)) = self.memory.allocations.get(&address).map(range_of).zip(last_use) {
            self.graphs.memory.pages.note_use(&range, ticket);
        }
        self.forget_if_unheld(address)
    }

    fn forget_if_unheld(&mut self, address: u64) -> Outcome {
        if !matches!(self.graph_allocation(address), Ok((0, false))) {
            return Ok(());
        }
        let allocation = self.remove_allocation(address)?;
        self.give_graph_addresses(&range_of(&allocation))
    }

    pub(super) fn release_holdings(&mut self, holdings: Holdings) -> Outcome {
        self.graphs.buffers.may_be_unheld |= !holdings.buffers.is_empty();
        for address in holdings.made {
            *self.graph_allocation(address)?.0 -= 1;
            self.forget_if_unheld(address)?;
        }
        Ok(())
    }

    /// For a graph or an instance that has been destroyed.
    pub(super) fn release_graph_memory(&mut self, holder: Id) -> Outcome {
        self.graphs.memory.held.remove(&holder).map_or(Ok(()), |holdings| self.release_holdings(holdings))
    }

    /// For an instance that has been made from a graph, or updated to it. `flags` are those of a new one.
    pub(super) fn share_graph_memory(&mut self, exec: Id, graph: Id, flags: Option<u64>) -> Outcome {
        let old = self.graphs.memory.held.remove(&exec);
        if let Some(mut holdings) = self.graphs.memory.held.get(&graph).cloned() {
            let wanted = flags.map(|flags| flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) != 0);
            holdings.auto_free = wanted.or(old.as_ref().map(|old| old.auto_free)).unwrap_or_default();
            for address in &holdings.made {
                *self.graph_allocation(*address)?.0 += 1;
            }
            self.graphs.memory.held.insert(exec, holdings);
        }
        old.map_or(Ok(()), |old| self.release_holdings(old))
    }

    /// Gives a graph the memory back that was trimmed from it.
    pub(super) fn restore_graph_memory(&mut self, graph: Id) -> Outcome {
        let holdings = self.graphs.memory.held.get(&graph).filter(|holdings| holdings.has_memory_nodes()).cloned();
        holdings.map_or(Ok(()), |holdings| self.map_for_checks(&holdings))
    }

    /// Runs `launch` for an instance, with its memory in place, and notes what it allocates and frees.
    pub(super) fn with_graph_memory(
        &mut self,
        exec: Id,
        lane: Lane,
        launch: impl FnOnce(&mut Client) -> Outcome,
    ) -> Outcome {
        let held = self.graphs.memory.held.get(&exec);
        let Some(holdings) = held.filter(|holdings| holdings.has_memory_nodes() && lane.capture.is_none()).cloned()
        else {
            return launch(self);
        };
        let mut is_allocated = |address: &u64| matches!(self.graph_allocation(*address), Ok((_, true)));
        require(holdings.auto_free || !holdings.made.iter().any(&mut is_allocated))?;
        let needs = self.needs_of(&holdings);
        self.map_graph_pages(&needs, Some((exec, lane)))?;
        launch(self)?;
        let end = self.fence(lane.id)?;
        if let Some(end) = end {
            self.graphs.memory.pages.note_launch(&needs, Launcher { exec, stream: lane.id }, end);
        }
        for address in holdings.made.iter().filter(|address| !holdings.freed.contains_key(address)) {
            self.set_allocated(*address, true)?;
        }
        let others = holdings.freed.keys().filter(|address| !holdings.made.contains(address));
        others.for_each(|address| _ = self.free_graph_allocation(*address, end));
        Ok(())
    }

    fn add_stand_in(&mut self, out: &mut Id, graph: Id, edges: Edges, stand_in: StandIn, more: Holdings) -> Outcome {
        match nodes::send_add(self, graph, edges, NodeParams::Empty) {
            Ok(node) => *out = node,
            Err(error) => return self.release_holdings(more).and(Err(error)),
        }
        self.graphs.nodes.entry(*out).or_default().stand_in = Some(stand_in);
        self.graphs.memory.add_to(graph, more);
        Ok(())
    }
}

pub(super) fn add_allocation_with(
    out: &mut Id,
    graph: Id,
    edges: Edges,
    pool: &CUmemPoolProps,
    len_bytes: usize,
) -> Outcome<u64> {
    let ordinal = Home::new(&pool.location, pool.allocType)?.device().map_or_else(|| refuse(HOSTED_IN_GRAPH), Ok)?;
    let (len_bytes, mut client) = (len_bytes as u64, lock()?);
    require(len_bytes > 0)?;
    let others = client.graphs.memory.held.get(&graph).cloned().unwrap_or_default();
    let holdings = client.allocate_for_graph(ordinal, len_bytes, &others)?;
    let address = holdings.made[0];
    client
        .add_stand_in(out, graph, edges, StandIn::Allocation { address, len_bytes, ordinal }, holdings)
        .map(|()| address)
}

pub(super) fn add_free_with(out: &mut Id, graph: Id, edges: Edges, address: u64) -> Outcome {
    let mut client = lock()?;
    client.graph_allocation(address)?;
    let held = client.graphs.memory.held.get(&graph);
    require(held.is_none_or(|held| !held.freed.contains_key(&address)))?;
    let room = held.map(|held| held.room.clone()).unwrap_or_default();
    let holdings = Holdings { freed: [(address, Id::NONE)].into_iter().collect(), room, ..Holdings::default() };
    client.add_stand_in(out, graph, edges, StandIn::Free(address), holdings)
}

pub fn add_allocation(
    out: &mut Id,
    graph: Id,
    after: Items<Id>,
    count: usize,
    params: &mut CUDA_MEM_ALLOC_NODE_PARAMS,
) -> Outcome {
    params.dptr =
        add_allocation_with(out, graph, read_edges(after, Items::NONE, count)?, &params.poolProps, params.bytesize)?;
    Ok(())
}

pub fn add_free(out: &mut Id, graph: Id, after: Items<Id>, count: usize, address: u64) -> Outcome {
    add_free_with(out, graph, read_edges(after, Items::NONE, count)?, address)
}

pub fn allocation_params(node: Id, out: &mut CUDA_MEM_ALLOC_NODE_PARAMS) -> Outcome {
    let Some(StandIn::Allocation { address, len_bytes, ordinal }) = lock()?.stand_in(node) else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    *out = CUDA_MEM_ALLOC_NODE_PARAMS { bytesize: len_bytes as usize, dptr: address, ..Default::default() };
    out.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    out.poolProps.location = CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, ordinal);
    Ok(())
}

pub fn free_params(node: Id, out: &mut u64) -> Outcome {
    let Some(StandIn::Free(address)) = lock()?.stand_in(node) else { return Err(CUDA_ERROR_INVALID_VALUE) };
    *out = address;
    Ok(())
}

pub fn attribute(ordinal: CUdevice, which: CUgraphMem_attribute, out: u64) -> Outcome {
    let gauge = *lock()?.graphs.memory.pages.gauge(device(ordinal)?.ordinal);
    match which {
        CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT | CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT => Items::at(out).set(0, gauge.now),
        CU_GRAPH_MEM_ATTR_USED_MEM_HIGH | CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH => Items::at(out).set(0, gauge.high),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

pub fn set_attribute(ordinal: CUdevice, which: CUgraphMem_attribute, value: u64) -> Outcome {
    require(
        matches!(which, CU_GRAPH_MEM_ATTR_USED_MEM_HIGH | CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH)
            && Items::<u64>::at(value).get(0)? == 0,
    )?;
    let mut client = lock()?;
    let gauge = client.graphs.memory.pages.gauge(device(ordinal)?.ordinal);
    gauge.high = gauge.now;
    Ok(())
}

pub fn trim(ordinal: CUdevice) -> Outcome {
    let mut client = lock()?;
    client.run_due_cleanups()?;
    client.trim_graph_memory(device(ordinal)?.ordinal).map(drop)
}
