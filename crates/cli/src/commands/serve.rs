//! `outboard serve`.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use log::LevelFilter;
use outboard_link::Endpoint;
use outboard_pool::units::{Size, parse_duration, show_bytes};
use outboard_server::channel::{Layers, Sandbox, Setup, Simulation};
use outboard_server::state_dir::StateDir;
use outboard_server::{Config, DEFAULT_PORT, Limits, Server};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::background::{self, Report};
use crate::output;
use crate::target::Local;

#[derive(clap::Args)]
pub struct Args {
    /// Take connections here, such as 0.0.0.0:7462; port 0 takes any free port [default: loopback only]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_listen)]
    pub listen: Option<SocketAddr>,
    /// What clients should dial, if that differs, as behind a forwarded port
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_advertise)]
    pub advertise: Option<Advertised>,
    /// Go to the background once clients can connect
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    gpus: Gpus,
    #[command(flatten)]
    sharing: super::serve_sharing::Args,
    #[command(flatten)]
    pub local: Local,
    /// Run workers without privileges, under Landlock and seccomp; auto gives up what this machine does not allow
    #[arg(long, value_name = "auto|on|off", default_value = "auto", hide_possible_values = true)]
    sandbox: Switch,
    /// Keep sandboxed workers' compiled PTX here, where all tenants can read and change it [default: a cache for each]
    #[arg(long, value_name = "DIR")]
    jit_cache: Option<PathBuf>,
    /// The most sessions at once
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..))]
    max_sessions: u32,
    /// The most sessions of one tenant at once
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    max_tenant_sessions: u32,
    /// The most of this machine's memory that one tenant may hold as pinned and managed memory, such as 32G or 25%
    #[arg(long, value_name = "SIZE", default_value = "90%")]
    max_host_memory: Size,
    /// The most events, streams, functions, graph nodes and other handles that one process may have
    #[arg(long, value_name = "N", default_value_t = 4_000_000, value_parser = clap::value_parser!(u32).range(100..))]
    max_handles: u32,
    /// The longest that a session may outlive its connection
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration)]
    max_keep: Duration,
    /// Disk space for each tenant's model weights and code, so that they cross the network once; 0 keeps none
    #[arg(long, value_name = "SIZE", default_value = "16G", value_parser = parse_cache)]
    cache: u64,
    #[arg(long, hide = true)]
    role: Option<Role>,
}

/// What a server offers. `run` takes these too, for its private server.
#[derive(clap::Args, Default)]
pub struct Gpus {
    /// Use N simulated GPUs, which run on the CPU, and no real ones
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub simulate: Option<u8>,
    /// How much of each GPU to use, such as 20G or 50% [default: what is free]; a simulated GPU's size [default: 4G]
    #[arg(long, value_name = "SIZE")]
    pub gpu_memory: Option<Size>,
    /// The simulated GPUs' compute capability, such as 8.6 or sm_86 [default: 9.0]
    #[arg(long, value_name = "ARCH", requires = "simulate", value_parser = parse_architecture)]
    pub simulate_arch: Option<(u32, u32)>,
    /// For Outboard's developers: accept kernels that the simulator cannot run, and skip them. Results will be wrong
    #[arg(long, requires = "simulate")]
    pub skip_unknown_kernels: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    Auto,
    On,
    Off,
}

/// How another command started this server.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Role {
    Detached,
    Private,
}

#[derive(Clone)]
pub struct Advertised {
    host: String,
    port: Option<u16>,
}

impl Advertised {
    pub fn or_port(&self, port: u16) -> Endpoint {
        Endpoint { host: self.host.clone(), port: self.port.unwrap_or(port) }
    }
}

pub fn parse_advertise(text: &str) -> Result<Advertised, outboard_link::AddressError> {
    let bare = format!("{text}:1").parse().map(|Endpoint { host, .. }| Advertised { host, port: None });
    bare.or_else(|_| text.parse().map(|Endpoint { host, port }| Advertised { host, port: Some(port) }))
}

fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.into() };
    let found = text.to_socket_addrs().map_err(|error| format!("{error}; write it like 0.0.0.0:{DEFAULT_PORT}"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or("that name has no address".into())
}

fn parse_architecture(text: &str) -> Result<(u32, u32), &'static str> {
    let digits = text.trim_start_matches("sm_");
    let parts = digits.split_once('.').or_else(|| digits.split_at_checked(digits.len().checked_sub(1)?));
    let numbers = parts.and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)));
    numbers.filter(|(major, minor)| (5..100).contains(major) && *minor < 10).ok_or("write it like 8.6 or sm_86")
}

impl Gpus {
    /// These settings as the arguments of another `serve`.
    pub fn arguments(&self) -> Vec<OsString> {
        let given = [
            self.simulate.map(|count| format!("--simulate={count}")),
            self.gpu_memory.map(|size| format!("--gpu-memory={}", size.exact())),
            self.simulate_arch.map(|(major, minor)| format!("--simulate-arch={major}.{minor}")),
            self.skip_unknown_kernels.then(|| "--skip-unknown-kernels".into()),
        ];
        given.into_iter().flatten().map(Into::into).collect()
    }

    fn simulation(&self) -> Option<Simulation> {
        let default = outboard_sim::Config::default();
        Some(Simulation {
            devices: self.simulate?.into(),
            memory_bytes: self.gpu_memory.map_or(default.memory_bytes, |size| size.of(default.memory_bytes)),
            compute_capability: self.simulate_arch.unwrap_or(default.compute_capability),
            identity: default.identity,
            skip_unknown_kernels: self.skip_unknown_kernels,
        })
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (role, state_dir) = (args.role, args.local.state_dir()?);
    if args.detach && role.is_none() {
        output::line(background::detach(std::env::args_os().skip(2), &state_dir)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let private = role == Some(Role::Private);
    if role.is_some() {
        background::stand_apart();
    }
    outboard_pool::logging::init_with("server", if private { LevelFilter::Warn } else { LevelFilter::Info }, None);
    if role == Some(Role::Detached) {
        outboard_pool::logging::stamp_every_line();
    }

    let started = start(args, &state_dir);
    if role.is_none() {
        let server = started?;
        output::line(banner(&server, &state_dir))?;
        server.run();
        return Ok(ExitCode::SUCCESS);
    }
    let report: Report = started.as_ref().map(|it| banner(it, &state_dir)).map_err(|error| format!("{error:#}"));
    output::line(serde_json::to_string(&report)?)?;
    if let Ok(server) = &started {
        if private {
            let server = server.clone();
            std::thread::spawn(move || {
                let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
                server.stop();
            });
        }
        server.run();
    }
    if private {
        // Its starter would, unless it was killed.
        let _ = std::fs::remove_dir_all(state_dir.path());
    }
    Ok(if started.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn start(args: Args, state_dir: &StateDir) -> Result<Server> {
    let jit_cache = args.jit_cache.map(std::path::absolute).transpose()?;
    if let Some(folder) = &jit_cache {
        outboard_pool::files::create_private_dir(folder)
            .with_context(|| format!("cannot make {}", folder.display()))?;
    }
    // A private server's only client has all of its user's rights already.
    let confined = args.sandbox != Switch::Off && args.role != Some(Role::Private);
    let (required, layers) = (args.sandbox == Switch::On, Layers::ALL);
    let sandbox = confined.then(|| Sandbox {
        state_dir: state_dir.path().into(),
        jit_cache,
        spare_jit_cache: None,
        required,
        layers,
    });
    let worker = Setup { simulation: args.gpus.simulation(), sandbox, ..Setup::default() };
    let listen = match args.listen {
        _ if args.role == Some(Role::Private) => Vec::new(),
        Some(address) => vec![address],
        // The port of last time comes first, so that the addresses that were handed out still work.
        None => {
            let last = state_dir.record()?.listen.map(|address| address.port());
            last.into_iter().chain([DEFAULT_PORT, 0]).map(|port| (Ipv4Addr::LOCALHOST, port).into()).collect()
        }
    };
    let (advertise, setup) = (args.advertise, worker.clone());
    let server = Server::start(Config {
        state_dir: state_dir.clone(),
        listen,
        advertise: Box::new(move |bound| advertise.map_or_else(|| reachable(bound), |it| it.or_port(bound.port()))),
        gpu_memory: args.gpus.gpu_memory,
        worker,
        launcher: Box::new(move || crate::worker::command(&setup)),
        meter: Box::new(super::meter::command),
        simulated_holders: outboard_sim::holders,
        sharing: args.sharing.into(),
        limits: Limits {
            sessions: args.max_sessions as usize,
            sessions_per_tenant: args.max_tenant_sessions as usize,
            keep: args.max_keep.max(Duration::from_secs(1)),
            cache_bytes: args.cache,
            host_memory: args.max_host_memory,
            handles: args.max_handles as usize,
        },
    })?;
    let (mut signals, stopper) = (signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?, server.clone());
    std::thread::spawn(move || signals.forever().for_each(|_| stopper.stop()));
    Ok(server)
}

/// What others are most likely to reach `bound` by: for a wildcard, the address on the way out of this machine.
fn reachable(bound: SocketAddr) -> Endpoint {
    if !bound.ip().is_unspecified() {
        return bound.into();
    }
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let way_out =
        routes.lines().find_map(|line| Some(line.split_once("\t00000000\t")?.0).filter(|it| !it.contains('\t')));
    let usable =
        |it: &if_addrs::Interface| !it.is_loopback() && !it.is_link_local() && (it.ip().is_ipv4() || bound.is_ipv6());
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter().filter(usable);
    let best = interfaces.min_by_key(|it| (Some(it.name.as_str()) != way_out, it.ip().is_ipv6()));
    SocketAddr::new(best.map_or(IpAddr::from(Ipv4Addr::LOCALHOST), |it| it.ip()), bound.port()).into()
}

fn banner(server: &Server, state_dir: &StateDir) -> String {
    let gpus = server.gpus().into_iter().enumerate();
    let mut lines: Vec<_> =
        gpus.map(|(gpu, (card, bytes))| format!("GPU {gpu}: {}, {}", card.name, show_bytes(bytes))).collect();
    lines.push(format!("Listening on unix:{}", state_dir.socket().display()));
    if let (Some(listen), Some(advertise)) = (server.record().listen, &server.record().advertise) {
        lines.push(format!("Listening on {listen}"));
        if *advertise != listen.to_string() {
            lines.push(format!("Addresses will name {advertise}"));
        } else if listen.ip().is_loopback() {
            lines.push(format!("Only this machine can connect; for others, give --listen 0.0.0.0:{DEFAULT_PORT}"));
        }
        lines.push("Make an address for each user with `outboard token create NAME`".into());
    }
    lines.join("\n")
}

fn parse_cache(text: &str) -> Result<u64, String> {
    match text.parse() {
        _ if text.trim() == "0" => Ok(0),
        Ok(Size::Bytes(bytes)) => Ok(bytes),
        Ok(Size::Percent(_)) => Err("a cache's size cannot be a share; write it like 16G".into()),
        Err(error) => Err(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn architectures_take_both_spellings() {
        assert_eq!(["8.6", "sm_86", "120", "10.3"].map(parse_architecture), [(8, 6), (8, 6), (12, 0), (10, 3)].map(Ok));
        assert!(["", "9", "sm_", "é", "8.66"].map(parse_architecture).iter().all(Result::is_err));
    }

    #[test]
    fn an_advertised_port_is_optional() {
        let advertised = |text| parse_advertise(text).map(|it| it.or_port(7).to_string()).ok();
        assert_eq!(
            ["h", "h:9", "[::1]", "[::1]:9"].map(advertised),
            ["h:7", "h:9", "[::1]:7", "[::1]:9"].map(|it| Some(it.into()))
        );
        assert_eq!(["", "h:0", "::1"].map(advertised), [None, None, None]);
    }
}
