//! Which servers a command talks to, and asking them all at once.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use outboard_base::folders;
use outboard_base::threads::at_once;
use outboard_link::Address;
use outboard_pool::queueing::QueueError;
use outboard_pool::{Connection, ControlError, members, servers};
use outboard_protocol::control::{Ping, Reason, Request};
use outboard_server::state_dir::StateDir;

/// The options that say which servers a command talks to.
#[derive(clap::Args, Default)]
pub struct Target {
    /// Use this server and not the saved pool: an address, or a saved server's HOST[:PORT] [env: OUTBOARD_SERVER]
    #[arg(long, value_name = "ADDRESS")]
    server: Vec<String>,
    /// Use the server on this machine that keeps its state here
    #[arg(long, value_name = "DIR", conflicts_with = "server")]
    state_dir: Option<PathBuf>,
}

/// Rewords `--server` for a command that uses [`Target::named_or_local`], and so reads no pool and no variable.
pub fn instead_of_local(server: clap::Arg) -> clap::Arg {
    server.help("Use this server and not the one on this machine: an address, or a saved server's HOST[:PORT]")
}

/// The state folder of a server on this machine.
#[derive(clap::Args)]
pub struct Local {
    /// Where the server keeps its key, tokens and socket [default: ~/.local/state/outboard] [env: OUTBOARD_STATE_DIR]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl Local {
    /// Returns the folder that was named, or else the default one.
    pub fn state_dir(&self) -> Result<StateDir> {
        Ok(StateDir::new(&self.state_dir.clone().map_or_else(folders::state, Ok)?))
    }
}

/// A server that could not be asked, as `--json` shows it.
#[derive(serde::Serialize)]
pub struct Unreachable {
    /// The server's address, without its token.
    pub server: String,
    /// Why the server gave no answer.
    pub error: String,
}

impl Unreachable {
    fn new(server: &Address, error: &ControlError) -> Unreachable {
        Unreachable { server: server.to_string(), error: error.to_string() }
    }
}

/// What the servers of a pool have answered.
pub struct Answers<T> {
    /// The servers that answered, each with its answer.
    pub answered: Vec<(Address, T)>,
    /// The servers that did not.
    pub unreachable: Vec<Unreachable>,
}

impl<T> Answers<T> {
    /// Warns of each server that did not answer, and returns the command's exit status: a failure if none did.
    pub fn conclude(&self) -> ExitCode {
        for server in &self.unreachable {
            crate::output::note(&server.error);
        }
        if self.answered.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
    }
}

impl Target {
    /// Returns whether the options stand for all servers of a pool, as a whole address does. A state folder, a socket
    /// and a `HOST:PORT` stand for one server.
    pub fn means_whole_pool(&self) -> bool {
        let mut items = self.server.iter().flat_map(|list| servers::split_list(list));
        self.state_dir.is_none() && items.all(|item| matches!(servers::parse(item), Ok(Address::Tls { .. })))
    }

    /// Returns the pool, which may be empty, and opens the tunnels that lead to its servers.
    pub fn pool(&self) -> Result<Vec<Address>> {
        let named = self.named()?;
        Ok(if self.means_whole_pool() { members::with_members(named) } else { named })
    }

    /// Returns the servers that the user has named or saved, and opens the tunnels that lead to them.
    fn named(&self) -> Result<Vec<Address>> {
        let pool = match &self.state_dir {
            Some(folder) => vec![servers::in_state_dir(folder)],
            None if self.server.is_empty() => servers::find()?,
            None => servers::parse_list(&self.server.join(","), "--server")?,
        };
        if pool.is_empty() && !self.server.is_empty() {
            bail!("--server is empty; give an address");
        }
        crate::ssh::open_tunnels(&pool);
        Ok(pool)
    }

    /// As [`Target::pool`], but an empty pool is an error.
    pub fn servers(&self) -> Result<Vec<Address>> {
        let pool = self.pool()?;
        if pool.is_empty() {
            bail!("your pool is empty; add a server with `outboard join ADDRESS`, or start one with `outboard serve`");
        }
        Ok(pool)
    }

    /// Returns the servers that were named, or else the one on this machine, and never the saved pool. It is for
    /// commands that change a server.
    pub fn named_or_local(&self) -> Result<Vec<Address>> {
        if self.server.is_empty() && self.state_dir.is_none() {
            return Ok(vec![servers::in_state_dir(&folders::state()?)]);
        }
        self.named()
    }
}

/// Asks all `servers` at once. A server that is listed under several addresses is asked once, under the first.
pub fn ask_all<T: Send>(
    servers: Vec<Address>,
    ask: impl Fn(&mut Connection) -> Result<T, ControlError> + Sync,
) -> Answers<T> {
    let mut answers = Answers { answered: Vec::new(), unreachable: Vec::new() };
    let mut connections: Vec<Connection> = Vec::new();
    for (server, greeted) in servers.iter().zip(at_once(&servers, greet)) {
        match greeted {
            Ok(connection) if connections.iter().any(|known| known.is_to_same_server(&connection)) => {
                log::debug!("{server} is a server that is listed already");
            }
            Ok(connection) => connections.push(connection),
            Err(error) => answers.unreachable.push(Unreachable::new(server, &error)),
        }
    }
    // Each thread has one connection to itself, which the lock shows the compiler.
    let connections: Vec<_> = connections.into_iter().map(Mutex::new).collect();
    let results = at_once(&connections, |connection| {
        let mut connection = connection.lock().unwrap_or_else(PoisonError::into_inner);
        (connection.address().clone(), ask(&mut connection))
    });
    for (server, result) in results {
        match result {
            Ok(answer) => answers.answered.push((server, answer)),
            Err(error) => answers.unreachable.push(Unreachable::new(&server, &error)),
        }
    }
    answers
}

/// Asks the heads among `servers` what only a head knows. It is an error if none answers.
pub fn ask_heads<R: Request<Reply: Send> + Sync>(servers: Vec<Address>, request: &R) -> Result<Answers<R::Reply>> {
    let ask = |server: &Address| {
        let mut connection = Connection::open(server)?;
        let reply = connection.ask(request)?;
        Ok::<_, ControlError>((connection, reply))
    };
    let mut answers = Answers { answered: Vec::new(), unreachable: Vec::new() };
    let mut heads: Vec<Connection> = Vec::new();
    let mut failures = Vec::new();
    for (server, result) in servers.iter().zip(at_once(&servers, ask)) {
        match result {
            Ok((connection, _)) if heads.iter().any(|known| known.is_to_same_server(&connection)) => {}
            Ok((connection, reply)) => {
                heads.push(connection);
                answers.answered.push((server.clone(), reply));
            }
            Err(error) => {
                if error.reason() != Some(Reason::NotHead) {
                    answers.unreachable.push(Unreachable::new(server, &error));
                }
                failures.push(error);
            }
        }
    }
    if heads.is_empty() { Err(QueueError::no_head(failures).into()) } else { Ok(answers) }
}

/// Returns a connection whose server has taken the token, and has said who it is.
pub fn greet(server: &Address) -> Result<Connection, ControlError> {
    let mut connection = Connection::open(server)?;
    connection.ask(&Ping {})?;
    Ok(connection)
}

/// Returns the shortest of a few round trips.
pub fn round_trip(connection: &mut Connection) -> Result<Duration, ControlError> {
    let mut shortest = Duration::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        connection.ask(&Ping {})?;
        shortest = shortest.min(start.elapsed());
    }
    Ok(shortest)
}
