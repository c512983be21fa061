//! The objects that make a sweep: one Job, and Secrets that the Job owns, so that they are deleted with it.
//!
//! The tokens are only in the Secrets. So are the command and the inputs, since Kubernetes would expand `$(NAME)` in
//! a pod's arguments.

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outboard_jobs::gpus::ChosenGpu;
use outboard_jobs::plan::Plan;
use outboard_jobs::records::Spec;
use outboard_pool::job::CLASS_VARIABLE;
use serde_json::{Value, json};

use super::cluster::{Cluster, ClusterJob, JOB_LABEL, TASK_CONTAINER};
use super::exchange::{self, INSTALLED_PROGRAM, INTERRUPTED_STATUS, SWEEP_FOLDER, SweepFile, WORK_FOLDER};
use crate::cdi::KIND;
use crate::edits::MOUNTED_PROGRAM;

/// The most data in one Secret, which holds at most 1 MiB.
const SECRET_BYTES: usize = 900_000;
/// How many pods there are at once with the device plugin, unless `--jobs` says. Those that find no share wait for one.
const DEFAULT_PODS: usize = 100;

/// The id that Kubernetes gave a Job.
pub struct JobUid(String);

/// Makes the Job, suspended. With no `gpus`, each pod asks the device plugin for its GPU, and no token is sent.
pub fn create_job(job: &ClusterJob, plan: &Plan, gpus: &[ChosenGpu], cluster: &Cluster) -> Result<JobUid> {
    let mut manifest = serde_json::to_vec(&job_manifest(&job.name, plan, gpus, cluster))?;
    if let Some(path) = &cluster.patch {
        let patch_file = format!("--patch-file={}", path.display());
        let arguments = ["patch", "--local", "--filename=-", "--output=json", &patch_file];
        let patched = job.kubectl.run_with_input(&arguments, &manifest);
        manifest = patched.with_context(|| format!("cannot apply {}", path.display()))?;
    }
    let uid =
        job.kubectl.run_with_input(&["create", "--filename=-", "--output=jsonpath={.metadata.uid}"], &manifest)?;
    Ok(JobUid(String::from_utf8(uid)?))
}

/// Makes the Job's Secrets. The first describes the sweep, and the others hold its tasks.
pub fn create_secrets(job: &ClusterJob, uid: &JobUid, plan: &Plan, spec: &Spec, gpus: &[ChosenGpu]) -> Result<()> {
    let sweep = serde_json::to_vec(&SweepFile::new(plan, spec, gpus))?;
    let tasks = exchange::pack_tasks(&plan.tasks);
    let parts = [&sweep[..]].into_iter().chain(tasks.chunks(SECRET_BYTES));
    let secrets: Vec<Value> =
        parts.enumerate().map(|(part, data)| secret_manifest(&job.name, uid, part, data)).collect();
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": secrets });
    job.kubectl.run_with_input(&["create", "--filename=-"], &serde_json::to_vec(&list)?)?;
    Ok(())
}

fn secret_name(job_name: &str, part: usize) -> String {
    format!("{job_name}-{part}")
}

fn secret_manifest(job_name: &str, uid: &JobUid, part: usize, data: &[u8]) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "immutable": true,
        "metadata": {
            "name": secret_name(job_name, part),
            "labels": { JOB_LABEL: job_name },
            "ownerReferences": [{ "apiVersion": "batch/v1", "kind": "Job", "name": job_name, "uid": uid.0 }],
        },
        "data": { exchange::file_name(part): STANDARD.encode(data) },
    })
}

fn job_manifest(name: &str, plan: &Plan, gpus: &[ChosenGpu], cluster: &Cluster) -> Value {
    let max_pods = if gpus.is_empty() {
        plan.max_running.unwrap_or(DEFAULT_PODS)
    } else {
        (gpus.len() * plan.slots_per_gpu).min(plan.max_running.unwrap_or(usize::MAX))
    };
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": { "name": name, "labels": { JOB_LABEL: name } },
        "spec": {
            "completionMode": "Indexed",
            "completions": plan.tasks.len(),
            "parallelism": max_pods.min(plan.tasks.len()),
            // The Job waits for its Secrets, which cannot name it as their owner before it exists.
            "suspend": true,
            // A pod does its own retries, so only one that was ended from outside is replaced.
            "backoffLimitPerIndex": 5,
            "podFailurePolicy": { "rules": [
                { "action": "Ignore", "onPodConditions": [{ "type": "DisruptionTarget" }] },
                {
                    "action": "FailIndex",
                    "onExitCodes": {
                        "containerName": TASK_CONTAINER,
                        "operator": "NotIn",
                        "values": [INTERRUPTED_STATUS],
                    },
                },
            ] },
            // The cluster removes the Job after a week, in case this machine dies, and the guard with it.
            "ttlSecondsAfterFinished": 7 * 86_400,
            "template": {
                "metadata": { "labels": { JOB_LABEL: name }, "annotations": pod_annotations(cluster) },
                "spec": pod_spec(name, plan, gpus, cluster),
            },
        },
    })
}

/// The device plugin makes a pod's token, and takes its class from these.
fn pod_annotations(cluster: &Cluster) -> Value {
    cluster.class.map_or(json!({}), |class| json!({ "outboard.dev/class": class }))
}

fn pod_spec(job_name: &str, plan: &Plan, gpus: &[ChosenGpu], cluster: &Cluster) -> Value {
    let uses_device_plugin = gpus.is_empty();
    let resources = if uses_device_plugin { json!({ "limits": { KIND: 1 } }) } else { json!({}) };
    let work_mount = json!({ "name": "outboard-work", "mountPath": WORK_FOLDER });
    let sweep_mount = json!({ "name": "outboard-sweep", "mountPath": SWEEP_FOLDER, "readOnly": true });

    let secret_count = 1 + exchange::pack_tasks(&plan.tasks).len().div_ceil(SECRET_BYTES);
    let secrets: Vec<Value> =
        (0..secret_count).map(|part| json!({ "secret": { "name": secret_name(job_name, part) } })).collect();

    let mut program = if uses_device_plugin { MOUNTED_PROGRAM } else { "outboard" };
    let mut init_containers = Vec::new();
    if let Some(image) = &cluster.outboard_image {
        program = INSTALLED_PROGRAM;
        init_containers.push(json!({
            "name": "install",
            "image": image,
            "command": ["outboard", "kubernetes", "install"],
            "volumeMounts": [work_mount],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }));
    }
    let mut variables = vec![json!({ "name": "OUTBOARD_CACHE_DIR", "value": format!("{WORK_FOLDER}/cache") })];
    variables.extend(cluster.class.map(|class| json!({ "name": CLASS_VARIABLE, "value": class })));
    json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "initContainers": init_containers,
        "containers": [{
            "name": TASK_CONTAINER,
            "image": cluster.image,
            "command": [program, "kubernetes", "task"],
            "env": variables,
            "resources": resources,
            "volumeMounts": [work_mount, sweep_mount],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }],
        "volumes": [
            { "name": "outboard-work", "emptyDir": {} },
            { "name": "outboard-sweep", "projected": { "sources": secrets } },
        ],
    })
}
