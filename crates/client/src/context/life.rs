//! Making contexts, and destroying them with all that they hold.

use std::sync::atomic::Ordering::*;

use outboard_protocol::calls::ContextKind;

use super::current;
use crate::client::answer_to;
use crate::device::device;
use crate::order::Scope;
use crate::prelude::*;
use crate::session::Fence;

/// Has the worker make a context, unless it has. The caller holds the context's `life`, and not the client's lock.
pub fn start(context: &'static Context, kind: ContextKind) -> Outcome {
    if context.alive.load(Acquire) {
        return Ok(());
    }
    let mut client = lock()?;
    let legacy_stream = client.new_id(Kind::Stream, context.session);
    let request = calls::CreateContext {
        id: context.id.typed()?,
        legacy_stream: legacy_stream.typed()?,
        device: context.device()?.index,
        kind,
    };
    let created = client.post(context.session.target().replying(), &request.into(), &[], Fence::Plain)?;
    // The first credit comes in the same round trip.
    client.refill_credit(context.ordinal)?;
    let reply = client.unlocked(|| created.reply())?;
    client.collect_refill(context.ordinal, false)?;
    let info = reply.result.and_then(|()| answer_to::<calls::CreateContext>(&reply.answer))?;
    let record = client.record(context.id)?;
    (record.info, record.legacy_stream, record.awaited) = (info, legacy_stream, Id::NONE);
    client.streams.add_legacy(legacy_stream, context);
    context.alive.store(true, Release);
    client.load_libraries_eagerly(context);
    Ok(())
}

/// Destroys a context's objects, and the context in the worker. The caller holds as for [`start`].
pub fn stop(context: &'static Context) -> Outcome {
    if !context.alive.load(Acquire) {
        return Ok(());
    }
    // The runtime drops its own state here, and calls us to do it.
    context.storage.run_destructors(context);
    let mut client = lock()?;
    context.active.store(false, Release);
    context.alive.store(false, Release);
    // What a failed context answers is no reason to keep it.
    client.abandon_captures(context);
    let _ = client.synchronize(Scope::Context(context));
    client.graphs.buffers.forget_context(context);
    let _ = client.free_host_memory_of(context);
    let _ = client.free_slots_of(context);
    let _ = client.free_memory_of(context);
    let _ = client.forget_arrays_of(context);
    client.textures.retain(|(_, owner, _), _| *owner != context.id);
    client.events.retain(|_, event| event.context.id != context.id);
    let _ = client.refund_variables(|_, owner| owner.id == context.id);
    client.code.forget_context(context);
    client.references.forget(context.id);
    client.forget_streams_of(context);
    // Mostly the process is exiting, and need not wait. A failure, though, must not be heard of after it is cleared.
    let destroyed = client.submit(context.target(), &calls::DestroyContext.into(), &[], context.check().is_ok());
    context.failure.store(CUDA_SUCCESS, Release);
    context.peers.store(0, Relaxed);
    context.unique_id.store(client.new_number(), Release);
    destroyed
}

pub fn check_flags(flags: u32) -> Outcome {
    require(flags & !CU_CTX_FLAGS_MASK == 0 && (flags & CU_CTX_SCHED_MASK).count_ones() <= 1)
}

/// Makes a context other than a primary one.
pub fn make(ordinal: CUdevice, green: Id, flags: u32, kind: ContextKind) -> Outcome<&'static Context> {
    let context = Context::new(&mut *lock()?, device(ordinal)?.session, ordinal, false, green);
    context.flags.store(flags, Relaxed);
    start(context, kind).inspect_err(|_| _ = lock().map(|mut client| client.contexts.remove(&context.id)))?;
    context.active.store(true, Release);
    Ok(context)
}

/// Destroys a context other than a primary one.
pub fn unmake(context: &'static Context) -> Outcome {
    let _life = context.life.lock();
    let stopped = stop(context);
    lock()?.contexts.remove(&context.id);
    context.session.inbox.lock().contexts.remove(&context.id);
    if current::peek().is_some_and(|top| top.id == context.id) {
        current::pop_context();
    }
    stopped
}

pub fn create(out: &mut Id, flags: u32, ordinal: CUdevice) -> Outcome {
    check_flags(flags)?;
    let context = make(ordinal, Id::NONE, flags, ContextKind::Created { flags })?;
    current::push_context(context);
    *out = context.id;
    Ok(())
}

pub fn create_v3(out: &mut Id, _: u64, affinities: i32, flags: u32, ordinal: CUdevice) -> Outcome {
    if affinities > 0 { Err(CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY) } else { create(out, flags, ordinal) }
}

pub fn create_v4(out: &mut Id, params: Option<&CUctxCreateParams>, flags: u32, ordinal: CUdevice) -> Outcome {
    if params.is_some_and(|params| !params.cigParams.is_null()) {
        return refuse("a context shared with graphics");
    }
    create_v3(out, 0, params.map_or(0, |params| params.numExecAffinityParams), flags, ordinal)
}

pub fn destroy(handle: Id) -> Outcome {
    let context = lock()?.record(handle.some().ok_or(CUDA_ERROR_INVALID_VALUE)?)?.context;
    if context.is_primary || context.green != Id::NONE { Err(CUDA_ERROR_INVALID_CONTEXT) } else { unmake(context) }
}

pub fn attach(out: &mut Id, flags: u32) -> Outcome {
    let context = require(flags == 0).and(current())?;
    lock()?.record(context.id)?.attached += 1;
    *out = context.id;
    Ok(())
}

/// Whoever made a context is attached to it too.
pub fn detach(handle: Id) -> Outcome {
    let mut client = lock()?;
    let record = client.record(handle.some().ok_or(CUDA_ERROR_INVALID_VALUE)?)?;
    let Some(others) = record.attached.checked_sub(1) else {
        drop(client);
        return destroy(handle);
    };
    record.attached = others;
    Ok(())
}
