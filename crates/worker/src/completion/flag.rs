//! Ends a short wait sooner than an event could.
//!
//! Asking the driver about an event takes about 2 µs each time. So the stream writes a word of pinned memory instead,
//! which can be watched for nothing. A kernel that faults writes no word, so a late flag gives way to an event.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, StreamId};

use super::stream::{Stream, UsedSlot};
use crate::driver::{CudaResult, Driver, StagingWord};
use crate::hostmem::HostMemory;
use crate::objects::Contexts;

/// After this long, the cost of an event no longer matters.
const TIMEOUT: Duration = Duration::from_micros(50);

/// A word that stands in for the event of a stream's first marker. The word lies in that marker's staging.
pub struct Flag {
    /// The stream that will raise the flag.
    pub stream: StreamId,
    context: ContextId,
    word: StagingWord,
    since: Instant,
}

impl Flag {
    /// Has a stream raise a new flag after its work so far. The stream's next marker must follow at once.
    pub fn put_into(
        driver: &Driver,
        id: StreamId,
        stream: &mut Stream,
        contexts: &mut Contexts,
        host_memory: &mut HostMemory,
    ) -> CudaResult<Flag> {
        let slot = host_memory.take_slot(stream.context, size_of::<u32>(), contexts)?;
        let word = slot.first_word().ok_or(CUDA_ERROR_UNKNOWN)?;
        stream.unmarked.slots.push(UsedSlot { slot, download: None });
        let flag = Flag { stream: id, context: stream.context, word, since: Instant::now() };
        flag.word(host_memory).ok_or(CUDA_ERROR_UNKNOWN)?.store(0, Relaxed);
        contexts.enter(stream.context)?;
        driver.write_word(stream.handle, word.address(), 1)?;
        Ok(flag)
    }

    /// Returns the flag's word, which is zero until the flag is raised.
    pub fn word<'a>(&self, host_memory: &'a HostMemory) -> Option<&'a AtomicU32> {
        host_memory.staging.pool(self.context).ok()?.word(self.word)
    }

    /// Whether the stream has finished the work before the flag.
    pub fn is_raised(&self, host_memory: &HostMemory) -> bool {
        self.word(host_memory).is_some_and(|word| word.load(Acquire) != 0)
    }

    /// Whether the flag has been down for so long that the driver should be asked.
    pub fn is_late(&self) -> bool {
        self.since.elapsed() >= TIMEOUT
    }
}
