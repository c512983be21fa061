//! The state of a task's files when it succeeded, by which a resumed job tells whether the result is still good.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::ids::TaskNumber;
use crate::inputs::Input;
use crate::logs::TaskLogs;

/// The state of a task's logs and input files. It is taken after the task, since a task may rewrite its input.
#[derive(Serialize, Deserialize)]
pub struct Stamp {
    /// The lengths of standard output and standard error.
    log_bytes: [u64; 2],
    /// For each value of the input, the version of the file that it names, if it names one.
    input_files: Vec<Option<FileVersion>>,
}

/// What stands in for a file's content, since input files can be too many and too large to hash.
#[derive(PartialEq, Serialize, Deserialize)]
struct FileVersion {
    len_bytes: u64,
    /// Seconds since 1970, and nanoseconds.
    modified: (i64, i64),
}

impl FileVersion {
    fn of(path: &Path) -> Option<FileVersion> {
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some(FileVersion { len_bytes: file.len(), modified: (file.mtime(), file.mtime_nsec()) })
    }
}

impl Stamp {
    /// Returns the present state of the files of a task that runs in `folder`.
    pub(crate) fn take(logs: &TaskLogs, folder: &Path, input: &Input) -> Stamp {
        let input_files = input.iter().map(|value| FileVersion::of(&folder.join(value))).collect();
        Stamp { log_bytes: logs.len_bytes(), input_files }
    }

    /// Names the first thing that is different in `later`. An input file that was deleted is no change, as the result
    /// is still right.
    pub(crate) fn first_change(&self, later: &Stamp, task: TaskNumber, input: &Input) -> Option<String> {
        if self.log_bytes != later.log_bytes {
            return Some(format!("the saved output of task {task}"));
        }
        for ((before, now), value) in self.input_files.iter().zip(&later.input_files).zip(input) {
            if before.is_some() && now.is_some() && before != now {
                return Some(value.display().to_string());
            }
        }
        None
    }
}
