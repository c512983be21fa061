//! Choosing GPUs for a program, and setting its command up to use them.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use outboard_base::units::Size;
use outboard_link::Address;
use outboard_pool::choose::visible::{self, Numbers, Visible};
use outboard_pool::choose::{self, Count, Wanted, spread};
use outboard_pool::job::Job;

use crate::libraries;

/// The options of `run` and `env` that say which GPUs to choose.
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
}

impl GpuOptions {
    /// Chooses GPUs among `servers` for the user's own program, and sets its `command` up to use them. The choice heeds
    /// `CUDA_VISIBLE_DEVICES`, whose numbers mean what `numbers` says.
    pub fn prepare(
        self,
        command: &mut Command,
        servers: &[Address],
        numbers: Numbers,
        keep: Option<Duration>,
    ) -> Result<()> {
        let GpuOptions { gpus, model, min_memory } = self;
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
