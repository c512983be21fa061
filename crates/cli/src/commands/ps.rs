//! `outboard ps`.

use std::process::ExitCode;

use anyhow::Result;
use outboard_base::units::{show_bytes, show_seconds};
use outboard_protocol::control::{ListSessions, SessionInfo};
use serde::Serialize;

use crate::output;
use crate::target::{Target, ask_all};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Serialize)]
struct Row<'a> {
    server: String,
    #[serde(flatten)]
    session: &'a SessionInfo,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let answers = ask_all(args.target.servers()?, |server| server.ask(&ListSessions {}));
    let rows = answers
        .answered
        .iter()
        .flat_map(|(server, list)| list.sessions.iter().map(|session| Row { server: server.to_string(), session }));
    if args.json {
        output::json(&serde_json::json!({ "sessions": rows.collect::<Vec<_>>(), "unreachable": answers.unreachable }))?;
    } else if !answers.answered.is_empty() {
        let cells = rows.map(|Row { server, session }| {
            let SessionInfo { id, tenant, process, state, gpus, .. } = session.clone();
            let indices = gpus.iter().map(|gpu| gpu.index.to_string()).collect::<Vec<_>>().join(",");
            let memory = show_bytes(gpus.iter().map(|gpu| gpu.used_bytes.saturating_sub(gpu.swapped_bytes)).sum());
            let swapped = show_bytes(gpus.iter().map(|gpu| gpu.swapped_bytes).sum());
            let (age, origin) = (show_seconds(session.age_seconds), format!("{}:{}", process.host, process.pid));
            [id, server, indices, tenant, state, memory, swapped, age, origin, process.command]
        });
        output::table(
            ["SESSION", "SERVER", "GPUS", "TENANT", "STATE", "MEMORY", "SWAPPED", "AGE", "HOST:PID", "COMMAND"],
            cells,
        )?;
    }
    Ok(answers.conclude())
}
