//! The process that runs one slot's tasks, one after another, and sees to it that nothing of them is left.
//!
//! Nothing can tidy up after its own `kill -9`, so this is a process apart, in a group of its own. It takes orders on
//! standard input. When that closes, it kills its task, and records a success that its command had no time to record.
//! It adopts orphans, so even a descendant that left the task's process group is found.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use outboard_base::units::show_seconds;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use serde::{Deserialize, Serialize};

use crate::store::{self, Outcome, State, Store};

/// The hidden command of `outboard` that calls [`serve`].
pub const COMMAND: &str = "keep-tasks";
/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// For what a task leaves behind to end by itself, as the `tee` of a process substitution does.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Run(Attempt),
    /// End the task, with this as its error.
    Stop(String),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub number: u32,
    pub command: Vec<OsString>,
    pub environment: Vec<(String, String)>,
    pub timeout: Option<Duration>,
}

/// The command's hold on a keeper.
pub(crate) struct Keeper(Child);

/// This program, even if its file has been replaced since it started.
pub(crate) fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("outboard").process_group(0);
    command
}

impl Keeper {
    /// `ended` is given each outcome, and `None` when the keeper has gone.
    pub fn start(mut command: Command, ended: impl Fn(Option<Outcome>) + Send + 'static) -> Result<Keeper> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.context("cannot start a process; run fewer tasks at once with --jobs")?;
        let lines = BufReader::new(child.stdout.take().context("the keeper has no output")?).lines();
        thread::Builder::new().spawn(move || {
            lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()).for_each(|outcome| ended(Some(outcome)));
            ended(None);
        })?;
        Ok(Keeper(child))
    }

    /// A keeper that cannot be told has gone, which `ended` reports.
    pub fn tell(&mut self, order: &Order) {
        if let Some(input) = &mut self.0.stdin {
            let _ = send(input, order);
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // Waiting closes its standard input.
        let _ = self.0.wait();
    }
}

fn send(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all((serde_json::to_string(message)? + "\n").as_bytes()).and_then(|()| to.flush())
}

enum Event {
    Told(Order),
    Abandoned,
    Exited(io::Result<WaitStatus>),
}

/// The keeper's `main`.
pub fn serve(records: &Path, job: u32) -> Result<()> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let _held = store::hold_back_claims(records, job)?;
    let (sender, events) = mpsc::channel();
    let orders = sender.clone();
    thread::spawn(move || {
        let lines = io::stdin().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
        lines.map(Event::Told).chain([Event::Abandoned]).try_for_each(|event| orders.send(event))
    });
    let mut last = None;
    for event in &events {
        match event {
            Event::Told(Order::Run(attempt)) => {
                let (outcome, abandoned) = run(&attempt, store::logs(records, job, attempt.number), &sender, &events);
                let unheard = abandoned || send(&mut io::stdout(), &outcome).is_err();
                last = Some((attempt.number, outcome));
                if unheard {
                    break;
                }
            }
            Event::Abandoned => break,
            // The task ended first.
            Event::Told(Order::Stop(_)) | Event::Exited(_) => {}
        }
    }
    match last.filter(|(_, outcome)| outcome.error.is_none()) {
        Some((number, outcome)) => Store::open(records)?.finish(job, number, State::Succeeded, &outcome),
        None => Ok(()),
    }
}

