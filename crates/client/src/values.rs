//! Stream memory operations: waiting for a value, and writing one.

use crate::flatten;
use crate::order::ANYWHERE;
use crate::prelude::*;

type Operation = flat::CUstreamBatchMemOpParams;

impl Client {
    /// Makes the operations' memory reachable, and says whether any of them waits.
    pub fn prepare_operations(&mut self, session: &'static Session, operations: &[Operation]) -> Outcome<bool> {
        let mut waits = false;
        for operation in operations {
            let kind = *operation.operation();
            waits |= matches!(kind, CU_STREAM_MEM_OP_WAIT_VALUE_32 | CU_STREAM_MEM_OP_WAIT_VALUE_64);
            let reduces = kind == CU_STREAM_MEM_OP_ATOMIC_REDUCTION;
            let address = if reduces { operation.atomicReduction().address } else { operation.waitValue().address };
            self.reach_address(session, address)?;
            self.restore_graph_allocation(address)?;
        }
        Ok(waits)
    }

    /// Whether an operation is an ordinary one on memory that we know.
    fn is_sure(&self, operation: &Operation) -> bool {
        let (address, flags) = (operation.waitValue().address, operation.waitValue().flags);
        let (len, max_flags) = match *operation.operation() {
            CU_STREAM_MEM_OP_WAIT_VALUE_32 => (4, CU_STREAM_WAIT_VALUE_AND),
            CU_STREAM_MEM_OP_WAIT_VALUE_64 => (8, CU_STREAM_WAIT_VALUE_AND),
            CU_STREAM_MEM_OP_WRITE_VALUE_32 => (4, CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER),
            CU_STREAM_MEM_OP_WRITE_VALUE_64 => (8, CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER),
            _ => return false,
        };
        flags <= max_flags
            && address % len == 0
            && (self.memory.find(address).is_some() || self.host.find(address).is_some())
    }
}

fn is_on_value(operation: &Operation) -> bool {
    matches!(
        *operation.operation(),
        CU_STREAM_MEM_OP_WAIT_VALUE_32
            | CU_STREAM_MEM_OP_WAIT_VALUE_64
            | CU_STREAM_MEM_OP_WRITE_VALUE_32
            | CU_STREAM_MEM_OP_WRITE_VALUE_64
    )
}

fn run(stream: Id, operations: Vec<Operation>) -> Outcome {
    let mut client = lock()?;
    let lane = client.work_lane(stream)?;
    let waits = client.prepare_operations(lane.context.session, &operations)?;
    for operation in operations.iter().filter(|operation| is_on_value(operation)) {
        // A dry run would accept any address.
        let address = operation.waitValue().address;
        if client.memory.find(address).is_none() && client.host.find(address).is_none() {
            client.locate_in_driver(lane.context, address)?.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        }
    }
    let sure = (1..256).contains(&operations.len()) && operations.iter().all(|operation| client.is_sure(operation));
    client.step_before(lane)?;
    client.submit(
        lane.target(),
        &calls::MemoryOperations { operations: operations.into_iter().map(Raw).collect() }.into(),
        &[],
        sure,
    )?;
    client.graphs.has_gates |= waits && lane.capture.is_some();
    // The program may fill a buffer for a later upload, and only then let the stream go on.
    if waits { client.note_hold(lane, ANYWHERE) } else { Ok(()) }
}

fn single(kind: CUstreamBatchMemOpType, stream: Id, address: u64, value: u64, flags: u32) -> Outcome {
    run(stream, vec![flatten::value_operation(kind, address, value, flags)])
}

pub fn wait32(stream: Id, address: u64, value: u32, flags: u32) -> Outcome {
    single(CU_STREAM_MEM_OP_WAIT_VALUE_32, stream, address, value.into(), flags)
}

pub fn wait64(stream: Id, address: u64, value: u64, flags: u32) -> Outcome {
    single(CU_STREAM_MEM_OP_WAIT_VALUE_64, stream, address, value, flags)
}

pub fn write32(stream: Id, address: u64, value: u32, flags: u32) -> Outcome {
    single(CU_STREAM_MEM_OP_WRITE_VALUE_32, stream, address, value.into(), flags)
}

pub fn write64(stream: Id, address: u64, value: u64, flags: u32) -> Outcome {
    single(CU_STREAM_MEM_OP_WRITE_VALUE_64, stream, address, value, flags)
}

pub fn batch(stream: Id, count: u32, operations: Items<CUstreamBatchMemOpParams>, flags: u32) -> Outcome {
    require(flags == 0)?;
    run(stream, operations.read_flat(count as usize)?)
}
