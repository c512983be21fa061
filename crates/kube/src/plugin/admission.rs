//! The kubelet's three steps towards a container: which shares, what to mount, and then leave to start.
//!
//! A failure of the second ends the pod for good, and its controller makes another at once. So whatever the pod's owner
//! can mend is checked in the third, which the kubelet reports in the pod's status and tries again.

use anyhow::{Context, Result, ensure};
use outboard_base::units::hex;
use outboard_pool::job;

use super::api::{Metadata, Pod};
use super::grants::{Grant, Grants, Holder};
use super::messages::{Allocation, Choice, Ids, Mount, PodResources};
use super::shares::{self, GpuId};
use super::{Plugin, RESOURCE, lock};
use crate::edits::Edits;

impl PodResources {
    pub(super) fn holds_any(&self, shares: &[String]) -> bool {
        let devices = self.containers.iter().flat_map(|container| &container.devices);
        devices.filter(|held| held.resource == RESOURCE).flat_map(|held| &held.ids).any(|id| shares.contains(id))
    }
}

impl Plugin {
    pub(super) fn prefer(&self, choice: &Choice) -> Ids {
        Ids { ids: shares::prefer(choice, &self.loads()) }
    }

    pub(super) fn allocate(&self, mut shares: Vec<String>) -> Result<Allocation> {
        shares.sort();
        let (count, mut grants) = (shares.len(), lock(&self.grants));
        let id = grants.prepare(shares)?;
        let has_local = lock(&self.servers).values().any(|server| server.local);
        let guests = self.settings.guests.as_deref().filter(|_| has_local);
        let mut edits = Edits::new(&self.settings.folder.join("client"), guests);
        edits.mount_pool(&grants.pool(&id));
        edits.set(job::COUNT_VARIABLE, count);
        // Its processes then get their turns together.
        edits.set(job::ID_VARIABLE, id);
        let mounts = edits.mounts.into_iter().map(|(host, container_path)| Mount {
            container_path,
            host_path: host.to_string_lossy().into(),
            read_only: true,
        });
        Ok(Allocation { variables: edits.variables.into_iter().collect(), mounts: mounts.collect() })
    }

    /// Called before every start of a container. It returns once the servers know the container's tokens.
    pub(super) fn start_container(&self, mut shares: Vec<String>) -> Result<()> {
        shares.sort();
        let pod = self.runtime.block_on(self.holder_of(&shares))?.metadata;
        let servers = self.grant(&shares, &pod).with_context(|| format!("pod {}/{}", pod.namespace, pod.name))?;
        for key in servers {
            let server = lock(&self.servers).get(&key).cloned().context("the server has gone")?;
            let tell = || server.tell(&self.settings.node, || lock(&self.grants).tokens_at(&key));
            // The connection that was kept may be to a server that has since restarted.
            tell().or_else(|_| tell()).with_context(|| format!("cannot give the pod a token for the server {key}"))?;
        }
        Ok(())
    }

    /// Who has these shares, by the kubelet's word and never the pod's own.
    async fn holder_of(&self, shares: &[String]) -> Result<Pod> {
        let listed = self.kubelet.pods().await?;
        if let Some(pod) = listed.iter().find(|pod| pod.holds_any(shares)) {
            return self.api.pod(&pod.namespace, &pod.name).await?.context("the pod has been deleted");
        }
        let unknown = "the kubelet does not say which pod has these GPUs";
        let uid = shares.first().and_then(|share| self.kubelet.recorded_holder(share)).context(unknown)?;
        for PodResources { namespace, name, .. } in &listed {
            if let Some(pod) = self.api.pod(namespace, name).await?.filter(|pod| pod.metadata.uid == uid) {
                return Ok(pod);
            }
        }
        anyhow::bail!(unknown)
    }

    /// Gives `pod` the grants of these shares, and returns the keys of their servers.
    fn grant(&self, shares: &[String], pod: &Metadata) -> Result<Vec<String>> {
        let (mut grants, mut servers) = (lock(&self.grants), Vec::new());
        // A StatefulSet's pod has the name of the one before it, and must not share that one's limit.
        let replaced = |old: &Holder| (&old.namespace, &old.name) == (&pod.namespace, &pod.name) && old.uid != pod.uid;
        let replaced: Vec<_> = grants.holders().filter(|(_, old)| replaced(old)).map(|(id, _)| id.clone()).collect();
        replaced.iter().for_each(|id| grants.remove(id));

        let fits = |grant: &Grant| grant.shares == shares && grant.holder.as_ref().is_none_or(|it| it.uid == pod.uid);
        let own: Vec<_> =
            grants.all().iter().filter(|(_, it)| fits(it)).map(|(id, it)| (id.clone(), it.clone())).collect();
        ensure!(
            !own.is_empty(),
            "the plugin's records of it are gone from the node; delete the pod, and make it again"
        );
        for (id, grant) in own {
            let mut holder = grant.holder.clone().map_or_else(|| self.new_holder(&grants, shares, pod), Ok)?;
            // New ones for every start. That ends the sessions that a crashed container has left on other nodes, which
            // would wait for it to come back and meanwhile count against the pod's limit.
            let token = |gpu: &GpuId| Ok((gpu.server.clone(), hex(&outboard_base::random::<24>()?)));
            holder.tokens = holder.gpus.iter().map(token).collect::<Result<_>>()?;
            grants.save(&id, Grant { holder: Some(holder.clone()), ..grant })?;
            self.write_pool(&grants, &id, &holder)?;
            servers.extend(holder.tokens.into_keys());
        }
        Ok(servers)
    }

    fn new_holder(&self, grants: &Grants, shares: &[String], pod: &Metadata) -> Result<Holder> {
        // Annotations are read once, or a pod that may edit itself could raise its limit and start another container.
        let settled = grants.holders().find(|(_, holder)| holder.uid == pod.uid).map(|(_, holder)| holder.terms);
        let terms = settled.map_or_else(|| self.settings.policy.terms(&pod.annotations), Ok)?;
        let gpus = shares::distinct(shares, &self.loads())?;
        let named: Vec<_> = gpus.iter().map(|gpu| format!("GPU {} of {}", gpu.index, gpu.server)).collect();
        log::info!("pod {}/{} gets {}", pod.namespace, pod.name, named.join(", "));
        Ok(Holder {
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            uid: pod.uid.clone(),
            terms,
            gpus,
            tokens: Default::default(),
        })
    }
}
