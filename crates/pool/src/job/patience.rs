//! All ranks of a job call at the same moment, and one that gives up ends the job. So where a lone program fails within
//! seconds, a rank tries again, as long as the signs are those of a crowd and not of a wrong address.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use outboard_link::DialFailure;

use super::Rank;
use crate::ControlError;

const PATIENCE: Duration = Duration::from_secs(180);
const PATIENCE_PER_RANK: Duration = Duration::from_millis(400);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// `attempt` must be harmless to repeat.
pub(crate) fn insist<T>(mut attempt: impl FnMut() -> Result<T, ControlError>) -> Result<T, ControlError> {
    let Some(rank) = Rank::of_this_process() else { return attempt() };
    let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
    loop {
        match attempt() {
            Err(error) if start.elapsed() < patience(&error, rank.size) => {
                let level = if rank.number == 0 && pause == FIRST_PAUSE { log::Level::Warn } else { log::Level::Debug };
                log::log!(level, "{error}; as {} ranks are starting, each keeps trying", rank.size);
            }
            outcome => return outcome,
        }
        // By a random part, so that they do not all come back together.
        let [part] = outboard_base::random().unwrap_or([u8::MAX]);
        std::thread::sleep(pause * part.into() / 256);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn patience(error: &ControlError, ranks: usize) -> Duration {
    match error {
        ControlError::Silent { .. } | ControlError::Broken { .. } => PATIENCE,
        ControlError::Refused { .. } => Duration::ZERO,
        ControlError::Dial(error) => match &error.cause {
            DialFailure::Silent | DialFailure::HungUp | DialFailure::Busy => PATIENCE,
            // The lookup ran out of time. A name that is not known is another kind.
            DialFailure::UnknownHost(cause) if cause.kind() == ErrorKind::Other => PATIENCE,
            // A host that is down looks the same, and should not hold up a job that is too small to be the cause.
            DialFailure::Unreachable(cause) if cause.kind() == ErrorKind::TimedOut => {
                PATIENCE.min(PATIENCE_PER_RANK.saturating_mul(ranks.try_into().unwrap_or(u32::MAX)))
            }
            _ => Duration::ZERO,
        },
    }
}
