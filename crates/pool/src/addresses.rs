//! Reading the addresses of servers as users write them.

use std::net::IpAddr;
use std::path::Path;

use outboard_base::folders::{self, NoHome};
use outboard_base::stored::StoreError;
use outboard_link::{Address, AddressError};

/// Why a list of servers cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    /// A file cannot be read or written.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The user has no folder for the pool file.
    #[error(transparent)]
    NoHome(#[from] NoHome),
    /// An address is malformed. The error gives its number and not its text, which may hold a token.
    #[error("address {number} of {list} is malformed: {cause}")]
    Malformed {
        /// The file, variable or option that holds the address.
        list: String,
        /// The address's position there, from 1.
        number: usize,
        /// What is wrong with the address.
        cause: AddressError,
    },
}

/// Parses one address. A socket's path becomes absolute, so that it means the same after a change of folder.
pub fn parse(text: &str) -> Result<Address, AddressError> {
    match text.parse()? {
        Address::Unix(path) => format!("unix:{}", std::path::absolute(&path).unwrap_or(path).display()).parse(),
        address => Ok(address),
    }
}

/// Returns the items of a list of addresses, which commas or line ends separate. Blank items are left out.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '\n', '\r']).map(outboard_link::trim_pasted).filter(|item| !item.is_empty())
}

/// Returns the address of the server that keeps its state in `state_dir`.
pub fn in_state_dir(state_dir: &Path) -> Address {
    Address::Unix(std::path::absolute(state_dir).unwrap_or(state_dir.into()).join(folders::SOCKET_NAME))
}

/// Returns whether another machine, or a container with a network of its own, would miss the server at this address.
pub fn is_only_local(address: &Address) -> bool {
    let Address::Tls { endpoint, .. } = address else { return true };
    endpoint.host == "localhost" || endpoint.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
