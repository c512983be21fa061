//! Gives a claim its grant and its CDI file, and takes them away again. The kubelet may ask for either twice.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use outboard_base::files::{self, Durability};
use outboard_base::units::{Size, show_bytes};
use outboard_pool::container::CLAIM_VARIABLE_PREFIX;
use serde_json::Value;

use super::messages::{ClaimName, PreparedDevice};
use super::{DRIVER, RESOURCES, slices};
use crate::cdi;
use crate::json::{items, text};
use crate::plugin::admission;
use crate::plugin::api::Uid;
use crate::plugin::grants::{GrantId, Grants, Holder, HolderKind};
use crate::plugin::limits::Limits;
use crate::plugin::node::Node;
use crate::plugin::shares::{self, GpuId, ShareId};

/// The kind of the CDI devices, of which each claim has one.
const CDI_KIND: &str = "outboard.dev/claim";
/// The folder in which container runtimes look for CDI files that programs write.
const CDI_FOLDER: &str = "/var/run/cdi";
/// The longest name of a claim whose tenant's name the servers accept.
const MAX_NAME_BYTES: usize = 247;

fn cdi_file(grant: &GrantId) -> PathBuf {
    PathBuf::from(format!("{CDI_FOLDER}/outboard-claim-{grant}.json"))
}

fn fetch(node: &Node, namespace: &str, name: &str) -> Result<Option<Value>> {
    node.runtime.block_on(node.api.get(&format!("{RESOURCES}/namespaces/{namespace}/resourceclaims/{name}")))
}

fn grant_of(grants: &Grants, uid: &str) -> Option<(GrantId, Holder)> {
    let (id, holder) = grants.holders().find(|(_, holder)| holder.uid.0 == uid)?;
    Some((id.clone(), holder.clone()))
}

/// Makes a claim's GPUs ready for containers, and returns its devices. It returns once the servers know the tokens.
pub fn prepare(node: &Node, name: &ClaimName) -> Result<Vec<PreparedDevice>> {
    let claim = fetch(node, &name.namespace, &name.name)?.filter(|claim| claim["metadata"]["uid"] == name.uid);
    let claim = claim.context("the claim has been deleted")?;
    let allocation = &claim["status"]["allocation"]["devices"];
    let results = Vec::from_iter(items(&allocation["results"]).filter(|result| result["driver"] == DRIVER));
    // A container that named one request would otherwise get the GPUs of all.
    ensure!(
        results.iter().all(|result| result["request"] == results[0]["request"]),
        "the claim has several requests for {DRIVER}; write one request with a count, or a claim for each container"
    );

    let mut grants = node.grants.lock();
    let (id, holder) = match grant_of(&grants, &name.uid) {
        Some(known) => known,
        None => {
            let shares = results.iter().map(|result| slices::share_named(node, text(&result["device"])));
            let shares = shares.collect::<Result<Vec<ShareId>>>()?;
            let holder = new_holder(node, name, &shares, &parameters(allocation)?)?;
            (grants.add(shares, holder.clone())?, holder)
        }
    };
    node.write_pool(&grants, &id, &holder)?;
    let mut edits = admission::edits_for(node, &grants, &id, holder.gpus.len());
    drop(grants);
    edits.set(&format!("{CLAIM_VARIABLE_PREFIX}{id}"), &name.name);
    let content = cdi::file_of_one_device(CDI_KIND, &id.to_string(), &edits).to_string();
    files::replace(&cdi_file(&id), content.as_bytes(), 0o644, Durability::Synced)
        .with_context(|| format!("cannot write in {CDI_FOLDER}"))?;
    admission::send_tokens(node, holder.tokens.into_keys())?;

    let device = |result: &&Value| PreparedDevice {
        // With no request named, the device is for every container that names the claim.
        requests: Vec::new(),
        pool: text(&result["pool"]).into(),
        name: text(&result["device"]).into(),
        cdi_devices: vec![format!("{CDI_KIND}={id}")],
    };
    Ok(results.iter().map(device).collect())
}

