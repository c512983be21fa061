//! The barrier that stands in for a wait which the client has skipped.

use outboard_protocol::calls::{Request, StreamId, Ticket};

use crate::connection::Call;

/// Holds calls back until the fences of the last barrier are done.
///
/// If those are in one stream, that stream's uploads and launches pass, since the driver keeps them behind the fence. So a
/// row of uploads that each have a wait does not stop for the GPU after each.
#[derive(Default)]
pub struct Barrier {
    /// The fences that are not done.
    fences: Vec<Ticket>,
    /// The stream of all those fences, if it is known.
    stream: Option<StreamId>,
    /// The latest `Fence` that has passed, and its stream. The client sends one just before a barrier.
    latest_fence: Option<(Ticket, StreamId)>,
}

impl Barrier {
    /// Whether a call may pass, once all earlier calls have.
    #[inline]
    pub fn lets_pass(&self, call: &Call) -> bool {
        if self.fences.is_empty() {
            return true;
        }
        let stream = match &call.request {
            Request::Upload(_) | Request::Launch(_) | Request::Fence(_) => call.route.stream,
            // A later fence of the same stream implies the earlier one.
            Request::Barrier(later) => self.stream_of(&later.tickets),
            _ => None,
        };
        stream.is_some() && stream == self.stream
    }

    /// Notes a call that has passed. Returns whether it is a barrier, and so needs nothing more.
    #[inline]
    pub fn note_passed(&mut self, call: &mut Call) -> bool {
        match &mut call.request {
            Request::Fence(_) => self.latest_fence = call.route.stream.map(|stream| (call.ticket, stream)),
            Request::Barrier(barrier) => {
                self.stream = self.stream_of(&barrier.tickets);
                self.fences = std::mem::take(&mut barrier.tickets);
                return true;
            }
            _ => {}
        }
        false
    }

    /// Forgets the fences that are done.
    pub fn update(&mut self, is_open: impl Fn(Ticket) -> bool) {
        self.fences.retain(|fence| is_open(*fence));
    }

    fn stream_of(&self, fences: &[Ticket]) -> Option<StreamId> {
        self.latest_fence.filter(|(latest, _)| fences == [*latest]).map(|(_, stream)| stream)
    }
}
