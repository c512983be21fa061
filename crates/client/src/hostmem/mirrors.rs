//! The state of host memory as a whole, which the client's lock guards.

use std::ops::Range;

use outboard_base::{Map, Set};
use outboard_protocol::calls::{PatchRound, StreamId};

use crate::hostmem::card::staging::Staging;
use crate::hostmem::regions::{GpuAccess, Region, RegionSource, Regions};
use crate::hostmem::table::{Memory, SessionMirrors};
use crate::queue::send::HasQueue;
use crate::ranges::Ranges;
use crate::sys::pages::ShadowedPages;
use crate::sys::paging::SLICE_BYTES;
use crate::sys::write_watch::WriteWatch;
use crate::transport::session::{Session, Ticket};

/// Host addresses are handed out in blocks of this size, which is no smaller than a page at either end.
pub const BLOCK_BYTES: u64 = 64 << 10;
/// Data is searched for host addresses, and small numbers are common in data. So this much is left out at the start of
/// a session's host addresses, which makes the lower half of each address a large number.
const SKIPPED_ADDRESS_BYTES: u64 = 0x9e40_0000;

/// What the client's lock guards of one session's host memory.
pub struct SessionHostMemory {
    /// The session's mirrors.
    pub mirrors: SessionMirrors,
    /// The session's unused host addresses.
    pub free_addresses: Ranges,
    /// The unused addresses for card mirrors, as distances from the end of their part. They are taken from that end, so
    /// that all addresses of host memory lie close together, and few other numbers look like one.
    free_card_distances: Ranges,
    /// How many mirrors the session has.
    pub mirror_count: usize,
    /// How many of those are card mirrors.
    pub card_mirror_count: usize,
    /// On one host, the shared pages through which large paged mirrors are filled.
    pub staging: Option<Staging>,
    /// The last round of patches that the sender thread has begun.
    pub last_round: PatchRound,
    /// The last round whose patches have all been sent.
    pub finished_round: PatchRound,
    /// The round that began with no work unfinished, for as long as all later work waits for it.
    pub exclusive_round: Option<PatchRound>,
    /// The streams that have been told to wait for the next round. If there are any, that round has been asked for.
    pub awaiting_next_round: Set<StreamId>,
    /// Unfinished downloads to memory that has become mirrored since. Their bytes reach the mirror by way of the
    /// client.
    pub downloads: Vec<Ticket>,
    /// Pointers that the sender thread has found and could not follow. The next work that is queued follows them.
    pub postponed_pointers: Set<u64>,
}

impl SessionHostMemory {
    /// Takes addresses for a card mirror. A large one gets whole pages of the GPU, so that it shares no chunk.
    pub fn take_card_addresses(&mut self, len_bytes: u64) -> Option<Range<u64>> {
        let alignment = if len_bytes >= SLICE_BYTES { SLICE_BYTES } else { BLOCK_BYTES };
        let distances = self.free_card_distances.take(len_bytes.checked_next_multiple_of(alignment)?, alignment)?;
        Some(self.reflect(distances))
    }

    /// Gives back what [`SessionHostMemory::take_card_addresses`] gave.
    pub fn give_card_addresses(&mut self, addresses: Range<u64>) {
        self.free_card_distances.give(self.reflect(addresses));
    }

    /// Turns addresses into distances, or distances into addresses.
    fn reflect(&self, range: Range<u64>) -> Range<u64> {
        let end = self.mirrors.session.addresses.mirrors.end;
        end - range.end..end - range.start
    }
}

/// The parts of one of NCCL's allocations that its network plugin sends or receives, and that have no mirror.
#[derive(Default)]
pub struct NetworkBuffers {
    /// All that have been registered, by their addresses.
    pub all: Vec<Range<u64>>,
    /// Those that are sent, and that the program has not been seen to read.
    pub unread: Vec<Range<u64>>,
}

/// All host memory that CUDA knows.
#[derive(Default)]
pub struct HostMemory {
    /// The allocations and registrations.
    pub regions: Regions,
    /// The regions that are [NCCL's network memory](super::network_memory), by their addresses.
    pub network_memory: Map<u64, NetworkBuffers>,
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
        let card_addresses = &mirrors.session.addresses.mirrors;
        self.sessions.push(SessionHostMemory {
            mirrors,
            free_addresses: Ranges::of(addresses),
            free_card_distances: Ranges::of(0..card_addresses.end - card_addresses.start),
            staging: None,
            mirror_count: 0,
            card_mirror_count: 0,
            exclusive_round: None,
            last_round: PatchRound(0),
            finished_round: PatchRound(0),
            awaiting_next_round: Set::default(),
            downloads: Vec::new(),
            postponed_pointers: Set::default(),
        });
    }

    /// Returns the mirrors of all sessions.
    pub fn session_mirrors(&self) -> impl Iterator<Item = SessionMirrors> {
        self.sessions.iter().map(|own| own.mirrors)
    }

    /// Returns one session's part.
    pub fn of(&mut self, session: &Session) -> &mut SessionHostMemory {
        &mut self.sessions[session.number]
    }

    /// Adds a region as one that the worker mirrors in host memory, and starts to track the program's stores to it.
    ///
    /// `known` are the bytes that the mirror starts with, if those are not zeros.
    pub fn add_mirrored(&mut self, region: Region, known: &[u8]) {
        let address = region.device_words().start;
        let mut memory = ShadowedPages::new(region.pages.clone(), region.range());
        memory.start_from(known);
        let own = self.of(region.context.session);
        own.mirror_count += 1;
        let watch = match region.source {
            // The program's own pages may be shared with something that writes them behind this process's back.
            RegionSource::Registered => None,
            _ => WriteWatch::new(&region.pages),
        };
        own.mirrors.table.lock().insert(address, Memory::Host(memory), watch);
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

    /// Takes out the region that begins at a host address, and stops tracking its mirror if that is in host memory.
    pub fn remove(&mut self, address: u64) -> Option<Region> {
        let region = self.regions.remove(address)?;
        let mirror_address = region.device_words().start;
        let is_in_parts = self.network_memory.remove(&address).is_some();
        let own = self.of(region.context.session);
        if is_in_parts {
            own.mirrors.table.lock().remove_all_in(region.range());
            own.mirror_count -= usize::from(region.access == GpuAccess::Mirrored);
        } else if region.access == GpuAccess::OnCard || own.mirrors.table.lock().remove(mirror_address) {
            own.mirror_count -= 1;
        }
        own.card_mirror_count -= usize::from(region.access == GpuAccess::OnCard);
        Some(region)
    }
}
