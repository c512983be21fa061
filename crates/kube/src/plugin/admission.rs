//! The three steps that the kubelet takes towards a container: it asks which shares to take, then what to mount, and
//! then whether the container may start.
//!
//! A failure of the second step ends the pod for good, and its controller makes another at once. So whatever the pod's
//! owner can mend is checked in the third, which the kubelet reports in the pod's status and tries again.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use outboard_base::units::hex;
use outboard_pool::container::CLAIM_VARIABLE_PREFIX;
use outboard_pool::job;

use super::api::{Metadata, Pod};
use super::grants::{Grant, GrantId, Grants, Holder, HolderKind};
use super::messages::{Allocation, Choice, Ids, Mount};
use super::node::Node;
use super::shares::{self, GpuId, ServerKey, ShareId};
use crate::cdi::KIND;
use crate::edits::Edits;

/// Says which shares a container should get.
pub fn prefer(node: &Node, choice: Choice) -> Ids {
    let available: Vec<ShareId> = choice.available.into_iter().map(ShareId).collect();
    let required: Vec<ShareId> = choice.required.into_iter().map(ShareId).collect();
    let count = usize::try_from(choice.count).unwrap_or(0);
    let shares = shares::prefer(&available, &required, count, &node.loads());
    Ids { ids: shares.into_iter().map(|share| share.0).collect() }
}

/// Returns the variables and mounts of a container that has these shares.
pub fn allocate(node: &Node, shares: Ids) -> Result<Allocation> {
    let shares = sorted(shares);
    let gpu_count = shares.len();
    let mut grants = node.grants.lock();
    let grant = grants.prepare(shares)?;

    let mut edits = edits_for(node, &grants, &grant, gpu_count);
    if node.settings.takes_claims {
        // The client refuses a container that has a claim besides.
        edits.set(&format!("{CLAIM_VARIABLE_PREFIX}{grant}"), KIND);
    }
    let mounts = edits.mounts.into_iter().map(|mount| Mount {
        container_path: mount.container_path,
        host_path: mount.host_path.to_string_lossy().into(),
        read_only: true,
    });
    Ok(Allocation { variables: edits.variables.into_iter().collect(), mounts: mounts.collect() })
}

/// Returns what a container needs to use a grant of so many GPUs.
pub fn edits_for(node: &Node, grants: &Grants, grant: &GrantId, gpu_count: usize) -> Edits {
    let guests = if node.has_local_server() { node.settings.guests.as_deref() } else { None };
    let mut edits = Edits::new(&node.settings.client_folder(), guests);
    edits.mount_pool(&grants.pool_folder(grant));
    edits.set(job::COUNT_VARIABLE, gpu_count);
    // With one job id, the container's processes get their turns together.
    edits.set(job::ID_VARIABLE, grant);
    edits
}

/// Gives the container that has these shares new tokens, and returns once the servers know them. The kubelet calls
/// this before every start of the container.
pub fn prepare_start(node: &Node, shares: Ids) -> Result<()> {
    let shares = sorted(shares);
    let pod = node.runtime.block_on(find_pod(node, &shares))?.metadata;
    let servers = issue_tokens(node, &shares, &pod).with_context(|| format!("pod {}/{}", pod.namespace, pod.name))?;
    send_tokens(node, servers)
}

/// Sends some servers the tokens of this node's pods.
pub fn send_tokens(node: &Node, servers: impl IntoIterator<Item = ServerKey>) -> Result<()> {
    for key in servers {
        let server = node.server(&key).context("the server has gone")?;
        let send = || server.synchronise(&node.settings.node, || node.tokens_for(&server));
        // The connection that was kept may be to a server that has since restarted, so a failure is tried again.
        let sent = send().or_else(|_| send());
        sent.with_context(|| format!("cannot give the pod a token for the server {key}"))?;
    }
    Ok(())
}

fn sorted(shares: Ids) -> Vec<ShareId> {
    let mut shares: Vec<ShareId> = shares.ids.into_iter().map(ShareId).collect();
    shares.sort();
    shares
}

