//! This process's file of records for `run --trace`.
//!
//! Records are written out whenever a worker has reported and whenever a call has waited. So the file has all work
//! that the program has seen finish, however the process ends.

use std::fs::File;
use std::io::{self, Write};

use outboard_pool::trace::{self, Record};
use parking_lot::Mutex;

use crate::errors::warn_once;
use crate::sys::os;
use crate::trace::listeners::Listener;

/// Further records are only counted. Viewers cannot open much more.
const MAX_FILE_BYTES: usize = 1 << 30;
const BUFFER_BYTES: usize = 64 << 10;

struct Output {
    file: File,
    lines: Vec<u8>,
    written_bytes: usize,
    dropped_count: u64,
    /// The count that the file has.
    noted_dropped_count: u64,
}

static OUTPUT: Mutex<Option<Output>> = Mutex::new(None);

/// Starts the file, if the process runs under `run --trace`.
pub fn open() {
    let Some(folder) = trace::folder() else { return };
    let pid = std::process::id();
    let file = match File::create_new(folder.join(format!("{pid}-{}", os::monotonic_ns()))) {
        Ok(file) => file,
        Err(error) => return warn_once(format_args!("cannot trace this process into {}: {error}", folder.display())),
    };
    let output = Output { file, lines: Vec::new(), written_bytes: 0, dropped_count: 0, noted_dropped_count: 0 };
    *OUTPUT.lock() = Some(output);
    Listener::File.switch(true);
    let name = std::fs::read_to_string("/proc/self/comm").unwrap_or_default().trim_end().into();
    write(|| Record::Process { pid, name });
}

/// Adds a record, if there is a file.
pub fn write(record: impl FnOnce() -> Record) {
    with_output(|output| {
        if output.written_bytes >= MAX_FILE_BYTES {
            output.dropped_count += 1;
        } else {
            output.push(&record());
        }
        if output.lines.len() >= BUFFER_BYTES { output.flush() } else { Ok(()) }
    });
}

/// Counts a record that could not be made.
pub fn count_dropped() {
    with_output(|output| {
        output.dropped_count += 1;
        Ok(())
    });
}

/// Writes out the records so far.
pub fn flush() {
    with_output(Output::flush);
}

fn with_output(step: impl FnOnce(&mut Output) -> io::Result<()>) {
    if Listener::File.is_on()
        && let Some(Err(error)) = OUTPUT.lock().as_mut().map(step)
    {
        Listener::File.switch(false);
        warn_once(format_args!("the trace of this process ends here: {error}; set TMPDIR to a folder with more room"));
    }
}

impl Output {
    fn push(&mut self, record: &Record) {
        // Every record has a form in JSON.
        let _ = serde_json::to_writer(&mut self.lines, record);
        self.lines.push(b'\n');
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.noted_dropped_count < self.dropped_count {
            self.noted_dropped_count = self.dropped_count;
            self.push(&Record::Dropped { count: self.dropped_count });
        }
        self.file.write_all(&self.lines)?;
        self.written_bytes += self.lines.len();
        self.lines.clear();
        Ok(())
    }
}
