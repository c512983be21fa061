//! Waiting in the queue for GPUs, and keeping their reservation while a program runs.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use outboard_base::threads::at_once;
use outboard_link::Address;
use outboard_pool::choose::Choice;
use outboard_pool::{Connection, ControlError, members};
use outboard_protocol::control::Reason;
use outboard_protocol::control::queue::{Enqueue, Grant, Release, Renew, Standing};

use crate::output;
use crate::target::{greet, no_head};

/// How long a job may wait before that is mentioned, or `--no-wait` gives up. The head hears of a free GPU only with
/// its server's next report.
const REPORT_DELAY: Duration = Duration::from_millis(2500);
/// The pause between two questions for each place in the queue, and the longest pause.
const PAUSE_PER_PLACE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// How long the head may take to answer, which includes dialling the server of the granted GPUs.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(40);
/// How often a reservation is renewed. A server keeps it for ten times as long.
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// How long a command that has finished waits for its server to confirm the release.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// Whether a job waits for GPUs that are not free.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// The job waits.
    Wait,
    /// The command fails instead.
    NoWait,
}

/// The GPUs that are reserved for a job, for as long as this lives.
pub struct Reservation {
    /// The GPUs' server.
    pub server: Address,
    gpus: Vec<u32>,
    /// Tells the renewing thread to release the GPUs.
    stop: mpsc::Sender<()>,
    /// Closes when that thread has ended.
    released: mpsc::Receiver<()>,
}

impl Reservation {
    fn keep(server: Address, gpus: Vec<u32>, job: String) -> Result<Reservation> {
        let (stop, stopped) = mpsc::channel();
        let (alive, released) = mpsc::channel::<()>();
        let address = server.clone();
        std::thread::Builder::new().spawn(move || {
            renew_until_stopped(&address, job, &stopped);
            drop(alive);
        })?;
        Ok(Reservation { server, gpus, stop, released })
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
            Err(error) if error.reason() == Some(Reason::NotFound) => return output::note(error.to_string()),
            Err(_) => {}
        }
    }
}

/// Puts a job in the queue of each head among `servers`, and returns the first GPUs that one of them grants.
pub fn wait(servers: &[Address], mut request: Enqueue, patience: Patience) -> Result<Reservation> {
    let start = Instant::now();
    let mut failures = Vec::new();
    let mut heads = Vec::<Connection>::new();
    for greeted in at_once(servers, greet) {
        match greeted {
            Ok(connection) if heads.iter().any(|known| known.is_to_same_server(&connection)) => {}
            Ok(connection) => heads.push(connection),
            Err(error) => failures.push(error),
        }
    }
    let mut last_news = String::new();
    loop {
        request.waited_ms = start.elapsed().as_millis() as u64;
        let mut best: Option<Standing> = None;
        let mut outage = None;
        for mut head in std::mem::take(&mut heads) {
            match head.ask_within(&request, ANSWER_TIMEOUT, &mut Vec::new()) {
                Ok(Standing { grant: Some(grant), .. }) => return take(head.address(), grant, request.job),
                Ok(standing) => best = best.into_iter().chain([standing]).min_by_key(|it| it.place),
                Err(error @ ControlError::Refused { .. }) => {
                    failures.push(error);
                    continue;
                }
                Err(error) => outage = Some(error),
            }
            heads.push(head);
        }
        let news = match (&best, outage) {
            (Some(Standing { place, reason, .. }), _) => format!("number {place} in the queue: {reason}"),
            (None, Some(error)) => format!("the pool's head is away: {error}"),
            (None, None) => return Err(no_head(failures)),
        };
        if start.elapsed() >= REPORT_DELAY && news != last_news {
            if patience == Patience::NoWait {
                bail!("the job would wait, and be {news}; ask for less, or leave out --no-wait");
            }
            output::note(format!("waiting; {news}"));
            last_news = news;
        }
        let pause = best.map_or(LONGEST_PAUSE / 3, |standing| PAUSE_PER_PLACE * standing.place.max(1));
        std::thread::sleep(pause.min(LONGEST_PAUSE));
    }
}

fn take(head: &Address, Grant { server, gpus }: Grant, job: String) -> Result<Reservation> {
    let server = match server {
        Some(peer) => members::address_of(&peer, head).context("the head has granted GPUs of an unknown server")?,
        None => head.clone(),
    };
    Reservation::keep(server, gpus, job)
}
