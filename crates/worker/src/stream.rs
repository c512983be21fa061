//! Streams and events.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::frame::PIECE_BYTES;
use outboard_protocol::calls::{self, Elapsed, EventId, Kind, Raw, Ticket};

use crate::gate::Window;
use crate::id::Id;
use crate::progress::{Load, Marker, Stretch};
use crate::worker::{Outcome, Worker};

/// The most work of one stream in the driver. NVIDIA's blocks its caller at about 1,000 launches.
const MAX_IN_DRIVER: Load = Load { calls: 512, writers: 0, staged_bytes: 16 << 20 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Legacy,
    Blocking,
    NonBlocking,
}

pub struct Stream {
    /// Null once destroyed; the rest stays until its markers have been passed.
    pub raw: CUstream,
    pub context: Id,
    pub class: Class,
    pub markers: VecDeque<Marker>,
    pub unmarked: Stretch,
    pub in_driver: Load,
    pub window: Window,
    /// When a marker was last seen to have been passed.
    pub progressed: Instant,
    /// How many holds may go on.
    pub releases: u32,
}

impl Stream {
    pub fn new(raw: CUstream, context: Id, class: Class) -> Stream {
        let (markers, unmarked, in_driver, window) = Default::default();
        Stream { raw, context, class, markers, unmarked, in_driver, window, progressed: Instant::now(), releases: 0 }
    }

    /// Unmarked work does not count: only a marker can tell that it has ended.
    /// While host memory is `tight`, a stream uses one staging block at a time.
    pub fn has_room(&self, tight: bool) -> bool {
        let staged_bytes = if tight { PIECE_BYTES } else { MAX_IN_DRIVER.staged_bytes };
        self.markers.is_empty() || !self.in_driver.reaches(&Load { staged_bytes, ..MAX_IN_DRIVER })
    }
}

impl Worker {
    pub fn stream(&mut self, id: Id) -> Outcome<&mut Stream> {
        self.streams.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    pub fn add_stream(&mut self, id: Id, stream: Stream) {
        self.handles.insert(id, stream.raw as usize, [stream.context, Id::NONE]);
        self.streams.insert(id, stream);
    }

    pub fn create_stream(&mut self, context: Id, id: Id, flags: u32, priority: i32) -> Outcome {
        self.context(context)?;
        self.handles.vacant(Kind::Stream, id)?;
        let raw = made!(self.driver, cuStreamCreateWithPriority(_, flags, priority))?;
        let class = if flags & CU_STREAM_NON_BLOCKING == 0 { Class::Blocking } else { Class::NonBlocking };
        self.add_stream(id, Stream::new(raw, context, class));
        Ok(())
    }

    pub fn destroy_stream(&mut self, id: Id) -> Outcome {
        if self.stream(id)?.unmarked.load.calls > 0 {
            self.mark(id)?;
        }
        let stream = self.stream(id)?;
        let raw = std::mem::take(&mut stream.raw);
        if stream.markers.is_empty() {
            self.streams.remove(&id);
        }
        self.handles.remove(id);
        cu!(self.driver, cuStreamDestroy_v2(raw))
    }

    /// The marker goes first, so that whatever waited for the event is never seen to finish before the marker is.
    pub fn record_event(&mut self, stream: Id, event: Id, flags: u32, fence: Option<Ticket>) -> Outcome {
        if self.shared_events.contains(event) {
            let raw = self.stream(stream)?.raw;
            return self
                .record_shared_event(raw, event)
                .and_then(|()| fence.map_or(Ok(()), |ticket| self.fence_at_leisure(stream, ticket)));
        }
        let event = self.handles.get::<EventId>(event)?;
        if let Some(ticket) = fence {
            self.fence_at_leisure(stream, ticket)?;
        }
        let raw = self.stream(stream)?.raw;
        cu!(self.driver, cuEventRecordWithFlags(event, raw, flags))
    }

    pub fn query_event(&mut self, event: Id) -> Outcome {
        if self.shared_events.contains(event) {
            let unfinished = self.unfinished_record(event)?;
            return self.answer_query::<calls::QueryEvent>(unfinished.map_or(Ok(()), |_| Err(CUDA_ERROR_NOT_READY)));
        }
        let event = self.handles.get::<EventId>(event)?;
        self.answer_query::<calls::QueryEvent>(cu!(self.driver, cuEventQuery(event)))
    }

    pub fn elapsed_time(&mut self, start: Id, end: Id) -> Outcome {
        let (start, end) = (self.handles.get::<EventId>(start)?, self.handles.get::<EventId>(end)?);
        // An event is next in its stream after the marker that the client has seen, so it can only be moments behind.
        let deadline = Instant::now() + Duration::from_secs(1);
        loop {
            match made!(self.driver, cuEventElapsedTime(_, start, end)) {
                Err(CUDA_ERROR_NOT_READY) if Instant::now() < deadline => std::thread::yield_now(),
                milliseconds => return self.answer::<calls::ElapsedTime>(Elapsed { milliseconds: milliseconds? }),
            }
        }
    }

    pub fn memory_operations(
        &mut self,
        stream: CUstream,
        operations: &[Raw<flat::CUstreamBatchMemOpParams>],
    ) -> Outcome {
        let mut operations = Vec::from_iter(operations.iter().map(|operation| operation.0));
        cu!(self.driver, cuStreamBatchMemOp_v2(stream, operations.len() as u32, operations.as_mut_ptr().cast(), 0))
    }
}
