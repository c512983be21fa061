//! Trying a server again: while it restarts, and for the ranks of an MPI job.
//!
//! All ranks of a job call at the same moment, and one that gives up ends the job. So where a lone program fails within
//! seconds, a rank tries again, as long as the error looks like overload and not like a wrong address.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use outboard_link::{DialError, DialFailure};

use crate::control_error::ControlError;
use crate::rank::Rank;

const LONGEST_TRYING: Duration = Duration::from_secs(180);
/// How long each rank of the job adds to the trying of a host that may be down.
const TRYING_PER_RANK: Duration = Duration::from_millis(400);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// How long a server that says that it is restarting is tried. A driver can take long to start on a large machine.
const RESTART_TIMEOUT: Duration = Duration::from_secs(240);
const RESTART_PAUSE: Duration = Duration::from_millis(20);

/// Calls `attempt`, and calls it again if it fails as it would while a server restarts.
///
/// A restart closes the connections that are open, once. Then the server says that it is starting, until it is ready.
/// The attempt must make a new connection if it has to. After a broken connection it is repeated only if
/// `is_repeatable`, since the server may have acted on it.
pub(crate) fn retry_across_restart<T>(
    is_repeatable: bool,
    mut attempt: impl FnMut() -> Result<T, ControlError>,
) -> Result<T, ControlError> {
    let start = Instant::now();
    let mut may_break = is_repeatable;
    loop {
        match attempt() {
            Err(ControlError::Dial(DialError { cause: DialFailure::Starting, .. }))
                if start.elapsed() < RESTART_TIMEOUT => {}
            Err(ControlError::Broken { .. } | ControlError::Dial(DialError { cause: DialFailure::HungUp, .. }))
                if std::mem::take(&mut may_break) => {}
            outcome => return outcome,
        }
        std::thread::sleep(RESTART_PAUSE);
    }
}

/// Calls `attempt`, and in a rank calls it again while the server seems overloaded. It must be harmless to repeat.
pub(crate) fn retry_if_rank<T>(mut attempt: impl FnMut() -> Result<T, ControlError>) -> Result<T, ControlError> {
    let Some(rank) = Rank::of_this_process() else { return attempt() };
    let start = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        match attempt() {
            Err(error) if start.elapsed() < time_to_keep_trying(&error, rank.size) => {
                let level = if rank.number == 0 && pause == FIRST_PAUSE { log::Level::Warn } else { log::Level::Debug };
                log::log!(level, "{error}; as {} ranks are starting, each keeps trying", rank.size);
            }
            outcome => return outcome,
        }
        // Each rank sleeps a random part of the pause, so that they do not all come back together.
        let [part] = outboard_base::random().unwrap_or([u8::MAX]);
        std::thread::sleep(pause * part.into() / 256);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn time_to_keep_trying(error: &ControlError, ranks: usize) -> Duration {
    match error {
        ControlError::Silent { .. } | ControlError::Broken { .. } => LONGEST_TRYING,
        ControlError::Refused { .. } => Duration::ZERO,
        ControlError::Dial(error) => match &error.cause {
            DialFailure::Silent | DialFailure::HungUp | DialFailure::Busy => LONGEST_TRYING,
            // The lookup ran out of time. A name that is not known gives another kind of error.
            DialFailure::UnknownHost(cause) if cause.kind() == ErrorKind::Other => LONGEST_TRYING,
            // A host that is down looks the same, and should not hold up a job that is too small to overload it.
            DialFailure::Unreachable(cause) if cause.kind() == ErrorKind::TimedOut => {
                LONGEST_TRYING.min(TRYING_PER_RANK.saturating_mul(ranks.try_into().unwrap_or(u32::MAX)))
            }
            _ => Duration::ZERO,
        },
    }
}
