//! The client's record of each mirror, and the state of host memory as a whole.

use std::collections::BTreeMap;

use outboard_base::Set;
use outboard_protocol::calls::{PatchRound, StreamId, shadow};
use parking_lot::Mutex;

use crate::hostmem::regions::{GpuAccess, Region, RegionSource, Regions};
use crate::process::ids;
use crate::queue::send::HasQueue;
use crate::ranges::Ranges;
use crate::sys::pages::ShadowedPages;
use crate::sys::write_watch::WriteWatch;
use crate::transport::session::{Session, Ticket};

/// Host addresses are handed out in blocks of this size, which is no smaller than a page at either end.
pub const BLOCK_BYTES: u64 = 64 << 10;
/// Data is searched for host addresses, and small numbers are common in data. So this much is left out at the start of
/// a session's host addresses, which makes the lower half of each address a large number.
const SKIPPED_ADDRESS_BYTES: u64 = 0x9e40_0000;

/// The client's end of one mirror.
pub struct Mirror {
    /// The program's memory, with its shadow copy.
    pub memory: ShadowedPages,
    /// Tells the mirror from an earlier one at its address.
    pub serial: u64,
    /// Tells which pages need comparing. Without a watch, all do.
    pub watch: Option<WriteWatch>,
}

/// What the receiver and the sender thread use of one session's mirrors.
///
/// Its lock is taken after the client's, and is never held while sending.
#[derive(Default)]
pub struct MirrorTable {
    /// By device address.
    pub all: BTreeMap<u64, Mirror>,
    /// Whether kernels are running, which may be polling a mirror.
    pub is_gpu_busy: bool,
    /// Whether the sender thread is refreshing the mirrors.
    pub is_refreshing: bool,
}

impl MirrorTable {
    /// Returns all mirrors with their addresses, in the order in which their changes are collected.
    pub fn in_reading_order(&mut self) -> Vec<(u64, &mut Mirror)> {
        let mut mirrors = Vec::from_iter(self.all.iter_mut().map(|(address, mirror)| (*address, mirror)));
        mirrors.sort_by_key(|(address, mirror)| shadow::reading_order(*address, mirror.memory.len_bytes()));
        mirrors
    }
}

/// A session, with its table of mirrors.
#[derive(Clone, Copy)]
pub struct SessionMirrors {
    /// The session.
    pub session: &'static Session,
    /// The table.
    pub table: &'static Mutex<MirrorTable>,
}

/// What the client's lock guards of one session's host memory.
pub struct SessionHostMemory {
    /// The session's mirrors.
    pub mirrors: SessionMirrors,
    /// The session's unused host addresses.
    pub free_addresses: Ranges,
    /// The size of all the session's mirrors together.
    pub mirrored_bytes: usize,
    /// The last round of patches that the sender thread has begun.
    pub last_round: PatchRound,
    /// The last round whose patches have all been sent.
    pub finished_round: PatchRound,
    /// The streams that have been told to wait for the next round. If there are any, that round has been asked for.
    pub awaiting_next_round: Set<StreamId>,
    /// Unfinished downloads to memory that has become mirrored since. Their bytes reach the mirror by way of the
    /// client.
    pub downloads: Vec<Ticket>,
}

/// All host memory that CUDA knows.
#[derive(Default)]
pub struct HostMemory {
    /// The allocations and registrations.
    pub regions: Regions,
    /// By the session's number.
    sessions: Vec<SessionHostMemory>,
}

/// The client's lock, held, with access to the [`HostMemory`].
pub trait HasHostMemory: HasQueue {
    /// Returns the host memory.
    fn host(&mut self) -> &mut HostMemory;
}

impl HostMemory {
    /// Adds the next session.
    pub fn add_session(&mut self, mirrors: SessionMirrors) {
        let mut addresses = mirrors.session.addresses.host.clone();
        if addresses.end - addresses.start > 64 * SKIPPED_ADDRESS_BYTES {
            addresses.start += SKIPPED_ADDRESS_BYTES;
        }
        self.sessions.push(SessionHostMemory {
            mirrors,
            free_addresses: Ranges::of(addresses),
            mirrored_bytes: 0,
            last_round: PatchRound(0),
            finished_round: PatchRound(0),
            awaiting_next_round: Set::default(),
            downloads: Vec::new(),
        });
    }

    /// Returns one session's part.
    pub fn of(&mut self, session: &Session) -> &mut SessionHostMemory {
        &mut self.sessions[session.number]
    }

    /// Adds a region as one that the worker mirrors, and starts to track the program's stores to it.
    pub fn add_mirrored(&mut self, region: Region) {
        let address = region.device_words().start;
        let memory = ShadowedPages::new(region.pages.clone(), region.len_bytes);
        let len_bytes = memory.len_bytes();
        let own = self.of(region.context.session);
        own.mirrored_bytes += len_bytes;
        let watch = match region.source {
            // The program's own pages may be shared with something that writes them behind this process's back.
            RegionSource::Registered => None,
            _ => WriteWatch::new(region.address, len_bytes),
        };
        own.mirrors.table.lock().all.insert(address, Mirror { memory, serial: ids::new_number(), watch });
        self.regions.insert(Region { access: GpuAccess::Mirrored, ..region });
    }

    /// Gives the addresses of a region's alias back to its session, if the region has an alias.
    pub fn free_alias(&mut self, region: &Region) {
        if region.has_alias() {
            let start = region.device_address / BLOCK_BYTES * BLOCK_BYTES;
            let end = (region.device_address + region.len_bytes).next_multiple_of(BLOCK_BYTES);
            self.of(region.context.session).free_addresses.give(start..end);
        }
    }

    /// Takes out the region that begins at a host address, and stops tracking its mirror if it has one.
    pub fn remove(&mut self, address: u64) -> Option<Region> {
        let region = self.regions.remove(address)?;
        let mirror_address = region.device_words().start;
        let own = self.of(region.context.session);
        if let Some(mirror) = own.mirrors.table.lock().all.remove(&mirror_address) {
            own.mirrored_bytes -= mirror.memory.len_bytes();
        }
        Some(region)
    }
}
