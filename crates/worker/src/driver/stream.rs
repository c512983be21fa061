//! Streams, and their operations on words of memory.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::Raw;

use super::handle::{EventHandle, Handle, StreamHandle};
use super::result::{CudaResult, output, status};
use super::table::Driver;

impl Driver {
    /// Makes a stream for the worker's own use, which takes no part in the legacy stream's implicit order.
    pub(crate) fn create_private_stream(&self) -> CudaResult<StreamHandle> {
        // SAFETY: the only pointer is the output.
        output(|stream| unsafe { (self.cuStreamCreate)(stream, CU_STREAM_NON_BLOCKING) }).map(Handle)
    }

    /// Makes a stream in the current context.
    pub(crate) fn create_stream(&self, flags: u32, priority: i32) -> CudaResult<StreamHandle> {
        // SAFETY: the only pointer is the output.
        output(|stream| unsafe { (self.cuStreamCreateWithPriority)(stream, flags, priority) }).map(Handle)
    }

    /// Destroys a stream. Its work goes on.
    pub(crate) fn destroy_stream(&self, stream: StreamHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuStreamDestroy_v2)(stream.0) })
    }

    /// Whether a stream has finished all its work.
    pub(crate) fn is_stream_done(&self, stream: StreamHandle) -> CudaResult<bool> {
        // SAFETY: the handle is the driver's own.
        match unsafe { (self.cuStreamQuery)(stream.0) } {
            CUDA_SUCCESS => Ok(true),
            CUDA_ERROR_NOT_READY => Ok(false),
            error => Err(error),
        }
    }

    /// Waits until a stream has finished all its work.
    pub(crate) fn synchronize_stream(&self, stream: StreamHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuStreamSynchronize)(stream.0) })
    }

    /// Makes a stream's later work wait for an event.
    pub(crate) fn wait_for_event(&self, stream: StreamHandle, event: EventHandle) -> CudaResult {
        // SAFETY: both handles are the driver's own.
        status(unsafe { (self.cuStreamWaitEvent)(stream.0, event.0, CU_EVENT_WAIT_DEFAULT) })
    }

    /// Has a stream write a word of memory that the GPU can reach.
    pub(crate) fn write_word(&self, stream: StreamHandle, address: CUdeviceptr, value: u32) -> CudaResult {
        // SAFETY: the handle is the driver's own, and only the GPU uses the address.
        status(unsafe { (self.cuStreamWriteValue32_v2)(stream.0, address, value, CU_STREAM_WRITE_VALUE_DEFAULT) })
    }

    /// Has a stream wait until a word of memory has reached `value`. The comparison allows for wrapping around.
    pub(crate) fn wait_for_word(&self, stream: StreamHandle, address: CUdeviceptr, value: u32) -> CudaResult {
        // SAFETY: the handle is the driver's own, and only the GPU uses the address.
        status(unsafe { (self.cuStreamWaitValue32_v2)(stream.0, address, value, CU_STREAM_WAIT_VALUE_GEQ) })
    }

    /// Puts a batch of operations on words of memory into a stream.
    pub(crate) fn batch_memory_operations(
        &self,
        stream: StreamHandle,
        operations: &[Raw<flat::CUstreamBatchMemOpParams>],
    ) -> CudaResult {
        let mut operations = Vec::from_iter(operations.iter().map(|operation| operation.0));
        let count = operations.len() as u32;
        // SAFETY: the handle is the driver's own, and the list holds `count` operations.
        status(unsafe { (self.cuStreamBatchMemOp_v2)(stream.0, count, operations.as_mut_ptr().cast(), 0) })
    }
}
