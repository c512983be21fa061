//! Publishes the node's shares as the devices of ResourceSlices, from which the scheduler meets claims.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use hyper::Method;
use outboard_link::Fingerprint;
use outboard_protocol::control::Gpu;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{DRIVER, RESOURCES};
use crate::json::{items, text};
use crate::plugin::node::Node;
use crate::plugin::servers::Server;
use crate::plugin::shares::{GpuId, ServerKey, ShareId};

/// The API's limits.
const MAX_DEVICES_PER_SLICE: usize = 128;
const MAX_ATTRIBUTE_CHARS: usize = 64;
/// The annotation with a hash of all the node's devices. The API server respells them, so they cannot be compared.
const HASH_ANNOTATION: &str = "outboard.dev/devices-hash";

/// A device's name must be a DNS label, so a hash stands for its server.
fn name_prefix(server: &ServerKey) -> String {
    format!("gpu-{:.8}-", Fingerprint::of(server.to_string().as_bytes()).to_string())
}

/// Returns the share that a device's name stands for.
pub fn share_named(node: &Node, device: &str) -> Result<ShareId> {
    let on_server = |server: &ServerKey| {
        let (index, number) = device.strip_prefix(&name_prefix(server))?.split_once('-')?;
        Some(GpuId { server: server.clone(), index: index.parse().ok()? }.share(number.parse().ok()?))
    };
    node.servers
        .lock()
        .keys()
        .find_map(on_server)
        .with_context(|| format!("the server of device {device} is not running"))
}

fn describe(server: &Server, gpu: &Gpu, number: u32) -> Value {
    json!({
        "name": format!("{}{}-{number}", name_prefix(&server.key), gpu.index),
        "attributes": {
            "model": { "string": format!("{:.MAX_ATTRIBUTE_CHARS$}", gpu.card.name) },
            "server": { "string": server.key },
            "index": { "int": gpu.index },
            "local": { "bool": server.is_local() },
        },
        "capacity": { "memory": { "value": gpu.memory_bytes.to_string() } },
    })
}

/// Lists the shares of the healthy GPUs. The scheduler takes the first that fits, so one share of each comes first.
fn devices(node: &Node, offered: &[Arc<Server>]) -> Vec<Value> {
    let healthy_gpus = |server: &Server| {
        let state = server.state.lock();
        if state.is_healthy { state.gpus.clone() } else { Vec::new() }
    };
    let gpus = Vec::from_iter(offered.iter().map(|server| (server, healthy_gpus(server))));
    let mut devices = Vec::new();
    for number in 0..node.settings.shares_per_gpu {
        for (server, gpus) in &gpus {
            devices.extend(gpus.iter().map(|gpu| describe(server, gpu, number)));
        }
    }
    devices
}

/// Keeps the node's ResourceSlices up to date.
#[derive(Default)]
pub struct Publisher {
    /// The hash of the devices that were last seen to be published.
    published: Mutex<Option<String>>,
}

impl Publisher {
    /// Replaces the slices if the devices have changed. With `must_look`, it also asks whether they are still there.
    pub fn publish(&self, node: &Node, offered: &[Arc<Server>], must_look: bool) -> Result<()> {
        let devices = devices(node, offered);
        let hash = Fingerprint::of(json!(devices).to_string().as_bytes()).to_string();
        let mut published = self.published.lock();
        // A kubelet that starts deletes its node's slices.
        if !node.may_lack_slices.swap(false, Relaxed) && !must_look && published.as_ref() == Some(&hash) {
            return Ok(());
        }
        *published = None;
        node.runtime
            .block_on(replace_slices(node, &devices, &hash))
            .context("cannot publish the node's GPUs for claims")?;
        *published = Some(hash);
        Ok(())
    }
}

async fn replace_slices(node: &Node, devices: &[Value], hash: &str) -> Result<()> {
    let (path, node_name) = (format!("{RESOURCES}/resourceslices"), &node.settings.node);
    let list =
        node.api.get(&format!("{path}?fieldSelector=spec.driver%3D{DRIVER},spec.nodeName%3D{node_name}")).await?;
    let list: Value = list.context("the cluster has no resource.k8s.io/v1; claims need Kubernetes 1.34 or later")?;
    let old = Vec::from_iter(items(&list["items"]));
    let parts = devices.chunks(MAX_DEVICES_PER_SLICE);
    let generation_of = |slice: &&Value| slice["spec"]["pool"]["generation"].as_u64().unwrap_or(0);
    let newest = old.iter().map(generation_of).max().unwrap_or(0);
    let is_current =
        |slice: &&Value| slice["metadata"]["annotations"][HASH_ANNOTATION] == hash && generation_of(slice) == newest;
    if old.len() == parts.len() && old.iter().all(is_current) {
        return Ok(());
    }
    // The scheduler uses only the highest generation, and only when all its slices are there.
    let pool = json!({ "name": node_name, "generation": newest + 1, "resourceSliceCount": parts.len() });
    for part in parts {
        let slice = json!({
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": { "generateName": format!("outboard-{node_name}-"), "annotations": { HASH_ANNOTATION: hash } },
            "spec": { "driver": DRIVER, "nodeName": node_name, "pool": pool, "devices": part },
        });
        node.api.change(Method::POST, &path, Some(&slice)).await?;
    }
    for slice in old {
        node.api.change(Method::DELETE, &format!("{path}/{}", text(&slice["metadata"]["name"])), None).await?;
    }
    Ok(())
}
