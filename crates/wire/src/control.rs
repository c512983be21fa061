//! The control protocol: what clients and the command line ask of a server.
//!
//! A message is a 32-bit little-endian length and that much JSON. The client sends a [`Hello`], and then any number
//! of requests without having to wait. The server gives one [`Answer`] to each, in order.
//!
//! Within one [`VERSION`], the protocol grows in two ways:
//! - A new field. Every struct has defaults for the fields it misses, and ignores the ones it does not know.
//! - A new request, with a line in [`requests`]. A server that lacks it refuses it by name, and the connection goes on.

pub mod pods;
pub mod requests;

use std::io::{self, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use requests::*;

/// The newest version of the protocol that this build speaks.
pub const VERSION: u32 = 2;
/// The oldest one.
pub const OLDEST_VERSION: u32 = 2;
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Small, because it is read before anyone is known.
pub const MAX_HELLO_BYTES: usize = 4 << 10;
pub const MAX_REQUEST_BYTES: usize = 256 << 10;
/// A list of any length fits. A client trusts the server that it has authenticated.
pub const MAX_ANSWER_BYTES: usize = u32::MAX as usize;

/// What one end speaks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Versions {
    pub release: String,
    pub oldest: u32,
    pub newest: u32,
}

impl Versions {
    pub fn ours() -> Versions {
        Versions { release: RELEASE.into(), oldest: OLDEST_VERSION, newest: VERSION }
    }

    /// The newest version that both speak, or a refusal that names both releases.
    pub fn agree(client: &Versions, server: &Versions) -> Result<u32, Refusal> {
        let newest = client.newest.min(server.newest);
        if newest >= client.oldest.max(server.oldest) {
            return Ok(newest);
        }
        let older = if client.newest < server.newest { "client" } else { "server" };
        Err(Refusal::new(
            Reason::Version,
            format!("the client is {client} and the server is {server}; upgrade the {older}"),
        ))
    }
}

impl std::fmt::Display for Versions {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (self.oldest, self.newest) {
            (oldest, newest) if oldest == newest => write!(out, "Outboard {} (protocol {newest})", self.release),
            (oldest, newest) => write!(out, "Outboard {} (protocols {oldest} to {newest})", self.release),
        }
    }
}

/// Not `Debug`, as it holds the token.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    pub versions: Versions,
    /// The server's own user needs none on the Unix socket.
    pub token: Option<String>,
}

/// The answer to [`Hello`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Welcome {
    pub versions: Versions,
    pub tenant: String,
    pub operator: bool,
    /// When the token expires, in seconds since 1970.
    pub expires: Option<u64>,
    /// Random, and new at each start of a server. It tells one server at two addresses from two that share a key.
    pub instance: Option<[u8; 16]>,
}

pub trait Request: Serialize + DeserializeOwned {
    /// Never reused for another meaning.
    const NAME: &'static str;
    type Reply: Serialize + DeserializeOwned;
}

/// A request on its way. The server reads `with` once it knows the name.
#[derive(Serialize, Deserialize)]
pub struct Envelope<Body = serde_json::Value> {
    pub ask: String,
    pub with: Body,
}

pub type Answer<Reply> = Result<Reply, Refusal>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    /// The cause and the remedy, for the user.
    pub message: String,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Refusal {
        Refusal { reason, message: message.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Version,
    Token,
    /// Only an operator may ask this.
    Forbidden,
    /// The server does not know this request.
    Unsupported,
    Malformed,
    NotFound,
    Draining,
    Limit,
    /// A fault on the server, or a reason that this release does not know.
    #[serde(other)]
    Other,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("a control message of {len_bytes} bytes is over the limit of {limit_bytes}")]
    TooLong { len_bytes: usize, limit_bytes: usize },
    /// Says where and not what, since the text could be a token.
    #[error("a control message is malformed at byte {0}")]
    Malformed(usize),
}

/// Appends one message to `out`.
pub fn encode(message: &impl Serialize, out: &mut Vec<u8>) {
    // Only a map with keys that are not text fails to encode. The peer would call the empty message malformed.
    let body = serde_json::to_vec(message).unwrap_or_default();
    out.extend((body.len() as u32).to_le_bytes());
    out.extend(body);
}

pub fn encode_request<R: Request>(request: &R, out: &mut Vec<u8>) {
    encode(&Envelope { ask: R::NAME.into(), with: request }, out);
}

/// Reads one message, and not a byte more.
pub fn read<T: DeserializeOwned>(from: &mut (impl Read + ?Sized), limit_bytes: usize) -> Result<T, ReadError> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let len_bytes = u32::from_le_bytes(length) as usize;
    if len_bytes > limit_bytes {
        return Err(ReadError::TooLong { len_bytes, limit_bytes });
    }
    // Memory is taken as bytes come, and not on the word of the length.
    let mut body = Vec::new();
    if from.take(len_bytes as u64).read_to_end(&mut body)? < len_bytes {
        return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
    }
    serde_json::from_slice(&body).map_err(|error| ReadError::Malformed(error.column()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse<T: DeserializeOwned>(json: &str) -> Result<T, ReadError> {
        let bytes = [&(json.len() as u32).to_le_bytes(), json.as_bytes()].concat();
        read(&mut bytes.as_slice(), MAX_HELLO_BYTES)
    }

    #[test]
    fn the_spelling_of_version_1_is_fixed() {
        let mut bytes = Vec::new();
        encode_request(&Kill { session: "ab".into() }, &mut bytes);
        assert_eq!(bytes, b"\x26\0\0\0{\"ask\":\"kill\",\"with\":{\"session\":\"ab\"}}");
        let hello: Hello = parse(r#"{"versions":{"release":"0.1.0","oldest":1,"newest":1},"token":"t"}"#).unwrap();
        assert_eq!((hello.versions.newest, hello.token.as_deref()), (1, Some("t")));
    }

    #[test]
    fn a_newer_peers_fields_and_reasons_are_tolerated() {
        let welcome: Answer<Welcome> = parse(r#"{"Ok":{"tenant":"a","colour":[1]}}"#).unwrap();
        assert_eq!(welcome.unwrap().tenant, "a");
        let refused: Answer<Done> = parse(r#"{"Err":{"reason":"too_hot","message":"wait"}}"#).unwrap();
        assert_eq!(refused.unwrap_err(), Refusal::new(Reason::Other, "wait"));
    }

    #[test]
    fn a_mismatch_names_both_releases_and_the_one_to_upgrade() {
        let versions = |release: &str, oldest, newest| Versions { release: release.into(), oldest, newest };
        assert_eq!(Versions::agree(&versions("2.0", 1, 3), &versions("1.0", 1, 2)), Ok(2));
        assert_eq!(
            Versions::agree(&versions("3.0", 3, 4), &versions("1.0", 1, 1)).unwrap_err().message,
            "the client is Outboard 3.0 (protocols 3 to 4) and the server is Outboard 1.0 (protocol 1); \
             upgrade the server"
        );
    }

    #[test]
    fn errors_do_not_quote_the_message() {
        let error = parse::<Hello>(r#"{"versions":"secret"}"#).err().unwrap();
        assert!(!error.to_string().contains("secret"));
        let error = read::<Hello>(&mut [0xff; 4].as_slice(), 10).err().unwrap();
        assert_eq!(error.to_string(), "a control message of 4294967295 bytes is over the limit of 10");
    }
}
