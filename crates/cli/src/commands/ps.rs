//! `outboard ps`. A tenant sees its own sessions, and an operator sees all.

use std::process::ExitCode;

use anyhow::Result;
use outboard_base::units::{show_bytes, show_seconds};
use outboard_protocol::control::{ListSessions, SessionInfo};
use serde::Serialize;

use crate::output;
use crate::target::{Target, ask_all};

/// The arguments of `outboard ps`.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// One session, as `--json` shows it.
#[derive(Serialize)]
struct Row<'a> {
    server: String,
    #[serde(flatten)]
    session: &'a SessionInfo,
}

/// Prints the sessions of every server.
pub fn run(args: Args) -> Result<ExitCode> {
    let answers = ask_all(args.target.servers()?, |server| server.ask(&ListSessions {}));
    let mut rows = Vec::new();
    for (server, list) in &answers.answered {
        rows.extend(list.sessions.iter().map(|session| Row { server: server.to_string(), session }));
    }
    if args.json {
        output::json(&serde_json::json!({ "sessions": rows, "unreachable": answers.unreachable }))?;
    } else if !answers.answered.is_empty() {
        let heads = [
            "SESSION", "SERVER", "GPUS", "TENANT", "STATE", "MEMORY", "SWAPPED", "AGE", "CLIENT", "HOST:PID", "COMMAND",
        ];
        output::table(heads, rows.into_iter().map(cells))?;
    }
    Ok(answers.conclude())
}

fn cells(Row { server, session }: Row) -> [String; 11] {
    let SessionInfo { id, tenant, process, state, gpus, age_seconds, connected, .. } = session.clone();
    let indices = gpus.iter().map(|gpu| gpu.index.to_string()).collect::<Vec<_>>().join(",");
    let memory = show_bytes(gpus.iter().map(|gpu| gpu.used_bytes.saturating_sub(gpu.swapped_bytes)).sum());
    let swapped = show_bytes(gpus.iter().map(|gpu| gpu.swapped_bytes).sum());
    let client = if connected { "connected" } else { "away" }.into();
    let origin = format!("{}:{}", process.host, process.pid);
    [id, server, indices, tenant, state, memory, swapped, show_seconds(age_seconds), client, origin, process.command]
}
