//! Servers that another command starts: detached ones, which outlive it, and private ones, which never do.
//!
//! Such a server writes one [`Report`] to its standard output, when it is ready or has failed.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use outboard_link::Address;
use outboard_pool::servers;
use outboard_server::state_dir::StateDir;
use tempfile::TempDir;

/// What the server would have printed, or its error.
pub type Report = Result<String, String>;

/// A socket's path holds at most 107 bytes.
const MAX_TEMPORARY_PATH_BYTES: usize = 70;

pub fn this_program() -> Result<Command> {
    Ok(Command::new(std::env::current_exe().context("cannot find this program's own file")?))
}

/// A hidden command of this program, for a server to start. It finds NVIDIA's libraries, and never ours.
pub fn beside_the_driver(hidden_command: &str) -> Command {
    // Not the file's name, under which there may by now be another release.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("outboard").arg(hidden_command);
    match crate::libraries::search_path_without_ours() {
        Some(path) => command.env("LD_LIBRARY_PATH", path),
        None => command.env_remove("LD_LIBRARY_PATH"),
    };
    // The driver then puts variables far from where Linux puts a client's own memory, so that one address never names
    // both. Where the layout cannot be chosen, as in Docker, such a clash is merely unlikely.
    // SAFETY: one system call, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::personality(libc::ADDR_COMPAT_LAYOUT as _);
            Ok(())
        })
    };
    command
}

/// Leaves the terminal and the process group, and closes what the starter left open. It must come first in `main`.
pub fn stand_apart() {
    let _ = rustix::process::setsid();
    // SAFETY: this early, nothing in the process owns a descriptor beyond the standard three.
    unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) };
}

fn await_report(child: &mut Child) -> Result<String> {
    let mut line = String::new();
    BufReader::new(child.stdout.take().context("the server has no output")?).read_line(&mut line)?;
    match serde_json::from_str::<Report>(&line) {
        Ok(Ok(banner)) => Ok(banner),
        Ok(Err(error)) => child.wait().map_err(Into::into).and(Err(anyhow!(error))),
        Err(_) => Err(anyhow!("the server ended while starting ({})", child.wait()?)),
    }
}

/// Starts `outboard serve` with `arguments`, and returns what it has to say once clients can connect.
pub fn detach(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>, state_dir: &StateDir) -> Result<String> {
    state_dir.create()?;
    let path = state_dir.log();
    let log = std::fs::File::options().create(true).append(true).mode(0o600).open(&path);
    let log = log.with_context(|| format!("cannot open {}", path.display()))?;
    let mut command = this_program()?;
    command.args(["serve", "--role", "detached"]).args(arguments);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).spawn()?;
    let banner = await_report(&mut child)?;
    Ok(format!("{banner}\nRunning as process {}, with its log in {}", child.id(), path.display()))
}

pub fn temporary_folder() -> Result<TempDir> {
    let parent = Some(std::path::absolute(std::env::temp_dir())?);
    let parent = parent.filter(|it| it.as_os_str().len() <= MAX_TEMPORARY_PATH_BYTES).unwrap_or("/tmp".into());
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("outboard-").permissions(private).tempdir_in(&parent);
    folder.with_context(|| format!("cannot make a folder in {}; set TMPDIR", parent.display()))
}

/// A server for this process alone. It runs until its standard input closes, which this process's death does too.
pub struct PrivateServer {
    child: Child,
    folder: TempDir,
}

impl PrivateServer {
    pub fn start(arguments: &[OsString]) -> Result<PrivateServer> {
        let folder = temporary_folder()?;
        let mut command = this_program()?;
        command.args(["serve", "--role", "private", "--state-dir"]).arg(folder.path()).args(arguments);
        // The program's client applies it. If the driver did too, device 1 would mean the second of a list of one.
        command.env_remove("CUDA_VISIBLE_DEVICES");
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut server = PrivateServer { child, folder };
        await_report(&mut server.child)?;
        Ok(server)
    }

    pub fn address(&self) -> Address {
        servers::in_state_dir(self.folder.path())
    }
}

impl Drop for PrivateServer {
    fn drop(&mut self) {
        // Waiting closes its standard input.
        let _ = self.child.wait();
    }
}
