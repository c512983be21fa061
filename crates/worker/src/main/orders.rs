//! The thread that carries out the server's orders. When the server has gone, this thread waits for the next one.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use outboard_protocol::control::ReadError;
use outboard_protocol::supervisor::{Adopt, Channel, Order, ParkOutcome, WorkerMessage};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::errands::start_procedure;
use super::moving::{Group, TlsEnd, depart};
use super::parking::park;
use crate::connection::{ServerChannel, post_busy_words};
use crate::driver::exit_at_once;
use crate::peers;
use crate::vram::post_spill_file;

/// How often a worker with no server looks whether it should give up.
const LOOK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
/// How long a worker with no server may go on after its client has gone, as a call may never return.
const LAST_CALLS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server that has connected may take to send its first message.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

/// What lets a worker outlive its server.
pub struct Adoption {
    /// The socket to which the next server connects.
    pub listener: UnixListener,
    /// How long to wait for that server.
    pub max_outage: Duration,
}

/// Carries out the orders of one server after another, and ends the process when no further server comes.
pub fn obey(mut orders: Channel, server: &ServerChannel, tls: Option<&TlsEnd>, mut adoption: Option<Adoption>) {
    // Only an order ends an outage. So servers that fail to start, one after another, keep no worker waiting for ever.
    let mut outage_began = None;
    loop {
        match orders.receive() {
            Ok((order, files)) => {
                outage_began = None;
                carry_out(order, files, server, tls);
            }
            Err(error) if is_hang_up(&error) => {
                server.note_server_gone();
                let since = *outage_began.get_or_insert_with(Instant::now);
                let Some(next) = adoption.as_mut().and_then(|it| it.await_server(server, since)) else { break };
                orders = next;
            }
            Err(error) => {
                log::error!("a worker cannot read its server's order: {error}");
                break;
            }
        }
    }
    exit_at_once(1)
}

fn is_hang_up(error: &ReadError) -> bool {
    let ReadError::Io(error) = error else { return false };
    matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset)
}

fn carry_out(order: Order, files: Vec<OwnedFd>, server: &ServerChannel, tls: Option<&TlsEnd>) {
    match (order, tls) {
        (Order::Park, _) => {
            if start_procedure("parking", park).is_err() {
                server.report_parking(ParkOutcome::NoHostMemory);
            }
        }
        (Order::Depart { group }, _) => {
            for socket in files {
                let (for_thread, tls) = (server.clone(), tls.cloned());
                if let Err(error) =
                    start_procedure("departure", move |it| depart(it, &for_thread, socket, tls, Group(group)))
                {
                    server
                        .tell(&WorkerMessage::Stayed { reason: format!("its worker cannot start a thread: {error}") });
                }
            }
        }
        (Order::Connection, Some((_, acceptor))) => {
            for socket in files {
                log::debug!("took a connection as descriptor {}", socket.as_raw_fd());
                acceptor.accept(socket);
            }
        }
        (Order::ExpectPeer(end, key), _) => peers::expect(end, key),
        (Order::IncomingPeer(id), _) => files.into_iter().for_each(|socket| peers::take_incoming(id, socket)),
        (Order::OutgoingPeer(end, key), _) => files.into_iter().for_each(|it| peers::take_outgoing(end, key, it)),
        (Order::Directive(directive), _) => server.follow(directive),
        (Order::BusyWords, _) => files.into_iter().for_each(post_busy_words),
        (Order::Spill, _) => {
            for file in files {
                if let Ok(copy) = file.try_clone() {
                    server.keep_spill_file(copy);
                }
                post_spill_file(file.into());
            }
        }
        (Order::Connection, None) | (Order::Start { .. }, _) => {
            log::warn!("a worker was given an order that does not apply to it");
        }
    }
}

impl Adoption {
    /// Waits until a server has adopted this worker, and returns the socket of its orders. Returns `None` once the
    /// outage has lasted too long, or the client has gone.
    fn await_server(&mut self, server: &ServerChannel, outage_began: Instant) -> Option<Channel> {
        loop {
            let is_abandoned = server.client_left().is_some_and(|left| left.elapsed() >= LAST_CALLS_TIMEOUT);
            if is_abandoned || outage_began.elapsed() >= self.max_outage {
                return None;
            }
            let polled = rustix::event::poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], Some(&LOOK_INTERVAL));
            if polled == Ok(1) {
                match self.accept_server(server) {
                    Ok(orders) => return Some(orders),
                    Err(error) => log::warn!("a server failed to adopt this worker: {error:#}"),
                }
            }
        }
    }

    fn accept_server(&mut self, server: &ServerChannel) -> Result<Channel> {
        let (socket, _) = self.listener.accept()?;
        let orders = Channel::from(OwnedFd::from(socket));
        orders.socket().set_read_timeout(Some(GREETING_TIMEOUT))?;
        let (Adopt { max_outage }, files) = orders.receive()?;
        orders.socket().set_read_timeout(None)?;
        let [messages, log] = <[OwnedFd; 2]>::try_from(files).map_err(|_| anyhow!("it sent no socket and no log"))?;
        outboard_base::logging::redirect(log.into());
        server.change_server(&orders, messages.into())?;
        self.max_outage = max_outage;
        Ok(orders)
    }
}
