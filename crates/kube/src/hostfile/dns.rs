//! The containers behind a name, such as a service's from inside its own network.

use std::collections::BTreeSet;
use std::net::{IpAddr, ToSocketAddrs};

use anyhow::{Context, Result};

/// Returns all addresses of `name`. They are of one family, IPv4 if there is any, or each host would count twice.
pub fn addresses_of(name: &str) -> Result<Vec<IpAddr>> {
    let found = (name, 0).to_socket_addrs().with_context(|| {
        format!("{name} has no address here; check that the service runs, and that this container is on its network")
    })?;
    let addresses: BTreeSet<IpAddr> = found.map(|socket| socket.ip()).collect();
    let has_ipv4 = addresses.iter().any(IpAddr::is_ipv4);
    Ok(addresses.into_iter().filter(|address| address.is_ipv4() == has_ipv4).collect())
}
