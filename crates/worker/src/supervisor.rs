//! What a worker is given, and what it asks of the server that started it.

use std::os::fd::OwnedFd;

pub use outboard_protocol::calls::IpcKey;
pub use outboard_protocol::supervisor::Status;

/// The GPUs of one session, in the order in which its client numbers them.
#[derive(Debug)]
pub struct Grant {
    pub devices: Vec<GrantedDevice>,
    /// The file of the tenant's cache, and how many bytes it may hold.
    pub cache: Option<(std::fs::File, u64)>,
    pub max_handles: usize,
}

#[derive(Clone, Debug)]
pub struct GrantedDevice {
    /// The device's number in this process's driver.
    pub ordinal: i32,
    /// The size that the client sees as the card's.
    pub memory_bytes: u64,
    /// What the driver is taken to need for a context there.
    pub context_bytes: u64,
}

/// Memory or an event that one session offers to the others of its tenant.
#[derive(Debug)]
pub struct Parcel {
    /// At most 200.
    pub files: Vec<OwnedFd>,
    /// At most 4 KiB. The server does not read it.
    pub note: Vec<u8>,
}

/// Each call returns promptly. `device` indexes [`Grant::devices`].
pub trait Supervisor: Send {
    /// Grants between `need_bytes` and `want_bytes` more of a device's memory, or 0.
    fn request_memory(&mut self, device: usize, need_bytes: u64, want_bytes: u64) -> u64;
    fn return_memory(&mut self, device: usize, bytes: u64);
    /// The most that `request_memory` could grant now.
    fn available_memory(&mut self, device: usize) -> u64;
    /// What other sessions have been granted of a device, and could be made to take off it.
    fn evictable_memory(&mut self, device: usize) -> u64;
    /// Asks to keep a context, and this much of the granted memory, on the card for good. Less is never refused.
    fn fix_memory(&mut self, device: usize, bytes: u64) -> bool;
    /// Asks that the driver may hold this much of a device for stacks, heaps and further contexts. Less is never refused.
    fn declare_overhead(&mut self, device: usize, bytes: u64) -> bool;
    /// Whether the driver may take more device memory for code and graphs.
    fn may_driver_grow(&mut self) -> bool;
    /// Asks to hold this much of the host's memory in all. Less is never refused. An error is a line for the user.
    fn hold_host_memory(&mut self, bytes: u64) -> Result<(), String>;
    /// Does not wait for an answer, which comes through [`crate::post_terms`].
    fn report(&mut self, status: &Status);
    /// Keeps a parcel until it is withdrawn or this session ends.
    fn publish(&mut self, parcel: Parcel) -> Option<IpcKey>;
    fn withdraw(&mut self, key: IpcKey);
    fn fetch(&mut self, key: IpcKey) -> Option<Parcel>;
}
