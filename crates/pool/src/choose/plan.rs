//! Choosing the GPUs of one program: how many each server is to give, and among which it may pick.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use outboard_base::units::show_bytes;
use outboard_protocol::control::{Gpu, PlaceJob};

use super::choice::Choice;
use super::error::ChooseError;
use super::survey::Offer;
use super::wanted::{Count, Wanted};
use crate::environment::{DEVICES_VARIABLE, variable};

/// Chooses distinct GPUs for `job`, grouped by server.
///
/// Each server that gives GPUs is asked to pick them and to expect the job. If the job takes the whole pool, there is
/// nothing to pick, and no server is asked.
pub fn choose(offers: &mut [Offer], wanted: &Wanted, job: &str) -> Result<Vec<Choice>, ChooseError> {
    let lists: Vec<&[Gpu]> = offers.iter().map(|offer| offer.gpus.as_slice()).collect();
    let shares = plan(&lists, wanted).map_err(|error| blame_program_token(error, offers))?;
    let taken: usize = shares.iter().map(|share| share.count).sum();
    let offered: usize = lists.iter().map(|list| list.len()).sum();
    let mut choices = Vec::new();
    for Share { server, candidates, count } in shares {
        let connection = &mut offers[server].connection;
        let gpus = if taken == offered {
            candidates
        } else {
            connection.ask(&PlaceJob { candidates, count: count as u32, job: job.into() })?.gpus
        };
        choices.extend(gpus.into_iter().map(|gpu| Choice { server: connection.address().clone(), gpu }));
    }
    Ok(choices)
}

/// Gives an error for too few GPUs another remedy under `run` or `env`, where the pool looks smaller than it is.
pub(super) fn blame_program_token(error: ChooseError, offers: &[Offer]) -> ChooseError {
    let has_program_token = offers.iter().any(|offer| outboard_program_token::is_in(offer.connection.address()));
    let is_handed_down = has_program_token && variable(DEVICES_VARIABLE).is_some();
    match error {
        ChooseError::TooFew { wanted, offered } if is_handed_down => ChooseError::TooFewHandedDown { wanted, offered },
        error => error,
    }
}

/// One server's part of a choice: it is to give `count` of its `candidates`.
#[derive(Debug, PartialEq)]
struct Share {
    /// The server's position among the offers.
    server: usize,
    candidates: Vec<u32>,
    count: usize,
}

/// Returns a key by which better sets of GPUs sort first: real before simulated, then those that have room, then the
/// least busy, then those with the most free memory.
fn cost(gpus: &[&Gpu]) -> impl Ord + use<> {
    let sum = |part: fn(&Gpu) -> u64| gpus.iter().map(|gpu| u128::from(part(gpu))).sum::<u128>();
    let simulated = sum(|gpu| gpu.card.simulated.into());
    let shortage = sum(|gpu| gpu.shortage().into());
    let load = sum(|gpu| gpu.rivals().into());
    (simulated, shortage, load, Reverse(sum(|gpu| gpu.free_bytes)))
}

/// Returns whether the choice can be kept to GPUs that have room now for the wanted size. If not, the others are taken
/// too, since the room may be there when the program needs it. A simulated GPU does not stand in for a real one.
fn enough_have_room(lists: &[&[Gpu]], wanted: &Wanted) -> bool {
    let Count::Exactly(count) = wanted.count else { return false };
    let mut suitable: Vec<&Gpu> = lists.iter().copied().flatten().filter(|gpu| wanted.suits(gpu)).collect();
    if suitable.iter().any(|gpu| !gpu.card.simulated) {
        suitable.retain(|gpu| !gpu.card.simulated);
    }
    suitable.into_iter().filter(|gpu| !wanted.lacks_room_on(gpu)).count() >= count
}

/// Decides how many GPUs each server gives. `lists` has each server's GPUs.
fn plan(lists: &[&[Gpu]], wanted: &Wanted) -> Result<Vec<Share>, ChooseError> {
    let needs_room = enough_have_room(lists, wanted);
    let suits = |gpu: &&Gpu| wanted.suits(gpu) && !(needs_room && wanted.lacks_room_on(gpu));
    let mut ranked: Vec<Vec<&Gpu>> = lists.iter().map(|list| list.iter().filter(suits).collect()).collect();
    for gpus in &mut ranked {
        gpus.sort_by_key(|gpu| cost(&[gpu]));
    }
    let suitable = ranked.iter().map(Vec::len).sum::<usize>();
    let count = match wanted.count {
        Count::Exactly(count) => count,
        Count::All => suitable.max(1),
    };
    if count > suitable {
        return Err(too_few(lists, wanted, count));
    }
    let mut shares = Vec::new();
    for (server, count) in counts_by_server(&ranked, count).into_iter().enumerate() {
        if count > 0 {
            let candidates = lists[server].iter().filter(suits).map(|gpu| gpu.index).collect();
            shares.push(Share { server, candidates, count });
        }
    }
    Ok(shares)
}

/// Splits `count` among the servers. `ranked` has each server's suitable GPUs, with the best first.
fn counts_by_server(ranked: &[Vec<&Gpu>], count: usize) -> Vec<usize> {
    let mut counts = vec![0; ranked.len()];
    // One server gives all if any can, as only the GPUs of one server can reach each other's memory.
    let large_enough = (0..ranked.len()).filter(|&server| ranked[server].len() >= count);
    if let Some(server) = large_enough.min_by_key(|&server| cost(&ranked[server][..count])) {
        counts[server] = count;
        return counts;
    }
    let mut all = Vec::new();
    for (server, gpus) in ranked.iter().enumerate() {
        all.extend(gpus.iter().map(|gpu| (server, *gpu)));
    }
    all.sort_by_key(|(_, gpu)| cost(&[gpu]));
    for (server, _) in all.into_iter().take(count) {
        counts[server] += 1;
    }
    counts
}

/// Returns the error that sets the `count` GPUs that were wanted beside what the pool has.
pub(super) fn too_few(lists: &[&[Gpu]], wanted: &Wanted, count: usize) -> ChooseError {
    let mut asked = format!("{count} GPU{}", if count == 1 { "" } else { "s" });
    if let Some(model) = &wanted.model {
        asked += &format!(" named \"{model}\"");
    }
    if wanted.memory_bytes > 0 {
        asked += &format!(" of at least {}", show_bytes(wanted.memory_bytes));
    }
    let mut kinds = BTreeMap::<String, usize>::new();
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
