//! Running a job in the background.
//!
//! The command that the user typed starts itself again. The second process keeps the terminal and standard input until
//! the job is recorded, so it reads inputs and reports errors as in the foreground. Then it prints the job's number to
//! the first process, and leaves.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result};
use outboard_jobs::folder::Claim;
use outboard_jobs::store::Store;

use crate::{background, output};

/// Starts this process's command line again in the background, and prints the number of its job.
pub fn start() -> Result<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let mut command = background::this_program()?;
    command.args(arguments.next()).arg("--in-background").args(arguments);
    let mut child = command.stdout(Stdio::piped()).spawn().context("cannot start the job's process")?;

    let mut line = String::new();
    BufReader::new(child.stdout.take().context("the job's process has no output")?).read_line(&mut line)?;
    let job = line.trim();
    if job.is_empty() {
        // A process that exits by itself has printed its error.
        let status = child.wait()?;
        let code = status.code().with_context(|| format!("the job's process ended while starting ({status})"))?;
        return Ok(ExitCode::from(code as u8));
    }
    output::line(job)?;
    output::note(format!("job {job} runs in the background; see `outboard jobs show {job}`, `wait` and `cancel`"));
    Ok(ExitCode::SUCCESS)
}

/// Tells the process that [`start`] runs in that the job has begun, and leaves its terminal.
pub fn enter_background(store: &Store, claim: &Claim) -> Result<()> {
    // `jobs wait` must not return before this process has written its last message.
    claim.hold_until_exit()?;
    let path = store.job_folder(claim.job).messages();
    let messages = File::options().create(true).append(true).mode(0o600).open(&path);
    let messages = messages.with_context(|| format!("cannot write {}", path.display()))?;
    let nothing = File::options().read(true).write(true).open("/dev/null")?;

    background::stand_apart();
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stderr(&messages)?;
    output::line(claim.job)?;
    Ok(rustix::stdio::dup2_stdout(&nothing)?)
}
