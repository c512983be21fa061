//! Making contexts, and destroying them with all that they hold.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, ContextId, ContextKind, StreamId};

use crate::api::wait;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, refuse, require};
use crate::hostmem::regions::RegionSource;
use crate::hostmem::{bounce, peer_copy, pinning};
use crate::memory::{allocator, credit, host_pools};
use crate::objects::code::loading;
use crate::objects::streams::{self, Stream, StreamRole};
use crate::objects::{arrays, captures};
use crate::ordering::stream_set::ContextRole;
use crate::process::connected::{self, device};
use crate::process::context::Context;
use crate::process::current;
use crate::process::device::Device;
use crate::process::ids::{self, Handle};
use crate::queue::send::{HasQueue, Validity};
use crate::queue::stream_ref::Scope;
use crate::stats::WaitCost;

/// Has the worker make a context, unless it has. The caller holds the context's `life_lock`, and not the client's lock.
pub fn start(context: &'static Context, kind: ContextKind) -> Outcome {
    if context.exists_in_worker.load(Acquire) {
        return Ok(());
    }
    let client = &mut lock()?;
    let legacy_stream = StreamId::new(context.session.number, ids::new_number());
    let request = calls::CreateContext { id: context.id, legacy_stream, device: context.device.index, kind };
    let call = client.queue.send(context.session.target().replying(), request)?;
    // The first credit comes in the same round trip.
    credit::refill(client, context.device)?;
    let reply = client.reply_to(call)?;
    credit::collect_refill(client, context.device, WaitCost::NoRoundTrip)?;

    let record = client.contexts.get(context.id)?;
    record.info = reply.into_answer::<calls::CreateContext>()?;
    record.awaited_event = None;
    streams::add(client, legacy_stream, Stream::new(context, StreamRole::Legacy, 0, 0));
    context.exists_in_worker.store(true, Release);
    loading::load_libraries_eagerly(client, context);
    Ok(())
}

/// Destroys a context's objects, and the context in the worker. The caller holds the same as for [`start`].
pub fn stop(context: &'static Context) -> Outcome {
    if !context.exists_in_worker.load(Acquire) {
        return Ok(());
    }
    // The runtime drops its own state here, and calls the driver to do so.
    context.storage.run_destructors(context.id);
    let client = &mut lock()?;
    context.is_active.store(false, Release);
    context.exists_in_worker.store(false, Release);
    forget_contents(client, context);

    // Mostly the process is exiting, and need not wait. A failure, though, must not be heard of after it is cleared.
    let validity = Validity::certain_if(context.check().is_ok());
    let destroyed = client.submit(context.target(), &calls::DestroyContext.into(), &[], validity);
    context.failure.store(CUDA_SUCCESS, Release);
    context.unique_id.store(ids::new_number(), Release);
    destroyed
}

/// Waits for a context's work, and frees all that dies with the context. Errors are ignored, since what a failed
/// context answers is no reason to keep it.
fn forget_contents(client: &mut Client, context: &'static Context) {
    let id = context.id;
    captures::abandon_all_of(client, context);
    let _ = wait::until_finished(client, Scope::Context(context));
    client.graph_buffers.forget_context(id);
    let _ =
        host_pools::free_regions(client, |region| region.context.id == id && region.source != RegionSource::Mapping);
    let _ = bounce::free(client, context);
    let _ = peer_copy::free(client, context);
    let _ = pinning::free_staging(client, context);
    let _ = allocator::free_all_of(client, context);
    let _ = arrays::forget_all_of(client, id);
    let _ = loading::refund_variables(client, |_, owner| owner == id);
    client.textures.forget_context(id);
    client.events.forget_context(id);
    client.code.forget_context(id);
    streams::forget_context(client, id);
}

/// Returns a context in which to ask about a device: the current one if it is on that device, or else the primary one.
pub fn any_on(client: &mut Client, ordinal: CUdevice) -> Outcome<&'static Context> {
    let primary = connected::primary_context(ordinal)?;
    if let Some(context) = current::context().ok().filter(|context| context.ordinal() == ordinal) {
        return Ok(context);
    }
    if !primary.exists_in_worker.load(Acquire) {
        client.unlocked(|| {
            let _life = primary.life_lock.lock();
            start(primary, ContextKind::Primary)
        })?;
    }
    Ok(primary)
}

/// Checks the flags of a context.
pub fn check_flags(flags: u32) -> Outcome {
    require(flags & !CU_CTX_FLAGS_MASK == 0 && (flags & CU_CTX_SCHED_MASK).count_ones() <= 1)
}

/// Makes a context other than a primary one.
pub fn make(device: &'static Device, role: ContextRole, kind: ContextKind) -> Outcome<&'static Context> {
    let context = Context::new(device, role);
    lock()?.contexts.add(context);
    if let Err(error) = start(context, kind) {
        lock()?.contexts.remove(context);
        return Err(error);
    }
    context.is_active.store(true, Release);
    Ok(context)
}

/// Destroys a context other than a primary one.
pub fn unmake(context: &'static Context) -> Outcome {
    let _life = context.life_lock.lock();
    let stopped = stop(context);
    lock()?.contexts.remove(context);
    if current::peek().is_some_and(|top| top.id == context.id) {
        current::pop();
    }
    stopped
}

/// Handles `cuCtxCreate_v2`.
pub fn create(out: &mut Handle<ContextId>, flags: u32, ordinal: CUdevice) -> Outcome {
    check_flags(flags)?;
    let context = make(device(ordinal)?, ContextRole::Created, ContextKind::Created { flags })?;
    context.flags.store(flags, Relaxed);
    current::push(context);
    *out = context.id.into();
    Ok(())
}

/// Handles `cuCtxCreate_v3`.
pub fn create_v3(
    out: &mut Handle<ContextId>,
    _list: u64,
    affinity_count: i32,
    flags: u32,
    ordinal: CUdevice,
) -> Outcome {
    if affinity_count > 0 { Err(CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY) } else { create(out, flags, ordinal) }
}

/// Handles `cuCtxCreate_v4`.
pub fn create_v4(
    out: &mut Handle<ContextId>,
    params: Option<&CUctxCreateParams>,
    flags: u32,
    ordinal: CUdevice,
) -> Outcome {
    if params.is_some_and(|params| !params.cigParams.is_null()) {
        return refuse("a context shared with graphics");
    }
    create_v3(out, 0, params.map_or(0, |params| params.numExecAffinityParams), flags, ordinal)
}

/// Handles `cuCtxDestroy`.
pub fn destroy(id: Option<ContextId>) -> Outcome {
    let context = lock()?.contexts.get(id.ok_or(CUDA_ERROR_INVALID_VALUE)?)?.context;
    if context.role == ContextRole::Created { unmake(context) } else { Err(CUDA_ERROR_INVALID_CONTEXT) }
}

/// Handles `cuCtxAttach`.
pub fn attach(out: &mut Handle<ContextId>, flags: u32) -> Outcome {
    require(flags == 0)?;
    let context = current::context()?;
    lock()?.contexts.get(context.id)?.attach_count += 1;
    *out = context.id.into();
    Ok(())
}

/// Handles `cuCtxDetach`. Whoever made a context is attached to it too, and the last to detach destroys it.
pub fn detach(id: Option<ContextId>) -> Outcome {
    let mut client = lock()?;
    let record = client.contexts.get(id.ok_or(CUDA_ERROR_INVALID_VALUE)?)?;
    if record.attach_count > 0 {
        record.attach_count -= 1;
        return Ok(());
    }
    drop(client);
    destroy(id)
}
