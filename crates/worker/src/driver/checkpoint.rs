//! The driver's checkpoints, which free all that a process has on its GPUs and make it again later.
//!
//! Between [`Driver::checkpoint`] and [`Driver::restore`], any other driver call would block for ever.

use outboard_abi::cuda::*;

use super::result::{CudaResult, status};
use super::table::Driver;

/// How long the driver may wait for the process's work. The caller has seen all work finish.
const LOCK_TIMEOUT_MILLISECONDS: u32 = 1000;

fn own_pid() -> i32 {
    std::process::id() as i32
}

impl Driver {
    /// Copies the process's contexts and device memory to host memory, and frees them on the GPUs.
    ///
    /// After an error, the process can use its GPUs as before.
    pub(crate) fn checkpoint(&self) -> CudaResult {
        let mut arguments = CUcheckpointLockArgs { timeoutMs: LOCK_TIMEOUT_MILLISECONDS, ..Default::default() };
        // SAFETY: the arguments live through the call.
        status(unsafe { (self.cuCheckpointProcessLock)(own_pid(), &mut arguments) })?;
        // SAFETY: the arguments are optional.
        let saved = status(unsafe { (self.cuCheckpointProcessCheckpoint)(own_pid(), std::ptr::null_mut()) });
        if saved.is_err() {
            self.unlock()?;
        }
        saved
    }

    /// Undoes [`Driver::checkpoint`]. With driver 580 a failure is final, even one for lack of memory.
    pub(crate) fn restore(&self) -> CudaResult {
        // SAFETY: the arguments are optional.
        status(unsafe { (self.cuCheckpointProcessRestore)(own_pid(), std::ptr::null_mut()) })?;
        self.unlock()
    }

    fn unlock(&self) -> CudaResult {
        // SAFETY: the arguments are optional.
        status(unsafe { (self.cuCheckpointProcessUnlock)(own_pid(), std::ptr::null_mut()) })
    }
}
