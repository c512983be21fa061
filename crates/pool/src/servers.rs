//! Which servers make up the pool: those named in `OUTBOARD_SERVER`, else those of a container's devices, else the
//! saved ones, else this user's own.

use std::path::Path;

use outboard_base::folders;
use outboard_link::{Address, AddressError};

pub use crate::addresses::{PoolError, in_state_dir, is_only_local, parse, split_list};
use crate::container::{self, MOUNTED_GPUS};
pub use crate::environment::{DEVICE_VARIABLE_PREFIX, SERVER_VARIABLE as VARIABLE};
use crate::members;
pub use crate::saved::{Entry, Login, Saved, SshToken, Tunnel};

/// Returns the pool of this process, which may be empty.
pub fn find() -> Result<Vec<Address>, PoolError> {
    let named = parse_list(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy(), VARIABLE)?;
    if !named.is_empty() {
        return Ok(named);
    }
    let mounted = container::mounted_servers(Path::new(MOUNTED_GPUS))?;
    if !mounted.is_empty() {
        return Ok(mounted.into_iter().map(|server| server.address).collect());
    }
    let saved = Saved::load()?.addresses()?;
    if !saved.is_empty() {
        return Ok(saved);
    }
    let Ok(state_dir) = folders::state() else { return Ok(Vec::new()) };
    let own = in_state_dir(&state_dir);
    // A server that was killed leaves its socket behind, so only dialling shows that one runs.
    Ok(if outboard_link::dial(&own).is_ok() { vec![own] } else { Vec::new() })
}

/// Parses a list of addresses, or of names of saved servers, and leaves out repeats. `list_name` says in an error where
/// the text came from.
pub fn parse_list(text: &str, list_name: &str) -> Result<Vec<Address>, PoolError> {
    let mut addresses: Vec<Address> = Vec::new();
    for (index, item) in split_list(text).enumerate() {
        let malformed = |cause| PoolError::Malformed { list: list_name.into(), number: index + 1, cause };
        let found = match parse(item) {
            Ok(address) => vec![address],
            Err(AddressError::Scheme) => saved_addresses_called(item)?,
            Err(cause) => return Err(malformed(cause)),
        };
        if found.is_empty() {
            return Err(malformed(AddressError::Scheme));
        }
        for address in found {
            if !addresses.iter().any(|known| known.has_same_endpoint(&address)) {
                addresses.push(address);
            }
        }
    }
    Ok(addresses)
}

fn saved_addresses_called(name: &str) -> Result<Vec<Address>, PoolError> {
    let saved = Saved::load()?.servers;
    let called = saved.iter().filter(|entry| entry.is_called(name));
    let mut addresses: Vec<Address> = called.filter_map(|entry| parse(&entry.address).ok()).collect();
    if addresses.is_empty() {
        let joined = saved.iter().filter_map(|entry| parse(&entry.address).ok());
        let is_called = |member: &Address| Entry { address: member.with_token(), ..Entry::default() }.is_called(name);
        addresses.extend(joined.flat_map(|server| members::remembered(&server)).filter(is_called));
    }
    Ok(addresses)
}
