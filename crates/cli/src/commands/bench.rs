//! `outboard bench`. It runs a CUDA program that measures one GPU of the pool, and explains the figures.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::bench_program::Figures;
use crate::background::this_program;
use crate::launch;
use crate::output::{json, line, milliseconds, table};
use crate::target::Target;

/// The arguments of `outboard bench`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Measures the link to one GPU, and prints the figures.
pub fn run(args: Args) -> Result<ExitCode> {
    let mut program = this_program()?;
    program.arg("bench-program").stderr(std::process::Stdio::inherit());
    launch::prepare_own_program(&mut program, &args.target.servers()?)?;
    let ended = program.output()?;
    ensure!(ended.status.success(), "the measurement failed ({}); `outboard doctor` checks each part", ended.status);
    let figures: Figures = serde_json::from_slice(&ended.stdout).context("the measurement gave no figures")?;
    if args.json {
        json(&figures)?;
    } else {
        explain(&figures)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints the figures, and what they mean for three kinds of work.
fn explain(figures: &Figures) -> Result<()> {
    let rate = |bytes_per_second: f64| format!("{:.1} MB/s", bytes_per_second / 1e6);
    let rows = [
        ("GPU", figures.gpu.clone()),
        ("round trip", milliseconds(Duration::from_secs_f64(figures.round_trip_seconds))),
        ("launch", format!("{:.2} µs for the calling thread", figures.launch_seconds * 1e6)),
        ("upload", rate(figures.upload_bytes_per_second)),
        ("download", rate(figures.download_bytes_per_second)),
    ];
    table(["MEASURED", "VALUE"], rows.map(|(name, value)| [name.into(), value]))?;
    // A step's upload overlaps the step before it, unless it is the longer of the two.
    let step_seconds = 0.1;
    let batch_bytes = 10e6;
    let remote_step_seconds =
        (batch_bytes / figures.upload_bytes_per_second).max(step_seconds) + figures.round_trip_seconds;
    line(format!(
        "\nTraining: a step of 100 ms that uploads 10 MB and reads its loss keeps about {:.0}% of its speed.\n\
         Generation: each token waits about twice, which allows at most {:.0} tokens a second for each sequence.\n\
         Loading: 1 GB of weights takes about {:.1} s the first time.",
        100.0 * step_seconds / remote_step_seconds,
        0.5 / figures.round_trip_seconds,
        1e9 / figures.upload_bytes_per_second,
    ))
}
