//! The calls that create streams, and that ask about them.

use std::collections::BTreeSet;

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{ContextId, GreenContextId, StreamId, TypedId};

use crate::api::outputs::set_optional;
use crate::client::root::lock;
use crate::errors::{Outcome, require};
use crate::objects::stream_life;
use crate::objects::streams::{Stream, StreamHandle, StreamRole};
use crate::process::context::Context;
use crate::process::ids::Handle;
use crate::process::{connected, current};
use crate::queue::forward;
use crate::queue::send::Validity;

/// Handles `cuStreamCreate`.
pub fn create(out: &mut Handle<StreamId>, flags: u32) -> Outcome {
    create_with_priority(out, flags, 0)
}

/// Handles `cuStreamCreateWithPriority`.
pub fn create_with_priority(out: &mut Handle<StreamId>, flags: u32, priority: i32) -> Outcome {
    create_in(current::context()?, out, flags, priority)
}

/// Creates a stream for the program in a given context.
pub fn create_in(context: &'static Context, out: &mut Handle<StreamId>, flags: u32, priority: i32) -> Outcome {
    require(flags & !CU_STREAM_NON_BLOCKING == 0)?;
    context.check()?;
    let client = &mut lock()?;
    let priority = client.contexts.get(context.id)?.clamp_priority(priority);
    *out = stream_life::create(client, Stream::new(context, StreamRole::Created, flags, priority))?.id.into();
    Ok(())
}

/// Handles `cuStreamDestroy`.
pub fn destroy(id: StreamId) -> Outcome {
    let client = &mut lock()?;
    if client.streams.get(id)?.role != StreamRole::Created {
        return Err(CUDA_ERROR_INVALID_HANDLE);
    }
    stream_life::destroy(client, id)
}

/// Stores something that the client's record of a stream tells.
fn read<T>(handle: StreamHandle, out: &mut T, read: impl FnOnce(&Stream) -> T) -> Outcome {
    let client = &mut lock()?;
    let id = stream_life::resolve(client, handle)?.id;
    *out = read(client.streams.get(id)?);
    Ok(())
}

/// Handles `cuStreamGetFlags`.
pub fn flags(handle: StreamHandle, out: &mut u32) -> Outcome {
    read(handle, out, |stream| stream.flags)
}

/// Handles `cuStreamGetPriority`.
pub fn priority(handle: StreamHandle, out: &mut i32) -> Outcome {
    read(handle, out, |stream| stream.priority)
}

/// Handles `cuStreamGetId`.
pub fn unique_id(handle: StreamHandle, out: &mut u64) -> Outcome {
    *out = stream_life::resolve(&mut lock()?, handle)?.id.bits();
    Ok(())
}

/// Handles `cuStreamGetDevice`.
pub fn ordinal(handle: StreamHandle, out: &mut CUdevice) -> Outcome {
    read(handle, out, |stream| stream.context.ordinal())
}

/// Handles `cuStreamGetCtx`.
pub fn context(handle: StreamHandle, out: &mut Handle<ContextId>) -> Outcome {
    read(handle, out, |stream| stream.context.id.into())
}

/// Handles `cuStreamGetGreenCtx`.
pub fn green_context(handle: StreamHandle, out: &mut Handle<GreenContextId>) -> Outcome {
    read(handle, out, |stream| stream.context.green().into())
}

/// Handles `cuStreamGetCtx_v2`. For a green context's stream, the ordinary context is the device's primary one.
pub fn both_contexts(
    handle: StreamHandle,
    ordinary: Option<&mut Handle<ContextId>>,
    green: Option<&mut Handle<GreenContextId>>,
) -> Outcome {
    let context = stream_life::resolve(&mut lock()?, handle)?.context;
    let owner = if context.green().is_some() { connected::primary_context(context.ordinal())? } else { context };
    set_optional(ordinary, owner.id.into());
    set_optional(green, context.green().into());
    Ok(())
}

/// Handles `cuStreamGetAttribute`. If the stream may be held, the answer must not wait behind its parked calls.
pub fn attribute(handle: StreamHandle, which: u32, out: &mut flat::CUlaunchAttributeValue) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, handle)?;
    if !client.queue.may_be_held(stream.target()) {
        return forward::cuStreamGetAttribute((), which, out).wait(client, stream.target());
    }
    let record = client.streams.get(stream.id)?;
    if which == CU_LAUNCH_ATTRIBUTE_PRIORITY {
        *out.priority_mut() = record.priority;
    } else if let Some((_, value)) = record.attributes.iter().find(|(set, _)| *set == which) {
        *out = *value;
    } else {
        // An attribute that was never set has the same value in any stream.
        forward::cuStreamGetAttribute((), which, out).wait(client, stream.target().dry_run())?;
    }
    Ok(())
}

/// Does the work of `cuStreamSetAttribute`.
pub fn set_attribute(handle: StreamHandle, which: u32, value: &flat::CUlaunchAttributeValue) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, handle)?;
    forward::cuStreamSetAttribute((), which, value).submit(client, stream.target(), Validity::Uncertain)?;
    if stream.is_captured() {
        forward::cuStreamSetAttribute((), which, value).queue(client, stream.uncaptured_target())?;
    }
    let priority = client.contexts.get(stream.context.id)?.clamp_priority(*value.priority());
    let record = client.streams.get(stream.id)?;
    if which == CU_LAUNCH_ATTRIBUTE_PRIORITY {
        record.priority = priority;
    }
    record.attributes.retain(|(set, _)| *set != which);
    record.attributes.push((which, *value));
    Ok(())
}

/// Handles `cuStreamCopyAttributes`. Either stream may be held, so each attribute that may differ is set on its own.
pub fn copy_attributes(to: StreamHandle, from: StreamHandle) -> Outcome {
    for which in differing_attributes(to, from)? {
        let mut value = flat::CUlaunchAttributeValue::default();
        attribute(from, which, &mut value)?;
        set_attribute(to, which, &value)?;
    }
    Ok(())
}

fn differing_attributes(first: StreamHandle, second: StreamHandle) -> Outcome<BTreeSet<CUstreamAttrID>> {
    let client = &mut lock()?;
    let first = stream_life::resolve(client, first)?;
    let second = stream_life::resolve(client, second)?;
    require(first.context.id == second.context.id)?;
    let mut differing = BTreeSet::from([CU_LAUNCH_ATTRIBUTE_PRIORITY]);
    for id in [first.id, second.id] {
        differing.extend(client.streams.get(id)?.attributes.iter().map(|(which, _)| *which));
    }
    if client.streams.get(first.id)?.priority == client.streams.get(second.id)?.priority {
        differing.remove(&CU_LAUNCH_ATTRIBUTE_PRIORITY);
    }
    Ok(differing)
}
