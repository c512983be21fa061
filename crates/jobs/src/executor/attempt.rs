//! Running one attempt in the executor: starting its program, saving its output, and ending it when it must stop.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use outboard_base::units::show_seconds;
use outboard_programs::{children, spawn_in_own_session};
use rustix::process::{Pid, Signal, WaitStatus};

use super::orders::{Attempt, Order};
use crate::logs::{Stream, TaskLogs};
use crate::records::Outcome;

/// How long a task has between SIGTERM and SIGKILL.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// How long the processes that a task leaves behind have to end by themselves, as the `tee` of a process substitution
/// does.
const LEFTOVER_GRACE: Duration = Duration::from_secs(1);
/// How long a log may take to be complete once the task has ended. A process that cannot be killed may hold its pipe.
const LOG_TIMEOUT: Duration = Duration::from_secs(5);

/// What the executor waits for.
pub enum Event {
    /// The job's command has sent an order.
    Order(Order),
    /// The job's command has closed the executor's input, or was killed.
    CommandGone,
    /// The attempt's first process has ended.
    Exited(io::Result<WaitStatus>),
}

/// The end of an attempt.
pub struct Ended {
    /// How the attempt ended.
    pub outcome: Outcome,
    /// Whether the job's command went away while the attempt ran.
    pub command_is_gone: bool,
}

/// Runs `attempt` until it and all its descendants have ended. `sender` must lead to `events`.
pub fn run(attempt: &Attempt, logs: &TaskLogs, sender: &Sender<Event>, events: &Receiver<Event>) -> Ended {
    let start = Instant::now();
    let mut child = match spawn(attempt) {
        Ok(child) => child,
        Err(cause) => return Ended { outcome: failure_to_start(attempt, &cause), command_is_gone: false },
    };
    let (log_sender, log_results) = mpsc::channel();
    save_in_background(child.stdout.take(), logs.path(Stream::Out), log_sender.clone());
    save_in_background(child.stderr.take(), logs.path(Stream::Err), log_sender);
    let pid = Pid::from_child(&child);
    let exits = sender.clone();
    thread::spawn(move || exits.send(Event::Exited(children::reap_until(pid))));

    let mut group = ProcessGroup {
        leader: pid,
        deadline: attempt.timeout.map(|timeout| start + timeout),
        stop_reason: None,
        command_is_gone: false,
    };
    let status = group.wait_for_leader(attempt, events);
    let seconds = start.elapsed().as_secs_f64();
    children::end_all(group.time_for_leftovers());

    let log_error = std::iter::from_fn(|| log_results.recv_timeout(LOG_TIMEOUT).ok()).find_map(Result::err);
    let (exit_status, exit_error) = describe_exit(status);
    // A task that was told to stop has not done its work, even if it exits with 0.
    let error = group.stop_reason.or(log_error).or(exit_error);
    Ended { outcome: Outcome { exit_status, seconds, error }, command_is_gone: group.command_is_gone }
}

/// The processes of a running attempt.
struct ProcessGroup {
    leader: Pid,
    /// When the group gets its next signal: SIGTERM at the time limit, or SIGKILL after SIGTERM.
    deadline: Option<Instant>,
    /// Why the group got SIGTERM, if it has.
    stop_reason: Option<String>,
    command_is_gone: bool,
}

impl ProcessGroup {
    fn wait_for_leader(&mut self, attempt: &Attempt, events: &Receiver<Event>) -> io::Result<WaitStatus> {
        loop {
            match events.recv_timeout(self.time_to_deadline().unwrap_or(Duration::MAX)) {
                Ok(Event::Exited(status)) => return status,
                Ok(Event::Order(Order::Stop(reason))) if !self.is_stopping() => self.terminate(reason),
                Ok(Event::Order(_)) => {}
                Ok(Event::CommandGone) => {
                    self.command_is_gone = true;
                    self.kill();
                }
                Err(_) if self.is_stopping() => self.kill(),
                Err(_) => {
                    let limit = show_seconds(attempt.timeout.unwrap_or_default().as_secs());
                    self.terminate(format!("ran past its time limit of {limit}"));
                }
            }
        }
    }

    /// Returns how long the other processes may go on after the leader has ended.
    fn time_for_leftovers(&self) -> Duration {
        // A script may die of SIGTERM at once, while the program that it started is still saving its state.
        if self.is_stopping() { self.time_to_deadline().unwrap_or_default() } else { LEFTOVER_GRACE }
    }

    fn is_stopping(&self) -> bool {
        self.stop_reason.is_some() || self.command_is_gone
    }

    fn time_to_deadline(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    fn terminate(&mut self, reason: String) {
        let _ = rustix::process::kill_process_group(self.leader, Signal::TERM);
        self.deadline = Some(Instant::now() + STOP_GRACE);
        self.stop_reason = Some(reason);
    }

    fn kill(&mut self) {
        let _ = rustix::process::kill_process_group(self.leader, Signal::KILL);
        self.deadline = None;
    }
}

fn spawn(attempt: &Attempt) -> io::Result<Child> {
    let (program, arguments) = attempt.command.split_first().ok_or(ErrorKind::NotFound)?;
    let mut command = Command::new(program);
    command.args(arguments).envs(attempt.environment.iter().cloned());
    // The output goes through pipes, since a script's `> /dev/stderr` would truncate a file.
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    spawn_in_own_session(command)
}

/// Returns the outcome of a program that could not be started, with the exit status that a shell would give.
fn failure_to_start(attempt: &Attempt, cause: &io::Error) -> Outcome {
    let program = attempt.command.first().cloned().unwrap_or_default();
    let exit_status = if cause.kind() == ErrorKind::NotFound { 127 } else { 126 };
    Outcome { exit_status: Some(exit_status), ..Outcome::failure(format!("cannot run {}: {cause}", program.display())) }
}

/// Returns the exit status that a shell would give, and the error if it is not 0.
fn describe_exit(status: io::Result<WaitStatus>) -> (Option<i32>, Option<String>) {
    let status = match status {
        Ok(status) => status,
        Err(cause) => return (None, Some(format!("cannot wait for it: {cause}"))),
    };
    match status.exit_status() {
        Some(0) => (Some(0), None),
        Some(code) => (Some(code), Some(format!("exit status {code}"))),
        None => {
            let signal = status.terminating_signal();
            let name = signal.and_then(signal_hook::low_level::signal_name).unwrap_or("a signal");
            (signal.map(|signal| 128 + signal), Some(format!("killed by {name}")))
        }
    }
}

/// Saves what comes from `pipe` at `path`, on a thread of its own, and sends the result when the pipe has closed.
fn save_in_background(pipe: Option<impl Read + Send + 'static>, path: &Path, results: Sender<Result<(), String>>) {
    let Some(pipe) = pipe else { return };
    let path = path.to_owned();
    thread::spawn(move || {
        let saved = save(BufReader::new(pipe), &path);
        let _ = results.send(saved.map_err(|cause| format!("cannot write {}: {cause}", path.display())));
    });
}

/// Copies `pipe` to a new file. No file is made if nothing comes.
fn save(mut pipe: impl BufRead, path: &Path) -> io::Result<()> {
    if pipe.fill_buf()?.is_empty() {
        return Ok(());
    }
    let mut log = File::create(path)?;
    // `io::copy` would use `splice`, which on some kernels locks the file for as long as the pipe is empty.
    loop {
        let bytes = pipe.fill_buf()?;
        if bytes.is_empty() {
            return Ok(());
        }
        log.write_all(bytes)?;
        let len_bytes = bytes.len();
        pipe.consume(len_bytes);
    }
}
