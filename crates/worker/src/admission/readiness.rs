//! Whether a call that is next in its order may go to the driver now. Nothing here has any state.

use std::time::Duration;

use outboard_protocol::calls::frame::PIECE_BYTES;
use outboard_protocol::calls::{Mode, Needs, Request, StreamId};
use outboard_protocol::supervisor::RunState;
use outboard_sched::Drain;

use super::conditions::{Conditions, MemoryRequest, StreamState};
use crate::completion::Pacing;
use crate::connection::Call;

/// The most calls of one stream in the driver. NVIDIA's driver blocks its caller at about 1,000 launches.
pub const MAX_CALLS_IN_DRIVER: u32 = 512;
/// The most staging that one stream's calls in the driver may hold.
const MAX_STAGED_BYTES: usize = 16 << 20;

/// Whether a call may be made now, and whether the scheduler has a part in that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// The call may be made, and asks nothing of the scheduler.
    Ready,
    /// The call may be made, and counts as use of the GPU.
    Allowed,
    /// The call waits for the session itself: for its own work, for its client, or for a move of its memory.
    Waiting,
    /// The call waits for the scheduler. The value is the memory that it needs beyond the allowance, if that is why.
    HeldBack(Option<MemoryRequest>),
}

fn ready_if(condition: bool) -> Readiness {
    if condition { Readiness::Ready } else { Readiness::Waiting }
}

/// Judges a call. `stream` is the state of the call's stream, and `drain` exists while the session is paused.
pub fn readiness(
    call: &Call,
    stream: Option<StreamState>,
    drain: Option<&Drain<StreamId>>,
    conditions: &impl Conditions,
) -> Readiness {
    let Some(stream) = stream else { return resource_readiness(call, None, drain, conditions) };
    match call.properties.needs {
        Needs::Release => ready_if(stream.releases > 0),
        Needs::PatchRound(round) => ready_if(conditions.complete_patch_round() >= round),
        Needs::Fence(fence) => ready_if(!conditions.is_fence_open(fence)),
        Needs::Nothing
        | Needs::SwapAtRest
        | Needs::IdleContext
        | Needs::ResidentMemory
        | Needs::IndependentWork
        | Needs::SpareStream
        | Needs::Turn => {
            if call.route.mode != Mode::Capture && !has_room(&stream, conditions) {
                return Readiness::Waiting;
            }
            resource_readiness(call, Some(stream), drain, conditions)
        }
    }
}

/// Whether the driver can take another call of a stream without blocking.
///
/// A stream with no marker always has room, since only a marker could tell that its work has ended.
fn has_room(stream: &StreamState, conditions: &impl Conditions) -> bool {
    // While the server refuses more staging, a stream uses one block at a time.
    let max_staged_bytes = if conditions.is_staging_over_limit() { PIECE_BYTES } else { MAX_STAGED_BYTES };
    !stream.has_markers || (stream.calls_in_driver < MAX_CALLS_IN_DRIVER && stream.staged_bytes < max_staged_bytes)
}

/// Judges only what a call needs of the device: its memory, and a turn.
pub fn resource_readiness(
    call: &Call,
    stream: Option<StreamState>,
    drain: Option<&Drain<StreamId>>,
    conditions: &impl Conditions,
) -> Readiness {
    match call.properties.needs {
        Needs::Nothing | Needs::Release | Needs::Fence(_) | Needs::PatchRound(_) => Readiness::Ready,
        Needs::SwapAtRest => ready_if(!conditions.is_swap_moving()),
        Needs::IdleContext => {
            // The driver would wait for the context's work, which may be a host function that waits for this thread.
            let has_work = call.route.context.is_some_and(|context| conditions.has_work_in(context));
            ready_if(!conditions.is_swap_moving() && !has_work)
        }
        Needs::IndependentWork if conditions.may_wait_for_dispatcher(call.route.context) => Readiness::Waiting,
        Needs::ResidentMemory | Needs::IndependentWork => memory_readiness(call, conditions),
        Needs::SpareStream => ready_if(
            !conditions.may_wait_for_dispatcher(call.route.context)
                || call.route.context.is_some_and(|context| conditions.has_spare_stream(context)),
        ),
        Needs::Turn => {
            let Some(id) = call.route.stream.filter(|_| call.route.mode != Mode::Capture) else {
                return memory_readiness(call, conditions);
            };
            // New work would only add to what the client has not read.
            if conditions.has_client_backlog() {
                return Readiness::Waiting;
            }
            let Some(stream) = stream else { return memory_readiness(call, conditions) };
            // The driver waits for the context's work before it gives all threads larger stacks.
            if let Request::Launch(launch) = &call.request
                && conditions.needs_larger_stacks(launch.function)
                && conditions.may_wait_for_dispatcher(call.route.context)
            {
                return Readiness::Waiting;
            }
            if has_turn(id, &stream, drain, conditions) && conditions.is_all_resident() {
                Readiness::Allowed
            } else {
                Readiness::HeldBack(None)
            }
        }
    }
}

/// Whether the directive lets a stream give the GPU one more call.
fn has_turn(id: StreamId, stream: &StreamState, drain: Option<&Drain<StreamId>>, conditions: &impl Conditions) -> bool {
    let directive = conditions.directive();
    let has_rested_for = |pause: Duration| {
        stream.calls_in_driver == 0 && conditions.now().saturating_duration_since(stream.last_progress) >= pause
    };
    match directive.run_state {
        RunState::Running => match Pacing::of(directive) {
            Pacing::Unpaced => true,
            Pacing::Paced => !stream.has_markers || stream.calls_in_driver < stream.window_calls,
            // The dispatcher marks all streams as soon as a call is parked.
            Pacing::Tight => stream.calls_in_driver < stream.window_calls && !conditions.is_giving_way(),
        },
        RunState::Stepping(pause) => has_rested_for(pause),
        // A kernel that keeps another stream from finishing may be waiting for this stream's work.
        RunState::Paused | RunState::Evicting => {
            drain.is_some_and(|drain| drain.may_step(&id) && has_rested_for(drain.step_pause()))
        }
    }
}

/// Judges a call that gives the GPU no work, but needs the session's memory on the card, and may take more.
fn memory_readiness(call: &Call, conditions: &impl Conditions) -> Readiness {
    // A call that credit does not cover goes on, and fails.
    if let Some(request) = MemoryRequest::of(call.properties.allocates)
        && let Some(need_bytes) = conditions.need_after(request)
        && need_bytes > conditions.directive().allowed_bytes_on(request.device)
    {
        return Readiness::HeldBack(Some(request));
    }
    if conditions.is_all_resident() { Readiness::Allowed } else { Readiness::HeldBack(None) }
}
