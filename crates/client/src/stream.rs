//! Streams: their handles, and what can be asked of them.

use std::collections::BTreeSet;

use outboard_protocol::calls::{ContextId, Mode, Route, StreamId, TypedId};

use crate::client::State;
use crate::order::Backlog;
use crate::prelude::*;
use crate::threads::this_thread;
use crate::{entry, flatten};

pub const LEGACY: Id = Id(1);
pub const PER_THREAD: Id = Id(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Legacy,
    PerThread,
    Created,
    /// Kept until its work has finished.
    Destroyed,
}

pub struct Stream {
    pub context: &'static Context,
    pub role: Role,
    flags: u32,
    pub priority: i32,
    pub backlog: Backlog,
    pub capture: Option<u64>,
    /// While it is captured, the worker's stream that records its calls. That one has no earlier work to wait behind.
    pub recorder: Id,
    /// What the program has set.
    pub attributes: Vec<(CUstreamAttrID, flat::CUlaunchAttributeValue)>,
    /// The round of mirror patches that it has been told to wait for.
    pub step: u64,
}

impl Stream {
    fn new(context: &'static Context, role: Role, flags: u32, priority: i32) -> Stream {
        Stream {
            context,
            role,
            flags,
            priority,
            backlog: Backlog::default(),
            capture: None,
            recorder: Id::NONE,
            attributes: Vec::new(),
            step: 0,
        }
    }

    /// Whether it is ordered with its context's legacy stream.
    pub fn is_blocking(&self) -> bool {
        self.flags & CU_STREAM_NON_BLOCKING == 0
    }
}

#[derive(Default)]
pub struct Streams {
    pub all: Map<Id, Stream>,
    /// By thread and context. A thread that ends leaves its stream to the next one that gets its name.
    per_thread: Map<(u64, Id), Id>,
}

impl Streams {
    pub fn add_legacy(&mut self, id: Id, context: &'static Context) {
        self.all.insert(id, Stream::new(context, Role::Legacy, 0, 0));
    }

    pub fn get(&mut self, id: Id) -> Outcome<&mut Stream> {
        self.all.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }
}

/// A stream whose handle has been resolved.
#[derive(Clone, Copy)]
pub struct Lane {
    pub id: Id,
    pub context: &'static Context,
    pub is_legacy: bool,
    /// Whether it is the legacy stream, or is ordered with it.
    pub is_blocking: bool,
    pub capture: Option<u64>,
    recorder: Id,
}

impl Lane {
    pub fn target(&self) -> Target {
        let (stream, mode) = if self.capture.is_some() { (self.recorder, Mode::Capture) } else { (self.id, Mode::Run) };
        let (context, stream) = (ContextId::from_bits(self.context.id.0), StreamId::from_bits(stream.0));
        Target::new(self.context.session, Route { context, stream, mode, ..Default::default() })
    }

    /// For calls on the stream itself, which a capture does not record.
    pub fn uncaptured(self) -> Lane {
        Lane { capture: None, ..self }
    }
}

impl State {
    pub fn lane_of(&mut self, id: Id) -> Outcome<Lane> {
        let stream = self.streams.get(id)?;
        Ok(Lane {
            id,
            context: stream.context,
            is_legacy: stream.role == Role::Legacy,
            is_blocking: stream.is_blocking(),
            capture: stream.capture,
            recorder: stream.recorder,
        })
    }

    pub fn legacy_lane(&mut self, context: &Context) -> Outcome<Lane> {
        let id = self.record(context.id)?.legacy_stream;
        self.lane_of(id)
    }

    pub fn forget_streams_of(&mut self, context: &Context) {
        self.streams.all.retain(|_, stream| stream.context.id != context.id);
        self.streams.per_thread.retain(|(_, owner), _| *owner != context.id);
        self.prune();
    }
}

impl Client {
    /// Resolves the program's handle of a stream.
    pub fn lane(&mut self, handle: Id) -> Outcome<Lane> {
        match handle {
            Id::NONE if entry::default_stream_is_per_thread() => self.lane(PER_THREAD),
            Id::NONE | LEGACY => self.legacy_lane(current()?),
            PER_THREAD => {
                let (context, thread) = (current()?, this_thread());
                let id = match self.streams.per_thread.get(&(thread, context.id)) {
                    Some(id) => *id,
                    None => self.create_stream(context, Role::PerThread, 0, 0)?,
                };
                self.streams.per_thread.insert((thread, context.id), id);
                self.lane_of(id)
            }
            id if self.streams.get(id)?.role == Role::Destroyed => Err(CUDA_ERROR_INVALID_HANDLE),
            id => self.lane_of(id),
        }
    }

    pub fn create_stream(&mut self, context: &'static Context, role: Role, flags: u32, priority: i32) -> Outcome<Id> {
        let id = self.new_id(Kind::Stream, context.session);
        let sure = self.has_handles_to_spare(context.session);
        self.submit(context.target(), &calls::CreateStream { id: id.typed()?, flags, priority }.into(), &[], sure)?;
        self.streams.all.insert(id, Stream::new(context, role, flags, priority));
        if let Some(event) = self.record(context.id)?.awaited.some() {
            let lane = self.lane_of(id)?;
            self.wait_in(lane, event, 0)?;
        }
        Ok(id)
    }

