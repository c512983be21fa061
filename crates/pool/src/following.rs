//! Lets NVML and later child processes follow a session that has moved.
//!
//! The environment goes on naming the GPUs that were chosen. A process whose session has moved keeps a note of where
//! each of them is now. Its NVML library and its descendants read that note.

use std::fs::File;
use std::io::Write;
use std::sync::{Mutex, PoisonError};

use outboard_link::Address;
use outboard_protocol::control::Card;
use outboard_protocol::control::moves::NewPlace;
use serde::{Deserialize, Serialize};

use crate::card_ids::{CardIds, distinct_ids};
use crate::choose::{Choice, spell_choices};
use crate::environment::{ID_VARIABLE, variable};
use crate::process_notes;

const NAME: &str = "outboard-moves";

/// One line of the note. Only the last whole line counts, so a reader never sees half a change.
#[derive(Serialize, Deserialize)]
struct Line {
    /// The job for which the GPUs were chosen. A descendant in another job has made a choice of its own.
    job: Option<String>,
    gpus: Vec<MovedGpu>,
}

#[derive(Serialize, Deserialize)]
struct MovedGpu {
    /// The GPU that was chosen, as [`spell_choices`] writes it.
    chosen: String,
    /// The address of the server that has taken its place, with a token.
    server: String,
    gpu: u32,
    /// The ids by which the program goes on knowing the GPU.
    ids: CardIds,
}

/// One session of this process.
pub(crate) struct Followed {
    /// The session's id.
    pub id: String,
    /// The GPUs that were chosen, each with the ids that this process sees for it.
    pub chosen: Vec<(Choice, CardIds)>,
    /// The session's server.
    pub server: Address,
    /// The session's GPUs there, unless this process's token is not good for them.
    pub gpus: Vec<u32>,
}

/// What the CUDA library knows of this process's sessions.
struct Sessions {
    all: Vec<Followed>,
    note: Option<File>,
}

static SESSIONS: Mutex<Sessions> = Mutex::new(Sessions { all: Vec::new(), note: None });

fn spell(choice: &Choice) -> String {
    spell_choices(std::slice::from_ref(choice))
}

/// Returns the note of this process, or else of its nearest ancestor that has one.
fn read_note() -> Vec<MovedGpu> {
    let processes = std::iter::once("self".to_owned()).chain(process_notes::ancestors().map(|pid| pid.to_string()));
    let mut lines = processes.filter_map(|process| {
        let note = process_notes::read(&process, NAME)?;
        note.lines().rev().find_map(|line| serde_json::from_str::<Line>(line).ok())
    });
    lines.next().filter(|line| line.job == variable(ID_VARIABLE)).map(|line| line.gpus).unwrap_or_default()
}

/// Returns the ids that this process is to see for each chosen GPU, whose present card is in `cards`.
///
/// They stay those of the first card, since a program may have passed them on, as in `CUDA_VISIBLE_DEVICES`.
pub fn lasting_ids<'a>(chosen: &[Choice], cards: impl IntoIterator<Item = &'a Card>) -> Vec<CardIds> {
    let moved = read_note();
    let with_first_ids = |(choice, card): (&Choice, &Card)| {
        let (uuid, pci) = moved.iter().find(|it| it.chosen == spell(choice)).map_or((card.uuid, card.pci), |it| it.ids);
        Card { uuid, pci, ..Card::default() }
    };
    distinct_ids(&Vec::from_iter(chosen.iter().zip(cards).map(with_first_ids)))
}

/// Returns where each chosen GPU is now.
pub fn present_places(chosen: &[Choice]) -> Vec<Choice> {
    let moved = read_note();
    let follow = |choice: &Choice| {
        let MovedGpu { server, gpu, .. } = moved.iter().find(|it| it.chosen == spell(choice))?;
        Some(Choice { server: server.parse().ok()?, gpu: *gpu })
    };
    chosen.iter().map(|choice| follow(choice).unwrap_or_else(|| choice.clone())).collect()
}

/// Notes this process's sessions, in their order.
pub(crate) fn note_sessions(opened: impl Iterator<Item = Followed>) {
    let mut sessions = SESSIONS.lock().unwrap_or_else(PoisonError::into_inner);
    sessions.all = opened.collect();
    let is_as_chosen = |it: &Followed| {
        it.chosen.iter().zip(&it.gpus).all(|((chosen, _), gpu)| chosen.server == it.server && chosen.gpu == *gpu)
    };
    // A process that has followed its parent may outlive it.
    if !sessions.all.iter().all(is_as_chosen) {
        sessions.publish();
    }
}

/// Returns the id and the present server of one of this process's sessions.
pub(crate) fn find_session(session: usize) -> Option<(String, Address)> {
    let sessions = SESSIONS.lock().unwrap_or_else(PoisonError::into_inner);
    sessions.all.get(session).map(|followed| (followed.id.clone(), followed.server.clone()))
}

/// Notes that a session of this process has moved. `new_place` is a [`NewPlace`], as JSON.
pub fn note_move(session: usize, new_place: &[u8]) {
    let mut sessions = SESSIONS.lock().unwrap_or_else(PoisonError::into_inner);
    let (Some(followed), Ok(place)) = (sessions.all.get_mut(session), serde_json::from_slice::<NewPlace>(new_place))
    else {
        return;
    };
    followed.gpus = match change_address(&mut followed.server, &place) {
        Some(()) => place.gpus,
        None => Vec::new(),
    };
    sessions.publish();
}

/// Makes an address that of a session's new place. Returns `None` if the place is malformed.
fn change_address(address: &mut Address, place: &NewPlace) -> Option<()> {
    let Address::Tls { token, endpoint, fingerprint } = address else { return Some(()) };
    *token = place.token.0.as_str()?.parse().ok()?;
    if let Some((new_endpoint, new_fingerprint)) = &place.server {
        (*endpoint, *fingerprint) = (new_endpoint.parse().ok()?, new_fingerprint.parse().ok()?);
    }
    Some(())
}

impl Sessions {
    fn publish(&mut self) {
        let gpus = self.all.iter().flat_map(|Followed { chosen, server, gpus, .. }| {
            chosen.iter().zip(gpus).map(|((chosen, ids), &gpu)| MovedGpu {
                chosen: spell(chosen),
                server: server.with_token(),
                gpu,
                ids: *ids,
            })
        });
        let line = Line { job: variable(ID_VARIABLE), gpus: gpus.collect() };
        let written = (|| {
            let note = match &mut self.note {
                Some(note) => note,
                None => self.note.insert(process_notes::create(NAME)?),
            };
            writeln!(note, "{}", serde_json::to_string(&line)?)
        })();
        if let Err(error) = written {
            log::warn!("NVML and new processes will not follow this program to its new GPU: {error}");
        }
    }
}
