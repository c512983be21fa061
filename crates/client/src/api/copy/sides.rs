//! Finds out who can reach each side of a copy.

use outboard_pool::trace::MemoryKind;
use outboard_protocol::calls::{MemoryRef, Side};

use crate::api::context::life;
use crate::client::root::Client;
use crate::errors::{Outcome, require};
use crate::hostmem::regions::{GpuAccess, Regions};
use crate::memory::allocations::{self, Allocation, Allocations};
use crate::memory::graph_allocator;
use crate::process::connected::process;
use crate::process::context::Context;
use crate::queue::send::Validity;
use crate::sys::addresses;
use crate::sys::rows::{RowCopy, Rows};

/// Whether a copy's call returns only once CUDA counts the copy as done.
#[derive(Clone, Copy, PartialEq)]
pub enum Blocking {
    /// The call has no `Async` in its name.
    Yes,
    /// The call takes a stream.
    No,
}

/// The kind of host memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Paging {
    /// CUDA knows the memory, so an asynchronous copy uses it in its stream's order.
    Pinned,
    /// It is the program's ordinary memory, which a copy must have finished with when its call returns.
    Pageable,
}

/// A side of a copy that a worker can reach.
#[derive(Clone, Copy)]
pub struct RemoteSide {
    /// The side as the worker knows it.
    pub side: Side,
    /// A context of the worker that can reach the side.
    pub context: &'static Context,
    /// Whether the driver is certain to accept the side.
    pub validity: Validity,
}

/// Who can reach one side of a copy.
#[derive(Clone, Copy)]
pub enum Reachable {
    /// A worker can.
    ByWorker(RemoteSide),
    /// Only this process can.
    ByClient(Paging),
}

impl Reachable {
    /// Whether the side is on another server than a context's.
    pub fn is_foreign_to(&self, context: &Context) -> bool {
        matches!(self, Reachable::ByWorker(remote) if remote.context.session.number != context.session.number)
    }

    /// Whether the side, which has these rows, is host memory of any kind. That includes what the worker's driver takes
    /// for device memory, such as a managed variable.
    pub fn is_on_host(&self, rows: &Rows, regions: &Regions) -> bool {
        matches!(self, Reachable::ByClient(_)) || rows.span().is_ok_and(|span| regions.contains(span.start))
    }
}

/// Looks one side of a copy up, and checks that it lies within its allocation.
pub fn find(client: &mut Client, rows: &Rows, context: &'static Context) -> Outcome<Reachable> {
    let side = rows.side();
    let extent = rows.extent();
    let address = match side.base {
        MemoryRef::Device(address) | MemoryRef::Host(address) => address,
        MemoryRef::Array(id) => {
            let context = client.arrays.get(id)?.context;
            return Ok(Reachable::ByWorker(RemoteSide { side, context, validity: Validity::Uncertain }));
        }
    };
    let fits_row = extent[1..] == [1, 1] || side.origin[0].saturating_add(extent[0]) <= side.pitch_bytes;
    let fits_layer = extent[2] == 1 || side.origin[1].saturating_add(extent[1]) <= side.layer_rows;
    require(fits_row && fits_layer)?;
    let span = rows.span()?;
    let checked = |base, context| {
        Ok(Reachable::ByWorker(RemoteSide { side: Side { base, ..side }, context, validity: Validity::Certain }))
    };

    if let Some((region, offset)) = client.host.regions.find(address) {
        require(client.host.regions.covers(region, offset, span.end - address))?;
        let is_foreign = region.context.session.number != context.session.number;
        // The thread that receives a download must never wait for a page.
        if is_foreign && region.is_paged {
            return checked(MemoryRef::Device(address), region.context);
        }
        if region.access == GpuAccess::None || is_foreign {
            return Ok(Reachable::ByClient(Paging::Pinned));
        }
        return match region.source.is_placed_by_driver() || region.access == GpuAccess::OnCard {
            true => checked(MemoryRef::Device(address), context),
            false => checked(MemoryRef::Host(region.device_address + offset), context),
        };
    }
    if let Some(&Allocation { device: owner, .. }) = client.allocations.find(address) {
        require(client.allocations.covers(&span))?;
        graph_allocator::restore_address(client, address)?;
        let is_foreign = owner.session.number != context.session.number;
        let context = if is_foreign { life::any_on(client, owner.ordinal)? } else { context };
        return checked(MemoryRef::Device(address), context);
    }
    // What is in none of the tables is the program's own memory, or else the driver's.
    if matches!(side.base, MemoryRef::Host(_)) && addresses::is_readable(span.start) && !process()?.is_reserved(address)
    {
        return Ok(Reachable::ByClient(Paging::Pageable));
    }
    require(allocations::locate_in_driver(client, context, address)?.is_some_and(|range| span.end <= range.end))?;
    checked(MemoryRef::Device(address), context)
}

/// Returns what kind of memory a side is, for a trace of a copy in `context`.
pub fn kind_of(client: &Client, base: MemoryRef, reachable: Reachable, context: &Context) -> MemoryKind {
    let (MemoryRef::Device(address) | MemoryRef::Host(address)) = base else { return MemoryKind::Array };
    match (client.host.regions.find(address), reachable) {
        (Some((region, _)), _) => region.kind_for_trace(),
        (None, Reachable::ByClient(_)) => MemoryKind::Pageable,
        _ if client.allocations.find(address).is_some_and(|it| it.device.ordinal != context.ordinal()) => {
            MemoryKind::Peer
        }
        _ => MemoryKind::Device,
    }
}

/// Returns a copy with each side that is host memory at its host address.
pub fn at_host_addresses(regions: &Regions, copy: &RowCopy) -> Outcome<RowCopy> {
    Ok(RowCopy { from: regions.at_host_address(&copy.from)?, to: regions.at_host_address(&copy.to)? })
}

/// Returns the bits of the devices, other than a context's own, whose memory a copy uses.
pub fn peer_bits(table: &Allocations, copy: &RowCopy, context: &Context) -> u64 {
    let mut bits = 0;
    for rows in [&copy.from, &copy.to] {
        if let MemoryRef::Device(address) | MemoryRef::Host(address) = rows.side().base
            && let Some(allocation) = table.find(address)
            && allocation.device.ordinal != context.ordinal()
        {
            bits |= allocation.device.peer_bit();
        }
    }
    bits
}
