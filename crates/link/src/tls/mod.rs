//! Links between hosts. Each end has private rings, and threads carry the byte stream over TLS connections.
//!
//! The connections that exist together are a *generation*: a first one, for small traffic and acknowledgements, and
//! stripes for bulk. When any of them fails, all are dropped, the client dials a new generation, and each end goes on
//! from the byte that the other lacks.

mod client;
mod handshake;
mod pump;
mod record;
mod segment;
mod session;
mod stream;
mod worker;

use std::time::Duration;

pub use worker::{Acceptor, ConnectionEvent};

/// How long a link over TLS waits for a silent peer, unless told otherwise.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(60);
/// How long a link waits once there is a sign that the peer's process is gone: the worker after a client that lives
/// would have noticed the break, the client while the port refuses it.
const SHORT_GRACE: Duration = Duration::from_secs(3);
/// A connection counts as silent after this many heartbeats' time.
const MISSED_HEARTBEATS: u32 = 3;
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(2);
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(50);
/// Stands for "for ever", where adding more to a time would overflow.
const LONGEST_WAIT: Duration = Duration::from_secs(1 << 32);
/// One thread cannot encrypt and send as fast as plain TCP sends, so bulk takes several (`examples/speed.rs`).
const STRIPES: usize = 4;
const MAX_STRIPES: usize = 16;
