//! The table of streams.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_base::Map;
use outboard_protocol::calls::{ContextId, StreamId};

use crate::errors::Outcome;
use crate::ordering::stream_set::StreamKind;
use crate::process::context::Context;
use crate::queue::send::HasQueue;
use crate::queue::stream_ref::{Capturing, StreamRef};
use crate::sys::os::ThreadName;

/// A stream's handle as the program gave it: an id, or one of the values that name a default stream.
#[derive(Clone, Copy, PartialEq)]
pub struct StreamHandle(pub u64);

impl StreamHandle {
    /// Stream 0, which is the legacy stream or the calling thread's own, as the call's export says.
    pub const DEFAULT: StreamHandle = StreamHandle(0);
    /// `CU_STREAM_LEGACY`.
    pub const LEGACY: StreamHandle = StreamHandle(1);
    /// `CU_STREAM_PER_THREAD`.
    pub const PER_THREAD: StreamHandle = StreamHandle(2);
}

/// Who made a stream. The program may destroy only those that it has created.
#[derive(Clone, Copy, PartialEq)]
pub enum StreamRole {
    /// The stream is its context's legacy stream.
    Legacy,
    /// The stream is a thread's default stream.
    PerThread,
    /// A call has created the stream.
    Created,
}

/// A stream that has not been destroyed.
pub struct Stream {
    /// The stream's context.
    pub context: &'static Context,
    /// Who made the stream.
    pub role: StreamRole,
    /// The flags that the stream was made with.
    pub flags: u32,
    /// The stream's priority.
    pub priority: i32,
    /// The capture that records the stream's calls, if there is one.
    pub capture: Option<Capturing>,
    /// The attributes that the program has set.
    pub attributes: Vec<(CUstreamAttrID, flat::CUlaunchAttributeValue)>,
}

impl Stream {
    /// Makes the record of a new stream.
    pub fn new(context: &'static Context, role: StreamRole, flags: u32, priority: i32) -> Stream {
        Stream { context, role, flags, priority, capture: None, attributes: Vec::new() }
    }

    fn to_ref(&self, id: StreamId) -> StreamRef {
        let kind = match self.role {
            StreamRole::Legacy => StreamKind::Legacy,
            _ if self.flags & CU_STREAM_NON_BLOCKING == 0 => StreamKind::Blocking,
            _ => StreamKind::NonBlocking,
        };
        StreamRef { id, context: self.context, kind, capture: self.capture }
    }
}

/// All streams.
#[derive(Default)]
pub struct Streams {
    all: Map<StreamId, Stream>,
    legacy: Map<ContextId, StreamId>,
    /// Each thread's default stream in each context. A thread that ends leaves it to the next one that gets its name.
    pub per_thread: Map<(ThreadName, ContextId), StreamId>,
}

/// The client's lock, held, with access to the [`Streams`].
pub trait HasStreams: HasQueue {
    /// Returns the streams.
    fn streams(&mut self) -> &mut Streams;
}

impl Streams {
    /// Returns a stream's record.
    pub fn get(&mut self, id: StreamId) -> Outcome<&mut Stream> {
        self.all.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Returns a stream as it is now.
    pub fn get_ref(&self, id: StreamId) -> Outcome<StreamRef> {
        Ok(self.all.get(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?.to_ref(id))
    }

    /// Returns a context's legacy stream.
    pub fn legacy_of(&self, context: &Context) -> Outcome<StreamRef> {
        self.get_ref(*self.legacy.get(&context.id).ok_or(CUDA_ERROR_INVALID_HANDLE)?)
    }

    /// Returns the streams of a context.
    pub fn all_of(&self, context: &Context) -> Vec<StreamId> {
        self.all.iter().filter(|(_, stream)| stream.context.id == context.id).map(|(id, _)| *id).collect()
    }
}

/// Adds a stream that the worker has been told to make.
pub fn add(lock: &mut impl HasStreams, id: StreamId, stream: Stream) -> StreamRef {
    let added = stream.to_ref(id);
    lock.queue().work.add_stream(added.key());
    if added.is_legacy() {
        lock.streams().legacy.insert(stream.context.id, id);
    }
    lock.streams().all.insert(id, stream);
    added
}

/// Removes a stream whose work has been fenced. That work goes on.
pub fn remove(lock: &mut impl HasStreams, id: StreamId) {
    lock.streams().all.remove(&id);
    lock.queue().work.destroy_stream(id);
}

/// Forgets the streams of a context that has been destroyed.
pub fn forget_context(lock: &mut impl HasStreams, context: ContextId) {
    let streams = lock.streams();
    streams.all.retain(|_, stream| stream.context.id != context);
    streams.per_thread.retain(|(_, owner), _| *owner != context);
    streams.legacy.remove(&context);
    lock.queue().work.forget_context(context);
}
