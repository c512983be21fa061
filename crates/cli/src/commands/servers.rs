//! `outboard servers`.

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

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Default, Serialize)]
struct Row {
    server: String,
    /// "up", "draining" or "unreachable".
    state: &'static str,
    release: Option<String>,
    tenant: Option<String>,
    operator: Option<bool>,
    gpus: Option<usize>,
    round_trip_ms: Option<f64>,
    /// The `ssh://` address that it was joined by.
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
        state: if list.draining { "draining" } else { "up" },
        release: Some(welcome.version.release),
        tenant: Some(welcome.tenant),
        operator: Some(welcome.operator),
        gpus: Some(list.gpus.len()),
        round_trip_ms: Some(round_trip.as_secs_f64() * 1e3),
        instance: welcome.instance,
        ..Row::default()
    })
}

pub fn run(args: Args) -> Result<ExitCode> {
    let saved = Saved::load().unwrap_or_default();
    let mut rows = at_once(&args.target.pool()?, |address| {
        let unreachable =
            |error: ControlError| Row { state: "unreachable", error: Some(error.to_string()), ..Row::default() };
        let server = address.to_string();
        let origin = saved.servers.iter().find(|entry| entry.is_called(&server)).and_then(|entry| entry.origin.clone());
        Row { server, origin, ..ask(address).unwrap_or_else(unreachable) }
    });
    for at in 1..rows.len() {
        let first = rows[..at].iter().find(|row| row.instance.is_some() && row.instance == rows[at].instance);
        rows[at].same_as = first.map(|row| row.server.clone());
    }
    if args.json {
        output::json(&serde_json::json!({ "servers": rows }))?;
    } else if rows.is_empty() {
        output::line("Your pool is empty. Add a server with `outboard join ADDRESS`.")?;
    } else {
        let cells = rows.into_iter().map(|row| {
            let round_trip = row.round_trip_ms.map(|ms| output::milliseconds(Duration::from_secs_f64(ms / 1e3)));
            let gpus = row.gpus.map(|count| count.to_string());
            let [gpus, tenant, release, round_trip] =
                [gpus, row.tenant, row.release, round_trip].map(|it| it.unwrap_or("-".into()));
            [
                row.server,
                row.state.into(),
                gpus,
                tenant,
                release,
                round_trip,
                row.error
                    .or(row.same_as.map(|first| format!("the same server as {first}")))
                    .or(row.origin)
                    .unwrap_or_default(),
            ]
        });
        output::table(["SERVER", "STATE", "GPUS", "TENANT", "RELEASE", "ROUND TRIP", "NOTE"], cells)?;
    }
    Ok(ExitCode::SUCCESS)
}
