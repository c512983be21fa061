//! Sets a session up: its link to the client, and the threads beside the dispatcher.

use std::os::fd::OwnedFd;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use outboard_link::Link;
use outboard_protocol::supervisor::{Channel, Order};

use super::errands::start_procedure;
use super::moving::{Arrival, arrive};
use super::orders::{Adoption, obey};
use super::piece_cache::TenantCache;
use super::worker::{Grant, Reading, Worker};
use crate::connection::{ServerChannel, wake_dispatcher, wake_dispatcher_through};
use crate::driver::{Driver, notify_of_callbacks};

/// Serves the session that `order` starts, until its client leaves. An error is one line for the server's log.
///
/// The process must end afterwards. That is what frees the GPU, whatever is still running on it.
pub fn serve(
    driver: &'static Driver,
    order: Order,
    files: Vec<OwnedFd>,
    orders: Channel,
    server: ServerChannel,
    adoption: Option<Adoption>,
) -> Result<()> {
    let Order::Start { devices, mut credentials, grace, cache_bytes, max_handles, new_place, .. } = order else {
        bail!("the first order was not to start")
    };
    let is_arriving = new_place.is_some();
    server.start_session(devices.len(), is_arriving);
    let mut files = files.into_iter();
    let mut take_socket = || files.next().context("the server sent no socket");
    let mut arrival = None;
    let mut files_of_link = Vec::new();
    if is_arriving {
        let (opened, files) =
            Arrival::open(take_socket()?).map_err(anyhow::Error::msg).context("it did not move here")?;
        credentials = opened.credentials();
        arrival = Some(opened);
        files_of_link = files;
    }
    let (link, tls) = match credentials {
        Some(credentials) => {
            let (link, acceptor) = Link::tls_worker(&credentials, grace).context("cannot make the link")?;
            let server = server.clone();
            acceptor.observe(move |event| server.report_connection(event));
            (link, Some((credentials, acceptor)))
        }
        None if is_arriving => (Link::shared_memory_successor(files_of_link).context("cannot make the link")?, None),
        None => (Link::shared_memory_worker(take_socket()?).context("cannot make the link")?, None),
    };
    if is_arriving {
        link.handle.suspend();
    }
    let for_orders = server.clone();
    thread::Builder::new().name("orders".into()).spawn(move || obey(orders, &for_orders, tls.as_ref(), adoption))?;
    start_watchdog(&link, server.clone())?;

    let cache = files.next().map(|file| TenantCache::new(file.into(), cache_bytes));
    let worker = Worker::new(driver, server.clone(), link, Grant { devices, cache, max_handles });
    let worker = worker.map_err(|error| anyhow!("cannot set up the worker: {error}"))?;
    // The driver may still be using the worker's buffers when the session ends, so the worker is never dropped.
    let worker = Box::leak(Box::new(worker));
    wake_dispatcher_through(worker.link.clone());
    notify_of_callbacks(wake_dispatcher);
    if let Some((arrival, new_place)) = arrival.zip(new_place) {
        worker.reading = Reading::Stopped;
        worker.client.is_muted = true;
        start_procedure("arrival", move |errands| arrive(errands, &server, arrival, &new_place))?;
    }
    worker.run().map_err(|error| anyhow!("{error}"))
}

/// Starts the thread that tells the server as soon as the client has gone. The dispatcher sees that only after all the
/// calls that the client has left.
fn start_watchdog(link: &Link, server: ServerChannel) -> Result<()> {
    let handle = link.handle.clone();
    thread::Builder::new().name("watchdog".into()).spawn(move || {
        handle.wait_until_ended();
        server.report_client_gone();
    })?;
    Ok(())
}
