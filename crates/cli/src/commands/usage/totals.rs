//! The totals of `outboard usage --by`.

use std::collections::BTreeMap;

use anyhow::Result;
use outboard_base::text::printable;
use outboard_protocol::control::history::{Amounts, UsageRow};
use outboard_spreadsheet::csv_line;
use serde::Serialize;

use crate::output;

/// What usage is added up for.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Grouping {
    #[value(alias = "person")]
    Tenant,
    Server,
    Gpu,
}

/// What a total is of. It has only the fields of its grouping.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Subject {
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    server: Option<String>,
    /// Usage whose record does not name the GPU has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu: Option<u32>,
}

/// The figures that can be added up. Peaks cannot, as they come at different times.
#[derive(Clone, Copy, Default, Serialize)]
struct Sums {
    gpu_seconds: f64,
    held_seconds: f64,
    waiting_seconds: f64,
    memory_gib_seconds: f64,
}

/// The usage of one tenant, server or GPU.
#[derive(Serialize)]
pub struct Total {
    #[serde(flatten)]
    subject: Subject,
    #[serde(flatten)]
    sums: Sums,
}

/// Less than one of the server's samples. A remainder below it is an error of rounding.
const NEGLIGIBLE_SECONDS: f64 = 0.01;

impl Sums {
    fn add(&mut self, amounts: &Amounts, factor: f64) {
        self.gpu_seconds += factor * amounts.gpu_seconds;
        self.held_seconds += factor * amounts.held_seconds;
        self.waiting_seconds += factor * amounts.waiting_seconds;
        self.memory_gib_seconds += factor * amounts.memory_gib_seconds;
    }

    fn figures(self) -> [f64; 4] {
        [self.gpu_seconds, self.held_seconds, self.waiting_seconds, self.memory_gib_seconds].map(|it| it.max(0.0))
    }
}

/// Adds up `rows`, each of which comes with its server.
pub fn add_up<'a>(grouping: Grouping, rows: impl Iterator<Item = (&'a str, &'a UsageRow)>) -> Vec<Total> {
    let mut totals = BTreeMap::<Subject, Sums>::new();
    for (server, row) in rows {
        let whole = match grouping {
            Grouping::Tenant => Subject { tenant: Some(row.tenant.clone()), ..Subject::default() },
            Grouping::Server | Grouping::Gpu => Subject { server: Some(server.into()), ..Subject::default() },
        };
        totals.entry(whole.clone()).or_default().add(&row.amounts, 1.0);
        for (gpu, part) in row.gpus.iter().filter(|_| grouping == Grouping::Gpu) {
            totals.entry(whole.clone()).or_default().add(part, -1.0);
            totals.entry(Subject { gpu: gpu.parse().ok(), ..whole.clone() }).or_default().add(part, 1.0);
        }
    }
    if grouping == Grouping::Gpu {
        totals.retain(|subject, sums| subject.gpu.is_some() || sums.held_seconds > NEGLIGIBLE_SECONDS);
    }
    totals.into_iter().map(|(subject, sums)| Total { subject, sums }).collect()
}

/// Writes a time as hours, minutes and seconds.
pub fn clock(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// Prints the totals as CSV.
pub fn print_csv(grouping: Grouping, totals: &[Total]) -> Result<()> {
    let heads = match grouping {
        Grouping::Tenant => "tenant",
        Grouping::Server => "server",
        Grouping::Gpu => "server,gpu",
    };
    output::line(format!("{heads},gpu_seconds,held_seconds,waiting_seconds,memory_gib_seconds"))?;
    for Total { subject, sums } in totals {
        let mut names = Vec::from_iter(subject.tenant.iter().chain(&subject.server).map(|name| printable(name)));
        if grouping == Grouping::Gpu {
            names.push(subject.gpu.map(|gpu| gpu.to_string()).unwrap_or_default());
        }
        let figures = sums.figures().map(|figure| format!("{figure:.3}")).join(",");
        output::line(format!("{},{figures}", csv_line(names)))?;
    }
    Ok(())
}

/// Prints the totals as a table, whose last row is their sum.
pub fn print_table(grouping: Grouping, totals: &[Total]) -> Result<()> {
    let cells = |name: String, [ran, held, waited, gib_seconds]: [f64; 4]| {
        [name, clock(ran), clock(held), clock(waited), format!("{:.2}", gib_seconds / 3600.0)]
    };
    let mut rows = Vec::new();
    let mut all = [0.0; 4];
    for Total { subject, sums } in totals {
        let mut name = subject.tenant.clone().or(subject.server.clone()).unwrap_or_default();
        if grouping == Grouping::Gpu {
            name += &subject.gpu.map_or(" (not recorded)".into(), |gpu| format!("/{gpu}"));
        }
        rows.push(cells(name, sums.figures()));
        for (sum, figure) in all.iter_mut().zip(sums.figures()) {
            *sum += figure;
        }
    }
    rows.push(cells("(total)".into(), all));
    let head = match grouping {
        Grouping::Tenant => "TENANT",
        Grouping::Server => "SERVER",
        Grouping::Gpu => "GPU",
    };
    output::table([head, "GPU TIME", "HELD", "WAITED", "GIB-HOURS"], rows)
}
