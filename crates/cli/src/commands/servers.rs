//! `outboard servers`. It lists every server of the pool, also those that do not answer.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use outboard_base::threads::at_once;
use outboard_link::Address;
use outboard_pool::servers::Saved;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::ListGpus;
use serde::Serialize;

use crate::output;
use crate::target::{Target, round_trip};

/// The arguments of `outboard servers`.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// Whether a server takes programs.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(into = "&str")]
enum State {
    Up,
    Draining,
    #[default]
    Unreachable,
}

impl From<State> for &str {
    fn from(state: State) -> Self {
        match state {
            State::Up => "up",
            State::Draining => "draining",
            State::Unreachable => "unreachable",
        }
    }
}

/// One server, as `--json` shows it.
#[derive(Default, Serialize)]
struct Row {
    server: String,
    state: State,
    release: Option<String>,
    tenant: Option<String>,
    operator: Option<bool>,
    gpus: Option<usize>,
    round_trip_ms: Option<f64>,
    /// The `ssh://` address by which the server was joined.
    origin: Option<String>,
    error: Option<String>,
    /// The earlier row that is the same server under another address.
    same_as: Option<String>,
    #[serde(skip)]
    instance: Option<[u8; 16]>,
}

fn ask(address: &Address) -> Result<Row, ControlError> {
    let mut connection = Connection::open(address)?;
    let list = connection.ask(&ListGpus {})?;
    let round_trip = round_trip(&mut connection)?;
    let welcome = connection.welcome().cloned().unwrap_or_default();
    Ok(Row {
        state: if list.draining { State::Draining } else { State::Up },
        release: Some(welcome.version.release),
        tenant: Some(welcome.tenant),
        operator: Some(welcome.operator),
        gpus: Some(list.gpus.len()),
        round_trip_ms: Some(round_trip.as_secs_f64() * 1e3),
        instance: welcome.instance,
        ..Row::default()
    })
}

/// Prints the pool's servers.
pub fn run(args: Args) -> Result<ExitCode> {
    let saved = Saved::load().unwrap_or_default();
    let mut rows = at_once(&args.target.pool()?, |address| {
        let row = match ask(address) {
            Ok(row) => row,
            Err(error) => Row { state: State::Unreachable, error: Some(error.to_string()), ..Row::default() },
        };
        let server = address.to_string();
        let origin = saved.servers.iter().find(|entry| entry.is_called(&server)).and_then(|entry| entry.origin.clone());
        Row { server, origin, ..row }
    });
    for index in 1..rows.len() {
        let first = rows[..index].iter().find(|row| row.instance.is_some() && row.instance == rows[index].instance);
        rows[index].same_as = first.map(|row| row.server.clone());
    }
    if args.json {
        output::json(&serde_json::json!({ "servers": rows }))?;
    } else if rows.is_empty() {
        output::line("Your pool is empty. Add a server with `outboard join ADDRESS`.")?;
    } else {
        let heads = ["SERVER", "STATE", "GPUS", "TENANT", "RELEASE", "ROUND TRIP", "NOTE"];
        output::table(heads, rows.into_iter().map(cells))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn cells(row: Row) -> [String; 7] {
    let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
    let state: &str = row.state.into();
    let gpus = row.gpus.map(|count| count.to_string());
    let round_trip = row.round_trip_ms.map(|ms| output::milliseconds(Duration::from_secs_f64(ms / 1e3)));
    let same_as = row.same_as.map(|first| format!("the same server as {first}"));
    let note = row.error.or(same_as).or(row.origin).unwrap_or_default();
    [row.server, state.into(), or_dash(gpus), or_dash(row.tenant), or_dash(row.release), or_dash(round_trip), note]
}
