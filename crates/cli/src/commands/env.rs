//! `outboard env`. It chooses GPUs as `run` does, so that all programs of one shell see the same ones.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use outboard_base::text::shell_quoted;
use outboard_pool::choose::visible::Numbers;
use outboard_pool::{members, servers};

use crate::launch::GpuOptions;
use crate::output;
use crate::target::Target;

/// The arguments of `outboard env`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    wanted: GpuOptions,
}

/// Prints the variables that `run` would give a program, as commands for a shell.
pub fn run(Args { target, wanted }: Args) -> Result<ExitCode> {
    let pool = target.servers()?;
    // This command is never run. It only collects the variables.
    let mut shell = Command::new("sh");
    wanted.prepare(&mut shell, &pool, Numbers::Positions, None)?;
    // A shell that finds the pool in files needs no token in its environment, and its commands keep the whole pool.
    let is_in_environment = std::env::var_os(servers::VARIABLE).is_some_and(|value| !value.is_empty());
    let is_in_files =
        !is_in_environment && servers::find().is_ok_and(|found| found == pool || members::with_members(found) == pool);
    let mut lines = Vec::new();
    for (name, value) in shell.get_envs() {
        if is_in_files && name == servers::VARIABLE {
            continue;
        }
        let text = value.unwrap_or_default().to_str().with_context(|| format!("{} is not UTF-8", name.display()))?;
        lines.push(format!("export {}={}", name.display(), shell_quoted(text)));
    }
    output::line(lines.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
