//! All that a worker knows of its session.

mod limits;

use std::io;
use std::os::fd::OwnedFd;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_link::Writer;
use outboard_protocol::calls::{Declaration, Properties, Request, Route, Ticket, frame};

use self::limits::Limits;
use crate::callback::HostNodes;
use crate::code::Programs;
use crate::context::Context;
use crate::credit::overhead::Overhead;
use crate::gate::Gate;
use crate::handles::Handles;
use crate::host::Host;
use crate::id::Id;
use crate::intake::Cache;
use crate::jit::Jit;
use crate::memory::Memory;
use crate::outbox::Outbox;
use crate::output::Output;
use crate::progress::Progress;
use crate::shared_event::SharedEvents;
use crate::staging::Slot;
use crate::stream::Stream;
use crate::swap::Swap;
use crate::{Driver, Grant, IpcKey, Supervisor};

pub type Outcome<T = ()> = Result<T, CUresult>;

pub struct Call {
    pub ticket: Ticket,
    pub route: Route,
    /// The route's context and stream.
    pub context: Id,
    pub stream: Id,
    pub request: Request,
    pub properties: Properties,
    pub bulk: Vec<u8>,
    /// An upload's bulk, already in pinned memory.
    pub staged: Option<Slot>,
}

pub struct Worker {
    pub driver: &'static Driver,
    pub outbox: Outbox,
    pub cache: Option<Cache>,
    pub output: Output,
    pub grant: Grant,
    pub supervisor: Box<dyn Supervisor>,
    pub handles: Handles,
    pub contexts: Map<Id, Context>,
    /// The context that is current in the driver.
    pub current: Id,
    pub streams: Map<Id, Stream>,
    pub progress: Progress,
    pub memory: Memory,
    pub overhead: Overhead,
    pub limits: Limits,
    pub gate: Gate,
    pub swap: Swap,
    pub host: Host,
    pub programs: Programs,
    /// The options of each linker.
    pub linkers: Map<Id, Jit>,
    pub host_nodes: HostNodes,
    pub shared_events: SharedEvents,
    /// For an export that takes several parcels, the one that follows each.
    pub next_parcels: Map<IpcKey, IpcKey>,
    /// The answer to the call being made.
    pub answer: Vec<u8>,
}

impl Worker {
    pub fn new(
        driver: &'static Driver,
        writer: Writer,
        shared_file: Option<OwnedFd>,
        mut grant: Grant,
        supervisor: Box<dyn Supervisor>,
    ) -> io::Result<Worker> {
        // The client enforces CUDA's rules on capture; our own polling and allocating must break none.
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        let _ = cu!(driver, cuThreadExchangeStreamCaptureMode(&raw mut mode));
        Ok(Worker {
            driver,
            outbox: Outbox::new(writer, shared_file.is_none()),
            cache: grant.cache.take().map(|(file, capacity_bytes)| Cache::new(file, capacity_bytes)),
            output: Output::capture()?,
            memory: Memory::new(&grant),
            gate: Gate::new(grant.devices.len()),
            swap: Swap::new(),
            overhead: Overhead::default(),
            limits: Limits::default(),
            handles: Handles::with_room_for(grant.max_handles),
            grant,
            supervisor,
            contexts: Map::default(),
            current: Id::NONE,
            streams: Map::default(),
            progress: Progress::default(),
            host: Host::new(shared_file),
            programs: Programs::default(),
            linkers: Map::default(),
            host_nodes: HostNodes::default(),
            shared_events: SharedEvents::default(),
            next_parcels: Map::default(),
            answer: Vec::new(),
        })
    }

    /// Sets the answer of the call being made, whose request is an `R`.
    pub fn answer<R: Declaration>(&mut self, value: R::Answer) -> Outcome {
        frame::encode(&value, &mut self.answer);
        Ok(())
    }

    /// The driver's number for a device of the session.
    pub fn ordinal(&self, device: u32) -> Outcome<CUdevice> {
        self.grant.devices.get(device as usize).map(|device| device.ordinal).ok_or(CUDA_ERROR_INVALID_DEVICE)
    }
}
