//! Opens the sessions of one client process.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use outboard_base::threads::at_once;
use outboard_base::units;
use outboard_link::{Address, Link};
use outboard_protocol::control::{Card, Open, Process};

use crate::choose::visible::Visible;
use crate::choose::{self, Choice, ChooseError, Wanted, spread};
use crate::servers::{self, DEVICE_VARIABLE_PREFIX, PoolError, Tunnel};
use crate::{Connection, ControlError, job, note};

/// A server that has said hello is alive, but a driver can take long to start on a large or busy machine.
const WORKER_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Attached {
    pub sessions: Vec<Session>,
    /// In the order in which the program numbers them, before `CUDA_VISIBLE_DEVICES`.
    pub devices: Vec<Device>,
}

pub struct Session {
    pub link: Link,
    /// The server's address, without its token.
    pub server: String,
}

#[derive(Clone, Debug)]
pub struct Device {
    /// An index into [`Attached::sessions`].
    pub session: usize,
    /// The device's place in that session's grant.
    pub index: usize,
    pub uuid: [u8; 16],
    /// Domain, bus and device.
    pub pci: [u32; 3],
}

/// Displays as one line for the user.
#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error("no server is known; run `outboard join ADDRESS`, or set OUTBOARD_SERVER")]
    NoPool,
    #[error(transparent)]
    Pool(#[from] PoolError),
    #[error(transparent)]
    Choose(#[from] ChooseError),
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error("{name} is wrong: {cause}")]
    Variable { name: &'static str, cause: String },
    #[error("cannot connect to the worker on {server}: {cause}; see the server's log")]
    Link { server: String, cause: String },
}

/// The GPUs of this process: those that `run` chose, or else a choice made now as `run` would.
pub fn chosen() -> Result<Vec<Choice>, AttachError> {
    Ok(choose_for(&spread::job_id())?.0)
}

/// Also gives the connections that choosing took, which are worth using again.
fn choose_for(job: &str) -> Result<(Vec<Choice>, Vec<Connection>), AttachError> {
    let servers = servers::find()?;
    if servers.is_empty() {
        return Err(AttachError::NoPool);
    }
    if let Some(text) = job::variable(job::DEVICES_VARIABLE).or_else(devices_one_by_one) {
        let cause = "it names a GPU that is not in OUTBOARD_SERVER; unset it to choose again".into();
        let choices = job::parse_choices(&text, &servers);
        return Ok((choices.ok_or(AttachError::Variable { name: job::DEVICES_VARIABLE, cause })?, Vec::new()));
    }
    if let Some(choices) = note::read().and_then(|text| job::parse_choices(&text, &servers)) {
        return Ok((choices, Vec::new()));
    }
    let asked = setting(job::COUNT_VARIABLE, str::parse)?;
    let mut offers = choose::survey(&servers)?;
    let offered = offers.iter().map(|offer| offer.gpus.len()).sum();
    let implied = Visible::of_this_process().map(|visible| visible.count_to_pick_among(offered));
    let count = asked.or(implied).unwrap_or_default();
    let choices = spread::choose(&mut offers, &Wanted { count, ..Wanted::default() }, job)?;
    note::leave(&job::spell_choices(&choices));
    Ok((choices, offers.into_iter().map(|offer| offer.connection).collect()))
}

/// The GPUs of the variables with [`DEVICE_VARIABLE_PREFIX`], by their numbers, as [`job::DEVICES_VARIABLE`] has them.
fn devices_one_by_one() -> Option<String> {
    let numbered = std::env::vars_os().filter_map(|(name, value)| {
        Some((name.to_str()?.strip_prefix(DEVICE_VARIABLE_PREFIX)?.parse().ok()?, value.into_string().ok()?))
    });
    let numbered: std::collections::BTreeMap<u32, String> = numbered.collect();
    numbered.into_values().reduce(|list, device| format!("{list},{device}"))
}

fn setting<T, E: ToString>(name: &'static str, parse: fn(&str) -> Result<T, E>) -> Result<Option<T>, AttachError> {
    let parsed = job::variable(name).map(|text| parse(&text)).transpose();
    parsed.map_err(|cause| AttachError::Variable { name, cause: cause.to_string() })
}

/// Opens one session on each server that holds one of this process's GPUs.
pub fn attach() -> Result<Attached, AttachError> {
    let process = job::this_process(job::variable(job::ID_VARIABLE).unwrap_or_else(spread::job_id));
    let keep = setting(job::KEEP_VARIABLE, units::parse_duration)?;
    let (choices, connections) = choose_for(&process.job)?;

    let mut grants: Vec<(Address, Vec<u32>)> = Vec::new();
    let mut places = Vec::new();
    for Choice { server, gpu } in choices {
        let session = grants.iter().position(|(known, _)| *known == server).unwrap_or(grants.len());
        if session == grants.len() {
            grants.push((server, Vec::new()));
        }
        places.push((session, grants[session].1.len()));
        grants[session].1.push(gpu);
    }

    let connections = Mutex::new(connections);
    let opened = at_once(&grants, |(server, gpus)| {
        let mut idle = connections.lock().unwrap_or_else(PoisonError::into_inner);
        let known = idle.iter().position(|connection| connection.address() == server).map(|at| idle.swap_remove(at));
        drop(idle);
        open(known.map_or_else(|| Connection::open(server), Ok)?, gpus, &process, keep)
    });
    if opened.iter().any(Result::is_err) {
        opened.iter().flatten().for_each(|(session, _)| session.link.handle.close(Duration::from_millis(200)));
    }
    let (sessions, cards): (Vec<Session>, Vec<Vec<Card>>) = opened.into_iter().collect::<Result<_, _>>()?;

    let ids = distinct_ids(places.iter().map(|&(session, index)| &cards[session][index]));
    let uuids: Vec<_> = ids.iter().map(|(uuid, _)| *uuid).collect();
    // A program may set the variable itself, after its GPUs were chosen. CUDA then gives it fewer, or an error.
    if let Some(Err(error)) = Visible::of_this_process().map(|visible| visible.check(&uuids)) {
        log::warn!("{error}, or take more GPUs with `run --gpus` or {}", job::COUNT_VARIABLE);
    }
    let devices = places.iter().zip(ids).map(|(&(session, index), (uuid, pci))| Device { session, index, uuid, pci });
    Ok(Attached { sessions, devices: devices.collect() })
}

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
            let ticket =
                serde_json::from_value(opened.credentials.0).map_err(|_| failed(&"its ticket is malformed"))?;
            let grace = Duration::from_secs(opened.keep_seconds.min(u32::MAX.into()));
            let dial = if Tunnel::use_if_at(endpoint) { Link::tunnelled_client } else { Link::tls_client };
            job::insist(|| Ok(dial(endpoint, &ticket, grace)?))?
        }
        _ => {
            let socket = descriptors.pop().ok_or_else(|| failed(&"no socket came with the reply"))?;
            Link::shared_memory_client(socket, WORKER_TIMEOUT).map_err(|error| failed(&error))?
        }
    };
    log::debug!("opened session {} on {server}, with GPUs {gpus:?}", opened.session);
    Ok((Session { link, server }, opened.cards))
}

