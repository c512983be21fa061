//! How a control message travels: a 32-bit little-endian length, and then that much JSON.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::request::{Envelope, Request};

/// The longest hello. The limit is small, because a server reads a hello before it knows who is calling.
pub const MAX_HELLO_BYTES: usize = 4 << 10;
/// The longest request.
pub const MAX_REQUEST_BYTES: usize = 256 << 10;
/// The longest answer. A list of any length fits, since a client trusts the server that it has authenticated.
pub const MAX_ANSWER_BYTES: usize = u32::MAX as usize;

/// Why a message could not be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The connection failed or ended.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// The message is longer than the reader allows.
    #[error("a control message of {len_bytes} bytes is over the limit of {limit_bytes}")]
    TooLong {
        /// The length that the sender gave.
        len_bytes: usize,
        /// The reader's limit.
        limit_bytes: usize,
    },
    /// The JSON is wrong at this byte. The error does not quote the text, which could hold a token.
    #[error("a control message is malformed at byte {0}")]
    Malformed(usize),
}

/// Appends one message to `out`.
pub fn encode(message: &impl Serialize, out: &mut Vec<u8>) {
    // Only a map whose keys are not text fails to encode. The peer would call the empty message malformed.
    let body = serde_json::to_vec(message).unwrap_or_default();
    out.extend((body.len() as u32).to_le_bytes());
    out.extend(body);
}

/// Appends a request, in its envelope, to `out`.
pub fn encode_request<R: Request>(request: &R, out: &mut Vec<u8>) {
    encode(&Envelope { ask: R::NAME.into(), with: request }, out);
}

/// Reads one message of at most `limit_bytes`, and not a byte more.
pub fn read<T: DeserializeOwned>(from: &mut (impl Read + ?Sized), limit_bytes: usize) -> Result<T, ReadError> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let len_bytes = u32::from_le_bytes(length) as usize;
    if len_bytes > limit_bytes {
        return Err(ReadError::TooLong { len_bytes, limit_bytes });
    }
    // The buffer grows as bytes arrive, so a peer cannot take memory just by claiming a length.
    let mut body = Vec::new();
    if from.take(len_bytes as u64).read_to_end(&mut body)? < len_bytes {
        return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
    }
    serde_json::from_slice(&body).map_err(|error| ReadError::Malformed(error.column()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::{Answer, Done, Hello, Kill, Reason, Refusal, Welcome};

    fn parse<T: DeserializeOwned>(json: &str) -> Result<T, ReadError> {
        let bytes = [&(json.len() as u32).to_le_bytes(), json.as_bytes()].concat();
        read(&mut bytes.as_slice(), MAX_HELLO_BYTES)
    }

    #[test]
    fn the_spelling_of_requests_and_hellos_is_fixed() {
        let mut bytes = Vec::new();
        encode_request(&Kill { session: "ab".into(), is_copy: false }, &mut bytes);
        assert_eq!(bytes, b"\x26\0\0\0{\"ask\":\"kill\",\"with\":{\"session\":\"ab\"}}");
        let hello: Hello = parse(r#"{"versions":{"release":"0.1.0","oldest":1,"newest":1},"token":"t"}"#).unwrap();
        assert_eq!((hello.version.protocol, hello.token.as_deref()), (1, Some("t")));
    }

    #[test]
    fn a_newer_peers_fields_and_reasons_are_tolerated() {
        let welcome: Answer<Welcome> = parse(r#"{"Ok":{"tenant":"a","colour":[1]}}"#).unwrap();
        assert_eq!(welcome.unwrap().tenant, "a");
        let refused: Answer<Done> = parse(r#"{"Err":{"reason":"too_hot","message":"wait"}}"#).unwrap();
        assert_eq!(refused.unwrap_err(), Refusal::new(Reason::Other, "wait"));
    }

    #[test]
    fn errors_do_not_quote_the_message() {
        let error = parse::<Hello>(r#"{"versions":"secret"}"#).err().unwrap();
        assert!(!error.to_string().contains("secret"));
        let error = read::<Hello>(&mut [0xff; 4].as_slice(), 10).err().unwrap();
        assert_eq!(error.to_string(), "a control message of 4294967295 bytes is over the limit of 10");
    }
}
