//! The options and logs of the driver's compiler.

use std::ffi::c_void;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{JitOption, JitOptions, JitReport};

use crate::worker::Outcome;

const MAX_LOG_BYTES: u32 = 16 << 20;

/// Options in the driver's form. The driver keeps writing to a linker's for as long as the linker lives.
pub struct Jit {
    options: Vec<CUjit_option>,
    values: Vec<*mut c_void>,
    logs: [Vec<u8>; 2],
    /// The first options are outputs: the time, and then the logs.
    output_count: usize,
}

/// What the driver is asked to report.
pub enum Outputs {
    All,
    Logs,
    None,
}

impl Jit {
    pub fn new(wanted: &JitOptions) -> Outcome<Jit> {
        if !wanted.values.iter().all(|option| JitOption::is_plain(option.name)) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let mut logs =
            [wanted.info_log_bytes, wanted.error_log_bytes].map(|len| vec![0; len.min(MAX_LOG_BYTES) as usize]);
        let mut all = vec![(CU_JIT_WALL_TIME, 0)];
        for (log, option) in logs.iter_mut().zip([CU_JIT_INFO_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER]) {
            if !log.is_empty() {
                // Each buffer's option is followed by the one for its size.
                all.extend([(option, log.as_mut_ptr() as u64), (option + 1, log.len() as u64)]);
            }
        }
        let plain = wanted.values.iter().map(|option| (option.name, option.value));
        let (options, values) =
            all.iter().copied().chain(plain).map(|(option, value)| (option, value as *mut c_void)).unzip();
        Ok(Jit { options, values, logs, output_count: all.len() })
    }

    /// The count, the options and their values, as the driver takes them.
    pub fn parts(&mut self, outputs: Outputs) -> (u32, *mut CUjit_option, *mut *mut c_void) {
        let first = match outputs {
            Outputs::All => 0,
            Outputs::Logs => 1,
            Outputs::None => self.output_count,
        };
        let (options, values) = (&mut self.options[first..], &mut self.values[first..]);
        (options.len() as u32, options.as_mut_ptr(), values.as_mut_ptr())
    }

    pub fn report(&self) -> JitReport {
        let text = |log: &Vec<u8>| log.iter().copied().take_while(|byte| *byte != 0).collect();
        let milliseconds = f32::from_bits(self.values[0] as usize as u32);
        JitReport { milliseconds, info_log: text(&self.logs[0]), error_log: text(&self.logs[1]) }
    }
}
