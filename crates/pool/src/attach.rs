//! Opens the sessions of one client process.

use outboard_link::Link;

pub struct Attached {
    pub sessions: Vec<Session>,
    /// In the order in which the program numbers them, before `CUDA_VISIBLE_DEVICES`.
    pub devices: Vec<Device>,
}

pub struct Session {
    pub link: Link,
    /// The server's address, without its token.
    pub server: String,
}

#[derive(Clone, Debug)]
pub struct Device {
    /// An index into [`Attached::sessions`].
    pub session: usize,
    /// The device's place in that session's grant.
    pub index: usize,
    pub uuid: [u8; 16],
    /// Domain, bus and device.
    pub pci: [u32; 3],
}

/// Displays as one line for the user.
#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error("no server is known; run `outboard join ADDRESS`, or set OUTBOARD_SERVER")]
    NoPool,
}

/// Opens one session on each server that holds one of this process's GPUs.
pub fn attach() -> Result<Attached, AttachError> {
    Err(AttachError::NoPool)
}
