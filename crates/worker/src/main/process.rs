//! The life of a worker process: it starts the driver, waits as a spare, serves one session, and exits.
//!
//! Only a worker that has a session outlives its server, so that the next server can adopt it.

use std::io;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};

use anyhow::{Context, Result, anyhow, ensure};
use outboard_protocol::supervisor::{Channel, Inventory, Order, Setup, Simulation, Started, WorkerMessage};
use rustix::process::{Pid, Signal};

use super::orders::Adoption;
use super::{inventory, session};
use crate::connection::ServerChannel;
use crate::driver::{Driver, exit_at_once, mps, placement};
use crate::sandbox::{self, JitCache, ServerConventions};

/// The exit status after a panic, as for any Rust program.
const PANIC_STATUS: i32 = 101;

/// Runs this process as a worker of the server that started it. No other thread may have been started.
pub fn main(conventions: ServerConventions) -> ! {
    let _ = rustix::thread::set_name(c"outboard-worker");
    // The log gets a descriptor of its own, since a session takes over standard error to catch what kernels print.
    let log = io::stderr().as_fd().try_clone_to_owned().ok().map(Into::into);
    outboard_base::logging::init_with("worker", log::LevelFilter::Warn, log);
    std::panic::set_hook(Box::new(|panic| {
        outboard_base::logging::log_panic(panic);
        // Without the thread that has panicked, the client could wait for ever.
        exit_at_once(PANIC_STATUS)
    }));
    if let Err(error) = run(conventions) {
        log::error!("{error:#}");
        exit_at_once(1);
    }
    exit_at_once(0)
}

fn run(conventions: ServerConventions) -> Result<()> {
    let server_pid = rustix::process::getppid().context("a worker is started by a server")?;
    let orders = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (setup, files) = orders.receive::<Setup>().context("a worker is started by a server, not by hand")?;
    let mut files = files.into_iter();
    let messages = files.next().context("the server sent no socket")?;
    if setup.uses_mps {
        mps::use_helper(files.next().context("the server sent no connection for MPS")?);
    }
    let simulator_ledger = files.next();
    let server = ServerChannel::new(messages.into(), simulator_ledger.as_ref().map(OwnedFd::try_clone).transpose()?);

    let spare_jit_cache = setup.sandbox.as_ref().and_then(|sandbox| sandbox.spare_jit_cache.as_deref());
    let jit_cache = spare_jit_cache.map(JitCache::start_with).transpose()?;
    let (driver, inventory) = match start_driver(&setup, conventions, simulator_ledger, server_pid) {
        Ok(started) => started,
        Err(error) => {
            server.tell(&Started::Err(format!("{error:#}")));
            return Ok(());
        }
    };
    server.tell(&Started::Ok(inventory));
    // A server that has no more use for this worker closes its sockets.
    let Ok((order, mut files)) = orders.receive() else { return Ok(()) };
    let mut adoption = None;
    if let Order::Start { max_outage: Some(max_outage), .. } = order {
        let listener = files.pop().context("the server sent no socket to listen on")?.into();
        adoption = Some(Adoption { listener, max_outage });
        rustix::process::set_parent_process_death_signal(None)?;
    }
    let tenants_jit_cache = files.pop_if(|_| matches!(order, Order::Start { has_jit_cache: true, .. }));
    if let Some(jit_cache) = jit_cache {
        jit_cache.switch_to(tenants_jit_cache)?;
    }

    let served = session::serve(driver, order, files, orders, server.clone(), adoption);
    // The server kills a worker as soon as it has said that it is leaving.
    mps::leave();
    server.tell(&WorkerMessage::Leaving { error: served.err().map(|error| format!("{error:#}")) });
    Ok(())
}

/// Loads the driver, enters the sandbox, initialises the driver there, and does what the assignment asks ahead.
fn start_driver(
    setup: &Setup,
    conventions: ServerConventions,
    simulator_ledger: Option<OwnedFd>,
    server_pid: Pid,
) -> Result<(&'static Driver, Inventory)> {
    placement::use_arena(setup.arena);
    // Loading starts no thread, and shows the sandbox where the driver's libraries are.
    let driver = match &setup.simulation {
        Some(simulation) => simulator(simulation, simulator_ledger),
        None => Driver::nvidia().map_err(|error| anyhow!("{error}"))?,
    };
    let confinement = setup.sandbox.as_ref().map(|sandbox| sandbox::enter(sandbox, conventions)).transpose()?;
    // This comes after the sandbox, since a change of user undoes it.
    die_with(server_pid)?;
    let inventory = Inventory { confinement, ..inventory::take(driver, setup)? };
    ensure!(!setup.uses_mps || mps::is_client(), "the driver does not connect to MPS");
    if let Some(ordinal) = setup.warm_gpu {
        // If this fails, the session tries again.
        let _ = driver.retain_primary_context(ordinal as i32);
    }
    placement::finish_starting();
    Ok((driver, inventory))
}

/// Has this process killed when its server ends. Fails if the server has ended already.
fn die_with(server_pid: Pid) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::process::getppid() == Some(server_pid) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
}

/// Returns the simulator. `ledger` is the file in which the simulators of all workers count memory.
fn simulator(simulation: &Simulation, ledger: Option<OwnedFd>) -> &'static Driver {
    let &Simulation { devices, memory_bytes, compute_capability, identity, skip_unknown_kernels } = simulation;
    // By way of a descriptor that stays open, the file needs no name that a sandbox would have to allow.
    let ledger = ledger.map(|file| format!("/proc/self/fd/{}", file.into_raw_fd()).into());
    Driver::simulated(outboard_sim::Config {
        devices,
        memory_bytes,
        compute_capability,
        identity,
        ledger,
        skip_unknown_kernels,
    })
}
