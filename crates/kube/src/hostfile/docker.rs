//! The containers of a Swarm service or a Compose project. They are found through the user's `docker`, which knows the
//! user's contexts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::members::{Member, usable_addresses};
use crate::json::{items, text};

const COMPOSE_LABEL_PREFIX: &str = "com.docker.compose";

/// A container's address on each of its networks, by the network's name.
type Networks = BTreeMap<String, IpAddr>;

struct Container {
    name: String,
    /// The container's networks if it runs, or else its state.
    networks: Result<Networks, String>,
}

/// Returns the addresses of a Swarm service's tasks on all nodes. Only a manager knows them.
pub fn addresses_of_service(service: &str, network: Option<&str>) -> Result<Vec<IpAddr>> {
    // The service is looked up here, since docker would also accept the start of a name or of an id.
    let listed = docker(&["service", "ls", "--format={{.Name}} {{.ID}}"])?;
    let services: Vec<(&str, &str)> = listed.lines().filter_map(|line| line.split_once(' ')).collect();
    let Some((_, id)) = services.iter().find(|(name, id)| *name == service || *id == service) else {
        bail!("there is no service {service}; {}", suggest(services.iter().map(|(name, _)| *name)));
    };
    let task_ids = docker(&["service", "ps", "--quiet", "--no-trunc", "--filter=desired-state=running", id])?;
    let containers: Vec<Container> = inspect("task", &task_ids)?.iter().map(|task| swarm_task(service, task)).collect();
    addresses_on_one_network(&format!("the service {service}"), &containers, network)
}

/// Returns the addresses of a Compose project's containers: those of one service, or all. Containers that
/// `compose run` made are left out.
pub fn addresses_of_project(project: &str, service: Option<&str>, network: Option<&str>) -> Result<Vec<IpAddr>> {
    let filter = format!("--filter=label={COMPOSE_LABEL_PREFIX}.project={project}");
    let ids = docker(&["ps", "--all", "--quiet", "--no-trunc", &filter])?;
    let mut containers = inspect("container", &ids)?;
    containers.retain(|container| compose_label(container, "oneoff") != "True");
    ensure!(
        !containers.is_empty(),
        "there is no Compose project {project} with containers; check its name, or start it"
    );
    let mut group = format!("the Compose project {project}");
    if let Some(service) = service {
        let services: BTreeSet<&str> = containers.iter().map(|container| compose_label(container, "service")).collect();
        if !services.contains(service) {
            bail!("{group} has no container of a service {service}; {}", suggest(services));
        }
        containers.retain(|container| compose_label(container, "service") == service);
        group = format!("the service {service} of {group}");
    }
    let containers: Vec<Container> = containers.iter().map(compose_container).collect();
    addresses_on_one_network(&group, &containers, network)
}

fn swarm_task(service: &str, task: &Value) -> Container {
    let mut networks = Networks::new();
    for attachment in items(&task["NetworksAttachments"]) {
        let network = &attachment["Network"]["Spec"];
        let address = text(&attachment["Addresses"][0]).split('/').next().unwrap_or_default();
        if network["Ingress"] != true
            && let Ok(address) = address.parse()
        {
            networks.insert(text(&network["Name"]).into(), address);
        }
    }
    // A replicated service numbers its tasks, and a global one has a task on each node.
    let name = match task["Slot"].as_u64() {
        Some(slot) => format!("{service}.{slot}"),
        None => format!("{service}.{}", text(&task["NodeID"])),
    };
    match text(&task["Status"]["State"]) {
        "running" => Container { name, networks: Ok(networks) },
        state => Container { name, networks: Err(state.into()) },
    }
}

