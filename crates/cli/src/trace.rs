//! What `run --trace` writes: the records of a program's processes, as one file in the Trace Event Format.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use outboard_pool::job::Rank;
use outboard_pool::trace::{MemoryKind, Record, Work, WorkKind};
use outboard_protocol::calls::PauseReason;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::background::temporary_folder;

/// The tracks that are no threads are numbered from here, which is above every thread's id.
const FIRST_TRACK: u32 = 1 << 23;

/// A trace whose program has yet to end.
pub struct Recording {
    path: PathBuf,
    /// Where the processes write their records.
    pub folder: TempDir,
}

impl Recording {
    /// Checks that `path` can be written. What it holds stays until the program has ended.
    pub fn start(mut path: PathBuf) -> Result<Recording> {
        // All ranks of an MPI job are given the same path.
        if let Some(rank) = Rank::of_this_process() {
            let extension = path.extension().unwrap_or_default().to_owned();
            path.set_extension(rank.number.to_string());
            path.add_extension(extension);
        }
        let opened = File::options().append(true).create(true).open(&path);
        opened.with_context(|| format!("cannot write the trace to {}", path.display()))?;
        Ok(Recording { path, folder: temporary_folder()? })
    }

    /// Writes the trace, and returns a line about it for the user.
    pub fn finish(self) -> Result<String> {
        let path = self.path.display();
        let Counts { work, dropped } = self.write().with_context(|| format!("cannot write the trace to {path}"))?;
        let lacking =
            if dropped == 0 { String::new() } else { format!(", and lacks {dropped} records that were dropped") };
        Ok(format!("the trace in {path} has {work} kernels, copies and memsets{lacking}; open it in Perfetto"))
    }

    fn write(&self) -> io::Result<Counts> {
        let mut out = BufWriter::new(File::create(&self.path)?);
        let mut counts = Counts::default();
        let mut separator = "";
        write!(out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
        for (number, entry) in (0..).zip(fs::read_dir(self.folder.path())?) {
            let mut process = Process { number, ..Process::default() };
            for event in process.events_of(&entry?.path())? {
                write!(out, "{separator}\n{}", event?)?;
                separator = ",";
            }
            counts.work += process.counts.work;
            counts.dropped += process.counts.dropped;
        }
        writeln!(out, "\n],\"otherData\":{}}}", json!({ "dropped_records": counts.dropped }))?;
        out.flush()?;
        Ok(counts)
    }
}

#[derive(Default)]
struct Counts {
    work: u64,
    dropped: u64,
}

/// Turns one process's records into events.
#[derive(Default)]
struct Process {
    /// The process's position among the others.
    number: u64,
    pid: u32,
    /// The number of each track that is no thread, by its name.
    tracks: HashMap<String, u32>,
    /// What each kernel's name reads as.
    demangled: HashMap<String, String>,
    counts: Counts,
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

impl Process {
    fn events_of(&mut self, path: &Path) -> io::Result<impl Iterator<Item = io::Result<Value>>> {
        let lines = BufReader::new(File::open(path)?).split(b'\n');
        Ok(lines.flat_map(|line| match line.map(|line| serde_json::from_slice(&line)) {
            Ok(Ok(record)) => Vec::from_iter(self.events(record).into_iter().map(Ok)),
            // The process was killed while it wrote this line.
            Ok(Err(_)) => {
                self.counts.dropped += 1;
                Vec::new()
            }
            Err(error) => vec![Err(error)],
        }))
    }

