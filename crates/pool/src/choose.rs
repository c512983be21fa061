//! Choosing GPUs. The client picks servers from what they report, and each server picks among its own GPUs.

pub mod spread;
pub mod visible;

use std::cmp::Reverse;
use std::str::FromStr;

use outboard_base::threads::at_once;
use outboard_base::units::show_bytes;
use outboard_link::Address;
use outboard_protocol::control::{Gpu, GpuList, ListGpus, PlaceJob};

use crate::job::insist;
use crate::{Connection, ControlError, program_token};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    Exactly(usize),
    All,
}

impl Default for Count {
    fn default() -> Count {
        Count::Exactly(1)
    }
}

impl FromStr for Count {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Count, Self::Err> {
        match text.trim().parse() {
            Ok(count) if count > 0 => Ok(Count::Exactly(count)),
            _ if text.trim().eq_ignore_ascii_case("all") => Ok(Count::All),
            _ => Err("give a number of GPUs from 1 up, or \"all\""),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Wanted {
    pub count: Count,
    /// A part of the GPU's name, in any case.
    pub model: Option<String>,
    /// The least size that the program should see as the card's.
    pub memory_bytes: u64,
}

impl Wanted {
    fn suits(&self, gpu: &Gpu) -> bool {
        let model = self.model.as_deref().unwrap_or_default().to_lowercase();
        gpu.memory_bytes >= self.memory_bytes && gpu.card.name.to_lowercase().contains(&model)
    }

    /// Whether others hold so much of `gpu` that the size asked for cannot be had there now.
    fn lacks_room_on(&self, gpu: &Gpu) -> bool {
        gpu.room_bytes < self.memory_bytes
    }
}

/// One GPU of one server.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub server: Address,
    pub gpu: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum ChooseError {
    #[error("{}", .0.join("; and "))]
    NoServer(Vec<String>),
    #[error("asked for {wanted}, but the pool offers {offered}; ask for less, or join another server")]
    TooFew { wanted: String, offered: String },
    #[error(
        "asked for {wanted}, but the token that `run` or `env` handed down is for {offered}; \
         unset OUTBOARD_SERVER to choose from your saved pool, or give --server"
    )]
    TooFewHandedDown { wanted: String, offered: String },
    #[error("CUDA_VISIBLE_DEVICES=\"{setting}\" {problem}; change or unset it")]
    Visible { setting: String, problem: String },
    #[error(transparent)]
    Control(#[from] ControlError),
}

/// A server that answered, and takes new sessions.
pub struct Offer {
    pub connection: Connection,
    pub gpus: Vec<Gpu>,
}

/// Asks all servers at once. Those that are dead or draining are skipped with a warning, unless all are. A server that
/// is listed under several addresses has its GPUs under the first, and none under the others.
pub fn survey(servers: &[Address]) -> Result<Vec<Offer>, ChooseError> {
    let ask = |address: &Address| -> Result<(Connection, GpuList), ControlError> {
        let mut connection = Connection::open(address)?;
        let list = insist(|| connection.ask(&ListGpus {}))?;
        Ok((connection, list))
    };
    let mut offers: Vec<Offer> = Vec::new();
    let mut skipped = Vec::new();
    for (address, answer) in servers.iter().zip(at_once(servers, ask)) {
        match answer {
            Ok((connection, _)) if offers.iter().any(|offer| offer.connection.is_to_same_server(&connection)) => {
                log::debug!("{address} is a server that is listed already");
                offers.push(Offer { connection, gpus: Vec::new() });
            }
            Ok((connection, list)) if !list.draining => offers.push(Offer { connection, gpus: list.gpus }),
            Ok(_) => skipped.push(format!("{address} is draining and takes no new programs; try again later")),
            Err(error) => skipped.push(error.to_string()),
        }
    }
    if offers.is_empty() {
        return Err(ChooseError::NoServer(skipped));
    }
    skipped.iter().for_each(|reason| log::warn!("skipping a server: {reason}"));
    Ok(offers)
}

/// Chooses distinct GPUs for `job`, grouped by server. It costs a round trip only where a server has a choice to make
/// or should expect the job.
pub fn choose(offers: &mut [Offer], wanted: &Wanted, job: &str) -> Result<Vec<Choice>, ChooseError> {
    let lists: Vec<&[Gpu]> = offers.iter().map(|offer| offer.gpus.as_slice()).collect();
    let shares = plan(&lists, wanted).map_err(|error| blame_program_token(error, offers))?;
    let takes_all =
        shares.iter().map(|share| share.count).sum::<usize>() == lists.iter().map(|list| list.len()).sum::<usize>();
    let mut choices = Vec::new();
    for Share { server, candidates, count } in shares {
        let connection = &mut offers[server].connection;
        let gpus = match takes_all {
            true => candidates,
            false => connection.ask(&PlaceJob { candidates, count: count as u32, job: job.into() })?.gpus,
        };
        choices.extend(gpus.into_iter().map(|gpu| Choice { server: connection.address().clone(), gpu }));
    }
    Ok(choices)
}

/// Under `run` or `env` the pool looks smaller than it is, which calls for another remedy.
fn blame_program_token(error: ChooseError, offers: &[Offer]) -> ChooseError {
    let handed_down = offers.iter().any(|offer| program_token::is_in(offer.connection.address()))
        && crate::job::variable(crate::job::DEVICES_VARIABLE).is_some();
    match error {
        ChooseError::TooFew { wanted, offered } if handed_down => ChooseError::TooFewHandedDown { wanted, offered },
        error => error,
    }
}

/// One server is to give `count` of its `candidates`.
#[derive(Debug, PartialEq)]
struct Share {
    server: usize,
    candidates: Vec<u32>,
    count: usize,
}

/// Lower is better: real before simulated, then those that have room, then the least busy, then the most free memory.
fn cost(gpus: &[&Gpu]) -> impl Ord + use<> {
    let sum = |part: fn(&Gpu) -> u64| gpus.iter().map(|gpu| u128::from(part(gpu))).sum::<u128>();
    let load = sum(|gpu| gpu.rivals().into());
    let shortage = sum(|gpu| gpu.shortage().into());
    (sum(|gpu| gpu.card.simulated.into()), shortage, load, Reverse(sum(|gpu| gpu.free_bytes)))
}

/// Whether the choice can be kept to GPUs that have room now for the size asked for. If not, the others are taken too,
/// since the room may be there when the program needs it. A simulated GPU does not stand in for a real one.
fn enough_have_room(lists: &[&[Gpu]], wanted: &Wanted) -> bool {
    let Count::Exactly(count) = wanted.count else { return false };
    let mut suitable: Vec<&Gpu> = lists.iter().copied().flatten().filter(|gpu| wanted.suits(gpu)).collect();
    if suitable.iter().any(|gpu| !gpu.card.simulated) {
        suitable.retain(|gpu| !gpu.card.simulated);
    }
    suitable.into_iter().filter(|gpu| !wanted.lacks_room_on(gpu)).count() >= count
}

fn plan(lists: &[&[Gpu]], wanted: &Wanted) -> Result<Vec<Share>, ChooseError> {
    let needs_room = enough_have_room(lists, wanted);
    let suits = |gpu: &&Gpu| wanted.suits(gpu) && !(needs_room && wanted.lacks_room_on(gpu));
    let mut ranked: Vec<Vec<&Gpu>> = lists.iter().map(|list| list.iter().filter(suits).collect()).collect();
    ranked.iter_mut().for_each(|gpus| gpus.sort_by_key(|gpu| cost(&[gpu])));
    let suitable = ranked.iter().map(Vec::len).sum::<usize>();
    let count = match wanted.count {
        Count::Exactly(count) => count,
        Count::All => suitable.max(1),
    };
    if count > suitable {
        return Err(too_few(lists, wanted, count));
    }
    // One server if any has enough, as only its GPUs can reach each other's memory.
    let whole = (0..ranked.len()).filter(|&server| ranked[server].len() >= count);
    let mut counts = vec![0; ranked.len()];
    if let Some(server) = whole.min_by_key(|&server| cost(&ranked[server][..count])) {
        counts[server] = count;
    } else {
        let all = ranked.iter().enumerate().flat_map(|(server, gpus)| gpus.iter().map(move |gpu| (server, *gpu)));
        let mut all: Vec<_> = all.collect();
        all.sort_by_key(|(_, gpu)| cost(&[gpu]));
        all.iter().take(count).for_each(|(server, _)| counts[*server] += 1);
    }
    let shares = counts.into_iter().enumerate().filter(|(_, count)| *count > 0).map(|(server, count)| Share {
        server,
        candidates: lists[server].iter().filter(suits).map(|gpu| gpu.index).collect(),
        count,
    });
    Ok(shares.collect())
}

fn too_few(lists: &[&[Gpu]], wanted: &Wanted, count: usize) -> ChooseError {
    let mut asked = format!("{count} GPU{}", if count == 1 { "" } else { "s" });
    if let Some(model) = &wanted.model {
        asked += &format!(" named \"{model}\"");
    }
    if wanted.memory_bytes > 0 {
        asked += &format!(" of at least {}", show_bytes(wanted.memory_bytes));
    }
    let mut kinds = std::collections::BTreeMap::<String, usize>::new();
    for gpu in lists.iter().copied().flatten() {
        *kinds.entry(format!("{} ({})", gpu.card.name, show_bytes(gpu.memory_bytes))).or_default() += 1;
    }
    let kinds: Vec<_> = kinds.into_iter().map(|(kind, count)| format!("{count} x {kind}")).collect();
    ChooseError::TooFew { wanted: asked, offered: if kinds.is_empty() { "none".into() } else { kinds.join(", ") } }
}

#[cfg(test)]
mod tests {
    use outboard_protocol::control::Card;

