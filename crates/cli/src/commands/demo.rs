//! `outboard demo`.

use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use outboard_base::units::show_bytes;
use outboard_pool::choose::Wanted;
use outboard_pool::stats;

use super::serve::Gpus;
use crate::background::{PrivateServer, temporary_folder, this_program};
use crate::output::{count, line};

#[derive(clap::Args)]
pub struct Args {
    /// Use the simulator even if there is a GPU
    #[arg(long)]
    simulate: bool,
}

/// The CUDA program that the demo runs.
pub fn program() -> Result<Command> {
    let mut command = this_program()?;
    command.arg("demo-program").env_remove("CUDA_VISIBLE_DEVICES");
    Ok(command)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let server = match (!args.simulate).then(|| PrivateServer::start(&[])) {
        Some(Ok(server)) => {
            line("Started a server on this machine's real GPU.")?;
            server
        }
        failed => {
            if let Some(Err(error)) = failed {
                let error = error.to_string();
                line(format!("This machine has {}.", error.rsplit_once(';').map_or(&*error, |(cause, _)| cause)))?;
            }
            let server = PrivateServer::start(&Gpus { simulate: Some(1), ..Gpus::default() }.arguments())?;
            line("Started a server on the simulator, which runs kernels on the CPU.")?;
            server
        }
    };
    line("Running a CUDA program, with Outboard's libcuda.so.1 in place of NVIDIA's driver.\n")?;
    let (mut program, reports) = (program()?, temporary_folder()?);
    super::run::prepare(&mut program, &[server.address()], &Wanted::default(), None)?;
    let status = program.env(stats::FOLDER_VARIABLE, reports.path()).status()?;
    ensure!(status.success(), "the demo's program failed ({status}); OUTBOARD_LOG=debug shows more");

    let report = stats::Total::of_folder(reports.path()).report;
    line(format!(
        "From start to end, {} took {}: {} sent, {} received.\n\n\
         Next, run a program of your own:  outboard run -- COMMAND\n\
         Or offer a machine's GPUs:        outboard serve --listen 0.0.0.0:{}",
        count(report.calls as usize, "driver call"),
        count(report.round_trips as usize, "round trip"),
        show_bytes(report.sent_bytes),
        show_bytes(report.received_bytes),
        outboard_server::DEFAULT_PORT
    ))?;
    Ok(ExitCode::SUCCESS)
}
