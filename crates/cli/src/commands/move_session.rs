//! `outboard move`.

use std::process::ExitCode;

use anyhow::Result;

use crate::moving::{self, Wish};
use crate::target::Target;

/// The arguments of `outboard move`.
#[derive(clap::Args)]
pub struct Args {
    /// As `outboard ps` shows it
    #[arg(value_name = "SESSION")]
    session: String,
    /// The server to move to: an address, or the HOST:PORT of a server of the pool [default: any of the pool]
    #[arg(long, value_name = "HOST:PORT")]
    to: Option<String>,
    /// The GPU to move to, on the session's own server unless --to is given. Name one for each GPU of the session
    #[arg(long, value_name = "INDEX", value_delimiter = ',')]
    gpu: Vec<u32>,
    #[command(flatten)]
    target: Target,
}

/// Moves the session.
pub fn run(Args { session, to, gpu: gpus, target }: Args) -> Result<ExitCode> {
    let pool = target.servers()?;
    let (mut source, group) = moving::find(&pool, &session)?;
    let servers = match to {
        Some(to) => vec![moving::resolve(&pool, &to)?],
        None if gpus.is_empty() => pool,
        None => vec![source.address().clone()],
    };
    moving::move_group(&mut source, group, &Wish { servers, gpus, may_stay_on_server: true })?;
    Ok(ExitCode::SUCCESS)
}
