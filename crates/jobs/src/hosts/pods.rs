//! The pods that a Kubernetes selector matches.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Member, running};
use crate::kubernetes::kubectl::Kubectl;

pub fn selected(selector: &str, context: Option<&str>, namespace: Option<&str>) -> Result<Vec<IpAddr>> {
    let kubectl = Kubectl::pin(context, namespace)?;
    let listed = kubectl.run(&["get", "pods", &format!("--selector={selector}"), "--output=json"], b"")?;
    let listed: Value = serde_json::from_slice(&listed).context("kubectl did not print a list of pods")?;
    let members: Vec<Member> = listed["items"].as_array().into_iter().flatten().map(member).collect();
    ensure!(!members.is_empty(), "no pod in {kubectl} matches {selector}; see `kubectl get pods --show-labels`");
    running(&format!("the selector {selector}"), members)
}

fn member(pod: &Value) -> Member {
    let (metadata, status) = (&pod["metadata"], &pod["status"]);
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    let address = match status["phase"].as_str().unwrap_or("Pending") {
        _ if !metadata["deletionTimestamp"].is_null() => Err("terminating".into()),
        "Running" if conditions.any(|it| it["type"] == "Ready" && it["status"] == "True") => {
            status["podIP"].as_str().and_then(|address| address.parse().ok()).ok_or("without an address".into())
        }
        "Running" => Err("not ready".into()),
        phase => Err(phase.to_lowercase()),
    };
    Member { name: metadata["name"].as_str().unwrap_or_default().into(), address }
}
