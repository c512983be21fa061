//! Starts a move: the target's worker is started, and the two workers are joined.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use outboard_base::threads::at_once;
use outboard_base::units::show_bytes;
use outboard_link::{Address, Redirect, SessionId};
use outboard_program_token::Audience;
use outboard_protocol::control::moves::{ExpectMove, Itinerary, MoveId, MoveTarget, NewPlace, Traveller};
use outboard_protocol::control::{Answer, Open, Reason, Refusal, Secret, Version};
use outboard_protocol::supervisor::Order;
use outboard_protocol::transfer::{self, TicketConnection};
use rustix::net::sockopt::set_socket_send_buffer_size;

use super::group::group_of;
use super::move_outcome::note_stayed;
use super::open::{Arrival, ID_BYTES, Transport, open};
use crate::ids::{ConnectionId, SessionKey};
use crate::moves::End;
use crate::session::{Departure, Moving, Parking, Session, SessionState, clip};
use crate::shared::Shared;
use crate::table::Table;
use crate::tokens::Caller;
use crate::{redirects, threads};

const STILL_STARTING: &str = "it is still starting; try again in a moment";

fn refusal(message: impl Into<String>) -> Refusal {
    Refusal::new(Reason::Other, message)
}

fn local_failure(error: io::Error) -> Refusal {
    refusal(format!("{error}; tell the server's operator"))
}

/// Works out what the client of a session of `caller` has to know, to reach `gpus` with NVML and with new processes.
///
/// `endpoint` is given if the session comes from another server.
fn new_place(
    shared: &Shared,
    caller: &Caller,
    is_remote: bool,
    gpus: &[u32],
    endpoint: Option<String>,
) -> Answer<NewPlace> {
    let mut place = NewPlace::default();
    let mut holder = Some(caller.clone());
    if let Some(sha256) = caller.stored_hash().filter(|_| is_remote) {
        let certificate = shared.certificate()?;
        let audience = Audience::Tls(certificate.fingerprint);
        let token = certificate.secret.issue(sha256, audience, &gpus.iter().copied().collect());
        holder = shared.tokens.current().identify_issued(token.reveal(), audience, &certificate.secret);
        place.token = Secret(token.reveal().into());
        place.server = endpoint.map(|endpoint| (clip(&endpoint), certificate.fingerprint.to_string()));
    }
    if holder.is_some_and(|holder| gpus.iter().all(|gpu| holder.sees_gpu(*gpu))) {
        place.gpus = gpus.into();
    }
    Ok(place)
}

/// Starts a worker for a session of `caller` that is about to come. Returns the socket on which it is to come.
fn start_target(
    shared: &Arc<Shared>,
    caller: &Caller,
    traveller: &Traveller,
    gpus: Vec<u32>,
    id: MoveId,
    endpoint: Option<String>,
) -> Answer<UnixStream> {
    // The arena of a session is known only once it has a worker.
    if traveller.session.state == SessionState::Starting.name() {
        return Err(Refusal::new(Reason::Unsettled, STILL_STARTING));
    }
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
        let room_bytes = shared.table.lock().ledger.room_for_new_session_bytes(*gpu, tenant);
        if room_bytes < held.granted_bytes {
            let [need, room] = [held.granted_bytes, room_bytes].map(show_bytes);
            let message =
                format!("it needs {need}, and GPU {number} of the target has room for {room} of {}", tenant.name);
            return Err(Refusal::new(Reason::Limit, message));
        }
    }
    let session = &traveller.session;
    let new_place = new_place(shared, caller, traveller.link.is_some(), &gpus, endpoint)?;
    let request = Open { gpus, process: session.process.clone(), keep_seconds: Some(session.keep_seconds) };
    let (_, socket) = open(shared, caller, request, Transport::Moved(&Arrival { traveller, id, new_place }))?;
    let socket = socket.ok_or_else(|| refusal("the target's worker has no socket"))?;
    set_socket_send_buffer_size(&socket, transfer::SOCKET_BUFFER_BYTES).map_err(|error| local_failure(error.into()))?;
    Ok(socket.into())
}

