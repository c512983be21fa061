//! Creates and destroys streams, and resolves the program's handles of them.

use outboard_protocol::calls::{self, StreamId, TypedId};

use crate::errors::Outcome;
use crate::memory::pools;
use crate::memory::reclaim::HasDeviceMemory;
use crate::objects::captures::{self, HasCaptures};
use crate::objects::contexts::HasContexts;
use crate::objects::events::{self, HasEvents};
use crate::objects::streams::{self, Stream, StreamHandle, StreamRole};
use crate::process::{current, ids};
use crate::queue::stream_ref::StreamRef;
use crate::queue::waits;
use crate::status;
use crate::sys::os;

/// Creates a stream.
pub fn create(lock: &mut (impl HasEvents + HasContexts), stream: Stream) -> Outcome<StreamRef> {
    let Stream { context, flags, priority, .. } = stream;
    let id = StreamId::new(context.session.number, ids::new_number());
    let validity = lock.room_for_handle(context.session);
    lock.submit(context.target(), &calls::CreateStream { id, flags, priority }.into(), &[], validity)?;
    let created = streams::add(lock, id, stream);
    if let Some(event) = lock.contexts().get(context.id)?.awaited_event {
        events::wait_in_stream(lock, created, event, 0)?;
    }
    Ok(created)
}

/// Destroys a stream. Its work goes on.
pub fn destroy(lock: &mut (impl HasCaptures + HasDeviceMemory), id: StreamId) -> Outcome {
    captures::abandon(lock, id);
    pools::end_claim(lock, id)?;
    let stream = lock.streams().get_ref(id)?;
    lock.queue().fence(id)?;
    lock.queue().send(stream.uncaptured_target(), calls::DestroyStream)?;
    streams::remove(lock, id);
    Ok(())
}

/// Resolves the program's handle of a stream. A thread's default stream is created when it is first used.
pub fn resolve(lock: &mut (impl HasEvents + HasContexts), handle: StreamHandle) -> Outcome<StreamRef> {
    match handle {
        StreamHandle::DEFAULT if status::default_stream_is_per_thread() => per_thread_stream(lock),
        StreamHandle::DEFAULT | StreamHandle::LEGACY => lock.streams().legacy_of(current::context()?),
        StreamHandle::PER_THREAD => per_thread_stream(lock),
        StreamHandle(bits) => lock.streams().get_ref(StreamId::from_handle(bits)?),
    }
}

fn per_thread_stream(lock: &mut (impl HasEvents + HasContexts)) -> Outcome<StreamRef> {
    let context = current::context()?;
    let key = (os::this_thread(), context.id);
    if let Some(&id) = lock.streams().per_thread.get(&key) {
        return lock.streams().get_ref(id);
    }
    let stream = create(lock, Stream::new(context, StreamRole::PerThread, 0, 0))?;
    lock.streams().per_thread.insert(key, stream.id);
    Ok(stream)
}

/// Resolves a stream in which work is to be queued, and waits while the stream is too far ahead of the GPU.
pub fn resolve_for_work(lock: &mut (impl HasEvents + HasContexts), handle: StreamHandle) -> Outcome<StreamRef> {
    let stream = resolve(lock, handle)?;
    stream.context.check()?;
    lock.captures().check_work_in(stream)?;
    waits::throttle(lock, stream.id)?;
    Ok(stream)
}