    use super::*;

    /// Each GPU is a name, its GiB, and its sessions.
    fn planned(servers: &[&[(&str, u64, u32)]], wanted: Wanted) -> Result<Vec<(usize, Vec<u32>, usize)>, String> {
        let gpu = |(&(name, gib, sessions), index): (&(&str, u64, u32), u32)| {
            let card = Card { name: name.into(), simulated: name == "Simulated GPU", ..Card::default() };
            let bytes = gib << 30;
            Gpu { index, card, memory_bytes: bytes, free_bytes: bytes, room_bytes: bytes, sessions, ..Gpu::default() }
        };
        let lists: Vec<Vec<Gpu>> = servers.iter().map(|gpus| gpus.iter().zip(0..).map(gpu).collect()).collect();
        let shares = plan(&lists.iter().map(Vec::as_slice).collect::<Vec<_>>(), &wanted).map_err(|e| e.to_string())?;
        Ok(shares.into_iter().map(|share| (share.server, share.candidates, share.count)).collect())
    }

    fn count(count: usize) -> Wanted {
        Wanted { count: Count::Exactly(count), ..Wanted::default() }
    }

    #[test]
    fn real_beats_simulated_and_idle_beats_large() {
        let pool: [&[_]; 4] = [&[("Simulated GPU", 99, 0)], &[("A", 80, 2)], &[("B", 8, 1)], &[("C", 16, 1)]];
        assert_eq!(planned(&pool, count(1)), Ok(vec![(3, vec![0], 1)]));
    }

