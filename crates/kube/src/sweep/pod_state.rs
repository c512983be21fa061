//! What a pod's status means for its task.

use outboard_jobs::records::Outcome;
use serde_json::Value;

use super::cluster::TASK_CONTAINER;
use super::exchange::{INTERRUPTED_STATUS, PodReport};
use crate::json::{condition, is_being_deleted, items, text};

/// The state of one pod of a sweep.
pub enum PodState {
    /// The pod has not started. If no node takes it, this says why.
    Waiting(Option<String>),
    /// The pod is running its task.
    Running,
    /// The pod was ended from outside, and Kubernetes makes another.
    Replaced,
    /// The pod's task has ended. The report has an outcome.
    Ended(PodReport),
    /// The pod cannot run its task, for a reason that holds for every pod.
    Fault(String),
}

impl PodState {
    /// Reads the state from a pod as kubectl prints it.
    pub fn of(pod: &Value) -> PodState {
        let status = &pod["status"];
        let mut containers = items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
        if let Some(fault) = containers.find_map(failure_to_start) {
            return PodState::Fault(fault);
        }

        let task_container = items(&status["containerStatuses"]).find(|container| container["name"] == TASK_CONTAINER);
        let terminated = task_container.map_or(&Value::Null, |container| &container["state"]["terminated"]);
        match serde_json::from_str(text(&terminated["message"])) {
            Ok(PodReport { fault: Some(fault), .. }) => return PodState::Fault(fault),
            Ok(report @ PodReport { outcome: Some(_), .. }) => return PodState::Ended(report),
            _ => {}
        }

        match text(&status["phase"]) {
            "Running" => PodState::Running,
            "Succeeded" | "Failed" if was_ended_from_outside(pod, terminated) => PodState::Replaced,
            "Succeeded" | "Failed" => PodState::Ended(report_for_silent_pod(terminated)),
            _ => {
                let unscheduled = condition(pod, "PodScheduled", "False");
                PodState::Waiting(unscheduled.map(|condition| text(&condition["message"]).into()))
            }
        }
    }
}

/// Returns why a container cannot start, if waiting will not help.
fn failure_to_start(container: &Value) -> Option<String> {
    let image = text(&container["image"]);
    let waiting = &container["state"]["waiting"];
    let terminated = &container["state"]["terminated"];
    match (text(&waiting["reason"]), text(&terminated["reason"])) {
        ("ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName", _) => {
            Some(format!("the cluster cannot get the image {image}: {}", text(&waiting["message"])))
        }
        ("CreateContainerConfigError", _) => {
            Some(format!("the cluster cannot make a container: {}", text(&waiting["message"])))
        }
        (_, "StartError" | "ContainerCannotRun") => Some(format!(
            "the image {image} cannot run outboard; put the program on its PATH, or name an image that has it with \
             --outboard-image ({})",
            text(&terminated["message"])
        )),
        _ => None,
    }
}

fn was_ended_from_outside(pod: &Value, terminated: &Value) -> bool {
    let was_disrupted = condition(pod, "DisruptionTarget", "True").is_some() || is_being_deleted(pod);
    was_disrupted || terminated.is_null() || terminated["exitCode"] == INTERRUPTED_STATUS
}

/// Makes up the report of a pod that ended without writing one, such as a pod that ran out of memory.
fn report_for_silent_pod(terminated: &Value) -> PodReport {
    // In place of the report, the termination message holds the end of the pod's log.
    let last_line = text(&terminated["message"]).lines().last().unwrap_or_default();
    let error = format!("its pod ended with no result ({}) {last_line}", text(&terminated["reason"]));
    let exit_status = terminated["exitCode"].as_i64().map(|code| code as i32);
    PodReport { outcome: Some(Outcome { exit_status, ..Outcome::failure(error.trim_end()) }), ..PodReport::default() }
}
