//! Streams, and holding them for the client.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, CreateStream, QueryResult, StreamId};

use crate::completion::{StreamClass, Tracker};
use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver, StreamHandle};
use crate::hostmem::HostMemory;
use crate::objects::{Contexts, Objects, Owners};

/// Makes a stream in `context`, which is current.
pub fn create(
    driver: &Driver,
    objects: &mut Objects,
    tracker: &mut Tracker,
    context: ContextId,
    request: &CreateStream,
) -> CudaResult {
    objects.handles.check_vacant(request.id)?;
    objects.spare_streams.give_up_one(driver, context);
    let handle = driver.create_stream(request.flags, request.priority)?;
    let class =
        if request.flags & CU_STREAM_NON_BLOCKING == 0 { StreamClass::Blocking } else { StreamClass::NonBlocking };
    objects.handles.insert(request.id, handle, Owners::parent(Some(context)));
    tracker.add_stream(request.id, handle, context, class);
    Ok(())
}

/// Destroys a stream. Its work goes on, and its fences are still reported.
pub fn destroy(
    driver: &Driver,
    objects: &mut Objects,
    tracker: &mut Tracker,
    client: &mut ClientLink,
    id: StreamId,
) -> CudaResult {
    let handle = tracker.remove_stream(id, &mut objects.contexts, client)?;
    objects.handles.remove(id);
    driver.destroy_stream(handle)
}

/// Lets a stream go on from one hold, whether or not the stream has got there yet.
pub fn release(tracker: &mut Tracker, id: StreamId) -> CudaResult {
    tracker.stream_mut(id)?.releases += 1;
    Ok(())
}

/// Passes a hold, which admission has kept parked until its release arrived.
pub fn pass_hold(tracker: &mut Tracker, id: StreamId) -> CudaResult {
    tracker.stream_mut(id)?.releases -= 1;
    Ok(())
}

/// Answers whether a stream has finished its work. If so, the client is first sent all that the work has left for it.
pub fn query(
    driver: &Driver,
    contexts: &mut Contexts,
    host_memory: &mut HostMemory,
    tracker: &mut Tracker,
    client: &mut ClientLink,
    stream: StreamHandle,
) -> CudaResult<QueryResult> {
    let is_done = driver.is_stream_done(stream)?;
    if is_done {
        tracker.report_everything(contexts, host_memory, client);
    }
    Ok(QueryResult { is_done })
}
