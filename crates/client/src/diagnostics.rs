//! The profiler's switches and the driver's log. No profiler can attach through Outboard, and with none NVIDIA's driver
//! does nothing at the switches either. The log is always empty: Outboard explains errors on standard error.

use crate::prelude::*;

pub fn switch_profiler() -> Outcome {
    current().map(drop)
}

pub fn log_position(out: &mut CUlogIterator, flags: u32) -> Outcome {
    require(flags == 0).map(|()| *out = 0)
}

pub fn log_to_memory(_: Option<&mut CUlogIterator>, buffer: Items<u8>, len_bytes: &mut usize, flags: u32) -> Outcome {
    require(flags == 0)?;
    buffer.write_text(b"", *len_bytes).map(|len| *len_bytes = len)
}
