//! Processes that a command starts beside itself: detached servers, which outlive the command, private servers, which
//! never do, and a server's own children.
//!
//! Such a server writes one [`Report`] to its standard output, when it is ready or has failed.

use std::ffi::{OsStr, OsString};
use std::fs::Permissions;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use outboard_link::Address;
use outboard_pool::servers;
use outboard_server::state_dir::StateDir;
use tempfile::TempDir;

use crate::{libraries, sys};

/// What a server that is started by another command would have printed, or its error.
pub type Report = Result<String, String>;

/// The longest path of a folder for temporary files that is used. A socket goes below it, whose path holds at most 107
/// bytes.
const MAX_TEMPORARY_PATH_BYTES: usize = 70;

/// Returns a command that runs this program again.
pub fn this_program() -> Result<Command> {
    Ok(Command::new(std::env::current_exe().context("cannot find this program's own file")?))
}

/// Returns a hidden command of this program, for a server to start. It finds NVIDIA's libraries, and never Outboard's.
pub fn beside_the_driver(hidden_command: &str) -> Command {
    // The program's own path may by now hold another release.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("outboard").arg(hidden_command);
    match libraries::search_path_without_ours() {
        Some(path) => command.env("LD_LIBRARY_PATH", path),
        None => command.env_remove("LD_LIBRARY_PATH"),
    };
    // In this layout the driver puts variables far from where Linux puts a client's own memory, so one address never
    // names both. Where the layout cannot be chosen, as in Docker, such a clash is merely unlikely.
    sys::process::use_legacy_address_layout(&mut command);
    command
}

/// Leaves the terminal and the process group, and closes the descriptors that the starter left open.
pub fn stand_apart() {
    let _ = rustix::process::setsid();
    sys::process::close_inherited_descriptors();
}

/// Waits until a server is ready, and returns what it has to say.
fn await_report(server: &mut Child) -> Result<String> {
    let mut line = String::new();
    BufReader::new(server.stdout.take().context("the server has no output")?).read_line(&mut line)?;
    match serde_json::from_str::<Report>(&line) {
        Ok(Ok(banner)) => Ok(banner),
        Ok(Err(error)) => {
            server.wait()?;
            bail!(error)
        }
        Err(_) => bail!("the server ended while starting ({})", server.wait()?),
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

/// Makes a private folder that is deleted when it is dropped. Its path is short enough for a socket.
pub fn temporary_folder() -> Result<TempDir> {
    let mut parent = std::path::absolute(std::env::temp_dir())?;
    if parent.as_os_str().len() > MAX_TEMPORARY_PATH_BYTES {
        parent = "/tmp".into();
    }
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("outboard-").permissions(private).tempdir_in(&parent);
    folder.with_context(|| format!("cannot make a folder in {}; set TMPDIR", parent.display()))
}

/// A server for this process alone. It runs until its standard input closes, which also happens if this process dies.
pub struct PrivateServer {
    child: Child,
    folder: TempDir,
}

impl PrivateServer {
    /// Starts `outboard serve` with `arguments` in a temporary folder, and returns once it is ready.
    pub fn start(arguments: &[OsString]) -> Result<PrivateServer> {
        let folder = temporary_folder()?;
        let mut command = this_program()?;
        command.args(["serve", "--role", "private", "--state-dir"]).arg(folder.path()).args(arguments);
        // The program's client applies this variable. If the driver did too, device 1 would mean the second of a list
        // of one.
        command.env_remove("CUDA_VISIBLE_DEVICES");
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut server = PrivateServer { child, folder };
        await_report(&mut server.child)?;
        Ok(server)
    }

    /// Returns the address of the server's socket.
    pub fn address(&self) -> Address {
        servers::in_state_dir(self.folder.path())
    }
}

impl Drop for PrivateServer {
    fn drop(&mut self) {
        // Waiting for the server closes its standard input, which stops it.
        let _ = self.child.wait();
    }
}
