//! What admission needs to know of the rest of the worker.

use std::time::Instant;

use outboard_protocol::calls::{Allocates, ContextId, FunctionId, PatchRound, StreamId, Ticket};
use outboard_protocol::supervisor::Directive;

use crate::completion::StreamClass;

/// What a stream has in the driver.
#[derive(Clone, Copy)]
pub struct StreamState {
    /// The stream's part in the implicit order of its context.
    pub class: StreamClass,
    /// How many calls have not been seen to finish.
    pub calls_in_driver: u32,
    /// How much staging those calls hold.
    pub staged_bytes: usize,
    /// Whether a marker will tell when some of those calls have finished.
    pub has_markers: bool,
    /// How many calls make a short time's work.
    pub window_calls: u32,
    /// When some of the stream's work was last seen to finish.
    pub last_progress: Instant,
    /// How many releases have arrived that no hold has used yet.
    pub releases: u32,
}

/// The device memory that a call takes, beside the room for a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryRequest {
    /// The device.
    pub device: u32,
    /// How much credit the call spends.
    pub bytes: u64,
}

impl MemoryRequest {
    /// Returns what a call takes, if that is known.
    pub fn of(allocates: Allocates) -> Option<MemoryRequest> {
        match allocates {
            Allocates::Context { device } => Some(MemoryRequest { device, bytes: 0 }),
            Allocates::Credit { device, bytes } => Some(MemoryRequest { device, bytes }),
            Allocates::Nothing | Allocates::UnknownAmount => None,
        }
    }
}

/// The state of the session outside admission. The worker's parts supply it, and in tests a model does.
pub trait Conditions {
    /// Returns the time. A call that the scheduler lets run freely never needs it.
    fn now(&self) -> Instant;

    /// Returns what the scheduler allows.
    fn directive(&self) -> &Directive;

    /// Whether a session of a higher class has work, for which this one holds its own back.
    fn is_giving_way(&self) -> bool;

    /// Returns the state of a stream, or `None` if there is no such stream.
    fn stream(&self, id: StreamId) -> Option<StreamState>;

    /// Whether any stream of a context has calls in the driver.
    fn has_work_in(&self, context: ContextId) -> bool;

    /// Whether a fence has arrived and has not been reported.
    fn is_fence_open(&self, fence: Ticket) -> bool;

    /// Returns the last round of the client's patches that has arrived whole.
    fn complete_patch_round(&self) -> PatchRound;

    /// Whether all pieces of a call's payload, and of the calls before it, have arrived.
    fn has_whole_payload(&self, call: Ticket) -> bool;

    /// Whether work in the driver may come to wait for the dispatcher: at any host node, or in a kernel of `context` for
    /// NCCL's network transfers.
    fn may_wait_for_dispatcher(&self, context: Option<ContextId>) -> bool;

    /// Whether a stream can be made in a context without the driver's waiting for the GPU.
    fn has_spare_stream(&self, context: ContextId) -> bool;

    /// Whether the driver would have to grow the threads' stacks to launch a function.
    fn needs_larger_stacks(&self, function: FunctionId) -> bool;

    /// Whether notices are waiting for the client to read them.
    fn has_client_backlog(&self) -> bool;

    /// Whether the server has refused more staging.
    fn is_staging_over_limit(&self) -> bool;

    /// Whether all of the session's device memory is on the card.
    fn is_all_resident(&self) -> bool;

    /// Whether memory is on its way to or from a card.
    fn is_swap_moving(&self) -> bool;

    /// Returns what the session would need of a card after a request, or `None` if its credit does not cover that.
    fn need_after(&self, request: MemoryRequest) -> Option<u64>;

    /// Has room set aside for a context on a device, which may bring a new directive.
    fn reserve_context(&mut self, device: u32);

    /// Returns how much of a request the card really lacks, although the allowance covers it.
    fn measure_shortage(&mut self, request: MemoryRequest) -> u64;
}
