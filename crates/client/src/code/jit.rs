//! Options for the driver's compiler. They mix numbers, the program's log buffers, and outputs that are written back
//! into the list of values.

use outboard_protocol::calls::{JitOption, JitOptions, JitReport};

use crate::prelude::*;

/// The program's buffer for a log: its address, its capacity, and where the length written goes.
#[derive(Clone, Copy, Default)]
struct Log {
    buffer: u64,
    capacity: u32,
    length: u64,
}

/// Holds addresses that the program must keep valid: for the call, or for a linker until it is destroyed.
#[derive(Clone, Default)]
pub struct Options {
    pub wanted: JitOptions,
    time: u64,
    info: Log,
    errors: Log,
}

impl Options {
    pub fn read(count: u32, names: Items<CUjit_option>, values: Items<u64>) -> Outcome<Options> {
        let mut options = Options::default();
        for index in 0..count as usize {
            let (name, slot) = (names.get(index)?, values.address() + 8 * index as u64);
            require(!values.is_null())?;
            // The program need not have set the value of an output, or of an option that has none.
            let has_value = !matches!(name, CU_JIT_WALL_TIME | CU_JIT_TARGET_FROM_CUCONTEXT);
            let value = if has_value { values.get(index)? } else { 0 };
            match name {
                CU_JIT_WALL_TIME => options.time = slot,
                CU_JIT_INFO_LOG_BUFFER => options.info.buffer = value,
                CU_JIT_ERROR_LOG_BUFFER => options.errors.buffer = value,
                CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES => {
                    (options.info.capacity, options.info.length) = (value as u32, slot)
                }
                CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES => {
                    (options.errors.capacity, options.errors.length) = (value as u32, slot)
                }
                _ if JitOption::is_plain(name) => options.wanted.values.push(JitOption { name, value }),
                ..CU_JIT_NUM_OPTIONS => {
                    return refuse(format_args!("compiler option {name}, which holds host addresses,"));
                }
                _ => return Err(CUDA_ERROR_INVALID_VALUE),
            }
        }
        let capacity = |log: Log| if log.buffer == 0 { 0 } else { log.capacity };
        (options.wanted.info_log_bytes, options.wanted.error_log_bytes) =
            (capacity(options.info), capacity(options.errors));
        Ok(options)
    }

    pub fn wants_report(&self) -> bool {
        self.time != 0 || self.wanted.info_log_bytes != 0 || self.wanted.error_log_bytes != 0
    }

    /// For use after the call, when the program's addresses are no longer valid.
    pub fn without_report(&self) -> Options {
        Options {
            wanted: JitOptions { values: self.wanted.values.clone(), ..Default::default() },
            ..Default::default()
        }
    }

    /// Writes a report where the program asked.
    pub fn report(&self, report: JitReport) -> Outcome {
        for (log, text) in [(self.info, report.info_log), (self.errors, report.error_log)] {
            if log.buffer != 0 && log.capacity != 0 {
                Items::at(log.length).set(0, Items::at(log.buffer).write_text(&text, log.capacity as usize)?)?;
            }
        }
        if self.time == 0 { Ok(()) } else { Items::at(self.time).set(0, report.milliseconds) }
    }
}
