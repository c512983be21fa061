//! `outboard serve`. It turns its options into a server's settings, and runs the server.

mod advertise;
mod gpus;
mod options;
mod sharing;
mod successor;

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, Parser};
use log::LevelFilter;
use outboard_base::units::{Size, parse_duration, show_bytes};
use outboard_link::Address;
use outboard_pool::servers::is_only_local;
use outboard_protocol::control::pool::INVITATION_PREFIX;
use outboard_protocol::supervisor::{Layers, Sandbox, Setup};
use outboard_server::state_dir::StateDir;
use outboard_server::{Audience, Config, DEFAULT_PORT, EtcdNodes, Limits, Origin, Server, membership};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::advertise::reachable;
pub use self::advertise::{Advertised, parse_advertise};
pub use self::gpus::OfferedGpus;
use self::successor::NextServer;
use crate::background::{self, Report};
use crate::target::Local;
use crate::{output, sys};

/// The arguments of `outboard serve`.
#[derive(clap::Args)]
pub struct Args {
    /// Take connections here, such as 0.0.0.0:7462; port 0 takes any free port [default: loopback only]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_listen)]
    pub listen: Option<SocketAddr>,
    /// What clients should dial, if that differs, as behind a forwarded port
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_advertise)]
    pub advertise: Option<Advertised>,
    /// Join the pool that `outboard pool invite` printed this for
    #[arg(long, value_name = "INVITATION", conflicts_with = "restarted")]
    pub join: Option<String>,
    /// Keep the pool's records in this etcd, and take over as the head if that is lost
    #[arg(long, value_name = "etcd://HOST:PORT,...")]
    store: Option<EtcdNodes>,
    /// How long a member that cannot reach its head goes on taking the pool's programs
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_isolation)]
    max_isolation: Duration,
    /// Leave programs that take turns where they are, even if another GPU of the pool is idle
    #[arg(long)]
    no_rebalance: bool,
    /// Go to the background once clients can connect
    #[arg(long)]
    detach: bool,
    /// Forget the last server's options, which otherwise apply if no option is given
    #[arg(long)]
    new_options: bool,
    #[command(flatten)]
    gpus: OfferedGpus,
    #[command(flatten)]
    sharing: sharing::Args,
    /// The server's state folder.
    #[command(flatten)]
    pub local: Local,
    /// Run workers without privileges, under Landlock and seccomp; auto gives up what this machine does not allow, and
    /// serves only operators if too little is left
    #[arg(long, value_name = "auto|on|off", default_value = "auto", hide_possible_values = true)]
    sandbox: SandboxMode,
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
    /// The most that all tenants together may hold of it, with what is swapped out [default: 95%]
    #[arg(long, value_name = "SIZE")]
    total_host_memory: Option<Size>,
    /// The most events, streams, functions, graph nodes and other handles that one process may have
    #[arg(long, value_name = "N", default_value_t = 4_000_000, value_parser = clap::value_parser!(u32).range(100..))]
    max_handles: u32,
    /// The longest that a session may outlive its connection
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_duration)]
    max_keep: Duration,
    /// Park a session whose client has been silent for this long
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = sharing::parse_time)]
    park_silent: Duration,
    /// Let a session that has been idle for this long be parked, when another needs the room of its context
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = sharing::parse_time)]
    park_idle: Duration,
    /// How long sessions wait for the next server, if this one is killed
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = sharing::parse_time)]
    max_outage: Duration,
    /// Disk space for each tenant's model weights and code, so that they cross the network once; 0 keeps none
    #[arg(long, value_name = "SIZE", default_value = "16G", value_parser = parse_cache)]
    cache: u64,
    /// Disk space for all tenants' caches together [default: half of the disk's room, which also bounds this]
    #[arg(long, value_name = "SIZE", value_parser = parse_cache)]
    total_cache: Option<u64>,
    #[arg(long, hide = true)]
    role: Option<Role>,
    /// What the server that this one replaces was doing.
    #[arg(long, hide = true)]
    restarted: Option<Restarted>,
    /// Only report whether this server could replace the running one.
    #[arg(long, hide = true)]
    check: bool,
}

