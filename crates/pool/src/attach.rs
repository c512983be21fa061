//! Opens the sessions of one client process.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use outboard_base::threads::at_once;
use outboard_base::units;
use outboard_link::{Address, Link};
use outboard_protocol::control::{Card, Open, Process, Reason};

use crate::addresses::PoolError;
use crate::choose::visible::Visible;
use crate::choose::{self, Choice, ChooseError, Wanted, parse_choices, spell_choices, spread};
use crate::connection::Connection;
use crate::control_error::ControlError;
use crate::environment::{
    CLASS_VARIABLE, COUNT_VARIABLE, DEVICE_VARIABLE_PREFIX, DEVICES_VARIABLE, ID_VARIABLE, KEEP_VARIABLE, variable,
};
use crate::following::Followed;
use crate::retry::{retry_across_restart, retry_if_rank};
use crate::saved::Tunnel;
use crate::{following, job, members, process_notes, remembered_choice, servers};

/// How long a session may take to open. A driver can take long to start on a large or busy machine.
const WORKER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a process waits for an ancestor that is moving, and how often it looks. Then it stays behind.
const ANCESTOR_TIMEOUT: Duration = Duration::from_secs(60);
const ANCESTOR_PAUSE: Duration = Duration::from_millis(50);
/// How often a process asks again for GPUs that other programs have for now.
const OCCUPIED_PAUSE: Duration = Duration::from_secs(1);
/// How long closing a session may take, when another session of the process has failed to open.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

/// The sessions and the GPUs of this process.
pub struct Attached {
    /// One session for each server that has GPUs of this process.
    pub sessions: Vec<Session>,
    /// The GPUs, in the order in which the program numbers them before `CUDA_VISIBLE_DEVICES` is applied.
    pub devices: Vec<Device>,
}

/// An open session.
pub struct Session {
    id: String,
    /// The link to the session's worker.
    pub link: Link,
    /// The server's address, without its token.
    pub server: String,
}

/// One GPU of this process.
#[derive(Clone, Debug)]
pub struct Device {
    /// The GPU's session, as an index into [`Attached::sessions`].
    pub session: usize,
    /// The GPU's position among the GPUs of that session.
    pub index: usize,
    /// The UUID that the program sees.
    pub uuid: [u8; 16],
    /// The PCI domain, bus and device that the program sees.
    pub pci: [u32; 3],
}

