//! Whether the results that a job already has still stand when it is resumed.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::fingerprint::Fingerprint;
use crate::inputs::Input;
use crate::store::{self, Claim, State, Store};

/// How many changes an error names.
const NAMED_CHANGES: usize = 3;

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

/// The state of a task's files when it succeeded. It is taken after the task, which may rewrite its input.
#[derive(Serialize, Deserialize)]
pub struct Stamp {
    /// The lengths of its standard output and standard error.
    log_bytes: [u64; 2],
    /// For each value of its input that names a file.
    input_files: Vec<Option<FileVersion>>,
}

/// Input files can be too many and too large to hash.
#[derive(PartialEq, Serialize, Deserialize)]
struct FileVersion {
    len_bytes: u64,
    /// Seconds since 1970, and nanoseconds.
    modified: (i64, i64),
}

impl Stamp {
    /// The present state of the files of a task that runs in `folder`.
    pub(crate) fn take(logs: &[PathBuf; 2], folder: &Path, input: &Input) -> Stamp {
        let version = |path: PathBuf| {
            let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
            Some(FileVersion { len_bytes: file.len(), modified: (file.mtime(), file.mtime_nsec()) })
        };
        Stamp {
            log_bytes: logs.each_ref().map(|log| log.metadata().map_or(0, |file| file.len())),
            input_files: input.iter().map(|value| version(folder.join(value))).collect(),
        }
    }

    /// The name of what differs in `later`. An input file that was deleted leaves its result right.
    fn changed_in(&self, later: &Stamp, number: u32, input: &Input) -> Option<String> {
        if self.log_bytes != later.log_bytes {
            return Some(format!("the saved output of task {number}"));
        }
        let mut versions = self.input_files.iter().zip(&later.input_files).zip(input);
        let (_, value) = versions.find(|((before, now), _)| before.is_some() && now.is_some() && before != now)?;
        Some(value.display().to_string())
    }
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
    let earlier_program = store.setup(job)?.program;
    let mut changes: Vec<String> = earlier_program.changed_in(program).into_iter().map(Into::into).collect();
    let program_has_changed = !changes.is_empty();
    let wanted: HashSet<&Input> = inputs.iter().collect();
    let mut outdated = Vec::new();
    for task in store.tasks(job)?.into_iter().filter(|task| task.state == State::Succeeded) {
        let change = task.stamp.filter(|_| wanted.contains(&task.input)).and_then(|stamp| {
            let now = Stamp::take(&store::logs(store.folder(), job, task.number), &folder, &task.input);
            stamp.changed_in(&now, task.number, &task.input)
        });
        if program_has_changed || change.is_some() {
            outdated.push(task.number);
        }
        changes.extend(change);
    }
    match if_changed {
        _ if outdated.is_empty() => Ok(()),
        IfChanged::Keep => store.restate(claim, &outdated, State::Succeeded),
        IfChanged::Rerun => store.restate(claim, &outdated, State::Pending),
        IfChanged::Stop => {
            let mut names = changes[..changes.len().min(NAMED_CHANGES)].join(", ");
            if changes.len() > NAMED_CHANGES {
                names += &format!(" and {} more", changes.len() - NAMED_CHANGES);
            }
            bail!(
                "{names} changed after {} of job {job}'s tasks had succeeded, so their results may be out of date; \
                 add --if-changed=rerun to run them again, or --if-changed=keep to use them",
                outdated.len()
            )
        }
    }
}