/// The arguments of `serve` alone, for the commands that read them before they pass them on.
#[derive(Parser)]
#[command(name = "outboard serve", no_binary_name = true)]
pub struct Alone {
    /// The arguments.
    #[command(flatten)]
    pub args: Args,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Restarted {
    Serving,
    Draining,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum SandboxMode {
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

fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.into() };
    let found = text.to_socket_addrs().map_err(|error| format!("{error}; write it like 0.0.0.0:{DEFAULT_PORT}"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or("that name has no address".into())
}

fn parse_isolation(text: &str) -> Result<Duration> {
    let time = parse_duration(text)?;
    ensure!(time.as_secs() >= 2, "a member hears from its head once a second; give at least 2s");
    Ok(time)
}

/// Reads `--join`. This is not left to the parser of options, whose errors would show the secret.
fn invitation(args: &Args) -> Result<Option<Address>> {
    let Some(text) = &args.join else { return Ok(None) };
    let is_invitation =
        |address: &Address| address.token().is_some_and(|it| it.reveal().starts_with(INVITATION_PREFIX));
    let address = text.parse().ok().filter(is_invitation);
    address.context("--join needs an invitation; give it all that `outboard pool invite` printed").map(Some)
}

/// Returns the options that a server would remember among these `arguments` of `serve`.
pub fn options_among(arguments: impl IntoIterator<Item = OsString>) -> Result<Vec<String>> {
    options::given(Alone::command(), arguments)
}

/// All that a server is started with.
struct Settings {
    args: Args,
    state_dir: StateDir,
    /// The options in `args` that are to be remembered.
    options: Vec<String>,
    /// Whether the options are the last server's.
    is_remembered: bool,
}

impl Settings {
    /// Completes this process's own arguments with the last server's options, unless they have options themselves.
    fn of_this_process(mut args: Args, state_dir: StateDir) -> Result<Settings> {
        let arguments = || std::env::args_os().skip(2);
        let mut options = options_among(arguments())?;
        let is_remembered = options.is_empty() && !args.new_options;
        if is_remembered {
            options = options::remembered(&state_dir)?;
            let parsed = Alone::try_parse_from(arguments().chain(options.iter().map(Into::into)));
            let problem =
                || format!("cannot use the last server's options ({}); give --new-options", options.join(" "));
            args = parsed.ok().with_context(problem)?.args;
        }
        Ok(Settings { args, state_dir, options, is_remembered })
    }
}

/// Runs a server until it is stopped, or with `--detach` starts one in the background.
pub fn run(args: Args) -> Result<ExitCode> {
    let state_dir = args.local.state_dir()?;
    let role = args.role;
    if args.detach && role.is_none() {
        output::line(background::detach(std::env::args_os().skip(2), &state_dir)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let is_first_start = args.restarted.is_none();
    let is_check = args.check;
    let settings = Settings::of_this_process(args, state_dir.clone());
    if is_check {
        let checked = settings.and_then(|settings| Ok(Server::check(config(&settings)?)?));
        report(checked.map(|()| String::new()))?;
        return Ok(ExitCode::SUCCESS);
    }
    if role.is_some() {
        background::stand_apart();
    }
    start_log(role)?;
    let started = settings.and_then(|settings| start(&settings));
    let outcome = match role {
        Some(role) if is_first_start => serve_for_starter(started, role, &state_dir),
        _ => started.map(|(server, banner)| serve_in_foreground(&server, banner)),
    };
    log::logger().flush();
    outcome
}

fn start_log(role: Option<Role>) -> Result<()> {
    let level = if role == Some(Role::Private) { LevelFilter::Warn } else { LevelFilter::Info };
    outboard_base::logging::init_with("server", level, None);
    if role == Some(Role::Detached) {
        outboard_base::logging::stamp_every_line();
    }
    outboard_base::logging::queue_lines().context("cannot start the log")?;
    // The usual hook writes to standard error, and could block while its thread holds the server's lock.
    std::panic::set_hook(Box::new(outboard_base::logging::log_panic));
    Ok(())
}

fn serve_in_foreground(server: &Server, banner: String) -> ExitCode {
    // Printing blocks if the reader has stalled. This thread must go on, since it ends the sessions of revoked tokens.
    std::thread::spawn(move || {
        if let Err(error) = output::line(banner) {
            log::warn!("{error:#}");
        }
    });
    server.run();
    ExitCode::SUCCESS
}

/// Prints the [`Report`] that the command which started this process waits for.
fn report(outcome: Result<String>) -> Result<()> {
    let report: Report = outcome.map_err(|error| format!("{error:#}"));
    output::line(serde_json::to_string(&report)?)
}

/// Runs a server that another command has started, and that waits for a [`Report`].
fn serve_for_starter(started: Result<(Server, String)>, role: Role, state_dir: &StateDir) -> Result<ExitCode> {
    let server = started.as_ref().ok().map(|(server, _)| server.clone());
    report(started.map(|(_, banner)| banner))?;
    if let Some(server) = &server {
        if role == Role::Private {
            stop_when_input_closes(server.clone());
        }
        server.run();
    }
    if role == Role::Private {
        // The starter deletes the folder too, unless it was killed.
        let _ = std::fs::remove_dir_all(state_dir.path());
    }
    Ok(if server.is_some() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn stop_when_input_closes(server: Server) {
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        server.stop();
    });
}

/// Catches the signals that stop a server. Dying of one would leave the sessions waiting for the next server.
fn catch_stop_signals() -> Result<Signals> {
    let signals = Signals::new([SIGINT, SIGTERM])?;
    if !sys::process::is_ignored(SIGHUP) {
        signals.add_signal(SIGHUP)?;
    }
    Ok(signals)
}

/// Starts a server, and returns it with its banner.
fn start(settings: &Settings) -> Result<(Server, String)> {
    // A first start can be interrupted while the driver loads. A restart has sessions to end even then.
    let early_signals = if settings.args.restarted.is_some() { Some(catch_stop_signals()?) } else { None };
    let server = Server::start(config(settings)?)?;
    let mut signals = early_signals.map_or_else(catch_stop_signals, Ok)?;
    let to_stop = server.clone();
    std::thread::spawn(move || {
        for _ in signals.forever() {
            to_stop.stop();
        }
    });
    if settings.args.role != Some(Role::Private) {
        options::remember(&settings.state_dir, &settings.options);
    }
    let banner = banner(&server, settings);
    Ok((server, banner))
}

fn config(Settings { args, state_dir, options, .. }: &Settings) -> Result<Config> {
    let worker = Setup { simulation: args.gpus.simulation(), sandbox: sandbox(args, state_dir)?, ..Setup::default() };
    let (setup, mps_setup) = (worker.clone(), worker.clone());
    let advertise = args.advertise.clone();
    Ok(Config {
        state_dir: state_dir.clone(),
        listen: listen_addresses(args, state_dir)?,
        advertise: Box::new(move |bound| match &advertise {
            Some(advertised) => advertised.or_port(bound.port()),
            None => reachable(bound),
        }),
        gpu_memory: args.gpus.gpu_memory,
        worker,
        launcher: Arc::new(move || super::worker::command(&setup)),
        nvml_helper: Arc::new(super::nvml_helper::command),
        mps_helper: Arc::new(move || super::mps_helper::command(&mps_setup)),
        mover: Arc::new(|| background::beside_the_driver("move")),
        rebalances: !args.no_rebalance,
        store: args.store.clone(),
        invitation: invitation(args)?,
        simulated_holders: outboard_sim::holders,
        sharing: args.sharing.clone().into(),
        origin: match args.restarted {
            None => Origin::Command,
            Some(Restarted::Serving) => Origin::Restart,
            Some(Restarted::Draining) => Origin::RestartWhileDraining,
        },
        inherited_sockets: if args.restarted.is_some() { successor::inherited_sockets() } else { Vec::new() },
        successor: Box::new(NextServer {
            program: background::this_program()?.get_program().into(),
            state_dir: state_dir.clone(),
            options: options.clone(),
            is_detached: args.role == Some(Role::Detached),
        }),
        limits: Limits {
            sessions: args.max_sessions as usize,
            sessions_per_tenant: args.max_tenant_sessions as usize,
            keep: args.max_keep.max(Duration::from_secs(1)),
            park_silent_after: args.park_silent,
            park_idle_after: args.park_idle,
            outage: args.max_outage,
            isolation: args.max_isolation,
            cache_bytes: args.cache,
            total_cache_bytes: args.total_cache,
            host_memory: args.max_host_memory,
            total_host_memory: args.total_host_memory,
            handles: args.max_handles as usize,
        },
    })
}

/// Returns the sandbox that workers should have, and makes the folder of `--jit-cache`.
fn sandbox(args: &Args, state_dir: &StateDir) -> Result<Option<Sandbox>> {
    let jit_cache = args.jit_cache.as_ref().map(std::path::absolute).transpose()?;
    if let Some(folder) = &jit_cache {
        outboard_base::files::create_private_dir(folder)
            .with_context(|| format!("cannot make {}", folder.display()))?;
    }
    // A private server's only client has all of its user's rights already.
    if args.sandbox == SandboxMode::Off || args.role == Some(Role::Private) {
        return Ok(None);
    }
    Ok(Some(Sandbox {
        state_dir: state_dir.path().into(),
        jit_cache,
        spare_jit_cache: None,
        required: args.sandbox == SandboxMode::On,
        layers: Layers::ALL,
    }))
}

/// Returns the TCP addresses to try, in order.
fn listen_addresses(args: &Args, state_dir: &StateDir) -> Result<Vec<SocketAddr>> {
    if args.role == Some(Role::Private) {
        return Ok(Vec::new());
    }
    if let Some(address) = args.listen.filter(|address| address.port() != 0) {
        return Ok(vec![address]);
    }
    // The port of last time comes first, so that the addresses that were handed out still work.
    let last_port = state_dir.record()?.listen.map(|address| address.port());
    let default_port = args.listen.is_none().then_some(DEFAULT_PORT);
    // A member of a pool on other machines is of no use on loopback.
    let head = invitation(args)?.or_else(|| membership::head_of(state_dir));
    let default_host =
        if head.is_some_and(|head| !is_only_local(&head)) { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
    let host = args.listen.map_or(default_host.into(), |address| address.ip());
    let ports = [last_port, default_port, Some(0)].into_iter().flatten();
    Ok(ports.map(|port| (host, port).into()).collect())
}

/// Returns what a server prints once it is ready.
fn banner(server: &Server, Settings { state_dir, options, is_remembered, .. }: &Settings) -> String {
    let mut lines = Vec::new();
    if *is_remembered && !options.is_empty() {
        lines.push(format!("Using the last server's options: {}", options.join(" ")));
    }
    for (gpu, (card, bytes)) in server.gpus().into_iter().enumerate() {
        lines.push(format!("GPU {gpu}: {}, {}", card.name, show_bytes(bytes)));
    }
    if let adopted @ 1.. = server.session_count() {
        lines.push(format!("Adopted {}", output::count(adopted, "session")));
    }
    lines.push(format!("Listening on unix:{}", state_dir.socket().display()));
    if let (Some(listen), Some(advertise)) = (server.record().listen, &server.record().advertise) {
        lines.push(format!("Listening on {listen}"));
        if *advertise != listen.to_string() {
            lines.push(format!("Addresses will name {advertise}"));
        } else if listen.ip().is_loopback() {
            lines.push(format!("Only this machine can connect; for others, give --listen 0.0.0.0:{DEFAULT_PORT}"));
        }
        let is_own = |head: &Address| server.record().advertise == Some(head.to_string());
        lines.push(match (server.audience(), membership::head_of(state_dir).filter(|head| !is_own(head))) {
            (Audience::Everyone, Some(head)) => format!("A member of the pool whose head is {head}"),
            (Audience::Everyone, None) => "Make an address for each user with `outboard token create NAME`".into(),
            (Audience::Operators, _) => {
                "Only operators may run programs, as the sandbox falls short; see the log".into()
            }
        });
    }
    lines.join("\n")
}

fn parse_cache(text: &str) -> Result<u64, String> {
    if text.trim() == "0" {
        return Ok(0);
    }
    match text.parse() {
        Ok(Size::Bytes(bytes)) => Ok(bytes),
        Ok(Size::Percent(_)) => Err("a cache's size cannot be a share; write it like 16G".into()),
        Err(error) => Err(error.to_string()),
    }
}