/// The UUID and PCI id that a process sees for each of its cards. They are the real ones, except that a repeat is
/// changed to the next value that no card has. Programs and NCCL take equal ids for one device.
pub fn distinct_ids<'a>(cards: impl IntoIterator<Item = &'a Card>) -> Vec<([u8; 16], [u32; 3])> {
    fn distinct<T: Copy + PartialEq>(mut ids: Vec<T>, next: impl Fn(T) -> T) -> Vec<T> {
        for index in 0..ids.len() {
            if ids[..index].contains(&ids[index]) {
                let mut id = ids[index];
                while ids.contains(&id) {
                    id = next(id);
                }
                ids[index] = id;
            }
        }
        ids
    }
    let (uuids, buses) = cards.into_iter().map(|card| (card.uuid, card.pci)).unzip();
    let uuids = distinct(uuids, |uuid| u128::from_be_bytes(uuid).wrapping_add(1).to_be_bytes());
    let buses = distinct(buses, |[domain, bus, device]: [u32; 3]| [domain.wrapping_add(1), bus, device]);
    uuids.into_iter().zip(buses).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeated_ids_change_and_never_to_a_real_one() {
        let uuid = |number: u128| number.to_be_bytes();
        let card = |number, pci| Card { uuid: uuid(number), pci, ..Card::default() };
        let cards = [card(5, [0, 7, 0]), card(5, [0, 7, 0]), card(6, [1, 7, 0]), card(9, [0, 7, 0])];
        let expected = [(uuid(5), [0, 7, 0]), (uuid(7), [2, 7, 0]), (uuid(6), [1, 7, 0]), (uuid(9), [3, 7, 0])];
        assert_eq!(distinct_ids(&cards), expected);
    }
}
