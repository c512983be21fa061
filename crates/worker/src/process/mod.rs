//! A worker process: it starts the driver, waits as a spare, serves one session, and exits. It never outlives its server.

mod inventory;
mod jit_cache;
mod sandbox;
mod supervisor;
mod trial;

use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};

use crate::{Driver, Grant, GrantedDevice};
use anyhow::{Context, Result, anyhow, bail};
use outboard_link::{Acceptor, Link};
use outboard_protocol::supervisor::{Assignment, Channel, Inventory, Order, Setup, Simulation, Started, WorkerMessage};

pub use inventory::check;
use jit_cache::JitCache;
pub use sandbox::ServerConventions;

/// Runs this process as a worker of the server that started it. The process must have one thread.
pub fn main(conventions: ServerConventions) -> ! {
    let _ = rustix::thread::set_name(c"outboard-worker");
    // A session takes over descriptors 1 and 2, to pass on what kernels print.
    let log = std::io::stderr().as_fd().try_clone_to_owned().ok().map(Into::into);
    outboard_base::logging::init_with("worker", log::LevelFilter::Warn, log);
    std::panic::set_hook(Box::new(|panic| {
        outboard_base::logging::log_panic(panic);
        // Without this thread, the client could wait for ever.
        exit(101)
    }));
    exit(live(conventions).map_or_else(|error| (log::error!("{error:#}"), 1).1, |()| 0))
}

/// Skips the driver's exit handlers, which wait for running kernels.
fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

fn live(conventions: ServerConventions) -> Result<()> {
    let server = rustix::process::getppid().context("a worker is started by a server")?;
    let orders = Channel::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let (setup, files) = orders.receive::<Setup>().context("a worker is started by a server, not by hand")?;
    let mut files = files.into_iter();
    let notices = supervisor::Server::new(files.next().context("the server sent no socket")?.into());

    let spare_jit_cache = setup.sandbox.as_ref().and_then(|sandbox| sandbox.spare_jit_cache.as_deref());
    // SAFETY: no thread has been started yet.
    let jit_cache = spare_jit_cache.map(|folder| unsafe { JitCache::start_with(folder) }).transpose()?;
    let started = start(&setup, conventions, files.next(), server);
    let report: Started =
        started.as_ref().map(|(_, inventory)| inventory.clone()).map_err(|error| format!("{error:#}"));
    // Each of these means that the server has no more use for this worker.
    let (Ok(()), Ok((driver, _))) = (notices.tell(&report), started) else {
        return Ok(());
    };
    let Ok((order, mut files)) = orders.receive() else { return Ok(()) };
    let tenants_folder = files.pop_if(|_| matches!(order, Order::Start { has_jit_cache: true, .. }));
    jit_cache.map_or(Ok(()), |cache| cache.turn_to(tenants_folder))?;

    let error = serve(driver, order, files, orders, notices.clone()).err().map(|error| format!("{error:#}"));
    let _ = notices.tell(&WorkerMessage::Leaving { error });
    Ok(())
}

fn start(
    setup: &Setup,
    conventions: ServerConventions,
    counts: Option<OwnedFd>,
    server: rustix::process::Pid,
) -> Result<(&'static Driver, Inventory)> {
    // Loading starts no thread, and shows the sandbox where the driver's libraries are.
    let driver = match &setup.simulation {
        Some(simulation) => simulator(simulation, counts),
        None => Driver::nvidia().map_err(|error| anyhow!("{error}"))?,
    };
    let confinement = setup.sandbox.as_ref().map(|sandbox| sandbox::enter(sandbox, conventions)).transpose()?;
    // After the sandbox, as a change of user undoes it.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    if rustix::process::getppid() != Some(server) {
        return Err(std::io::Error::from(rustix::io::Errno::SRCH).into());
    }
    let simulated = setup.simulation.is_some();
    let inventory = inventory::take(driver, simulated, setup.assignment == Assignment::Probe && !simulated)?;
    let trial_failure = (setup.assignment == Assignment::Trial)
        .then(|| trial::exercise(driver).err())
        .flatten()
        .map(|error| error.to_string());
    if setup.assignment == Assignment::Session && outboard_protocol::supervisor::spare_holds_context(&inventory.cards) {
        // SAFETY: the pointer is to a temporary of the type that the call writes. If it fails, the session tries again.
        unsafe { (driver.cuDevicePrimaryCtxRetain)(&mut std::ptr::null_mut(), 0) };
    }
    Ok((driver, Inventory { confinement, trial_failure, ..inventory }))
}

fn simulator(simulation: &Simulation, counts: Option<OwnedFd>) -> &'static Driver {
    let &Simulation { devices, memory_bytes, compute_capability, identity, skip_unknown_kernels } = simulation;
    // By way of a descriptor that stays open, the file needs no name that a sandbox would have to allow.
    let ledger = counts.map(|file| format!("/proc/self/fd/{}", file.into_raw_fd()).into());
    let config =
        outboard_sim::Config { devices, memory_bytes, compute_capability, identity, ledger, skip_unknown_kernels };
    outboard_sim::configure(config);
    // SAFETY: the simulator's functions are those of `cuda.h`, and are part of this executable.
    unsafe { Driver::from_symbols(outboard_sim::symbol) }
}

fn serve(
    driver: &'static Driver,
    order: Order,
    mut files: Vec<OwnedFd>,
    orders: Channel,
    notices: supervisor::Server,
) -> Result<()> {
    let Order::Start { devices, credentials, grace, cache_bytes, max_handles, .. } = order else {
        bail!("the first order was not to start")
    };
    let (link, acceptor) = match credentials {
        Some(credentials) => Link::tls_worker(&credentials, grace).map(|(link, acceptor)| (link, Some(acceptor))),
        None => Link::shared_memory_worker(files.pop().context("the server sent no socket")?).map(|link| (link, None)),
    }
    .context("cannot make the link")?;
    if let Some(acceptor) = &acceptor {
        let server = notices.clone();
        acceptor.observe(move |contact| _ = server.tell(&WorkerMessage::ConnectionEvent(contact)));
    }
    std::thread::Builder::new().name("orders".into()).spawn(move || obey(&orders, acceptor))?;
    // The dispatcher sees that its client has gone only after all the calls that it left.
    let (handle, server) = (link.handle.clone(), notices.clone());
    std::thread::Builder::new().name("watchdog".into()).spawn(move || {
        handle.wait_until_ended();
        server.tell(&WorkerMessage::Finishing)
    })?;
    let devices = devices.iter().map(|it| GrantedDevice {
        ordinal: it.ordinal,
        memory_bytes: it.memory_bytes,
        context_bytes: it.context_bytes,
    });
    let cache = files.pop().map(|file| (file.into(), cache_bytes));
    let grant = Grant { devices: devices.collect(), cache, max_handles };
    crate::serve(driver, link, grant, Box::new(notices)).map_err(|error| anyhow!(error))
}

fn obey(orders: &Channel, acceptor: Option<Acceptor>) {
    while let Ok((order, files)) = orders.receive() {
        match (order, &acceptor) {
            (Order::Connection, Some(acceptor)) => files.into_iter().for_each(|socket| {
                log::debug!("took a connection as descriptor {}", socket.as_raw_fd());
                acceptor.accept(socket);
            }),
            (Order::Directive(terms), _) => crate::post_terms(terms),
            (Order::Spill, _) => files.into_iter().for_each(|file| crate::post_spill_file(file.into())),
            _ => log::warn!("a worker was given an order that does not apply to it"),
        }
    }
    exit(1)
}
