//! The client's record of each mirror, and the state of host memory as a whole.

use std::collections::BTreeMap;

use outboard_base::Set;
use outboard_protocol::calls::{PatchRound, StreamId};
use parking_lot::Mutex;

use crate::hostmem::regions::{GpuAccess, Region, RegionSource, Regions};
use crate::process::ids;
use crate::queue::send::HasQueue;
use crate::ranges::Ranges;
use crate::sys::pages::ShadowedPages;
use crate::sys::write_watch::WriteWatch;
use crate::transport::session::{Session, Ticket};

/// Up to this size together, mirrors are compared by the launching thread. That takes less than a microsecond.
const INLINE_BYTES: usize = 8 << 10;

/// The client's end of one mirror.
pub struct Mirror {
    /// The program's memory, with its shadow copy.
    pub memory: ShadowedPages,
    /// Whether the mirror is compared at every launch. If not, the sender thread compares it.
    pub is_inline: bool,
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
    /// Whether the sender thread is refreshing the small mirrors.
    pub is_refreshing: bool,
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
    /// The device addresses of the mirrors that are compared at every launch.
    pub inline_mirrors: Vec<u64>,
    inline_bytes: usize,
    /// How many mirrors the sender thread compares.
    pub other_mirror_count: usize,
    /// The last round of patches that the sender thread has begun.
    pub last_round: PatchRound,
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
        self.sessions.push(SessionHostMemory {
            mirrors,
            free_addresses: Ranges::of(mirrors.session.addresses.host.clone()),
            inline_mirrors: Vec::new(),
            inline_bytes: 0,
            other_mirror_count: 0,
            last_round: PatchRound(0),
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
        let is_inline = own.inline_bytes + len_bytes <= INLINE_BYTES;
        if is_inline {
            own.inline_mirrors.push(address);
            own.inline_bytes += len_bytes;
        } else {
            own.other_mirror_count += 1;
        }
        let watch = match region.source {
            // The program's own pages may be shared with something that writes them behind this process's back.
            RegionSource::Registered => None,
            _ => WriteWatch::new(region.address, len_bytes),
        };
        own.mirrors.table.lock().all.insert(address, Mirror { memory, is_inline, serial: ids::new_number(), watch });
        self.regions.insert(Region { access: GpuAccess::Mirrored, ..region });
    }

    /// Takes out the region that begins at a host address, and stops tracking its mirror if it has one.
    pub fn remove(&mut self, address: u64) -> Option<Region> {
        let region = self.regions.remove(address)?;
        let mirror_address = region.device_words().start;
        let own = self.of(region.context.session);
        match own.mirrors.table.lock().all.remove(&mirror_address) {
            Some(mirror) if mirror.is_inline => {
                own.inline_mirrors.retain(|other| *other != mirror_address);
                own.inline_bytes -= mirror.memory.len_bytes();
            }
            Some(_) => own.other_mirror_count -= 1,
            None => {}
        }
        Some(region)
    }
}
