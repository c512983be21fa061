//! The device plugin. It offers the kubelet shares of the servers' GPUs, and gives each container that gets some a
//! token of its own, which the servers hold to that pod's name, GPUs, memory limit and weight.
//!
//! No call of a pod passes through it, so pods that are running do not notice when it restarts.

mod admission;
mod api;
mod grants;
mod kubelet;
mod messages;
mod servers;
mod shares;
mod terms;
mod upkeep;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use outboard_link::{Address, Fingerprint, Token};
use tokio::sync::watch;

use self::grants::{Grants, Holder};
use self::servers::Server;
use self::shares::{GpuId, Loads};
pub use self::terms::Policy;
use crate::edits::{self, WriteLibraries};

pub const RESOURCE: &str = crate::cdi::KIND;

pub struct Settings {
    pub node: String,
    /// Of each GPU.
    pub shares: u32,
    pub offer: Offer,
    pub policy: Policy,
    /// Servers outside the cluster, with an issuer's tokens.
    pub servers: Vec<Address>,
    pub discovery: Option<Discovery>,
    /// The plugin's own, at the same path in its pod and on the node.
    pub folder: PathBuf,
    pub kubelet_folder: PathBuf,
    /// On the node, the folder with the guests' socket of its own server.
    pub guests: Option<PathBuf>,
}

/// Whose GPUs a node offers.
#[derive(Clone, Copy, PartialEq)]
pub enum Offer {
    /// Its own server's if it has one, and else every server's.
    Nearest,
    Local,
    All,
}

/// Servers that are pods of the plugin's namespace, one to a node, and share a key and an issuer's token.
pub struct Discovery {
    pub selector: String,
    pub port: u16,
    pub token: Token,
    pub fingerprint: Fingerprint,
}

struct Plugin {
    settings: Settings,
    runtime: tokio::runtime::Handle,
    api: api::Api,
    kubelet: kubelet::Kubelet,
    /// Never held while a server is asked. Taken before `servers`.
    grants: Mutex<Grants>,
    /// By their keys.
    servers: Mutex<BTreeMap<String, Arc<Server>>>,
    devices: watch::Sender<messages::Devices>,
}

/// Runs until it fails to start, or to make its socket.
pub fn run(settings: Settings, write_libraries: WriteLibraries) -> Result<Infallible> {
    let api = api::Api::of_this_pod()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let grants = Grants::open(&settings.folder.join("grants"))?.into();
    edits::write_client(&settings.folder.join("client"), write_libraries)?;
    let servers = settings.servers.iter().map(|address| {
        let key = shares::server_key(&address.to_string());
        (key.clone(), Arc::new(Server::new(key, false, Some(address.clone()))))
    });
    let plugin = Arc::new(Plugin {
        runtime: runtime.handle().clone(),
        api,
        kubelet: kubelet::Kubelet(settings.kubelet_folder.clone()),
        grants,
        servers: Mutex::new(servers.collect()),
        devices: watch::Sender::default(),
        settings,
    });
    upkeep::start(plugin.clone()).context("cannot start a thread")?;
    runtime.block_on(kubelet::serve(plugin))
}

impl Plugin {
    fn offered(&self) -> Vec<Arc<Server>> {
        let servers = lock(&self.servers);
        let only_local = match self.settings.offer {
            Offer::Nearest => servers.values().any(|server| server.local),
            offer => offer == Offer::Local,
        };
        servers.values().filter(|server| server.local || !only_local).cloned().collect()
    }

    fn loads(&self) -> Loads {
        let mut loads = Loads::new();
        for server in self.offered() {
            let state = lock(&server.state);
            for gpu in state.gpus.iter().filter(|_| state.healthy) {
                let load =
                    shares::Load { simulated: gpu.card.simulated, shortage: gpu.shortage(), rivals: gpu.rivals() };
                loads.insert(GpuId { server: server.key.clone(), index: gpu.index }, load);
            }
        }
        loads
    }

    /// Writes the pool that a grant's container sees, with its servers' present addresses.
    fn write_pool(&self, grants: &Grants, id: &str, holder: &Holder) -> Result<()> {
        let servers = lock(&self.servers).clone();
        let ways = holder.tokens.iter().map(|(key, token)| {
            let way = servers.get(key).zip(token.parse().ok());
            let way = way.and_then(|(server, token)| server.way(token, self.settings.guests.is_some()));
            way.with_context(|| format!("the server {key}, which has this pod's GPU, is not running"))
        });
        edits::write_pool(&grants.pool(id), &ways.collect::<Result<Vec<_>>>()?)
    }
}

/// A thread that panics fails its own request, and must not take the others with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Logs the failure of something that is tried again and again, but not the same one twice in a row.
#[derive(Default)]
struct Complaint(Mutex<Option<String>>);

impl Complaint {
    fn note<T>(&self, result: Result<T>) -> Option<T> {
        let text = result.as_ref().err().map(|error| format!("{error:#}"));
        if std::mem::replace(&mut *lock(&self.0), text.clone()) != text {
            text.inspect(|text| log::warn!("{text}"));
        }
        result.ok()
    }
}
