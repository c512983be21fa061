//! `outboard env`. It chooses GPUs as `run` does, so that all programs of one shell see the same ones.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use outboard_pool::servers;
use outboard_pool::text::shell_quoted;

use super::run::{Wish, prepare};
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
    prepare(&mut shell, &pool, &wanted.into(), None)?;
    // Addresses hold tokens, so they are printed only if programs would not find them anyway.
    let known = servers::find().is_ok_and(|found| found == pool);
    let settings = shell.get_envs().filter(|(name, _)| !known || *name != servers::VARIABLE).map(|(name, value)| {
        let text = value.unwrap_or_default().to_str().with_context(|| format!("{} is not UTF-8", name.display()))?;
        Ok(format!("export {}={}", name.display(), shell_quoted(text)))
    });
    output::line(settings.collect::<Result<Vec<_>>>()?.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
