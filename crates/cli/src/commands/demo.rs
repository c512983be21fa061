//! `outboard demo`. It runs a small CUDA program through a private server, and says what crossed the link.

use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use outboard_base::units::show_bytes;
use outboard_pool::stats::FOLDER_VARIABLE;

use super::serve::OfferedGpus;
use crate::background::{PrivateServer, temporary_folder, this_program};
use crate::output::{count, line};
use crate::{launch, stats};

/// The arguments of `outboard demo`.
#[derive(clap::Args)]
pub struct Args {
    /// Use the simulator even if there is a GPU
    #[arg(long)]
    simulate: bool,
}

/// Returns the command of the CUDA program that the demo runs.
pub fn program() -> Result<Command> {
    let mut command = this_program()?;
    command.arg("demo-program");
    Ok(command)
}

/// Runs the demo.
pub fn run(args: Args) -> Result<ExitCode> {
    let server = if args.simulate { start_on_simulator()? } else { start_on_any_gpu()? };
    line("Running a CUDA program, with Outboard's libcuda.so.1 in place of NVIDIA's driver.\n")?;
    let mut program = program()?;
    let tallies = temporary_folder()?;
    launch::prepare_own_program(&mut program, &[server.address()])?;
    let status = program.env(FOLDER_VARIABLE, tallies.path()).status()?;
    ensure!(status.success(), "the demo's program failed ({status}); OUTBOARD_LOG=debug shows more");

    let report = stats::Total::of_folder(tallies.path()).report;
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

/// Starts a server on this machine's real GPU, or else says why not and starts one on the simulator.
fn start_on_any_gpu() -> Result<PrivateServer> {
    match PrivateServer::start(&[]) {
        Ok(server) => {
            line("Started a server on this machine's real GPU.")?;
            Ok(server)
        }
        Err(error) => {
            let error = error.to_string();
            // The error ends with a remedy, which the demo takes by itself.
            let cause = error.rsplit_once(';').map_or(error.as_str(), |(cause, _)| cause);
            line(format!("This machine has {cause}."))?;
            start_on_simulator()
        }
    }
}

fn start_on_simulator() -> Result<PrivateServer> {
    let server = PrivateServer::start(&OfferedGpus { simulate: Some(1), ..OfferedGpus::default() }.arguments())?;
    line("Started a server on the simulator, which runs kernels on the CPU.")?;
    Ok(server)
}
