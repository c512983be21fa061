//! Ends a short wait sooner. Asking the driver about an event takes about 2 µs each time, so the stream writes a word of
//! pinned memory instead, which can be watched for nothing. A fault writes no word, so a late flag gives way to an event.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;

use crate::id::Id;
use crate::worker::{Outcome, Worker};

/// After this long, the cost of an event no longer matters.
const TRUSTED_FOR: Duration = Duration::from_micros(50);

/// Stands for the first marker of its stream, and must be dropped with it: the word is in that marker's staging.
pub struct Flag {
    pub stream: Id,
    word: *mut u32,
    planted: Instant,
}

impl Flag {
    fn word(&self) -> &AtomicU32 {
        // SAFETY: a slot is aligned, and stays lent for as long as the flag lives. Only the GPU writes it meanwhile.
        unsafe { AtomicU32::from_ptr(self.word) }
    }

    pub fn is_raised(&self) -> bool {
        self.word().load(Acquire) != 0
    }

    /// Whether a flag that is still down is answer enough.
    pub fn is_trusted(&self) -> bool {
        self.planted.elapsed() < TRUSTED_FOR
    }
}

impl Worker {
    /// Has the stream raise a flag after its work so far. Its next marker must follow at once.
    pub fn plant_flag(&mut self, id: Id) -> Outcome<Flag> {
        let stream = self.stream(id)?;
        let (context, raw) = (stream.context, stream.raw);
        let slot = self.stage(context, size_of::<u32>())?;
        let (address, planted) = (slot.address(), Instant::now());
        self.stream(id)?.unmarked.slots.push((slot, None));
        let flag = Flag { stream: id, word: address as *mut u32, planted };
        flag.word().store(0, Relaxed);
        self.enter(context)?;
        cu!(self.driver, cuStreamWriteValue32_v2(raw, address, 1, CU_STREAM_WRITE_VALUE_DEFAULT)).map(|()| flag)
    }
}
