//! Choosing GPUs for a program, and setting its command up to use them.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use outboard_base::units::Size;
use outboard_link::Address;
use outboard_pool::choose::visible::{self, Numbers, Visible};
use outboard_pool::choose::{self, Count, Wanted, spread};
use outboard_pool::job::{self, Job, REACHES_VARIABLE, Rank};
use outboard_pool::queueing::Reservation;
use outboard_protocol::control::queue::{Demand, Enqueue};

use crate::class::ClassOption;
use crate::libraries;
use crate::queueing::{self, Patience};

/// The most servers that a program is said to reach, which is as many as a server keeps.
const MAX_REACHED: usize = 32;

/// The options of `run` and `env` that say which GPUs to choose, and how to share them.
#[derive(clap::Args)]
pub struct GpuOptions {
    /// How many GPUs to take; under mpirun, for each rank [default: 1, or as many as CUDA_VISIBLE_DEVICES lists]
    #[arg(long, value_name = "N|all", env = "OUTBOARD_GPUS")]
    gpus: Option<Count>,
    /// Take only GPUs with this in their name, such as H100
    #[arg(long, value_name = "TEXT")]
    model: Option<String>,
    /// Take only GPUs of which you may use this much, such as 40G
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    min_memory: Option<u64>,
    #[command(flatten)]
    class: ClassOption,
}

/// The options of `run` with which a job waits in the queue.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("queued").multiple(true))]
pub struct QueueOptions {
    /// Wait until this much of each GPU is free, such as 40G, and reserve it
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, group = "queued")]
    memory: Option<u64>,
    /// Wait until the GPUs are idle, and keep all other programs off them
    #[arg(long, group = "queued")]
    exclusive: bool,
    /// Fail if --memory or --exclusive would wait
    #[arg(long, requires = "queued")]
    no_wait: bool,
}

impl QueueOptions {
    /// Returns whether the job goes through the queue.
    pub fn is_queued(&self) -> bool {
        self.memory.is_some() || self.exclusive
    }
}

impl GpuOptions {
    /// Waits in the queue for GPUs, and sets `command` up to use them. With `head_only`, a head among `servers` gives
    /// only its own GPUs, and none of its members'.
    pub fn prepare_queued(
        self,
        command: &mut Command,
        servers: &[Address],
        head_only: bool,
        queue: &QueueOptions,
        keep: Option<Duration>,
    ) -> Result<Reservation> {
        // Ranks that each got their GPUs alone could hold them for ever, while they wait for the others.
        ensure!(
            Rank::of_this_process().is_none(),
            "the ranks of an MPI job cannot wait in the queue one by one; put one `outboard run --gpus N` before mpirun"
        );
        ensure!(
            Visible::of_this_process().is_none(),
            "the queue chooses the GPUs, so unset {} and give --gpus",
            visible::VARIABLE
        );
        let Count::Exactly(count) = self.gpus.unwrap_or_default() else {
            bail!("--memory and --exclusive need a number of GPUs; give --gpus N");
        };
        let demand = Demand {
            gpus: count.try_into().unwrap_or(u32::MAX),
            memory_bytes: queue.memory.unwrap_or(0),
            exclusive: queue.exclusive,
            model: self.model,
            least_card_bytes: self.min_memory.unwrap_or(0),
            on_gpus: Vec::new(),
        };
        self.class.require_allowed(servers)?;
        command.envs(self.class.variable());
        let id = Job::new_id();
        let own_command = job::this_process(id.clone()).command;
        let request = Enqueue { job: id.clone(), demand, head_only, command: own_command, ..Enqueue::default() };
        let patience = if queue.no_wait { Patience::NoWait } else { Patience::Wait };
        let reservation = queueing::wait(servers, request, patience)?;
        let job = Job { id, servers: vec![reservation.server.clone()], choices: reservation.choices(), keep };
        set_environment(command, &job)?;
        Ok(reservation)
    }

    /// Chooses GPUs among `servers` for the user's own program, and sets its `command` up to use them. The choice heeds
    /// `CUDA_VISIBLE_DEVICES`, whose numbers mean what `numbers` says.
    pub fn prepare(
        self,
        command: &mut Command,
        servers: &[Address],
        numbers: Numbers,
        keep: Option<Duration>,
    ) -> Result<()> {
        let GpuOptions { gpus, model, min_memory, class } = self;
        let wanted = Wanted { count: gpus.unwrap_or_default(), model, memory_bytes: min_memory.unwrap_or(0) };
        let id = spread::job_id();
        let mut offers = choose::survey(servers)?;
        let choices = match Visible::of_this_process() {
            None => spread::choose(&mut offers, &wanted, &id)?,
            Some(visible) => {
                let chosen = visible.choose(&mut offers, &wanted, gpus, numbers, &id)?;
                if let Some(setting) = chosen.new_setting {
                    command.env(visible::VARIABLE, setting);
                }
                chosen.choices
            }
        };
        class.require_allowed(choices.iter().map(|choice| &choice.server))?;
        command.envs(class.variable());
        let reached: Vec<String> = offers.iter().map(|offer| offer.connection.address().to_string()).collect();
        if reached.len() > 1 {
            command.env(REACHES_VARIABLE, reached[..reached.len().min(MAX_REACHED)].join(","));
        }
        set_environment(command, &Job { id, servers: servers.into(), choices, keep })
    }
}

/// Sets the `command` of one of Outboard's own CUDA programs up to use any one GPU of `servers`.
pub fn prepare_own_program(command: &mut Command, servers: &[Address]) -> Result<()> {
    let id = spread::job_id();
    let choices = spread::choose(&mut choose::survey(servers)?, &Wanted::default(), &id)?;
    command.env_remove(visible::VARIABLE);
    set_environment(command, &Job { id, servers: servers.into(), choices, keep: None })
}

/// Gives `command` the drop-in libraries, and the GPUs of `job`.
fn set_environment(command: &mut Command, job: &Job) -> Result<()> {
    for choice in &job.choices {
        log::debug!("chose GPU {} of {}", choice.gpu, choice.server);
    }
    command.envs(libraries::environment(&libraries::cached()?));
    command.envs(job.environment());
    Ok(())
}

/// Parses a size that may not be a percentage.
pub fn parse_bytes(text: &str) -> Result<u64> {
    match text.parse()? {
        Size::Bytes(bytes) => Ok(bytes),
        Size::Percent(_) => bail!("give a size such as 40G, not a percentage"),
    }
}
