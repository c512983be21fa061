//! `outboard queue`. It lists the jobs that wait for GPUs, and says why each waits.

use std::process::ExitCode;

use anyhow::Result;
use outboard_base::units::{show_bytes, show_seconds};
use outboard_protocol::control::queue::{Demand, ListQueue, WaitingJob};
use serde::Serialize;

use crate::output;
use crate::target::{Target, ask_heads};

/// The arguments of `outboard queue`.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// One waiting job, with the head whose queue it is in.
#[derive(Serialize)]
struct Row<'a> {
    server: String,
    #[serde(flatten)]
    job: &'a WaitingJob,
}

/// Prints the waiting jobs that the user may see.
pub fn run(args: Args) -> Result<ExitCode> {
    let answers = ask_heads(args.target.servers()?, &ListQueue {})?;
    let mut rows = Vec::new();
    let mut waiting = 0;
    for (server, list) in &answers.answered {
        rows.extend(list.jobs.iter().map(|job| Row { server: server.to_string(), job }));
        waiting += list.waiting as usize;
    }
    if args.json {
        output::json(&serde_json::json!({ "jobs": rows, "waiting": waiting, "unreachable": answers.unreachable }))?;
        return Ok(answers.conclude());
    }
    let hidden = waiting.saturating_sub(rows.len());
    let cells = rows.iter().map(|Row { job, .. }| {
        let WaitingJob { place, job: id, tenant, demand, waited_seconds, reason, command } = (*job).clone();
        [place.to_string(), id, tenant, describe(&demand), show_seconds(waited_seconds), reason, command]
    });
    output::table(["PLACE", "JOB", "TENANT", "NEEDS", "WAITED", "WHY", "COMMAND"], cells)?;
    if hidden > 0 {
        output::line(format!("and {} of other tenants", output::count(hidden, "job")))?;
    }
    Ok(answers.conclude())
}

fn describe(demand: &Demand) -> String {
    let mut parts = vec![output::count(demand.gpus as usize, "GPU")];
    parts.extend(demand.model.clone());
    if demand.memory_bytes > 0 {
        parts.push(show_bytes(demand.memory_bytes));
    }
    if demand.exclusive {
        parts.push("exclusive".into());
    }
    parts.join(", ")
}
