//! What a server and its workers say to each other. Both are the same executable, so nothing here is versioned.
//!
//! There are two sockets, so that an order never waits behind a question. On the first, which is the worker's standard
//! input, the server sends a [`Setup`] and then [`Order`]s. On the second the worker sends [`Notice`]s, and reads the
//! answer to those that have one. A tenant may be able to take over its worker, so the server trusts none of it.

use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use outboard_link::{Contact, MAX_DESCRIPTORS, WorkerCredentials, receive_with_descriptors, send_with_descriptors};
pub use outboard_sched::{Status, Terms};
use outboard_wire::control::{self, Card, ReadError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_FILES: usize = 200;

/// Comes with the socket for notices and, if there is a simulation, the file in which it counts memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    pub simulation: Option<Simulation>,
    pub sandbox: Option<Sandbox>,
    /// Measure each GPU's free memory too. No order follows.
    pub probe: bool,
    /// Try the driver out too. No order follows.
    pub trial: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Simulation {
    pub devices: usize,
    pub memory_bytes: u64,
    pub compute_capability: (u32, u32),
    /// Set by the server.
    pub identity: u64,
    pub skip_unknown_kernels: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sandbox {
    /// A folder that must stay out of reach.
    pub state_dir: PathBuf,
    /// A cache of compiled code for all tenants, and the one folder that may be written.
    pub jit_cache: Option<PathBuf>,
    /// Or else each tenant has its own. This is a folder beside theirs, which this one worker uses until it has a
    /// tenant. Set by the server.
    pub spare_jit_cache: Option<PathBuf>,
    /// Whether the server should rather not start than give up a layer.
    pub required: bool,
    pub layers: Layers,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layers {
    /// Root becomes `nobody`.
    pub user: bool,
    /// Landlock.
    pub files: bool,
    /// Seccomp.
    pub calls: bool,
}

impl Layers {
    pub const ALL: Layers = Layers { user: true, files: true, calls: true };
}

/// What the kernel enforces of a worker's sandbox.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Confinement {
    /// The user that the worker runs as.
    pub user: u32,
    /// Whether its system calls are filtered.
    pub seccomp: bool,
    /// How far its files are restricted.
    pub landlock: Landlock,
    /// Whether neither Landlock nor permissions keep it from the server's files.
    pub reaches_state: bool,
}

/// How much of Landlock applies to a worker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Landlock {
    /// Every rule.
    Whole,
    /// The rules on files. The kernel lacks some later ones, for which seccomp stands in.
    Older,
    /// The kernel has none, or the layer was given up.
    Absent,
}

impl std::fmt::Display for Confinement {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let seccomp = if self.seccomp { "under seccomp" } else { "WITHOUT seccomp" };
        let landlock = match self.landlock {
            Landlock::Whole => "Landlock",
            Landlock::Older => "as much of Landlock as this kernel has",
            Landlock::Absent => "WITHOUT Landlock, so they reach all of that user's files",
        };
        write!(out, "as user {}, {seccomp} and {landlock}", self.user)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// With no credentials the client is on this host, and a socket to it comes along. Otherwise the file of the
    /// tenant's cache may. With `jit_cache`, the tenant's folder for compiled code comes after that.
    Start {
        devices: Vec<GrantedDevice>,
        credentials: Option<WorkerCredentials>,
        grace: Duration,
        cache_bytes: u64,
        max_handles: usize,
        jit_cache: bool,
    },
    /// Comes with a TCP connection for the session's link.
    Connection,
    /// The scheduler's newest word.
    Terms(Terms),
    /// Comes with the file for what the worker may not keep in host memory.
    Spill,
}

#[derive(Serialize, Deserialize)]
pub struct GrantedDevice {
    pub ordinal: i32,
    pub memory_bytes: u64,
    pub context_bytes: u64,
}

/// Whether a spare worker makes its context ahead, which is most of a program's start. It must be known which GPU its
/// session will use, and that GPU must be able to spare the memory.
pub fn spare_holds_context(cards: &[Card]) -> bool {
    matches!(cards, [only] if !only.simulated && only.total_bytes >= 15 << 30)
}

/// A worker's first message on the socket for notices. An error is one line for the operator.
pub type Started = Result<Inventory, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub cuda_version: i32,
    pub cards: Vec<Card>,
    /// From a probe of real GPUs: what is free on each beside one context, or why that is not known.
    pub free_bytes: Vec<Result<u64, String>>,
    /// Absent outside the sandbox.
    pub confinement: Option<Confinement>,
    /// From a trial: what did not work.
    pub trial_failure: Option<String>,
}

