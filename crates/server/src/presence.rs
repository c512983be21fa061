//! Whether the client of a session over TLS is still there. This module does no I/O and reads no clock.
//!
//! A client that is killed sends no last message. Its connection just closes, but a network can close the connection of
//! a living client too. Until the client dials again or the session ends, other sessions wait for its memory and are
//! not refused.

use std::time::{Duration, Instant};

use outboard_link::{ConnectionEvent, DIAL_TIMEOUT};

use crate::ids::ConnectionId;

/// How long a client that has closed its control connection has to reach its worker. A living one has dialled before it
/// closes, so this only covers a handshake that is under way.
const ARRIVAL_TIMEOUT: Duration = DIAL_TIMEOUT.saturating_mul(2);
/// How long a tunnel must have been seen to work before a client that does not dial through it counts as dead. A living
/// one dials twice a second, once its attempt on the old tunnel has timed out.
const REDIAL_TIMEOUT: Duration = DIAL_TIMEOUT.saturating_add(Duration::from_millis(1500));
/// The longest that a session counts as doubtful. An honest worker knows within 9 s whether its client is back, and a
/// worker that reports a hang-up for longer must not keep others waiting.
const LONGEST_DOUBT: Duration = Duration::from_secs(20);

/// What the server knows of a session's client.
#[derive(Clone, Copy, Debug)]
pub enum Presence {
    /// The client is on this host, where its worker sees its death at once.
    Local,
    /// The client has not reached its worker yet. `opener` is the control connection that opened the session.
    Awaited { opener: ConnectionId },
    /// The client has not reached its worker, and has closed its control connection.
    Abandoned { since: Instant },
    /// The session has moved here, and its client has not followed yet.
    Elsewhere { since: Instant },
    /// The worker has reported `event` as the latest change in the client's connection.
    Reported { event: ConnectionEvent, since: Instant },
}

/// What the server concludes about a client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// The client lives, for all that is known.
    Present,
    /// The client has probably died, which the next few seconds will show.
    Doubtful,
    /// The client has died. The text is for the log.
    Gone(&'static str),
}

impl Presence {
    /// Returns since when the client has been connected through a tunnel, which shows that the tunnel works.
    pub fn tunnel_open_since(self) -> Option<Instant> {
        match self {
            Presence::Reported { event: ConnectionEvent::Connected { tunnelled: true }, since } => Some(since),
            _ => None,
        }
    }

    /// Returns whether the client is connected to its worker.
    pub fn is_connected(self) -> bool {
        matches!(self, Presence::Local | Presence::Reported { event: ConnectionEvent::Connected { .. }, .. })
    }

    /// Returns whether the client's own machine has closed the connection.
    pub fn has_hung_up(self) -> bool {
        matches!(self, Presence::Reported { event: ConnectionEvent::HungUp { tunnelled: false }, .. })
    }

    /// Returns since when a client that may well live has not been connected.
    pub fn silent_since(self) -> Option<Instant> {
        match self {
            Presence::Reported { since, .. } | Presence::Elsewhere { since } if !self.is_connected() => Some(since),
            _ => None,
        }
    }

    /// Concludes whether the client lives at the time `now`.
    ///
    /// A tunnel that closes hangs up on living clients too, and they cannot dial until it is back. So a hang-up in a
    /// tunnel counts only while the tunnel is known to work. `tunnel_open_since` tells since when another client has
    /// shown that.
    pub fn verdict(self, now: Instant, tunnel_open_since: impl FnOnce() -> Option<Instant>) -> Verdict {
        match self {
            Presence::Abandoned { since } if now >= since + ARRIVAL_TIMEOUT => {
                Verdict::Gone("its client left before it had reached its worker")
            }
            Presence::Reported { event: ConnectionEvent::HungUp { tunnelled: false }, since }
                if now < since + LONGEST_DOUBT =>
            {
                Verdict::Doubtful
            }
            Presence::Reported { event: ConnectionEvent::HungUp { tunnelled: true }, since } => {
                match tunnel_open_since() {
                    Some(open_since) if now >= since.max(open_since) + REDIAL_TIMEOUT => {
                        Verdict::Gone("its client hung up, and did not dial again although its tunnel is open")
                    }
                    Some(_) => Verdict::Doubtful,
                    None => Verdict::Present,
                }
            }
            _ => Verdict::Present,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hang_up_in_a_tunnel_counts_from_when_the_tunnel_is_known_to_be_open() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let hung_up = |tunnelled| Presence::Reported { event: ConnectionEvent::HungUp { tunnelled }, since: start };
        assert_eq!(hung_up(true).verdict(at(50), || None), Verdict::Present);
        assert_eq!(hung_up(true).verdict(at(50), || Some(at(46))), Verdict::Doubtful);
        assert!(matches!(hung_up(true).verdict(at(50), || Some(at(45))), Verdict::Gone(_)));
        assert_eq!([1, 50].map(|it| hung_up(false).verdict(at(it), || None)), [Verdict::Doubtful, Verdict::Present]);
    }
}
