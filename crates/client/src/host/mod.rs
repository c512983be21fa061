//! Host memory that CUDA knows: pinned, registered and managed.
//!
//! On one host, allocated memory is the same pages in client and worker. Otherwise it starts out of the GPU's reach:
//! copies carry its bytes, and a kernel that touches it faults. Once a kernel may have been told of it, the worker
//! holds a mirror that is kept in step.

mod dirty;
pub mod managed;
pub mod mapped;
pub mod mirror;
pub mod pinned;

use std::collections::BTreeMap;
use std::ops::Range;

use crate::memory::ranges::Ranges;
use crate::prelude::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Allocated,
    Managed,
    Registered,
    /// A page of managed variables of this module or library.
    Variables(Id),
    /// A mapping of host memory from `cuMemCreate`.
    Mapping,
}

impl Source {
    /// Whether the worker's driver placed it, and so knows it as a device's. One such region may continue another.
    pub fn is_drivers(self) -> bool {
        matches!(self, Source::Variables(_) | Source::Mapping)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    None,
    Shared,
    Mirrored,
}

#[derive(Clone)]
pub struct Region {
    pub address: u64,
    /// Differs from `address` only for registered memory.
    pub device_address: u64,
    pub len_bytes: u64,
    pub context: &'static Context,
    pub source: Source,
    pub reach: Reach,
    pub flags: u32,
    pub buffer_id: u64,
    pub advice: managed::Advice,
}

impl Region {
    pub fn is_managed(&self) -> bool {
        matches!(self.source, Source::Managed | Source::Variables(_))
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.len_bytes
    }

    /// The whole words that hold it on the device, which is what the worker pins.
    fn device_words(&self) -> Range<u64> {
        self.device_address & !7..(self.device_address + self.len_bytes).next_multiple_of(8)
    }
}

#[derive(Default)]
pub struct Host {
    /// Each session's free host addresses.
    spaces: Vec<Ranges>,
    regions: BTreeMap<u64, Region>,
    /// The host address of registered memory, by its device address.
    aliases: BTreeMap<u64, u64>,
    /// How many regions the GPU can reach.
    reached: usize,
    /// By session.
    steps: Vec<mirror::Steps>,
}

impl Host {
    pub fn add_session(&mut self, session: &Session) {
        self.spaces.push(Ranges::of(session.host_range.clone()));
        self.steps.push(mirror::Steps::default());
    }

    /// The region that holds a host or device address, and the address's offset in it.
    pub fn find(&self, address: u64) -> Option<(&Region, u64)> {
        let direct = self.regions.range(..=address).next_back();
        let aliased = || {
            self.aliases.range(..=address).next_back().and_then(|(alias, host)| Some((alias, self.regions.get(host)?)))
        };
        let within = |(start, region): (&u64, _)| {
            Some((region, address - start)).filter(|(region, offset): &(&Region, _)| *offset < region.len_bytes)
        };
        direct.and_then(within).or_else(|| aliased().and_then(within))
    }

    /// Whether `len_bytes` from an offset lie in a region, or in it and those of the driver's that continue it.
    pub fn covers(&self, region: &Region, offset: u64, len_bytes: u64) -> bool {
        let next = |last: &&Region| {
            self.regions.get(&last.range().end).filter(|next| last.source.is_drivers() && next.source == last.source)
        };
        let end = (region.address + offset).saturating_add(len_bytes);
        std::iter::successors(Some(region), next).any(|region| end <= region.range().end)
    }

    pub fn is_managed(&self, address: u64) -> bool {
        self.regions.get(&address).is_some_and(|region| region.source == Source::Managed)
    }
}
