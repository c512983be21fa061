//! The GPUs that this process sees, and the count of initialisations.
//!
//! The first initialisation that succeeds finds the GPUs. The list never changes after that, so handles outlive a
//! shutdown. When the process's session moves, a device keeps its identity and gets its readings from the new GPU.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use once_cell::race::OnceBox;
use outboard_abi::nvml::*;
use outboard_base::threads::at_once;
use outboard_pool::choose::Choice;
use outboard_pool::following;
use outboard_protocol::control::Card;

use crate::outcome::Outcome;
use crate::server::Server;

/// Unlike a `OnceLock`, this cell has no lock that a fork could leave held.
static MACHINE: OnceBox<Machine> = OnceBox::new();
/// How many more times the program has initialised the library than shut it down.
static INITIALISATIONS: AtomicUsize = AtomicUsize::new(0);
/// How often the library looks whether the process's session has moved.
const FOLLOW_EVERY: Duration = Duration::from_millis(200);

/// The machine that the program believes it runs on.
pub struct Machine {
    /// The servers that the devices had at first, each once. There is at least one.
    pub servers: Vec<Arc<Server>>,
    /// The devices, in the order in which CUDA numbers them.
    pub devices: Vec<Device>,
    /// The GPUs that were chosen for the process.
    chosen: Vec<Choice>,
    connected: Instant,
    /// When the library last looked for a move, in milliseconds after `connected`.
    followed_milliseconds: AtomicU64,
}

/// A GPU that a device is, or has been.
pub struct Place {
    /// The server that has the GPU.
    pub server: Arc<Server>,
    /// The GPU's number on that server.
    pub index: u32,
    /// Where the device went from here. Places form a list so that no lock is needed, which a fork could leave held.
    next: OnceBox<Place>,
}

/// One GPU of the pool, as this process sees it.
pub struct Device {
    /// The device's number in this process.
    pub index: u32,
    first_place: Place,
    /// The GPU as its server describes it.
    pub card: Card,
    /// The UUID that CUDA shows. It differs from the card's if another device has the same.
    pub uuid: [u8; 16],
    /// The PCI domain, bus and device that CUDA shows. They differ from the card's if another device has the same.
    pub pci: [u32; 3],
}

impl Device {
    /// Returns the handle by which the program names this device.
    pub fn handle(&self) -> nvmlDevice_t {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// Returns the GPU that this device is now.
    pub fn place(&self) -> &Place {
        std::iter::successors(Some(&self.first_place), |place| place.next.get()).last().unwrap_or(&self.first_place)
    }

    /// Whether both devices are on one server.
    pub fn shares_server_with(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.place().server, &other.place().server)
    }
}

impl Machine {
    /// Returns the device that has this handle. The handle is only compared, and never followed.
    pub fn device(&self, handle: nvmlDevice_t) -> Outcome<&Device> {
        self.devices.iter().find(|device| device.handle() == handle).ok_or(NVML_ERROR_INVALID_ARGUMENT)
    }

    /// Returns the first device that `is_wanted`.
    pub fn find_device(&self, is_wanted: impl Fn(&Device) -> bool) -> Outcome<&Device> {
        self.devices.iter().find(|device| is_wanted(device)).ok_or(NVML_ERROR_NOT_FOUND)
    }

    /// Connects to the servers of the GPUs that were chosen for this process.
    fn connect() -> Result<Machine, Box<dyn std::error::Error>> {
        // Choosing may open files and connections of its own.
        outboard_base::descriptors::fill_standard();
        let chosen = outboard_pool::chosen()?;
        let choices = following::present_places(&chosen);
        let mut addresses = Vec::new();
        for choice in &choices {
            if !addresses.contains(&choice.server) {
                addresses.push(choice.server.clone());
            }
        }
        let mut servers = Vec::new();
        for server in at_once(&addresses, Server::connect) {
            servers.push(Arc::new(server?));
        }

        let mut devices = Vec::new();
        for (choice, index) in choices.iter().zip(0..) {
            let position = addresses.iter().position(|address| *address == choice.server).unwrap_or(0);
            let server = servers[position].clone();
            let Some(card) = server.description.cards.get(choice.gpu as usize).cloned() else {
                return Err(format!("{} has no GPU {}; choose again", choice.server, choice.gpu).into());
            };
            let first_place = Place { server, index: choice.gpu, next: OnceBox::new() };
            devices.push(Device { index, first_place, uuid: card.uuid, pci: card.pci, card });
        }
        if devices.is_empty() {
            return Err("the pool offers no GPU".into());
        }
        let ids = following::lasting_ids(&chosen, devices.iter().map(|device| &device.card));
        for (device, (uuid, pci)) in devices.iter_mut().zip(ids) {
            device.uuid = uuid;
            device.pci = pci;
        }
        Ok(Machine { servers, devices, chosen, connected: Instant::now(), followed_milliseconds: AtomicU64::new(0) })
    }

    /// Now and then, gives each device the GPU to which the process's session has moved.
    fn follow_moves(&self) {
        let now = self.connected.elapsed().as_millis() as u64;
        let is_due = |last: u64| (now >= last + FOLLOW_EVERY.as_millis() as u64).then_some(now);
        if self.followed_milliseconds.fetch_update(SeqCst, SeqCst, is_due).is_err() {
            return;
        }
        outboard_base::descriptors::fill_standard();
        for (device, Choice { server: address, gpu }) in
            self.devices.iter().zip(following::present_places(&self.chosen))
        {
            let old = device.place();
            if old.server.address == address && old.index == gpu {
                continue;
            }
            let known = self.devices.iter().map(|other| &other.place().server).find(|it| it.address == address);
            let server = known.cloned().unwrap_or_else(|| Arc::new(old.server.alike_at(address)));
            let _ = old.next.set(Box::new(Place { server, index: gpu, next: OnceBox::new() }));
            old.server.close_idle();
        }
    }
}

/// Returns the machine if an initialisation has ever succeeded, also after a shutdown.
pub fn if_ever_initialised() -> Option<&'static Machine> {
    MACHINE.get()
}

/// Returns the machine, or an error if the library is not initialised now.
pub fn current() -> Outcome<&'static Machine> {
    match MACHINE.get() {
        Some(machine) if INITIALISATIONS.load(SeqCst) > 0 => {
            machine.follow_moves();
            Ok(machine)
        }
        _ => Err(NVML_ERROR_UNINITIALIZED),
    }
}

/// Counts an initialisation, and finds the GPUs if no earlier one has.
pub fn init() -> Outcome {
    outboard_base::logging::init("nvml");
    // If several threads get here at once, each connects, and all but one drop their connections again.
    if let Err(error) = MACHINE.get_or_try_init(|| Machine::connect().map(Box::new)) {
        // Programs probe for a GPU again and again, and one warning is enough.
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        let level = if HAS_WARNED.swap(true, SeqCst) { log::Level::Debug } else { log::Level::Warn };
        log::log!(level, "NVML cannot start: {error}");
        return Err(NVML_ERROR_DRIVER_NOT_LOADED);
    }
    INITIALISATIONS.fetch_add(1, SeqCst);
    Ok(())
}

/// Takes back one initialisation. The last shutdown closes the connections.
pub fn shutdown() -> Outcome {
    let Ok(count_before) = INITIALISATIONS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)) else {
        return Err(NVML_ERROR_UNINITIALIZED);
    };
    if count_before == 1
        && let Some(machine) = MACHINE.get()
    {
        for device in &machine.devices {
            device.place().server.close_idle();
        }
    }
    Ok(())
}
