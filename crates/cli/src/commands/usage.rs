//! `outboard usage`. It prints each tenant's GPU time and memory by day, or their totals, as a table, as CSV or as
//! JSON.

mod totals;

use std::process::ExitCode;

use anyhow::Result;
use outboard_base::text::printable;
use outboard_base::units::show_bytes;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::history::{GetUsage, GetUsagePage, PageStart, UsageReport, UsageRow};
use outboard_spreadsheet::csv_line;
use serde::Serialize;

use self::totals::{Grouping, clock};
use crate::output;
use crate::target::{Target, ask_all};

const CSV_HEAD: &str =
    "day,tenant,server,gpu_seconds,held_seconds,waiting_seconds,memory_gib_seconds,peak_memory_bytes";

/// The arguments of `outboard usage`.
#[derive(clap::Args)]
pub struct Args {
    /// The first day, in UTC [default: so that 30 days are shown]
    #[arg(long, value_name = "YYYY-MM-DD")]
    from: Option<String>,
    /// The last day [default: today]
    #[arg(long, value_name = "YYYY-MM-DD")]
    to: Option<String>,
    /// Print totals for the whole period
    #[arg(long, value_name = "WHAT")]
    by: Option<Grouping>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

/// One tenant's usage of one server on one day.
#[derive(Serialize)]
struct Row<'a> {
    server: String,
    #[serde(flatten)]
    usage: &'a UsageRow,
}

/// Asks for one page after another, and joins them.
fn whole_report(server: &mut Connection, days: &GetUsage, by_gpu: bool) -> Result<UsageReport, ControlError> {
    let mut whole = UsageReport::default();
    let mut start = Some(PageStart::default());
    while start.is_some() {
        let page = server.ask(&GetUsagePage { days: days.clone(), start, by_gpu })?;
        whole.usage.extend(page.usage);
        for problem in page.problems {
            if !whole.problems.contains(&problem) {
                whole.problems.push(problem);
            }
        }
        start = page.next;
    }
    Ok(whole)
}

/// Prints the usage of every server. The command fails if any figures are missing.
pub fn run(args: Args) -> Result<ExitCode> {
    let days = GetUsage { from: args.from, to: args.to };
    let answers = ask_all(args.target.servers()?, |server| whole_report(server, &days, args.by == Some(Grouping::Gpu)));
    let mut rows = Vec::new();
    let mut problems = Vec::new();
    for (server, report) in &answers.answered {
        rows.extend(report.usage.iter().map(|usage| Row { server: server.to_string(), usage }));
        problems.extend(report.problems.iter().map(|problem| printable(&format!("{server}: {problem}"))));
    }
    rows.sort_by_key(|row| (&row.usage.day, &row.usage.tenant));

    if let Some(grouping) = args.by {
        let totals = totals::add_up(grouping, rows.iter().map(|row| (row.server.as_str(), row.usage)));
        if args.json {
            output::json(
                &serde_json::json!({ "totals": totals, "problems": problems, "unreachable": answers.unreachable }),
            )?;
        } else if args.csv {
            totals::print_csv(grouping, &totals)?;
        } else if !answers.answered.is_empty() {
            totals::print_table(grouping, &totals)?;
        }
    } else if args.json {
        output::json(&serde_json::json!({ "usage": rows, "problems": problems, "unreachable": answers.unreachable }))?;
    } else if args.csv {
        output::line(CSV_HEAD)?;
        for Row { server, usage: UsageRow { day, tenant, amounts, .. } } in &rows {
            let names = csv_line([day, tenant, server].map(|text| printable(text)));
            let figures =
                [amounts.gpu_seconds, amounts.held_seconds, amounts.waiting_seconds, amounts.memory_gib_seconds];
            let figures = figures.map(|figure| format!("{figure:.3}")).join(",");
            output::line(format!("{names},{figures},{}", amounts.peak_memory_bytes))?;
        }
    } else if !answers.answered.is_empty() {
        let cells = rows.into_iter().map(|Row { server, usage: UsageRow { day, tenant, amounts, .. } }| {
            let [ran, held, waited] = [amounts.gpu_seconds, amounts.held_seconds, amounts.waiting_seconds].map(clock);
            let memory = format!("{:.2}", amounts.memory_gib_seconds / 3600.0);
            let peak = show_bytes(amounts.peak_memory_bytes);
            [day.clone(), tenant.clone(), server, ran, held, waited, memory, peak]
        });
        output::table(["DAY", "TENANT", "SERVER", "GPU TIME", "HELD", "WAITED", "GIB-HOURS", "PEAK MEMORY"], cells)?;
    }
    for problem in &problems {
        output::note(problem);
    }
    let status = answers.conclude();
    // People add these figures up, so a report with a hole in it must not pass for a whole one.
    Ok(if problems.is_empty() && answers.unreachable.is_empty() { status } else { ExitCode::FAILURE })
}
