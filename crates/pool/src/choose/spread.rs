//! Spreading the ranks of one job over the pool. Each rank chooses by itself, and all must come to one plan.
//!
//! The pool is cut into groups, each with the GPUs of one rank. A job that fills the pool takes the groups in a fixed
//! order. A smaller job takes the least busy groups. Which those are depends on when a rank looks, so each rank
//! proposes a plan to one server, and the first proposal stands.

use outboard_link::Address;
use outboard_protocol::control::gang::Agree;
use outboard_protocol::control::{Gpu, PlaceJob};

use super::choice::{Choice, parse_choices, spell_choices};
use super::error::ChooseError;
use super::plan;
use super::survey::Offer;
use super::wanted::{Count, Wanted};
use crate::rank::{Rank, new_job_id};
use crate::retry::retry_if_rank;

/// One GPU of the pool.
#[derive(Clone, Copy)]
struct PoolGpu<'a> {
    /// The server's position among the offers.
    server: usize,
    gpu: &'a Gpu,
}

/// The GPUs of one rank.
type Group<'a> = Vec<PoolGpu<'a>>;

/// Returns the id of this process's job: its launcher's job if the process is a rank, and else a new one.
pub fn job_id() -> String {
    Rank::of_this_process().map_or_else(new_job_id, |rank| rank.job.clone())
}

/// Chooses as [`super::choose()`] does, but a rank takes its part of what its whole job wants.
pub fn choose(offers: &mut [Offer], wanted: &Wanted, job: &str) -> Result<Vec<Choice>, ChooseError> {
    let (Some(rank), Count::Exactly(per_rank)) = (Rank::of_this_process(), wanted.count) else {
        return plan::choose(offers, wanted, job);
    };
    // Hosts may list one pool in different orders.
    offers.sort_by_key(|offer| offer.connection.address().to_string());
    let servers: Vec<_> = offers.iter().map(|offer| offer.connection.address().clone()).collect();
    let lists: Vec<&[Gpu]> = offers.iter().map(|offer| offer.gpus.as_slice()).collect();
    let gpus = usable(&lists, wanted, per_rank);
    let all_groups = groups(&gpus, per_rank);
    if all_groups.is_empty() {
        return Err(plan::blame_program_token(plan::too_few(&lists, wanted, per_rank), offers));
    }
    let fills_pool = rank.size >= all_groups.len();
    let mut job_choices = to_choices(&all_groups, &servers);
    if !fills_pool {
        let proposal = to_choices(&least_busy(gpus, wanted, per_rank, rank.size), &servers);
        // The programs of one `mpirun` may each ask for other GPUs, so the topic names what is wanted.
        let request = Agree { topic: format!("{} {wanted:?}", rank.job), proposal: spell_choices(&proposal) };
        let agreed = retry_if_rank(|| offers[0].connection.ask(&request))?;
        if let Some(decided) = parse_choices(&agreed.decision, &servers)
            && decided.len() == proposal.len()
        {
            job_choices = decided;
        }
    }
    let group = rank.number % (job_choices.len() / per_rank);
    let own_choices = &job_choices[group * per_rank..][..per_rank];
    if !fills_pool {
        announce(offers, own_choices, job)?;
    }
    Ok(own_choices.into())
}

/// Tells each server which of its GPUs `job` takes, so that a job that starts next finds them busy.
fn announce(offers: &mut [Offer], choices: &[Choice], job: &str) -> Result<(), ChooseError> {
    for offer in offers {
        let here = choices.iter().filter(|choice| choice.server == *offer.connection.address());
        let candidates: Vec<u32> = here.map(|choice| choice.gpu).collect();
        if !candidates.is_empty() {
            let request = PlaceJob { count: candidates.len() as u32, candidates, job: job.into() };
            retry_if_rank(|| offer.connection.ask(&request))?;
        }
    }
    Ok(())
}

