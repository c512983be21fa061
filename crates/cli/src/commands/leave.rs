//! `outboard leave`. It also undoes what `join ssh://` made: the tunnel, and the operator's token.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use outboard_base::stored;
use outboard_link::Address;
use outboard_pool::ControlError;
use outboard_pool::servers::{self, Entry, PoolError, Saved};
use outboard_protocol::control::{ListSessions, Reason};
use outboard_server::SessionState;

use crate::target::greet;
use crate::{output, ssh};

/// The session of a program that has just ended takes a moment to close.
const CLOSING_TIME: Duration = Duration::from_secs(3);

/// The arguments of `outboard leave`.
#[derive(clap::Args)]
pub struct Args {
    /// Its HOST:PORT as `outboard servers` shows it, its host, or the address that you joined it by
    server: String,
}

/// Takes a server out of the pool, unless that would end running programs.
pub fn run(Args { server }: Args) -> Result<ExitCode> {
    let named: Vec<Entry> = Saved::load()?.servers.into_iter().filter(|entry| entry.is_called(&server)).collect();
    let entry = match named.as_slice() {
        [entry] => entry,
        [] => bail!("your pool has no such server; `outboard servers` lists them"),
        several => bail!("{} servers are on that host; add the port", several.len()),
    };
    let address = servers::parse(&entry.address).ok();
    let mut ssh_token = entry.ssh_token.as_ref();
    let would_end_programs = entry.tunnel.is_some() || ssh_token.is_some();
    if would_end_programs && let Some(address) = &address {
        match running_programs(address) {
            Ok(0) => {}
            Ok(count) => bail!(
                "leaving {address} would end {} of yours; wait, or end them with `outboard kill`",
                output::count(count, "program")
            ),
            // The token has been revoked already.
            Err(error) if error.reason() == Some(Reason::Token) => ssh_token = None,
            // A server that has stopped has no programs.
            Err(_) => {}
        }
    }
    stored::update(&Saved::path()?, |saved: &mut Saved| {
        saved.servers.retain(|other| other.address != entry.address);
        Ok::<_, PoolError>(())
    })?;
    ssh::close_tunnel_unless_saved(entry);
    output::line(format!("Left {}", address.map_or(server, |address| address.to_string())))?;

    // Revoking comes last, since logging in to a machine that no longer exists takes long to fail.
    let Some(token) = ssh_token else { return Ok(ExitCode::SUCCESS) };
    let name = &token.name;
    let machine = &token.login.destination;
    match ssh::revoke(token) {
        Ok(()) => output::line(outboard_base::text::printable(&format!("Revoked the token of {name}")))?,
        Err(error) => output::note(format!(
            "cannot revoke the token of {name} ({error:#}); if {machine} still exists, use `outboard token revoke` there"
        )),
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns how many sessions the token of `address` has. It gives sessions that are closing a moment to go.
fn running_programs(address: &Address) -> Result<usize, ControlError> {
    let mut connection = greet(address)?;
    let tenant = connection.welcome().map(|welcome| welcome.tenant.clone()).unwrap_or_default();
    let start = Instant::now();
    loop {
        let sessions = connection.ask(&ListSessions {})?.sessions;
        let own = sessions.iter().filter(|session| session.tenant == tenant);
        let count = own.filter(|session| SessionState::from_name(&session.state) != Some(SessionState::Ending)).count();
        if count == 0 || start.elapsed() > CLOSING_TIME {
            return Ok(count);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}
