//! The requests that only an operator may make.

use outboard_protocol::control::{Answer, Done, Drain, Drained, Stop};

use super::context::Context;
use crate::table::Phase;

/// Makes the server refuse new sessions, or take them again.
pub fn drain(context: &mut Context, Drain { cancel }: Drain) -> Answer<Drained> {
    context.require_operator()?;
    let (from, to, verb) = if cancel {
        (Phase::Draining, Phase::Serving, "cancelled")
    } else {
        (Phase::Serving, Phase::Draining, "began")
    };
    let mut table = context.shared.table.lock();
    let sessions = table.sessions.len() as u32;
    if table.phase == from {
        table.phase = to;
        drop(table);
        log::info!("{} {verb} draining", context.caller.tenant.name);
    }
    Ok(Drained { sessions })
}

/// Stops the server, once the reply has been sent.
pub fn stop(context: &mut Context, _: Stop) -> Answer<Done> {
    context.require_operator()?;
    log::info!("{} stopped the server", context.caller.tenant.name);
    context.stops_server = true;
    Ok(Done {})
}
