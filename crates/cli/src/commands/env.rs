//! `outboard env`. It chooses GPUs as `run` does, so that all programs of one shell see the same ones.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use outboard_base::text::shell_quoted;
use outboard_pool::choose::visible::Numbers;
use outboard_pool::servers;

use super::run::Wish;
use crate::output;
use crate::target::Target;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    wanted: Wish,
}

pub fn run(Args { target, wanted }: Args) -> Result<ExitCode> {
    let (pool, mut shell) = (target.servers()?, Command::new("sh"));
    wanted.prepare(&mut shell, &pool, Numbers::Places, None)?;
    // A shell that finds the pool in files needs no token in its environment, and its commands keep the whole pool.
    let in_environment = std::env::var_os(servers::VARIABLE).is_some_and(|value| !value.is_empty());
    let known = !in_environment && servers::find().is_ok_and(|found| found == pool);
    let settings = shell.get_envs().filter(|(name, _)| !known || *name != servers::VARIABLE).map(|(name, value)| {
        let text = value.unwrap_or_default().to_str().with_context(|| format!("{} is not UTF-8", name.display()))?;
        Ok(format!("export {}={}", name.display(), shell_quoted(text)))
    });
    output::line(settings.collect::<Result<Vec<_>>>()?.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
