//! Memsets.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_abi::flat::Flat;
use outboard_pool::trace::{MemoryKind, WorkKind};

use crate::api::wait;
use crate::client::root::lock;
use crate::errors::{Outcome, require};
use crate::hostmem::{exposure, patches};
use crate::memory::{allocations, graph_allocator};
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::queue::forward::{self, PackedCall};
use crate::queue::stream_ref::Scope;
use crate::queue::tracing;

/// A type of value that memory can be filled with. It knows the driver's calls for its width.
pub trait Element: Flat + Into<u32> {
    /// Packs a memset of one row.
    fn pack_row(to: u64, value: Self, count: usize) -> PackedCall<'static>;
    /// Packs a memset of several rows.
    fn pack_rows(to: u64, pitch: usize, value: Self, width: usize, height: usize) -> PackedCall<'static>;
}

macro_rules! elements {
    ($($ty:ty: $one_row:path, $several_rows:path;)*) => {$(
        impl Element for $ty {
            fn pack_row(to: u64, value: $ty, count: usize) -> PackedCall<'static> {
                $one_row(to, value, count, ())
            }

            fn pack_rows(to: u64, pitch: usize, value: $ty, width: usize, height: usize) -> PackedCall<'static> {
                $several_rows(to, pitch, value, width, height, ())
            }
        }
    )*};
}

elements! {
    u8: forward::cuMemsetD8Async, forward::cuMemsetD2D8Async;
    u16: forward::cuMemsetD16Async, forward::cuMemsetD2D16Async;
    u32: forward::cuMemsetD32Async, forward::cuMemsetD2D32Async;
}

/// Returns the addresses from the first byte of a memset to the last, if its shape is valid.
fn span_of(address: u64, pitch: usize, element_bytes: usize, width: usize, height: usize) -> Option<Range<u64>> {
    let pitch = if height == 1 { 0 } else { pitch };
    let row_bytes = width.checked_mul(element_bytes).filter(|row_bytes| height == 1 || *row_bytes <= pitch)?;
    let len_bytes = pitch.checked_mul(height - 1)?.checked_add(row_bytes)?;
    let is_aligned = (address as usize | pitch).is_multiple_of(element_bytes);
    is_aligned.then_some(address..address.checked_add(len_bytes as u64)?)
}

/// With no stream, the memset is ordered in the default stream, and blocks if the program can see the memory.
fn fill<T: Element>(
    address: u64,
    pitch: usize,
    value: T,
    width: usize,
    height: usize,
    handle: Option<StreamHandle>,
) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, handle.unwrap_or(StreamHandle::DEFAULT))?;
    if width == 0 || height == 0 {
        return Ok(());
    }
    let span = span_of(address, pitch, size_of::<T>(), width, height).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let mut to = address;
    let mut kind = MemoryKind::Device;
    if let Some((region, offset)) = client.host.regions.find(address) {
        require(client.host.regions.covers(region, offset, span.end - address))?;
        to = region.device_address + offset;
        kind = region.kind_for_trace();
    } else if client.allocations.find(address).is_some() {
        require(client.allocations.covers(&span))?;
    } else {
        let found = allocations::locate_in_driver(client, stream.context, address)?;
        require(found.is_some_and(|range| span.end <= range.end))?;
    }

    graph_allocator::restore_address(client, address)?;
    let is_on_host = kind != MemoryKind::Device;
    if is_on_host {
        exposure::expose(client, stream.session(), address)?;
        patches::sync_before(client, stream)?;
    }
    let call = if height == 1 { T::pack_row(to, value, width) } else { T::pack_rows(to, pitch, value, width, height) };
    let bytes = (size_of::<T>() * width * height) as u64;
    let is_async = handle.is_some();
    let _traced = tracing::begin(stream, || Some(WorkKind::Memset { to: kind, value: value.into(), bytes, is_async }));
    call.queue(client, stream.target())?;
    if handle.is_none() && (is_on_host || client.allocations.wants_sync_memops()) {
        wait::until_finished(client, Scope::Stream(stream))?;
    }
    Ok(())
}

/// Handles `cuMemsetD8` and its wider forms.
pub fn row<T: Element>(to: u64, value: T, count: usize) -> Outcome {
    fill(to, 0, value, count, 1, None)
}

/// Handles `cuMemsetD8Async` and its wider forms.
pub fn row_async<T: Element>(to: u64, value: T, count: usize, stream: StreamHandle) -> Outcome {
    fill(to, 0, value, count, 1, Some(stream))
}

/// Handles `cuMemsetD2D8` and its wider forms.
pub fn plane<T: Element>(to: u64, pitch: usize, value: T, width: usize, height: usize) -> Outcome {
    fill(to, pitch, value, width, height, None)
}

/// Handles `cuMemsetD2D8Async` and its wider forms.
pub fn plane_async<T: Element>(
    to: u64,
    pitch: usize,
    value: T,
    width: usize,
    height: usize,
    stream: StreamHandle,
) -> Outcome {
    fill(to, pitch, value, width, height, Some(stream))
}
