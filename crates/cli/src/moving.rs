//! Parking and moving a session, as `park`, `move` and `drain` do it.

use std::cmp::Reverse;
use std::io::IsTerminal;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use outboard_abi::cuda::{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR};
use outboard_base::text::without_tokens;
use outboard_base::threads::at_once;
use outboard_base::units::show_bytes;
use outboard_link::{Address, Endpoint};
use outboard_pool::{Connection, ControlError, servers};
use outboard_protocol::control::moves::{
    BeginMove, DescribeMove, ExpectMove, MoveState, MoveTarget, Traveller, WatchMove,
};
use outboard_protocol::control::{Card, Kill, ListGpus, ListSessions, Park, Reason, Request, Secret};
use outboard_protocol::transfer::{self, TicketConnection};

use crate::output;
use crate::target::{ask_all, greet};

/// How long a server may take to park a session or to start a worker.
const SLOW_ANSWER_TIMEOUT: Duration = Duration::from_secs(620);
/// How long the command waits for a connected program to follow its session.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(10);
/// How often progress is printed where the line cannot be rewritten.
const PROGRESS_EVERY: Duration = Duration::from_secs(5);

/// Where a session may go.
pub struct Wish {
    /// The servers to choose from.
    pub servers: Vec<Address>,
    /// The GPUs, unless they are to be chosen.
    pub gpus: Vec<u32>,
    /// Whether another GPU of the session's own server will do.
    pub may_stay_on_server: bool,
}

/// Where a session is to go.
struct Destination {
    server: Connection,
    gpus: Vec<u32>,
}

fn ask_slowly<R: Request>(server: &mut Connection, request: &R) -> Result<R::Reply, ControlError> {
    server.ask_within(request, SLOW_ANSWER_TIMEOUT, &mut Vec::new())
}

/// Finds the server that has a session.
pub fn find(pool: &[Address], session: &str) -> Result<(Connection, Traveller)> {
    // An address given here by mistake must not be sent to the other servers.
    let session = without_tokens(session.trim());
    let answers = ask_all(pool.to_vec(), |server| match server.ask(&DescribeMove { session: session.clone() }) {
        Err(error) if error.reason() == Some(Reason::NotFound) => Ok(None),
        described => described.map(Some),
    });
    answers.conclude();
    let found = answers.answered.into_iter().filter_map(|(server, traveller)| Some((server, traveller?)));
    // A move that was cut off may have left a copy behind, which no client has reached.
    let best = found.max_by_key(|(_, it)| (it.session.state != "ending", it.client_knows_server, it.session.connected));
    let (server, traveller) =
        best.with_context(|| format!("found no session {session} that you may change; `outboard ps` lists them"))?;
    Ok((greet(&server)?, traveller))
}

/// Returns the server that `--to` names.
pub fn resolve(pool: &[Address], name: &str) -> Result<Address> {
    let is_named = |server: &&Address| matches!(server, Address::Tls { endpoint, .. } if name.trim().parse().as_ref() == Ok(endpoint));
    if let Some(server) = pool.iter().find(is_named) {
        return Ok(server.clone());
    }
    let named = servers::parse_list(name, "--to")?;
    crate::ssh::open_tunnels(&named);
    let [server] = <[Address; 1]>::try_from(named).map_err(|_| anyhow!("--to takes one server"))?;
    Ok(server)
}

/// Parks a session, and says so.
pub fn park(server: &mut Connection, id: &str) -> Result<()> {
    let parked =
        ask_slowly(server, &Park { session: id.into() }).with_context(|| format!("cannot park session {id}"))?;
    match parked.contexts_stay {
        None => output::line(format!("Parked session {id}")),
        Some(why) => output::line(format!("Parked session {id}, but its context stays on the GPU, as {why}")),
    }
}

/// Moves a session, shows the progress, and says how it went.
pub fn move_session(source: &mut Connection, traveller: &Traveller, wish: &Wish) -> Result<()> {
    let id = &traveller.session.id;
    let moved = choose(source, traveller, wish).and_then(|mut to| Ok((carry(source, traveller, &mut to)?, to)));
    let (state, mut to) = moved.with_context(|| format!("cannot move session {id}"))?;
    let gpus = Vec::from_iter(to.gpus.iter().map(u32::to_string)).join(",");
    let pause = state.pause_seconds.unwrap_or_default();
    let (server, sent) = (to.server.address(), show_bytes(state.sent_bytes));
    output::line(format!("Moved session {id} to GPU {gpus} of {server}: paused for {pause:.3} s, sent {sent}"))?;
    if !source.is_to_same_server(&to.server) && !has_followed(&mut to.server, traveller) {
        let source = source.address();
        output::note(format!(
            "its program has not followed yet; keep {source} running until `outboard ps` shows it as connected"
        ));
    }
    Ok(())
}

fn is_same_kind(one: &Card, other: &Card) -> bool {
    let versions = [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR];
    let is_equal = |which| one.attributes.get(which as usize) == other.attributes.get(which as usize);
    one.simulated == other.simulated && versions.into_iter().all(is_equal)
}

