//! Finding the other servers of a pool from the address of one.
//!
//! Each server is asked every time, so a new member is seen at once. The answers are kept beside the saved pool,
//! for the times when that server is down or has left its pool.

use std::collections::BTreeMap;
use std::path::PathBuf;

use outboard_base::folders;
use outboard_base::stored::{self, StoreError, Stored};
use outboard_base::threads::at_once;
use outboard_link::Address;
use outboard_protocol::control::pool::{Discover, Peer};
use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::control_error::ControlError;

/// The file `members.json`. It holds no token.
#[derive(Default, Serialize, Deserialize)]
struct KnownMembers {
    /// The other servers that each address has led to.
    others_by_address: BTreeMap<String, Vec<Peer>>,
}

impl Stored for KnownMembers {
    const FORMAT: u32 = 1;
}

fn path() -> Option<PathBuf> {
    Some(folders::config().ok()?.join("members.json"))
}

/// Returns the name under which an address's answer is kept. Another token may be good on other servers.
fn key_of(address: &Address) -> Option<String> {
    let Address::Tls { token, endpoint, fingerprint } = address else { return None };
    Some(format!("{}@{endpoint}/{fingerprint}", outboard_program_token::id_of(token)))
}

/// Returns the address of `peer` for the user who has learnt of it from the server at `from`.
pub fn address_of(peer: &Peer, from: &Address) -> Option<Address> {
    let token = match &peer.token {
        Some(token) => token.0.as_str()?.parse().ok()?,
        None => from.token()?.clone(),
    };
    Some(Address::Tls { token, endpoint: peer.endpoint.parse().ok()?, fingerprint: peer.fingerprint.parse().ok()? })
}

/// Returns `servers`, and after them the other servers of the pools that they are in.
pub fn with_members(mut servers: Vec<Address>) -> Vec<Address> {
    // A program token is good on one server only.
    let asked: Vec<Address> = servers.iter().filter(|server| !outboard_program_token::is_in(server)).cloned().collect();
    let answers = at_once(&asked, |server| Connection::open(server)?.ask(&Discover {}));
    for (server, answer) in asked.iter().zip(answers) {
        let others = match answer {
            Ok(discovered) => {
                remember(server, &discovered.others);
                discovered.others.iter().filter_map(|peer| address_of(peer, server)).collect()
            }
            Err(ControlError::Refused { .. }) => ask_remembered(server).unwrap_or_default(),
            Err(error) => {
                let others = ask_remembered(server).unwrap_or_else(|| remembered(server));
                Connection::fail_next_open(server, error);
                others
            }
        };
        for other in others {
            if !servers.iter().any(|known| known.has_same_endpoint(&other)) {
                servers.push(other);
            }
        }
    }
    servers
}

/// Asks the servers that `server` has last named for the rest of its pool, since it is down or has left that pool.
fn ask_remembered(server: &Address) -> Option<Vec<Address>> {
    let Address::Tls { endpoint: own_endpoint, .. } = server else { return None };
    for other in remembered(server) {
        let Address::Tls { endpoint, fingerprint, .. } = &other else { continue };
        let Ok(discovered) = Connection::open(&other).and_then(|mut it| it.ask(&Discover {})) else { continue };
        let mut peers =
            vec![Peer { endpoint: endpoint.to_string(), fingerprint: fingerprint.to_string(), token: None }];
        peers.extend(discovered.others.into_iter().filter(|peer| peer.endpoint != own_endpoint.to_string()));
        remember(server, &peers);
        return Some(peers.iter().filter_map(|peer| address_of(peer, server)).collect());
    }
    None
}

fn load() -> KnownMembers {
    path().and_then(|path| stored::load(&path).ok()).unwrap_or_default()
}

/// Returns the other servers that `server` named when it last answered.
pub(crate) fn remembered(server: &Address) -> Vec<Address> {
    let others = key_of(server).and_then(|key| load().others_by_address.remove(&key)).unwrap_or_default();
    others.iter().filter_map(|peer| address_of(peer, server)).collect()
}

fn remember(server: &Address, others: &[Peer]) {
    let (Some(key), Some(path)) = (key_of(server), path()) else { return };
    let others: Vec<Peer> = others.iter().map(|peer| Peer { token: None, ..peer.clone() }).collect();
    if load().others_by_address.remove(&key).unwrap_or_default() == others {
        return;
    }
    let saved = stored::update(&path, |known: &mut KnownMembers| {
        known.others_by_address.insert(key, others);
        Ok::<_, StoreError>(())
    });
    if let Err(error) = saved {
        log::debug!("the pool's servers are not remembered: {error}");
    }
}
