//! The objects that make a sweep: one Job, and Secrets that belong to it and so go with it.
//!
//! Tokens, the command and the inputs are only in the Secrets. Kubernetes would expand `$(NAME)` in a pod's arguments.

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::collect::Launched;
use super::{Cluster, pod};
use crate::runner::{Plan, Seat};
use crate::store::Spec;

/// On the Job and its pods, with the Job's name as its value.
pub const LABEL: &str = "outboard-job";
pub const CONTAINER: &str = "task";
/// A Secret holds at most 1 MiB.
const SECRET_BYTES: usize = 900_000;
/// With the device plugin, how many pods there are at once. Those that find no share wait for one.
const DEFAULT_PODS: usize = 100;

fn secret_name(job: &str, part: usize) -> String {
    format!("{job}-{part}")
}

/// The first Secret describes the sweep, and the others hold its tasks.
fn secret_count(plan: &Plan) -> usize {
    1 + pod::pack_tasks(&plan.tasks).len().div_ceil(SECRET_BYTES)
}

fn job(name: &str, plan: &Plan, seats: &[Seat], cluster: &Cluster) -> Value {
    let work = json!({ "name": "outboard-work", "mountPath": pod::WORK });
    let sweep = json!({ "name": "outboard-sweep", "mountPath": pod::SWEEP, "readOnly": true });
    let secrets = (0..secret_count(plan)).map(|part| json!({ "secret": { "name": secret_name(name, part) } }));
    let install = |image| {
        json!({ "name": "install", "image": image, "command": ["outboard", "kubernetes", "install"],
                "volumeMounts": [work], "terminationMessagePolicy": "FallbackToLogsOnError" })
    };
    // With no seats, each pod asks the device plugin for its GPU, and no token travels.
    let device_plugin = seats.is_empty();
    let program = match cluster.outboard_image {
        Some(_) => pod::INSTALLED,
        None if device_plugin => pod::FROM_PLUGIN,
        None => "outboard",
    };
    let (room, resources) = match device_plugin {
        false => (seats.len() * plan.per_gpu, json!({})),
        true => {
            let room = if plan.at_once == usize::MAX { DEFAULT_PODS } else { plan.at_once };
            (room, json!({ "limits": { "outboard.dev/gpu": 1 } }))
        }
    };
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": { "name": name, "labels": { LABEL: name } },
        "spec": {
            "completionMode": "Indexed",
            "completions": plan.tasks.len(),
            "parallelism": room.min(plan.at_once).min(plan.tasks.len()),
            // Until its Secrets exist, which cannot name their owner before it does.
            "suspend": true,
            // Only a pod that was ended from outside is replaced.
            "backoffLimitPerIndex": 5,
            "podFailurePolicy": { "rules": [
                { "action": "Ignore", "onPodConditions": [{ "type": "DisruptionTarget" }] },
                { "action": "FailIndex",
                  "onExitCodes": { "containerName": CONTAINER, "operator": "NotIn", "values": [pod::INTERRUPTED] } },
            ] },
            // In case this machine dies, guard and all.
            "ttlSecondsAfterFinished": 7 * 86_400,
            "template": {
                "metadata": { "labels": { LABEL: name } },
                "spec": {
                    "restartPolicy": "Never",
                    "automountServiceAccountToken": false,
                    "initContainers": cluster.outboard_image.iter().map(install).collect::<Vec<_>>(),
                    "containers": [{
                        "name": CONTAINER,
                        "image": cluster.image,
                        "command": [program, "kubernetes", "task"],
                        "env": [{ "name": "OUTBOARD_CACHE_DIR", "value": format!("{}/cache", pod::WORK) }],
                        "resources": resources,
                        "volumeMounts": [work, sweep],
                        "terminationMessagePolicy": "FallbackToLogsOnError",
                    }],
                    "volumes": [
                        { "name": "outboard-work", "emptyDir": {} },
                        { "name": "outboard-sweep", "projected": { "sources": secrets.collect::<Vec<_>>() } },
                    ],
                },
            },
        },
    })
}

/// Makes the Job, suspended, and returns its id.
pub fn create_job(launched: &Launched, plan: &Plan, seats: &[Seat], cluster: &Cluster) -> Result<String> {
    let Launched { kubectl, name, .. } = launched;
    let mut job = serde_json::to_vec(&job(name, plan, seats, cluster))?;
    if let Some(path) = &cluster.patch {
        let file = format!("--patch-file={}", path.display());
        let patched = kubectl.run(&["patch", "--local", "--filename=-", "--output=json", &file], &job);
        job = patched.with_context(|| format!("cannot apply {}", path.display()))?;
    }
    Ok(String::from_utf8(kubectl.run(&["create", "--filename=-", "--output=jsonpath={.metadata.uid}"], &job)?)?)
}

/// Makes the Job's Secrets, and lets it run.
pub fn create_secrets(launched: &Launched, uid: &str, plan: &Plan, spec: &Spec, seats: &[Seat]) -> Result<()> {
    let Launched { kubectl, name, .. } = launched;
    let (sweep, tasks) = (serde_json::to_vec(&pod::Sweep::new(plan, spec, seats))?, pod::pack_tasks(&plan.tasks));
    let secret = |(part, bytes): (usize, &[u8])| {
        let owner = json!({ "apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid });
        json!({
            "apiVersion": "v1", "kind": "Secret", "immutable": true,
            "metadata": { "name": secret_name(name, part), "labels": { LABEL: name }, "ownerReferences": [owner] },
            "data": { pod::file_name(part): STANDARD.encode(bytes) },
        })
    };
    let secrets: Vec<Value> =
        [&sweep[..]].into_iter().chain(tasks.chunks(SECRET_BYTES)).enumerate().map(secret).collect();
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": secrets });
    kubectl.run(&["create", "--filename=-"], &serde_json::to_vec(&list)?)?;
    launched.suspend(false)
}
