//! CUPTI's activity interface: which records a profiler wants, and filling its buffers with them.
//!
//! Buffers are asked for and filled on the program's threads, at the end of a driver call and in a flush.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use parking_lot::Mutex;

use crate::client::startup;
use crate::profiler::clock::Conversion;
use crate::profiler::layouts::{self, CONCURRENT_KERNEL, DRIVER, EXTERNAL_CORRELATION, KERNEL, MEMCPY, MEMSET};
use crate::profiler::results::{CuptiResult, Error, refuse};
use crate::sys::os;
use crate::sys::profiler_hooks::{Buffer, BufferHooks};
use crate::trace::listeners::Listener;
use crate::trace::{calls, operations};

/// The kinds that PyTorch and JAX ask for by default and can do without, and of which there are no records: runtime
/// calls, which show as the driver's, NVTX's markers and their data, CUPTI's own overhead, and copies between peers,
/// which show as plain copies.
const KINDS_WITHOUT_RECORDS: [u32; 5] = [5, 12, 13, 17, 22];

const LISTENERS: [(u32, Listener); 6] = [
    (MEMCPY, Listener::Copies),
    (MEMSET, Listener::Memsets),
    (KERNEL, Listener::Kernels),
    (CONCURRENT_KERNEL, Listener::Kernels),
    (DRIVER, Listener::Calls),
    (EXTERNAL_CORRELATION, Listener::ExternalIds),
];

/// `CUPTI_ACTIVITY_FLAG_FLUSH_FORCED`.
const FORCED: u32 = 1;

/// The profiler's functions for buffers, and the buffer that is being filled.
static BUFFERS: Mutex<(Option<BufferHooks>, Option<Buffer>)> = Mutex::new((None, None));
/// The kind under which the profiler last asked for kernels.
static KERNEL_KIND: AtomicU32 = AtomicU32::new(CONCURRENT_KERNEL);
static WANTS_KERNELS_THREAD_IDS: AtomicBool = AtomicBool::new(false);

fn listener_for(kind: u32) -> Option<Listener> {
    LISTENERS.iter().find(|(known, _)| *known == kind).map(|(_, listener)| *listener)
}

/// Handles `cuptiActivityEnable`.
pub fn enable(kind: u32) -> CuptiResult {
    let Some(listener) = listener_for(kind) else {
        let is_harmless = KINDS_WITHOUT_RECORDS.contains(&kind);
        return if is_harmless { Ok(()) } else { refuse(format_args!("cuptiActivityEnable for the kind {kind}")) };
    };
    if let Listener::Kernels = listener {
        KERNEL_KIND.store(kind, Relaxed);
    }
    listener.switch(true);
    startup::prepare_timing();
    Ok(())
}

/// Handles `cuptiActivityDisable`. Work that has been sent still gets its records.
pub fn disable(kind: u32) -> CuptiResult {
    if let Some(listener) = listener_for(kind) {
        listener.switch(false);
    }
    Ok(())
}

/// Has further buffers come from a profiler's functions.
pub fn set_hooks(hooks: BufferHooks) {
    BUFFERS.lock().0 = Some(hooks);
}

/// Handles `cuptiSetThreadIdType`: 0 asks for the C library's names of threads, and 1 for the kernel's.
pub fn set_thread_id_type(which: u32) -> CuptiResult {
    if which > 1 {
        return Err(Error::InvalidParameter);
    }
    WANTS_KERNELS_THREAD_IDS.store(which == 1, Relaxed);
    Ok(())
}

/// Returns the calling thread as records name it.
pub fn thread_id() -> u32 {
    if WANTS_KERNELS_THREAD_IDS.load(Relaxed) { os::thread_id() } else { os::this_thread().0 as u32 }
}

/// Adds records to the buffer, and after them those of the work that has finished.
pub fn deliver(clock: &Conversion, records: Vec<Vec<u8>>) {
    // The lock is taken first, so that a flush cannot pass records that another thread has taken.
    let (hooks, current) = &mut *BUFFERS.lock();
    let kernel_kind = KERNEL_KIND.load(Relaxed);
    let work = operations::take_for_profiler();
    let work = work.iter().map(|work| layouts::of_work(work, clock.span(&work.span_ns), kernel_kind));
    for record in records.into_iter().chain(work) {
        if current.as_mut().is_some_and(|buffer| buffer.push(&record)) {
            continue;
        }
        if let Some(full) = current.take() {
            full.complete();
        }
        *current = hooks.and_then(BufferHooks::request);
        if !current.as_mut().is_some_and(|buffer| buffer.push(&record)) {
            operations::count_dropped_for_profiler(1);
        }
    }
}

/// Handles `cuptiActivityFlushAll`. Only a forced flush waits for the records of work that may still be running.
pub fn flush(flags: u32) -> CuptiResult {
    if flags & FORCED != 0 {
        operations::wait_for_all();
    }
    // The profiler's functions may call the driver. Inside a call, that adds no records.
    let is_outermost = calls::begin().is_some();
    deliver(&Conversion::new(), Vec::new());
    let buffer = BUFFERS.lock().1.take();
    if let Some(buffer) = buffer {
        buffer.complete();
    }
    if is_outermost {
        calls::end();
    }
    Ok(())
}

/// Stops all records, and hands over those so far.
pub fn finalize() -> CuptiResult {
    LISTENERS.iter().for_each(|(_, listener)| listener.switch(false));
    flush(FORCED)
}