    fn events(&mut self, record: Record) -> Vec<Value> {
        let mut events = Vec::new();
        match record {
            Record::Process { pid, name } => {
                self.pid = pid;
                events.push(json!({ "ph": "M", "pid": pid, "name": "process_name", "args": { "name": name } }));
            }
            Record::Call { name, thread, correlation, span_ns } => {
                events.push(self.span("call", &name, thread, &span_ns, json!({ "correlation": correlation })));
                events.extend(correlation.map(|correlation| self.arrow("s", correlation, thread, span_ns.start)));
            }
            Record::Wait { thread, is_round_trip, span_ns } => {
                let name = if is_round_trip { "round trip" } else { "waiting for the link" };
                events.push(self.span("wait", name, thread, &span_ns, json!({})));
            }
            Record::Work(Work { kind, device, stream, correlation, span_ns, .. }) => {
                self.counts.work += 1;
                let track = self.track(format!("GPU {device}, stream {stream}"), &mut events);
                let (category, name, mut details) = self.describe(kind);
                details["correlation"] = correlation.into();
                events.push(self.span(category, &name, track, &span_ns, details));
                events.push(self.arrow("f", correlation, track, span_ns.start));
            }
            Record::Pause { session, reason, span_ns } => {
                let (subject, name) = match reason {
                    PauseReason::WaitingForTurn => ("turns", "waiting for a turn"),
                    PauseReason::SwappingOut => ("memory", "swapping out"),
                    PauseReason::SwappingIn => ("memory", "swapping in"),
                    PauseReason::Parked => ("place", "parked"),
                };
                let track = self.track(format!("session {session}: {subject}"), &mut events);
                events.push(self.span("session", name, track, &span_ns, json!({})));
            }
            Record::Moved { session, at_ns } => {
                let track = self.track(format!("session {session}: place"), &mut events);
                events.push(self.span("session", "moved", track, &(at_ns..at_ns), json!({})));
            }
            Record::Dropped { count } => self.counts.dropped = count,
        }
        events
    }

    /// Returns the category, the name and the details of some work.
    fn describe(&mut self, kind: WorkKind) -> (&'static str, String, Value) {
        match kind {
            WorkKind::Kernel(kernel) => {
                let details = json!({
                    "grid": kernel.grid,
                    "block": kernel.block,
                    "registers": kernel.registers,
                    "shared_bytes": kernel.static_shared_bytes + kernel.dynamic_shared_bytes,
                });
                ("kernel", self.demangled.entry(kernel.name).or_insert_with_key(|name| demangle(name)).clone(), details)
            }
            WorkKind::Copy { from, to, bytes, .. } => {
                ("copy", format!("copy from {} to {}", memory_name(from), memory_name(to)), json!({ "bytes": bytes }))
            }
            WorkKind::Memset { to, value, bytes, .. } => {
                ("memset", format!("memset of {}", memory_name(to)), json!({ "bytes": bytes, "value": value }))
            }
            WorkKind::Graph { instance } => ("graph", "CUDA graph".into(), json!({ "instance": instance })),
        }
    }

    /// Returns the number of a track. A new one gets an event that names it.
    fn track(&mut self, name: String, events: &mut Vec<Value>) -> u32 {
        let unused = FIRST_TRACK + self.tracks.len() as u32;
        *self.tracks.entry(name).or_insert_with_key(|name| {
            events.push(
                json!({ "ph": "M", "pid": self.pid, "tid": unused, "name": "thread_name", "args": { "name": name } }),
            );
            unused
        })
    }

    fn span(&self, category: &str, name: &str, track: u32, span_ns: &Range<u64>, details: Value) -> Value {
        let start = microseconds(span_ns.start);
        let length = microseconds(span_ns.end.saturating_sub(span_ns.start));
        json!({ "ph": "X", "cat": category, "name": name, "pid": self.pid, "tid": track, "ts": start, "dur": length, "args": details })
    }

    /// Returns the start (`s`) or the end (`f`) of the arrow from a call to its work.
    fn arrow(&self, phase: &str, correlation: u32, track: u32, at_ns: u64) -> Value {
        let id = self.number << 32 | u64::from(correlation);
        json!({ "ph": phase, "cat": "work", "name": "work", "id": id, "pid": self.pid, "tid": track, "ts": microseconds(at_ns), "bp": "e" })
    }
}

fn demangle(name: &str) -> String {
    // A name such as `f` would read as the type `float`.
    let symbol = cpp_demangle::Symbol::new(name).ok().filter(|_| name.starts_with("_Z"));
    symbol.and_then(|symbol| symbol.demangle().ok()).unwrap_or_else(|| name.into())
}

fn memory_name(kind: MemoryKind) -> &'static str {
    match kind {
        MemoryKind::Pageable => "pageable memory",
        MemoryKind::Pinned => "pinned memory",
        MemoryKind::Managed => "managed memory",
        MemoryKind::Device => "the device",
        MemoryKind::Peer => "another device",
        MemoryKind::Array => "an array",
    }
}
