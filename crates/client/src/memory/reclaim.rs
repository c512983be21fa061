//! Finds credit for new memory: from the server, or else from memory that is no longer needed.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, Room};

use crate::errors::Outcome;
use crate::hostmem::graph_buffers;
use crate::memory::deferred::{self, HasDeferredCleanups};
use crate::memory::graph_holdings::{self, HasGraphHoldings};
use crate::memory::heap::{self, HasHeaps};
use crate::memory::host_pools::{self, HasHostPools};
use crate::memory::{credit, pools};
use crate::process::context::Context;
use crate::process::device::Device;
use crate::queue::stream_ref::Scope;
use crate::queue::waits;
use crate::stats::WaitCost;

/// The client's lock, held, with access to all parts that may have memory to give up.
pub trait HasDeviceMemory: HasHostPools + HasGraphHoldings + HasDeferredCleanups {}

impl<L: HasHostPools + HasGraphHoldings + HasDeferredCleanups> HasDeviceMemory for L {}

/// What a call does if the only memory left is in use by unfinished work.
#[derive(Clone, Copy, PartialEq)]
pub enum IfInUse {
    /// It waits for that work.
    Wait,
    /// It reports out-of-memory.
    Fail,
}

/// Gives up some memory that is no longer needed, or reports out-of-memory if there is none.
pub fn free_something(lock: &mut impl HasDeviceMemory, device: &Device, if_in_use: IfInUse) -> Outcome {
    if deferred::run_due(lock)? || heap::trim(lock, device, 0)? || graph_holdings::trim(lock, device)? {
        return Ok(());
    }
    let has_waited = if_in_use == IfInUse::Wait
        && (pools::wait_for_freed(lock)?
            || deferred::wait_for_all(lock)?
            || graph_holdings::wait_for_launches(lock, device)?);
    if has_waited { Ok(()) } else { Err(CUDA_ERROR_OUT_OF_MEMORY) }
}

/// Takes one step towards a credit of `bytes`, or reports out-of-memory if no step is left.
pub fn raise_credit(lock: &mut impl HasDeviceMemory, device: &Device, bytes: u64, if_in_use: IfInUse) -> Outcome {
    if credit::ask_for(lock, device, bytes)? {
        return Ok(());
    }
    match free_something(lock, device, if_in_use) {
        Err(CUDA_ERROR_OUT_OF_MEMORY) if if_in_use == IfInUse::Wait => move_mirrors_to_host(lock, device, bytes),
        freed => freed,
    }
}

/// Has card mirrors make room for a credit of `bytes`, or reports out-of-memory if they cannot.
fn move_mirrors_to_host(lock: &mut impl HasDeviceMemory, device: &Device, bytes: u64) -> Outcome {
    let session = device.session;
    let has_card_mirrors = lock.host().of(session).mirrors.table.lock().card_mirrors().next().is_some();
    if !has_card_mirrors {
        return Err(CUDA_ERROR_OUT_OF_MEMORY);
    }
    let need_bytes = bytes.saturating_sub(lock.credits().of(device).bytes);
    match lock.ask(session.target(), calls::MakeRoom { device: device.index, need_bytes })? {
        Room::Made => Ok(()),
        Room::InUse => waits::wait_for_scope(lock, Scope::Session(session)),
        Room::Lacking => Err(CUDA_ERROR_OUT_OF_MEMORY),
    }
}

/// Pays for memory outside the heap.
pub fn spend(lock: &mut impl HasDeviceMemory, device: &Device, bytes: u64) -> Outcome {
    while lock.credits().of(device).bytes < bytes {
        raise_credit(lock, device, bytes, IfInUse::Wait)?;
    }
    lock.credits().of(device).bytes -= bytes;
    Ok(())
}

/// Pays for memory that the driver allocates by itself. That cannot be swapped, so the server may refuse even what the
/// credit covers.
pub fn spend_on_fixed(lock: &mut impl HasDeviceMemory, context: &Context, bytes: u64) -> Outcome {
    spend(lock, context.device, bytes)?;
    let charged = lock.ask(context.target(), calls::Charge { device: context.device.index, bytes: bytes as i64 });
    if charged.is_err() {
        let _ = credit::refund(lock, context.device, bytes);
    }
    charged
}

/// Gives back all unspent credit, before a call for which the driver takes memory that the credit may count on.
pub fn leave_room_for_driver(lock: &mut impl HasHeaps, device: &Device) -> Outcome {
    credit::collect_refill(lock, device, WaitCost::RoundTrip)?;
    heap::trim(lock, device, 0)?;
    let bytes = lock.credits().of(device).bytes;
    credit::give_back(lock, device, bytes)
}

/// Frees what the end of some work may have made free.
pub fn after_wait(lock: &mut impl HasDeviceMemory) -> Outcome {
    deferred::run_due(lock)?;
    graph_buffers::free_unheld(lock)?;
    host_pools::trim(lock, |_, pool| pool.release_threshold_bytes)?;
    pools::release_beyond_thresholds(lock)
}
