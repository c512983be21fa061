//! Starts a move: the target's worker is started, and the two workers are joined.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use outboard_base::units::show_bytes;
use outboard_link::{Address, Redirect, SessionId};
use outboard_protocol::control::moves::{BeginMove, MoveTarget, Traveller};
use outboard_protocol::control::{Answer, Open, Reason, Refusal, Secret, Version};
use outboard_protocol::supervisor::Order;
use outboard_protocol::transfer::{self, TicketConnection};

use super::move_outcome::note_stayed;
use super::open::{ID_BYTES, Transport, open};
use crate::ids::{ConnectionId, SessionKey};
use crate::moves::End;
use crate::session::{Moving, Parking, Session, clip};
use crate::shared::Shared;
use crate::tokens::Caller;
use crate::{redirects, threads};

fn refusal(message: impl Into<String>) -> Refusal {
    Refusal::new(Reason::Other, message)
}

fn local_failure(error: io::Error) -> Refusal {
    refusal(format!("{error}; tell the server's operator"))
}

/// Starts a worker for a session of `caller` that is about to come. Returns the socket on which it is to come.
fn start_target(shared: &Arc<Shared>, caller: &Caller, traveller: &Traveller, gpus: Vec<u32>) -> Answer<UnixStream> {
    let own_release = Version::ours().to_string();
    if traveller.release != own_release {
        let theirs = clip(&traveller.release);
        return Err(refusal(format!(
            "its worker is of {theirs}, and the target is {own_release}; use the same release"
        )));
    }
    let targets = shared.check_gpus(&gpus)?;
    if targets.len() != traveller.cards.len() {
        return Err(refusal(format!("it has {} GPUs; name as many with --gpu", traveller.cards.len())));
    }
    for ((gpu, card), held) in targets.iter().zip(&traveller.cards).zip(&traveller.session.gpus) {
        let (number, own) = (gpu.number(), &shared.cards[gpu.0]);
        if own.simulated != card.simulated {
            return Err(refusal("a simulated GPU and a real one cannot take each other's place"));
        }
        let tenant = &caller.tenant;
        let room_bytes = shared.table.lock().ledger.room_for_new_session_bytes(*gpu, &tenant.name, tenant.memory);
        if room_bytes < held.granted_bytes {
            let [need, room] = [held.granted_bytes, room_bytes].map(show_bytes);
            let message =
                format!("it needs {need}, and GPU {number} of the target has room for {room} of {}", tenant.name);
            return Err(Refusal::new(Reason::Limit, message));
        }
    }
    let session = &traveller.session;
    let request = Open { gpus, process: session.process.clone(), keep_seconds: Some(session.keep_seconds) };
    let (_, socket) = open(shared, caller, request, Transport::Moved(traveller))?;
    Ok(socket.ok_or_else(|| refusal("the target's worker has no socket"))?.into())
}

/// Prepares for a session of `caller` that another server is about to send, and returns the ticket for it.
pub fn expect(
    shared: &Arc<Shared>,
    caller: &Caller,
    traveller: &Traveller,
    gpus: Vec<u32>,
    asker: ConnectionId,
) -> Answer<Secret> {
    let id = &traveller.session.id;
    if id.len() != 2 * ID_BYTES || !id.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Err(Refusal::new(Reason::Malformed, "the session's id is not one that a server gives"));
    }
    let link = SessionId(traveller.link.ok_or_else(|| refusal(ON_SERVERS_HOST))?);
    let is_here = |(_, it): (_, &Session)| it.link == Some(link) || it.id == *id;
    if shared.table.lock().live_sessions().any(is_here) {
        return Err(refusal("the target has that session already, or a part of it; `outboard ps` shows which"));
    }
    if let Some(record) = redirects::find(&shared.state_dir, link) {
        // A client that still dials this server would take the session here before the move is decided.
        if !traveller.client_knows_server || record.tenant != caller.tenant.name {
            return Err(refusal("its program has not run since it left that server; try again when the program runs"));
        }
        redirects::remove(&shared.state_dir, link);
    }
    let socket = start_target(shared, caller, traveller, gpus)?;
    shared.table.lock().moves.issue_ticket(End::Target, socket, asker).map_err(local_failure)
}

const ON_SERVERS_HOST: &str = "its program shares memory with its server, so it can move only to that server's GPUs; \
                               run it through the server's outboard:// address to let it move further";

/// Starts to move a session. Returns a ticket if the command has to relay the frames.
pub fn depart(
    shared: &Arc<Shared>,
    key: SessionKey,
    traveller: &Traveller,
    request: BeginMove,
    asker: ConnectionId,
) -> Answer<Option<Secret>> {
    let target = request.target.map(parse_target).transpose()?;
    if target.is_some() && traveller.link.is_none() {
        return Err(refusal(ON_SERVERS_HOST));
    }
    let mut table = shared.table.lock();
    let session = table.sessions.get_mut(&key).ok_or_else(|| refusal("it has ended"))?;
    let worker = session.worker.clone().ok_or_else(|| refusal("it is still starting; try again in a moment"))?;
    if session.moving.is_some() || session.parking == Parking::Ordered {
        return Err(refusal("it is being moved or parked already; try again when that has ended"));
    }
    session.moving = Some(Moving::Departing(target.as_ref().map(|(_, redirect, _)| redirect.clone())));
    let caller = session.caller.clone();
    table.moves.begin(&request.session, &caller.tenant.name);
    drop(table);

    let joined = match target {
        None => start_target(shared, &caller, traveller, request.gpus).map(|socket| (socket, None)),
        Some((address, redirect, ticket)) => {
            connect(shared, &address, &redirect, &ticket, asker).map_err(local_failure)
        }
    };
    let ordered = joined.and_then(|(socket, relay_ticket)| {
        worker.order(&Order::Depart, &[socket.into()]).map_err(local_failure)?;
        Ok(relay_ticket)
    });
    ordered.inspect_err(|refusal| note_stayed(&shared.table, key, &refusal.message))
}

fn parse_target(MoveTarget { address, is_tunnelled }: MoveTarget) -> Answer<(Address, Redirect, Secret)> {
    let malformed = || Refusal::new(Reason::Malformed, "the target of a move needs an outboard:// address");
    let address: Address = address.0.as_str().and_then(|text| text.parse().ok()).ok_or_else(malformed)?;
    let Address::Tls { token, endpoint, .. } = &address else { return Err(malformed()) };
    let redirect = Redirect { endpoint: endpoint.clone(), is_tunnelled };
    let ticket = Secret(token.reveal().into());
    Ok((address, redirect, ticket))
}

/// Returns a socket whose frames go to another server. If that server cannot be dialled, a ticket for them comes too.
fn connect(
    shared: &Arc<Shared>,
    to: &Address,
    redirect: &Redirect,
    ticket: &Secret,
    asker: ConnectionId,
) -> io::Result<(UnixStream, Option<Secret>)> {
    let (workers_end, mut own_end) = UnixStream::pair()?;
    let dial = || TicketConnection::open(to, ticket).inspect_err(|error| log::info!("a move is relayed: {error}")).ok();
    let Some(mut target) = (!redirect.is_tunnelled).then(dial).flatten() else {
        return Ok((workers_end, Some(shared.table.lock().moves.issue_ticket(End::Source, own_end, asker)?)));
    };
    threads::spawn("move", move || {
        let error = transfer::relay(&mut own_end, &mut target);
        log::debug!("a move's connection ended: {error}");
    })?;
    Ok((workers_end, None))
}
