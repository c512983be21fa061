//! The waits that CUDA makes, whether the program asks for one or a call implies it.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, ContextId};

use crate::api::context::stack;
use crate::client::root::{Client, lock};
use crate::errors::Outcome;
use crate::memory::reclaim;
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::ordering::tracker::{Tail, WaitPlan};
use crate::queue::send::HasQueue;
use crate::queue::stream_ref::Scope;
use crate::queue::waits;
use crate::stats::WaitCost;
use crate::transport::session::Ticket;

/// Waits for a scope's work, unless its end could reveal nothing to the program. Such a wait becomes a barrier in the
/// worker. Every wait that only orders work comes through here.
pub fn wait_or_skip(client: &mut Client, scope: Scope) -> Outcome {
    match client.queue.work.plan_wait(scope.streams()) {
        WaitPlan::Barrier(streams) => waits::send_barrier(&mut client.queue, scope.session(), &streams)?,
        WaitPlan::Wait(streams) => {
            waits::wait_for_streams(client, &streams)?;
            reclaim::after_wait(client)?;
        }
    }
    scope.check()
}

/// Waits until a scope's work has really finished.
pub fn until_finished(client: &mut Client, scope: Scope) -> Outcome {
    waits::wait_for_scope(client, scope)?;
    reclaim::after_wait(client)?;
    scope.check()
}

/// Handles `cuCtxSynchronize`.
pub fn synchronize_current() -> Outcome {
    synchronize_context(None)
}

/// Handles `cuCtxSynchronize_v2`.
pub fn synchronize_context(id: Option<ContextId>) -> Outcome {
    let context = stack::named(id)?.usable()?;
    let client = &mut lock()?;
    client.captures.forbid_in_context(context)?;
    wait_or_skip(client, Scope::Context(context))
}

/// Handles `cuStreamSynchronize`.
pub fn synchronize_stream(handle: StreamHandle) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve(client, handle)?;
    client.captures.forbid_in_stream(stream)?;
    wait_or_skip(client, Scope::Stream(stream))
}

/// Handles `cuStreamQuery`.
///
/// The first query after new work asks the worker, which may have finished long ago. Later ones are answered here.
pub fn query_stream(handle: StreamHandle) -> Outcome {
    let client = &mut lock()?;
    let queried = stream_life::resolve(client, handle)?;
    client.captures.forbid_in_stream(queried)?;
    queried.session().poll();
    for id in client.queue.find_busy(Scope::Stream(queried)) {
        queried.context.check()?;
        let Some((_, Tail::Unfenced)) = client.queue.work.tail_of(id) else { return Err(CUDA_ERROR_NOT_READY) };
        let stream = client.streams.get_ref(id).or(Err(CUDA_ERROR_NOT_READY))?;
        let query = client.queue.send(stream.target().replying(), calls::QueryStream)?;
        let fence = client.queue.fence(id)?;
        if !client.reply_to(query)?.into_answer::<calls::QueryStream>()?.is_done {
            return Err(CUDA_ERROR_NOT_READY);
        }
        // The fence is reported at once, and waiting for it keeps a later query from contradicting this one.
        client.unlocked(|| Ticket::wait_for_all(fence.as_slice(), WaitCost::NoRoundTrip))?;
    }
    queried.context.check()
}
