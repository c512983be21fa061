//! Uses the parts of a driver that open files or load libraries only when a program first needs them, so that a
//! sandbox which is too tight for this machine shows when the server starts.

use std::ptr::null_mut;

use crate::Driver;
use anyhow::Result;
use outboard_abi::cuda::*;

use super::check;

const PTX: &std::ffi::CStr = c".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n";

/// What it makes lasts until the process exits.
pub fn exercise(driver: &Driver) -> Result<()> {
    let (mut context, mut module, mut function, mut pinned) = (null_mut(), null_mut(), null_mut(), null_mut());
    // SAFETY: the pointers are to locals of the types that the calls write, and the handles are the driver's own.
    unsafe {
        check("cuDevicePrimaryCtxRetain", (driver.cuDevicePrimaryCtxRetain)(&mut context, 0))?;
        check("cuCtxSetCurrent", (driver.cuCtxSetCurrent)(context))?;
        check("cuMemHostAlloc", (driver.cuMemHostAlloc)(&mut pinned, 4096, CU_MEMHOSTALLOC_DEVICEMAP))?;
        check("cuModuleLoadData", (driver.cuModuleLoadData)(&mut module, PTX.as_ptr().cast()))?;
        check("cuModuleGetFunction", (driver.cuModuleGetFunction)(&mut function, module, c"nothing".as_ptr()))
    }
}
