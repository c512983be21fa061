//! Deciding whether the results that a job already has are still good when it is resumed.

use std::collections::HashSet;

use anyhow::{Result, bail};

use crate::fingerprint::Fingerprint;
use crate::folder::Claim;
use crate::inputs::Input;
use crate::records::State;
use crate::stamp::Stamp;
use crate::store::Store;

/// The most changes that an error names.
const MAX_NAMED_CHANGES: usize = 3;

/// What becomes of results whose program, input file or saved output has changed.
#[derive(Clone, Copy, PartialEq)]
pub enum IfChanged {
    /// The job is not resumed. Only its user knows whether the change matters, and whether a task may run twice.
    Stop,
    /// The tasks count as done.
    Keep,
    /// The tasks run again.
    Rerun,
}

/// Applies `if_changed` to the successes of a job that is about to go on with `program` and `inputs`.
pub fn check_results(
    store: &Store,
    claim: &Claim,
    program: &Fingerprint,
    inputs: &[Input],
    if_changed: IfChanged,
) -> Result<()> {
    let job = claim.job;
    let folder = store.job(job)?.spec.folder;
    let mut changes = store.setup(job)?.program.changed_in(program);
    let program_has_changed = !changes.is_empty();
    let wanted_inputs: HashSet<&Input> = inputs.iter().collect();

    let mut outdated = Vec::new();
    for task in store.tasks(job)?.into_iter().filter(|task| task.state == State::Succeeded) {
        let change = match &task.stamp {
            Some(stamp) if wanted_inputs.contains(&task.input) => {
                let stamp_now = Stamp::take(&store.logs(job, task.number), &folder, &task.input);
                stamp.first_change(&stamp_now, task.number, &task.input)
            }
            _ => None,
        };
        if program_has_changed || change.is_some() {
            outdated.push(task.number);
        }
        changes.extend(change);
    }
    if outdated.is_empty() {
        return Ok(());
    }
    match if_changed {
        IfChanged::Keep => store.set_states(claim, &outdated, State::Succeeded),
        IfChanged::Rerun => store.set_states(claim, &outdated, State::Pending),
        IfChanged::Stop => bail!(
            "{} changed after {} of job {job}'s tasks had succeeded, so their results may be out of date; \
             add --if-changed=rerun to run them again, or --if-changed=keep to use them",
            name_changes(&changes),
            outdated.len()
        ),
    }
}

fn name_changes(changes: &[String]) -> String {
    if changes.len() <= MAX_NAMED_CHANGES {
        return changes.join(", ");
    }
    let (named, others) = changes.split_at(MAX_NAMED_CHANGES);
    format!("{} and {} more", named.join(", "), others.len())
}
