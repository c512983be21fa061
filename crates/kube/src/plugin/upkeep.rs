//! What the plugin does unasked, in rounds: it finds the servers, revokes the tokens of pods that have gone, checks the
//! servers' health, and updates the list of shares.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use outboard_base::threads::at_once;
use outboard_base::units::wall_clock;
use outboard_link::Address;

use super::api::Pod;
use super::claims::{self, Publisher};
use super::failure_log::FailureLog;
use super::grants::{Grant, GrantId, Holder, HolderKind};
use super::kubelet::ListedPod;
use super::messages::{Device, Devices};
use super::node::Node;
use super::servers::{Locality, Server};
use super::settings::Discovery;
use super::shares::{GpuId, ServerKey};

const ROUND_INTERVAL: Duration = Duration::from_secs(2);
/// One in this many rounds is a full one. Every node asks the API server, so each must do so seldom.
const ROUNDS_PER_FULL_ROUND: u64 = 15;
/// How long a server stays known without a pod, so that its node does not turn to others while the pod is replaced.
const FORGET_SERVER_AFTER: Duration = Duration::from_secs(600);
/// After this long, a grant that no container has started with, and whose shares nobody holds, is removed.
const UNUSED_GRANT_SECONDS: u64 = 86_400;

/// How much a round asks the API server.
#[derive(Clone, Copy, PartialEq)]
enum Round {
    /// It asks only where something seems to have changed.
    Quick,
    /// It asks for the servers' pods, and for every holder of a grant.
    Full,
}

/// Does one round, so that the kubelet's first list is right, and goes on in a thread.
pub fn start(node: Arc<Node>) -> std::io::Result<()> {
    let [discovery_failures, revocation_failures, publishing_failures] = Default::default();
    let upkeep =
        Upkeep { node, slices: Publisher::default(), discovery_failures, revocation_failures, publishing_failures };
    upkeep.run_round(Round::Full);
    std::thread::Builder::new().name("upkeep".into()).spawn(move || {
        for number in 1.. {
            std::thread::sleep(ROUND_INTERVAL);
            upkeep.run_round(if number % ROUNDS_PER_FULL_ROUND == 0 { Round::Full } else { Round::Quick });
        }
    })?;
    Ok(())
}

struct Upkeep {
    node: Arc<Node>,
    slices: Publisher,
    discovery_failures: FailureLog,
    revocation_failures: FailureLog,
    publishing_failures: FailureLog,
}

impl Upkeep {
    fn run_round(&self, round: Round) {
        let node = &*self.node;
        let offered = node.offered_servers();
        let is_all_well = !offered.is_empty() && offered.iter().all(|server| server.state.lock().is_healthy);
        if let Some(discovery) = &node.settings.discovery
            && (round == Round::Full || !is_all_well)
        {
            self.discovery_failures.record(&discover_servers(node, discovery));
        }
        self.revocation_failures.record(&remove_ended_grants(node, round));

        let offered = node.offered_servers();
        check_servers(node, &offered);
        publish_shares(node, &offered);
        if node.settings.takes_claims {
            self.publishing_failures.record(&self.slices.publish(node, &offered, round == Round::Full));
        }
    }
}

/// Brings the servers inside the cluster up to date. Each is known by its node, as its pod's name and address change.
fn discover_servers(node: &Node, discovery: &Discovery) -> Result<()> {
    let mut pods = node.runtime.block_on(node.api.pods_in_own_namespace(&discovery.selector))?;
    pods.retain(|pod| !pod.spec.node_name.is_empty() && !pod.has_ended());

    let mut servers = node.servers.lock();
    for pod in &pods {
        let key = ServerKey::new(&pod.spec.node_name);
        let locality = if pod.spec.node_name == node.settings.node { Locality::ThisNode } else { Locality::OtherNode };
        servers.entry(key.clone()).or_insert_with(|| Arc::new(Server::new(key, locality, None)));
    }
    let mut any_has_moved = false;
    for server in servers.values().filter(|server| server.locality != Locality::OutsideCluster) {
        let own_pods: Vec<&Pod> = pods.iter().filter(|pod| ServerKey::new(&pod.spec.node_name) == server.key).collect();
        let address = own_pods.iter().find_map(|pod| address_of(pod, discovery));
        let mut state = server.state.lock();
        if own_pods.is_empty() {
            state.missing_since.get_or_insert_with(Instant::now);
        } else {
            state.missing_since = None;
        }
        any_has_moved |= address.is_some() && address != state.address;
        state.address = address;
    }
    servers.retain(|_, server| {
        server.state.lock().missing_since.is_none_or(|since| since.elapsed() < FORGET_SERVER_AFTER)
    });
    drop(servers);

    if any_has_moved {
        rewrite_pools(node);
    }
    Ok(())
}

