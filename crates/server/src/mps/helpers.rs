//! A server's end of its tenants' helpers. It finds them by their sockets in the state folder, as the next server will.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use outboard_base::files;
use outboard_protocol::supervisor::{Channel, Layers, MpsAnswer, MpsRequest, MpsSetup};
use parking_lot::Mutex;

use crate::config::Launcher;
use crate::state_dir::StateDir;
use crate::tokens;
use crate::workers::keep_needed_variables;

/// How long a helper may take to answer. It gives up on MPS sooner than this.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// The way to the helpers of all tenants.
pub struct MpsHelpers {
    folder: PathBuf,
    launcher: Launcher,
    layers: Option<Layers>,
    /// Is held while a helper is looked for and started, so that no tenant gets two.
    starting: Mutex<()>,
}

impl MpsHelpers {
    /// `launcher` makes a helper's command, and `layers` are those of the workers' sandbox.
    pub fn new(state_dir: &StateDir, launcher: Launcher, layers: Option<Layers>) -> MpsHelpers {
        MpsHelpers { folder: state_dir.path().join("mps"), launcher, layers, starting: Mutex::new(()) }
    }

    /// Starts a tenant's MPS unless it is running, and returns the connection that one worker is to have.
    pub fn join(&self, tenant: &str) -> io::Result<Channel> {
        let _starting = self.starting.lock();
        let ask_to_start = |socket| ask(socket, &MpsRequest::Start);
        let (channel, answer) = match self.at_socket(tenant, UnixStream::connect).and_then(ask_to_start) {
            Ok(answered) => answered,
            // There is no helper, or it is just ending.
            Err(_) => ask_to_start(self.start_helper(tenant)?)?,
        };
        answer.map(|()| channel).map_err(io::Error::other)
    }

    /// Has a tenant's MPS, if it has any, stop the work of a worker that is about to be killed.
    pub fn terminate(&self, tenant: &str, pid: u32) {
        let Ok(socket) = self.at_socket(tenant, UnixStream::connect) else { return };
        if let Ok((_, Err(error))) = ask(socket, &MpsRequest::Terminate { pid }) {
            log::warn!("MPS did not stop the work of worker {pid}, so other programs of {tenant} may fail: {error}");
        }
    }

    /// Starts a helper, and returns its first connection.
    fn start_helper(&self, tenant: &str) -> io::Result<UnixStream> {
        files::create_private_dir(&self.folder)?;
        let _ = self.at_socket(tenant, fs::remove_file);
        let listener = self.at_socket(tenant, UnixListener::bind)?;
        // With this waiting in the backlog, the helper has a last connection to close even if the server dies now.
        let first_connection = self.at_socket(tenant, UnixStream::connect)?;
        let (setup, helpers_end) = Channel::pair()?;
        setup.send(&MpsSetup { layers: self.layers }, &[listener])?;
        let mut command = (self.launcher)();
        keep_needed_variables(&mut command, &["PATH", "TMPDIR"]);
        // The command returns once the helper runs in the background.
        let ended = command.stdin(helpers_end).stdout(Stdio::null()).output()?;
        if !ended.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&ended.stderr).trim()));
        }
        Ok(first_connection)
    }

    /// Calls `act` with a path of a tenant's socket. It leads through `/proc`, as a socket's path holds only 107 bytes.
    fn at_socket<T>(&self, tenant: &str, act: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(&self.folder)?;
        act(format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), tokens::hash(tenant)))
    }
}

/// Makes a request on a new connection, and returns the connection with the answer.
fn ask(socket: UnixStream, request: &MpsRequest) -> io::Result<(Channel, MpsAnswer)> {
    socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    let channel = Channel::from(OwnedFd::from(socket));
    channel.tell(request)?;
    let (answer, _) = channel.receive::<MpsAnswer>().map_err(io::Error::other)?;
    Ok((channel, answer))
}
