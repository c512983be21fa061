//! The tables of all kinds of objects, side by side.

use outboard_base::Map;
use outboard_protocol::calls::{CallbackId, LinkerId, UserObjectId};

use super::code::CodeTable;
use super::contexts::Contexts;
use super::devices::Devices;
use super::event_times::EventTimes;
use super::handles::Handles;
use super::host_nodes::HostNodes;
use super::ipc::IpcExports;
use super::shared_events::SharedEvents;
use super::spare_streams::SpareStreams;
use crate::connection::ServerChannel;
use crate::driver::{Driver, Linker};

/// The objects of one session.
pub struct Objects {
    /// The session's GPUs.
    pub devices: Devices,
    /// The driver's handle of every object, and which objects die with which.
    pub handles: Handles,
    /// The contexts, and which of them is current.
    pub contexts: Contexts,
    /// Modules and libraries, with their functions and managed variables.
    pub code: CodeTable,
    /// The driver's linkers.
    pub linkers: Map<LinkerId, Linker>,
    /// The times of events that were recorded before the session moved here.
    pub event_times: EventTimes,
    /// The destructor of each user object that still has references.
    pub destructors: Map<UserObjectId, CallbackId>,
    /// The host nodes of graphs.
    pub host_nodes: HostNodes,
    /// The streams that make it safe to create others while a host node waits.
    pub spare_streams: SpareStreams,
    /// Whether the program has asked for a handle with which its kernels update a graph's node.
    pub has_device_node_handles: bool,
    /// The events that other processes may record and wait for.
    pub shared_events: SharedEvents,
    /// What the session has offered to other processes.
    pub exports: IpcExports,
}

impl Objects {
    /// Makes the tables of a session that has no objects yet, and may have `max_handles`.
    pub fn new(driver: &'static Driver, server: ServerChannel, devices: Devices, max_handles: usize) -> Objects {
        Objects {
            devices,
            handles: Handles::new(max_handles),
            contexts: Contexts::new(driver),
            code: CodeTable::default(),
            linkers: Map::default(),
            event_times: EventTimes::default(),
            destructors: Map::default(),
            host_nodes: HostNodes::default(),
            spare_streams: SpareStreams::default(),
            has_device_node_handles: false,
            shared_events: SharedEvents::new(driver),
            exports: IpcExports::new(server),
        }
    }
}