/// Returns the driver's parameters by their names. The DeviceClass's come first, so the claim's own replace them.
fn parameters(allocation: &Value) -> Result<BTreeMap<String, String>> {
    let mut parameters = BTreeMap::new();
    for config in items(&allocation["config"]).filter(|config| config["opaque"]["driver"] == DRIVER) {
        for (name, value) in config["opaque"]["parameters"].as_object().into_iter().flatten() {
            let value = match value {
                Value::String(text) => text.clone(),
                Value::Number(number) => number.to_string(),
                _ => bail!("the parameter {name} is {value}; write a word or a number"),
            };
            parameters.insert(name.clone(), value);
        }
    }
    // Other drivers demand these two, so people write them by habit.
    parameters.retain(|name, _| name != "apiVersion" && name != "kind");
    Ok(parameters)
}

fn new_holder(
    node: &Node,
    name: &ClaimName,
    shares: &[ShareId],
    parameters: &BTreeMap<String, String>,
) -> Result<Holder> {
    ensure!(name.name.len() <= MAX_NAME_BYTES, "the claim's name is over {MAX_NAME_BYTES} characters; shorten it");
    let limits = node.settings.policy.limits_of_claim(parameters)?;
    // A GPU that stands in for a second share of another must be of a model that the claim has selected.
    let model_of = |gpu: &GpuId| node.gpu(gpu).map(|gpu| gpu.card.name);
    let models = Vec::from_iter(shares.iter().filter_map(ShareId::gpu).map(|gpu| model_of(&gpu)));
    let mut loads = node.loads();
    loads.retain(|gpu, _| models.contains(&model_of(gpu)));
    let gpus = shares::distinct_gpus(shares, &loads)?;
    require_memory(node, &gpus, limits)?;
    log::info!("claim {}/{} gets {}", name.namespace, name.name, shares::describe(&gpus));
    Ok(Holder {
        kind: HolderKind::Claim,
        namespace: name.namespace.clone(),
        name: name.name.clone(),
        uid: Uid(name.uid.clone()),
        limits,
        tokens: admission::new_tokens(&gpus)?,
        gpus,
    })
}

/// Refuses GPUs that are smaller than the claim's memory. The scheduler does not read the parameters.
fn require_memory(node: &Node, gpus: &[GpuId], limits: Limits) -> Result<()> {
    let smallest_bytes = gpus.iter().filter_map(|gpu| node.gpu(gpu)).map(|gpu| gpu.memory_bytes).min();
    match (limits.memory, smallest_bytes) {
        (Some(Size::Bytes(asked_bytes)), Some(smallest_bytes)) if asked_bytes > smallest_bytes => bail!(
            "the claim asks for {} of memory, and its GPU has {}; ask for less, or select GPUs by their capacity",
            show_bytes(asked_bytes),
            show_bytes(smallest_bytes)
        ),
        _ => Ok(()),
    }
}

/// Removes the grant of the claim with this id, if it has one. The servers drop its tokens at their next check.
pub fn release(node: &Node, uid: &str) {
    let mut grants = node.grants.lock();
    let Some((id, holder)) = grant_of(&grants, uid) else { return };
    log::info!("claim {}/{} has been released, and loses its token", holder.namespace, holder.name);
    let _ = fs::remove_file(cdi_file(&id));
    grants.remove(&id);
}

/// Releases a claim that no pod can be using, in case the kubelet has lost track of it.
pub fn release_if_gone(node: &Node, holder: &Holder) -> Result<()> {
    let claim = fetch(node, &holder.namespace, &holder.name)?.unwrap_or_default();
    if claim["metadata"]["uid"] != holder.uid.0 || claim["status"]["allocation"].is_null() {
        release(node, &holder.uid.0);
    }
    Ok(())
}
