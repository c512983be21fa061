//! The numbers by which the server's parts name sessions, GPUs and connections.

use std::fmt;

/// A session's key in the table. Keys count up, so they order sessions by age. Users see another, random id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionKey(pub u64);

/// A GPU's position among the server's GPUs. It prints as a bare number.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct GpuIndex(pub usize);

/// A GPU's position among the GPUs of one session. Workers name their GPUs this way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceIndex(pub usize);

/// An accepted connection. Ids count up, so they order connections by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

impl GpuIndex {
    /// Returns the indices of a server that has `count` GPUs.
    pub fn all(count: usize) -> impl Iterator<Item = GpuIndex> {
        (0..count).map(GpuIndex)
    }

    /// Returns the index as control messages and tokens have it.
    pub fn number(self) -> u32 {
        self.0 as u32
    }
}

impl fmt::Display for GpuIndex {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.0, out)
    }
}

impl fmt::Debug for GpuIndex {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
