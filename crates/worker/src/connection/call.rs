//! A call of the client, from its arrival until it has been made.

use outboard_protocol::calls::{Properties, Request, Route, Ticket};

use crate::driver::StagingSlot;

/// One call, with its payload. It is passed on in a box, as copying it at each step would cost more than allocating it.
pub struct Call {
    /// The call's number in its session.
    pub ticket: Ticket,
    /// Where the call runs, and what it must not overtake.
    pub route: Route,
    /// What the call is to do.
    pub request: Request,
    /// What the request declares of itself.
    pub properties: Properties,
    /// The bytes that came with the call, unless they are in `staged_payload`.
    pub payload: Vec<u8>,
    /// The rows of an upload, if they were received straight into pinned memory.
    pub staged_payload: Option<StagingSlot>,
    /// Whether the client wants to know when the GPU does the call's work.
    pub is_timed: bool,
}

impl Call {
    /// Makes a call that has no payload.
    pub fn without_payload(ticket: Ticket, route: Route, request: Request) -> Box<Call> {
        let properties = request.properties();
        Box::new(Call {
            ticket,
            route,
            request,
            properties,
            payload: Vec::new(),
            staged_payload: None,
            is_timed: false,
        })
    }

    /// Returns how much memory the call holds while it is parked.
    pub fn size_bytes(&self) -> usize {
        let staged_bytes = self.staged_payload.as_ref().map_or(0, StagingSlot::capacity_bytes);
        size_of::<Call>() + self.payload.len() + staged_bytes
    }
}
