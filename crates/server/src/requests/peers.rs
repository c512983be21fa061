//! The requests that join two workers by a peer connection. A caller arranges that only for its own sessions.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use outboard_link::{Endpoint, PeerKey};
use outboard_protocol::control::peers::{DialPeer, ExpectPeer, ExpectedPeer};
use outboard_protocol::control::{Answer, Done, Reason, Refusal, Secret};
use outboard_protocol::supervisor::Order;

use super::context::Context;
use super::sessions::find;
use crate::workers::WorkerHandle;

/// The most endpoints that one request may have dialled.
const MAX_ENDPOINTS: usize = 2;

fn failure(error: impl ToString) -> Refusal {
    Refusal::new(Reason::Other, error.to_string())
}

fn worker_of_own_session(context: &Context, id: &str) -> Answer<Arc<WorkerHandle>> {
    let table = context.shared.table.lock();
    let session = &table.sessions[&find(context.caller, &table, id)?];
    if session.tenant() != context.caller.tenant.name {
        return Err(Refusal::new(Reason::Forbidden, "only a session's own tenant may connect it to another"));
    }
    session.worker.clone().ok_or_else(|| Refusal::new(Reason::Unsettled, "it is still starting; try again"))
}

/// Makes a key, and has a session's worker accept one connection with it.
pub fn expect(context: &mut Context, ExpectPeer { session, end }: ExpectPeer) -> Answer<ExpectedPeer> {
    let worker = worker_of_own_session(context, &session)?;
    let key = PeerKey::generate(u32::from_str_radix(&session, 16).map_err(failure)?).map_err(failure)?;
    worker.order(&Order::ExpectPeer(end, key), &[]).map_err(failure)?;
    let key = Secret(serde_json::to_value(key).map_err(failure)?);
    Ok(ExpectedPeer { key, endpoint: context.shared.record.advertise.clone() })
}

/// Gives a session's worker a socket to the worker that expects a key, which may be one of this server's.
pub fn dial(context: &mut Context, DialPeer { session, end, key, endpoints }: DialPeer) -> Answer<Done> {
    let malformed = || Refusal::new(Reason::Malformed, "the key or the endpoints of the other server are malformed");
    let worker = worker_of_own_session(context, &session)?;
    let key: PeerKey = serde_json::from_value(key.0).map_err(|_| malformed())?;
    let endpoints = endpoints.iter().map(|text| text.parse().ok()).collect::<Option<Vec<Endpoint>>>();
    let endpoints = endpoints.filter(|all| all.len() <= MAX_ENDPOINTS).ok_or_else(malformed)?;

    let receiver = context.shared.table.lock().worker_of_peer(key.id());
    let socket = match receiver {
        Some(receiver) => connect_here(&receiver, &key).map_err(failure)?,
        None if endpoints.is_empty() => return Err(failure("the other server has no port; start it with --listen")),
        None => outboard_link::dial_peer(&endpoints, key.id()).map_err(failure)?,
    };
    worker.order(&Order::OutgoingPeer(end, key), &[socket]).map_err(failure)?;
    Ok(Done {})
}

fn connect_here(receiver: &WorkerHandle, key: &PeerKey) -> io::Result<OwnedFd> {
    let (near, far) = UnixStream::pair()?;
    receiver.order(&Order::IncomingPeer(key.id()), &[far.into()])?;
    Ok(near.into())
}
