//! What a server remembers of moves: the tickets that it has given out, and how each move is going.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use outboard_base::units::hex;
use outboard_protocol::control::moves::{MoveState, TICKET_PREFIX};
use outboard_protocol::control::{Process, Secret};
use outboard_protocol::transfer::SILENCE_TIMEOUT;

use crate::ids::{ConnectionId, GpuIndex};

/// How long the outcome of a move can be asked for.
const KEEP_OUTCOME_FOR: Duration = Duration::from_secs(600);
/// How long a client may need to learn that its session has moved.
const FOLLOW_TIME: Duration = Duration::from_secs(5);

/// Which worker of a move a ticket leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// The worker that sends the session.
    Source,
    /// The worker that receives it.
    Target,
}

/// What a ticket is good for, once.
pub struct Ticket {
    /// Which worker `socket` leads to.
    pub end: End,
    /// The socket to that worker.
    pub socket: UnixStream,
    /// The control connection of the command that has asked for the ticket.
    asker: ConnectionId,
    issued: Instant,
}

struct Report {
    tenant: String,
    state: MoveState,
    changed: Instant,
}

/// A session that has moved away.
pub struct Leaver {
    /// The name of its tenant.
    pub tenant: String,
    /// Its process.
    pub process: Process,
    /// The GPUs that it had here.
    pub gpus: Vec<GpuIndex>,
}

/// The tickets and the reports.
#[derive(Default)]
pub struct Moves {
    tickets: BTreeMap<String, Ticket>,
    /// The last move away from here of each session, by the session's id.
    reports: BTreeMap<String, Report>,
    leavers: Vec<(Instant, Leaver)>,
}

/// Whether a move has ended, one way or the other.
pub fn has_outcome(state: &MoveState) -> bool {
    state.pause_seconds.is_some() || state.refusal.is_some()
}

impl Moves {
    /// Returns a ticket for a connection to the worker behind `socket`.
    pub fn issue_ticket(&mut self, end: End, socket: UnixStream, asker: ConnectionId) -> io::Result<Secret> {
        let text = format!("{TICKET_PREFIX}{}", hex(&outboard_base::random::<32>()?));
        self.tickets.insert(text.clone(), Ticket { end, socket, asker, issued: Instant::now() });
        Ok(Secret(text.into()))
    }

    /// Takes a ticket back, if it is one that has been given out.
    pub fn redeem(&mut self, text: &str) -> Option<Ticket> {
        self.tickets.remove(text)
    }

    /// Drops the unused tickets of a command that has gone, which ends their moves.
    pub fn withdraw_tickets_of(&mut self, asker: ConnectionId) {
        self.tickets.retain(|_, ticket| ticket.asker != asker);
    }

    /// Starts the report of a session's move.
    pub fn begin(&mut self, session: &str, tenant: &str) {
        let report = Report { tenant: tenant.into(), state: MoveState::default(), changed: Instant::now() };
        self.reports.insert(session.into(), report);
    }

    /// Changes the report of a move that has no outcome yet.
    pub fn update(&mut self, session: &str, change: impl FnOnce(&mut MoveState)) {
        if let Some(report) = self.reports.get_mut(session).filter(|report| !has_outcome(&report.state)) {
            change(&mut report.state);
            report.changed = Instant::now();
        }
    }

    /// Returns the tenant of a session that has begun to move, and how that is going.
    pub fn report(&self, session: &str) -> Option<(&str, &MoveState)> {
        self.reports.get(session).map(|report| (report.tenant.as_str(), &report.state))
    }

    /// Notes that a session has moved away.
    pub fn note_leaver(&mut self, leaver: Leaver) {
        self.leavers.push((Instant::now(), leaver));
    }

    /// Returns the sessions that have moved away so lately that their clients may not know yet.
    pub fn just_left(&self) -> impl Iterator<Item = &Leaver> {
        self.leavers.iter().filter(|(when, _)| when.elapsed() < FOLLOW_TIME).map(|(_, leaver)| leaver)
    }

    /// Forgets the tickets that nobody has used, which ends their moves, and old outcomes.
    pub fn forget_old(&mut self) {
        self.tickets.retain(|_, ticket| ticket.issued.elapsed() < SILENCE_TIMEOUT);
        self.leavers.retain(|(when, _)| when.elapsed() < FOLLOW_TIME);
        self.reports.retain(|_, report| !has_outcome(&report.state) || report.changed.elapsed() < KEEP_OUTCOME_FOR);
    }
}
