//! Parking and moving a session, as `park`, `move` and `drain` do it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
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
    BeginMove, DescribeMove, ExpectMove, Group, Itinerary, MoveState, MoveTarget, Traveller, WatchMove,
};
use outboard_protocol::control::{Card, Kill, ListGpus, ListSessions, Park, Reason, Request, Secret};
use outboard_protocol::transfer::{self, TicketConnection};

use crate::output;
use crate::target::{ask_all, greet};

/// How long a server may take to park a session or to start a worker.
const SLOW_ANSWER_TIMEOUT: Duration = Duration::from_secs(620);
/// How long the command waits for a connected program to follow its session.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a move is begun again while sessions of its group start or end, and the pause before that.
const MAX_ATTEMPTS: usize = 20;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(250);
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

/// Where a group is to go.
struct Destination {
    server: Connection,
    /// The GPU that takes the place of each in [`gpus_of`].
    gpus: Vec<u32>,
}

fn ask_slowly<R: Request>(server: &mut Connection, request: &R) -> Result<R::Reply, ControlError> {
    server.ask_within(request, SLOW_ANSWER_TIMEOUT, &mut Vec::new())
}

/// Finds the server that has a session, and the sessions that move with it.
pub fn find(pool: &[Address], session: &str) -> Result<(Connection, Group)> {
    // An address given here by mistake must not be sent to the other servers.
    let session = without_tokens(session.trim());
    let answers = ask_all(pool.to_vec(), |server| match server.ask(&DescribeMove { session: session.clone() }) {
        Err(error) if error.reason() == Some(Reason::NotFound) => Ok(None),
        described => described.map(Some),
    });
    answers.conclude();
    let found = answers
        .answered
        .into_iter()
        .filter_map(|(server, group)| Some((server, group.filter(|it| !it.members.is_empty())?)));
    // A move that was cut off may have left a copy behind, which no client has reached.
    let merit = |it: &Traveller| (it.session.state != "ending", it.client_knows_server, it.session.connected);
    let best = found.max_by_key(|(_, group)| group.members.first().map(merit));
    let (server, group) =
        best.with_context(|| format!("found no session {session} that you may change; `outboard ps` lists them"))?;
    Ok((greet(&server)?, group))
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

/// Moves a session with its group, shows the progress, and says how it went.
pub fn move_group(source: &mut Connection, mut group: Group, wish: &Wish) -> Result<()> {
    let id = group.members.first().context("the server described no session")?.session.id.clone();
    let cannot_move = || format!("cannot move session {id}");
    let mut attempts = 1;
    let (states, mut to) = loop {
        let moved = choose(source, &group, wish).and_then(|to| Ok((carry(source, &group, &to)?, to)));
        let is_unsettled = match &moved {
            Ok((states, _)) => states.iter().all(|state| state.refusal.is_some()) && has_changed(source, &group),
            Err(error) => error.downcast_ref().and_then(ControlError::reason) == Some(Reason::Unsettled),
        };
        if !is_unsettled || attempts == MAX_ATTEMPTS {
            break moved.with_context(cannot_move)?;
        }
        attempts += 1;
        std::thread::sleep(ATTEMPT_PAUSE);
        group = source.ask(&DescribeMove { session: id.clone() }).with_context(cannot_move)?;
    };
    // A session whose program has ended meanwhile does not keep the others from moving.
    let moved = Vec::from_iter(group.members.iter().zip(&states).filter(|(_, state)| state.refusal.is_none()));
    if moved.is_empty() {
        return Err(anyhow!(states[0].refusal.clone().unwrap_or_default())).with_context(cannot_move);
    }
    for (traveller, state) in &moved {
        let id = &traveller.session.id;
        let gpus = Vec::from_iter(to.gpus_for(&group, traveller).iter().map(u32::to_string)).join(",");
        let pause = state.pause_seconds.unwrap_or_default();
        let server = to.server.address();
        let [sent, in_pause] = [state.sent_bytes, state.pause_bytes].map(show_bytes);
        let cost = format!("paused for {pause:.3} s, sent {sent} ({in_pause} in the pause)");
        output::line(format!("Moved session {id} to GPU {gpus} of {server}: {cost}"))?;
    }
    if !source.is_to_same_server(&to.server)
        && !moved.iter().all(|(traveller, _)| has_followed(&mut to.server, traveller))
    {
        let source = source.address();
        output::note(format!(
            "its program has not followed yet; keep {source} running until `outboard ps` shows it as connected"
        ));
    }
    Ok(())
}

/// Whether another session has joined or left the group of its first, or has lost its program, since it was described.
fn has_changed(source: &mut Connection, group: &Group) -> bool {
    let others = |group: &Group| {
        BTreeMap::from_iter(group.members.iter().skip(1).map(|it| (it.session.id.clone(), it.session.connected)))
    };
    let session = group.members[0].session.id.clone();
    source.ask(&DescribeMove { session }).is_ok_and(|now| others(&now) != others(group))
}

/// Returns the source's numbers for the GPUs of a group's sessions, each once.
fn gpus_of(group: &Group) -> Vec<u32> {
    let mut gpus = Vec::new();
    for gpu in group.members.iter().flat_map(|member| &member.session.gpus) {
        if !gpus.contains(&gpu.index) {
            gpus.push(gpu.index);
        }
    }
    gpus
}

impl Destination {
    /// Returns the new GPUs of one session of a group.
    fn gpus_for(&self, group: &Group, member: &Traveller) -> Vec<u32> {
        let new_by_old = BTreeMap::from_iter(gpus_of(group).into_iter().zip(&self.gpus));
        member.session.gpus.iter().map(|gpu| *new_by_old[&gpu.index]).collect()
    }
}

fn is_same_kind(one: &Card, other: &Card) -> bool {
    let versions = [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR];
    let is_equal = |which| one.attributes.get(which as usize) == other.attributes.get(which as usize);
    one.simulated == other.simulated && versions.into_iter().all(is_equal)
}

/// Chooses the server and the GPUs that are of the session's kind and have the most free memory.
fn choose(source: &Connection, group: &Group, wish: &Wish) -> Result<Destination> {
    let card = group.members.iter().flat_map(|member| &member.cards).next().context("it has no GPU")?;
    let own_gpus = gpus_of(group);
    if !wish.gpus.is_empty() && wish.gpus.len() != own_gpus.len() {
        let who = if group.members.len() > 1 { "it and the sessions that move with it have" } else { "it has" };
        bail!("{who} {}; name as many with --gpu", output::count(own_gpus.len(), "GPU"));
    }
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
        let is_its_own = |index| is_source && own_gpus.contains(&index);
        list.gpus.retain(|gpu| is_same_kind(&gpu.card, card) && !is_its_own(gpu.index));
        list.gpus.sort_by_key(|gpu| (gpu.card.name != card.name, Reverse(gpu.free_bytes)));
        let Some(best) = list.gpus.get(..own_gpus.len()) else {
            let (server, name) = (server.address(), &card.name);
            obstacle = anyhow!("{server} has too few other GPUs with the architecture of its {name}");
            continue;
        };
        let is_reachable = is_source || group.members.iter().all(|member| member.link.is_some());
        let merit = (is_reachable, !list.draining, best[0].card.name == card.name, best[best.len() - 1].free_bytes);
        choices.push((merit, Destination { server, gpus: best.iter().map(|gpu| gpu.index).collect() }));
    }
    choices.into_iter().max_by_key(|(merit, _)| *merit).map(|(_, destination)| destination).ok_or(obstacle)
}

