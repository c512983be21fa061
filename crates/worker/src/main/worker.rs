//! The root of a session's state. Its loop is in `dispatcher.rs`, and it makes calls in `execute.rs`.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use outboard_link::Writer;
use outboard_protocol::supervisor::GrantedDevice;

use super::conditions::LiveConditions;
use super::intake::Intake;
use super::piece_cache::TenantCache;
use crate::admission::Admission;
use crate::card_mirrors::CardMirrors;
use crate::completion::Tracker;
use crate::connection::{Call, ClientLink, ClientLocation, SchedulerLink, ServerChannel};
use crate::driver::Driver;
use crate::hostmem::HostMemory;
use crate::objects::{Devices, Objects};
use crate::ops::Answer;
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

/// The parts of one session, each of which owns its state. No part is ever given the whole worker.
pub struct Worker {
    /// The driver.
    pub driver: &'static Driver,
    /// Turns frames into calls.
    pub intake: Intake,
    /// Decides when each call is made.
    pub admission: Admission,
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
    /// A call that has to follow earlier messages about card mirrors. No frame is read while there is one.
    pub next_call: Option<Box<Call>>,
    /// The program's other objects.
    pub objects: Objects,
    /// Sends to the client.
    pub client: ClientLink,
    /// The scheduler's directive, and the reports to the scheduler.
    pub scheduler: SchedulerLink,
}

impl Worker {
    /// Makes the parts, on the thread that is to be the dispatcher.
    ///
    /// `shared_file` holds the client's own pinned pages, if the client is on this host.
    pub fn new(
        driver: &'static Driver,
        server: ServerChannel,
        writer: Writer,
        shared_file: Option<OwnedFd>,
        grant: Grant,
    ) -> io::Result<Worker> {
        let _ = driver.relax_capture_rules();
        let location = if shared_file.is_some() { ClientLocation::ThisHost } else { ClientLocation::Remote };
        let devices = Devices::new(grant.devices);
        Ok(Worker {
            driver,
            intake: Intake::new(grant.cache),
            admission: Admission::new(Instant::now()),
            answer: Answer::default(),
            vram: DeviceMemory::new(driver, server.clone(), &devices),
            tracker: Tracker::new(driver),
            host_memory: HostMemory::new(driver, server.clone(), shared_file),
            card_mirrors: CardMirrors::new(driver, devices.clone()),
            next_call: None,
            client: ClientLink::new(writer, location)?,
            scheduler: SchedulerLink::new(server.clone(), devices.all().len()),
            objects: Objects::new(driver, server, devices, grant.max_handles),
        })
    }

    /// Returns admission, and its view of the other parts.
    #[inline]
    pub fn admission_and_conditions(&mut self) -> (&mut Admission, LiveConditions<'_>) {
        let conditions = LiveConditions {
            intake: &self.intake,
            accounts: &mut self.vram.accounts,
            swap: &self.vram.swap,
            tracker: &self.tracker,
            host_memory: &self.host_memory,
            card_mirrors: &self.card_mirrors,
            contexts: &mut self.objects.contexts,
            host_nodes: &self.objects.host_nodes,
            client: &self.client,
            scheduler: &mut self.scheduler,
        };
        (&mut self.admission, conditions)
    }
}
