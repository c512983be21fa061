//! `outboard hostfile`: listing running containers for MPI's launcher. It writes nothing until it has the whole list.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use clap::ArgGroup;
use clap::builder::NonEmptyStringValueParser as NonEmpty;
use outboard_base::files;
use outboard_base::files::Durability;
use outboard_kube::hostfile::{self, dns, docker, pods};
use serde_json::json;

use crate::output;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("engine").multiple(true).args(["service", "project", "network"]).conflicts_with("cluster"))]
#[command(group = ArgGroup::new("cluster").multiple(true).args(["selector", "namespace", "context"]))]
pub struct Args {
    /// A Swarm service, such as STACK_compute; with --project, one service of that project
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    service: Option<String>,
    /// A Compose project
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    project: Option<String>,
    /// The Docker network whose addresses to write, if the containers share several
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    /// A Kubernetes selector of pods, such as app=compute
    #[arg(long, short = 'l', value_name = "LABELS", value_parser = NonEmpty::new())]
    selector: Option<String>,
    /// The pods' namespace [default: the context's]
    #[arg(long, short)]
    namespace: Option<String>,
    /// kubectl's context [default: the current one]
    #[arg(long)]
    context: Option<String>,
    /// All addresses of a name, such as tasks.compute, for a container that has neither docker nor kubectl
    #[arg(long, value_name = "NAME", conflicts_with_all = ["engine", "cluster"], value_parser = NonEmpty::new())]
    dns: Option<String>,
    /// How many ranks each container takes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    slots: u32,
    /// Whose launcher reads it
    #[arg(long, default_value = "openmpi")]
    format: Format,
    /// Print JSON
    #[arg(long, conflicts_with_all = ["format", "output"])]
    json: bool,
    /// Replace this file, which an error leaves as it was [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// HOST slots=N
    Openmpi,
    /// HOST:N
    Mpich,
}

/// Prints or saves the hostfile.
pub fn run(args: Args) -> Result<ExitCode> {
    let hosts = hostfile::slots_by_host(find_addresses(&args)?, args.slots).into_iter();
    if args.json {
        let hosts: Vec<_> = hosts.map(|(address, slots)| json!({ "address": address, "slots": slots })).collect();
        output::json(&json!({ "hosts": hosts }))?;
        return Ok(ExitCode::SUCCESS);
    }
    let lines = hosts.map(|(host, slots)| match args.format {
        Format::Openmpi => format!("{host} slots={slots}"),
        Format::Mpich => format!("{host}:{slots}"),
    });
    let text = Vec::from_iter(lines).join("\n");
    match args.output.filter(|path| path != Path::new("-")) {
        Some(path) => save(&path, &(text + "\n")).with_context(|| format!("cannot write {}", path.display()))?,
        None => output::line(text)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn find_addresses(args: &Args) -> Result<Vec<IpAddr>> {
    let network = args.network.as_deref();
    if let Some(project) = &args.project {
        docker::addresses_of_project(project, args.service.as_deref(), network)
    } else if let Some(service) = &args.service {
        docker::addresses_of_service(service, network)
    } else if let Some(selector) = &args.selector {
        pods::addresses_of(selector, args.context.as_deref(), args.namespace.as_deref())
    } else if let Some(name) = &args.dns {
        dns::addresses_of(name)
    } else {
        bail!("say whose containers to list: give --service, --project, --selector or --dns")
    }
}

/// Writes the hostfile, so that an `mpirun` that starts meanwhile reads the whole old list or the whole new one.
///
/// A link stays a link, a file keeps its mode, and a device is written to and not replaced.
fn save(path: &Path, text: &str) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(old) if old.is_file() => {
            files::replace(&fs::canonicalize(path)?, text.as_bytes(), old.mode() & 0o777, Durability::Unsynced)
        }
        Ok(_) => fs::write(path, text),
        Err(_) => files::replace(path, text.as_bytes(), 0o666, Durability::Unsynced),
    }
}
