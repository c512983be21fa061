//! What the user sees while a job runs: the tasks' output, notes, and a progress bar.
//!
//! A thread of its own does the printing, so a slow reader holds up neither the tasks nor the records.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use outboard_base::text::{printable, without_tokens};

use crate::ids::TaskIndex;
use crate::interrupt::Interruption;
use crate::plan::{Coupling, Plan, Summary};
use crate::printer::{Message, Printer, TaskOutput};
use crate::records::TaskInput;
use crate::store::Store;

/// Takes the events of one run, has them printed, and counts them for the run's summary.
pub struct Reporter<'a> {
    plan: &'a Plan,
    store: &'a Store,
    messages: Sender<Message>,
    printer: JoinHandle<io::Result<()>>,
    summary: Summary,
}

impl<'a> Reporter<'a> {
    /// Starts the thread that prints. It also prints the output of the tasks that had succeeded before.
    pub fn start(plan: &'a Plan, store: &'a Store) -> Reporter<'a> {
        let earlier = plan.earlier.iter().map(|earlier| {
            let next_pending = TaskIndex(earlier.pending_before);
            (next_pending, output_tagged_by_input(plan, store, &earlier.task))
        });
        let printer = Printer::new(progress_bar(plan), plan.show, earlier.collect());
        let (messages, received) = mpsc::channel();
        let printer = std::thread::spawn(move || printer.run(received));
        Reporter { plan, store, messages, printer, summary: Summary::default() }
    }

    /// Reports that an attempt has started.
    pub fn attempt_started(&self, task: TaskIndex) {
        self.send(Message::AttemptStarted(task, self.output_of(task)));
    }

    /// Reports that an attempt has ended, and that its task is pending again.
    pub fn attempt_discarded(&self, task: TaskIndex) {
        self.send(Message::AttemptDiscarded(task));
    }

    /// Reports that a task has succeeded.
    pub fn task_succeeded(&mut self, task: TaskIndex) {
        self.summary.succeeded += 1;
        self.send(Message::TaskEnded(task, self.output_of(task)));
    }

    /// Reports that a task has failed for good.
    pub fn task_failed(&mut self, task: TaskIndex) {
        self.summary.failed += 1;
        self.send(Message::TaskEnded(task, self.output_of(task)));
        self.send(Message::FailedSoFar(self.summary.failed));
    }

    /// Reports that the run ends early, and says what is done about it.
    pub fn interrupted(&mut self, interruption: Interruption, consequence: &str) {
        self.summary.interruption = Some(interruption);
        self.note(format!("{}; {consequence}", interruption.word()));
    }

    /// Prints one line to standard error, with any token hidden.
    pub fn note(&self, text: impl AsRef<str>) {
        self.send(Message::Note(printable(&without_tokens(text.as_ref()))));
    }

    /// Returns how the run has gone so far.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Waits until everything is printed, and returns the run's summary.
    pub fn finish(self) -> Result<Summary> {
        drop(self.messages);
        let printed = self.printer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        printed.context("cannot print the tasks' output; `outboard jobs log` still has it")?;
        Ok(self.summary)
    }

    fn send(&self, message: Message) {
        // The printer is gone only if it has panicked, which `finish` passes on.
        let _ = self.messages.send(message);
    }

    fn output_of(&self, task: TaskIndex) -> TaskOutput {
        let mut output = output_tagged_by_input(self.plan, self.store, self.plan.task(task));
        if self.plan.tag_lines && self.plan.coupling == Coupling::Ranks {
            output.tag = format!("[{}] ", task.0).into();
        }
        output
    }
}

fn output_tagged_by_input(plan: &Plan, store: &Store, task: &TaskInput) -> TaskOutput {
    let mut tag = Vec::new();
    if plan.tag_lines {
        tag = task.input.join(OsStr::new(" ")).into_vec();
        tag.push(b'\t');
    }
    TaskOutput { logs: store.logs(plan.job, task.number), tag }
}

fn progress_bar(plan: &Plan) -> ProgressBar {
    let bar = if plan.show_progress { ProgressBar::new(plan.tasks.len() as u64) } else { ProgressBar::hidden() };
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} done{msg}, {elapsed} gone, {eta} left");
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar
}
