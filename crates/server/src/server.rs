//! A running server, as the command that started it sees it.

use std::sync::Arc;
use std::time::Duration;

use outboard_protocol::control::Card;

use crate::config::Config;
use crate::confinement::Audience;
use crate::ids::GpuIndex;
use crate::shared::Shared;
use crate::start_error::StartError;
use crate::startup;
use crate::state_dir::Record;
use crate::table::Phase;
use crate::tenant_limits;
use crate::{pooling, sessions};

/// How soon a session ends once its token or its client is known to be gone, or follows a change of its limits.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stopping server waits for its workers to go.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// A running server. Its threads last as long as the process.
#[derive(Clone)]
pub struct Server {
    shared: Arc<Shared>,
}

impl Server {
    /// Finds the GPUs, adopts the last server's sessions, and returns once clients can connect.
    pub fn start(config: Config) -> Result<Server, StartError> {
        Ok(Server { shared: startup::start(config)? })
    }

    /// Finds out whether a server with `config` could take the place of the one that runs in its state folder.
    pub fn check(config: Config) -> Result<(), StartError> {
        startup::check(config)
    }

    /// Returns how many sessions the server has.
    pub fn session_count(&self) -> usize {
        self.shared.table.lock().live_sessions().count()
    }

    /// Returns where the server listens.
    pub fn record(&self) -> &Record {
        &self.shared.record
    }

    /// Returns who may run programs here.
    pub fn audience(&self) -> Audience {
        self.shared.audience
    }

    /// Returns each GPU, with the most memory that one program can have of it.
    pub fn gpus(&self) -> Vec<(Card, u64)> {
        let table = self.shared.table.lock();
        let cards = self.shared.cards.iter().enumerate();
        cards.map(|(index, card)| (card.clone(), table.ledger.visible_bytes(GpuIndex(index), None))).collect()
    }

    /// Makes [`Server::run`] return.
    pub fn stop(&self) {
        self.shared.table.begin_stopping();
    }

    /// Serves until told to stop, and then ends every session and worker.
    pub fn run(&self) {
        let shared = &self.shared;
        // Adopted sessions have the limits of their records, which may be out of date.
        tenant_limits::review(&shared.table, &shared.tokens, &shared.state_dir);
        loop {
            let phase = shared.table.wait_until(REVIEW_INTERVAL, |table| table.phase == Phase::Stopping).phase;
            if phase == Phase::Stopping {
                break;
            }
            sessions::review_tokens(&shared.table, &shared.tokens);
            tenant_limits::review(&shared.table, &shared.tokens, &shared.state_dir);
            sessions::review_clients(&shared.table);
            sessions::park_silent(&shared.table, shared.limits.park_silent_after);
            shared.table.lock().moves.forget_old();
        }
        let _ = std::fs::remove_file(shared.state_dir.socket());
        shared.table.lock().end_where("the server is stopping", |_| true);
        shared.spawner.close();
        drop(shared.table.wait_until(STOP_TIMEOUT, |table| table.sessions.is_empty()));
        shared.state_dir.reserve().lend(|| shared.history.save());
        if !shared.is_private() {
            pooling::save_shares(&mut shared.head.lock());
        }
    }
}
