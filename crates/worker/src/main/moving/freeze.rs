//! Stops a session at a point where it has no call half made, no work, and nothing left to tell its client.

use std::time::{Duration, Instant};

use outboard_protocol::supervisor::Stage;

use super::card;
use super::group::Group;
use crate::main::errands::Errands;
use crate::main::worker::{Reading, Worker};

/// How long the GPU may finish nothing before it is taken to wait for something that the client has yet to send.
const FIRST_PATIENCE: Duration = Duration::from_millis(50);
/// How long the GPU has to react to further frames, before twice as many are read.
const REACTION_TIME: Duration = Duration::from_millis(5);
/// A session that waits for its group rests this many times as long as its last frame took.
const REST_FACTOR: u32 = 4;
/// The move is given up if nothing finishes for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The move is given up if the session has not stopped after this long.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Decides how many more frames to read, while the session's work is to come to an end.
///
/// A kernel may be waiting for a later call, and a kernel that is merely long looks the same.
struct Throttle {
    /// How long nothing has to finish before frames are read. It doubles each time, or long kernels would never end.
    patience: Duration,
    last_progress: Instant,
    /// How many frames were let in last since the last progress, and when the last of them was read.
    let_in: Option<(u32, Instant)>,
}

impl Throttle {
    /// Notes when the GPU last finished something. Returns how many frames to read, of which `unread` were left.
    fn frames_to_read(&mut self, progress: Instant, unread: u32) -> u32 {
        let now = Instant::now();
        if progress > self.last_progress {
            self.last_progress = progress;
            if self.let_in.take().is_some() {
                self.patience *= 2;
            }
            return 0;
        }
        let (count, more) = match self.let_in {
            None if now - self.last_progress < self.patience => return 0,
            None => (1, 1),
            Some((count, _)) if unread > 0 => (count, unread),
            Some((_, read_at)) if now - read_at < REACTION_TIME => return 0,
            Some((count, _)) => (count.saturating_mul(2), count.saturating_mul(2)),
        };
        self.let_in = Some((count, now));
        more
    }
}

/// Stops the session, at a moment when all of its group are stopped. After an error, the caller must let it read again.
///
/// Another session's kernel may be waiting for a later call of this one, as in a collective. So while the others have
/// not stopped, this one goes on by one frame at a time, and is at rest for most of that time.
pub fn freeze(errands: &Errands, group: Group) -> Result<(), String> {
    let start = Instant::now();
    stop(errands, start)?;
    let mut rest_time = FIRST_PATIENCE;
    while !group.meet(errands, Stage::Stopped, rest_time)? && group.report(errands, Stage::Copied)? < Stage::Stopped {
        if start.elapsed() >= TIMEOUT {
            return Err("the sessions that move with it did not stop in time; try again later".into());
        }
        let resumed = Instant::now();
        errands.once(|worker| worker.reading = Reading::OnlyToFinish(1));
        stop(errands, start)?;
        rest_time = resumed.elapsed() * REST_FACTOR;
    }
    Ok(())
}

/// Stops this session alone. `start` is when the first attempt began.
fn stop(errands: &Errands, start: Instant) -> Result<(), String> {
    let mut throttle = Throttle { patience: FIRST_PATIENCE, last_progress: Instant::now(), let_in: None };
    errands.until(move |worker| {
        let has_turn = card::claim(worker, None).is_some();
        if has_turn && come_to_rest(worker) {
            worker.reading = Reading::Stopped;
            return Some(Ok(()));
        }
        let progress = worker.tracker.busy_streams().map(|(_, stream)| stream.last_progress).max();
        let progress = progress.filter(|_| has_turn).unwrap_or_else(Instant::now);
        let unread = if let Reading::OnlyToFinish(unread) = worker.reading { unread } else { 0 };
        worker.reading = Reading::OnlyToFinish(throttle.frames_to_read(progress, unread));
        if throttle.last_progress.elapsed() >= STALL_TIMEOUT {
            let seconds = STALL_TIMEOUT.as_secs();
            return Some(Err(format!(
                "one of its kernels has run for over {seconds} s; try again when that has ended"
            )));
        }
        (start.elapsed() >= TIMEOUT).then(|| Err(why_not_at_rest(worker).into()))
    })
}

/// Sends the client what an idle GPU has left for it. Returns whether the session has nothing more to do.
fn come_to_rest(worker: &mut Worker) -> bool {
    let is_idle = !worker.is_between_related_calls()
        && worker.next_call.is_none()
        && worker.admission.is_empty()
        && !worker.tracker.is_busy()
        && !worker.tracker.has_open_fences()
        && !worker.peers.is_busy()
        && worker.card_mirrors.is_at_rest();
    if is_idle {
        worker.host_memory.mirrors.come_to_rest(&mut worker.client);
    }
    is_idle && worker.client.is_at_rest()
}

fn why_not_at_rest(worker: &Worker) -> &'static str {
    if worker.journal.is_capturing() {
        "its program is capturing a graph; try again when that has ended"
    } else if worker.client.has_link_backlog() || !worker.admission.is_empty() {
        "its calls are waiting for its program, which may be stopped; try again when the program runs"
    } else {
        "its work did not come to an end in time; try again later"
    }
}
