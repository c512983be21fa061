//! The GPUs that this process sees, the connections to their servers, and the count of initialisations.
//!
//! The GPUs are found by the first initialisation that succeeds, and never change, so handles outlive a shutdown.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use outboard_abi::nvml::*;
use outboard_base::threads::at_once;
use outboard_link::Address;
use outboard_pool::{Connection, ControlError, distinct_ids};
use outboard_protocol::control::nvml::{Describe, Description};
use outboard_protocol::control::{Card, Request};

use crate::Outcome;

static MACHINE: AtomicPtr<Machine> = AtomicPtr::new(null_mut());
static INITIALISATIONS: AtomicUsize = AtomicUsize::new(0);

pub struct Machine {
    /// Never empty.
    pub servers: Vec<Server>,
    pub devices: Vec<Device>,
}

pub struct Server {
    address: Address,
    pub description: Description,
    /// Connections that no thread is using, each from `Box::into_raw`.
    idle: [AtomicPtr<Idle>; 4],
    /// Whether the user has been told that it does not answer.
    lost: AtomicBool,
}

struct Idle {
    /// A forked child must neither use nor close its parent's connection.
    owner: u32,
    connection: Connection,
}

pub struct Device {
    pub index: u32,
    /// An index into [`Machine::servers`].
    pub server: usize,
    /// Its index on that server.
    pub gpu: u32,
    pub card: Card,
    /// As CUDA shows them, which for a repeated id is not as on the card.
    pub uuid: [u8; 16],
    pub pci: [u32; 3],
}

impl Device {
    pub fn handle(&self) -> nvmlDevice_t {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

impl Server {
    /// Every request only reads, so one that met a stale connection is simply made again.
    pub fn ask<R: Request>(&self, request: &R) -> Outcome<R::Reply> {
        let attempt = |mut connection: Connection| connection.ask(request).inspect(|_| self.keep(connection));
        let answer = match self.take().map(attempt) {
            None | Some(Err(ControlError::Broken { .. })) => Connection::open(&self.address).and_then(attempt),
            Some(answer) => answer,
        };
        let told = self.lost.swap(answer.is_err(), SeqCst);
        answer.map_err(|error| {
            if !told {
                log::warn!("NVML: {error}");
            }
            NVML_ERROR_GPU_IS_LOST
        })
    }

    fn take(&self) -> Option<Connection> {
        self.idle.iter().find_map(|slot| {
            let idle = std::ptr::NonNull::new(slot.swap(null_mut(), SeqCst))?;
            // SAFETY: `keep` made it from a box, and the swap has made it ours alone.
            let idle = unsafe { Box::from_raw(idle.as_ptr()) };
            if idle.owner == std::process::id() {
                return Some(idle.connection);
            }
            // The child may since have closed its descriptor, and opened something else under the same number.
            Box::leak(idle);
            None
        })
    }

    fn keep(&self, connection: Connection) {
        let idle = Box::into_raw(Box::new(Idle { owner: std::process::id(), connection }));
        if !self.idle.iter().any(|slot| slot.compare_exchange(null_mut(), idle, SeqCst, SeqCst).is_ok()) {
            // SAFETY: it was made from a box above, and no slot took it.
            drop(unsafe { Box::from_raw(idle) });
        }
    }
}

impl Machine {
    fn find() -> Result<Machine, Box<dyn std::error::Error>> {
        let choices = outboard_pool::chosen()?;
        let mut addresses = Vec::new();
        for choice in &choices {
            if !addresses.contains(&choice.server) {
                addresses.push(choice.server.clone());
            }
        }
        let servers = at_once(&addresses, |address| -> Result<Server, ControlError> {
            let mut connection = Connection::open(address)?;
            let description = connection.ask(&Describe {})?;
            let server = Server { address: address.clone(), description, idle: <_>::default(), lost: false.into() };
            server.keep(connection);
            Ok(server)
        });
        let servers = servers.into_iter().collect::<Result<Vec<_>, _>>()?;
        let mut devices = Vec::new();
        for (choice, index) in choices.iter().zip(0..) {
            let (server, gpu) = (addresses.iter().position(|it| *it == choice.server).unwrap_or(0), choice.gpu);
            let card = servers[server].description.cards.get(gpu as usize).cloned();
            let card = card.ok_or_else(|| format!("{} has no GPU {gpu}; choose again", choice.server))?;
            devices.push(Device { index, server, gpu, uuid: card.uuid, pci: card.pci, card });
        }
        let ids = distinct_ids(devices.iter().map(|device| &device.card));
        devices.iter_mut().zip(ids).for_each(|(device, ids)| (device.uuid, device.pci) = ids);
        if devices.is_empty() { Err("the pool offers no GPU".into()) } else { Ok(Machine { servers, devices }) }
    }

    pub fn device(&self, handle: nvmlDevice_t) -> Outcome<&Device> {
        self.devices.iter().find(|device| device.handle() == handle).ok_or(NVML_ERROR_INVALID_ARGUMENT)
    }

    fn hang_up(&self) {
        self.servers.iter().for_each(|server| while server.take().is_some() {});
    }
}

/// The machine, whether or not the library is initialised now.
pub fn found() -> Option<&'static Machine> {
    // SAFETY: it is null, or a box that is never freed or changed.
    unsafe { MACHINE.load(SeqCst).as_ref() }
}

pub fn machine() -> Outcome<&'static Machine> {
    found().filter(|_| INITIALISATIONS.load(SeqCst) > 0).ok_or(NVML_ERROR_UNINITIALIZED)
}

pub fn device(handle: nvmlDevice_t) -> Outcome<&'static Device> {
    machine()?.device(handle)
}

pub fn refuse(result: nvmlReturn_t) -> Outcome {
    machine().and(Err(result))
}

pub fn init() -> Outcome {
    outboard_base::logging::init("nvml");
    if found().is_none() {
        let machine = Machine::find().map_err(|error| {
            // Programs probe for a GPU again and again.
            static TOLD: AtomicBool = AtomicBool::new(false);
            let level = if TOLD.swap(true, SeqCst) { log::Level::Debug } else { log::Level::Warn };
            log::log!(level, "NVML cannot start: {error}");
            NVML_ERROR_DRIVER_NOT_LOADED
        })?;
        let machine = Box::leak(Box::new(machine));
        if MACHINE.compare_exchange(null_mut(), machine, SeqCst, SeqCst).is_err() {
            machine.hang_up();
        }
    }
    INITIALISATIONS.fetch_add(1, SeqCst);
    Ok(())
}

/// The flags say what to do about GPUs that are missing or not attached, and a pool's never are.
pub fn init_with_flags(_flags: u32) -> Outcome {
    init()
}

pub fn shutdown() -> Outcome {
    let before = INITIALISATIONS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    if before.map_err(|_| NVML_ERROR_UNINITIALIZED)? == 1 {
        found().into_iter().for_each(Machine::hang_up);
    }
    Ok(())
}
