//! The calls that copy one run of bytes.

use outboard_protocol::calls::MemoryRef::{self, Device, Host};
use outboard_protocol::calls::{Side, Transfer};

use crate::prelude::*;

/// An address whose kind the call does not say is host memory unless our tables know better.
fn run(to: MemoryRef, from: MemoryRef, len_bytes: usize, stream: Option<Id>) -> Outcome {
    super::run(Transfer { from: Side::linear(from), to: Side::linear(to), extent: [len_bytes as u64, 1, 1] }, stream)
}

pub fn any(to: u64, from: u64, len_bytes: usize) -> Outcome {
    run(Host(to), Host(from), len_bytes, None)
}

pub fn any_async(to: u64, from: u64, len_bytes: usize, stream: Id) -> Outcome {
    run(Host(to), Host(from), len_bytes, Some(stream))
}

pub fn upload(to: u64, from: u64, len_bytes: usize) -> Outcome {
    run(Device(to), Host(from), len_bytes, None)
}

pub fn upload_async(to: u64, from: u64, len_bytes: usize, stream: Id) -> Outcome {
    run(Device(to), Host(from), len_bytes, Some(stream))
}

pub fn download(to: u64, from: u64, len_bytes: usize) -> Outcome {
    run(Host(to), Device(from), len_bytes, None)
}

pub fn download_async(to: u64, from: u64, len_bytes: usize, stream: Id) -> Outcome {
    run(Host(to), Device(from), len_bytes, Some(stream))
}

pub fn on_device(to: u64, from: u64, len_bytes: usize) -> Outcome {
    run(Device(to), Device(from), len_bytes, None)
}

pub fn on_device_async(to: u64, from: u64, len_bytes: usize, stream: Id) -> Outcome {
    run(Device(to), Device(from), len_bytes, Some(stream))
}

/// Ordered with all work in both contexts, before and after.
pub fn peer(to: u64, to_context: Id, from: u64, from_context: Id, len_bytes: usize) -> Outcome {
    super::shaped::between_contexts([to_context, from_context], || on_device(to, from, len_bytes))
}

pub fn peer_async(to: u64, _: Id, from: u64, _: Id, len_bytes: usize, stream: Id) -> Outcome {
    on_device_async(to, from, len_bytes, stream)
}

/// The legacy stream is not allowed for the newer calls.
pub(super) fn check_batch_stream(stream: Id) -> Outcome {
    require(!lock()?.lane(stream)?.is_legacy)
}

/// Copies in stream order, taking a pageable source at the call, suit every order of access that can be asked for,
/// unless the source is pinned and only valid during the call.
pub(super) fn honour_order(order: CUmemcpySrcAccessOrder, from: u64, stream: Id) -> Outcome {
    require((CU_MEMCPY_SRC_ACCESS_ORDER_STREAM..=CU_MEMCPY_SRC_ACCESS_ORDER_ANY).contains(&order))?;
    let wait = order == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL && lock()?.host.find(from).is_some();
    if wait { crate::order::synchronize_stream(stream) } else { Ok(()) }
}

pub fn with_attributes(to: u64, from: u64, len_bytes: usize, attributes: &CUmemcpyAttributes, stream: Id) -> Outcome {
    check_batch_stream(stream)?;
    any_async(to, from, len_bytes, stream)?;
    honour_order(attributes.srcAccessOrder, from, stream)
}

pub fn batch(
    tos: Items<u64>,
    froms: Items<u64>,
    lens: Items<usize>,
    count: usize,
    attributes: Items<CUmemcpyAttributes>,
    firsts: Items<usize>,
    attribute_count: usize,
    stream: Id,
) -> Outcome {
    let firsts = firsts.read(attribute_count)?;
    require(count > 0 && firsts.first() == Some(&0) && firsts.is_sorted())?;
    (0..count).try_for_each(|index| {
        let attributes = attributes.get(firsts.partition_point(|first| *first <= index) - 1)?;
        with_attributes(tos.get(index)?, froms.get(index)?, lens.get(index)?, &attributes, stream)
    })
}

pub fn batch_v1(
    tos: Items<u64>,
    froms: Items<u64>,
    lens: Items<usize>,
    count: usize,
    attributes: Items<CUmemcpyAttributes>,
    firsts: Items<usize>,
    attribute_count: usize,
    failed: Option<&mut usize>,
    stream: Id,
) -> Outcome {
    failed.into_iter().for_each(|failed| *failed = usize::MAX);
    batch(tos, froms, lens, count, attributes, firsts, attribute_count, stream)
}