/// Prepares for a session of `caller` that another server is about to send, and returns the ticket for it.
pub fn expect(shared: &Arc<Shared>, caller: &Caller, request: ExpectMove, asker: ConnectionId) -> Answer<Secret> {
    let ExpectMove { traveller, gpus, id: move_id, endpoint } = request;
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
    let socket = start_target(shared, caller, &traveller, gpus, move_id, Some(endpoint))?;
    shared.table.lock().moves.issue_ticket(End::Target, socket, asker).map_err(local_failure)
}

const ON_SERVERS_HOST: &str = "its program shares memory with its server, so it can move only to that server's GPUs; \
                               run it through the server's outboard:// address to let it move further";

/// A session that is to move.
pub struct Member {
    /// The session's key.
    pub key: SessionKey,
    /// The session, as its target has to know it.
    pub traveller: Traveller,
    /// Where the session is to go.
    pub itinerary: Itinerary,
}

/// Starts to move a group. Returns a ticket for each session whose frames the command has to relay.
pub fn depart(shared: &Arc<Shared>, members: &[Member], asker: ConnectionId) -> Answer<Vec<Option<Secret>>> {
    let parse = |member: &Member| member.itinerary.target.clone().map(parse_target).transpose();
    let targets = members.iter().map(parse).collect::<Answer<Vec<_>>>()?;
    let redirects = Vec::from_iter(targets.iter().map(|target| target.as_ref().map(|(_, redirect, _)| redirect)));
    let Some(&redirect) = redirects.first().filter(|first| redirects.iter().all(|other| other == *first)) else {
        return Err(Refusal::new(Reason::Malformed, "the sessions of a move need one target"));
    };
    if redirect.is_some() && members.iter().any(|member| member.traveller.link.is_none()) {
        return Err(refusal(ON_SERVERS_HOST));
    }
    let [id, arrival_id] =
        [outboard_base::random().map_err(local_failure)?, outboard_base::random().map_err(local_failure)?];
    let departure = Departure { id, redirect: redirect.cloned(), ..Departure::default() };
    mark_departing(&mut shared.table.lock(), members, &departure)?;

    let send = |(member, target): &(&Member, &Option<(Address, Redirect, Secret)>)| {
        let ended = || refusal("it has ended");
        let found = shared.table.lock().sessions.get(&member.key).map(|it| (it.caller.clone(), it.worker.clone()));
        let (caller, worker) = found.ok_or_else(ended)?;
        let (socket, relay_ticket) = match target {
            None => {
                let gpus = member.itinerary.gpus.clone();
                (start_target(shared, &caller, &member.traveller, gpus, arrival_id, None)?, None)
            }
            Some((address, redirect, ticket)) => {
                connect(shared, address, redirect, ticket, asker).map_err(local_failure)?
            }
        };
        let order = Order::Depart { group: (members.len() > 1).then_some(id) };
        worker.ok_or_else(ended)?.order(&order, &[socket.into()]).map_err(|_| ended())?;
        Ok(relay_ticket)
    };
    let outcomes = at_once(&Vec::from_iter(members.iter().zip(&targets)), |pair| {
        send(pair).inspect_err(|refusal: &Refusal| note_stayed(&shared.table, pair.0.key, &refusal.message))
    });
    outcomes.into_iter().collect()
}

/// Enters a departure in the table, if its sessions are a whole group and each can leave now.
fn mark_departing(table: &mut Table, members: &[Member], departure: &Departure) -> Answer<()> {
    let unsettled = |message: &str| Refusal::new(Reason::Unsettled, message);
    for member in members {
        let session =
            table.sessions.get(&member.key).filter(|it| !it.is_ending()).ok_or_else(|| unsettled("it has ended"))?;
        if session.worker.is_none() {
            return Err(unsettled(STILL_STARTING));
        }
        if session.moving.is_some() || session.parking == Parking::Ordered {
            return Err(refusal("it is being moved or parked already; try again when that has ended"));
        }
    }
    let group = group_of(table, members[0].key);
    if group.len() != members.len() || !group.iter().all(|key| members.iter().any(|member| member.key == *key)) {
        return Err(unsettled("the sessions that must move with it keep changing; try again"));
    }
    for Member { key, traveller, .. } in members {
        table.sessions.entry(*key).and_modify(|session| session.moving = Some(Moving::Departing(departure.clone())));
        table.moves.begin(&traveller.session.id, &traveller.session.tenant);
    }
    Ok(())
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
