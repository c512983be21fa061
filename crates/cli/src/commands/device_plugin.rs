//! `outboard device-plugin`: the process that gives the pods of one Kubernetes node their GPUs.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::value_parser;
use log::LevelFilter;
use outboard_base::units::Size;
use outboard_kube::plugin::{self, Discovery, Policy, Settings};
use outboard_link::{Address, Fingerprint};
use outboard_pool::servers;
use outboard_protocol::control::Class;
use outboard_server::DEFAULT_PORT;
use outboard_server::state_dir::StateDir;
use outboard_server::tokens::MAX_WEIGHT;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::libraries;
use crate::target::ask_all;

#[derive(clap::Args)]
pub struct Args {
    /// The name of this node
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node: String,
    /// How many of this node's containers may have each GPU at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=1000))]
    shares: u32,
    /// Whose GPUs to offer
    #[arg(long, value_name = "WHOSE", default_value = "nearest")]
    offer: Offer,
    /// Offer the GPUs to ResourceClaims too, which needs Kubernetes 1.34 and a runtime with CDI
    #[arg(long)]
    claims: bool,
    /// The memory limit of a pod with no annotation for it, such as 8G or 25% [default: none]
    #[arg(long, value_name = "SIZE")]
    default_memory: Option<Size>,
    /// The highest weight that a pod may ask for
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=i64::from(MAX_WEIGHT)))]
    max_weight: u32,
    /// The highest class that a pod may ask for
    #[arg(long, value_name = "interactive|normal|batch", default_value_t = Class::Normal)]
    max_class: Class,
    /// Servers outside the cluster, by comma-separated addresses with an issuer's tokens
    #[arg(long, value_name = "ADDRESS", env = servers::VARIABLE, hide_env_values = true)]
    server: Vec<String>,
    /// The plugin's folder, which must have the same path on the node
    #[arg(long, value_name = "DIR", default_value = "/var/lib/outboard-plugin")]
    dir: PathBuf,
    /// Holds the kubelet's device-plugins, pod-resources and plugins_registry
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    #[command(flatten, next_help_heading = "Servers that are pods")]
    pods: ServerPods,
}

#[derive(clap::Args)]
struct ServerPods {
    /// Their labels, in the plugin's own namespace
    #[arg(long, value_name = "LABELS", requires_all = ["token_file", "fingerprint"])]
    selector: Option<String>,
    /// The port on which they listen
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Holds the issuer's token that they all know
    #[arg(long, value_name = "FILE", requires = "selector")]
    token_file: Option<PathBuf>,
    /// The SHA-256 of the certificate that they all have
    #[arg(long, value_name = "HEX", requires = "selector")]
    fingerprint: Option<Fingerprint>,
    /// On the node, their state folder, so that pods beside one can use shared memory
    #[arg(long, value_name = "DIR", requires = "selector")]
    state_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Offer {
    /// This node's server's if it has one, and else every server's
    Nearest,
    /// Only this node's server's
    Local,
    /// Every server's
    All,
}

impl ServerPods {
    /// Returns how to find these servers, or `None` if no selector was given.
    fn discovery(&self) -> Result<Option<Discovery>> {
        // clap demands the three together.
        let (Some(selector), Some(token_file), Some(fingerprint)) =
            (&self.selector, &self.token_file, self.fingerprint)
        else {
            return Ok(None);
        };
        let token = super::token::read(token_file)?;
        Ok(Some(Discovery { selector: selector.clone(), port: self.port, token, fingerprint }))
    }
}

/// Runs the device plugin until it is told to end.
pub fn run(args: Args) -> Result<ExitCode> {
    outboard_base::logging::init_with("plugin", LevelFilter::Info, None);
    let servers = servers::parse_list(&args.server.join(","), "--server")?;
    for server in &servers {
        ensure!(
            !servers::is_only_local(server),
            "pods cannot reach {server}; give the address that other machines use"
        );
    }
    let servers = without_aliases(servers);
    let discovery = args.pods.discovery()?;
    ensure!(discovery.is_some() || !servers.is_empty(), "no server is named; give --server or --selector");
    exit_on_signal()?;
    let settings = Settings {
        node: args.node,
        shares_per_gpu: args.shares,
        offer: match args.offer {
            Offer::Nearest => plugin::Offer::Nearest,
            Offer::Local => plugin::Offer::Local,
            Offer::All => plugin::Offer::All,
        },
        takes_claims: args.claims,
        policy: Policy { default_memory: args.default_memory, max_weight: args.max_weight, max_class: args.max_class },
        servers,
        discovery,
        folder: std::path::absolute(args.dir)?,
        kubelet_folder: args.kubelet_dir,
        guests: args.pods.state_dir.map(|folder| StateDir::new(&folder).guests()),
    };
    match plugin::run(settings, libraries::write)? {}
}

/// Keeps only the first address of a server that is listed under several, whose GPUs would be offered twice.
fn without_aliases(mut servers: Vec<Address>) -> Vec<Address> {
    if servers.len() > 1 {
        // `ask_all` answers once for each server, under its first address.
        let answers = ask_all(servers.clone(), |_| Ok(()));
        servers.retain(|server| {
            let is_down = answers.unreachable.iter().any(|down| down.server == server.to_string());
            is_down || answers.answered.iter().any(|(first, ())| first == server)
        });
    }
    servers
}

/// Has SIGINT and SIGTERM end this process at once, which is safe as all that matters is on disk.
///
/// The first process of a container ignores the signals that it does not handle.
fn exit_on_signal() -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || {
        if signals.forever().next().is_some() {
            std::process::exit(0);
        }
    });
    Ok(())
}
