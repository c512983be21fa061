//! `outboard run`. It chooses GPUs once, and hands the choice to the program and all its descendants.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use outboard_base::units::parse_duration;
use outboard_pool::choose::visible::Numbers;
use outboard_pool::job::Rank;
use outboard_pool::stats::FOLDER_VARIABLE;
use outboard_pool::trace;

use super::serve::OfferedGpus;
use crate::background::{PrivateServer, temporary_folder};
pub use crate::launch::parse_bytes;
use crate::launch::{GpuOptions, QueueOptions};
use crate::sys::supervise;
use crate::target::Target;
use crate::trace::Recording;
use crate::{output, stats};

/// The exit status for a program that cannot be executed, as shells have it.
const CANNOT_EXECUTE_STATUS: u8 = 126;
/// The exit status for a program that was not found.
const NOT_FOUND_STATUS: u8 = 127;

/// The arguments of `outboard run`.
#[derive(clap::Args)]
#[command(mut_arg("simulate", |simulate| simulate.conflicts_with_all(["server", "state_dir"])))]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    wanted: GpuOptions,
    #[command(flatten)]
    queue: QueueOptions,
    /// How long the server should wait if the connection breaks, such as 10m [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    keep: Option<Duration>,
    /// End with calls, round trips, bytes, and the calls that waited longest, on standard error
    #[arg(long)]
    stats: bool,
    /// Write a timeline of kernels, copies, round trips, turns and moves to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten, next_help_heading = "With no pool, or to simulate")]
    private: OfferedGpus,
}

/// Runs the program on the pool, or on a private server if there is no pool, and ends as the program ends.
pub fn run(args: Args) -> Result<ExitCode> {
    let recording = args.trace.map(Recording::start).transpose()?;
    let mut servers = if args.private.simulate.is_some() { Vec::new() } else { args.target.pool()? };
    let mut private_server = None;
    if servers.is_empty() {
        let server = start_private_server(&args.private)?;
        servers.push(server.address());
        private_server = Some(server);
    } else if args.private.gpu_memory.is_some() {
        bail!("--gpu-memory is for a private server; to choose among the pool's GPUs, give --min-memory");
    }

    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    let numbers = if private_server.is_some() { Numbers::Cards } else { Numbers::Positions };
    let mut reservation = None;
    if args.queue.is_queued() {
        let head_only = !args.target.means_whole_pool();
        reservation = Some(args.wanted.prepare_queued(&mut command, &servers, head_only, &args.queue, args.keep)?);
    } else {
        args.wanted.prepare(&mut command, &servers, numbers, args.keep)?;
    }
    let tallies = if args.stats { Some(temporary_folder()?) } else { None };
    if let Some(folder) = &tallies {
        command.env(FOLDER_VARIABLE, folder.path());
    }
    if let Some(recording) = &recording {
        command.env(trace::FOLDER_VARIABLE, recording.folder.path());
    }

    // With nothing to do afterwards, the program replaces this process. `exec` returns only if it fails.
    let has_work_afterwards =
        private_server.is_some() || tallies.is_some() || recording.is_some() || reservation.is_some();
    let ended = if has_work_afterwards { supervise::run(&mut command) } else { Err(command.exec()) };
    drop(reservation);
    drop(private_server);
    match ended {
        Ok(status) => {
            if let Some(folder) = tallies {
                output::aside(stats::Total::of_folder(folder.path()).to_string().trim_end());
            }
            match recording.map(Recording::finish) {
                Some(Ok(line)) => output::note(line),
                Some(Err(error)) if status.success() => return Err(error),
                // The program's own failure says more.
                Some(Err(error)) => output::note(format!("{error:#}")),
                None => {}
            }
            Ok(supervise::end_like(status))
        }
        Err(error) => {
            output::note(format!("cannot run {}: {error}", args.command[0].display()));
            let status = if error.kind() == ErrorKind::NotFound { NOT_FOUND_STATUS } else { CANNOT_EXECUTE_STATUS };
            Ok(ExitCode::from(status))
        }
    }
}

fn start_private_server(gpus: &OfferedGpus) -> Result<PrivateServer> {
    let started = PrivateServer::start(&gpus.arguments());
    let server = match gpus.simulate {
        Some(_) => started?,
        None => started.context("you have joined no server (`outboard join ADDRESS`), and cannot run here")?,
    };
    if Rank::of_this_process().is_some_and(|rank| rank.number == 0) {
        log::warn!("each rank has a private server, so they take no turns together; start one with `outboard serve`");
    }
    Ok(server)
}
