//! The limits on the number of connections.
//!
//! A connection is *anonymous* until it has shown a token, and only a few may be. One more pushes out the oldest from
//! the address that has the most, so silent connections keep no real client out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::net::Shutdown;

use super::peer::Peer;
use super::socket::Socket;
use crate::ids::ConnectionId;

const MAX_ANONYMOUS: usize = 256;
/// The most connections that one tenant may have.
pub const MAX_CONNECTIONS_PER_TENANT: usize = 1024;

/// The error of a tenant that has [`MAX_CONNECTIONS_PER_TENANT`] connections already.
pub struct TenantAtLimit;

/// The count of all open connections. Clones share the count.
#[derive(Clone, Default)]
pub struct Registry(Arc<Mutex<Connections>>);

#[derive(Default)]
struct Connections {
    accepted: u64,
    anonymous: BTreeMap<ConnectionId, Anonymous>,
    /// How many connections each tenant has.
    by_tenant: HashMap<String, usize>,
}

struct Anonymous {
    /// The peer's address. All peers on Unix sockets count as one source, `None`.
    source: Option<IpAddr>,
    socket: Arc<OwnedFd>,
}

impl Registry {
    /// Counts a new connection as anonymous.
    pub fn register(&self, peer: Peer, socket: &Socket) -> Registration {
        let source = match peer {
            Peer::Tcp(address) => Some(address.ip()),
            Peer::Unix { .. } | Peer::Guest => None,
        };
        let mut connections = self.0.lock();
        if connections.anonymous.len() >= MAX_ANONYMOUS {
            connections.push_out_one();
        }
        connections.accepted += 1;
        let id = ConnectionId(connections.accepted);
        connections.anonymous.insert(id, Anonymous { source, socket: socket.descriptor.clone() });
        Registration { id, peer, registry: self.clone(), tenant: None }
    }
}

impl Connections {
    /// Shuts down the oldest anonymous connection of the source that has the most.
    fn push_out_one(&mut self) {
        let mut counts = HashMap::<_, usize>::new();
        for connection in self.anonymous.values() {
            *counts.entry(connection.source).or_default() += 1;
        }
        let oldest = self.anonymous.iter().min_by_key(|(_, connection)| Reverse(counts[&connection.source]));
        if let Some((&id, connection)) = oldest {
            let _ = rustix::net::shutdown(&connection.socket, Shutdown::Both);
            self.anonymous.remove(&id);
        }
    }
}

/// One connection's entry in the registry, which is removed when this is dropped.
pub struct Registration {
    /// The connection's id.
    pub id: ConnectionId,
    /// Where the connection comes from.
    pub peer: Peer,
    registry: Registry,
    tenant: Option<String>,
}

impl Registration {
    /// Returns whether the connection counts for a tenant, and is no longer anonymous.
    pub fn is_admitted(&self) -> bool {
        self.tenant.is_some()
    }

    /// Counts an anonymous connection for `tenant` from now on.
    pub fn admit(&mut self, tenant: &str) -> Result<(), TenantAtLimit> {
        let mut connections = self.registry.0.lock();
        let count = connections.by_tenant.entry(tenant.into()).or_default();
        if *count >= MAX_CONNECTIONS_PER_TENANT {
            return Err(TenantAtLimit);
        }
        *count += 1;
        connections.anonymous.remove(&self.id);
        self.tenant = Some(tenant.into());
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut connections = self.registry.0.lock();
        connections.anonymous.remove(&self.id);
        if let Some(tenant) = &self.tenant
            && let Some(count) = connections.by_tenant.get_mut(tenant)
        {
            *count -= 1;
            if *count == 0 {
                connections.by_tenant.remove(tenant);
            }
        }
    }
}
