//! What travels inside TLS on a call connection: the client's greeting, then segments both ways.

use std::time::Duration;

use crate::identity::Secret;

pub(super) const HEADER_BYTES: usize = 32;
pub(super) const GREETING_BYTES: usize = 64;
pub(super) const MAX_SEGMENT_BYTES: u64 = 256 << 10;

/// A connection's part in its generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    First = 1,
    Stripe = 2,
}

/// What an end says of the stream that it receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    /// Every byte before this has arrived.
    pub received: u64,
    /// There is room for every byte before this.
    pub limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// With no bytes, a heartbeat or a report.
    Data = 1,
    /// As `Data`, and asks for a report after every segment from now on.
    Closing = 2,
    Goodbye = 3,
    /// The greeting's secret was wrong.
    Rejected = 4,
}

/// `len` bytes of the stream follow, from `offset` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub kind: Kind,
    pub len: u32,
    pub offset: u64,
    /// Counts on the first connection only.
    pub report: Report,
}

impl Header {
    pub fn bare(kind: Kind) -> Self {
        Self { kind, len: 0, offset: 0, report: Report::default() }
    }

    pub fn to_bytes(self) -> [u8; HEADER_BYTES] {
        encode(self.kind as u8, self.len, self.offset, self.report)
    }

    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        let (code, len, offset, report) = decode(bytes);
        let kind = [Kind::Data, Kind::Closing, Kind::Goodbye, Kind::Rejected].into_iter().find(|&k| k as u8 == code)?;
        let possible = u64::from(len) <= MAX_SEGMENT_BYTES && offset.checked_add(len.into()).is_some();
        possible.then_some(Self { kind, len, offset, report })
    }
}

pub(super) struct Greeting {
    pub lane: Lane,
    /// The path has a tunnel, whose hang-ups say nothing of the client's life.
    pub tunnelled: bool,
    pub heartbeat: Duration,
    pub generation: u64,
    pub report: Report,
    pub secret: Secret,
}

impl Greeting {
    pub fn to_bytes(&self) -> [u8; GREETING_BYTES] {
        let mut bytes = [0; GREETING_BYTES];
        let (fields, secret) = bytes.split_at_mut(HEADER_BYTES);
        fields.copy_from_slice(&encode(
            self.lane as u8,
            self.heartbeat.as_millis() as u32,
            self.generation,
            self.report,
        ));
        fields[1] = self.tunnelled.into();
        secret.copy_from_slice(&self.secret.0);
        bytes
    }

    pub fn parse(bytes: &[u8; GREETING_BYTES]) -> Option<Self> {
        let (code, heartbeat_ms, generation, report) = decode(&field(bytes, 0));
        let lane = [Lane::First, Lane::Stripe].into_iter().find(|&lane| lane as u8 == code)?;
        let heartbeat = Duration::from_millis(heartbeat_ms.into());
        Some(Self {
            lane,
            tunnelled: bytes[1] & 1 != 0,
            heartbeat,
            generation,
            report,
            secret: Secret(field(bytes, HEADER_BYTES)),
        })
    }
}

fn encode(code: u8, short: u32, long: u64, report: Report) -> [u8; HEADER_BYTES] {
    let mut bytes = [0; HEADER_BYTES];
    bytes[0] = code;
    bytes[4..8].copy_from_slice(&short.to_le_bytes());
    bytes[8..16].copy_from_slice(&long.to_le_bytes());
    bytes[16..24].copy_from_slice(&report.received.to_le_bytes());
    bytes[24..].copy_from_slice(&report.limit.to_le_bytes());
    bytes
}

fn decode(bytes: &[u8; HEADER_BYTES]) -> (u8, u32, u64, Report) {
    let long = |at| u64::from_le_bytes(field(bytes, at));
    (bytes[0], u32::from_le_bytes(field(bytes, 4)), long(8), Report { received: long(16), limit: long(24) })
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_keep_their_layout_and_impossible_ones_are_refused() {
        let header = Header { kind: Kind::Closing, len: 5, offset: 6, report: Report { received: 7, limit: 8 } };
        let mut bytes = [0; HEADER_BYTES];
        (bytes[0], bytes[4], bytes[8], bytes[16], bytes[24]) = (2, 5, 6, 7, 8);
        assert_eq!(header.to_bytes(), bytes);
        assert_eq!(Header::parse(&bytes), Some(header));
        assert_eq!(Header::parse(&[0; HEADER_BYTES]), None);
        assert_eq!(Header::parse(&Header { len: MAX_SEGMENT_BYTES as u32 + 1, ..header }.to_bytes()), None);
        assert_eq!(Header::parse(&Header { offset: u64::MAX - 4, ..header }.to_bytes()), None);
    }
}