/// Chooses the server and the GPUs that are of the session's kind and have the most free memory.
fn choose(source: &Connection, traveller: &Traveller, wish: &Wish) -> Result<Destination> {
    let card = traveller.cards.first().context("it has no GPU")?;
    let mut choices = Vec::new();
    let mut obstacle = anyhow!("the pool has no other server; add one with `outboard join`, or name one with --to");
    for greeted in at_once(&wish.servers, greet) {
        let listed = greeted.and_then(|mut server| Ok((server.ask(&ListGpus {})?, server)));
        let Ok((mut list, server)) = listed.map_err(|error| obstacle = error.into()) else { continue };
        let is_source = server.is_to_same_server(source);
        if is_source && !wish.may_stay_on_server {
            continue;
        }
        if !wish.gpus.is_empty() {
            return Ok(Destination { server, gpus: wish.gpus.clone() });
        }
        let is_its_own = |index| is_source && traveller.session.gpus.iter().any(|own| own.index == index);
        list.gpus.retain(|gpu| is_same_kind(&gpu.card, card) && !is_its_own(gpu.index));
        list.gpus.sort_by_key(|gpu| (gpu.card.name != card.name, Reverse(gpu.free_bytes)));
        let Some(best) = list.gpus.get(..traveller.cards.len()) else {
            let (server, name) = (server.address(), &card.name);
            obstacle = anyhow!("{server} has too few other GPUs with the architecture of its {name}");
            continue;
        };
        let is_reachable = is_source || traveller.link.is_some();
        let merit = (is_reachable, !list.draining, best[0].card.name == card.name, best[best.len() - 1].free_bytes);
        choices.push((merit, Destination { server, gpus: best.iter().map(|gpu| gpu.index).collect() }));
    }
    choices.into_iter().max_by_key(|(merit, _)| *merit).map(|(_, destination)| destination).ok_or(obstacle)
}

/// Has the servers make the move. Returns its last state.
fn carry(source: &mut Connection, traveller: &Traveller, to: &mut Destination) -> Result<MoveState> {
    let session = traveller.session.id.clone();
    if source.is_to_same_server(&to.server) {
        ask_slowly(source, &BeginMove { session: session.clone(), gpus: to.gpus.clone(), target: None })?;
        return watch(source, &session)?.map_err(|refusal| anyhow!(refusal));
    }
    let address = to.server.address().clone();
    let Address::Tls { endpoint, fingerprint, .. } = &address else {
        bail!("its program needs a port to follow it to, so name the target by its outboard:// address");
    };
    let host = &traveller.session.process.host;
    ensure!(
        !is_loopback(endpoint) || host.as_bytes() == rustix::system::uname().nodename().to_bytes(),
        "its program on {host} cannot reach {endpoint}; move it from there, or name the target as {host} reaches it"
    );
    let ticket =
        ask_slowly(&mut to.server, &ExpectMove { traveller: traveller.clone(), gpus: to.gpus.clone() })?.ticket;
    let is_tunnelled = servers::Tunnel::use_if_at(endpoint);
    let token = ticket.0.as_str().unwrap_or_default().parse()?;
    let with_ticket = Address::Tls { token, endpoint: endpoint.clone(), fingerprint: *fingerprint }.with_token();
    let target = MoveTarget { address: Secret(with_ticket.into()), is_tunnelled };
    let outcome =
        match ask_slowly(source, &BeginMove { session: session.clone(), gpus: Vec::new(), target: Some(target) }) {
            Ok(begun) => {
                if let Some(relay_ticket) = begun.relay_ticket {
                    start_relay(source.address(), &relay_ticket, &address, &ticket)?;
                }
                watch(source, &session)?
            }
            Err(error) if error.reason().is_some() => Err(error.to_string()),
            // With no word from the source, the session may be the target's.
            Err(error) => return Err(error.into()),
        };
    outcome.map_err(|refusal| {
        // The target may be unsure whether the session is its own.
        let _ = greet(&address).and_then(|mut target| target.ask(&Kill { session }));
        anyhow!(refusal)
    })
}

fn is_loopback(endpoint: &Endpoint) -> bool {
    endpoint.host == "localhost" || endpoint.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Starts a thread that passes a move's frames from one server to the other.
fn start_relay(source: &Address, source_ticket: &Secret, target: &Address, target_ticket: &Secret) -> Result<()> {
    output::note("the servers cannot reach each other, so the session passes through this machine");
    let mut source = TicketConnection::open(source, source_ticket)?;
    let mut target = TicketConnection::open(target, target_ticket)?;
    std::thread::Builder::new().spawn(move || transfer::relay(&mut source, &mut target))?;
    Ok(())
}

/// Shows a move's progress until it ends. The inner error is the source's word that the session has stayed.
fn watch(source: &mut Connection, session: &str) -> Result<Result<MoveState, String>> {
    let is_terminal = std::io::stderr().is_terminal();
    let mut next_line = Instant::now();
    loop {
        let state = source.ask(&WatchMove { session: session.into() });
        if is_terminal {
            output::rewrite_line("");
        }
        let state = state.context("its outcome is not known; `outboard ps` shows where the session is")?;
        if let Some(refusal) = state.refusal {
            return Ok(Err(refusal));
        }
        if state.pause_seconds.is_some() {
            return Ok(Ok(state));
        }
        let [sent, all] = [state.sent_bytes, state.sent_bytes + state.left_bytes].map(show_bytes);
        let progress = format!("Moving session {session}: sent {sent} of {all}");
        if is_terminal {
            output::rewrite_line(&progress);
        } else if Instant::now() >= next_line {
            output::aside(progress);
            next_line = Instant::now() + PROGRESS_EVERY;
        }
    }
}

/// Waits until a program that was connected has followed its session to the target. Returns whether it has.
fn has_followed(target: &mut Connection, traveller: &Traveller) -> bool {
    let deadline = Instant::now() + if traveller.session.connected { FOLLOW_TIMEOUT } else { Duration::ZERO };
    loop {
        let Ok(list) = target.ask(&ListSessions {}) else { return false };
        // A session that is gone has ended with its program.
        if list.sessions.iter().all(|session| session.id != traveller.session.id || session.connected) {
            return true;
        }
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}
