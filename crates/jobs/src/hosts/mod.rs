//! Finding the containers that an MPI job can run in now, and writing them as a hostfile.

pub mod docker;
pub mod pods;

use std::collections::BTreeMap;
use std::net::{IpAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};

/// A container or pod, and where it is reached; or else its state, as in "NAME is paused".
struct Member {
    name: String,
    address: Result<IpAddr, String>,
}

/// The addresses of those that run. `group` is what they are the members of, as in "the service NAME".
fn running(group: &str, members: Vec<Member>) -> Result<Vec<IpAddr>> {
    let addresses: Vec<IpAddr> = members.iter().filter_map(|member| member.address.clone().ok()).collect();
    let others: Vec<String> =
        members.iter().filter_map(|it| Some(format!("{} is {}", it.name, it.address.as_ref().err()?))).collect();
    let mut states = others[..others.len().min(3)].join(", ");
    if others.len() > 3 {
        states += &format!(", and {} more", others.len() - 3);
    }
    if others.is_empty() {
        ensure!(!addresses.is_empty(), "{group} has no running container; scale it up, and try again");
    } else {
        ensure!(!addresses.is_empty(), "{group} has no running container ({states}); try again when it has");
        log::warn!("leaving out {} of {}: {states}", others.len(), members.len());
    }
    Ok(addresses)
}

/// All addresses of a name, such as a service's from inside its own network. One family, or each host would count twice.
pub fn named(name: &str) -> Result<Vec<IpAddr>> {
    let found = (name, 0).to_socket_addrs().with_context(|| {
        format!("{name} has no address here; check that the service runs, and that this container is on its network")
    })?;
    let mut addresses: Vec<IpAddr> = found.map(|found| found.ip()).collect();
    addresses.sort();
    addresses.dedup();
    let ipv4 = addresses.iter().any(IpAddr::is_ipv4);
    addresses.retain(|address| address.is_ipv4() == ipv4);
    Ok(addresses)
}

/// Each host once, in the order of addresses. Containers that use their host's network add up their slots.
pub fn with_slots(addresses: Vec<IpAddr>, each: u32) -> BTreeMap<IpAddr, u64> {
    let mut slots = BTreeMap::new();
    addresses.into_iter().for_each(|address| *slots.entry(address).or_default() += u64::from(each));
    slots
}