fn address_of(pod: &Pod, discovery: &Discovery) -> Option<Address> {
    Some(Address::Tls {
        token: discovery.token.clone(),
        endpoint: SocketAddr::new(pod.status.ip?, discovery.port).into(),
        fingerprint: discovery.fingerprint,
    })
}

/// Gives every container its servers' present addresses.
fn rewrite_pools(node: &Node) {
    let grants = node.grants.lock();
    for (id, holder) in grants.holders() {
        if let Err(error) = node.write_pool(&grants, id, holder) {
            log::warn!("pod {}/{}: {error:#}", holder.namespace, holder.name);
        }
    }
}

/// Removes the grants that no container will use again. The kubelet never tells a plugin that a pod has ended.
fn remove_ended_grants(node: &Node, round: Round) -> Result<()> {
    let grants = node.grants.lock().all().clone();
    if grants.is_empty() {
        return Ok(());
    }
    let listed = node.runtime.block_on(node.kubelet.pods())?;
    for (id, grant) in &grants {
        let Some(holder) = &grant.holder else {
            remove_if_abandoned(node, id, grant, &listed);
            continue;
        };
        if holder.kind == HolderKind::Claim {
            if round == Round::Full && node.settings.takes_claims {
                claims::release_if_gone(node, holder)?;
            }
        } else if has_ended(node, holder, &listed, round)? {
            log::info!("pod {}/{} has ended, and loses its token", holder.namespace, holder.name);
            node.grants.lock().remove(id);
        }
    }
    Ok(())
}

/// Whether the pod of `holder` has ended.
///
/// The kubelet's list is cheap, but is also empty while the kubelet starts, so only the API server can say that a pod
/// has ended. Older kubelets go on listing pods that have finished, so a full round asks about listed pods too.
fn has_ended(node: &Node, holder: &Holder, listed: &[ListedPod], round: Round) -> Result<bool> {
    let is_listed = listed.iter().any(|pod| holder.is_named(&pod.namespace, &pod.name));
    if is_listed && round == Round::Quick {
        return Ok(false);
    }
    let pod = node.runtime.block_on(node.api.pod(&holder.namespace, &holder.name))?;
    Ok(pod.is_none_or(|pod| pod.metadata.uid != holder.uid || pod.has_ended()))
}

/// Removes a grant that has had no holder for a long time, unless a pod has its shares.
fn remove_if_abandoned(node: &Node, id: &GrantId, grant: &Grant, listed: &[ListedPod]) {
    let is_old = grant.created + UNUSED_GRANT_SECONDS < wall_clock().as_secs();
    // An empty list proves nothing, as the kubelet may be starting.
    let is_unheld = !listed.is_empty() && !listed.iter().any(|pod| pod.holds_any(&grant.shares));
    let mut grants = node.grants.lock();
    // `grant` is a copy, and the kubelet may have asked for the grant again since it was taken.
    let is_unchanged = grants.all().get(id).is_some_and(|now| now.created == grant.created && now.holder.is_none());
    if is_old && is_unheld && is_unchanged {
        grants.remove(id);
    }
}

/// Checks the servers that are offered, and those that have or should have tokens of this node's pods.
fn check_servers(node: &Node, offered: &[Arc<Server>]) {
    let mut servers: Vec<Arc<Server>> = node.servers.lock().values().cloned().collect();
    servers.retain(|server| {
        let may_have_tokens = server.state.lock().may_have_tokens;
        let is_offered = offered.iter().any(|other| other.key == server.key);
        may_have_tokens || is_offered || !node.tokens_for(server).is_empty()
    });
    at_once(&servers, |server| server.check(&node.settings.node, || node.tokens_for(server)));
}

/// Gives the kubelet the shares of the offered servers' GPUs, if they or their health have changed.
fn publish_shares(node: &Node, offered: &[Arc<Server>]) {
    let mut devices = Vec::new();
    for server in offered {
        let state = server.state.lock();
        let health = if state.is_healthy { "Healthy" } else { "Unhealthy" };
        for gpu in &state.gpus {
            let gpu = GpuId { server: server.key.clone(), index: gpu.index };
            for number in 0..node.settings.shares_per_gpu {
                devices.push(Device { id: gpu.share(number).0, health: health.into() });
            }
        }
    }
    let devices = Devices { devices };
    let has_changed = *node.devices.borrow() != devices;
    if has_changed {
        node.devices.send_replace(devices);
    }
}
