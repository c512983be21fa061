//! Checkpoints of the calling process. Its memory stays where it is, and only stops counting against the devices.

use std::sync::Mutex;

use super::*;
use crate::{ledger, lock};

static PROCESS_STATE: Mutex<CUprocessState> = Mutex::new(CU_PROCESS_STATE_RUNNING);

/// Changes the process's state from one to another, if `action` succeeds.
fn change(pid: c_int, from: CUprocessState, to: CUprocessState, action: impl FnOnce() -> Result) -> Result {
    require(pid as u32 == std::process::id(), CUDA_ERROR_NOT_SUPPORTED)?;
    let mut state = lock(&PROCESS_STATE);
    require(*state == from, CUDA_ERROR_ILLEGAL_STATE)?;
    action()?;
    *state = to;
    state::set_locked(to != CU_PROCESS_STATE_RUNNING);
    Ok(())
}

/// Keeps the process from making other calls.
pub fn cuCheckpointProcessLock(pid: c_int, _: *mut CUcheckpointLockArgs) -> Result {
    change(pid, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED, check_callable)
}

/// Frees the process's device memory for others. As in NVIDIA's driver, managed variables prevent that.
pub fn cuCheckpointProcessCheckpoint(pid: c_int, _: *mut CUcheckpointCheckpointArgs) -> Result {
    change(pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED, || {
        let state = state::lock_for_engine();
        let mut globals = state.modules.values().flat_map(|module| &module.instance.program.globals);
        require(!globals.any(|global| global.is_managed), CUDA_ERROR_NOT_SUPPORTED)?;
        ledger::give_up_all()
    })
}

/// Takes the process's device memory back.
pub fn cuCheckpointProcessRestore(pid: c_int, _: *mut CUcheckpointRestoreArgs) -> Result {
    change(pid, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED, ledger::take_all_back)
}

/// Lets the process make calls again.
pub fn cuCheckpointProcessUnlock(pid: c_int, _: *mut CUcheckpointUnlockArgs) -> Result {
    change(pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING, || Ok(()))
}
