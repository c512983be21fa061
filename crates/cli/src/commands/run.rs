//! `outboard run`. It chooses GPUs once, and hands the choice to the program and all its descendants.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use outboard_base::units::{Size, parse_duration};
use outboard_link::Address;
use outboard_pool::choose::visible::{self, Numbers, Visible};
use outboard_pool::choose::{self, Count, Wanted, spread};
use outboard_pool::job::{Job, Rank};
use outboard_pool::stats;

use super::serve::Gpus;
use crate::background::{PrivateServer, temporary_folder};
use crate::target::Target;
use crate::{libraries, output, supervise};

#[derive(clap::Args)]
#[command(mut_arg("simulate", |simulate| simulate.conflicts_with_all(["server", "state_dir"])))]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    wanted: Wish,
    /// How long the server should wait if the connection breaks, such as 10m [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    keep: Option<Duration>,
    /// End with calls, round trips, bytes, and the calls that waited longest, on standard error
    #[arg(long)]
    stats: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten, next_help_heading = "With no pool, or to simulate")]
    private: Gpus,
}

/// Which GPUs to choose. `env` takes these too.
#[derive(clap::Args)]
pub struct Wish {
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

impl Wish {
    /// As [`prepare`], for the user's own program, which `CUDA_VISIBLE_DEVICES` is meant for.
    pub fn prepare(
        self,
        command: &mut Command,
        servers: &[Address],
        numbers: Numbers,
        keep: Option<Duration>,
    ) -> Result<Job> {
        let Wish { gpus, model, min_memory } = self;
        let wanted = Wanted { count: gpus.unwrap_or_default(), model, memory_bytes: min_memory.unwrap_or(0) };
        let Some(visible) = Visible::of_this_process() else { return prepare(command, servers, &wanted, keep) };
        let id = spread::job_id();
        let chosen = visible.choose(&mut choose::survey(servers)?, &wanted, gpus, numbers, &id)?;
        if let Some(setting) = chosen.new_setting {
            command.env(visible::VARIABLE, setting);
        }
        hand_down(command, Job { id, servers: servers.into(), choices: chosen.choices, keep })
    }
}

pub fn parse_bytes(text: &str) -> Result<u64> {
    match text.parse()? {
        Size::Bytes(bytes) => Ok(bytes),
        Size::Percent(_) => bail!("give a size such as 40G, not a percentage"),
    }
}

/// Chooses GPUs among `servers`, and sets `command` up to use them.
pub fn prepare(command: &mut Command, servers: &[Address], wanted: &Wanted, keep: Option<Duration>) -> Result<Job> {
    let id = spread::job_id();
    let choices = spread::choose(&mut choose::survey(servers)?, wanted, &id)?;
    hand_down(command, Job { id, servers: servers.into(), choices, keep })
}

fn hand_down(command: &mut Command, job: Job) -> Result<Job> {
    job.choices.iter().for_each(|choice| log::debug!("chose GPU {} of {}", choice.gpu, choice.server));
    command.envs(libraries::environment(&libraries::cached()?)).envs(job.environment());
    Ok(job)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut servers = if args.private.simulate.is_some() { Vec::new() } else { args.target.pool()? };
    if !servers.is_empty() && args.private.gpu_memory.is_some() {
        bail!("--gpu-memory is for a private server; to choose among the pool's GPUs, give --min-memory");
    }
    let private = servers.is_empty().then(|| PrivateServer::start(&args.private.arguments())).transpose();
    let private = match args.private.simulate {
        Some(_) => private?,
        None => private.context("you have joined no server (`outboard join ADDRESS`), and cannot run here")?,
    };
    if private.is_some() && Rank::of_this_process().is_some_and(|rank| rank.number == 0) {
        log::warn!("each rank has a private server, so they take no turns together; start one with `outboard serve`");
    }
    servers.extend(private.as_ref().map(PrivateServer::address));

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    let numbers = if private.is_some() { Numbers::Cards } else { Numbers::Places };
    args.wanted.prepare(&mut command, &servers, numbers, args.keep)?;
    let reports = args.stats.then(temporary_folder).transpose()?;
    command.envs(reports.as_ref().map(|folder| (stats::FOLDER_VARIABLE, folder.path())));

    // With nothing to do afterwards, the program can simply take this process's place.
    let ended = if private.is_none() && reports.is_none() { Err(command.exec()) } else { supervise::run(&mut command) };
    drop(private);
    match ended {
        Ok(status) => {
            if let Some(folder) = reports {
                output::aside(stats::Total::of_folder(folder.path()).to_string().trim_end());
            }
            Ok(supervise::end_like(status))
        }
        Err(error) => {
            output::note(format!("cannot run {}: {error}", args.command[0].display()));
            Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
        }
    }
}
