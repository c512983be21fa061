//! The pool file, in which `outboard join` saves each server and the way to it.

use std::path::PathBuf;

use outboard_base::folders::{self, NoHome};
use outboard_base::stored::{self, Stored, Unknown};
use outboard_link::{Address, Endpoint};
use serde::{Deserialize, Serialize};

use crate::addresses::{PoolError, parse};

/// The content of the pool file. It holds tokens, so the file is private and this type is not `Debug`.
#[derive(Default, Serialize, Deserialize)]
pub struct Saved {
    /// The servers, in the order in which they were joined.
    pub servers: Vec<Entry>,
    #[serde(flatten)]
    unknown: Unknown,
}

impl Stored for Saved {
    const FORMAT: u32 = 1;
}

/// One server in the pool file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Entry {
    /// The server's address, with its token.
    pub address: String,
    /// The SSH tunnel whose near end the address is, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
    /// The `ssh://` address by which the server was joined.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// The token that `join` made on the server's machine, if it made one. `leave` revokes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ssh_token: Option<SshToken>,
    /// The fields that a newer release has written.
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// How to log in to another machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Login {
    /// The program `ssh` and its options.
    pub ssh: Vec<String>,
    /// The machine, as `ssh://[USER@]HOST[:PORT]`.
    pub destination: String,
    /// The folder in which the user gave the options, whose paths may be relative.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
}

/// An SSH tunnel from a port of loopback to a server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tunnel {
    /// The way to the server's machine.
    #[serde(flatten)]
    pub login: Login,
    /// The server's `HOST:PORT`, as its own machine reaches it.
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
    /// Returns the path of a file that exists while the tunnel from this port of loopback is in the pool. Programs that
    /// use the tunnel hold a shared lock on the file. As long as any does, a tunnel that closes is opened again.
    pub fn users_file(port: u16) -> Result<PathBuf, NoHome> {
        Ok(folders::config()?.join(format!("ssh-{port}.users")))
    }

    /// Returns whether `endpoint` is the near end of a tunnel. If so, this process counts as its user from now on.
    pub fn use_if_at(endpoint: &Endpoint) -> bool {
        if endpoint.host != "127.0.0.1" {
            return false;
        }
        let Ok(path) = Tunnel::users_file(endpoint.port) else { return false };
        let Ok(file) = std::fs::File::open(path) else { return false };
        let _ = file.lock_shared();
        std::mem::forget(file);
        true
    }
}

impl Saved {
    /// Returns the path of this user's pool file.
    pub fn path() -> Result<PathBuf, NoHome> {
        Ok(folders::config()?.join("pool.json"))
    }

    /// Reads the pool file. The pool is empty if nothing was saved, or if there is nowhere to save it.
    pub fn load() -> Result<Saved, PoolError> {
        let Ok(path) = Saved::path() else { return Ok(Saved::default()) };
        Ok(stored::load(&path)?)
    }

    /// Returns the address of each server.
    pub fn addresses(&self) -> Result<Vec<Address>, PoolError> {
        let malformed = |index: usize, cause| {
            let list = Saved::path().unwrap_or_default().display().to_string();
            PoolError::Malformed { list, number: index + 1, cause }
        };
        let entries = self.servers.iter().enumerate();
        entries.map(|(index, entry)| parse(&entry.address).map_err(|cause| malformed(index, cause))).collect()
    }
}

impl Entry {
    /// Returns whether `name` is this server's whole address, its `HOST:PORT`, its host, or the `ssh://` address by
    /// which it was joined.
    pub fn is_called(&self, name: &str) -> bool {
        let name = parse(name).map_or(outboard_link::trim_pasted(name).to_owned(), |address| address.to_string());
        let by_address = parse(&self.address).is_ok_and(|address| {
            address.to_string() == name || matches!(&address, Address::Tls { endpoint, .. } if endpoint.host == name)
        });
        by_address || self.origin.as_ref() == Some(&name)
    }
}
