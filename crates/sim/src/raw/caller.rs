//! What a caller lends the simulator beyond the end of a call: host memory, functions and log buffers.
//!
//! A driver function makes each of these values once, on the strength of CUDA's rules for that function. The rest of
//! the simulator can then use the value in safe code.

use std::ffi::{c_char, c_uint, c_void};

use outboard_abi::cuda::*;

use super::{Access, Bytes};

/// Host memory that the caller owns: a registered range, or the pageable end of a copy.
pub struct CallerMemory {
    address: u64,
    len_bytes: u64,
    access: Access,
}

impl CallerMemory {
    /// Takes the caller's word for a range of memory.
    ///
    /// # Safety
    /// The address must not be null. Whenever the simulator touches a byte of the range, that byte must allow `access`.
    pub unsafe fn new(address: u64, len_bytes: u64, access: Access) -> CallerMemory {
        CallerMemory { address, len_bytes, access }
    }

    /// Returns a view of the range.
    pub fn bytes(&self) -> Bytes<'_> {
        // SAFETY: the caller of `new` vouched for the range.
        unsafe { Bytes::from_raw(self.address as *mut u8, self.len_bytes as usize, self.access) }
    }
}

/// A function of the caller's with its argument: a stream's host function, or a user object's destructor.
#[derive(Clone, Copy)]
pub struct HostFunction {
    function: unsafe extern "C" fn(*mut c_void),
    /// The argument, as a number so that it can go to another thread.
    data: usize,
}

impl HostFunction {
    /// Takes the caller's word for a function. Fails if the function is null.
    ///
    /// # Safety
    /// Calling `function(data)` must be sound on any thread, each time that CUDA's rules say that it is called.
    pub unsafe fn new(function: CUhostFn, data: *mut c_void) -> crate::Result<HostFunction> {
        Ok(HostFunction { function: function.ok_or(CUDA_ERROR_INVALID_VALUE)?, data: data as usize })
    }

    /// Calls the function.
    pub fn call(self) {
        // SAFETY: the caller of `new` vouched for the function and its argument.
        unsafe { (self.function)(self.data as *mut c_void) }
    }

    /// Returns the function and its argument as a host node's parameters.
    pub fn node_params(self) -> CUDA_HOST_NODE_PARAMS {
        CUDA_HOST_NODE_PARAMS { fn_: Some(self.function), userData: self.data as *mut c_void }
    }
}

/// A C value with pointers in it, which is kept only to be returned by a later query.
#[derive(Clone, Copy)]
pub struct Verbatim<T>(pub T);

// SAFETY: the structure is plain data, and the simulator never follows the pointers of a stored one.
unsafe impl Send for Verbatim<CUDA_MEMCPY3D> {}
// SAFETY: as for `Send`, and the structure has no interior mutability.
unsafe impl Sync for Verbatim<CUDA_MEMCPY3D> {}
// SAFETY: the union is plain data, and the simulator never follows the pointers of a stored one.
unsafe impl Send for Verbatim<CUlaunchAttributeValue> {}

/// One of the JIT's logs. Each pointer is null if the caller gave no such option.
struct Log {
    buffer: *mut c_char,
    /// The buffer's size. It is read once, since the option that gives it is overwritten by the log's length.
    capacity_bytes: usize,
    len_slot: *mut *mut c_void,
}

/// The outputs among a caller's JIT options: the two logs and the time taken. The other options mean nothing here.
pub struct JitLogs {
    info: Log,
    error: Log,
    time_slot: *mut *mut c_void,
}

// SAFETY: the caller of `new` vouched for the pointers on whichever thread makes the calls that report.
unsafe impl Send for JitLogs {}

impl JitLogs {
    /// Finds the outputs in a list of options.
    ///
    /// # Safety
    /// `names` and `values` must each be null or have `count` elements. `values`, and the log buffers that it names,
    /// must be writable at each call of `report`.
    pub unsafe fn new(count: c_uint, names: *const CUjit_option, values: *mut *mut c_void) -> JitLogs {
        let count = if names.is_null() || values.is_null() { 0 } else { count as usize };
        let slot = |name| {
            // SAFETY: the caller vouches that `names` has `count` elements.
            let index = (0..count).find(|&index| unsafe { names.add(index).read() } == name);
            index.map_or(std::ptr::null_mut(), |index| values.wrapping_add(index))
        };
        // SAFETY: a slot is null or an element of `values`, for which the caller vouches.
        let value = |name| unsafe { slot(name).as_ref() }.copied().unwrap_or_default();
        let log = |buffer, size| Log {
            buffer: value(buffer).cast(),
            capacity_bytes: value(size).addr() as c_uint as usize,
            len_slot: slot(size),
        };
        JitLogs {
            info: log(CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES),
            error: log(CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES),
            time_slot: slot(CU_JIT_WALL_TIME),
        }
    }

    /// Writes as much of `error_text` as fits to the error log, empties the information log, and reports a time of 0.
    pub fn report(&mut self, error_text: &str) {
        for (log, text) in [(&self.info, ""), (&self.error, error_text)] {
            let mut len = 0;
            if !log.buffer.is_null() && log.capacity_bytes > 0 {
                len = text.len().min(log.capacity_bytes - 1);
                // SAFETY: the caller of `new` vouched for the buffer, in which the text and its NUL fit.
                unsafe {
                    log.buffer.copy_from(text.as_ptr().cast(), len);
                    log.buffer.add(len).write(0);
                }
            }
            if !log.len_slot.is_null() {
                // SAFETY: the slot is an element of `values`, for which the caller of `new` vouched.
                unsafe { log.len_slot.write(len as *mut c_void) };
            }
        }
        if !self.time_slot.is_null() {
            // SAFETY: the slot is an element of `values`, for which the caller of `new` vouched.
            unsafe { self.time_slot.write(std::ptr::null_mut()) };
        }
    }
}
