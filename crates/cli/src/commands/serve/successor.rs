//! The program that replaces a server in a restart: whatever is then at the path that the server was started from.
//!
//! That may be another release. So every release must take the hidden flags that are given here.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use outboard_base::text::printable;
use outboard_server::state_dir::StateDir;
use outboard_server::{Origin, Successor};
use rustix::process::{Pid, Signal};

use crate::background::Report;

/// How long the check may take. It starts the driver at least twice.
const CHECK_TIMEOUT: Duration = Duration::from_secs(120);

/// What a running server passes on to its successor.
pub struct NextServer {
    /// The path that the running server was started from.
    pub program: PathBuf,
    /// The state folder.
    pub state_dir: StateDir,
    /// The running server's options.
    pub options: Vec<String>,
    /// Whether the running server is in the background.
    pub is_detached: bool,
}

impl NextServer {
    fn command(&self, options: Option<&[String]>, origin: Origin) -> Command {
        let mut command = Command::new(&self.program);
        command.args(["serve", "--new-options", "--state-dir"]).arg(self.state_dir.path());
        command.args(options.unwrap_or(&self.options));
        let is_draining = origin == Origin::RestartWhileDraining;
        command.args(["--restarted", if is_draining { "draining" } else { "serving" }]);
        if self.is_detached {
            command.args(["--role", "detached"]);
        }
        command
    }

    fn cannot_run(&self, cause: impl std::fmt::Display) -> String {
        format!("{} does not run as a server ({cause}); install a working Outboard there", self.program.display())
    }
}

impl Successor for NextServer {
    fn check(&self, options: Option<&[String]>) -> Result<(), String> {
        let mut command = self.command(options, Origin::Restart);
        command.arg("--check").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let Output { status, stdout, stderr } = output_in_time(command).map_err(|cause| self.cannot_run(cause))?;
        if let Ok(report) = serde_json::from_slice::<Report>(&stdout) {
            return report.map(drop);
        }
        Err(match String::from_utf8_lossy(&stderr).lines().next() {
            Some(line) => self.cannot_run(printable(line)),
            None => self.cannot_run(status),
        })
    }

    fn exec(&self, options: Option<&[String]>, origin: Origin, sockets: Vec<OwnedFd>) -> String {
        log::logger().flush();
        let error = match input_with(&sockets) {
            Ok(input) => self.command(options, origin).stdin(input).exec(),
            Err(error) => error,
        };
        // A failed `exec` leaves SIGPIPE with its default action, which would kill the server.
        crate::sys::process::ignore_broken_pipes();
        self.cannot_run(error)
    }
}

/// Returns a standard input on which `sockets` are waiting to be received.
fn input_with(sockets: &[OwnedFd]) -> std::io::Result<OwnedFd> {
    let (sender, input) = UnixStream::pair()?;
    outboard_link::send_with_descriptors(sender, &[0], &Vec::from_iter(sockets.iter().map(AsFd::as_fd)))?;
    Ok(input.into())
}

/// Receives the sockets that the last server has left on standard input.
pub fn inherited_sockets() -> Vec<OwnedFd> {
    let mut sockets = Vec::new();
    // A server that gets none binds its own.
    let _ = outboard_link::receive_with_descriptors(std::io::stdin(), &mut [0], &mut sockets);
    sockets
}

/// Runs `command`, and kills it if it has not ended after [`CHECK_TIMEOUT`].
fn output_in_time(mut command: Command) -> std::io::Result<Output> {
    let child = command.process_group(0).spawn()?;
    let group = Pid::from_child(&child);
    let (sender, ended) = mpsc::channel();
    std::thread::Builder::new().spawn(move || sender.send(child.wait_with_output()))?;
    ended.recv_timeout(CHECK_TIMEOUT).unwrap_or_else(|_| {
        let _ = rustix::process::kill_process_group(group, Signal::KILL);
        Err(std::io::Error::other(format!("it has not started after {} s", CHECK_TIMEOUT.as_secs())))
    })
}
