//! One control daemon of MPS, with the MPS server that it starts.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use outboard_protocol::supervisor::{MPS_FOLDER_VARIABLE, MPS_SOCKET};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, Signal};

use crate::mps_programs::MpsPrograms;

/// How long the daemon may take to start, to answer a command, or to end.
const TIMEOUT: Duration = Duration::from_secs(5);
const POLL_EVERY: Duration = Duration::from_millis(2);
/// The file in the daemon's folder that gets its log.
const LOG: &str = "output";

/// A running daemon, which is ended when this is dropped.
pub struct Daemon {
    process: Child,
    program: PathBuf,
    folder: PathBuf,
}

/// Returns whether `is_done` comes to hold within [`TIMEOUT`].
fn holds_soon(mut is_done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + TIMEOUT;
    while !is_done() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(POLL_EVERY);
    }
    true
}

fn has_exited(process: &mut Child) -> bool {
    !matches!(process.try_wait(), Ok(None))
}

fn command(program: &Path, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.env(MPS_FOLDER_VARIABLE, folder).env("CUDA_MPS_LOG_DIRECTORY", folder);
    command
}

impl Daemon {
    /// Starts a daemon that has its sockets in `folder`, and waits until it listens.
    pub fn start(programs: &MpsPrograms, folder: &Path) -> io::Result<Daemon> {
        let log = File::create(folder.join(LOG))?;
        let mut foreground = command(&programs.control, folder);
        foreground.arg("-f").process_group(0).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut daemon =
            Daemon { process: foreground.spawn()?, program: programs.control.clone(), folder: folder.into() };
        if holds_soon(|| daemon.is_listening() || !daemon.is_running()) && daemon.is_running() {
            return Ok(daemon);
        }
        let log = fs::read_to_string(folder.join(LOG))?;
        Err(io::Error::other(log.lines().last().unwrap_or("it does not listen")))
    }

    /// Returns whether the daemon's process is still there.
    pub fn is_running(&mut self) -> bool {
        !has_exited(&mut self.process)
    }

    fn is_listening(&self) -> bool {
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
        socket.is_ok_and(|socket| connect(&self.folder, &socket).is_ok())
    }

    /// Has the MPS server stop a client's work, after which the client's process can end safely.
    pub fn terminate_client(&self, pid: u32) -> io::Result<()> {
        for server in self.ask("get_server_list")?.lines().filter_map(|line| line.trim().parse::<u32>().ok()) {
            self.ask(&format!("terminate_client {server} {pid}"))?;
        }
        Ok(())
    }

    /// Gives the daemon a command, and returns its answer.
    fn ask(&self, line: &str) -> io::Result<String> {
        let mut answer = tempfile::tempfile_in(&self.folder)?;
        let mut front_end = command(&self.program, &self.folder);
        let mut front_end = front_end.stdin(Stdio::piped()).stdout(answer.try_clone()?).spawn()?;
        // If this fails, the process has ended already.
        let _ = front_end.stdin.take().map(|mut input| writeln!(input, "{line}"));
        if !holds_soon(|| has_exited(&mut front_end)) {
            front_end.kill()?;
            front_end.wait()?;
            return Err(ErrorKind::TimedOut.into());
        }
        answer.rewind()?;
        io::read_to_string(answer)
    }
}

/// Connects a socket to the daemon that has `folder`.
pub fn connect(folder: &Path, socket: &OwnedFd) -> io::Result<()> {
    Ok(rustix::net::connect(socket, &SocketAddrUnix::new(folder.join(MPS_SOCKET))?)?)
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.is_running() && self.ask("quit").is_ok() && holds_soon(|| !self.is_running()) {
            return;
        }
        // The MPS server is in the daemon's process group, and would outlive a daemon that has crashed.
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        let _ = self.process.wait();
    }
}
