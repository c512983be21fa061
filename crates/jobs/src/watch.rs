//! Watching one server during a job, on a thread of its own, so that a silent server delays nothing else.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use outboard_link::Address;
use outboard_pool::Connection;
use outboard_wire::control::ListGpus;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Up,
    Draining,
    /// With the reason.
    Down(String),
}

/// Looks at the server regularly, and at once for each slot that is sent. `report` gets that slot back, with what was
/// seen. It ends when the sender is dropped.
pub fn start(server: Address, report: impl Fn(Health, Option<usize>) + Send + 'static) -> Sender<usize> {
    let (sender, slots) = mpsc::channel();
    std::thread::spawn(move || {
        let mut kept: Option<Connection> = None;
        loop {
            let first = match slots.recv_timeout(INTERVAL) {
                Err(RecvTimeoutError::Disconnected) => return,
                slot => slot.ok(),
            };
            let asking: Vec<usize> = first.into_iter().chain(slots.try_iter()).collect();
            // A connection that broke counts, even if a new one would work: the server may have been restarted.
            let connection = kept.take().map_or_else(|| Connection::open(&server), Ok);
            let health = match connection.and_then(|mut it| Ok((it.ask(&ListGpus {})?, it))) {
                Ok((list, connection)) => {
                    kept = Some(connection);
                    if list.draining { Health::Draining } else { Health::Up }
                }
                Err(error) => Health::Down(error.to_string()),
            };
            report(health.clone(), None);
            asking.into_iter().for_each(|slot| report(health.clone(), Some(slot)));
        }
    });
    sender
}
