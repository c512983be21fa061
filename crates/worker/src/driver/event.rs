//! Events. The program's own are created and destroyed by forwarded calls.

use outboard_abi::cuda::*;

use super::handle::{EventHandle, Handle, StreamHandle};
use super::result::{CudaResult, output, status};
use super::table::Driver;

impl Driver {
    /// Makes an event for the worker's own use, which keeps no time.
    pub(crate) fn create_untimed_event(&self) -> CudaResult<EventHandle> {
        // SAFETY: the only pointer is the output.
        output(|event| unsafe { (self.cuEventCreate)(event, CU_EVENT_DISABLE_TIMING) }).map(Handle)
    }

    /// Destroys an event.
    pub(crate) fn destroy_event(&self, event: EventHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuEventDestroy_v2)(event.0) })
    }

    /// Records an event after a stream's work so far.
    pub(crate) fn record_event(&self, event: EventHandle, stream: StreamHandle) -> CudaResult {
        // SAFETY: both handles are the driver's own.
        status(unsafe { (self.cuEventRecord)(event.0, stream.0) })
    }

    /// As [`Driver::record_event`], with the flags of `cuEventRecordWithFlags`.
    pub(crate) fn record_event_with_flags(&self, event: EventHandle, stream: StreamHandle, flags: u32) -> CudaResult {
        // SAFETY: both handles are the driver's own.
        status(unsafe { (self.cuEventRecordWithFlags)(event.0, stream.0, flags) })
    }

    /// Whether the work before an event's latest record has finished.
    pub(crate) fn is_event_done(&self, event: EventHandle) -> CudaResult<bool> {
        // SAFETY: the handle is the driver's own.
        match unsafe { (self.cuEventQuery)(event.0) } {
            CUDA_SUCCESS => Ok(true),
            CUDA_ERROR_NOT_READY => Ok(false),
            error => Err(error),
        }
    }

    /// Waits until an event is done.
    pub(crate) fn synchronize_event(&self, event: EventHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own.
        status(unsafe { (self.cuEventSynchronize)(event.0) })
    }

    /// Returns the time between two events that are done.
    pub(crate) fn elapsed_milliseconds(&self, start: EventHandle, end: EventHandle) -> CudaResult<f32> {
        // SAFETY: both handles are the driver's own, and the only other pointer is the output.
        output(|milliseconds| unsafe { (self.cuEventElapsedTime)(milliseconds, start.0, end.0) })
    }
}
