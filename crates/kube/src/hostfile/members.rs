//! Turning a group of containers or pods into hosts, and telling the user of those that are left out.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, ensure};

/// The most members that a message names.
const MAX_NAMED: usize = 3;

/// A container or a pod.
pub struct Member {
    /// The name that the user knows it by.
    pub name: String,
    /// Its address, or else why it cannot be used, in words that complete "NAME is ...".
    pub address: Result<IpAddr, String>,
}

/// Returns the addresses of the members that can be used, and warns of the others.
///
/// `group` names what they are members of, as in "the service NAME".
pub fn usable_addresses(group: &str, members: &[Member]) -> Result<Vec<IpAddr>> {
    let mut addresses = Vec::new();
    let mut left_out = Vec::new();
    for member in members {
        match &member.address {
            Ok(address) => addresses.push(*address),
            Err(state) => left_out.push(format!("{} is {state}", member.name)),
        }
    }
    if left_out.is_empty() {
        ensure!(!addresses.is_empty(), "{group} has no running container; scale it up, and try again");
        return Ok(addresses);
    }
    let mut states = left_out[..left_out.len().min(MAX_NAMED)].join(", ");
    if left_out.len() > MAX_NAMED {
        states += &format!(", and {} more", left_out.len() - MAX_NAMED);
    }
    ensure!(!addresses.is_empty(), "{group} has no running container ({states}); try again when it has");
    log::warn!("leaving out {} of {}: {states}", left_out.len(), members.len());
    Ok(addresses)
}

/// Returns each host once, with its slots. Containers that use their host's network share an address, and add up.
pub fn slots_by_host(addresses: Vec<IpAddr>, slots_per_container: u32) -> BTreeMap<IpAddr, u64> {
    let mut slots = BTreeMap::new();
    for address in addresses {
        *slots.entry(address).or_default() += u64::from(slots_per_container);
    }
    slots
}
