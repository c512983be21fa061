//! The number by which a request is known on the wire.

use serde::{Deserialize, Serialize};

/// The number that says which request a message holds. A number never gets another meaning.
///
/// Tags from `0x100` on are the opcodes of the table of calls. [`Request::name_of`](super::Request::name_of) gives the
/// name behind any tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tag(pub u16);

impl Tag {
    /// The tag of a [`CardMessage`](super::CardMessage). Requests have lower tags, and the table of calls higher ones.
    pub const OF_CARD_MESSAGES: Tag = Tag(0xfe);
}
