//! Waiting for GPUs in the queue of a pool's head, also while that head is away or is being replaced.

use std::time::{Duration, Instant};

use outboard_base::threads::at_once;
use outboard_link::Address;
use outboard_protocol::control::queue::{Enqueue, Grant, Standing};
use outboard_protocol::control::{Ping, Reason};

use crate::connection::Connection;
use crate::control_error::ControlError;
use crate::members;
pub use crate::reservation::Reservation;

/// How long a job may wait before that is worth mentioning. The head hears of a free GPU only with its server's next
/// report.
pub const REPORT_DELAY: Duration = Duration::from_millis(2500);
/// The pause between two questions for each place in the queue, and the longest pause.
const PAUSE_PER_PLACE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// The pause between two searches for the head.
const SEARCH_PAUSE: Duration = Duration::from_secs(1);

/// Why a job has no place in any queue. It displays as one line for the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct QueueError(String);

impl QueueError {
    /// Returns the error for a question that no head has answered. `failures` has one for each server.
    pub fn no_head(failures: Vec<ControlError>) -> QueueError {
        let (mut redirects, others): (Vec<_>, Vec<_>) = failures.into_iter().partition(is_from_member);
        // Members only matter if no head has spoken for itself.
        redirects.truncate(usize::from(others.iter().all(|failure| failure.reason().is_none())));
        QueueError(Vec::from_iter(redirects.iter().chain(&others).map(ToString::to_string)).join("; and "))
    }
}

/// Returns whether a server has refused only because it is not its pool's head.
fn is_from_member(failure: &ControlError) -> bool {
    matches!(failure.reason(), Some(Reason::NotHead | Reason::Unsettled))
}

/// How a job stands.
pub enum Progress {
    /// The job has its GPUs.
    Granted(Box<Reservation>),
    /// The job waits.
    Waiting {
        /// The job's place and its reason, as a clause for the user.
        news: String,
        /// The time until the next question.
        pause: Duration,
    },
}

/// A job in the queue of each head among some servers. It leaves those queues when this is dropped.
pub struct QueuedJob {
    request: Enqueue,
    servers: Vec<Address>,
    /// The heads that had the job at the last question.
    heads: Vec<Connection>,
    /// Whether a head has answered before, so that its absence is taken to pass.
    has_met_head: bool,
    started: Instant,
}

impl QueuedJob {
    /// Prepares a job for the heads among `servers`. `last_head` is one that has granted a job like it, and is asked
    /// before any other server.
    pub fn new(servers: &[Address], last_head: Option<&Address>, request: Enqueue) -> QueuedJob {
        let heads = Vec::from_iter(last_head.and_then(|head| Connection::open(head).ok()));
        QueuedJob {
            request,
            servers: servers.into(),
            heads,
            has_met_head: last_head.is_some(),
            started: Instant::now(),
        }
    }

    /// Returns for how long the job has waited.
    pub fn waited(&self) -> Duration {
        self.started.elapsed()
    }

    /// Asks how the job stands. The job takes the first GPUs that any head grants.
    pub fn ask(&mut self) -> Result<Progress, QueueError> {
        let mut failures = Vec::new();
        let mut best: Option<Standing> = None;
        let is_search = self.heads.is_empty();
        let candidates = if is_search { self.greet_all(&mut failures) } else { std::mem::take(&mut self.heads) };
        self.request.waited_ms = self.waited().as_millis() as u64;
        let mut refusing = Vec::new();
        for mut candidate in candidates {
            match candidate.ask(&self.request) {
                Ok(Standing { grant: Some(grant), .. }) => return self.take(candidate.address(), grant),
                Ok(standing) => {
                    best = best.into_iter().chain([standing]).min_by_key(|it| it.place);
                    self.heads.push(candidate);
                }
                Err(error) => {
                    refusing.extend(is_final(&error).then(|| candidate.address().clone()));
                    failures.push(error);
                }
            }
        }
        if let Some(Standing { place, reason, .. }) = best {
            self.has_met_head = true;
            // What another pool has refused must not end the wait while this one's head is away.
            self.servers.retain(|server| !refusing.contains(server));
            let pause = LONGEST_PAUSE.min(PAUSE_PER_PLACE * place.max(1));
            return Ok(Progress::Waiting { news: format!("number {place} in the queue: {reason}"), pause });
        }
        let is_choosing_head = failures.iter().any(|failure| failure.reason() == Some(Reason::Unsettled));
        let may_pass = (self.has_met_head || is_choosing_head) && !failures.iter().any(is_final);
        let error = QueueError::no_head(failures);
        if !may_pass {
            return Err(error);
        }
        Ok(Progress::Waiting { news: format!("the pool's head is away: {error}"), pause: SEARCH_PAUSE })
    }

    /// Returns a connection to each server that answers, and to none twice.
    fn greet_all(&self, failures: &mut Vec<ControlError>) -> Vec<Connection> {
        let greet = |server: &Address| {
            let mut connection = Connection::open(server)?;
            connection.ask(&Ping {})?;
            Ok(connection)
        };
        let mut connections = Vec::<Connection>::new();
        for greeted in at_once(&self.servers, greet) {
            match greeted {
                Ok(connection) if connections.iter().any(|known| known.is_to_same_server(&connection)) => {}
                Ok(connection) => connections.push(connection),
                Err(error) => failures.push(error),
            }
        }
        connections
    }

    fn take(&self, head: &Address, Grant { server, gpus }: Grant) -> Result<Progress, QueueError> {
        let server = server.map_or(Some(head.clone()), |peer| members::address_of(&peer, head));
        let server = server.ok_or_else(|| QueueError("the head has granted GPUs of an unknown server".into()))?;
        let kept = Reservation::keep(head.clone(), server, gpus, self.request.job.clone());
        kept.map(Box::new).map(Progress::Granted).map_err(|error| QueueError(format!("cannot start a thread: {error}")))
    }
}

/// Returns whether a server has refused the job or its token, so that asking again would not help.
fn is_final(failure: &ControlError) -> bool {
    failure.reason().is_some() && !is_from_member(failure)
}
