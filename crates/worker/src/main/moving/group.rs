//! Keeps a departing session in step with the other sessions of its group.

use std::time::{Duration, Instant};

use outboard_protocol::control::moves::MoveId;
use outboard_protocol::supervisor::Stage;

use crate::main::errands::Errands;

/// The bounds on the pause between two questions to the server, which grows with the wait.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// The sessions that move together. With no id, this session moves alone and never waits.
#[derive(Clone, Copy)]
pub struct Group(pub Option<MoveId>);

impl Group {
    /// Reports this session's stage. Returns the last stage that all have been at together, or why the group stays.
    pub fn report(self, errands: &Errands, stage: Stage) -> Result<Stage, String> {
        self.0.map_or(Ok(stage), |id| errands.once(move |worker| worker.server.reach(stage, id)))
    }

    /// Reports this session's stage, and waits at most `timeout` for the others. Returns whether all have reached it.
    pub fn meet(self, errands: &Errands, stage: Stage, timeout: Duration) -> Result<bool, String> {
        let start = Instant::now();
        while self.report(errands, stage)? < stage {
            if start.elapsed() >= timeout {
                return Ok(false);
            }
            std::thread::sleep((start.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
        Ok(true)
    }
}
