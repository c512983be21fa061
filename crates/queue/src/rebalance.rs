//! Rebalancing: when programs take turns on one GPU while another of its kind is idle, one of them is moved there.
//!
//! A session goes only to a GPU that has no job at all, so a move never makes the contention that would undo it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use outboard_protocol::control::pool::{CardStatus, MovableSession};

use crate::fleet::{Fleet, ServerId};

/// How long programs must have taken turns before one is moved.
pub const CONTENDED_FOR: Duration = Duration::from_secs(10);
/// How long a session is left alone after an attempt to move it, whether that succeeded or not.
pub const REST_AFTER_MOVE: Duration = Duration::from_secs(600);

/// A move that is to be made.
#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    /// The session's id.
    pub session: String,
    /// The session's server and GPU.
    pub from: (ServerId, u32),
    /// The idle server and GPU.
    pub to: (ServerId, u32),
    /// For how long the session has been seen to take turns.
    pub contended: Duration,
}

/// What rebalancing remembers.
#[derive(Default)]
pub struct Rebalancer {
    contended_since: BTreeMap<(ServerId, u32), Duration>,
    last_attempts: BTreeMap<String, Duration>,
}

impl Rebalancer {
    /// Notes which GPUs are contended. Call it whenever the servers have reported.
    pub fn observe(&mut self, fleet: &Fleet, now: Duration) {
        let contended = cards(fleet).filter(|(_, card)| !card.movable.is_empty());
        let since = |gpu| self.contended_since.get(&gpu).copied().unwrap_or(now);
        self.contended_since = contended.map(|(gpu, _)| (gpu, since(gpu))).collect();
        self.last_attempts.retain(|_, attempt| now.saturating_sub(*attempt) < REST_AFTER_MOVE);
    }

    /// Returns the next move, which must be over before the next call. `endpoints` has each server's `HOST:PORT`, and
    /// `is_awaited` tells whether a job in the queue waits for a GPU.
    pub fn next_move(
        &mut self,
        fleet: &Fleet,
        endpoints: &BTreeMap<ServerId, &str>,
        is_awaited: impl Fn(ServerId, u32) -> bool,
        now: Duration,
    ) -> Option<Move> {
        let is_open = |server| fleet.status(server).is_some_and(|status| status.is_open);
        let is_idle = |&((server, gpu), card): &((ServerId, u32), &CardStatus)| {
            card.jobs == 0 && is_open(server) && !is_awaited(server, gpu)
        };
        let idle: Vec<_> = cards(fleet).filter(is_idle).collect();
        for (from, card) in cards(fleet) {
            let Some(since) = self.contended_since.get(&from) else { continue };
            let contended = now.saturating_sub(*since);
            if contended < CONTENDED_FOR {
                continue;
            }
            let rested = card.movable.iter().filter(|session| !self.last_attempts.contains_key(&session.id));
            // The smallest session moves soonest.
            let mut sessions: Vec<&MovableSession> = rested.collect();
            sessions.sort_by_key(|session| session.bytes);
            for session in sessions {
                let reaches: BTreeSet<&str> = session.reaches.iter().map(String::as_str).collect();
                let fitting = idle.iter().filter(|((server, _), target)| {
                    let is_reached = *server == from.0 || endpoints.get(server).is_some_and(|it| reaches.contains(it));
                    let is_same_kind = target.name == card.name && target.simulated == card.simulated;
                    is_reached && is_same_kind && target.free_bytes >= session.bytes
                });
                // A move within a server needs no network.
                let Some(&(to, _)) = fitting.min_by_key(|((server, _), _)| *server != from.0) else { continue };
                self.last_attempts.insert(session.id.clone(), now);
                self.contended_since.remove(&from);
                return Some(Move { session: session.id.clone(), from, to, contended });
            }
        }
        None
    }
}

/// Returns every GPU of the fleet, with its server and its number.
fn cards(fleet: &Fleet) -> impl Iterator<Item = ((ServerId, u32), &CardStatus)> {
    fleet.servers().flat_map(|(server, status)| (0..).map(move |gpu| (server, gpu)).zip(&status.cards))
}