/// Finds the pod that has these shares. Only the kubelet is trusted to say so, and never the pod itself.
async fn find_pod(node: &Node, shares: &[ShareId]) -> Result<Pod> {
    const UNKNOWN: &str = "the kubelet does not say which pod has these GPUs";
    let listed = node.kubelet.pods().await?;
    if let Some(pod) = listed.iter().find(|pod| pod.holds_any(shares)) {
        return node.api.pod(&pod.namespace, &pod.name).await?.context("the pod has been deleted");
    }
    // The list leaves out the shares of init containers.
    let uid = shares.first().and_then(|share| node.kubelet.holder_in_checkpoint(share)).context(UNKNOWN)?;
    for candidate in &listed {
        if let Some(pod) = node.api.pod(&candidate.namespace, &candidate.name).await?
            && pod.metadata.uid == uid
        {
            return Ok(pod);
        }
    }
    bail!(UNKNOWN)
}

/// Makes `pod` the holder of the grants of these shares, with new tokens. Returns the servers that the tokens are for.
fn issue_tokens(node: &Node, shares: &[ShareId], pod: &Metadata) -> Result<Vec<ServerKey>> {
    let mut grants = node.grants.lock();
    remove_grants_of_predecessor(&mut grants, pod);

    let is_for_pod = |grant: &Grant| {
        let is_free_or_own = grant.holder.as_ref().is_none_or(|holder| holder.uid == pod.uid);
        grant.shares == shares && is_free_or_own
    };
    let mut own_grants = grants.all().clone();
    own_grants.retain(|_, grant| is_for_pod(grant));
    ensure!(
        !own_grants.is_empty(),
        "the plugin's records of it are gone from the node; delete the pod, and make it again"
    );

    let mut servers = Vec::new();
    for (id, grant) in own_grants {
        let mut holder = match grant.holder {
            Some(holder) => holder,
            None => new_holder(node, &grants, shares, pod)?,
        };
        // Every start gets new tokens. That ends the sessions that a crashed container has left on other nodes, which
        // would wait for it to come back and meanwhile count against the pod's limit.
        holder.tokens = new_tokens(&holder.gpus)?;
        grants.save(&id, Grant { holder: Some(holder.clone()), ..grant })?;
        node.write_pool(&grants, &id, &holder)?;
        servers.extend(holder.tokens.into_keys());
    }
    Ok(servers)
}

/// A StatefulSet's pod has the name of the one before it, and must not share that one's limit.
fn remove_grants_of_predecessor(grants: &mut Grants, pod: &Metadata) {
    let is_predecessor = |holder: &Holder| holder.is_named(&pod.namespace, &pod.name) && holder.uid != pod.uid;
    let outdated: Vec<GrantId> =
        grants.holders().filter(|(_, holder)| is_predecessor(holder)).map(|(id, _)| id.clone()).collect();
    for id in outdated {
        grants.remove(&id);
    }
}

fn new_holder(node: &Node, grants: &Grants, shares: &[ShareId], pod: &Metadata) -> Result<Holder> {
    // Annotations are read once, or a pod that may edit itself could raise its limit and start another container.
    let limits = match grants.holders().find(|(_, holder)| holder.uid == pod.uid) {
        Some((_, earlier_container)) => earlier_container.limits,
        None => node.settings.policy.limits(&pod.annotations)?,
    };
    let gpus = shares::distinct_gpus(shares, &node.loads())?;
    log::info!("pod {}/{} gets {}", pod.namespace, pod.name, shares::describe(&gpus));
    Ok(Holder {
        kind: HolderKind::Pod,
        namespace: pod.namespace.clone(),
        name: pod.name.clone(),
        uid: pod.uid.clone(),
        limits,
        gpus,
        tokens: BTreeMap::new(),
    })
}

/// Makes a token for each server of `gpus`.
pub fn new_tokens(gpus: &[GpuId]) -> Result<BTreeMap<ServerKey, String>> {
    let mut tokens = BTreeMap::new();
    for gpu in gpus {
        tokens.insert(gpu.server.clone(), hex(&outboard_base::random::<24>()?));
    }
    Ok(tokens)
}
