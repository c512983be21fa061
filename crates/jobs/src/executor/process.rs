//! The executor's main loop.

use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use anyhow::Result;
use outboard_programs::children;

use super::attempt::{self, Event};
use super::orders::{Order, read_messages, write_message};
use crate::folder::JobFolder;
use crate::ids::JobId;
use crate::logs::TaskLogs;
use crate::records::State;
use crate::store::Store;

/// Runs this process as an executor for a job of the records in the folder `records`, until its input closes.
pub fn serve(records: &Path, job: JobId) -> Result<()> {
    children::adopt_orphans()?;
    let _lock = JobFolder::new(records, job).hold_cleanup_lock()?;
    let (sender, events) = mpsc::channel();
    let orders = sender.clone();
    thread::spawn(move || forward_orders(&orders));

    let mut last_attempt = None;
    for event in &events {
        let attempt = match event {
            Event::Order(Order::Run(attempt)) => attempt,
            Event::CommandGone => break,
            // The attempt that this was meant for has ended by itself.
            Event::Order(Order::Stop(_)) | Event::Exited(_) => continue,
        };
        let ended = attempt::run(&attempt, &TaskLogs::new(records, job, attempt.task), &sender, &events);
        let (_, outcome) = last_attempt.insert((attempt.task, ended.outcome));
        if ended.command_is_gone || write_message(&mut io::stdout(), outcome).is_err() {
            break;
        }
    }

    // The command may have been killed before it recorded the last outcome. If it did record it, this changes nothing.
    if let Some((task, outcome)) = last_attempt
        && outcome.error.is_none()
    {
        Store::open(records)?.finish_attempt(job, task, State::Succeeded, &outcome)?;
    }
    Ok(())
}

fn forward_orders(events: &Sender<Event>) {
    for order in read_messages(io::stdin().lock()) {
        let _ = events.send(Event::Order(order));
    }
    let _ = events.send(Event::CommandGone);
}
