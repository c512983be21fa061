//! The servers that the plugin knows: where each is, how it is, and telling it of the node's pods.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use outboard_link::{Address, Token};
use outboard_pool::Connection;
use outboard_protocol::control::pods::{PodToken, SetPodTokens};
use outboard_protocol::control::{Gpu, ListGpus};

use super::{Complaint, lock};
use crate::edits::Way;

/// Far less than the week after which a server drops tokens that were not repeated.
const REPEAT_EVERY: Duration = Duration::from_secs(3600);

pub struct Server {
    /// From [`super::shares::server_key`].
    pub key: String,
    /// Whether it runs on the plugin's own node.
    pub local: bool,
    pub state: Mutex<State>,
    /// Held for a whole exchange, so that an older list of tokens cannot overtake a newer one.
    line: Mutex<Option<Line>>,
    complaint: Complaint,
}

pub struct State {
    /// With the issuer's token. Absent while the server's pod has none.
    pub address: Option<Address>,
    /// When its pod was first missed.
    pub missed: Option<Instant>,
    /// As they last were.
    pub gpus: Vec<Gpu>,
    pub healthy: bool,
    /// Whether it may still hold a token of this node's.
    pub has_tokens: bool,
}

struct Line {
    connection: Connection,
    told: Option<(Vec<PodToken>, Instant)>,
}

impl Server {
    pub fn new(key: String, local: bool, address: Option<Address>) -> Server {
        let state = State { address, missed: None, gpus: Vec::new(), healthy: false, has_tokens: false }.into();
        Server { key, local, state, line: Mutex::default(), complaint: Complaint::default() }
    }

    /// How a pod with `token` gets there. `guests` is whether the node's own server has its socket mounted.
    pub fn way(&self, token: Token, guests: bool) -> Option<Way> {
        match lock(&self.state).address.clone() {
            _ if self.local && guests => Some(Way::Guest(token)),
            Some(Address::Tls { endpoint, fingerprint, .. }) => {
                Some(Way::Network(Address::Tls { token, endpoint, fingerprint }))
            }
            _ => None,
        }
    }

    /// Learns how the server is, and logs a change.
    pub fn check(&self, node: &str, tokens: impl FnOnce() -> Vec<PodToken>) {
        let answer = self.tell(node, tokens).and_then(|draining| {
            anyhow::ensure!(!draining, "it is draining");
            Ok(())
        });
        let healthy =
            self.complaint.note(answer.with_context(|| format!("the GPUs of {} are unhealthy", self.key))).is_some();
        if !std::mem::replace(&mut lock(&self.state).healthy, healthy) && healthy {
            log::info!("the GPUs of {} are healthy", self.key);
        }
    }

    /// Brings its tokens and the list of its GPUs up to date, and returns whether it is draining.
    pub fn tell(&self, node: &str, tokens: impl FnOnce() -> Vec<PodToken>) -> Result<bool> {
        let mut kept = lock(&self.line);
        let address = lock(&self.state).address.clone().context("its pod is not running")?;
        // A line that fails is not put back, and a new one tells everything again: the server may have lost its files.
        let mut line = match kept.take().filter(|line| *line.connection.address() == address) {
            Some(line) => line,
            None => Line { connection: Connection::open(&address)?, told: None },
        };
        let (list, pods) = (line.connection.ask(&ListGpus {})?, tokens());
        lock(&self.state).gpus = list.gpus;
        if line.told.as_ref().is_none_or(|(told, when)| *told != pods || when.elapsed() > REPEAT_EVERY) {
            lock(&self.state).has_tokens = true;
            line.connection.ask(&SetPodTokens { node: node.into(), pods: pods.clone() })?;
            lock(&self.state).has_tokens = !pods.is_empty();
            line.told = Some((pods, Instant::now()));
        }
        *kept = Some(line);
        Ok(list.draining)
    }
}
