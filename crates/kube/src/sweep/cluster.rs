//! Where a sweep runs, and its Job there.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use outboard_jobs::gpus::ChosenGpu;
use outboard_jobs::ids::{JobId, TaskNumber};
use outboard_pool::servers;
use outboard_protocol::control::Class;
use serde::{Deserialize, Serialize};

use crate::kubectl::Kubectl;

/// The label on a sweep's Job, pods and Secrets. Its value is the Job's name.
pub const JOB_LABEL: &str = "outboard-job";
/// The name of the container that runs the task.
pub const TASK_CONTAINER: &str = "task";

/// The user's choice of where and in what a sweep's tasks run.
pub struct Cluster {
    /// The image that holds the tasks' command.
    pub image: String,
    /// An image from which pods take the `outboard` program, if `image` lacks it.
    pub outboard_image: Option<String>,
    /// kubectl's context, if it is not the current one.
    pub context: Option<String>,
    /// The namespace, if it is not the context's.
    pub namespace: Option<String>,
    /// A file with a strategic merge patch for the Job.
    pub patch: Option<PathBuf>,
    /// The class that the tasks ask for.
    pub class: Option<Class>,
}

/// A Job on a cluster, and the records that it belongs to.
#[derive(Serialize, Deserialize)]
pub struct ClusterJob {
    /// The way to the Job's cluster and namespace.
    pub kubectl: Kubectl,
    /// The Job's name.
    pub name: String,
    /// The folder of the records.
    pub records: PathBuf,
    /// The job in those records.
    pub job: JobId,
    /// The task of each of the Job's indexes.
    pub tasks: Vec<TaskNumber>,
}

impl ClusterJob {
    /// Lets the Job make pods.
    pub fn resume(&self) -> Result<()> {
        self.patch(r#"{"spec":{"suspend":false}}"#)
    }

    /// Has the Job end its running pods, and make no others.
    pub fn suspend(&self) -> Result<()> {
        self.patch(r#"{"spec":{"suspend":true}}"#)
    }

    fn patch(&self, patch: &str) -> Result<()> {
        self.kubectl.run(&["patch", "job", &self.name, &format!("--patch={patch}")])?;
        Ok(())
    }
}

/// Refuses a server whose address would, in a pod, mean the pod itself.
pub fn check_reachable(gpus: &[ChosenGpu]) -> Result<()> {
    for server in gpus.iter().map(|gpu| &gpu.address) {
        ensure!(
            !servers::is_only_local(server),
            "pods cannot reach {server}, which is on this machine only; start that server with --listen and join the \
             address that the cluster can reach, or name other servers with --server"
        );
    }
    Ok(())
}
