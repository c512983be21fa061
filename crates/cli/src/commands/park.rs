//! `outboard park`.

use std::process::ExitCode;

use anyhow::Result;

use crate::moving;
use crate::target::Target;

/// The arguments of `outboard park`.
#[derive(clap::Args)]
pub struct Args {
    /// As `outboard ps` shows it
    #[arg(required = true, value_name = "SESSION")]
    sessions: Vec<String>,
    #[command(flatten)]
    target: Target,
}

/// Parks the named sessions. The command fails if any could not be parked.
pub fn run(args: Args) -> Result<ExitCode> {
    let pool = args.target.servers()?;
    let mut status = ExitCode::SUCCESS;
    for session in &args.sessions {
        let found = moving::find(&pool, session);
        if let Err(error) =
            found.and_then(|(mut server, group)| moving::park(&mut server, &group.members[0].session.id))
        {
            crate::output::note(format!("{error:#}"));
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
