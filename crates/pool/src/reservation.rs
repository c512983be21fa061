//! Keeping the reservation of a job's GPUs while its program runs.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use outboard_link::Address;
use outboard_protocol::control::Reason;
use outboard_protocol::control::queue::{Release, Renew};

use crate::choose::Choice;
use crate::connection::Connection;

/// How often a reservation is renewed. A server keeps it for ten times as long.
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// How long a command that has finished waits for its server to confirm the release.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// The GPUs that are reserved for a job, for as long as this lives.
pub struct Reservation {
    /// The head that has granted the GPUs.
    pub head: Address,
    /// The GPUs' server.
    pub server: Address,
    gpus: Vec<u32>,
    /// Tells the renewing thread to release the GPUs.
    stop: mpsc::Sender<()>,
    /// Closes when that thread has ended.
    released: mpsc::Receiver<()>,
}

impl Reservation {
    pub(crate) fn keep(head: Address, server: Address, gpus: Vec<u32>, job: String) -> io::Result<Reservation> {
        let (stop, stopped) = mpsc::channel();
        let (alive, released) = mpsc::channel::<()>();
        let address = server.clone();
        std::thread::Builder::new().spawn(move || {
            renew_until_stopped(&address, job, &stopped);
            drop(alive);
        })?;
        Ok(Reservation { head, server, gpus, stop, released })
    }

    /// Returns the GPUs.
    pub fn choices(&self) -> Vec<Choice> {
        self.gpus.iter().map(|&gpu| Choice { server: self.server.clone(), gpu }).collect()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.released.recv_timeout(RELEASE_TIMEOUT);
    }
}

/// Renews a job's reservation, and at last releases it. A server that does not answer is tried again the next time.
fn renew_until_stopped(server: &Address, job: String, stopped: &mpsc::Receiver<()>) {
    let mut kept: Option<Connection> = None;
    loop {
        let is_over = stopped.recv_timeout(RENEW_EVERY) != Err(RecvTimeoutError::Timeout);
        let connection = kept.take().map_or_else(|| Connection::open(server), Ok);
        if is_over {
            let _ = connection.and_then(|mut connection| connection.ask(&Release { job }));
            return;
        }
        let Ok(mut connection) = connection else { continue };
        match connection.ask(&Renew { job: job.clone() }) {
            Ok(_) => kept = Some(connection),
            Err(error) if error.reason() == Some(Reason::NotFound) => return log::warn!("{error}"),
            Err(_) => {}
        }
    }
}