fn to_choices(groups: &[Group], servers: &[Address]) -> Vec<Choice> {
    let to_choice = |found: &PoolGpu| Choice { server: servers[found.server].clone(), gpu: found.gpu.index };
    groups.iter().flatten().map(to_choice).collect()
}

/// Returns the GPUs that suit. Ranks wait for the slowest, so none gets a simulated GPU where real ones would do.
fn usable<'a>(lists: &[&'a [Gpu]], wanted: &Wanted, per_rank: usize) -> Vec<PoolGpu<'a>> {
    let mut suitable = Vec::new();
    for (server, gpus) in lists.iter().enumerate() {
        suitable.extend(gpus.iter().filter(|gpu| wanted.suits(gpu)).map(|gpu| PoolGpu { server, gpu }));
    }
    let real: Vec<PoolGpu> = suitable.iter().copied().filter(|found| !found.gpu.card.simulated).collect();
    if real.len() >= per_rank { real } else { suitable }
}

/// Cuts `gpus`, which are sorted by server, into groups. A group spans servers only if no server has a whole one.
fn groups<'a>(gpus: &[PoolGpu<'a>], per_rank: usize) -> Vec<Group<'a>> {
    let by_server = gpus.chunk_by(|one, next| one.server == next.server);
    let whole: Vec<_> = by_server.flat_map(|gpus| gpus.chunks_exact(per_rank)).map(Vec::from).collect();
    if whole.is_empty() { gpus.chunks_exact(per_rank).map(Vec::from).collect() } else { whole }
}

/// Returns the best groups for so many `ranks`, in the pool's order. They are all of one server if any server has
/// enough, which is fastest for NCCL.
fn least_busy<'a>(mut gpus: Vec<PoolGpu<'a>>, wanted: &Wanted, per_rank: usize, ranks: usize) -> Vec<Group<'a>> {
    // Free memory does not count. Ranks that each have a private server see it change, and have nowhere to agree.
    let load = |gpus: &[PoolGpu]| {
        let sum = |part: fn(&Gpu) -> u32| gpus.iter().map(|found| u64::from(part(found.gpu))).sum::<u64>();
        let without_room = gpus.iter().filter(|found| wanted.lacks_room_on(found.gpu)).count();
        (without_room, sum(Gpu::shortage), sum(Gpu::rivals), sum(|gpu| gpu.sessions))
    };
    gpus.sort_by_key(|&found| (found.server, load(&[found])));
    let mut groups = groups(&gpus, per_rank);
    let by_server = groups.chunk_by(|one, next| one[0].server == next[0].server);
    let best_of_each_server = by_server.filter_map(|groups| groups.get(..ranks));
    if let Some(together) = best_of_each_server.min_by_key(|groups| load(&groups.concat())) {
        groups = together.into();
    }
    groups.sort_by_key(|group| load(group));
    groups.truncate(ranks);
    for group in &mut groups {
        group.sort_by_key(|found| (found.server, found.gpu.index));
    }
    groups.sort_by_key(|group| (group[0].server, group[0].gpu.index));
    groups
}

#[cfg(test)]
mod tests {
    use outboard_protocol::control::Card;

    use super::*;

    /// Each GPU is its sessions, or 99 for an idle simulated one. Groups read as `SERVER#GPU`.
    fn planned(servers: &[&[u32]], each: usize, size: usize) -> Vec<String> {
        let gpu = |(&load, index): (&u32, u32)| Gpu {
            index,
            sessions: load % 99,
            card: Card { simulated: load == 99, ..Card::default() },
            ..Gpu::default()
        };
        let lists: Vec<Vec<Gpu>> = servers.iter().map(|gpus| gpus.iter().zip(0..).map(gpu).collect()).collect();
        let gpus = usable(&Vec::from_iter(lists.iter().map(Vec::as_slice)), &Wanted::default(), each);
        let spell = |group: Group| {
            Vec::from_iter(group.iter().map(|found| format!("{}#{}", found.server, found.gpu.index))).join(" ")
        };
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
