//! The pods that a Kubernetes selector matches.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::members::{Member, usable_addresses};
use crate::json::{condition, is_being_deleted, items, text};
use crate::kubectl::Kubectl;

/// Returns the addresses of the ready pods that `selector` matches.
pub fn addresses_of(selector: &str, context: Option<&str>, namespace: Option<&str>) -> Result<Vec<IpAddr>> {
    let kubectl = Kubectl::new(context, namespace)?;
    let listed = kubectl.run(&["get", "pods", &format!("--selector={selector}"), "--output=json"])?;
    let listed: Value = serde_json::from_slice(&listed).context("kubectl did not print a list of pods")?;
    let member = |pod: &Value| Member { name: text(&pod["metadata"]["name"]).into(), address: address_or_state(pod) };
    let members: Vec<Member> = items(&listed["items"]).map(member).collect();
    ensure!(!members.is_empty(), "no pod in {kubectl} matches {selector}; see `kubectl get pods --show-labels`");
    usable_addresses(&format!("the selector {selector}"), &members)
}

fn address_or_state(pod: &Value) -> Result<IpAddr, String> {
    if is_being_deleted(pod) {
        return Err("terminating".into());
    }
    match pod["status"]["phase"].as_str().unwrap_or("Pending") {
        "Running" if condition(pod, "Ready", "True").is_none() => Err("not ready".into()),
        "Running" => text(&pod["status"]["podIP"]).parse().map_err(|_| "without an address".into()),
        phase => Err(phase.to_lowercase()),
    }
}
