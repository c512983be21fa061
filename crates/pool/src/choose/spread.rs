//! Spreading the ranks of one job over the pool. Each rank chooses by itself, and all must come to one plan.
//!
//! A *seat* is the GPUs of one rank. A job that fills the pool takes the seats in a fixed order. A smaller one takes
//! the least busy, which depends on when a rank looks, so each proposes a plan to one server, and the first stands.

use outboard_protocol::control::gang::Agree;
use outboard_protocol::control::{Gpu, PlaceJob};

use crate::choose::{self, Choice, ChooseError, Count, Offer, Wanted};
use crate::job::{self, Job, Rank, insist};

/// A GPU, after its server's place among the offers.
type Found<'a> = (usize, &'a Gpu);

/// The job that this process belongs to: its launcher's if it is a rank, else a new one.
pub fn job_id() -> String {
    Rank::of_this_process().map_or_else(Job::new_id, |rank| rank.job.clone())
}

/// As [`choose::choose`], but a rank takes its part of what its whole job wants.
pub fn choose(offers: &mut [Offer], wanted: &Wanted, job: &str) -> Result<Vec<Choice>, ChooseError> {
    let (Some(rank), Count::Exactly(each)) = (Rank::of_this_process(), wanted.count) else {
        return choose::choose(offers, wanted, job);
    };
    // Hosts may list one pool in different orders.
    offers.sort_by_key(|offer| offer.connection.address().to_string());
    let servers: Vec<_> = offers.iter().map(|offer| offer.connection.address().clone()).collect();
    let lists: Vec<&[Gpu]> = offers.iter().map(|offer| offer.gpus.as_slice()).collect();
    let spell = |seats: Vec<Vec<Found>>| -> Vec<Choice> {
        seats
            .concat()
            .into_iter()
            .map(|(server, gpu)| Choice { server: servers[server].clone(), gpu: gpu.index })
            .collect()
    };
    let gpus = usable(&lists, wanted, each);
    let mut plan = spell(seats(&gpus, each));
    if plan.is_empty() {
        return Err(choose::blame_program_token(choose::too_few(&lists, wanted, each), offers));
    }
    let leaves_some = rank.size < plan.len() / each;
    if leaves_some {
        let proposal = spell(least_busy(gpus, wanted, each, rank.size));
        // The programs of one `mpirun` may each ask for other GPUs.
        let request = Agree { topic: format!("{} {wanted:?}", rank.job), proposal: job::spell_choices(&proposal) };
        let agreed = insist(|| offers[0].connection.ask(&request))?;
        let decided = job::parse_choices(&agreed.decision, &servers);
        plan = decided.filter(|decided| decided.len() == proposal.len()).unwrap_or(plan);
    }
    let mine = &plan[rank.number % (plan.len() / each) * each..][..each];
    // So that a job that starts next finds them busy.
    for offer in offers.iter_mut().filter(|_| leaves_some) {
        let here = mine.iter().filter(|choice| choice.server == *offer.connection.address());
        let candidates: Vec<u32> = here.map(|choice| choice.gpu).collect();
        if !candidates.is_empty() {
            let place = PlaceJob { count: candidates.len() as u32, candidates, job: job.into() };
            insist(|| offer.connection.ask(&place))?;
        }
    }
    Ok(mine.into())
}

/// The GPUs that suit. Ranks wait for the slowest, so none gets a simulated GPU where real ones would do.
fn usable<'a>(lists: &[&'a [Gpu]], wanted: &Wanted, each: usize) -> Vec<Found<'a>> {
    let all = lists.iter().enumerate().flat_map(|(server, gpus)| gpus.iter().map(move |gpu| (server, gpu)));
    let suitable: Vec<Found> = all.filter(|(_, gpu)| wanted.suits(gpu)).collect();
    let real: Vec<Found> = suitable.iter().copied().filter(|(_, gpu)| !gpu.card.simulated).collect();
    if real.len() >= each { real } else { suitable }
}