    pub fn destroy_stream(&mut self, id: Id) -> Outcome {
        self.leave_capture(id);
        self.retire_freed(id)?;
        let (lane, busy) = (self.lane_of(id)?, self.fence(id)?.is_some());
        self.send(lane.uncaptured().target(), &calls::DestroyStream.into(), &[])?;
        self.streams.get(id)?.role = Role::Destroyed;
        if busy {
            self.prune()
        } else {
            drop(self.streams.all.remove(&id))
        }
        Ok(())
    }
}

pub fn create(out: &mut Id, flags: u32) -> Outcome {
    create_with_priority(out, flags, 0)
}

pub fn create_with_priority(out: &mut Id, flags: u32, priority: i32) -> Outcome {
    create_in(current()?, out, flags, priority)
}

pub fn create_in(context: &'static Context, out: &mut Id, flags: u32, priority: i32) -> Outcome {
    require(flags & !CU_STREAM_NON_BLOCKING == 0)?;
    context.check()?;
    let mut client = lock()?;
    let info = &client.record(context.id)?.info;
    let priority = priority.min(info.least_priority).max(info.greatest_priority);
    client.create_stream(context, Role::Created, flags, priority).map(|id| *out = id)
}

pub fn destroy(handle: Id) -> Outcome {
    let mut client = lock()?;
    if client.streams.get(handle)?.role != Role::Created {
        return Err(CUDA_ERROR_INVALID_HANDLE);
    }
    client.destroy_stream(handle)
}

fn read<T>(handle: Id, out: &mut T, read: impl FnOnce(Id, &Stream) -> T) -> Outcome {
    let mut client = lock()?;
    let id = client.lane(handle)?.id;
    client.streams.get(id).map(|stream| *out = read(id, stream))
}

pub fn flags(handle: Id, out: &mut u32) -> Outcome {
    read(handle, out, |_, stream| stream.flags)
}

pub fn priority(handle: Id, out: &mut i32) -> Outcome {
    read(handle, out, |_, stream| stream.priority)
}

pub fn unique_id(handle: Id, out: &mut u64) -> Outcome {
    read(handle, out, |id, _| id.0)
}

pub fn device(handle: Id, out: &mut CUdevice) -> Outcome {
    read(handle, out, |_, stream| stream.context.ordinal)
}

pub fn context(handle: Id, out: &mut Id) -> Outcome {
    read(handle, out, |_, stream| stream.context.id)
}

pub fn green_context(handle: Id, out: &mut Id) -> Outcome {
    read(handle, out, |_, stream| stream.context.green)
}

pub fn contexts(handle: Id, out: Option<&mut Id>, green: Option<&mut Id>) -> Outcome {
    let context = lock()?.lane(handle)?.context;
    let ordinary = if context.green == Id::NONE { context } else { context.device()?.primary };
    out.into_iter().for_each(|out| *out = ordinary.id);
    green.into_iter().for_each(|out| *out = context.green);
    Ok(())
}

pub fn attribute(handle: Id, which: u32, out: &mut flat::CUlaunchAttributeValue) -> Outcome {
    let mut client = lock()?;
    let lane = client.lane(handle)?;
    if !client.may_be_held(lane.target()) {
        return remote::cuStreamGetAttribute((), which, out).wait(&mut client, lane.target());
    }
    let stream = client.streams.get(lane.id)?;
    match stream.attributes.iter().find(|(set, _)| *set == which) {
        _ if which == CU_LAUNCH_ATTRIBUTE_PRIORITY => *out.priority_mut() = stream.priority,
        Some((_, value)) => *out = *value,
        None => return remote::cuStreamGetAttribute((), which, out).wait(&mut client, lane.target().dry_run()),
    }
    Ok(())
}

pub fn set_attribute(handle: Id, which: u32, value: Items<CUlaunchAttributeValue>) -> Outcome {
    apply_attribute(handle, which, &flatten::attribute_value(which, value)?)
}

fn apply_attribute(handle: Id, which: u32, value: &flat::CUlaunchAttributeValue) -> Outcome {
    let mut client = lock()?;
    let lane = client.lane(handle)?;
    remote::cuStreamSetAttribute((), which, value).submit(&mut client, lane.target(), false)?;
    if lane.capture.is_some() {
        remote::cuStreamSetAttribute((), which, value).queue(&mut client, lane.uncaptured().target())?;
    }
    let info = &client.record(lane.context.id)?.info;
    let priority = (*value.priority()).min(info.least_priority).max(info.greatest_priority);
    let stream = client.streams.get(lane.id)?;
    if which == CU_LAUNCH_ATTRIBUTE_PRIORITY {
        stream.priority = priority;
    }
    stream.attributes.retain(|(set, _)| *set != which);
    stream.attributes.push((which, *value));
    Ok(())
}

/// Each attribute that either stream has been given is set anew, since either may be held.
pub fn copy_attributes(to: Id, from: Id) -> Outcome {
    let mut client = lock()?;
    let (target, source) = (client.lane(to)?, client.lane(from)?);
    require(target.context.id == source.context.id)?;
    let mut changed = BTreeSet::from([CU_LAUNCH_ATTRIBUTE_PRIORITY]);
    for id in [target.id, source.id] {
        changed.extend(client.streams.get(id)?.attributes.iter().map(|(which, _)| *which));
    }
    if client.streams.get(target.id)?.priority == client.streams.get(source.id)?.priority {
        changed.remove(&CU_LAUNCH_ATTRIBUTE_PRIORITY);
    }
    drop(client);
    for which in changed {
        let mut value = flat::CUlaunchAttributeValue::default();
        attribute(from, which, &mut value)?;
        apply_attribute(to, which, &value)?;
    }
    Ok(())
}
