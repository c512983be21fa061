//! Stream memory operations: waiting for a value in memory, and writing one.
#![allow(unsafe_code)]

use super::*;
use crate::raw::Access;
use crate::space;
use crate::transfer::MemOp;

fn check(op: &MemOp) -> Result {
    let Some((size, access)) = MemOp::access_of(op.operation) else {
        return match op.operation {
            CU_STREAM_MEM_OP_BARRIER => Ok(()),
            CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES | CU_STREAM_MEM_OP_ATOMIC_REDUCTION => Err(CUDA_ERROR_NOT_SUPPORTED),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        };
    };
    require(access == Access::Write || op.flags & CU_STREAM_WAIT_VALUE_FLUSH == 0, CUDA_ERROR_NOT_SUPPORTED)?;
    valid(op.flags < 4 && op.address.is_multiple_of(size as u64))?;
    valid(space::read().covers(op.address, size as u64, access))
}

/// Reads one of a caller's operations, and only the fields that its kind has.
///
/// # Safety
/// The union must hold the member that `operation` names.
unsafe fn read_op(params: &CUstreamBatchMemOpParams) -> MemOp {
    // SAFETY: every member starts with `operation`, and the caller vouches for the member that it names. A wait and a
    // write have the same layout.
    unsafe {
        let operation = params.operation;
        let value = match MemOp::access_of(operation) {
            Some((4, _)) => params.waitValue.__bindgen_anon_1.value.into(),
            Some(_) => params.waitValue.__bindgen_anon_1.value64,
            None if operation == CU_STREAM_MEM_OP_BARRIER => {
                return MemOp { operation, address: 0, value: 0, flags: params.memoryBarrier.flags };
            }
            None => return MemOp { operation, address: 0, value: 0, flags: 0 },
        };
        MemOp { operation, address: params.waitValue.address, value, flags: params.waitValue.flags }
    }
}

/// Reads and checks a batch of operations.
///
/// # Safety
/// `params` must be null or have `count` elements, each of which holds the member that its `operation` names.
pub unsafe fn read_batch(params: *const CUstreamBatchMemOpParams, count: c_uint, flags: c_uint) -> Result<Work> {
    valid(count <= 256 && flags == 0)?;
    let mut ops = Vec::new();
    // SAFETY: the caller vouches for the array.
    for params in unsafe { slice(params, count as usize) }? {
        // SAFETY: the caller vouches for each element.
        let op = unsafe { read_op(params) };
        check(&op)?;
        ops.push(op);
    }
    Ok(Work::MemOps(ops))
}

/// Gives a stream a batch of operations.
///
/// # Safety
/// As for [`read_batch`].
pub unsafe fn cuStreamBatchMemOp_v2(
    stream: StreamId,
    count: c_uint,
    params: *mut CUstreamBatchMemOpParams,
    flags: c_uint,
) -> Result {
    let mut state = lock_state()?;
    // SAFETY: the caller vouches for the array.
    let work = unsafe { read_batch(params, count, flags) }?;
    state.submit(stream, work)
}

fn submit_one(stream: StreamId, op: MemOp) -> Result {
    let mut state = lock_state()?;
    check(&op)?;
    state.submit(stream, Work::MemOps(vec![op]))
}

/// Makes a stream wait until a value of 32 bits meets the condition in `flags`.
pub fn cuStreamWaitValue32_v2(stream: StreamId, address: CUdeviceptr, value: u32, flags: c_uint) -> Result {
    submit_one(stream, MemOp { operation: CU_STREAM_MEM_OP_WAIT_VALUE_32, address, value: value.into(), flags })
}

/// Makes a stream write a value of 32 bits.
pub fn cuStreamWriteValue32_v2(stream: StreamId, address: CUdeviceptr, value: u32, flags: c_uint) -> Result {
    submit_one(stream, MemOp { operation: CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value: value.into(), flags })
}

/// Makes a stream write a value of 64 bits.
pub fn cuStreamWriteValue64_v2(stream: StreamId, address: CUdeviceptr, value: u64, flags: c_uint) -> Result {
    submit_one(stream, MemOp { operation: CU_STREAM_MEM_OP_WRITE_VALUE_64, address, value, flags })
}
