//! The few calls that a pool makes to etcd, through etcd's JSON gateway. Every call has a time limit.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use outboard_base::text::printable;
use outboard_link::Endpoint;
use serde_json::{Value, json};

const SCHEME: &str = "etcd://";
/// How long one node may take, before the next is tried.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The nodes of an etcd cluster, which are written as `etcd://HOST:PORT,HOST:PORT`.
#[derive(Clone, Debug, PartialEq)]
pub struct EtcdNodes(Vec<Endpoint>);

impl FromStr for EtcdNodes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<EtcdNodes, &'static str> {
        let parse = |node: &str| {
            let node = node.trim().trim_start_matches(SCHEME);
            node.parse().ok().filter(|endpoint: &Endpoint| node.ends_with(&format!(":{}", endpoint.port)))
        };
        let nodes = text.trim().strip_prefix(SCHEME).and_then(|list| list.split(',').map(parse).collect());
        nodes.map(EtcdNodes).ok_or("write it as etcd://HOST:PORT,HOST:PORT, with the client port of each node")
    }
}

impl fmt::Display for EtcdNodes {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{SCHEME}{}", Vec::from_iter(self.0.iter().map(Endpoint::to_string)).join(","))
    }
}

/// Why no node has answered a call.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {nodes}: {cause}; check that most of its nodes run, and take plain HTTP on those ports")]
pub struct EtcdError {
    nodes: EtcdNodes,
    cause: String,
}

/// The number of the change that last wrote a key. A key that does not exist has 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Revision(i64);

/// The name of a lease. The keys that were written with a lease are deleted when it runs out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LeaseId(i64);

/// What etcd holds for a key.
pub struct Item {
    /// The value.
    pub value: Vec<u8>,
    /// When it was written.
    pub revision: Revision,
    /// The lease that it was written with.
    pub lease: Option<LeaseId>,
}

/// A client of one cluster.
#[derive(Clone)]
pub struct Etcd {
    nodes: EtcdNodes,
    agent: ureq::Agent,
    /// The position of the node that has last answered.
    preferred: Arc<AtomicUsize>,
}

/// Reads one of the gateway's integers, which are strings, and are left out if they are 0.
fn integer(value: &Value) -> i64 {
    value.as_str().and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

fn first_item(range: &Value) -> Option<Item> {
    let found = range["kvs"].get(0)?;
    let value = BASE64.decode(found["value"].as_str().unwrap_or_default()).unwrap_or_default();
    let lease = Some(integer(&found["lease"])).filter(|id| *id != 0).map(LeaseId);
    Some(Item { value, revision: Revision(integer(&found["mod_revision"])), lease })
}

impl Etcd {
    /// Returns a client, which dials when it is first used.
    pub fn new(nodes: EtcdNodes) -> Etcd {
        let config = ureq::Agent::config_builder().timeout_global(Some(TIMEOUT)).proxy(None).max_redirects(0);
        Etcd { nodes, agent: config.http_status_as_error(false).build().into(), preferred: Arc::default() }
    }

    /// Returns a key's present value.
    pub fn get(&self, key: &str) -> Result<Option<Item>, EtcdError> {
        Ok(first_item(&self.call("kv/range", &json!({ "key": BASE64.encode(key) }))?))
    }

    /// Writes a key, unless it has changed since `known`. Returns its new revision if it was written.
    pub fn put(
        &self,
        key: &str,
        value: &[u8],
        known: Revision,
        lease: Option<LeaseId>,
    ) -> Result<Option<Revision>, EtcdError> {
        let key = BASE64.encode(key);
        let put = json!({ "key": key, "value": BASE64.encode(value), "lease": lease.map_or(0, |id| id.0).to_string() });
        let transaction = json!({
            "compare": [{ "key": key, "target": "MOD", "result": "EQUAL", "mod_revision": known.0.to_string() }],
            "success": [{ "request_put": put }],
            "failure": [{ "request_range": { "key": key } }],
        });
        let reply = self.call("kv/txn", &transaction)?;
        if reply["succeeded"] == true {
            return Ok(Some(Revision(integer(&reply["header"]["revision"]))));
        }
        // A node whose answer was lost may have made this very write.
        let present = first_item(&reply["responses"][0]["response_range"]);
        Ok(present.filter(|item| item.value == value && item.lease == lease).map(|item| item.revision))
    }

    /// Starts a lease that runs out unless it is renewed within `time`.
    pub fn grant(&self, time: Duration) -> Result<LeaseId, EtcdError> {
        Ok(LeaseId(integer(&self.call("lease/grant", &json!({ "TTL": time.as_secs() }))?["ID"])))
    }

    /// Renews a lease. Returns whether it was still running.
    pub fn renew(&self, lease: LeaseId) -> Result<bool, EtcdError> {
        Ok(integer(&self.call("lease/keepalive", &json!({ "ID": lease.0.to_string() }))?["result"]["TTL"]) > 0)
    }

    fn call(&self, method: &str, request: &Value) -> Result<Value, EtcdError> {
        let count = self.nodes.0.len();
        let first = self.preferred.load(Relaxed);
        let mut cause = String::new();
        for position in (first..first + count).map(|position| position % count) {
            match self.call_node(&self.nodes.0[position], method, request) {
                Ok(reply) => {
                    self.preferred.store(position, Relaxed);
                    return Ok(reply);
                }
                Err(error) => cause = printable(&error.to_string()),
            }
        }
        Err(EtcdError { nodes: self.nodes.clone(), cause })
    }

    fn call_node(&self, node: &Endpoint, method: &str, request: &Value) -> anyhow::Result<Value> {
        let mut response = self.agent.post(format!("http://{node}/v3/{method}")).send(request.to_string())?;
        let reply: Value = serde_json::from_slice(&response.body_mut().read_to_vec()?).unwrap_or_default();
        // Every answer has a header. An error has a message, which for a stream is one level down.
        if reply["header"].is_object() || reply["result"]["header"].is_object() {
            return Ok(reply);
        }
        let message = reply["message"].as_str().or(reply["error"]["message"].as_str());
        anyhow::bail!("{}", message.unwrap_or("its answer is not etcd's"))
    }
}
