//! `outboard drain`. A draining server lets its programs finish, and takes no new ones.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use outboard_base::units::parse_duration;
use outboard_pool::Connection;
use outboard_protocol::control::moves::DescribeMove;
use outboard_protocol::control::{Drain, ListGpus, ListSessions};

use crate::moving::{self, Wish};
use crate::output;
use crate::target::{self, Target};

/// How long `--deadline` waits between two attempts to move a session.
const RETRY_EVERY: Duration = Duration::from_secs(5);

/// The arguments of `outboard drain`.
#[derive(clap::Args)]
#[command(mut_arg("server", target::instead_of_local))]
pub struct Args {
    /// Return only when the last program has finished
    #[arg(long)]
    wait: bool,
    /// Take new programs again
    #[arg(long, conflicts_with = "wait")]
    cancel: bool,
    /// Move the running programs to the other servers of the pool
    #[arg(long = "move", conflicts_with = "cancel")]
    moves: bool,
    /// Move them to this server: an address, or a saved server's HOST[:PORT]
    #[arg(long, value_name = "HOST:PORT", requires = "moves")]
    to: Vec<String>,
    /// Keep trying for this long, and then park the programs that could not move
    #[arg(long, value_name = "TIME", requires = "moves", value_parser = parse_duration)]
    deadline: Option<Duration>,
    #[command(flatten)]
    target: Target,
}

/// Starts or cancels the draining of each named server.
pub fn run(Args { wait, cancel, moves, to, deadline, target }: Args) -> Result<ExitCode> {
    let deadline = deadline.and_then(|time| Instant::now().checked_add(time));
    let mut others = if moves { Target::default().pool()? } else { Vec::new() };
    if !to.is_empty() {
        others = to.iter().map(|name| moving::resolve(&others, name)).collect::<Result<_>>()?;
    }
    let mut connections = Vec::new();
    for server in target.named_or_local()? {
        let mut connection = Connection::open(&server)?;
        let drained = connection.ask(&Drain { cancel })?;
        if cancel {
            output::line(format!("{server} takes new programs"))?;
        } else {
            let left = output::count(drained.sessions as usize, "session");
            output::line(format!("{server} is draining, with {left} left"))?;
        }
        connections.push(connection);
    }
    let mut status = ExitCode::SUCCESS;
    if moves {
        let wish = Wish { servers: others, gpus: Vec::new(), may_stay_on_server: false };
        for connection in &mut connections {
            if !move_all(connection, &wish, deadline)? {
                status = ExitCode::FAILURE;
            }
        }
    }
    if wait {
        for connection in &mut connections {
            wait_until_idle(connection)?;
        }
    }
    Ok(status)
}

/// Moves a server's sessions away, and parks those that are left at the deadline. Returns whether none is on a card.
fn move_all(server: &mut Connection, wish: &Wish, deadline: Option<Instant>) -> Result<bool> {
    let mut refusals = BTreeMap::new();
    loop {
        let mut left = Vec::new();
        for session in server.ask(&ListSessions {})?.sessions.into_iter().filter(|it| it.state != "ending") {
            // A session that is not found has ended meanwhile, or has moved with an earlier one.
            let Ok(group) = server.ask(&DescribeMove { session: session.id.clone() }) else { continue };
            let Err(error) = moving::move_group(server, group, wish) else { continue };
            let refusal = format!("{error:#}");
            if refusals.insert(session.id.clone(), refusal.clone()).as_ref() != Some(&refusal) {
                output::note(refusal);
            }
            left.push(session.id);
        }
        let Some(deadline) = deadline.filter(|_| !left.is_empty()) else { return Ok(left.is_empty()) };
        let time_left = deadline.saturating_duration_since(Instant::now());
        if time_left.is_zero() {
            let failures = left.iter().filter_map(|id| moving::park(server, id).err());
            return Ok(failures.inspect(|error| output::note(format!("{error:#}"))).count() == 0);
        }
        std::thread::sleep(time_left.min(RETRY_EVERY));
    }
}

fn wait_until_idle(connection: &mut Connection) -> Result<()> {
    while !connection.ask(&ListSessions {})?.sessions.is_empty() {
        let is_draining = connection.ask(&ListGpus {})?.draining;
        ensure!(is_draining, "someone cancelled the draining of {}", connection.address());
        std::thread::sleep(Duration::from_millis(250));
    }
    output::line(format!("{} is idle", connection.address()))
}
