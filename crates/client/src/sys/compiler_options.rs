//! Options for the driver's compiler. They mix numbers, the program's log buffers, and outputs that are written back
//! into the list of values.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{JitOption, JitOptions, JitReport};

use crate::errors::{Outcome, refuse, require};
use crate::sys::pointer::Ptr;

/// The program's buffer for a log.
#[derive(Clone, Copy, Default)]
struct Log {
    buffer_address: u64,
    capacity: u32,
    /// Where the length of the text goes.
    length_address: u64,
}

impl Log {
    fn usable_capacity(self) -> u32 {
        if self.buffer_address == 0 { 0 } else { self.capacity }
    }
}

/// The options of one call, with the places for its outputs.
#[derive(Clone, Default)]
pub struct CompilerOptions {
    /// What the worker is told.
    pub wanted: JitOptions,
    time_address: u64,
    info: Log,
    errors: Log,
}

impl CompilerOptions {
    /// Reads the program's two lists.
    ///
    /// # Safety
    /// Each list must have `count` items. `values` and the log buffers in it must stay writable while reports are
    /// written: during the call, or for a linker until it is destroyed.
    pub unsafe fn read(count: u32, names: Ptr<CUjit_option>, values: Ptr<u64>) -> Outcome<CompilerOptions> {
        let mut options = CompilerOptions::default();
        for index in 0..count as usize {
            // SAFETY: the caller vouches for the list.
            let name = unsafe { names.item(index).read() }?;
            let slot = values.item(index);
            require(!slot.is_null())?;
            let value = match name {
                // The program need not have set the value of an output, or of an option that has none.
                CU_JIT_WALL_TIME | CU_JIT_TARGET_FROM_CUCONTEXT => 0,
                // SAFETY: the caller vouches for the list.
                _ => unsafe { slot.read() }?,
            };
            options.set(name, value, slot.address())?;
        }
        options.wanted.info_log_bytes = options.info.usable_capacity();
        options.wanted.error_log_bytes = options.errors.usable_capacity();
        Ok(options)
    }

    fn set(&mut self, name: CUjit_option, value: u64, slot_address: u64) -> Outcome {
        match name {
            CU_JIT_WALL_TIME => self.time_address = slot_address,
            CU_JIT_INFO_LOG_BUFFER => self.info.buffer_address = value,
            CU_JIT_ERROR_LOG_BUFFER => self.errors.buffer_address = value,
            CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES => {
                self.info.capacity = value as u32;
                self.info.length_address = slot_address;
            }
            CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES => {
                self.errors.capacity = value as u32;
                self.errors.length_address = slot_address;
            }
            _ if JitOption::is_plain(name) => self.wanted.values.push(JitOption { name, value }),
            ..CU_JIT_NUM_OPTIONS => return refuse(format_args!("compiler option {name}, which holds host addresses,")),
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        }
        Ok(())
    }

    /// Whether the program has asked for a log or for the compiler's time.
    pub fn wants_report(&self) -> bool {
        self.time_address != 0 || self.wanted.info_log_bytes != 0 || self.wanted.error_log_bytes != 0
    }

    /// Returns the options for use after the call, when the program's addresses are no longer valid.
    pub fn without_report(&self) -> CompilerOptions {
        let wanted = JitOptions { values: self.wanted.values.clone(), ..Default::default() };
        CompilerOptions { wanted, ..Default::default() }
    }

    /// Writes a report where the program asked.
    pub fn write_report(&self, report: JitReport) -> Outcome {
        for (log, text) in [(self.info, report.info_log), (self.errors, report.error_log)] {
            if log.usable_capacity() == 0 {
                continue;
            }
            // SAFETY: whoever read the options vouched for the buffer, and for the list that holds its length.
            unsafe {
                let len = Ptr::at(log.buffer_address).write_text(log.capacity as usize, &text)?;
                Ptr::at(log.length_address).write(len)?;
            }
        }
        if self.time_address != 0 {
            // SAFETY: whoever read the options vouched for the list that holds the time.
            unsafe { Ptr::at(self.time_address).write(report.milliseconds) }?;
        }
        Ok(())
    }
}
