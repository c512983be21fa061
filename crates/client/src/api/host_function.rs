//! Functions of the program that run when a stream reaches them, and the destructors of user objects.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, UserObjectId};

use crate::client::root::{Client, lock};
use crate::errors::{Outcome, require};
use crate::hostmem::callbacks::{self, Callback};
use crate::hostmem::patches;
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::ordering::host_writes::ANY_ADDRESS;
use crate::process::{current, ids};
use crate::queue::send::HasQueue;
use crate::queue::stream_ref::StreamRef;
use crate::status;
use crate::sys::functions::HostFunction;
use crate::threads::CALLBACK_THREAD;

/// Queues a callback in a stream, or in the stream's capture.
pub fn enqueue(client: &mut Client, stream: StreamRef, callback: Callback) -> Outcome {
    client.graphs.may_hold_streams |= stream.is_captured();
    callbacks::enqueue(client, stream, callback)
}

/// Does the work of `cuLaunchHostFunc`.
pub fn launch(stream: StreamHandle, function: HostFunction) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, stream)?;
    enqueue(client, stream, Callback::Program(function))
}

/// Does the work of `cuStreamAddCallback`. Such a function also runs in a context that has failed, and is told so.
pub fn add_callback(stream: StreamHandle, function: impl FnOnce(CUresult) + Send + 'static) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, stream)?;
    if stream.is_captured() {
        return client.captures.forbid_in_stream(stream);
    }
    patches::run_in_stream(client, stream, &CALLBACK_THREAD, ANY_ADDRESS, move || {
        let result = stream.context.check().err().unwrap_or(CUDA_SUCCESS);
        status::run_as_callback(|| function(result));
    })
}

/// Does the work of `cuUserObjectCreate`.
pub fn create_user_object(destructor: HostFunction, count: u32, flags: u32) -> Outcome<UserObjectId> {
    require(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC && count > 0)?;
    let destructor = Callback::Program(destructor).register();
    let session = current::device_or_first()?.session;
    let id = UserObjectId::new(session.number, ids::new_number());
    lock()?.ask(current::target_in(session), calls::CreateUserObject { id, destructor, count })?;
    Ok(id)
}
