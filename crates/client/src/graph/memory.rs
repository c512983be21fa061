//! Memory that graphs allocate. It is taken from the heap when the node is made, and so is counted like any other, and
//! stays while a graph or an instance holds it, or while a launch has left it allocated.

use outboard_wire::Set;
use outboard_wire::request::Edges;
use outboard_wire::shapes::NodeParams;

use super::{StandIn, nodes, read_edges};
use crate::device::device;
use crate::memory::location::Home;
use crate::memory::pools::{Gauge, HOSTED_IN_GRAPH};
use crate::memory::{Allocation, Origin, heap};
use crate::order::Scope;
use crate::prelude::*;
use crate::stream::Lane;

/// The allocations that a graph, an instance or a capture is concerned with, by address.
#[derive(Clone, Default)]
pub struct Holdings {
    made: Vec<u64>,
    /// Its own or other graphs', and the stream that freed each, which may use its own again.
    freed: Vec<(u64, Id)>,
    /// For an instance: whether a launch first frees what the last one left.
    auto_free: bool,
}

#[derive(Default)]
pub struct GraphMemory {
    held: Map<Id, Holdings>,
    gauges: Map<CUdevice, Gauge>,
    /// Allocations that have only their addresses until they are next needed.
    pub trimmed: Set<u64>,
}

impl GraphMemory {
    pub fn gauge(&mut self, ordinal: CUdevice) -> &mut Gauge {
        self.gauges.entry(ordinal).or_default()
    }

    pub fn holds_any(&self, graph: Id) -> bool {
        self.held.contains_key(&graph)
    }

    /// For a graph that has been moved into another.
    pub fn hand_over(&mut self, child: Id, parent: Id) {
        self.held.remove(&child).into_iter().for_each(|holdings| self.add_to(parent, holdings));
    }

    pub fn add_to(&mut self, graph: Id, more: Holdings) {
        if !more.made.is_empty() || !more.freed.is_empty() {
            let holdings = self.held.entry(graph).or_default();
            holdings.made.extend(more.made);
            holdings.freed.extend(more.freed);
        }
    }
}

