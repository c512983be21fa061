//! `outboard each`: running one command on every GPU, as the ranks of one program.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use outboard_jobs::groups::GpuGroup;
use outboard_jobs::plan::{Coupling, Environment, Plan};
use outboard_jobs::records::{JobKind, Spec};
use outboard_jobs::show::Show;
use outboard_jobs::store::Store;
use outboard_jobs::template::Template;
use outboard_jobs::{gpus, runner};

use crate::fan_out::{Options, check_program};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Print each rank's output whole and in order, and not line by line
    #[arg(long)]
    group: bool,
    /// Do not put the rank before each line
    #[arg(long)]
    no_tag: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Runs the command once on each GPU.
pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(status) = args.options.hand_over()? {
        return Ok(status);
    }
    let start = Instant::now();
    let template = Template::literal(&args.command);
    check_program(&template)?;
    let mut gpus = gpus::choose_for_ranks(&args.options.target.servers()?, &args.options.wanted())?;
    args.options.class.require_allowed(gpus.iter().map(|gpu| &gpu.address))?;
    // The same pool gives the same ranks, whatever its load.
    gpus.sort_by_key(|chosen| (chosen.gpu.server.clone(), chosen.gpu.index));

    let store = Store::open_default()?;
    let folder = std::env::current_dir().context("cannot find the current folder")?;
    let claim = store.create(&Spec {
        kind: JobKind::Each,
        command: args.command,
        marker: None,
        columns: Vec::new(),
        folder,
    })?;
    let ranks = (0..gpus.len()).map(|rank| vec![rank.to_string().into()]);
    let tasks = store.assign_tasks(&claim, ranks.collect())?;

    let show = if args.group { Show::InOrder } else { Show::Lines };
    let plan = args.options.plan(claim.job, template, tasks, show)?;
    let mut plan = Plan { coupling: Coupling::Ranks, tag_lines: !args.no_tag, show_progress: false, ..plan };
    plan.environment.extend(shared_variables(gpus.len())?);
    // A rank whose own server is on this machine needs the plugin too, if another rank does.
    let plugin = outboard_pool::nccl::plugin_variable(gpus.iter().map(|gpu| &gpu.address));
    plan.environment.extend(plugin.map(|(name, value)| (name, value.into())));
    args.options.begin(&store, &claim)?;
    let summary = runner::run(&plan, &GpuGroup::singles(&gpus), &store)?;
    drop(claim);
    args.options.conclude(&store, &plan, &summary, start.elapsed())
}

/// Returns the variables that `torch.distributed` reads, and that are the same for all ranks.
fn shared_variables(rank_count: usize) -> Result<Environment> {
    let mut variables: Environment = vec![
        ("OUTBOARD_WORLD_SIZE", rank_count.to_string().into()),
        ("WORLD_SIZE", rank_count.to_string().into()),
        // Programs take LOCAL_RANK for their device's number, so each rank is a node of one GPU.
        ("LOCAL_RANK", "0".into()),
        ("LOCAL_WORLD_SIZE", "1".into()),
        // All ranks are on this machine.
        ("MASTER_ADDR", "127.0.0.1".into()),
    ];
    let defaults: [(&str, OsString); 4] = [
        ("MASTER_PORT", free_port()?.to_string().into()),
        ("GLOO_SOCKET_IFNAME", "lo".into()),
        ("NCCL_SOCKET_IFNAME", "lo".into()),
        // Python would hold its lines back, as they go to a pipe.
        ("PYTHONUNBUFFERED", "1".into()),
    ];
    variables.extend(defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    Ok(variables)
}

fn free_port() -> Result<u16> {
    let address = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).and_then(|listener| listener.local_addr());
    Ok(address.context("cannot find a free port for the ranks to meet at")?.port())
}