/// Has the servers make the move. Returns the last state of each session.
fn carry(source: &mut Connection, group: &Group, to: &Destination) -> Result<Vec<MoveState>> {
    let itinerary = |member: &Traveller| Itinerary { session: member.session.id.clone(), ..Itinerary::default() };
    if source.is_to_same_server(&to.server) {
        let members = group.members.iter().map(|it| Itinerary { gpus: to.gpus_for(group, it), ..itinerary(it) });
        ask_slowly(source, &BeginMove { members: members.collect() })?;
        return watch(source, group);
    }
    let address = to.server.address();
    let Address::Tls { endpoint, fingerprint, .. } = address else {
        bail!("its program needs a port to follow it to, so name the target by its outboard:// address");
    };
    for host in group.members.iter().map(|member| &member.session.process.host) {
        ensure!(
            !is_loopback(endpoint) || host.as_bytes() == rustix::system::uname().nodename().to_bytes(),
            "its program on {host} cannot reach {endpoint}; move it from there, or name the target as {host} reaches it"
        );
    }
    let id = outboard_base::random()?;
    let new_gpus = Vec::from_iter(group.members.iter().map(|member| (member, to.gpus_for(group, member))));
    // A ticket is good for as long as the connection that has asked for it.
    let expected = at_once(&new_gpus, |(member, gpus)| {
        let mut target = greet(address)?;
        let request =
            ExpectMove { traveller: (*member).clone(), gpus: gpus.clone(), id, endpoint: endpoint.to_string() };
        Ok((ask_slowly(&mut target, &request)?.ticket, target))
    });
    let expected = expected.into_iter().collect::<Result<Vec<_>, ControlError>>()?;
    let is_tunnelled = servers::Tunnel::use_if_at(endpoint);
    let mut members = Vec::new();
    for (member, (ticket, _)) in group.members.iter().zip(&expected) {
        let token = ticket.0.as_str().unwrap_or_default().parse()?;
        let with_ticket = Address::Tls { token, endpoint: endpoint.clone(), fingerprint: *fingerprint }.with_token();
        let target = Some(MoveTarget { address: Secret(with_ticket.into()), is_tunnelled });
        members.push(Itinerary { target, ..itinerary(member) });
    }
    // The target may be unsure whether a session that has stayed is its own.
    let end_copy = |member: &Traveller| {
        let kill = Kill { session: member.session.id.clone(), is_copy: true };
        let _ = greet(address).and_then(|mut target| target.ask(&kill));
    };
    let begun = ask_slowly(source, &BeginMove { members }).inspect_err(|error| {
        // With no word from the source, the sessions may be the target's.
        if error.reason().is_some() {
            group.members.iter().for_each(end_copy);
        }
    })?;
    if begun.relay_tickets.iter().any(Option::is_some) {
        output::note("the servers cannot reach each other, so the session passes through this machine");
    }
    for (relay_ticket, (ticket, _)) in begun.relay_tickets.iter().zip(&expected) {
        if let Some(relay_ticket) = relay_ticket {
            start_relay(source.address(), relay_ticket, address, ticket)?;
        }
    }
    let states = watch(source, group)?;
    let stayed = group.members.iter().zip(&states).filter(|(_, state)| state.refusal.is_some());
    stayed.for_each(|(member, _)| end_copy(member));
    Ok(states)
}

fn is_loopback(endpoint: &Endpoint) -> bool {
    endpoint.host == "localhost" || endpoint.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Starts a thread that passes a move's frames from one server to the other.
fn start_relay(source: &Address, source_ticket: &Secret, target: &Address, target_ticket: &Secret) -> Result<()> {
    let mut source = TicketConnection::open(source, source_ticket)?;
    let mut target = TicketConnection::open(target, target_ticket)?;
    std::thread::Builder::new().spawn(move || transfer::relay(&mut source, &mut target))?;
    Ok(())
}

/// Shows a move's progress until it ends. Returns the last state of each session.
fn watch(source: &mut Connection, group: &Group) -> Result<Vec<MoveState>> {
    group.members.iter().map(|member| watch_session(source, &member.session.id)).collect()
}

fn watch_session(source: &mut Connection, session: &str) -> Result<MoveState> {
    let is_terminal = std::io::stderr().is_terminal();
    let mut next_line = Instant::now();
    loop {
        let state = source.ask(&WatchMove { session: session.into() });
        if is_terminal {
            output::rewrite_line("");
        }
        let state = state.context("its outcome is not known; `outboard ps` shows where the session is")?;
        if state.refusal.is_some() || state.pause_seconds.is_some() {
            return Ok(state);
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