impl Client {
    /// How many hold a graph's allocation, and whether it is allocated.
    fn graph_allocation(&mut self, address: u64) -> Outcome<(&mut u32, &mut bool)> {
        match self.memory.allocations.get_mut(&address) {
            Some(Allocation { origin: Origin::Graph { holders, allocated }, .. }) => Ok((holders, allocated)),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    fn allocate_for_graph(&mut self, ordinal: CUdevice, len_bytes: u64) -> Outcome<u64> {
        let address = self.take_from_heap(ordinal, len_bytes)?;
        let gauge = self.graphs.memory.gauge(ordinal);
        gauge.set(gauge.now + len_bytes);
        Ok(self.add_allocation(Allocation::new(
            address,
            len_bytes,
            ordinal,
            Id::NONE,
            Origin::Graph { holders: 1, allocated: false },
        )))
    }

    pub fn allocate_in_capture(&mut self, lane: Lane, ordinal: CUdevice, len_bytes: u64) -> Outcome<u64> {
        let Holdings { made, freed, .. } = self.capture(lane)?.holdings.clone();
        let room = |address: &u64| {
            self.memory.allocations.get(address).filter(|it| it.ordinal == ordinal).map_or(0, |it| it.len_bytes)
        };
        let own =
            freed.iter().filter(|(address, stream)| *stream == lane.id && made.contains(address)).map(|freed| freed.0);
        if let Some(address) = own.filter(|address| room(address) >= len_bytes).min_by_key(room) {
            self.capture(lane)?.holdings.freed.retain(|freed| freed.0 != address);
            return Ok(address);
        }
        let address = self.allocate_for_graph(ordinal, len_bytes)?;
        self.capture(lane).map(|capture| capture.holdings.made.push(address)).map(|()| address)
    }

    pub fn free_in_capture(&mut self, lane: Lane, address: u64) -> Outcome {
        self.graph_allocation(address)?;
        let freed = &mut self.capture(lane)?.holdings.freed;
        require(freed.iter().all(|freed| freed.0 != address)).map(|()| freed.push((address, lane.id)))
    }

    /// Frees those of these allocations that nothing holds or uses any more.
    fn free_unheld(&mut self, addresses: impl Iterator<Item = u64>) -> Outcome {
        for address in addresses {
            if let Ok((0, false)) = self.graph_allocation(address) {
                let ordinal = self.memory.find(address).map_or(0, |allocation| allocation.ordinal);
                self.order_after(Scope::Session(device(ordinal)?.session))?;
                self.free_now(address)?;
            }
        }
        Ok(())
    }

    pub(super) fn release_holdings(&mut self, holdings: &Holdings) -> Outcome {
        holdings.made.iter().for_each(|address| _ = self.graph_allocation(*address).map(|(holders, _)| *holders -= 1));
        self.free_unheld(holdings.made.iter().copied())
    }

    /// For a graph or an instance that has been destroyed.
    pub(super) fn release_graph_memory(&mut self, holder: Id) -> Outcome {
        self.graphs.memory.held.remove(&holder).map_or(Ok(()), |holdings| self.release_holdings(&holdings))
    }

    /// For an instance that has been made from a graph, or updated to it. `flags` are those of a new one.
    pub(super) fn share_graph_memory(&mut self, exec: Id, graph: Id, flags: Option<u64>) -> Outcome {
        let old = self.graphs.memory.held.remove(&exec);
        if let Some(mut holdings) = self.graphs.memory.held.get(&graph).cloned() {
            let wanted = flags.map(|flags| flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) != 0);
            holdings.auto_free = wanted.or(old.as_ref().map(|old| old.auto_free)).unwrap_or_default();
            holdings
                .made
                .iter()
                .for_each(|address| _ = self.graph_allocation(*address).map(|(holders, _)| *holders += 1));
            self.graphs.memory.held.insert(exec, holdings);
        }
        old.map_or(Ok(()), |old| self.release_holdings(&old))
    }

    /// Gives a graph or an instance the memory back that was trimmed from it.
    pub(super) fn restore_graph_memory(&mut self, holder: Id) -> Outcome {
        let made = self.graphs.memory.held.get(&holder).into_iter().flat_map(|holdings| &holdings.made);
        let trimmed = made.filter(|address| self.graphs.memory.trimmed.contains(address));
        for allocation in Vec::from_iter(trimmed.filter_map(|address| self.memory.find(*address).cloned())) {
            self.reoccupy(allocation.ordinal, heap::extent(&allocation))?;
            self.graphs.memory.trimmed.remove(&allocation.address);
            let gauge = self.graphs.memory.gauge(allocation.ordinal);
            gauge.set(gauge.now + allocation.len_bytes);
        }
        Ok(())
    }

    /// Runs `launch` for an instance, and notes what it allocates and frees.
    pub(super) fn with_graph_memory(&mut self, exec: Id, launch: impl FnOnce(&mut Client) -> Outcome) -> Outcome {
        let Some(Holdings { made, freed, auto_free }) = self.graphs.memory.held.get(&exec).cloned() else {
            return launch(self);
        };
        require(auto_free || made.iter().all(|address| !matches!(self.graph_allocation(*address), Ok((_, true)))))?;
        self.restore_graph_memory(exec)?;
        launch(self)?;
        let changes = made.into_iter().map(|address| (address, true)).chain(freed.iter().map(|freed| (freed.0, false)));
        changes.for_each(|(address, now)| _ = self.graph_allocation(address).map(|(_, allocated)| *allocated = now));
        self.free_unheld(freed.into_iter().map(|freed| freed.0))
    }

    fn add_stand_in(&mut self, out: &mut Id, graph: Id, edges: Edges, stand_in: StandIn, more: Holdings) -> Outcome {
        *out =
            nodes::send_add(self, graph, edges, NodeParams::Empty).inspect_err(|_| _ = self.release_holdings(&more))?;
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
    let address = client.allocate_for_graph(ordinal, len_bytes)?;
    let holdings = Holdings { made: vec![address], ..Default::default() };
    client
        .add_stand_in(out, graph, edges, StandIn::Allocation { address, len_bytes, ordinal }, holdings)
        .map(|()| address)
}

pub(super) fn add_free_with(out: &mut Id, graph: Id, edges: Edges, address: u64) -> Outcome {
    let mut client = lock()?;
    client.graph_allocation(address)?;
    require(
        client.graphs.memory.held.get(&graph).is_none_or(|held| held.freed.iter().all(|freed| freed.0 != address)),
    )?;
    client.add_stand_in(
        out,
        graph,
        edges,
        StandIn::Free(address),
        Holdings { freed: vec![(address, Id::NONE)], ..Default::default() },
    )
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
    let gauge = *lock()?.graphs.memory.gauge(device(ordinal)?.ordinal);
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
    let gauge = client.graphs.memory.gauge(device(ordinal)?.ordinal);
    gauge.high = gauge.now;
    Ok(())
}

pub fn trim(ordinal: CUdevice) -> Outcome {
    let mut client = lock()?;
    if client.graphs.captures.is_empty() {
        client.order_after(Scope::Session(device(ordinal)?.session))?;
        let unused =
            |it: &&Allocation| it.ordinal == ordinal && matches!(it.origin, Origin::Graph { allocated: false, .. });
        for allocation in Vec::from_iter(client.memory.allocations.values().filter(unused).cloned()) {
            if client.graphs.memory.trimmed.insert(allocation.address) {
                client.vacate(ordinal, heap::extent(&allocation));
                client.graphs.memory.gauge(ordinal).now -= allocation.len_bytes;
            }
        }
    }
    client.trim_heap(ordinal, 0).map(drop)
}
