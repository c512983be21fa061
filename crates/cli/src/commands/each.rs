//! `outboard each`.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use outboard_jobs::report::Show;
use outboard_jobs::runner::{self, Plan};
use outboard_jobs::store::{Spec, Store};
use outboard_jobs::template::Template;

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

/// What `torch.distributed` reads, and is the same for all ranks.
fn world(size: usize) -> Result<Vec<(&'static str, OsString)>> {
    let free = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).and_then(|listener| listener.local_addr());
    let port = free.context("cannot find a free port for the ranks to meet at")?.port().to_string();
    let size = size.to_string();
    // Programs take LOCAL_RANK for their device's number, so each rank is a node of one GPU.
    let fixed =
        [("OUTBOARD_WORLD_SIZE", &*size), ("WORLD_SIZE", &size), ("LOCAL_RANK", "0"), ("LOCAL_WORLD_SIZE", "1")];
    // All ranks are on this machine. Python would hold their lines back, as they go to a pipe.
    let defaults = [("MASTER_PORT", &*port), ("GLOO_SOCKET_IFNAME", "lo"), ("PYTHONUNBUFFERED", "1")];
    let defaults = defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    let all = fixed.into_iter().chain([("MASTER_ADDR", "127.0.0.1")]).chain(defaults);
    Ok(all.map(|(name, value)| (name, value.into())).collect())
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (start, template) = (Instant::now(), Template::literal(&args.command));
    check_program(&template)?;
    let mut seats = runner::seats_for_ranks(&args.options.target.servers()?, &args.options.wanted())?;
    // The same pool gives the same ranks, whatever its load.
    seats.sort_by_key(|seat| (seat.gpu.server.clone(), seat.gpu.index));
    let mut store = Store::usual()?;
    let folder = std::env::current_dir().context("cannot find the current folder")?;
    let claim = store.create(&Spec { kind: "each".into(), command: args.command, marker: None, folder })?;
    let tasks = store.enter(&claim, (0..seats.len()).map(|rank| vec![rank.to_string().into()]).collect())?;
    let plan = args.options.plan(claim.job, template, tasks, if args.group { Show::InOrder } else { Show::Lines })?;
    let mut plan = Plan { ranks: true, tag: !args.no_tag, progress: false, ..plan };
    plan.environment.extend(world(seats.len())?);
    let summary = runner::run(&plan, &seats, &store)?;
    drop(claim);
    args.options.conclude(&store, &plan, &summary, start.elapsed())
}
