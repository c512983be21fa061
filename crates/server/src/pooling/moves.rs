//! The moves that a server makes itself. Each is an `outboard move`, so it is checked as a user's would be.

use std::process::Stdio;

use outboard_base::text::printable;
use outboard_link::Address;
use outboard_pool::servers;

use crate::shared::Shared;

/// Moves a session that is on one of `servers`, whose addresses give the right to do so. `to` and `gpus` are as
/// `outboard move` takes them. Returns what that command has said, whether it succeeded or failed.
pub fn move_session(
    shared: &Shared,
    servers: &[Address],
    session: &str,
    to: Option<&Address>,
    gpus: &[u32],
) -> Result<String, String> {
    let mut command = (shared.mover)();
    command.args(to.map(|target| format!("--to={target}"))).args(gpus.iter().map(|gpu| format!("--gpu={gpu}")));
    // Other users of this machine can read a command line, and cannot read the environment.
    command.env(servers::VARIABLE, Vec::from_iter(servers.iter().map(Address::with_token)).join(","));
    match command.args(["--", session]).stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => Ok(last_line(&output.stdout)),
        Ok(output) => Err(last_line(&output.stderr)),
        Err(error) => Err(format!("cannot run `outboard move`: {error}")),
    }
}

fn last_line(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(output);
    printable(text.lines().last().unwrap_or_default().trim_start_matches("outboard: "))
}