fn compose_container(container: &Value) -> Container {
    let mut networks = Networks::new();
    for (network, attachment) in container["NetworkSettings"]["Networks"].as_object().into_iter().flatten() {
        let ipv4 = text(&attachment["IPAddress"]).parse();
        let ipv6 = text(&attachment["GlobalIPv6Address"]).parse();
        if let Ok(address) = ipv4.or(ipv6) {
            networks.insert(network.clone(), address);
        }
    }
    let state = &container["State"];
    let networks = match (text(&state["Status"]), text(&state["Health"]["Status"])) {
        ("running", health @ ("starting" | "unhealthy")) => Err(health.into()),
        ("running", _) => Ok(networks),
        (status, _) => Err(status.into()),
    };
    Container { name: text(&container["Name"]).trim_start_matches('/').into(), networks }
}

fn compose_label<'a>(container: &'a Value, name: &str) -> &'a str {
    text(&container["Config"]["Labels"][format!("{COMPOSE_LABEL_PREFIX}.{name}")])
}

fn addresses_on_one_network(group: &str, containers: &[Container], wanted: Option<&str>) -> Result<Vec<IpAddr>> {
    let network = choose_network(group, containers, wanted)?;
    let mut members = Vec::new();
    for container in containers {
        let address = match &container.networks {
            Ok(networks) => networks.get(network).copied().ok_or(format!("not on {network}")),
            Err(state) => Err(state.clone()),
        };
        members.push(Member { name: container.name.clone(), address });
    }
    usable_addresses(group, &members)
}

/// Returns the network that is `wanted`, or else the only one that all running containers share.
fn choose_network<'a>(group: &str, containers: &'a [Container], wanted: Option<&'a str>) -> Result<&'a str> {
    let running: Vec<&Networks> = containers.iter().filter_map(|container| container.networks.as_ref().ok()).collect();
    if running.is_empty() {
        // Any name will do, as the containers' states are reported next.
        return Ok("");
    }
    let all: BTreeSet<&str> = running.iter().flat_map(|networks| networks.keys()).map(String::as_str).collect();
    ensure!(!all.is_empty(), "{group} has no address of its own; put it on an overlay or bridge network");
    if let Some(wanted) = wanted {
        ensure!(all.contains(wanted), "{group} is not on a network {wanted}; {}", suggest(all));
        return Ok(wanted);
    }
    let is_shared = |name: &&str| running.iter().all(|networks| networks.contains_key(*name));
    let shared: Vec<&str> = all.iter().copied().filter(is_shared).collect();
    match shared[..] {
        [only] => Ok(only),
        _ => bail!("{group} is on several networks, so give --network; {}", suggest(all)),
    }
}

/// Returns the end of an error message, which lists what the user could have named.
fn suggest<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names = Vec::from_iter(names);
    if names.is_empty() { "there are none".into() } else { format!("choose from {}", names.join(", ")) }
}

/// Describes those of the objects that still exist. An object may go between being listed and being inspected.
fn inspect(kind: &str, ids: &str) -> Result<Vec<Value>> {
    if ids.trim().is_empty() {
        return Ok(Vec::new());
    }
    let mut arguments = vec!["inspect", "--type", kind];
    arguments.extend(ids.split_whitespace());
    let output = run_docker(&arguments)?;
    for error in output.errors.unwrap_or_default().lines() {
        ensure!(error.to_lowercase().contains("no such"), "docker inspect failed: {error}");
    }
    serde_json::from_str(&output.stdout).context("docker inspect did not print a list")
}

/// Runs docker, and returns its standard output if it succeeds.
fn docker(arguments: &[&str]) -> Result<String> {
    let output = run_docker(arguments)?;
    if let Some(errors) = output.errors {
        bail!("docker {} failed: {}", arguments[0], errors.lines().last().unwrap_or_default());
    }
    Ok(output.stdout)
}

struct DockerOutput {
    stdout: String,
    /// The standard error, if docker failed.
    errors: Option<String>,
}

fn run_docker(arguments: &[&str]) -> Result<DockerOutput> {
    let output = Command::new("docker").args(arguments).stdin(Stdio::null()).output();
    let output = output.context("cannot run docker, which must be on PATH; from inside the network, give --dns")?;
    Ok(DockerOutput {
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        errors: (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).trim().to_owned()),
    })
}
