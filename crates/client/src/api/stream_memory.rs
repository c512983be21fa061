//! A stream's memory operations: waiting for a value, and writing one.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{self, Raw};

use crate::client::root::{Client, lock};
use crate::errors::Outcome;
use crate::hostmem::{exposure, patches};
use crate::memory::{allocations, graph_allocator};
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::ordering::host_writes::ANY_ADDRESS;
use crate::process::context::Context;
use crate::queue::send::{HasQueue, Validity};
use crate::transport::session::Session;

type Operation = flat::CUstreamBatchMemOpParams;

/// The driver takes fewer operations than this in one batch.
const BATCH_LIMIT: usize = 256;

/// Makes an operation that waits for a value or writes one. Both have the same layout.
pub fn value_operation(kind: CUstreamBatchMemOpType, address: u64, value: u64, flags: u32) -> Operation {
    let mut operation = Operation::default();
    let fields = operation.waitValue_mut();
    fields.operation = kind;
    fields.address = address;
    *fields.__bindgen_anon_1.value64_mut() = value;
    fields.flags = flags;
    operation
}

/// Whether any operation waits for a value, and so may hold its stream for as long as the program likes.
pub fn has_waits(operations: &[Operation]) -> bool {
    operations
        .iter()
        .any(|it| matches!(*it.operation(), CU_STREAM_MEM_OP_WAIT_VALUE_32 | CU_STREAM_MEM_OP_WAIT_VALUE_64))
}

/// Sees to it that the GPU can reach the operations' memory.
pub fn prepare(client: &mut Client, session: &Session, operations: &[Operation]) -> Outcome {
    for operation in operations {
        let address = match *operation.operation() {
            CU_STREAM_MEM_OP_ATOMIC_REDUCTION => operation.atomicReduction().address,
            _ => operation.waitValue().address,
        };
        exposure::expose(client, session, address)?;
        graph_allocator::restore_address(client, address)?;
    }
    Ok(())
}

/// For an operation that waits for a value or writes one, returns the value's size and the highest ordinary flags.
fn value_form(operation: &Operation) -> Option<(u64, u32)> {
    match *operation.operation() {
        CU_STREAM_MEM_OP_WAIT_VALUE_32 => Some((4, CU_STREAM_WAIT_VALUE_AND)),
        CU_STREAM_MEM_OP_WAIT_VALUE_64 => Some((8, CU_STREAM_WAIT_VALUE_AND)),
        CU_STREAM_MEM_OP_WRITE_VALUE_32 => Some((4, CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER)),
        CU_STREAM_MEM_OP_WRITE_VALUE_64 => Some((8, CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER)),
        _ => None,
    }
}

/// Checks an operation's address, and returns whether the driver is certain to accept the operation.
fn check(client: &mut Client, context: &Context, operation: &Operation) -> Outcome<bool> {
    let Some((len_bytes, max_flags)) = value_form(operation) else { return Ok(false) };
    let address = operation.waitValue().address;
    if client.allocations.find(address).is_none() && !client.host.regions.contains(address) {
        // A dry run would accept any address.
        allocations::locate_in_driver(client, context, address)?.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        return Ok(false);
    }
    Ok(operation.waitValue().flags <= max_flags && address.is_multiple_of(len_bytes))
}

/// Does the work of `cuStreamBatchMemOp`.
pub fn run(stream: StreamHandle, operations: Vec<Operation>) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, stream)?;
    prepare(client, stream.session(), &operations)?;
    let mut is_ordinary = (1..BATCH_LIMIT).contains(&operations.len());
    for operation in &operations {
        is_ordinary &= check(client, stream.context, operation)?;
    }
    let holds_stream = has_waits(&operations);
    patches::sync_before(client, stream)?;
    let request = calls::MemoryOperations { operations: operations.into_iter().map(Raw).collect() };
    client.submit(stream.target(), &request.into(), &[], Validity::certain_if(is_ordinary))?;
    if holds_stream {
        client.graphs.may_hold_streams |= stream.is_captured();
        // The program may fill a buffer for a later upload, and only then let the stream go on.
        client.queue.note_hold(stream, ANY_ADDRESS)?;
    }
    Ok(())
}

/// Handles `cuStreamWaitValue32`.
pub fn wait32(stream: StreamHandle, address: u64, value: u32, flags: u32) -> Outcome {
    run(stream, vec![value_operation(CU_STREAM_MEM_OP_WAIT_VALUE_32, address, value.into(), flags)])
}

/// Handles `cuStreamWaitValue64`.
pub fn wait64(stream: StreamHandle, address: u64, value: u64, flags: u32) -> Outcome {
    run(stream, vec![value_operation(CU_STREAM_MEM_OP_WAIT_VALUE_64, address, value, flags)])
}

/// Handles `cuStreamWriteValue32`.
pub fn write32(stream: StreamHandle, address: u64, value: u32, flags: u32) -> Outcome {
    run(stream, vec![value_operation(CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value.into(), flags)])
}

/// Handles `cuStreamWriteValue64`.
pub fn write64(stream: StreamHandle, address: u64, value: u64, flags: u32) -> Outcome {
    run(stream, vec![value_operation(CU_STREAM_MEM_OP_WRITE_VALUE_64, address, value, flags)])
}