/// `device` indexes the devices of [`Order::Start`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Answered with a `u64` and the newest [`Terms`].
    RequestMemory {
        device: usize,
        need_bytes: u64,
        want_bytes: u64,
    },
    ReturnMemory {
        device: usize,
        bytes: u64,
    },
    /// Answered with a `u64`.
    AvailableMemory {
        device: usize,
    },
    /// Answered with a `u64`.
    EvictableMemory {
        device: usize,
    },
    /// Answered with a `bool` and the newest [`Terms`].
    FixMemory {
        device: usize,
        bytes: u64,
    },
    /// What the driver is about to hold of a device for stacks, heaps and further contexts. Answered with a `bool`.
    Overhead {
        device: usize,
        bytes: u64,
    },
    /// Asks whether the driver may take more for code and graphs. Answered with a `bool`.
    MayDriverGrow,
    /// All that the session is about to pin or mirror. Answered with a `Result<(), String>`, whose error names the limit.
    HostMemory {
        bytes: u64,
    },
    /// The connection to a client on another host has changed.
    Contact(Contact),
    /// The client has gone, and the worker is making the last of its calls.
    Finishing,
    Status(Status),
    /// Comes with the files. Answered with an `Option<[u8; 16]>`.
    Publish {
        note: Vec<u8>,
    },
    Withdraw {
        key: [u8; 16],
    },
    /// Answered with the note, as an `Option<Vec<u8>>`, and the files.
    Fetch {
        key: [u8; 16],
    },
    /// The session is over.
    Leaving {
        error: Option<String>,
    },
}

/// What a server asks the process that reads NVML.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Answered with a `Reading`.
    Read(outboard_wire::nvml::Read),
    /// Answered with each process that uses this GPU and its bytes, as an `Option<Vec<(u32, u64)>>`.
    Holders(usize),
}

/// Messages with descriptors. One thread at a time may send, and one may receive.
#[derive(Debug)]
pub struct Channel(UnixStream);

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Channel {
        Channel(socket.into())
    }
}

impl Channel {
    /// One end, and the socket from which the other is made.
    pub fn pair() -> io::Result<(Channel, OwnedFd)> {
        UnixStream::pair().map(|(near, far)| (Channel(near), far.into()))
    }

    pub fn socket(&self) -> &UnixStream {
        &self.0
    }

    /// Ends the channel for both sides, and wakes whoever waits on it.
    pub fn shut_down(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }

    pub fn send(&self, message: &impl Serialize, files: &[impl AsFd]) -> io::Result<()> {
        let mut bytes = Vec::new();
        control::encode(message, &mut bytes);
        let files: Vec<BorrowedFd> = files.iter().map(AsFd::as_fd).collect();
        let mut batches = files.chunks(MAX_DESCRIPTORS);
        if files.len() > MAX_FILES || batches.len() > bytes.len() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "too many descriptors for one message"));
        }
        let mut sent = 0;
        while sent < bytes.len() {
            let batch = batches.next().unwrap_or_default();
            // Each further batch needs a byte of its own to travel with.
            sent += send_with_descriptors(&self.0, &bytes[sent..bytes.len() - batches.len()], batch)?;
        }
        Ok(())
    }

    pub fn tell(&self, message: &impl Serialize) -> io::Result<()> {
        self.send(message, &[] as &[OwnedFd])
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>), ReadError> {
        struct Collecting<'a>(&'a UnixStream, Vec<OwnedFd>);
        impl Read for Collecting<'_> {
            fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
                let count = receive_with_descriptors(self.0, bytes, &mut self.1)?;
                if self.1.len() > MAX_FILES { Err(io::Error::other("too many descriptors")) } else { Ok(count) }
            }
        }
        let mut reader = Collecting(&self.0, Vec::new());
        Ok((control::read(&mut reader, MAX_MESSAGE_BYTES)?, reader.1))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    #[test]
    fn many_files_arrive_in_order_and_with_their_own_message() {
        let (near, far) = Channel::pair().unwrap();
        let file = |number: u8| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&[number]).and_then(|()| file.rewind()).unwrap();
            file
        };
        near.tell(&1).unwrap();
        near.send(&Notice::Publish { note: vec![] }, &(0..200).map(file).collect::<Vec<_>>()).unwrap();
        near.send(&3, &[file(7)]).unwrap();
        let far = Channel::from(far);
        let contents = || {
            let (_, files) = far.receive::<serde_json::Value>().unwrap();
            let read = |file| io::BufReader::new(std::fs::File::from(file)).bytes().next().unwrap().unwrap();
            files.into_iter().map(read).collect::<Vec<u8>>()
        };
        assert_eq!([contents(), contents(), contents()], [vec![], (0..200).collect(), vec![7]]);
    }
}
