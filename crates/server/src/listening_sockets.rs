//! The sockets on which a server listens. A restart passes them on, so that no connection is refused meanwhile.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use crate::start_error::StartError;
use crate::state_dir::StateDir;

/// How many connections may wait to be accepted. The kernel lowers this to its own limit.
const BACKLOG: i32 = 4096;

/// A server's listening sockets. Each is `None` until it is bound, or if the server does without it.
#[derive(Default)]
pub struct ListeningSockets {
    /// The Unix socket in the state folder.
    pub own: Option<UnixListener>,
    /// The Unix socket for containers.
    pub guests: Option<UnixListener>,
    /// The port.
    pub tcp: Option<TcpListener>,
}

impl ListeningSockets {
    /// Sorts the sockets that the last server has passed on.
    pub fn inherit(sockets: Vec<OwnedFd>, state_dir: &StateDir) -> ListeningSockets {
        let mut sorted = ListeningSockets::default();
        for socket in sockets.into_iter().map(UnixListener::from) {
            match socket.local_addr() {
                Ok(address) if address.as_pathname() == Some(&state_dir.socket()) => sorted.own = Some(socket),
                Ok(_) => sorted.guests = Some(socket),
                Err(_) => sorted.tcp = Some(OwnedFd::from(socket).into()),
            }
        }
        sorted
    }

    /// Returns a descriptor of each socket, for the next server.
    pub fn duplicate(&self) -> io::Result<Vec<OwnedFd>> {
        let unix = self.own.iter().chain(&self.guests).map(AsFd::as_fd);
        unix.chain(self.tcp.as_ref().map(AsFd::as_fd)).map(|socket| socket.try_clone_to_owned()).collect()
    }

    /// Makes the Unix sockets, unless they are there. The caller holds the state folder's lock, so any other socket in
    /// that folder was left by a dead server.
    pub fn bind_unix(&mut self, state_dir: &StateDir, is_private: bool) -> io::Result<()> {
        let path = state_dir.socket();
        if self.own.is_some() && path.exists() {
            return Ok(());
        }
        if let Err(error) = fs::remove_file(&path)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error);
        }
        self.own = Some(UnixListener::bind(&path)?);
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        let warn = |error: &_| log::warn!("cannot make the guests' socket, so containers must use the port: {error}");
        self.guests = if is_private { None } else { state_dir.bind_guests().inspect_err(warn).ok() };
        Ok(())
    }

    /// Listens on the first of `addresses` that can be bound. If none can, the error is that of the first.
    pub fn bind_tcp(&mut self, addresses: &[SocketAddr]) -> Result<(), StartError> {
        self.tcp.take_if(|inherited| inherited.local_addr().ok().as_ref() != addresses.first());
        if self.tcp.is_some() {
            return Ok(());
        }
        let mut first_error = None;
        for &address in addresses {
            match TcpListener::bind(address) {
                Ok(listener) => {
                    rustix::net::listen(&listener, BACKLOG).map_err(io::Error::from)?;
                    self.tcp = Some(listener);
                    return Ok(());
                }
                Err(cause) => {
                    first_error.get_or_insert(StartError::Listen { address, cause });
                }
            }
        }
        first_error.map_or(Ok(()), Err)
    }
}