    #[test]
    fn several_gpus_come_from_one_server_if_they_can() {
        let pool: [&[_]; 2] = [&[("A", 80, 0)], &[("B", 8, 3), ("B", 8, 5)]];
        assert_eq!(planned(&pool, count(2)), Ok(vec![(1, vec![0, 1], 2)]));
        assert_eq!(planned(&pool, count(3)), Ok(vec![(0, vec![0], 1), (1, vec![0, 1], 2)]));
    }

    #[test]
    fn model_and_memory_narrow_the_candidates() {
        let pool: [&[_]; 2] = [&[("NVIDIA L4", 24, 0), ("NVIDIA H100", 80, 4)], &[("NVIDIA H200", 140, 5)]];
        let model = Wanted { model: Some("h100".into()), ..count(1) };
        assert_eq!(planned(&pool, model), Ok(vec![(0, vec![1], 1)]));
        let large = Wanted { count: Count::All, model: None, memory_bytes: 40 << 30 };
        assert_eq!(planned(&pool, large), Ok(vec![(0, vec![1], 1), (1, vec![0], 1)]));
    }

    #[test]
    fn asking_for_too_much_says_what_there_is() {
        let wanted = Wanted { count: Count::All, model: Some("H100".into()), memory_bytes: 40 << 30 };
        assert_eq!(
            planned(&[&[("L4", 24, 0), ("L4", 24, 0)]], wanted).unwrap_err(),
            "asked for 1 GPU named \"H100\" of at least 40 GiB, but the pool offers 2 x L4 (24 GiB); \
             ask for less, or join another server"
        );
    }
}
