//! What the pool's servers have last reported.

use std::collections::{BTreeMap, HashMap};

use outboard_protocol::control::pool::ServerStatus;

/// The number by which the head knows a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServerId(pub u64);

/// The latest status of each server.
#[derive(Default)]
pub struct Fleet {
    servers: BTreeMap<ServerId, ServerStatus>,
    /// How many GPUs of each server each tenant has a session or a reservation on.
    gpus_by_tenant: HashMap<String, BTreeMap<ServerId, u32>>,
}

impl Fleet {
    /// Notes a server's status, unless a later one has overtaken it.
    pub fn report(&mut self, server: ServerId, status: ServerStatus) {
        let is_later = |known: &ServerStatus| known.instance == status.instance && known.sequence > status.sequence;
        if self.servers.get(&server).is_some_and(is_later) {
            return;
        }
        self.remove(server);
        for tenant in status.cards.iter().flat_map(|card| card.tenants.keys()) {
            *self.gpus_by_tenant.entry(tenant.clone()).or_default().entry(server).or_default() += 1;
        }
        self.servers.insert(server, status);
    }

    /// Notes that a server does not answer. It gets no jobs, and its GPUs count against nobody, until it reports again.
    pub fn mark_unreachable(&mut self, server: ServerId) {
        let Some(mut status) = self.remove(server) else { return };
        status.is_open = false;
        for card in &mut status.cards {
            card.tenants.clear();
            card.movable.clear();
        }
        self.servers.insert(server, status);
    }

    /// Forgets a server, and returns its last status.
    pub fn remove(&mut self, server: ServerId) -> Option<ServerStatus> {
        let status = self.servers.remove(&server)?;
        for tenant in status.cards.iter().flat_map(|card| card.tenants.keys()) {
            let Some(counts) = self.gpus_by_tenant.get_mut(tenant) else { continue };
            counts.remove(&server);
            if counts.is_empty() {
                self.gpus_by_tenant.remove(tenant);
            }
        }
        Some(status)
    }

    /// Returns a server's last status.
    pub fn status(&self, server: ServerId) -> Option<&ServerStatus> {
        self.servers.get(&server)
    }

    /// Returns each server that has reported, with its last status.
    pub fn servers(&self) -> impl Iterator<Item = (ServerId, &ServerStatus)> {
        self.servers.iter().map(|(server, status)| (*server, status))
    }

    /// Returns how many GPUs of the pool a tenant uses.
    pub fn gpus_of(&self, tenant: &str) -> u32 {
        self.gpus_by_tenant.get(tenant).map_or(0, |counts| counts.values().sum())
    }

    /// Returns the servers on which a tenant uses GPUs.
    pub(crate) fn servers_of(&self, tenant: &str) -> impl Iterator<Item = ServerId> {
        self.gpus_by_tenant.get(tenant).into_iter().flat_map(|counts| counts.keys().copied())
    }

    /// Returns each tenant that uses GPUs, with their number.
    pub(crate) fn tenants(&self) -> impl Iterator<Item = (&str, u32)> {
        self.gpus_by_tenant.iter().map(|(tenant, counts)| (tenant.as_str(), counts.values().sum()))
    }
}
