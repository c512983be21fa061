//! The layout of a TLS 1.3 record: a header, then the encrypted content, content type and padding, and then a tag.

pub(crate) const RECORD_HEADER_BYTES: usize = 5;
/// The length of the authentication tag, which is the same in all three cipher suites.
pub(super) const TAG_BYTES: usize = 16;
pub(super) const MAX_CONTENT_BYTES: usize = 16 << 10;
/// The most that follows a header. Padding counts towards the limit on content.
pub(super) const MAX_BODY_BYTES: usize = MAX_CONTENT_BYTES + 1 + TAG_BYTES;
/// The size of each direction's buffer: enough to make system calls rare, and little enough to stay in a core's cache.
pub(super) const BUFFER_BYTES: usize = 272 << 10;

// Content types.
pub(super) const ALERT: u8 = 21;
pub(crate) const HANDSHAKE: u8 = 22;
pub(super) const APPLICATION_DATA: u8 = 23;

/// The handshake message by which a sender changes to its next key.
pub(super) const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];
/// The same message, which also asks the receiver to change its own sending key.
pub(super) const KEY_UPDATE_WITH_REQUEST: [u8; 5] = [24, 0, 0, 1, 1];

/// The header of an encrypted record. Whatever the content, it says "application data" and "TLS 1.2".
pub(super) fn header(body_bytes: usize) -> [u8; RECORD_HEADER_BYTES] {
    let [high, low] = (body_bytes as u16).to_be_bytes();
    [APPLICATION_DATA, 3, 3, high, low]
}

/// How many bytes follow `header`.
pub(crate) fn body_bytes(header: &[u8; RECORD_HEADER_BYTES]) -> usize {
    u16::from_be_bytes([header[3], header[4]]).into()
}
