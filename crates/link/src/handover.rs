//! Where a worker's end of a link stands, so that another worker can go on from there.

use serde::{Deserialize, Serialize};

use crate::ring::Violation;

/// The state of both directions of a link. Positions count bytes from the link's start.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Handover {
    /// Where the next inbound frame starts.
    pub(crate) read: u64,
    /// The inbound bytes from there on, which the client may have been told have arrived.
    #[serde(with = "serde_bytes")]
    pub(crate) unread: Vec<u8>,
    /// Where the next outbound frame is to start.
    pub(crate) written: u64,
    /// The outbound bytes up to there, of which it is not known that they have arrived.
    #[serde(with = "serde_bytes")]
    pub(crate) unacknowledged: Vec<u8>,
}

impl Handover {
    /// The error for a handover that no link could have made.
    pub(crate) const IMPOSSIBLE: Violation = Violation("an impossible state of a link");

    /// Checks that frames can start at both positions.
    pub(crate) fn check(&self) -> Result<(), Violation> {
        let is_possible = (self.read | self.written).is_multiple_of(8)
            && self.read.max(self.written) < 1 << 62
            && self.unacknowledged.len() as u64 <= self.written;
        if is_possible { Ok(()) } else { Err(Handover::IMPOSSIBLE) }
    }
}
