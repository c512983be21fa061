//! The helper's process. It runs one tenant's daemon for as long as any worker is connected.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, anyhow};
use outboard_protocol::supervisor::{Channel, Layers, MpsAnswer, MpsRequest, MpsSetup};
use parking_lot::Mutex;
use rustix::net::Shutdown;

use super::daemon::{self, Daemon};
use crate::mps_programs::MpsPrograms;

/// What the processes of MPS need of the machine's files, beside what a worker needs.
pub struct MpsPlace<'a> {
    /// The folder for their sockets.
    pub folder: &'a Path,
    /// Their programs.
    pub programs: [&'a Path; 2],
}

struct Helper<'a> {
    folder: &'a Path,
    /// The programs, or why they cannot be run.
    programs: Result<MpsPrograms, String>,
    daemon: Mutex<Option<Daemon>>,
}

/// Serves as the helper of the server at the other end of `setup`. MPS gets `folder`, which must be empty.
///
/// `confine` puts the calling thread, and all that it starts, into the given layers of a sandbox.
pub fn run_mps_helper(
    setup: Channel,
    folder: &Path,
    confine: impl FnOnce(Layers, MpsPlace) -> Result<()> + Send,
) -> Result<()> {
    let (MpsSetup { layers }, mut files) = setup.receive().context("the helper is started by a server")?;
    let listener = UnixListener::from(files.pop().context("the server sent no socket")?);
    let prepare = || -> Result<MpsPrograms> {
        let programs = MpsPrograms::find()?;
        if let Some(layers) = layers {
            confine(layers, MpsPlace { folder, programs: [&programs.control, &programs.server] })?;
        }
        Ok(programs)
    };
    let serve = || {
        let programs = prepare().map_err(|error| format!("{error:#}"));
        Helper { folder, programs, daemon: Mutex::new(None) }.serve(&listener);
    };
    // The caller's thread stays outside the sandbox, so that it can delete the folder.
    thread::scope(|scope| scope.spawn(serve).join()).map_err(|_| anyhow!("the helper has panicked"))
}

impl Helper<'_> {
    /// Answers each connection on a thread of its own. Returns when the last has closed.
    fn serve(&self, listener: &UnixListener) {
        // The count is `None` once the last connection has closed. For a later one, the server starts another helper.
        let connection_count = Mutex::new(Some(0));
        thread::scope(|scope| {
            while let Ok((socket, _)) = listener.accept() {
                match &mut *connection_count.lock() {
                    Some(count) => *count += 1,
                    None => continue,
                }
                scope.spawn(|| {
                    self.converse(&Channel::from(OwnedFd::from(socket)));
                    let mut count = connection_count.lock();
                    *count = count.map(|count| count - 1).filter(|count| *count > 0);
                    if count.is_none() {
                        // This ends the wait for connections.
                        let _ = rustix::net::shutdown(listener, Shutdown::Read);
                    }
                });
            }
        });
    }

    fn converse(&self, channel: &Channel) {
        while let Ok((request, files)) = channel.receive() {
            let done = match request {
                MpsRequest::Start => self.start(),
                MpsRequest::Connect => files.iter().try_for_each(|socket| daemon::connect(self.folder, socket)),
                MpsRequest::Terminate { pid } => self.daemon.lock().iter().try_for_each(|it| it.terminate_client(pid)),
            };
            let answer: MpsAnswer = done.map_err(|error| error.to_string());
            if channel.tell(&answer).is_err() {
                return;
            }
        }
    }

    fn start(&self) -> io::Result<()> {
        let programs = self.programs.as_ref().map_err(|cause| io::Error::other(cause.clone()))?;
        let mut daemon = self.daemon.lock();
        daemon.take_if(|daemon| !daemon.is_running());
        if daemon.is_none() {
            *daemon = Some(Daemon::start(programs, self.folder)?);
        }
        Ok(())
    }
}
