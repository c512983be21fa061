//! Choosing the GPUs that a job's tasks run on.

use anyhow::{Result, ensure};
use outboard_link::Address;
use outboard_pool::Connection;
use outboard_pool::choose::{self, Choice, Count, Offer, Wanted};
use outboard_pool::job::Job;
use outboard_protocol::control::Ping;

use crate::records::Gpu;

/// A GPU that was chosen to take a job's tasks.
#[derive(Clone)]
pub struct ChosenGpu {
    /// The GPU's server, with the user's token.
    pub address: Address,
    /// The GPU as the records name it.
    pub gpu: Gpu,
    /// How busy the GPU was when it was chosen.
    pub load: Load,
    /// Whether a task would have had to wait for the GPU when it was chosen.
    pub is_occupied: bool,
}

/// How good a GPU is for a task. Lower is better, and a real GPU comes before any simulated one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Load {
    is_simulated: bool,
    /// The programs that use the GPU, or are about to.
    programs: u32,
}

impl ChosenGpu {
    /// Returns the GPU as a program's environment names it.
    pub fn choice(&self) -> Choice {
        Choice { server: self.address.clone(), gpu: self.gpu.index }
    }
}

/// Returns the GPUs that `wanted` describes, the least busy first. A server that does not answer is skipped with a
/// warning.
pub fn choose(servers: &[Address], wanted: &Wanted) -> Result<Vec<ChosenGpu>> {
    choose_among(choose::survey(servers)?, wanted)
}

/// Does what [`choose()`] does, for the ranks of one program. That program's result depends on the number of ranks, so
/// asking for all GPUs fails unless every server answers.
pub fn choose_for_ranks(servers: &[Address], wanted: &Wanted) -> Result<Vec<ChosenGpu>> {
    let offers = choose::survey(servers)?;
    if wanted.count == Count::All {
        let missing = servers.iter().filter(|server| !is_offered(server, &offers));
        let missing: Vec<String> = missing.map(Address::to_string).collect();
        ensure!(
            missing.is_empty(),
            "without {}, the job would have fewer ranks than the pool has GPUs; try again when the pool is whole, or \
             give the number of ranks with --gpus N",
            missing.join(" and ")
        );
    }
    choose_among(offers, wanted)
}

/// Whether `server` is among `offers`, under this address or another.
fn is_offered(server: &Address, offers: &[Offer]) -> bool {
    if offers.iter().any(|offer| offer.connection.address() == server) {
        return true;
    }
    let Ok(mut connection) = Connection::open(server) else { return false };
    if connection.ask(&Ping {}).is_err() {
        return false;
    }
    offers.iter().any(|offer| offer.connection.is_to_same_server(&connection))
}

fn choose_among(mut offers: Vec<Offer>, wanted: &Wanted) -> Result<Vec<ChosenGpu>> {
    let choices = choose::choose(&mut offers, wanted, &Job::new_id())?;
    let mut gpus: Vec<ChosenGpu> = choices.into_iter().filter_map(|choice| describe(choice, &offers)).collect();
    gpus.sort_by_key(|gpu| gpu.load);
    Ok(gpus)
}

fn describe(choice: Choice, offers: &[Offer]) -> Option<ChosenGpu> {
    let offer = offers.iter().find(|offer| *offer.connection.address() == choice.server)?;
    let offered = offer.gpus.iter().find(|gpu| gpu.index == choice.gpu)?;
    Some(ChosenGpu {
        gpu: Gpu { server: choice.server.to_string(), index: choice.gpu, name: offered.card.name.clone() },
        load: Load { is_simulated: offered.card.simulated, programs: offered.sessions + offered.expected },
        is_occupied: offered.occupied,
        address: choice.server,
    })
}
