//! Sets a session up: its link to the client, and the threads beside the dispatcher.

use std::os::fd::OwnedFd;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use outboard_link::Link;
use outboard_protocol::supervisor::{Channel, Order};

use super::orders::{Adoption, obey};
use super::piece_cache::TenantCache;
use super::worker::{Grant, Worker};
use crate::connection::{ServerChannel, wake_dispatcher, wake_dispatcher_through};
use crate::driver::{Driver, notify_of_callbacks};

/// Serves the session that `order` starts, until its client leaves. An error is one line for the server's log.
///
/// The process must end afterwards. That is what frees the GPU, whatever is still running on it.
pub fn serve(
    driver: &'static Driver,
    order: Order,
    mut files: Vec<OwnedFd>,
    orders: Channel,
    server: ServerChannel,
    adoption: Option<Adoption>,
) -> Result<()> {
    let Order::Start { devices, credentials, grace, cache_bytes, max_handles, .. } = order else {
        bail!("the first order was not to start")
    };
    server.start_session(devices.len());
    let (link, acceptor) = match credentials {
        Some(credentials) => {
            let (link, acceptor) = Link::tls_worker(&credentials, grace).context("cannot make the link")?;
            let server = server.clone();
            acceptor.observe(move |event| server.report_connection(event));
            (link, Some(acceptor))
        }
        None => {
            let socket = files.pop().context("the server sent no socket")?;
            (Link::shared_memory_worker(socket).context("cannot make the link")?, None)
        }
    };
    let for_orders = server.clone();
    thread::Builder::new()
        .name("orders".into())
        .spawn(move || obey(orders, &for_orders, acceptor.as_ref(), adoption))?;
    start_watchdog(&link, server.clone())?;

    let cache = files.pop().map(|file| TenantCache::new(file.into(), cache_bytes));
    let Link { writer, reader, handle, shared_file } = link;
    let worker = Worker::new(driver, server, writer, shared_file, Grant { devices, cache, max_handles });
    let worker = worker.map_err(|error| anyhow!("cannot set up the worker: {error}"))?;
    wake_dispatcher_through(handle.clone());
    notify_of_callbacks(wake_dispatcher);
    // The driver may still be using the worker's buffers when the session ends, so the worker is never dropped.
    let worker = Box::leak(Box::new(worker));
    worker.run(reader, &handle).map_err(|error| anyhow!("{error}"))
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
