//! Why a server did not start.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use outboard_base::stored::StoreError;

use crate::state_dir::StateError;

/// Why a server did not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The state folder cannot be used.
    #[error(transparent)]
    State(#[from] StateError),
    /// One of the state folder's files cannot be read or written.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The TCP port cannot be bound.
    #[error("cannot listen on {address}: {cause}; give another --listen, where port 0 takes any free one")]
    Listen {
        /// The address to listen on.
        address: SocketAddr,
        /// The system's error.
        cause: io::Error,
    },
    /// The Unix socket cannot be made.
    #[error("cannot make the socket {}: {cause}; give a --state-dir with a short path on a local disk", path.display())]
    Socket {
        /// The socket's path.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// NVIDIA's driver did not start, or found no GPU.
    #[error("no usable GPU: {0}; to try Outboard without one, give --simulate 1")]
    NoDriver(String),
    /// The simulator did not start.
    #[error("the simulated GPU did not start: {0}")]
    Simulator(String),
    /// The whole sandbox is required, and does not work.
    #[error("the whole sandbox does not work here: {0}; give --sandbox auto for as much as does, or --sandbox off")]
    Sandbox(String),
    /// A GPU cannot give the pool the size that was asked for.
    #[error("--gpu-memory is {asked}, but GPU {gpu} ({name}) allows more than {least} and at most {most}")]
    Memory {
        /// The size that was asked for.
        asked: String,
        /// The GPU's index.
        gpu: usize,
        /// The GPU's name.
        name: String,
        /// The size of one context, which the pool must pass.
        least: String,
        /// The size of the card.
        most: String,
    },
    /// More swap was asked for than the machine has memory.
    #[error("--swap is {asked}, but this machine has {most} of memory; give less, and add --spill DIR for the rest")]
    Swap {
        /// The size that was asked for.
        asked: String,
        /// The machine's memory.
        most: String,
    },
    /// The folder for spill files cannot be used.
    #[error("cannot spill to {}: {cause}; give --spill a folder on a local disk that can be written", path.display())]
    Spill {
        /// The folder.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// Sessions are running that this server could not serve.
    #[error(
        "cannot adopt the running sessions, as {0}; keep the release and the options that they have, \
         or end them first with `outboard stop`"
    )]
    Adoption(String),
    /// The pool's records cannot be used.
    #[error("{0}")]
    Records(String),
    /// The server cannot join the pool that it was invited to.
    #[error("cannot join the pool: {0}")]
    Join(String),
    /// The system refused something else, such as a thread.
    #[error("cannot start the server: {0}")]
    Local(#[from] io::Error),
}