fn spawn(attempt: &Attempt) -> io::Result<Child> {
    let (program, arguments) = attempt.command.split_first().ok_or(ErrorKind::NotFound)?;
    let mut command = Command::new(program);
    command.args(arguments).envs(attempt.environment.iter().cloned());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let prepare = || {
        // With no terminal, a task that asks for a password fails, and does not stop for ever.
        rustix::process::setsid()?;
        Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    #[allow(unsafe_code)]
    // SAFETY: the closure makes two system calls, and does not allocate.
    unsafe {
        command.pre_exec(prepare)
    };
    command.spawn()
}

/// Also says whether the command went away meanwhile.
fn run(attempt: &Attempt, logs: [PathBuf; 2], sender: &Sender<Event>, events: &Receiver<Event>) -> (Outcome, bool) {
    let start = Instant::now();
    let mut child = match spawn(attempt) {
        Ok(child) => child,
        Err(cause) => {
            let program = attempt.command.first().cloned().unwrap_or_default();
            let exit_status = Some(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 });
            let error = Some(format!("cannot run {}: {cause}", program.display()));
            return (Outcome { exit_status, seconds: 0.0, error }, false);
        }
    };
    let (pid, exits, [out, err]) = (Pid::from_child(&child), sender.clone(), logs);
    let (copied, copies) = mpsc::channel();
    copy_to_log(child.stdout.take(), out, copied.clone());
    copy_to_log(child.stderr.take(), err, copied);
    thread::spawn(move || exits.send(Event::Exited(reap_until(pid))));

    let mut deadline = attempt.timeout.map(|timeout| start + timeout);
    let (mut stopped, mut abandoned) = (None, false);
    let status = loop {
        let patience = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let why = match events.recv_timeout(patience) {
            Ok(Event::Exited(status)) => break status,
            Ok(Event::Told(Order::Stop(why))) if stopped.is_none() => Some(why),
            Ok(Event::Told(_)) => continue,
            Ok(Event::Abandoned) => {
                abandoned = true;
                None
            }
            Err(_) if stopped.is_some() || abandoned => None,
            Err(_) => Some(format!(
                "ran past its time limit of {}",
                show_seconds(attempt.timeout.unwrap_or_default().as_secs())
            )),
        };
        let _ = rustix::process::kill_process_group(pid, if why.is_some() { Signal::TERM } else { Signal::KILL });
        deadline = why.is_some().then(|| Instant::now() + GRACE);
        stopped = stopped.or(why);
    };
    let seconds = start.elapsed().as_secs_f64();
    // A script may die of SIGTERM at once, while the program that it started saves its state.
    let grace_left = deadline.map_or(Duration::ZERO, |deadline| deadline.saturating_duration_since(Instant::now()));
    end_descendants(if stopped.is_some() || abandoned { grace_left } else { LINGER });
    let unsaved = std::iter::from_fn(|| copies.recv_timeout(GRACE).ok()).find_map(Result::err);
    let (exit_status, failure) = match status.map(|status| (status.exit_status(), status.terminating_signal())) {
        Ok((Some(0), _)) => (Some(0), None),
        Ok((Some(code), _)) => (Some(code), Some(format!("exit status {code}"))),
        Ok((None, signal)) => {
            let name = signal.and_then(signal_hook::low_level::signal_name).unwrap_or("a signal");
            (signal.map(|signal| 128 + signal), Some(format!("killed by {name}")))
        }
        Err(cause) => (None, Some(format!("cannot wait for it: {cause}"))),
    };
    // A task that was told to stop has not done its work, even if it exits with 0.
    (Outcome { exit_status, seconds, error: stopped.or(unsaved).or(failure) }, abandoned)
}

/// Through a pipe, as a script's `> /dev/stderr` would truncate a file.
fn copy_to_log(pipe: Option<impl Read + Send + 'static>, path: PathBuf, copied: Sender<Result<(), String>>) {
    let Some(mut pipe) = pipe.map(BufReader::new) else { return };
    thread::spawn(move || {
        let mut copy = || match pipe.fill_buf()? {
            [] => Ok(()),
            _ => {
                let mut log = File::create(&path)?;
                // Not `io::copy`: it would splice, which on some kernels locks the file while the pipe is empty.
                loop {
                    let bytes = pipe.fill_buf()?;
                    let length = log.write_all(bytes).map(|()| bytes.len())?;
                    if length == 0 {
                        break Ok(());
                    }
                    pipe.consume(length);
                }
            }
        };
        copied.send(copy().map_err(|cause: io::Error| format!("cannot write {}: {cause}", path.display())))
    });
}

fn reap_until(task: Pid) -> io::Result<WaitStatus> {
    loop {
        match rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))? {
            Some((pid, status)) if pid == task => return Ok(status),
            _ => {}
        }
    }
}

/// Waits up to `patience` for this process's children, and then kills them. Their own children become ours in turn.
fn end_descendants(patience: Duration) {
    let start = Instant::now();
    // A process of another user cannot be killed, and must not hold the slot for ever.
    while start.elapsed() < patience + GRACE {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Err(_) => return,
            Ok(Some(_)) => continue,
            Ok(None) if start.elapsed() < patience => {}
            Ok(None) => children().for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL)),
        }
        thread::sleep(Duration::from_millis(5));
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let own = std::process::id().to_string();
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // After the name, which may hold anything, come the state and the parent.
        (String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)? == own).then_some(pid)
    })
}
