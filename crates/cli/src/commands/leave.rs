//! `outboard leave`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use outboard_pool::servers::{self, Saved};
use outboard_pool::stored;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Its HOST:PORT as `outboard servers` shows it, its host, or the address that you joined it by
    server: String,
}

pub fn run(Args { server }: Args) -> Result<ExitCode> {
    let entry = stored::update(&Saved::path()?, |saved: &mut Saved| {
        let mut named: Vec<_> = saved.servers.extract_if(.., |entry| entry.is_called(&server)).collect();
        match (named.pop(), named.len()) {
            (Some(entry), 0) => Ok(entry),
            (Some(_), more) => bail!("{} servers are on that host; add the port", more + 1),
            (None, _) => bail!("your pool has no such server; `outboard servers` lists them"),
        }
    })?;
    super::join::close_tunnel(&entry);
    output::line(format!("Left {}", servers::parse(&entry.address).map_or(server, |address| address.to_string())))?;
    Ok(ExitCode::SUCCESS)
}
