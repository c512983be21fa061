//! Asks workers to time the work of operations that are traced.

use std::time::Instant;

use outboard_pool::trace::WorkKind;
use outboard_protocol::calls::{self, Request};

use crate::errors::Outcome;
use crate::queue::stream_ref::StreamRef;
use crate::sys::os;
use crate::trace::listeners::is_tracing;
use crate::trace::operations::{self, Entered};
use crate::transport::inbox::FenceAction;
use crate::transport::outbox::Outbox;
use crate::transport::session::{Target, Ticket};

/// How many round trips are made to find how far away a worker is. The shortest counts.
const SYNC_ROUNDS: usize = 3;

/// Begins the operation that `kind` describes, if it is traced. Its requests are timed until the result is dropped.
#[inline]
pub fn begin(stream: StreamRef, kind: impl FnOnce() -> Option<WorkKind>) -> Option<Entered> {
    if !is_tracing() || stream.is_captured() {
        return None;
    }
    operations::begin(kind()?, stream.context.ordinal() as u32, stream.context.id, stream.id)
}

/// Returns the time that a request takes to a worker. `exchange` sends the worker one, and waits for the reply.
pub fn measure_one_way_ns(mut exchange: impl FnMut(calls::SyncClock) -> Outcome) -> Outcome<u64> {
    let mut shortest_ns = u64::MAX;
    for _ in 0..SYNC_ROUNDS {
        let start = Instant::now();
        exchange(calls::SyncClock { arrival_ns: os::monotonic_ns() })?;
        shortest_ns = shortest_ns.min(start.elapsed().as_nanos() as u64);
    }
    Ok(shortest_ns / 2)
}

/// Has the worker time a request that is about to be sent, if it belongs to the calling thread's operation.
#[cold]
pub fn announce(outbox: &mut Outbox, target: Target, request: &Request) -> Outcome {
    let Some(operation) = operations::current().filter(|it| it.includes(&target.route, request)) else { return Ok(()) };
    let Some(one_way_ns) = target.session.one_way_ns.get() else {
        operation.lose();
        return Ok(());
    };
    let notice = Request::from(calls::TimeNextCall { arrival_ns: os::monotonic_ns() + one_way_ns });
    let Ticket { session, number } =
        outbox.send_call(target.session.target(), &notice, &notice.properties(), &[], FenceAction::None)?;
    operations::expect(session.number, calls::Ticket(number.0 + 1), operation);
    Ok(())
}
