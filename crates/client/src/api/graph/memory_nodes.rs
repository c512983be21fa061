//! The nodes that allocate and free, and the calls on a device's graph memory. The driver has empty nodes in their
//! place.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{Edges, GraphId, NodeId, NodeParams};

use crate::api::graph::nodes;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, refuse, require};
use crate::memory::deferred;
use crate::memory::graph_allocator::{self, HOST_MEMORY_IN_GRAPH};
use crate::memory::graph_holdings::{self, Holder, Holdings};
use crate::memory::location::Placement;
use crate::objects::graphs::StandIn;
use crate::process::connected::device;

/// Adds an empty node that stands for a memory node, and gives its graph the node's holdings.
fn add_stand_in(
    client: &mut Client,
    graph: GraphId,
    edges: Edges,
    stand_in: StandIn,
    more: Holdings,
) -> Outcome<NodeId> {
    match nodes::send_addition(client, graph, edges, NodeParams::Empty) {
        Ok(node) => {
            client.graphs.set_stand_in(node, stand_in);
            client.holdings.add_to(graph, more);
            Ok(node)
        }
        Err(error) => {
            graph_allocator::release(client, more)?;
            Err(error)
        }
    }
}

/// Does the work of `cuGraphAddMemAllocNode`. Returns the node and the allocation's address.
pub fn add_allocation(graph: GraphId, edges: Edges, pool: &CUmemPoolProps, len_bytes: usize) -> Outcome<(NodeId, u64)> {
    let Some(device) = Placement::new(&pool.location, pool.allocType)?.device()? else {
        return refuse(HOST_MEMORY_IN_GRAPH);
    };
    let len_bytes = len_bytes as u64;
    let client = &mut lock()?;
    require(len_bytes > 0)?;
    let holdings = graph_allocator::allocate(client, Holder::of(graph), device, len_bytes)?;
    let address = holdings.allocated[0];
    let stand_in = StandIn::Allocation { address, len_bytes, ordinal: device.ordinal };
    Ok((add_stand_in(client, graph, edges, stand_in, holdings)?, address))
}

/// Does the work of `cuGraphAddMemFreeNode`.
pub fn add_free(graph: GraphId, edges: Edges, address: u64) -> Outcome<NodeId> {
    let client = &mut lock()?;
    graph_allocator::ownership(&mut client.allocations, address)?;
    let mut holdings = Holdings::default();
    holdings.freed.insert(address, None);
    if let Some(held) = client.holdings.get(Holder::of(graph)) {
        require(!held.freed.contains_key(&address))?;
        holdings.room = held.room.clone();
    }
    add_stand_in(client, graph, edges, StandIn::Free(address), holdings)
}

/// Handles `cuGraphMemAllocNodeGetParams`.
pub fn allocation_params(node: NodeId, out: &mut CUDA_MEM_ALLOC_NODE_PARAMS) -> Outcome {
    let Some(StandIn::Allocation { address, len_bytes, ordinal }) = lock()?.graphs.stand_in(node) else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    *out = CUDA_MEM_ALLOC_NODE_PARAMS { bytesize: len_bytes as usize, dptr: address, ..Default::default() };
    out.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    out.poolProps.location = CUmemLocation::new(CU_MEM_LOCATION_TYPE_DEVICE, ordinal);
    Ok(())
}

/// Handles `cuGraphMemFreeNodeGetParams`.
pub fn free_params(node: NodeId, out: &mut u64) -> Outcome {
    let Some(StandIn::Free(address)) = lock()?.graphs.stand_in(node) else { return Err(CUDA_ERROR_INVALID_VALUE) };
    *out = address;
    Ok(())
}

/// Does the work of `cuDeviceGetGraphMemAttribute`.
pub fn attribute(ordinal: CUdevice, which: CUgraphMem_attribute) -> Outcome<u64> {
    let gauge = *lock()?.graph_pages.gauge(device(ordinal)?.ordinal);
    match which {
        CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT | CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT => Ok(gauge.bytes),
        CU_GRAPH_MEM_ATTR_USED_MEM_HIGH | CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH => Ok(gauge.peak_bytes),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Does the work of `cuDeviceSetGraphMemAttribute`, which can only reset the high-water mark.
pub fn reset_peak(ordinal: CUdevice) -> Outcome {
    let client = &mut lock()?;
    let gauge = client.graph_pages.gauge(device(ordinal)?.ordinal);
    gauge.peak_bytes = gauge.bytes;
    Ok(())
}

/// Handles `cuDeviceGraphMemTrim`.
pub fn trim(ordinal: CUdevice) -> Outcome {
    let client = &mut lock()?;
    deferred::run_due(client)?;
    graph_holdings::trim(client, device(ordinal)?)?;
    Ok(())
}
