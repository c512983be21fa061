//! The containers of a Swarm service or a Compose project, through the user's `docker`, which knows their contexts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{Member, running};

const COMPOSE: &str = "com.docker.compose";

/// A container, and its address on each of its networks if it runs.
struct Attached {
    name: String,
    networks: Result<BTreeMap<String, IpAddr>, String>,
}

/// The service's tasks on all nodes. Only a manager knows them.
pub fn of_service(service: &str, network: Option<&str>) -> Result<Vec<IpAddr>> {
    // Docker would take the start of a name, or of an id, for the service.
    let services = docker(&["service", "ls", "--format={{.Name}} {{.ID}}"])?;
    let services: Vec<_> = services.lines().filter_map(|line| line.split_once(' ')).collect();
    let Some((_, id)) = services.iter().find(|(name, id)| [*name, *id].contains(&service)) else {
        bail!("there is no service {service}; {}", choice_of(services.iter().map(|(name, _)| *name)));
    };
    let ids = docker(&["service", "ps", "--quiet", "--no-trunc", "--filter=desired-state=running", id])?;
    let tasks = inspect("task", &ids)?.into_iter().map(|task| {
        let attachments = task["NetworksAttachments"].as_array().into_iter().flatten();
        let networks = attachments.filter(|it| it["Network"]["Spec"]["Ingress"] != true).filter_map(|it| {
            let address = text(&it["Addresses"][0]).split('/').next()?.parse().ok()?;
            Some((text(&it["Network"]["Spec"]["Name"]).to_owned(), address))
        });
        let state = text(&task["Status"]["State"]);
        let slot = task["Slot"].as_u64().map_or(text(&task["NodeID"]).into(), |slot| slot.to_string());
        let networks = if state == "running" { Ok(networks.collect()) } else { Err(state.into()) };
        Attached { name: format!("{service}.{slot}"), networks }
    });
    on_one_network(&format!("the service {service}"), tasks.collect(), network)
}

/// The containers of one service of the project, or of all. Those of `compose run` are not among them.
pub fn of_project(project: &str, service: Option<&str>, network: Option<&str>) -> Result<Vec<IpAddr>> {
    let ids =
        docker(&["ps", "--all", "--quiet", "--no-trunc", &format!("--filter=label={COMPOSE}.project={project}")])?;
    let label =
        |container: &Value, name: &str| text(&container["Config"]["Labels"][format!("{COMPOSE}.{name}")]).to_owned();
    let mut containers = inspect("container", &ids)?;
    containers.retain(|container| label(container, "oneoff") != "True");
    ensure!(
        !containers.is_empty(),
        "there is no Compose project {project} with containers; check its name, or start it"
    );
    let mut group = format!("the Compose project {project}");
    if let Some(service) = service {
        let services: BTreeSet<String> = containers.iter().map(|container| label(container, "service")).collect();
        let known = choice_of(services.iter().map(String::as_str));
        ensure!(services.contains(service), "{group} has no container of a service {service}; {known}");
        containers.retain(|container| label(container, "service") == service);
        group = format!("the service {service} of {group}");
    }
    let containers = containers.iter().map(|container| {
        let attachments = container["NetworkSettings"]["Networks"].as_object().into_iter().flatten();
        let networks = attachments.filter_map(|(name, it)| {
            let address = ["IPAddress", "GlobalIPv6Address"].iter().find_map(|key| text(&it[key]).parse().ok())?;
            Some((name.clone(), address))
        });
        let networks = match (text(&container["State"]["Status"]), text(&container["State"]["Health"]["Status"])) {
            ("running", state @ ("starting" | "unhealthy")) => Err(state.into()),
            ("running", _) => Ok(networks.collect()),
            (state, _) => Err(state.into()),
        };
        Attached { name: text(&container["Name"]).trim_start_matches('/').into(), networks }
    });
    on_one_network(&group, containers.collect(), network)
}

fn on_one_network(group: &str, containers: Vec<Attached>, network: Option<&str>) -> Result<Vec<IpAddr>> {
    let up: Vec<_> = containers.iter().filter_map(|container| container.networks.as_ref().ok()).collect();
    let all: BTreeSet<&str> = up.iter().flat_map(|networks| networks.keys()).map(String::as_str).collect();
    let common: Vec<&str> = all.iter().copied().filter(|name| up.iter().all(|it| it.contains_key(*name))).collect();
    let known = choice_of(all.iter().copied());
    let network = match (network, common.as_slice()) {
        _ if up.is_empty() => "",
        _ if all.is_empty() => bail!("{group} has no address of its own; put it on an overlay or bridge network"),
        (Some(named), _) if all.contains(named) => named,
        (Some(named), _) => bail!("{group} is not on a network {named}; {known}"),
        (None, [only]) => only,
        (None, _) => bail!("{group} is on several networks, so give --network; {known}"),
    };
    let members = containers.iter().map(|Attached { name, networks }| {
        let on_it =
            |networks: &BTreeMap<String, IpAddr>| networks.get(network).copied().ok_or(format!("not on {network}"));
        Member { name: name.clone(), address: networks.as_ref().map_err(String::clone).and_then(on_it) }
    });
    running(group, members.collect())
}

fn choice_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    match Vec::from_iter(names).as_slice() {
        [] => "there are none".into(),
        names => format!("choose from {}", names.join(", ")),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Those of the objects that still exist: one may go between being listed and being asked for.
fn inspect(kind: &str, ids: &str) -> Result<Vec<Value>> {
    if ids.trim().is_empty() {
        return Ok(Vec::new());
    }
    let (out, errors) = output(&Vec::from_iter(["inspect", "--type", kind].into_iter().chain(ids.split_whitespace())))?;
    if let Some(error) = errors.iter().flat_map(|it| it.lines()).find(|it| !it.to_lowercase().contains("no such")) {
        bail!("docker inspect failed: {error}");
    }
    serde_json::from_str(&out).context("docker inspect did not print a list")
}

fn docker(arguments: &[&str]) -> Result<String> {
    match output(arguments)? {
        (out, None) => Ok(out),
        (_, Some(errors)) => bail!("docker {} failed: {}", arguments[0], errors.lines().last().unwrap_or_default()),
    }
}

/// Its standard output, and its errors if it failed.
fn output(arguments: &[&str]) -> Result<(String, Option<String>)> {
    let done = Command::new("docker").args(arguments).stdin(Stdio::null()).output();
    let done = done.context("cannot run docker, which must be on PATH; from inside the network, give --dns")?;
    let errors = (!done.status.success()).then(|| String::from_utf8_lossy(&done.stderr).trim().to_owned());
    Ok((String::from_utf8_lossy(&done.stdout).into_owned(), errors))
}
