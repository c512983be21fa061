//! The driver's compiler and linker, with their options and logs.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{AddToLinker, JitOption, JitOptions, JitReport};

use super::handle::{AnyHandle, Handle};
use super::result::{CudaResult, output, status};
use super::table::Driver;

const MAX_LOG_BYTES: u32 = 16 << 20;

/// What the driver is asked to report of a compilation.
#[derive(Clone, Copy)]
pub(super) enum JitOutputs {
    TimeAndLogs,
    Logs,
    Nothing,
}

/// A list of options as the driver takes it. The pointers are valid for as long as their [`Jit`] lives.
#[derive(Clone, Copy)]
pub(super) struct RawOptions {
    pub count: u32,
    pub names: *mut CUjit_option,
    pub values: *mut *mut c_void,
}

/// The options of one compilation, and the buffers for its logs. No value from the client among them is a pointer.
pub(super) struct Jit {
    names: Vec<CUjit_option>,
    values: Vec<*mut c_void>,
    info_log: Vec<u8>,
    error_log: Vec<u8>,
    /// How many of the first options are outputs. The time comes first, and then the logs.
    output_count: usize,
}

impl Jit {
    /// Checks a client's options, and adds the outputs.
    pub fn new(wanted: &JitOptions) -> CudaResult<Jit> {
        if !wanted.values.iter().all(|option| JitOption::is_plain(option.name)) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let mut info_log = vec![0; wanted.info_log_bytes.min(MAX_LOG_BYTES) as usize];
        let mut error_log = vec![0; wanted.error_log_bytes.min(MAX_LOG_BYTES) as usize];
        let mut options = vec![(CU_JIT_WALL_TIME, 0)];
        if !info_log.is_empty() {
            options.push((CU_JIT_INFO_LOG_BUFFER, info_log.as_mut_ptr() as u64));
            options.push((CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, info_log.len() as u64));
        }
        if !error_log.is_empty() {
            options.push((CU_JIT_ERROR_LOG_BUFFER, error_log.as_mut_ptr() as u64));
            options.push((CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, error_log.len() as u64));
        }
        let output_count = options.len();
        options.extend(wanted.values.iter().map(|option| (option.name, option.value)));
        let (names, values) = options.into_iter().map(|(name, value)| (name, value as *mut c_void)).unzip();
        Ok(Jit { names, values, info_log, error_log, output_count })
    }

    /// Returns the options in the driver's form.
    pub fn raw(&mut self, outputs: JitOutputs) -> RawOptions {
        let first = match outputs {
            JitOutputs::TimeAndLogs => 0,
            JitOutputs::Logs => 1,
            JitOutputs::Nothing => self.output_count,
        };
        RawOptions {
            count: (self.names.len() - first) as u32,
            names: self.names[first..].as_mut_ptr(),
            values: self.values[first..].as_mut_ptr(),
        }
    }

    /// Returns what the driver has reported so far.
    pub fn report(&self) -> JitReport {
        let text = |log: &[u8]| log.iter().copied().take_while(|byte| *byte != 0).collect();
        // The driver writes the time over the option's value.
        let milliseconds = f32::from_bits(self.values[0] as usize as u32);
        JitReport { milliseconds, info_log: text(&self.info_log), error_log: text(&self.error_log) }
    }
}

/// The outcome of a compilation, which has logs whether or not it succeeded.
pub struct Compiled<T> {
    /// The time and the logs.
    pub report: JitReport,
    /// What was made, or the driver's error.
    pub result: CudaResult<T>,
}

/// One of the driver's linkers, with the options to which the driver writes for as long as the linker lives.
pub struct Linker {
    state: CUlinkState,
    jit: Jit,
}

impl Linker {
    /// Makes a linker.
    pub fn new(driver: &Driver, options: &JitOptions) -> CudaResult<Linker> {
        let mut jit = Jit::new(options)?;
        let RawOptions { count, names, values } = jit.raw(JitOutputs::TimeAndLogs);
        // SAFETY: the lists and the logs are on the heap, and the linker keeps them for as long as it is used.
        let state = output(|state| unsafe { (driver.cuLinkCreate_v2)(count, names, values, state) })?;
        Ok(Linker { state, jit })
    }

    /// Returns the linker's handle.
    pub fn handle(&self) -> AnyHandle {
        Handle(self.state).into()
    }

    /// Returns what the driver has reported of the linker as a whole.
    pub fn report(&self) -> JitReport {
        self.jit.report()
    }

    /// Adds an input. An error means that the options were refused before the driver was called.
    pub fn add(&mut self, driver: &Driver, request: &AddToLinker, mut input: Vec<u8>) -> CudaResult<Compiled<()>> {
        let mut jit = Jit::new(&request.options)?;
        let len = input.len();
        // The driver reads PTX up to its NUL, whatever its length is said to be.
        input.push(0);
        let data = input.as_mut_ptr().cast();
        let name = request.name.as_deref().map_or(null(), CStr::as_ptr);
        // The time is an option of the linker as a whole.
        let RawOptions { count, names, values } = jit.raw(JitOutputs::Logs);
        // SAFETY: the linker is alive, the input has `len` bytes and a NUL, and the name and options outlive the call.
        let code =
            unsafe { (driver.cuLinkAddData_v2)(self.state, request.kind, data, len, name, count, names, values) };
        Ok(Compiled { report: jit.report(), result: status(code) })
    }

    /// Links the inputs, and returns the image.
    pub fn complete(&mut self, driver: &Driver) -> CudaResult<Vec<u8>> {
        let mut image = null_mut();
        let mut len = 0;
        // SAFETY: the linker is alive, and the other pointers are to locals.
        status(unsafe { (driver.cuLinkComplete)(self.state, &mut image, &mut len) })?;
        // SAFETY: the linker owns these bytes until it is destroyed.
        Ok(unsafe { std::slice::from_raw_parts(image.cast::<u8>(), len) }.to_vec())
    }

    /// Destroys the linker.
    pub fn destroy(self, driver: &Driver) -> CudaResult {
        // SAFETY: the linker is alive, and this call consumes it.
        status(unsafe { (driver.cuLinkDestroy)(self.state) })
    }
}
