//! Green contexts, which own a part of a GPU's multiprocessors. Each is kept as the ordinary context that it stands for.

use outboard_protocol::calls::{ContextKind, CountedSplit, Split};

use super::{life, settings};
use crate::device::device;
use crate::prelude::*;
use crate::{event, stream};

/// Resources do not say whose they are, so they are taken to the current context's server, or else the first.
fn resource_session() -> Outcome<&'static Session> {
    current().map(|context| context.session).or_else(|_| Ok(device(0)?.session))
}

pub fn split(
    out: Items<flat::CUdevResource>,
    count: &mut u32,
    input: flat::CUdevResource,
    rest: Option<&mut flat::CUdevResource>,
    flags: u32,
    min_count: u32,
) -> Outcome {
    let groups = (!out.is_null()).then_some(*count);
    let request = calls::SplitResourceByCount { input: Box::new(Raw(input)), groups, flags, min_count };
    let CountedSplit { count: made, groups: parts, remainder: Raw(left) } =
        lock()?.ask(resource_session()?.target(), request)?;
    out.write(parts.into_iter().take(*count as usize).map(|part| part.0))?;
    rest.into_iter().for_each(|rest| *rest = left);
    *count = made;
    Ok(())
}

pub fn split_as(
    out: Items<flat::CUdevResource>,
    count: u32,
    input: flat::CUdevResource,
    rest: Option<&mut flat::CUdevResource>,
    flags: u32,
    groups: Items<CU_DEV_SM_RESOURCE_GROUP_PARAMS>,
) -> Outcome {
    let wanted = groups.read(count as usize)?.into_iter().map(Raw).collect();
    let request =
        calls::SplitResource { input: Box::new(Raw(input)), params: wanted, flags, makes_groups: !out.is_null() };
    let Split { params: completed, groups: parts, remainder: Raw(left) } =
        lock()?.ask(resource_session()?.target(), request)?;
    groups.write(completed.into_iter().take(count as usize).map(|group| group.0))?;
    rest.into_iter().for_each(|rest| *rest = left);
    out.write(parts.into_iter().take(count as usize).map(|part| part.0))
}

pub fn resource_of_stream(stream: Id, out: &mut flat::CUdevResource, kind: CUdevResourceType) -> Outcome {
    let mut client = lock()?;
    let context = client.lane(stream)?.context;
    if kind != CU_DEV_RESOURCE_TYPE_SM {
        return Err(CUDA_ERROR_INVALID_RESOURCE_TYPE);
    }
    remote::cuCtxGetDevResource(context.id, out, kind).wait(&mut client, context.target())
}

pub fn describe(out: &mut Id, resources: Items<CUdevResource>, count: u32) -> Outcome {
    let (mut client, session) = (lock()?, resource_session()?);
    let id = client.new_id(Kind::ResourceSet, session);
    let resources = resources.read_flat(count as usize)?.into_iter().map(Raw).collect();
    client.ask(session.target(), calls::DescribeResources { id: id.typed()?, resources }).map(|()| *out = id)
}

pub fn create(out: &mut Id, resources: Id, ordinal: CUdevice, flags: u32) -> Outcome {
    let id = lock()?.new_id(Kind::GreenContext, device(ordinal)?.session);
    life::make(ordinal, id, 0, ContextKind::Green { id: id.typed()?, resources: resources.typed()?, flags })
        .map(|_| *out = id)
}

fn context_of(green: Id) -> Outcome<&'static Context> {
    let found = lock()?.contexts.values().map(|record| record.context).find(|context| context.green == green);
    found.filter(|_| green != Id::NONE).ok_or(CUDA_ERROR_INVALID_CONTEXT)
}

pub fn destroy(green: Id) -> Outcome {
    life::unmake(context_of(green)?)
}

pub fn as_context(out: &mut Id, green: Id) -> Outcome {
    context_of(green).map(|context| *out = context.id)
}

pub fn unique_id(green: Id, out: &mut u64) -> Outcome {
    settings::unique_id(
        context_of(green.some().unwrap_or(current().map_or(Id::NONE, |context| context.green)))?.id,
        out,
    )
}

pub fn create_stream(out: &mut Id, green: Id, flags: u32, priority: i32) -> Outcome {
    require(flags == CU_STREAM_NON_BLOCKING)?;
    stream::create_in(context_of(green)?, out, flags, priority)
}

pub fn record_event(green: Id, event: Id) -> Outcome {
    event::record_context(context_of(green)?.id, event)
}

pub fn wait_event(green: Id, event: Id) -> Outcome {
    event::wait_in_context(context_of(green)?.id, event)
}
