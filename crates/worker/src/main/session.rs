//! Sets a session up: its link to the client, and the threads beside the dispatcher.

use std::os::fd::{AsRawFd, OwnedFd};
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use outboard_link::{Acceptor, Link};
use outboard_protocol::supervisor::{Channel, Order, WorkerMessage};

use super::piece_cache::TenantCache;
use super::worker::{Grant, Worker};
use crate::connection::{ServerChannel, post_directive, wake_dispatcher, wake_dispatcher_through};
use crate::driver::{Driver, exit_at_once, notify_of_callbacks};
use crate::vram::post_spill_file;

/// Serves the session that `order` starts, until its client leaves. An error is one line for the server's log.
///
/// The process must end afterwards. That is what frees the GPU, whatever is still running on it.
pub fn serve(
    driver: &'static Driver,
    order: Order,
    mut files: Vec<OwnedFd>,
    orders: Channel,
    server: ServerChannel,
) -> Result<()> {
    let Order::Start { devices, credentials, grace, cache_bytes, max_handles, .. } = order else {
        bail!("the first order was not to start")
    };
    let (link, acceptor) = match credentials {
        Some(credentials) => {
            let (link, acceptor) = Link::tls_worker(&credentials, grace).context("cannot make the link")?;
            let server = server.clone();
            acceptor.observe(move |event| {
                let _ = server.tell(&WorkerMessage::ConnectionEvent(event));
            });
            (link, Some(acceptor))
        }
        None => {
            let socket = files.pop().context("the server sent no socket")?;
            (Link::shared_memory_worker(socket).context("cannot make the link")?, None)
        }
    };
    thread::Builder::new().name("orders".into()).spawn(move || obey(&orders, acceptor))?;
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
        server.tell(&WorkerMessage::Finishing)
    })?;
    Ok(())
}

/// Carries out the server's orders, and ends the process when the server closes their socket.
fn obey(orders: &Channel, acceptor: Option<Acceptor>) {
    while let Ok((order, files)) = orders.receive() {
        match (order, &acceptor) {
            (Order::Connection, Some(acceptor)) => {
                for socket in files {
                    log::debug!("took a connection as descriptor {}", socket.as_raw_fd());
                    acceptor.accept(socket);
                }
            }
            (Order::Directive(directive), _) => post_directive(directive),
            (Order::Spill, _) => {
                for file in files {
                    post_spill_file(file.into());
                }
            }
            (Order::Connection, None) | (Order::Start { .. }, _) => {
                log::warn!("a worker was given an order that does not apply to it");
            }
        }
    }
    exit_at_once(1)
}
