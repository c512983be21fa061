//! What travels inside TLS on a call connection: the client's hello, and then segments both ways.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::identity::Secret;
use crate::ring::CONTIGUOUS_BYTES;

pub(super) const HEADER_BYTES: usize = size_of::<RawHeader>();
pub(super) const HELLO_BYTES: usize = size_of::<RawHello>();
/// The most bytes of the stream in one segment.
pub(super) const MAX_SEGMENT_BYTES: u64 = 256 << 10;
const _: () = assert!(MAX_SEGMENT_BYTES <= CONTIGUOUS_BYTES as u64);

const FLAG_TUNNELLED: u8 = 1;

/// The number of a group of connections. The client counts up from 1 each time that it dials a primary connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Epoch(u64);

impl Epoch {
    pub const FIRST: Self = Self(1);
    pub const LAST: Self = Self(u64::MAX);

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A connection's part in its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Carries small traffic and all acknowledgements.
    Primary = 1,
    /// Carries a share of large transfers.
    Secondary = 2,
}

/// An acknowledgement: what an end says of the stream that it receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Ack {
    /// Every byte before this position has arrived.
    pub received: u64,
    /// There is room for every byte before this position.
    pub window_end: u64,
}

/// What a segment is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SegmentKind {
    /// Bytes of the stream. With no bytes, a heartbeat or an acknowledgement.
    Data = 1,
    /// As `Data`, and asks the peer to acknowledge every segment at once from now on.
    Closing = 2,
    /// The sender has closed the link.
    Goodbye = 3,
    /// The secret in the client's hello was wrong.
    Rejected = 4,
}

/// The header of a segment. `len` bytes of the stream follow it, from the position `offset` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub kind: SegmentKind,
    pub len: u32,
    pub offset: u64,
    /// Counts on the primary connection only.
    pub ack: Ack,
}

impl Header {
    /// The header of a segment that says nothing but its kind.
    pub fn bare(kind: SegmentKind) -> Self {
        Self { kind, len: 0, offset: 0, ack: Ack::default() }
    }

    /// The positions of the bytes that follow.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.len)
    }

    /// The header as it is sent.
    pub fn to_bytes(self) -> [u8; HEADER_BYTES] {
        transmute!(RawHeader {
            kind: self.kind as u8,
            unused: [0; 3],
            len: self.len.into(),
            offset: self.offset.into(),
            ack: self.ack.into(),
        })
    }

    /// Reads a header, unless no segment can have it.
    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        use SegmentKind::*;
        let raw: RawHeader = transmute!(*bytes);
        let kind = [Data, Closing, Goodbye, Rejected].into_iter().find(|&kind| kind as u8 == raw.kind)?;
        let len = raw.len.get();
        let offset = raw.offset.get();
        if u64::from(len) > MAX_SEGMENT_BYTES || offset.checked_add(len.into()).is_none() {
            return None;
        }
        Some(Self { kind, len, offset, ack: raw.ack.into() })
    }
}

/// The client's first message on each connection.
pub(super) struct Hello {
    pub role: Role,
    /// The path has a tunnel, whose hang-ups say nothing of the client's life.
    pub is_tunnelled: bool,
    /// The time between heartbeats, for both ends.
    pub heartbeat: Duration,
    /// The group that the connection starts or joins.
    pub epoch: Epoch,
    /// Tells the worker where to go on sending.
    pub ack: Ack,
    /// Proves that the session is the client's.
    pub secret: Secret,
}

impl Hello {
    /// The hello as it is sent.
    pub fn to_bytes(&self) -> [u8; HELLO_BYTES] {
        transmute!(RawHello {
            role: self.role as u8,
            flags: if self.is_tunnelled { FLAG_TUNNELLED } else { 0 },
            unused: [0; 2],
            heartbeat_ms: U32::new(self.heartbeat.as_millis() as u32),
            epoch: self.epoch.0.into(),
            ack: self.ack.into(),
            secret: self.secret.0,
        })
    }

    /// Reads a hello, unless its role is unknown.
    pub fn parse(bytes: &[u8; HELLO_BYTES]) -> Option<Self> {
        let raw: RawHello = transmute!(*bytes);
        Some(Self {
            role: [Role::Primary, Role::Secondary].into_iter().find(|&role| role as u8 == raw.role)?,
            is_tunnelled: raw.flags & FLAG_TUNNELLED != 0,
            heartbeat: Duration::from_millis(raw.heartbeat_ms.get().into()),
            epoch: Epoch(raw.epoch.get()),
            ack: raw.ack.into(),
            secret: Secret(raw.secret),
        })
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHeader {
    kind: u8,
    unused: [u8; 3],
    len: U32,
    offset: U64,
    ack: RawAck,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHello {
    role: u8,
    flags: u8,
    unused: [u8; 2],
    heartbeat_ms: U32,
    epoch: U64,
    ack: RawAck,
    secret: [u8; 32],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawAck {
    received: U64,
    window_end: U64,
}

impl From<Ack> for RawAck {
    fn from(ack: Ack) -> Self {
        Self { received: ack.received.into(), window_end: ack.window_end.into() }
    }
}

impl From<RawAck> for Ack {
    fn from(raw: RawAck) -> Self {
        Self { received: raw.received.get(), window_end: raw.window_end.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_keep_their_layout_and_impossible_ones_are_refused() {
        let header = Header { kind: SegmentKind::Closing, len: 5, offset: 6, ack: Ack { received: 7, window_end: 8 } };
        let mut bytes = [0; HEADER_BYTES];
        (bytes[0], bytes[4], bytes[8], bytes[16], bytes[24]) = (2, 5, 6, 7, 8);
        assert_eq!(header.to_bytes(), bytes);
        assert_eq!(Header::parse(&bytes), Some(header));
        assert_eq!(Header::parse(&[0; HEADER_BYTES]), None);
        assert_eq!(Header::parse(&Header { len: MAX_SEGMENT_BYTES as u32 + 1, ..header }.to_bytes()), None);
        assert_eq!(Header::parse(&Header { offset: u64::MAX - 4, ..header }.to_bytes()), None);
    }

    #[test]
    fn hellos_keep_their_layout() {
        let mut bytes = [0; 64];
        for (at, value) in [(0, 2), (1, 1), (4, 50), (8, 6), (16, 7), (24, 8)] {
            bytes[at] = value;
        }
        bytes[32..].fill(9);
        let hello = Hello::parse(&bytes).unwrap();
        assert_eq!((hello.role, hello.is_tunnelled, hello.epoch), (Role::Secondary, true, Epoch(6)));
        assert_eq!((hello.heartbeat, hello.ack), (Duration::from_millis(50), Ack { received: 7, window_end: 8 }));
        assert_eq!(hello.secret.0, [9; 32]);
        assert_eq!(hello.to_bytes(), bytes);
    }
}
