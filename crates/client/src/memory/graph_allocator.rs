//! The life of graphs' allocations. Each stays while something holds it, or while a launch has left it allocated.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_base::Set;
use outboard_protocol::calls::{GraphExecId, GraphId, StreamId};

use crate::errors::{Outcome, require};
use crate::memory::allocations::{self, Allocation, Allocations, GraphOwnership, Origin};
use crate::memory::credit::{self, Credits};
use crate::memory::deferred::{self, Cleanup};
use crate::memory::graph_holdings::{self, Holder, Holdings};
use crate::memory::graph_pages::{self, Contention, Launcher, PageNeeds, Plan};
use crate::memory::reclaim::{self, HasDeviceMemory, IfInUse};
use crate::process::connected::device;
use crate::process::device::Device;
use crate::queue::stream_ref::{CaptureId, StreamRef};
use crate::transport::session::Ticket;

/// What is not supported about pools on the host.
pub const HOST_MEMORY_IN_GRAPH: &str = "allocating host or managed memory in a graph";

/// Returns what keeps a graph's allocation. Fails for any other address.
pub fn ownership(table: &mut Allocations, address: u64) -> Outcome<&mut GraphOwnership> {
    match table.all.get_mut(&address) {
        Some(Allocation { origin: Origin::Graph(ownership), .. }) => Ok(ownership),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

fn range_of(table: &Allocations, address: u64) -> Range<u64> {
    table.all.get(&address).map(Allocation::range).unwrap_or_default()
}

/// Gives each page a block that no other of them has. For a launch, the stream then has the use of those blocks.
fn map_pages(lock: &mut impl HasDeviceMemory, needs: &PageNeeds, launch: Option<(GraphExecId, StreamRef)>) -> Outcome {
    let launcher = launch.map(|(exec, stream)| Launcher { exec, stream: stream.id });
    let mut contention = Contention::TakeNewMemory;
    // Waiting lets other threads in, so the plan is made anew after each wait.
    let plan = loop {
        let plan = lock.graph_pages().plan(needs, launcher, contention);
        match find_unpaid(lock.credits(), &plan)? {
            None if plan.waits.is_empty() => break plan,
            None => lock.wait_for(&plan.waits)?,
            Some((device, price)) if contention == Contention::Serialise => {
                reclaim::raise_credit(lock, device, price, IfInUse::Wait)?;
            }
            Some((device, price)) => {
                if !credit::ask_for(lock, device, price)? {
                    contention = Contention::Serialise;
                }
            }
        }
    };
    graph_pages::carry_out(lock, &plan)?;
    if let Some((_, stream)) = launch {
        let mut followed = Set::default();
        for fence in plan.follows {
            if followed.insert(fence.number) {
                lock.queue().follow(stream, fence)?;
            }
        }
    }
    plan.prices.into_keys().try_for_each(|ordinal| credit::refill(lock, device(ordinal)?))
}

/// Returns the first device whose credit does not cover a plan, with the plan's price there.
fn find_unpaid(credits: &mut Credits, plan: &Plan) -> Outcome<Option<(&'static Device, u64)>> {
    for (&ordinal, &price) in &plan.prices {
        let device = device(ordinal)?;
        if credits.of(device).bytes < price {
            return Ok(Some((device, price)));
        }
    }
    Ok(None)
}

/// Maps the pages of some allocations, since the driver checks the addresses in nodes long before any launch.
fn map_for_checks(lock: &mut impl HasDeviceMemory, allocated: Vec<u64>) -> Outcome {
    let mut needs = graph_holdings::page_needs(lock, &Holdings { allocated, ..Holdings::default() });
    for keeps_data in needs.values_mut() {
        *keeps_data = false;
    }
    map_pages(lock, &needs, None)
}

/// If an address is in a graph's allocation that has been trimmed, maps that again. The driver is about to check it.
pub fn restore_address(lock: &mut impl HasDeviceMemory, address: u64) -> Outcome {
    let Some(found @ Allocation { origin: Origin::Graph(_), .. }) = lock.allocations().find(address) else {
        return Ok(());
    };
    let range = found.range();
    if lock.graph_pages().is_mapped(&range) { Ok(()) } else { map_for_checks(lock, vec![range.start]) }
}

/// Gives a graph the memory back that was trimmed from it.
pub fn restore_graph(lock: &mut impl HasDeviceMemory, graph: GraphId) -> Outcome {
    let Some(holdings) = lock.holdings().get(Holder::of(graph)).filter(|it| it.has_memory_nodes()) else {
        return Ok(());
    };
    let allocated = holdings.allocated.clone();
    map_for_checks(lock, allocated)
}

/// Makes an allocation that is to join a holder's. Returns holdings of just that allocation.
pub fn allocate(
    lock: &mut impl HasDeviceMemory,
    holder: Holder,
    device: &'static Device,
    len_bytes: u64,
) -> Outcome<Holdings> {
    let mut room = lock.holdings().get(holder).map(|held| held.room.clone()).unwrap_or_default();
    let address = graph_pages::take_addresses(lock, device, len_bytes, &mut room)?;
    let origin = Origin::Graph(GraphOwnership { holder_count: 1, is_allocated: false });
    lock.allocations().insert(Allocation::new(address, len_bytes, device, origin));
    let new = Holdings { allocated: vec![address], room, ..Holdings::default() };
    if lock.graph_pages().is_mapped(&(address..address + len_bytes)) {
        return Ok(new);
    }
    let mut all = lock.holdings().get(holder).map(|held| held.allocated.clone()).unwrap_or_default();
    all.push(address);
    if let Err(error) = map_for_checks(lock, all) {
        release(lock, new)?;
        return Err(error);
    }
    Ok(new)
}

/// Allocates in a captured stream. What the same stream has freed in the capture is used again.
pub fn allocate_in_capture(
    lock: &mut impl HasDeviceMemory,
    capture: CaptureId,
    stream: StreamId,
    device: &'static Device,
    len_bytes: u64,
) -> Outcome<u64> {
    let holder = Holder::Capture(capture);
    let held = lock.holdings().entry(holder);
    let freed_here = held.allocated.iter().filter(|address| held.freed.get(address) == Some(&Some(stream)));
    let freed_here = Vec::from_iter(freed_here.copied());
    let table = lock.allocations();
    let fits = |it: &&Allocation| it.device.ordinal == device.ordinal && it.len_bytes >= len_bytes;
    let reusable = freed_here.iter().filter_map(|address| table.all.get(address)).filter(fits);
    if let Some(&Allocation { address, .. }) = reusable.min_by_key(|allocation| allocation.len_bytes) {
        lock.holdings().entry(holder).freed.remove(&address);
        return Ok(address);
    }
    let new = allocate(lock, holder, device, len_bytes)?;
    let held = lock.holdings().entry(holder);
    held.allocated.extend(&new.allocated);
    held.room = new.room;
    Ok(new.allocated[0])
}

/// Frees a graph's allocation in a captured stream.
pub fn free_in_capture(lock: &mut impl HasDeviceMemory, capture: CaptureId, stream: StreamId, address: u64) -> Outcome {
    ownership(lock.allocations(), address)?;
    let freed = &mut lock.holdings().entry(Holder::Capture(capture)).freed;
    require(!freed.contains_key(&address))?;
    freed.insert(address, Some(stream));
    Ok(())
}

/// Frees what a launch has left allocated. The work before `last_use` may still be using it.
pub fn free(lock: &mut impl HasDeviceMemory, address: u64, last_use: Option<Ticket>) -> Outcome {
    let was_allocated = std::mem::take(&mut ownership(lock.allocations(), address)?.is_allocated);
    let range = range_of(lock.allocations(), address);
    if was_allocated {
        lock.graph_pages().note_freed(&range);
    }
    if let Some(fence) = last_use {
        lock.graph_pages().note_use(&range, fence);
    }
    forget_if_unheld(lock, address)
}

fn forget_if_unheld(lock: &mut impl HasDeviceMemory, address: u64) -> Outcome {
    let GraphOwnership { holder_count: 0, is_allocated: false } = *ownership(lock.allocations(), address)? else {
        return Ok(());
    };
    let allocation = allocations::remove(lock, address)?;
    for (page, uses) in lock.graph_pages().remove_allocation(&allocation.range()) {
        deferred::run_after(lock, uses, Cleanup::RemoveGraphPage(page))?;
    }
    Ok(())
}

/// Gives up holdings.
pub fn release(lock: &mut impl HasDeviceMemory, holdings: Holdings) -> Outcome {
    lock.graph_buffers().may_be_unheld |= !holdings.buffers.is_empty();
    for address in holdings.allocated {
        ownership(lock.allocations(), address)?.holder_count -= 1;
        forget_if_unheld(lock, address)?;
    }
    Ok(())
}

/// Gives up all that a holder has.
pub fn release_holder(lock: &mut impl HasDeviceMemory, holder: Holder) -> Outcome {
    let holdings = lock.holdings().take(holder);
    release(lock, holdings)
}

/// Lets an instance hold what a graph holds, in place of what the instance held. `flags` are those of a new instance.
pub fn share_with_instance(
    lock: &mut impl HasDeviceMemory,
    graph: GraphId,
    exec: GraphExecId,
    flags: Option<u64>,
) -> Outcome {
    let old = lock.holdings().take(Holder::of(exec));
    if let Some(mut holdings) = lock.holdings().get(Holder::of(graph)).cloned() {
        holdings.frees_on_launch = match flags {
            Some(flags) => flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) != 0,
            None => old.frees_on_launch,
        };
        for address in &holdings.allocated {
            ownership(lock.allocations(), *address)?.holder_count += 1;
        }
        *lock.holdings().entry(Holder::of(exec)) = holdings;
    }
    release(lock, old)
}

/// A launch whose memory is in place, and which is about to be sent.
pub struct PreparedLaunch {
    launcher: Launcher,
    holdings: Holdings,
    needs: PageNeeds,
}

/// Puts an instance's memory in place for a launch. Returns `None` if the launch allocates and frees nothing.
pub fn prepare_launch(
    lock: &mut impl HasDeviceMemory,
    exec: GraphExecId,
    stream: StreamRef,
) -> Outcome<Option<PreparedLaunch>> {
    let held = lock.holdings().get(Holder::of(exec)).filter(|held| held.has_memory_nodes() && !stream.is_captured());
    let Some(holdings) = held.cloned() else { return Ok(None) };
    let mut is_allocated = |address: &u64| ownership(lock.allocations(), *address).is_ok_and(|it| it.is_allocated);
    require(holdings.frees_on_launch || !holdings.allocated.iter().any(&mut is_allocated))?;
    let needs = graph_holdings::page_needs(lock, &holdings);
    map_pages(lock, &needs, Some((exec, stream)))?;
    Ok(Some(PreparedLaunch { launcher: Launcher { exec, stream: stream.id }, holdings, needs }))
}

/// Notes what a launch that has been sent allocates and frees.
pub fn note_launch(lock: &mut impl HasDeviceMemory, launch: PreparedLaunch) -> Outcome {
    let PreparedLaunch { launcher, holdings, needs } = launch;
    let end = lock.queue().fence(launcher.stream)?;
    if let Some(end) = end {
        lock.graph_pages().note_launch(&needs, launcher, end);
    }
    for &address in holdings.allocated.iter().filter(|address| !holdings.freed.contains_key(address)) {
        let was_allocated = std::mem::replace(&mut ownership(lock.allocations(), address)?.is_allocated, true);
        if !was_allocated {
            let range = range_of(lock.allocations(), address);
            lock.graph_pages().note_allocated(&range);
        }
    }
    for &address in holdings.freed.keys().filter(|address| !holdings.allocated.contains(address)) {
        // Another graph's allocation may have gone already, which is no error of this launch's.
        let _ = free(lock, address, end);
    }
    Ok(())
}
