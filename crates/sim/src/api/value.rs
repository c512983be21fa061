//! Stream memory operations: waiting for values, and writing them.

use super::*;
use crate::space;
use crate::work::ValueOp;

fn checked(op: ValueOp) -> Result<ValueOp> {
    match op.access() {
        Some((size, writing)) => {
            require(writing || op.flags & CU_STREAM_WAIT_VALUE_FLUSH == 0, CUDA_ERROR_NOT_SUPPORTED)?;
            valid(op.flags < 4 && op.address.is_multiple_of(size) && space::read().covers(op.address, size, writing))?
        }
        None if op.operation == CU_STREAM_MEM_OP_BARRIER => {}
        None if matches!(op.operation, CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES | CU_STREAM_MEM_OP_ATOMIC_REDUCTION) => {
            return Err(CUDA_ERROR_NOT_SUPPORTED);
        }
        None => return Err(CUDA_ERROR_INVALID_VALUE),
    }
    Ok(op)
}

pub unsafe fn values(ops: *const CUstreamBatchMemOpParams, count: c_uint, flags: c_uint) -> Result<Work> {
    // Waits and writes have one layout.
    let read = |op: &CUstreamBatchMemOpParams| {
        let (it, is_wide) =
            (op.waitValue, matches!(op.operation, CU_STREAM_MEM_OP_WAIT_VALUE_64 | CU_STREAM_MEM_OP_WRITE_VALUE_64));
        let value = if is_wide { it.__bindgen_anon_1.value64 } else { it.__bindgen_anon_1.value.into() };
        checked(ValueOp { operation: it.operation, address: it.address, value, flags: it.flags })
    };
    valid(count <= 256 && flags == 0)?;
    list(ops, count as usize)?.iter().map(read).collect::<Result<_>>().map(Work::Values)
}

pub unsafe fn cuStreamBatchMemOp_v2(
    stream: CUstream,
    count: c_uint,
    ops: *mut CUstreamBatchMemOpParams,
    flags: c_uint,
) -> Result {
    enter()?.submit(stream.addr(), values(ops, count, flags)?)
}

macro_rules! value_ops {
    ($($name:ident $operation:ident $value:ty;)*) => {$(
        pub unsafe fn $name(stream: CUstream, address: CUdeviceptr, value: $value, flags: c_uint) -> Result {
            let op = ValueOp { operation: $operation, address, value: value.into(), flags };
            enter()?.submit(stream.addr(), Work::Values(vec![checked(op)?]))
        }
    )*};
}

value_ops! {
    cuStreamWaitValue32_v2 CU_STREAM_MEM_OP_WAIT_VALUE_32 u32;
    cuStreamWriteValue32_v2 CU_STREAM_MEM_OP_WRITE_VALUE_32 u32;
    cuStreamWriteValue64_v2 CU_STREAM_MEM_OP_WRITE_VALUE_64 u64;
}
