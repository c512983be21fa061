//! Which servers make up the pool: those named in `OUTBOARD_SERVER`, else those of a container's devices, else the
//! saved ones, else this user's own.

use std::path::{Path, PathBuf};

use outboard_base::folders::{self, NoHome};
use outboard_base::stored::{self, StoreError, Stored, Unknown};
use outboard_link::{Address, AddressError, Endpoint};
use serde::{Deserialize, Serialize};

use crate::container::{self, MOUNTED_GPUS};

pub const VARIABLE: &str = "OUTBOARD_SERVER";
/// With a number after it, a variable that names one GPU. A container gets one for each device that it was given.
pub const DEVICE_VARIABLE_PREFIX: &str = "OUTBOARD_DEVICE_";

/// The pool file. It holds tokens, so it is private and this is not `Debug`.
#[derive(Default, Serialize, Deserialize)]
pub struct Saved {
    pub servers: Vec<Entry>,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Stored for Saved {
    const FORMAT: u32 = 1;
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Entry {
    /// With its token.
    pub address: String,
    /// Present if the address is the near end of an SSH tunnel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
    /// The `ssh://` address by which the server was joined.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// Present if `join` made a token on that server, which `leave` revokes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ssh_token: Option<SshToken>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// How to log in to another machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Login {
    /// The program `ssh` and its options.
    pub ssh: Vec<String>,
    /// `ssh://[USER@]HOST[:PORT]`.
    pub destination: String,
    /// Where the user gave the options, whose paths may be relative.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
}

/// An SSH tunnel from a port of loopback to a server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tunnel {
    /// The way to the server's machine.
    #[serde(flatten)]
    pub login: Login,
    /// `HOST:PORT` of the server, as its own machine reaches it.
    pub far_end: String,
}

/// What it takes to revoke a token that `join ssh://` made, whether or not its server runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SshToken {
    /// The way to the server's machine.
    pub login: Login,
    /// The token's name.
    pub name: String,
    /// The path of `outboard` on that machine.
    pub program: String,
    /// The server's state folder.
    pub state_dir: String,
}

impl Tunnel {
    /// Exists while the tunnel that starts at this port of loopback is in the pool. Programs that use it hold a shared
    /// lock on it, and the tunnel is opened again and again for as long as any does.
    pub fn users_file(port: u16) -> Result<PathBuf, NoHome> {
        Ok(folders::config()?.join(format!("ssh-{port}.users")))
    }

    /// If `endpoint` is the near end of a tunnel, this process counts as its user from now on.
    pub fn use_if_at(endpoint: &Endpoint) -> bool {
        let path = Tunnel::users_file(endpoint.port).ok().filter(|_| endpoint.host == "127.0.0.1");
        let Some(file) = path.and_then(|path| std::fs::File::open(path).ok()) else { return false };
        let _ = file.lock_shared();
        std::mem::forget(file);
        true
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    NoHome(#[from] NoHome),
    /// By number, as the text may hold a token.
    #[error("address {number} of {place} is malformed: {cause}")]
    Malformed { place: String, number: usize, cause: AddressError },
}

impl Saved {
    pub fn path() -> Result<PathBuf, NoHome> {
        Ok(folders::config()?.join("pool.json"))
    }

    /// Empty if nothing was saved, or there is nowhere to save it.
    pub fn load() -> Result<Saved, PoolError> {
        Saved::path().map_or(Ok(Saved::default()), |path| Ok(stored::load(&path)?))
    }

    pub fn addresses(&self) -> Result<Vec<Address>, PoolError> {
        let malformed = |index: usize, cause| {
            let place = Saved::path().unwrap_or_default().display().to_string();
            PoolError::Malformed { place, number: index + 1, cause }
        };
        let entries = self.servers.iter().enumerate();
        entries.map(|(index, entry)| parse(&entry.address).map_err(|cause| malformed(index, cause))).collect()
    }
}

impl Entry {
    /// Whether `name` is this server's whole address, its `HOST:PORT`, its host, or the `ssh://` address it came by.
    pub fn is_called(&self, name: &str) -> bool {
        let name = parse(name).map_or(outboard_link::trim_pasted(name).to_owned(), |address| address.to_string());
        let by_address = parse(&self.address).is_ok_and(|address| {
            address.to_string() == name || matches!(&address, Address::Tls { endpoint, .. } if endpoint.host == name)
        });
        by_address || self.origin.as_ref() == Some(&name)
    }
}

/// Parses one address. A socket's path becomes absolute, so that it means the same after a change of folder.
pub fn parse(text: &str) -> Result<Address, AddressError> {
    match text.parse()? {
        Address::Unix(path) => format!("unix:{}", std::path::absolute(&path).unwrap_or(path).display()).parse(),
        address => Ok(address),
    }
}

/// The items of a list of addresses, which commas or line ends separate. Blank ones are left out.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '\n', '\r']).map(outboard_link::trim_pasted).filter(|item| !item.is_empty())
}

/// Parses a list of addresses, or of names of saved servers. `place` says where the text came from.
pub fn parse_list(text: &str, place: &str) -> Result<Vec<Address>, PoolError> {
    let mut addresses: Vec<Address> = Vec::new();
    for (index, item) in split_list(text).enumerate() {
        let found = match parse(item) {
            Err(AddressError::Scheme) => {
                let named = Saved::load()?.servers.into_iter().filter(|entry| entry.is_called(item));
                let named: Vec<_> = named.filter_map(|entry| parse(&entry.address).ok()).collect();
                if named.is_empty() { Err(AddressError::Scheme) } else { Ok(named) }
            }
            parsed => parsed.map(|address| vec![address]),
        };
        for address in found.map_err(|cause| PoolError::Malformed { place: place.into(), number: index + 1, cause })? {
            if !addresses.iter().any(|known| known.has_same_endpoint(&address)) {
                addresses.push(address);
            }
        }
    }
    Ok(addresses)
}

/// The address of the server that keeps its state in `state_dir`.
pub fn in_state_dir(state_dir: &Path) -> Address {
    Address::Unix(std::path::absolute(state_dir).unwrap_or(state_dir.into()).join(folders::SOCKET_NAME))
}

/// Whether another machine, or a container with a network of its own, would not find the server at this address.
pub fn is_only_local(address: &Address) -> bool {
    let Address::Tls { endpoint, .. } = address else { return true };
    endpoint.host == "localhost" || endpoint.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

/// The pool of this process, which may be empty.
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
    // A server that was killed leaves its socket behind.
    let own = folders::state().ok().map(|folder| in_state_dir(&folder));
    Ok(own.filter(|address| outboard_link::dial(address).is_ok()).into_iter().collect())
}
