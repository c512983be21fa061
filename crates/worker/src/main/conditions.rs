//! Answers admission's questions from the worker's other parts.

use std::time::Instant;

use outboard_protocol::calls::{ContextId, FunctionId, PatchRound, StreamId, Ticket};
use outboard_protocol::supervisor::Directive;

use super::intake::Intake;
use super::precedence::Precedence;
use crate::admission::{Conditions, MemoryRequest, StreamState};
use crate::card_mirrors::CardMirrors;
use crate::completion::{Pacing, Tracker};
use crate::connection::{ClientLink, SchedulerLink};
use crate::hostmem::HostMemory;
use crate::objects::{Contexts, HostNodes, SpareStreams};
use crate::peers::Peers;
use crate::vram::{Accounts, Overhead, Swap};

/// The parts that admission asks about, borrowed for one of its decisions.
pub(super) struct LiveConditions<'a> {
    pub intake: &'a Intake,
    pub accounts: &'a mut Accounts,
    pub overhead: &'a Overhead,
    pub swap: &'a Swap,
    pub tracker: &'a Tracker,
    pub host_memory: &'a HostMemory,
    pub card_mirrors: &'a CardMirrors,
    pub peers: &'a Peers,
    pub contexts: &'a mut Contexts,
    pub host_nodes: &'a HostNodes,
    pub spare_streams: &'a SpareStreams,
    pub client: &'a ClientLink,
    pub precedence: &'a Precedence,
    pub scheduler: &'a mut SchedulerLink,
}

impl Conditions for LiveConditions<'_> {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn directive(&self) -> &Directive {
        self.scheduler.directive()
    }

    fn is_giving_way(&self) -> bool {
        self.precedence.is_held(self.directive())
    }

    #[inline]
    fn stream(&self, id: StreamId) -> Option<StreamState> {
        let stream = self.tracker.stream(id).ok()?;
        Some(StreamState {
            class: stream.class,
            calls_in_driver: stream.in_driver.calls,
            staged_bytes: stream.in_driver.staged_bytes,
            has_markers: !stream.markers.is_empty(),
            window_calls: stream.windows.calls(Pacing::of(self.directive())),
            last_progress: stream.last_progress,
            releases: stream.releases,
        })
    }

    fn has_work_in(&self, context: ContextId) -> bool {
        self.tracker.busy_streams().any(|(_, stream)| stream.context == context)
            || self.card_mirrors.has_work_in(context)
    }

    fn is_fence_open(&self, fence: Ticket) -> bool {
        self.tracker.is_fence_open(fence)
    }

    fn complete_patch_round(&self) -> PatchRound {
        self.host_memory.mirrors.complete_round()
    }

    fn has_whole_payload(&self, call: Ticket) -> bool {
        self.intake.has_whole_payload(call)
    }

    fn may_wait_for_dispatcher(&self, context: Option<ContextId>) -> bool {
        let has_nccl_work = |context| {
            (self.host_memory.mirrors.has_counters() || self.peers.serves_nccl()) && self.has_work_in(context)
        };
        self.tracker.may_reach_host_node(self.host_nodes) || context.is_some_and(has_nccl_work)
    }

    fn has_spare_stream(&self, context: ContextId) -> bool {
        self.spare_streams.any_in(context)
    }

    #[inline]
    fn needs_larger_stacks(&self, function: FunctionId) -> bool {
        self.overhead.needs_larger_stacks(function)
    }

    fn has_client_backlog(&self) -> bool {
        self.client.has_backlog()
    }

    fn is_staging_over_limit(&self) -> bool {
        self.host_memory.is_staging_over_limit()
    }

    fn is_all_resident(&self) -> bool {
        self.swap.is_all_resident()
    }

    fn is_swap_moving(&self) -> bool {
        self.swap.is_moving()
    }

    fn need_after(&self, request: MemoryRequest) -> Option<u64> {
        self.accounts.need_after_spending(request.device, request.bytes)
    }

    fn reserve_context(&mut self, device: u32) {
        self.accounts.reserve_context(device);
        self.scheduler.refresh_directive();
    }

    fn measure_shortage(&mut self, request: MemoryRequest) -> u64 {
        self.accounts.measure_shortage(request.device, request.bytes, self.scheduler.directive(), self.contexts)
    }
}
