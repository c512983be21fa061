//! Has the servers of two sessions join their workers by a [peer connection](outboard_protocol::control::peers).

use std::time::Duration;

use outboard_link::{Address, PeerKey};
use outboard_protocol::calls::PeerId;
use outboard_protocol::control::Secret;
use outboard_protocol::control::peers::{DialPeer, ExpectPeer};
use zerocopy::{FromBytes, IntoBytes};

use crate::connection::Connection;
use crate::control_error::ControlError;
use crate::following;
use crate::saved::Tunnel;

/// A server waits this long at most for another that is restarting, and tries each of its addresses.
const DIAL_TIMEOUT: Duration = Duration::from_secs(60);
const MAGIC: &[u8] = b"OBp1";

/// All that a sender needs to reach a receiver. It may go to another process.
pub struct Rendezvous {
    key: PeerKey,
    /// The hosts and ports at which the receiver's server may be reached.
    endpoints: Vec<String>,
}

impl Rendezvous {
    /// The length of an encoded rendezvous, which is what NCCL passes between two ranks.
    pub const BYTES: usize = 128;

    /// Encodes the rendezvous: a magic number, the key, and those endpoints that fit, each before a zero.
    pub fn to_bytes(&self) -> [u8; Rendezvous::BYTES] {
        let mut bytes = [MAGIC, self.key.as_bytes()].concat();
        for endpoint in &self.endpoints {
            if bytes.len() + endpoint.len() < Rendezvous::BYTES {
                bytes.extend(endpoint.bytes().chain([0]));
            }
        }
        std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
    }

    /// Decodes a rendezvous, if the bytes are one.
    pub fn parse(bytes: &[u8; Rendezvous::BYTES]) -> Option<Rendezvous> {
        let (key, rest) = PeerKey::read_from_prefix(bytes.strip_prefix(MAGIC)?).ok()?;
        let endpoints = str::from_utf8(rest).ok()?.split('\0').filter(|endpoint| !endpoint.is_empty());
        Some(Rendezvous { key, endpoints: endpoints.map(String::from).collect() })
    }
}

fn find_session(session: usize) -> Result<(String, Address), String> {
    following::find_session(session).ok_or_else(|| "this process has no such session".into())
}

/// Has the worker of this process's session number `session` receive at `end`. An error is a line for the user.
pub fn expect(session: usize, end: PeerId) -> Result<Rendezvous, String> {
    let (session, server) = find_session(session)?;
    let expected = Connection::open(&server).and_then(|mut it| it.ask(&ExpectPeer { session, end }));
    let expected = expected.map_err(|error| error.to_string())?;
    let key = serde_json::from_value(expected.key.0).map_err(|_| format!("{server} sent a malformed key"))?;
    // A server may not know the address by which others reach it, so this process's way is tried too.
    let own_way = match &server {
        Address::Tls { endpoint, .. } if !Tunnel::use_if_at(endpoint) => Some(endpoint.to_string()),
        _ => None,
    };
    let mut endpoints = Vec::from_iter(expected.endpoint.into_iter().chain(own_way));
    endpoints.dedup();
    Ok(Rendezvous { key, endpoints })
}

/// Has the worker of this process's session number `session` send from `end`. An error is a line for the user.
pub fn dial(session: usize, end: PeerId, rendezvous: &Rendezvous) -> Result<(), String> {
    let (session, server) = find_session(session)?;
    let key = Secret(serde_json::to_value(rendezvous.key).map_err(|error| error.to_string())?);
    let request = DialPeer { session, end, key, endpoints: rendezvous.endpoints.clone() };
    match Connection::open(&server).and_then(|mut it| it.ask_within(&request, DIAL_TIMEOUT, &mut Vec::new())) {
        Ok(_) => Ok(()),
        Err(ControlError::Refused { refusal, .. }) => Err(format!(
            "the server {server} failed to connect to the other GPU's: {refusal} (servers dial each other at the \
             address of `serve --advertise`)"
        )),
        Err(error) => Err(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rendezvous_keeps_its_key_and_the_endpoints_that_fit() {
        let key = PeerKey::generate(7).unwrap();
        let passed = |endpoints: &[&str]| {
            let rendezvous = Rendezvous { key, endpoints: endpoints.iter().map(|it| it.to_string()).collect() };
            Rendezvous::parse(&rendezvous.to_bytes()).map(|parsed| (parsed.key, parsed.endpoints.join(" ")))
        };
        assert_eq!(passed(&["gpu:7", "[::1]:8"]), Some((key, "gpu:7 [::1]:8".into())));
        assert_eq!(passed(&[&"x".repeat(104), "gpu:7"]), Some((key, "gpu:7".into())));
        assert!(Rendezvous::parse(&[0; Rendezvous::BYTES]).is_none());
    }
}
