//! The memory that a call puts into a graph by its address.
//!
//! The driver refuses such a call unless the memory is there. A graph may outlive the memory, so a replay has to know.

use std::ops::Range;

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_abi::table::Opcode;
use outboard_protocol::calls::{NodeParams, Raw, Request, Transfer};
use zerocopy::FromBytes;

use crate::connection::Call;

/// Returns the ranges of host and device addresses that a call copies, fills or waits on.
pub fn memory_named_by(call: &Call) -> Vec<Range<u64>> {
    match &call.request {
        Request::CopyMemory(it) => of_copy(&it.transfer),
        Request::MemoryOperations(it) => of_operations(&it.operations),
        Request::Forwarded(it) => Vec::from_iter(of_memset(it.opcode, &call.payload)),
        Request::AddNode(it) => of_node(&it.params),
        Request::SetNodeParams(it) => of_node(&it.params),
        _ => Vec::new(),
    }
}

fn of_node(params: &NodeParams) -> Vec<Range<u64>> {
    match params {
        NodeParams::Copy { copy, .. } => of_copy(copy),
        NodeParams::MemoryOperations { operations, .. } => of_operations(operations),
        NodeParams::Memset { params: Raw(it), .. } => {
            Vec::from_iter(rows(it.dst, it.pitch as u64, it.elementSize.into(), it.width as u64, it.height as u64))
        }
        _ => Vec::new(),
    }
}

fn of_copy(copy: &Transfer) -> Vec<Range<u64>> {
    [copy.from, copy.to].iter().filter_map(|side| side.span(copy.extent)).collect()
}

fn of_operations(operations: &[Raw<flat::CUstreamBatchMemOpParams>]) -> Vec<Range<u64>> {
    let has_address = |Raw(it): &&Raw<flat::CUstreamBatchMemOpParams>| {
        !matches!(*it.operation(), CU_STREAM_MEM_OP_BARRIER | CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES)
    };
    // A word is aligned, so it lies in the same allocation as its first byte.
    operations.iter().filter(has_address).filter_map(|Raw(it)| rows(it.waitValue().address, 0, 1, 1, 1)).collect()
}

/// Reads the inputs of a forwarded memset, in the order that the table of calls gives them.
fn of_memset(opcode: Opcode, mut inputs: &[u8]) -> Option<Range<u64>> {
    let (element_bytes, has_rows) = match opcode {
        Opcode::cuMemsetD8Async => (1, false),
        Opcode::cuMemsetD16Async => (2, false),
        Opcode::cuMemsetD32Async => (4, false),
        Opcode::cuMemsetD2D8Async => (1, true),
        Opcode::cuMemsetD2D16Async => (2, true),
        Opcode::cuMemsetD2D32Async => (4, true),
        _ => return None,
    };
    let number = |inputs: &mut &[u8]| u64::read_from_bytes(inputs.split_off(..size_of::<u64>())?).ok();
    let address = number(&mut inputs)?;
    let pitch_bytes = if has_rows { number(&mut inputs)? } else { 0 };
    let _value = inputs.split_off(..element_bytes)?;
    let width = number(&mut inputs)?;
    let height = if has_rows { number(&mut inputs)? } else { 1 };
    rows(address, pitch_bytes, element_bytes as u64, width, height)
}

/// Returns the addresses from the first byte of some rows to the last, unless there is no row or they overflow.
fn rows(address: u64, pitch_bytes: u64, element_bytes: u64, width: u64, height: u64) -> Option<Range<u64>> {
    let last_row = address.checked_add(height.checked_sub(1)?.checked_mul(pitch_bytes)?)?;
    Some(address..last_row.checked_add(width.checked_mul(element_bytes)?)?)
}
