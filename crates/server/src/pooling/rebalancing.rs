//! Carries out the moves that rebalancing asks for, one at a time. Each is an `outboard move` of the head's own.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::time::Duration;

use outboard_base::text::printable;
use outboard_link::Address;
use outboard_pool::servers;
use outboard_queue::{Move, ServerId};

use super::as_head::address_of_member;
use crate::config::Launcher;
use crate::head::{Head, OWN_ID};
use crate::shared::Shared;

/// Looks for a move at each `interval`, for as long as the process runs.
pub(super) fn run(shared: &Shared, mover: &Launcher, interval: Duration) {
    loop {
        std::thread::sleep(interval);
        let Some((planned, source, target)) = next_move(shared) else { continue };
        let Move { session, from: (_, from_gpu), to: (_, to_gpu), contended } = &planned;
        log::info!(
            "moving session {session} from GPU {from_gpu} of {source} to GPU {to_gpu} of {target}, which is idle, as it \
             has taken turns with another program for {} s",
            contended.as_secs()
        );
        match command(shared, mover, &planned, &source, &target).output() {
            Ok(output) if output.status.success() => log::info!("{}", last_line(&output.stdout)),
            Ok(output) => log::info!("session {session} stays: {}", last_line(&output.stderr)),
            Err(error) => log::warn!("session {session} stays: cannot run `outboard move`: {error}"),
        }
    }
}

/// Returns the next move, with the addresses of its source and its target.
fn next_move(shared: &Shared) -> Option<(Move, Address, Address)> {
    let own = shared.own_peer().ok()?;
    let Head { members, dispatcher } = &mut *shared.head.lock();
    let mut endpoints = BTreeMap::from([(OWN_ID, own.endpoint.as_str())]);
    endpoints.extend(members.iter().map(|member| (member.record.id, member.record.peer.endpoint.as_str())));
    let planned = dispatcher.next_move(&endpoints)?;
    let address = |server: ServerId| {
        if server == OWN_ID {
            return address_of_member(shared, &own, "").ok();
        }
        let record = &members.get(server)?.record;
        address_of_member(shared, &record.peer, &record.secret_sha256).ok()
    };
    let (source, target) = (address(planned.from.0)?, address(planned.to.0)?);
    Some((planned, source, target))
}

fn command(shared: &Shared, mover: &Launcher, planned: &Move, source: &Address, target: &Address) -> Command {
    let mut command = mover();
    command.stdin(Stdio::null()).arg(format!("--gpu={}", planned.to.1));
    // What a server advertises need not lead to it from its own machine.
    let source = if planned.from.0 == OWN_ID { servers::in_state_dir(shared.state_dir.path()) } else { source.clone() };
    let mut addresses = vec![source.with_token()];
    if planned.from.0 != planned.to.0 {
        addresses.push(target.with_token());
        command.arg(format!("--to={target}"));
    }
    // Other users of this machine can read a command line, and cannot read the environment.
    command.env(servers::VARIABLE, addresses.join(",")).args(["--", &planned.session]);
    command
}

fn last_line(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(output);
    printable(text.lines().last().unwrap_or_default().trim_start_matches("outboard: "))
}
