//! The library's exports: those that `build.rs` writes, and the few that no header declares in the usual form.

use std::ffi::{c_char, c_void};

use outboard_abi::nvml::*;

use super::guard::guard;
use super::pointers::{In, Out};
use super::{handlers, private_table};
use crate::outcome;

// In each `unsafe` block of this module, the program guarantees the pointers that the block wraps.
#[allow(non_snake_case, unused_variables, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    use outboard_abi::nvml::*;

    use crate::ffi::getters::GetterCall;
    use crate::ffi::guard::guard;
    use crate::ffi::handlers;
    use crate::ffi::pointers::*;
    use crate::machine;

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}

/// Returns Outboard's version. A server looks for this name, so that it never takes this library for NVIDIA's.
#[unsafe(no_mangle)]
extern "C" fn outboardRelease() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(result: nvmlReturn_t) -> *const c_char {
    outcome::describe(result).as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlGetBlacklistDeviceCount(count: *mut u32) -> nvmlReturn_t {
    // SAFETY: the program guarantees that the pointer is null or valid for this call.
    let count = unsafe { Out::new(count) };
    guard("nvmlGetBlacklistDeviceCount", || handlers::zero_count(count))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlInternalGetExportTable(table: *mut *const c_void, id: *const [u8; 16]) -> nvmlReturn_t {
    // SAFETY: the program guarantees that the pointer is null or valid for this call.
    let table = unsafe { Out::new(table) };
    // SAFETY: the program guarantees that the pointer is null or points to a table's id.
    let id = unsafe { In::new(id) };
    guard("nvmlInternalGetExportTable", || table.write(private_table::find(id.read()?)?))
}
