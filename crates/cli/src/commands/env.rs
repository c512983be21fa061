//! `outboard env`. It chooses GPUs as `run` does, so that all programs of one shell see the same ones.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use outboard_pool::choose::{Count, Wanted};
use outboard_pool::servers;

use crate::output;
use crate::target::Target;

#[derive(clap::Args)]
#[command(after_help = "Use it as: eval \"$(outboard env)\"")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// How many GPUs the shell's programs get
    #[arg(long, value_name = "N|all", default_value = "1", env = "OUTBOARD_GPUS")]
    gpus: Count,
    /// Take only GPUs with this in their name, such as H100
    #[arg(long, value_name = "TEXT")]
    model: Option<String>,
}

pub fn run(Args { target, gpus, model }: Args) -> Result<ExitCode> {
    let (pool, mut shell) = (target.servers()?, Command::new("sh"));
    super::run::prepare(&mut shell, &pool, &Wanted { count: gpus, model, ..Wanted::default() }, None)?;
    // Addresses hold tokens, so they are printed only if programs would not find them anyway.
    let known = servers::find().is_ok_and(|found| found == pool);
    let settings = shell.get_envs().filter(|(name, _)| !known || *name != servers::VARIABLE).map(|(name, value)| {
        let text = value.unwrap_or_default().to_str().with_context(|| format!("{} is not UTF-8", name.display()))?;
        Ok(format!("export {}='{}'", name.display(), text.replace('\'', r"'\''")))
    });
    output::line(settings.collect::<Result<Vec<_>>>()?.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
