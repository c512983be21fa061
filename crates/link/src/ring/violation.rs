//! The error for a peer that breaks the link's rules.

/// Something that the peer sent and that no correct peer sends. The text completes "the peer sent ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

impl Violation {
    /// A frame's length passes the limit, or the bytes that were written.
    pub const FRAME_LENGTH: Self = Self("a frame of impossible length");
}
