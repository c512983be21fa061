//! Traces one driver call: its records, and the subscriber's callbacks before and after it.

use std::ffi::CStr;

use outboard_abi::cuda::CUresult;
use outboard_protocol::calls::TypedId;
use zerocopy::IntoBytes;

use crate::client::root::lock;
use crate::objects::code::code_table::KernelHandle;
use crate::process::current;
use crate::profiler::clock::Conversion;
use crate::profiler::layouts::{self, CallRecord, ExternalIdRecord};
use crate::profiler::{activity, callbacks, external_ids};
use crate::sys::os;
use crate::sys::profiler_hooks::{Arguments, CallbackData, Site};
use crate::trace::listeners::Listener;
use crate::trace::{calls, operations};

/// What a profiler is told of a call.
pub struct CallFacts<'a> {
    /// CUPTI's number for the function.
    pub callback_id: u32,
    /// The call's arguments.
    pub arguments: Arguments<'a>,
    /// The handle of the kernel, if the call launches one.
    pub kernel: Option<u64>,
}

/// Makes a call while somebody traces. A function that CUPTI does not know has no `facts`.
pub fn observe(name: &'static str, facts: Option<CallFacts<'_>>, call: &mut dyn FnMut() -> CUresult) -> CUresult {
    let Some(correlation) = calls::begin() else { return call() };
    let hook = facts.as_ref().filter(|_| has_callbacks(name)).and_then(|it| callbacks::hook_for(it.callback_id));
    let mut callback = hook.zip(facts.as_ref()).map(|(hook, facts)| {
        let function = layouts::lasting(name);
        let kernel = facts.kernel.and_then(kernel_name);
        let mut own_word = 0;
        move |site| {
            let context = current::peek().map(|context| (context.id.bits(), operations::number_of(context.id)));
            let data = CallbackData { site, function, kernel, context, correlation, arguments: facts.arguments };
            hook.call(callbacks::DRIVER_DOMAIN, facts.callback_id, &data, &mut own_word);
        }
    });
    if let Some(callback) = &mut callback {
        callback(Site::Enter);
    }
    let start_ns = os::monotonic_ns();
    let result = call();
    let span_ns = start_ns..os::monotonic_ns();

    let has_profiler = [Listener::Kernels, Listener::Copies, Listener::Memsets, Listener::Calls].map(Listener::is_on);
    if calls::record(name, &span_ns) && has_profiler.contains(&true) {
        let clock = Conversion::new();
        let mut records = Vec::new();
        for (id_kind, id) in external_ids::newest().filter(|_| Listener::ExternalIds.is_on()) {
            let record =
                ExternalIdRecord { kind: layouts::EXTERNAL_CORRELATION, id_kind, id, correlation, reserved: 0 };
            records.push(record.as_bytes().to_vec());
        }
        if let Some(&CallFacts { callback_id, .. }) = facts.as_ref().filter(|_| Listener::Calls.is_on()) {
            let span = clock.span(&span_ns);
            let record = CallRecord {
                kind: layouts::DRIVER,
                callback_id,
                start: span.start,
                end: span.end,
                process: std::process::id(),
                thread: activity::thread_id(),
                correlation,
                result,
            };
            records.push(record.as_bytes().to_vec());
        }
        activity::deliver(&clock, records);
    }
    if let Some(callback) = &mut callback {
        callback(Site::Exit(result));
    }
    calls::end();
    result
}

/// Whether a function is reported to the subscriber. Those that build graphs are not, since a subscriber expects the
/// callbacks for the graph's resources with them.
fn has_callbacks(name: &str) -> bool {
    name.starts_with("cuGraphLaunch")
        || !(name.starts_with("cuGraph") || name.starts_with("cuStreamBeginCaptureToGraph"))
}

fn kernel_name(handle: u64) -> Option<&'static CStr> {
    let handle = KernelHandle::from_bits(handle).ok()?;
    Some(layouts::lasting(&lock().ok()?.code.name_of(handle).ok()?.to_string_lossy()))
}
