//! One server as the plugin knows it: its address, its health, and which pods' tokens it has been sent.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use outboard_link::{Address, Token};
use outboard_pool::Connection;
use outboard_protocol::control::pods::{PodToken, SetPodTokens};
use outboard_protocol::control::{Gpu, ListGpus};
use parking_lot::Mutex;

use super::failure_log::FailureLog;
use super::shares::ServerKey;

/// How often unchanged tokens are sent again. A server drops tokens that were not repeated for a week.
const RESEND_INTERVAL: Duration = Duration::from_secs(3600);

/// Where a server runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Locality {
    /// In a pod on the plugin's own node.
    ThisNode,
    /// In a pod on another node.
    OtherNode,
    /// At an address that the plugin's settings give.
    OutsideCluster,
}

/// Whether a server that answers takes new programs.
#[derive(Clone, Copy)]
pub enum Availability {
    /// It does.
    Open,
    /// It only lets its programs finish.
    Draining,
}

/// A server whose GPUs the node may offer.
pub struct Server {
    /// The server's name in ids and records.
    pub key: ServerKey,
    /// Where the server runs.
    pub locality: Locality,
    /// What is known of the server now.
    pub state: Mutex<State>,
    /// The connection of the last exchange, if that succeeded. The lock is held for a whole exchange, so that an
    /// older list of tokens cannot overtake a newer one.
    connection: Mutex<Option<KeptConnection>>,
    failures: FailureLog,
}

/// What changes about a server.
pub struct State {
    /// The server's address, with the issuer's token. It is `None` while the server's pod has none.
    pub address: Option<Address>,
    /// Since when the API server has listed no pod for this server.
    pub missing_since: Option<Instant>,
    /// The server's GPUs, as it last listed them.
    pub gpus: Vec<Gpu>,
    /// Whether the server took programs at its last check.
    pub is_healthy: bool,
    /// Whether the server may still hold a token of this node's pods.
    pub may_have_tokens: bool,
}

struct KeptConnection {
    connection: Connection,
    /// The tokens that were last sent on this connection, and when.
    sent: Option<(Vec<PodToken>, Instant)>,
}

impl KeptConnection {
    fn is_up_to_date(&self, tokens: &[PodToken]) -> bool {
        self.sent.as_ref().is_some_and(|(sent, when)| sent == tokens && when.elapsed() <= RESEND_INTERVAL)
    }
}

impl Server {
    /// Makes a server that has not been checked yet.
    pub fn new(key: ServerKey, locality: Locality, address: Option<Address>) -> Server {
        let state = State { address, missing_since: None, gpus: Vec::new(), is_healthy: false, may_have_tokens: false };
        Server {
            key,
            locality,
            state: Mutex::new(state),
            connection: Mutex::new(None),
            failures: FailureLog::default(),
        }
    }

    /// Whether the server runs on the plugin's own node.
    pub fn is_local(&self) -> bool {
        self.locality == Locality::ThisNode
    }

    /// Returns the server's network address, with `token` in place of the issuer's.
    pub fn address_with(&self, token: Token) -> Option<Address> {
        match self.state.lock().address.clone()? {
            Address::Tls { endpoint, fingerprint, .. } => Some(Address::Tls { token, endpoint, fingerprint }),
            Address::Unix(_) => None,
        }
    }

    /// Does what [`Server::synchronise`] does, records whether the server is healthy, and logs any change in that.
    pub fn check(&self, node: &str, current_tokens: impl FnOnce() -> Vec<PodToken>) {
        let health = match self.synchronise(node, current_tokens) {
            Ok(Availability::Open) => Ok(()),
            Ok(Availability::Draining) => Err(anyhow!("it is draining")),
            Err(error) => Err(error),
        };
        let health = health.with_context(|| format!("the GPUs of {} are unhealthy", self.key));
        self.failures.record(&health);
        let was_healthy = std::mem::replace(&mut self.state.lock().is_healthy, health.is_ok());
        if health.is_ok() && !was_healthy {
            log::info!("the GPUs of {} are healthy", self.key);
        }
    }

    /// Fetches the server's GPUs, and sends it the tokens of the pods on `node` if they have changed.
    ///
    /// `current_tokens` is called during the exchange, so what is sent is never older than what was sent before.
    pub fn synchronise(&self, node: &str, current_tokens: impl FnOnce() -> Vec<PodToken>) -> Result<Availability> {
        let mut slot = self.connection.lock();
        let address = self.state.lock().address.clone().context("its pod is not running")?;
        // A connection that fails is not put back. The next one sends all tokens, as the server may have lost them.
        let mut kept = match slot.take() {
            Some(kept) if *kept.connection.address() == address => kept,
            _ => KeptConnection { connection: Connection::open(&address)?, sent: None },
        };
        let list = kept.connection.ask(&ListGpus {})?;
        let tokens = current_tokens();
        self.state.lock().gpus = list.gpus;
        if !kept.is_up_to_date(&tokens) {
            // If the request fails, it may still have arrived.
            self.state.lock().may_have_tokens = true;
            kept.connection.ask(&SetPodTokens { node: node.into(), pods: tokens.clone() })?;
            self.state.lock().may_have_tokens = !tokens.is_empty();
            kept.sent = Some((tokens, Instant::now()));
        }
        *slot = Some(kept);
        Ok(if list.draining { Availability::Draining } else { Availability::Open })
    }
}
