//! The time limits that both ends of a link over TLS must agree on.

use std::time::Duration;

/// The usual grace period: how long a link over TLS waits for a peer that has gone silent.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a link waits once there is a sign that the peer's process is gone. The worker counts from when a living
/// client would have noticed the break, and the client from when the port first refused it.
pub(super) const SHORT_GRACE: Duration = Duration::from_secs(3);
/// A connection counts as silent after the time of this many heartbeats.
pub(super) const MISSED_HEARTBEATS: u32 = 3;
/// The bounds on the time between heartbeats.
pub(super) const LONGEST_HEARTBEAT: Duration = Duration::from_secs(2);
pub(super) const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(50);