/// Cuts `gpus`, which are grouped by server, into seats. A seat spans servers only if no server has a whole one.
fn seats<'a>(gpus: &[Found<'a>], each: usize) -> Vec<Vec<Found<'a>>> {
    let servers = gpus.chunk_by(|one, next| one.0 == next.0);
    let whole: Vec<_> = servers.flat_map(|gpus| gpus.chunks_exact(each)).map(Vec::from).collect();
    if whole.is_empty() { gpus.chunks_exact(each).map(Vec::from).collect() } else { whole }
}

/// The best `size` seats, in the pool's order. They are of one server if any has enough, as NCCL needs.
fn least_busy<'a>(mut gpus: Vec<Found<'a>>, wanted: &Wanted, each: usize, size: usize) -> Vec<Vec<Found<'a>>> {
    // Not by free memory: ranks that each have a private server see that change, and have nowhere to agree.
    let load = |gpus: &[Found]| {
        let sum = |part: fn(&Gpu) -> u32| gpus.iter().map(|(_, gpu)| u64::from(part(gpu))).sum::<u64>();
        let without_room = gpus.iter().filter(|(_, gpu)| wanted.lacks_room_on(gpu)).count();
        (without_room, sum(Gpu::shortage), sum(Gpu::rivals), sum(|gpu| gpu.sessions))
    };
    gpus.sort_by_key(|&found| (found.0, load(&[found])));
    let mut seats = seats(&gpus, each);
    let servers = seats.chunk_by(|one, next| one[0].0 == next[0].0);
    if let Some(together) = servers.filter_map(|seats| seats.get(..size)).min_by_key(|seats| load(&seats.concat())) {
        seats = together.into();
    }
    seats.sort_by_key(|seat| load(seat));
    seats.truncate(size);
    seats.iter_mut().for_each(|seat| seat.sort_by_key(|(server, gpu)| (*server, gpu.index)));
    seats.sort_by_key(|seat| (seat[0].0, seat[0].1.index));
    seats
}

#[cfg(test)]
mod tests {
    use outboard_protocol::control::Card;

    use super::*;

    /// Each GPU is its sessions, or 99 for an idle simulated one. Seats read as `SERVER#GPU`.
    fn planned(servers: &[&[u32]], each: usize, size: usize) -> Vec<String> {
        let gpu = |(&load, index): (&u32, u32)| Gpu {
            index,
            sessions: load % 99,
            card: Card { simulated: load == 99, ..Card::default() },
            ..Gpu::default()
        };
        let lists: Vec<Vec<Gpu>> = servers.iter().map(|gpus| gpus.iter().zip(0..).map(gpu).collect()).collect();
        let gpus = usable(&Vec::from_iter(lists.iter().map(Vec::as_slice)), &Wanted::default(), each);
        let spell =
            |seat: Vec<Found>| Vec::from_iter(seat.iter().map(|(at, gpu)| format!("{at}#{}", gpu.index))).join(" ");
        least_busy(gpus, &Wanted::default(), each, size).into_iter().map(spell).collect()
    }

    #[test]
    fn a_job_stays_on_one_server_if_it_can_and_avoids_busy_gpus() {
        assert_eq!(planned(&[&[0], &[1, 5, 0], &[2, 2]], 1, 2), ["1#0", "1#2"]);
        assert_eq!(planned(&[&[0], &[1, 5, 0], &[2, 3]], 1, 4), ["0#0", "1#0", "1#2", "2#0"]);
    }

    #[test]
    fn a_ranks_gpus_span_servers_only_if_they_must() {
        assert_eq!(planned(&[&[0, 9, 0], &[0, 0, 0]], 2, 2), ["0#0 0#2", "1#0 1#1"]);
        assert_eq!(planned(&[&[0], &[0], &[0], &[0]], 2, 2), ["0#0 1#0", "2#0 3#0"]);
    }

    #[test]
    fn simulated_gpus_are_the_last_resort() {
        assert_eq!(planned(&[&[99, 99], &[7]], 1, 2), ["1#0"]);
        assert_eq!(planned(&[&[99, 99], &[7]], 2, 1), ["0#0 0#1"]);
    }
}