/// Why a process got no GPUs. It displays as one line for the user.
#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    /// The pool is empty.
    #[error("no server is known; run `outboard join ADDRESS`, or set OUTBOARD_SERVER")]
    NoPool,
    /// The container has more than one claim for Outboard's GPUs.
    #[error("this container has the claims {0}, and can use only one; write one claim with a count")]
    SeveralClaims(String),
    /// The list of servers cannot be read.
    #[error(transparent)]
    Pool(#[from] PoolError),
    /// The pool has no GPUs that suit.
    #[error(transparent)]
    Choose(#[from] ChooseError),
    /// A server cannot be reached, or has refused.
    #[error(transparent)]
    Control(#[from] ControlError),
    /// An environment variable has a wrong value.
    #[error("{name} is wrong: {cause}")]
    Variable {
        /// The variable's name.
        name: &'static str,
        /// What is wrong with its value.
        cause: String,
    },
    /// A session was opened, but its worker cannot be reached.
    #[error("cannot connect to the worker on {server}: {cause}; see the server's log")]
    Link {
        /// The server's address, without its token.
        server: String,
        /// What went wrong.
        cause: String,
    },
}

/// The GPUs of this process on one server.
struct ServerGpus {
    server: Address,
    gpus: Vec<u32>,
}

/// Returns the GPUs of this process: those that `run` chose, or else a choice made now as `run` would make it.
///
/// [`following::present_places`] tells where they are if a session has moved.
pub fn chosen() -> Result<Vec<Choice>, AttachError> {
    let (choices, _) = choose_for(&spread::job_id())?;
    Ok(choices)
}

/// As [`chosen`], and also returns the connections that choosing took, which are worth using again.
fn choose_for(job: &str) -> Result<(Vec<Choice>, Vec<Connection>), AttachError> {
    // Each claim mounts its pool in the same place, so the program would get the GPUs of only one.
    let claims = crate::container::claims();
    if claims.len() > 1 {
        return Err(AttachError::SeveralClaims(claims.join(" and ")));
    }
    let servers = servers::find()?;
    if servers.is_empty() {
        return Err(AttachError::NoPool);
    }
    // Finding a pool's other servers takes a request, so it is left out where the named ones will do.
    let parse = |text: &str| {
        parse_choices(text, &servers).or_else(|| parse_choices(text, &members::with_members(servers.clone())))
    };
    if let Some(text) = variable(DEVICES_VARIABLE).or_else(container_devices) {
        let Some(choices) = parse(&text) else {
            let cause = "it names a GPU that is not in OUTBOARD_SERVER; unset it to choose again".into();
            return Err(AttachError::Variable { name: DEVICES_VARIABLE, cause });
        };
        return Ok((choices, Vec::new()));
    }
    if let Some(choices) = remembered_choice::load().and_then(|text| parse(&text)) {
        return Ok((choices, Vec::new()));
    }
    let asked = parse_variable(COUNT_VARIABLE, str::parse)?;
    let mut offers = choose::survey(&members::with_members(servers))?;
    let offered = offers.iter().map(|offer| offer.gpus.len()).sum();
    let implied = Visible::of_this_process().map(|visible| visible.count_to_pick_among(offered));
    let count = asked.or(implied).unwrap_or_default();
    let choices = spread::choose(&mut offers, &Wanted { count, ..Wanted::default() }, job)?;
    remembered_choice::store(&spell_choices(&choices));
    Ok((choices, offers.into_iter().map(|offer| offer.connection).collect()))
}

/// Joins the variables with [`DEVICE_VARIABLE_PREFIX`], by their numbers, into a value like [`DEVICES_VARIABLE`]'s.
fn container_devices() -> Option<String> {
    let numbered = std::env::vars_os().filter_map(|(name, value)| {
        let number: u32 = name.to_str()?.strip_prefix(DEVICE_VARIABLE_PREFIX)?.parse().ok()?;
        Some((number, value.into_string().ok()?))
    });
    let by_number: BTreeMap<u32, String> = numbered.collect();
    by_number.into_values().reduce(|list, device| format!("{list},{device}"))
}

fn parse_variable<T, E: ToString>(
    name: &'static str,
    parse: fn(&str) -> Result<T, E>,
) -> Result<Option<T>, AttachError> {
    let parsed = variable(name).map(|text| parse(&text)).transpose();
    parsed.map_err(|cause| AttachError::Variable { name, cause: cause.to_string() })
}

/// Opens one session on each server that holds one of this process's GPUs.
pub fn attach() -> Result<Attached, AttachError> {
    let mut process = job::this_process(variable(ID_VARIABLE).unwrap_or_else(spread::job_id));
    process.ancestors = process_notes::ancestors().collect();
    process.class = parse_variable(CLASS_VARIABLE, str::parse)?;
    let keep = parse_variable(KEEP_VARIABLE, units::parse_duration)?;
    let (choices, mut connections) = choose_for(&process.job)?;
    let start = Instant::now();
    let mut has_waited = false;
    let (by_server, positions, (sessions, cards)) = loop {
        let (by_server, positions) = group_by_server(following::present_places(&choices));
        match open_all(&by_server, std::mem::take(&mut connections), &process, keep) {
            Err(AttachError::Control(error))
                if error.reason() == Some(Reason::Unsettled) && !process.ancestors.is_empty() =>
            {
                std::thread::sleep(ANCESTOR_PAUSE);
                if start.elapsed() >= ANCESTOR_TIMEOUT {
                    process.ancestors.clear();
                }
            }
            Err(AttachError::Control(ControlError::Refused { server, refusal }))
                if refusal.reason == Reason::Occupied =>
            {
                if !std::mem::replace(&mut has_waited, true) {
                    log::warn!("waiting for {server}: {refusal}");
                }
                std::thread::sleep(OCCUPIED_PAUSE);
            }
            opened => break (by_server, positions, opened?),
        }
    };
    let ids = following::lasting_ids(&choices, positions.iter().map(|&(session, index)| &cards[session][index]));
    following::note_sessions(by_server.into_iter().enumerate().map(|(session, ServerGpus { server, gpus })| {
        let of_session = choices
            .iter()
            .cloned()
            .zip(ids.iter().copied())
            .zip(&positions)
            .filter(|(_, (its_session, _))| *its_session == session);
        let chosen = of_session.map(|(chosen, _)| chosen).collect();
        Followed { id: sessions[session].id.clone(), chosen, server, gpus }
    }));

    let uuids: Vec<_> = ids.iter().map(|(uuid, _)| *uuid).collect();
    // A program may set the variable itself, after its GPUs were chosen. CUDA then gives it fewer, or an error.
    if let Some(visible) = Visible::of_this_process()
        && let Err(error) = visible.check(&uuids)
    {
        log::warn!("{error}, or take more GPUs with `run --gpus` or {COUNT_VARIABLE}");
    }
    let mut devices = Vec::new();
    for ((session, index), (uuid, pci)) in positions.into_iter().zip(ids) {
        devices.push(Device { session, index, uuid, pci });
    }
    Ok(Attached { sessions, devices })
}

/// Groups GPUs by their server. It also returns, for each choice, its group and its position in that group.
fn group_by_server(choices: Vec<Choice>) -> (Vec<ServerGpus>, Vec<(usize, usize)>) {
    let mut groups: Vec<ServerGpus> = Vec::new();
    let mut positions = Vec::new();
    for Choice { server, gpu } in choices {
        let group = match groups.iter().position(|group| group.server == server) {
            Some(group) => group,
            None => {
                groups.push(ServerGpus { server, gpus: Vec::new() });
                groups.len() - 1
            }
        };
        positions.push((group, groups[group].gpus.len()));
        groups[group].gpus.push(gpu);
    }
    (groups, positions)
}

/// Opens a session on all servers at once, and returns the sessions and their cards. If one fails, all are closed.
fn open_all(
    by_server: &[ServerGpus],
    idle_connections: Vec<Connection>,
    process: &Process,
    keep: Option<Duration>,
) -> Result<(Vec<Session>, Vec<Vec<Card>>), AttachError> {
    let idle_connections = Mutex::new(idle_connections);
    let take_idle = |server: &Address| {
        let mut idle = idle_connections.lock().unwrap_or_else(PoisonError::into_inner);
        let position = idle.iter().position(|connection| connection.address() == server)?;
        Some(idle.swap_remove(position))
    };
    let opened = at_once(by_server, |ServerGpus { server, gpus }| {
        let connection = match take_idle(server) {
            Some(connection) => connection,
            None => Connection::open(server)?,
        };
        open(connection, gpus, process, keep)
    });
    if opened.iter().any(Result::is_err) {
        for (session, _) in opened.iter().flatten() {
            session.link.handle.close(CLOSE_TIMEOUT);
        }
    }
    opened.into_iter().collect()
}

/// Opens one session, and makes the link to its worker.
fn open(
    mut connection: Connection,
    gpus: &[u32],
    process: &Process,
    keep: Option<Duration>,
) -> Result<(Session, Vec<Card>), AttachError> {
    let server = connection.address().to_string();
    let failed = |cause: &dyn ToString| AttachError::Link { server: server.clone(), cause: cause.to_string() };
    let request = Open { gpus: gpus.into(), process: process.clone(), keep_seconds: keep.map(|keep| keep.as_secs()) };
    let mut descriptors = Vec::new();
    let opened = connection.ask_within(&request, WORKER_TIMEOUT, &mut descriptors)?;
    if opened.cards.len() != gpus.len() {
        return Err(failed(&"it has other GPUs than were asked for"));
    }
    if request.keep_seconds.is_some_and(|asked| asked > opened.keep_seconds) {
        let allowed = units::show_seconds(opened.keep_seconds);
        log::warn!("{server} keeps a session for at most {allowed} after its connection breaks (serve --max-keep)");
    }
    let link = match connection.address() {
        Address::Tls { endpoint, .. } => {
            let credentials =
                serde_json::from_value(opened.credentials.0).map_err(|_| failed(&"its ticket is malformed"))?;
            let grace = Duration::from_secs(opened.keep_seconds.min(u32::MAX.into()));
            let is_tunnelled = Tunnel::use_if_at(endpoint);
            let dial = if is_tunnelled { Link::tunnelled_client } else { Link::tls_client };
            retry_if_rank(|| retry_across_restart(true, || Ok(dial(endpoint, &credentials, grace)?)))?
        }
        Address::Unix(_) => {
            let socket = descriptors.pop().ok_or_else(|| failed(&"no socket came with the reply"))?;
            Link::shared_memory_client(socket, WORKER_TIMEOUT).map_err(|error| failed(&error))?
        }
    };
    log::debug!("opened session {} on {server}, with GPUs {gpus:?}", opened.session);
    Ok((Session { id: opened.session, link, server }, opened.cards))
}
