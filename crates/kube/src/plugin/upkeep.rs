//! What the plugin does unasked: it finds the servers, follows their health, and revokes the tokens of pods that have gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use outboard_base::threads::at_once;
use outboard_base::units::wall_clock;
use outboard_link::Address;

use super::grants::Grant;
use super::messages::{Device, Devices};
use super::servers::Server;
use super::shares::{GpuId, server_key};
use super::{Complaint, Discovery, Plugin, lock};

const ROUND: Duration = Duration::from_secs(2);
/// Every node asks the API server, so while all is well it does so only in one of this many rounds.
const ROUNDS_BETWEEN_QUESTIONS: u64 = 15;
/// A server whose pod is being replaced stays known for this long, so that its node does not turn to others meanwhile.
const REMEMBER_SERVERS: Duration = Duration::from_secs(600);
/// After this, a grant that no container has started with, and whose shares nobody holds, is left over.
const UNUSED_SECONDS: u64 = 86_400;

/// Does one round, so that the kubelet's first list is right, and goes on in a thread.
pub fn start(plugin: Arc<Plugin>) -> std::io::Result<()> {
    let (of_servers, of_pods) = (Complaint::default(), Complaint::default());
    let mut rounds = 0..;
    let mut round = move || {
        let thorough = rounds.next().is_some_and(|round| round % ROUNDS_BETWEEN_QUESTIONS == 0);
        let offered = plugin.offered();
        let in_trouble = offered.is_empty() || offered.iter().any(|server| !lock(&server.state).healthy);
        if let Some(discovery) = plugin.settings.discovery.as_ref().filter(|_| thorough || in_trouble) {
            of_servers.note(plugin.discover(discovery));
        }
        of_pods.note(plugin.release(thorough));
        plugin.check_servers();
    };
    round();
    let repeat = move || {
        loop {
            std::thread::sleep(ROUND);
            round();
        }
    };
    std::thread::Builder::new().name("upkeep".into()).spawn(repeat).map(drop)
}

impl Plugin {
    /// A server is known by its node, as its pod's name and address change.
    fn discover(&self, Discovery { selector, port, token, fingerprint }: &Discovery) -> Result<()> {
        let mut pods = self.runtime.block_on(self.api.neighbours(selector))?;
        pods.retain(|pod| !pod.spec.node_name.is_empty() && !pod.has_ended());
        let (mut servers, mut moved) = (lock(&self.servers), false);
        for pod in &pods {
            let (key, local) = (server_key(&pod.spec.node_name), pod.spec.node_name == self.settings.node);
            servers.entry(key.clone()).or_insert_with(|| Arc::new(Server::new(key, local, None)));
        }
        let outside: Vec<_> = self.settings.servers.iter().map(|address| server_key(&address.to_string())).collect();
        servers.retain(|key, server| {
            if outside.contains(key) {
                return true;
            }
            let mut own = pods.iter().filter(|pod| server_key(&pod.spec.node_name) == *key).peekable();
            let mut state = lock(&server.state);
            state.missed = own.peek().is_none().then(|| state.missed.unwrap_or_else(Instant::now));
            let address = own.find_map(|pod| pod.status.ip).map(|ip| Address::Tls {
                token: token.clone(),
                endpoint: std::net::SocketAddr::new(ip, *port).into(),
                fingerprint: *fingerprint,
            });
            moved |= address.is_some() && address != state.address;
            state.address = address;
            state.missed.is_none_or(|since| since.elapsed() < REMEMBER_SERVERS)
        });
        drop(servers);
        let grants = lock(&self.grants);
        for (id, holder) in grants.holders().filter(|_| moved) {
            if let Err(error) = self.write_pool(&grants, id, holder) {
                log::warn!("pod {}/{}: {error:#}", holder.namespace, holder.name);
            }
        }
        Ok(())
    }

    /// The kubelet tells a plugin of no pod's end. Its list is cheap, but is also empty while it starts, so the API
    /// server has the last word. Older kubelets go on listing pods that have finished, which `thorough` finds.
    fn release(&self, thorough: bool) -> Result<()> {
        let grants = lock(&self.grants).all().clone();
        if grants.is_empty() {
            return Ok(());
        }
        let listed = self.runtime.block_on(self.kubelet.pods())?;
        for (id, Grant { shares, created, holder }) in grants {
            let Some(holder) = holder else {
                let (mut grants, old) = (lock(&self.grants), created + UNUSED_SECONDS < wall_clock().as_secs());
                let unchanged = grants.all().get(&id).is_some_and(|now| now.created == created && now.holder.is_none());
                if old && unchanged && !listed.is_empty() && !listed.iter().any(|pod| pod.holds_any(&shares)) {
                    grants.remove(&id);
                }
                continue;
            };
            if !thorough && listed.iter().any(|pod| (&pod.namespace, &pod.name) == (&holder.namespace, &holder.name)) {
                continue;
            }
            let pod = self.runtime.block_on(self.api.pod(&holder.namespace, &holder.name))?;
            if pod.is_none_or(|pod| pod.metadata.uid != holder.uid || pod.has_ended()) {
                log::info!("pod {}/{} has ended, and loses its token", holder.namespace, holder.name);
                lock(&self.grants).remove(&id);
            }
        }
        Ok(())
    }

    fn check_servers(&self) {
        let offered = self.offered();
        let mut servers: Vec<_> = lock(&self.servers).values().cloned().collect();
        let tokens = |server: &Server| lock(&self.grants).tokens_at(&server.key);
        servers.retain(|server| {
            let has_tokens = lock(&server.state).has_tokens;
            has_tokens || offered.iter().any(|it| it.key == server.key) || !tokens(server).is_empty()
        });
        at_once(&servers, |server| server.check(&self.settings.node, || tokens(server)));

        let mut devices = Vec::new();
        for server in offered {
            let state = lock(&server.state);
            let health = if state.healthy { "Healthy" } else { "Unhealthy" };
            for gpu in state.gpus.iter().map(|gpu| GpuId { server: server.key.clone(), index: gpu.index }) {
                devices.extend(
                    (0..self.settings.shares).map(|share| Device { id: gpu.share(share), health: health.into() }),
                );
            }
        }
        let devices = Devices { devices };
        self.devices.send_if_modified(|old| std::mem::replace(old, devices.clone()) != devices);
    }
}
