//! A job's results as CSV, with one row for each task.

use anyhow::Result;
use outboard_base::text::without_tokens;
use outboard_jobs::ids::JobId;
use outboard_jobs::logs::Stream;
use outboard_jobs::records::{JobKind, Spec, Task, name_gpus};
use outboard_jobs::store::Store;
use outboard_spreadsheet::{csv_line, heading_key};

use super::log_tail::LogTail;
use crate::output;

/// The most of a task's output that a cell holds. Excel's cells hold 32,767 characters.
const MAX_OUTPUT_BYTES: u64 = 32_000;
const NUMBER_HEADING: &str = "task";
/// The headings of the columns that follow the inputs.
const RESULT_HEADINGS: [&str; 9] =
    ["state", "exit_status", "attempts", "seconds", "gpu", "gpu_name", "error", "stdout", "truncated"];

/// Prints a job's tasks with their inputs and results.
pub fn print_csv(store: &Store, job: JobId) -> Result<()> {
    let spec = store.job(job)?.spec;
    let tasks = store.tasks(job)?;
    let input_count = tasks.iter().map(|task| task.input.len()).max().unwrap_or(0);
    let mut headings = vec![NUMBER_HEADING.to_owned()];
    headings.extend(input_headings(&spec, input_count));
    headings.extend(RESULT_HEADINGS.map(String::from));
    output::line(csv_line(headings))?;

    for task in tasks {
        let mut cells = vec![task.number.to_string()];
        cells.extend(task.input.iter().map(|value| without_tokens(&value.to_string_lossy())));
        // A job that was resumed with more lists has tasks with fewer values.
        cells.resize(1 + input_count, String::new());
        let stdout = LogTail::read(store.logs(job, task.number).path(Stream::Out), MAX_OUTPUT_BYTES)?;
        cells.extend(result_cells(task, stdout));
        output::line(csv_line(cells))?;
    }
    Ok(())
}

/// Returns a heading for each value of an input. None is that of a result.
fn input_headings(spec: &Spec, input_count: usize) -> Vec<String> {
    let mut headings: Vec<String> = match input_count.saturating_sub(spec.columns.len()) {
        1 if spec.kind == JobKind::Each => vec!["rank".into()],
        1 => vec!["input".into()],
        list_count => (1..=list_count).map(|list| format!("input{list}")).collect(),
    };
    for column in &spec.columns {
        let taken = headings.iter().map(String::as_str).chain(RESULT_HEADINGS).chain([NUMBER_HEADING]);
        let is_taken = taken.into_iter().any(|heading| heading_key(heading) == heading_key(column));
        headings.push(if is_taken { format!("input_{column}") } else { column.clone() });
    }
    headings
}

/// Returns the cells under [`RESULT_HEADINGS`].
fn result_cells(task: Task, stdout: LogTail) -> [String; 9] {
    [
        task.state.name().into(),
        task.exit_status.map(|status| status.to_string()).unwrap_or_default(),
        task.attempts.to_string(),
        task.seconds.map(|seconds| format!("{seconds:.3}")).unwrap_or_default(),
        name_gpus(&task.gpus),
        task.gpus.first().map(|gpu| gpu.name.clone()).unwrap_or_default(),
        without_tokens(&task.error.unwrap_or_default()),
        stdout.text.replace("\r\n", "\n").trim_end_matches('\n').into(),
        stdout.is_truncated.to_string(),
    ]
}
