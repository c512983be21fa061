//! What the plugin knows of its node. The kubelet's calls and the upkeep share it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use outboard_protocol::control::Gpu;
use outboard_protocol::control::pods::PodToken;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::api::Api;
use super::grants::{GrantId, Grants, Holder};
use super::kubelet::Kubelet;
use super::messages::Devices;
use super::servers::{Locality, Server};
use super::settings::{Offer, Settings};
use super::shares::{GpuId, Load, Loads, ServerKey};
use crate::mounted::{self, Route};

/// The plugin's state.
pub struct Node {
    /// The plugin's settings.
    pub settings: Settings,
    /// The runtime on which blocking threads wait for `api` and `kubelet`.
    pub runtime: tokio::runtime::Handle,
    /// The cluster's API server.
    pub api: Api,
    /// The node's kubelet.
    pub kubelet: Kubelet,
    /// What containers were given. This lock is taken before `servers`, and never held while a server is asked.
    pub grants: Mutex<Grants>,
    /// Every known server, whether or not its GPUs are offered.
    pub servers: Mutex<BTreeMap<ServerKey, Arc<Server>>>,
    /// The shares that are offered to the kubelet.
    pub devices: watch::Sender<Devices>,
    /// Whether a kubelet has found the driver for claims since the node's ResourceSlices were last looked at.
    pub may_lack_slices: AtomicBool,
}

impl Node {
    /// Makes a node that knows only the servers that `settings` name.
    pub fn new(settings: Settings, runtime: tokio::runtime::Handle, api: Api, grants: Grants) -> Node {
        let mut servers = BTreeMap::new();
        for address in &settings.servers {
            let key = ServerKey::new(&address.to_string());
            servers.insert(key.clone(), Arc::new(Server::new(key, Locality::OutsideCluster, Some(address.clone()))));
        }
        Node {
            runtime,
            api,
            kubelet: Kubelet::new(&settings.kubelet_folder),
            grants: Mutex::new(grants),
            servers: Mutex::new(servers),
            devices: watch::Sender::default(),
            may_lack_slices: AtomicBool::new(false),
            settings,
        }
    }

    /// Returns the server that has this key.
    pub fn server(&self, key: &ServerKey) -> Option<Arc<Server>> {
        self.servers.lock().get(key).cloned()
    }

    /// Returns a GPU as its server last listed it.
    pub fn gpu(&self, id: &GpuId) -> Option<Gpu> {
        self.server(&id.server)?.state.lock().gpus.iter().find(|gpu| gpu.index == id.index).cloned()
    }

    /// Whether a server runs on this node.
    pub fn has_local_server(&self) -> bool {
        self.servers.lock().values().any(|server| server.is_local())
    }

    /// Returns the servers whose GPUs this node offers.
    pub fn offered_servers(&self) -> Vec<Arc<Server>> {
        let mut servers: Vec<Arc<Server>> = self.servers.lock().values().cloned().collect();
        let offers_only_local = match self.settings.offer {
            Offer::Nearest => servers.iter().any(|server| server.is_local()),
            Offer::Local => true,
            Offer::All => false,
        };
        if offers_only_local {
            servers.retain(|server| server.is_local());
        }
        servers
    }

    /// Returns the load of each healthy GPU that this node offers.
    pub fn loads(&self) -> Loads {
        let mut loads = Loads::new();
        for server in self.offered_servers() {
            let state = server.state.lock();
            if !state.is_healthy {
                continue;
            }
            for gpu in &state.gpus {
                let load = Load { simulated: gpu.card.simulated, shortage: gpu.shortage(), rivals: gpu.rivals() };
                loads.insert(GpuId { server: server.key.clone(), index: gpu.index }, load);
            }
        }
        loads
    }

    /// Returns the tokens of this node's pods that `server` should know.
    pub fn tokens_for(&self, server: &Server) -> Vec<PodToken> {
        self.grants.lock().tokens_for(&server.key)
    }

    /// Writes the pool that a grant's container sees, with its servers' present addresses.
    pub fn write_pool(&self, grants: &Grants, id: &GrantId, holder: &Holder) -> Result<()> {
        let mut routes = Vec::new();
        for (key, token) in &holder.tokens {
            let not_running = || format!("the server {key}, which has this pod's GPU, is not running");
            routes.push(self.route(key, token).with_context(not_running)?);
        }
        mounted::write_pool(&grants.pool_folder(id), &routes)
    }

    /// Returns how a pod with `token` reaches a server.
    fn route(&self, key: &ServerKey, token: &str) -> Option<Route> {
        let server = self.server(key)?;
        let token = token.parse().ok()?;
        if server.is_local() && self.settings.guests.is_some() {
            return Some(Route::GuestSocket(token));
        }
        server.address_with(token).map(Route::Network)
    }
}
