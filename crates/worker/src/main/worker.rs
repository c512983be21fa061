//! The root of a session's state. Its loop is in `dispatcher.rs`, and it makes calls in `execute.rs`.

use std::io;
use std::time::Instant;

use outboard_link::{Link, LinkHandle, Reader};
use outboard_protocol::calls::{TypedId, UserObjectId};
use outboard_protocol::supervisor::GrantedDevice;

use super::conditions::LiveConditions;
use super::intake::Intake;
use super::piece_cache::TenantCache;
use super::precedence::Precedence;
use crate::admission::Admission;
use crate::card_mirrors::CardMirrors;
use crate::completion::Tracker;
use crate::connection::{Call, ClientLink, ClientLocation, SchedulerLink, ServerChannel};
use crate::driver::Driver;
use crate::hostmem::HostMemory;
use crate::journal::{Journal, ValueKey};
use crate::objects::{Devices, Objects};
use crate::ops::Answer;
use crate::ops::batching::Batcher;
use crate::peers::Peers;
use crate::vram::DeviceMemory;

/// What the server has granted to a session.
pub struct Grant {
    /// The session's GPUs, in the order in which its client numbers them.
    pub devices: Vec<GrantedDevice>,
    /// The tenant's cache of pieces, for a client on another host.
    pub cache: Option<TenantCache>,
    /// The most driver objects that the session may have.
    pub max_handles: usize,
}

/// Which of the client's frames the dispatcher reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// All.
    All,
    /// So many, and then only those without which the calls so far cannot be finished. The session is about to move.
    OnlyToFinish(u32),
    /// None, since the session is between two workers.
    Stopped,
}

/// The parts of one session, each of which owns its state. No part is ever given the whole worker.
pub struct Worker {
    /// The driver.
    pub driver: &'static Driver,
    /// The link to the client.
    pub link: LinkHandle,
    /// The client's frames.
    pub reader: Reader,
    /// Which of those frames are read.
    pub reading: Reading,
    /// Turns frames into calls.
    pub intake: Intake,
    /// Decides when each call is made.
    pub admission: Admission,
    /// Launches runs of kernels that repeat as graphs.
    pub batcher: Batcher,
    /// The answer of the call that is being made.
    pub answer: Answer,
    /// Device memory.
    pub vram: DeviceMemory,
    /// Streams, and how far the GPU has got in each.
    pub tracker: Tracker,
    /// Host memory.
    pub host_memory: HostMemory,
    /// The device memory behind large managed and pinned allocations.
    pub card_mirrors: CardMirrors,
    /// The connections to other workers.
    pub peers: Peers,
    /// A call that has to follow earlier messages about card mirrors. No frame is read while there is one.
    pub next_call: Option<Box<Call>>,
    /// The program's other objects.
    pub objects: Objects,
    /// The calls that would make those objects again.
    pub journal: Journal,
    /// Sends to the client.
    pub client: ClientLink,
    /// The scheduler's directive, and the reports to the scheduler.
    pub scheduler: SchedulerLink,
    /// Which neighbours the session gives way to, and which give way to it.
    pub precedence: Precedence,
    /// The server.
    pub server: ServerChannel,
}

impl Worker {
    /// Makes the parts, on the thread that is to be the dispatcher.
    pub fn new(driver: &'static Driver, server: ServerChannel, link: Link, grant: Grant) -> io::Result<Worker> {
        let _ = driver.relax_capture_rules();
        let Link { writer, reader, handle, shared_file } = link;
        let location = if shared_file.is_some() { ClientLocation::ThisHost } else { ClientLocation::Remote };
        let devices = Devices::new(grant.devices);
        Ok(Worker {
            driver,
            link: handle,
            reader,
            reading: Reading::All,
            intake: Intake::new(grant.cache),
            admission: Admission::new(Instant::now()),
            batcher: Batcher::new(),
            answer: Answer::default(),
            vram: DeviceMemory::new(driver, server.clone(), &devices),
            tracker: Tracker::new(driver),
            host_memory: HostMemory::new(driver, server.clone(), shared_file),
            card_mirrors: CardMirrors::new(driver, devices.clone()),
            peers: Peers::new(),
            next_call: None,
            client: ClientLink::new(writer, location)?,
            scheduler: SchedulerLink::new(server.clone(), devices.all().len()),
            objects: Objects::new(driver, server.clone(), devices, grant.max_handles),
            journal: Journal::default(),
            precedence: Precedence::default(),
            server,
        })
    }

    /// Whether another process or a sparse array may be using the session's memory or events.
    pub fn is_sharing(&self) -> bool {
        self.vram.allocations.any(|allocation| allocation.is_fixed || allocation.properties.is_none())
            || !self.objects.shared_events.is_empty()
    }

    /// Whether the client has begun something that further frames will end: a payload, a capture or a link of code.
    pub fn is_between_related_calls(&self) -> bool {
        !self.intake.is_between_calls() || self.journal.is_capturing() || !self.objects.linkers.is_empty()
    }

    /// Drops from the journal what is about objects that are gone.
    pub fn compact_journal(&mut self) {
        let has_value = |key| match key {
            ValueKey::Pinned(address) => self.host_memory.space.pinned_bytes_at(address).is_some(),
            ValueKey::Mirror(address) => self.host_memory.mirrors.contains(address),
            ValueKey::Texture(_) | ValueKey::Surface(_) => true,
        };
        let has_object = |id| match UserObjectId::from_any(id) {
            Some(id) => self.objects.destructors.contains_key(&id),
            None => self.objects.handles.contains(id),
        };
        self.journal.compact(has_object, has_value);
    }

    /// Returns admission, and its view of the other parts.
    #[inline]
    pub fn admission_and_conditions(&mut self) -> (&mut Admission, LiveConditions<'_>) {
        let conditions = LiveConditions {
            intake: &self.intake,
            accounts: &mut self.vram.accounts,
            overhead: &self.vram.overhead,
            swap: &self.vram.swap,
            tracker: &self.tracker,
            host_memory: &self.host_memory,
            card_mirrors: &self.card_mirrors,
            peers: &self.peers,
            contexts: &mut self.objects.contexts,
            host_nodes: &self.objects.host_nodes,
            spare_streams: &self.objects.spare_streams,
            client: &self.client,
            precedence: &self.precedence,
            scheduler: &mut self.scheduler,
        };
        (&mut self.admission, conditions)
    }
}
