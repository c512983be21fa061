//! The opening of a control connection, in which the two ends compare their versions and the client shows its token.
//!
//! Every release of every protocol version must be able to read these messages. Otherwise two ends that differ could
//! not refuse each other by name.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::request::{Reason, Refusal};

/// The version of the protocol that this build speaks. It covers the control conversation and a session's calls.
pub const PROTOCOL_VERSION: u32 = 2;
/// The release of Outboard that this build is.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// What one end of a connection is: its release of Outboard, and the protocol that the release speaks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "SpeltVersion", into = "SpeltVersion")]
pub struct Version {
    /// The release, such as "0.1.0".
    pub release: String,
    /// The release's [`PROTOCOL_VERSION`].
    pub protocol: u32,
}

/// A [`Version`] as it is in JSON, where the protocol is both ends of a range.
///
/// A server of protocol 1 would take a missing `oldest` for 0, and accept a client that it must refuse.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SpeltVersion {
    release: String,
    oldest: u32,
    newest: u32,
}

impl From<SpeltVersion> for Version {
    fn from(spelt: SpeltVersion) -> Version {
        Version { release: spelt.release, protocol: spelt.newest }
    }
}

impl From<Version> for SpeltVersion {
    fn from(Version { release, protocol }: Version) -> SpeltVersion {
        SpeltVersion { release, oldest: protocol, newest: protocol }
    }
}

impl Version {
    /// Returns the version of this build.
    pub fn ours() -> Version {
        Version { release: RELEASE.into(), protocol: PROTOCOL_VERSION }
    }

    /// Checks that a client and a server speak the same protocol. The refusal names both releases.
    pub fn check_same_protocol(client: &Version, server: &Version) -> Result<(), Refusal> {
        if client.protocol == server.protocol {
            return Ok(());
        }
        let older = if client.protocol < server.protocol { "client" } else { "server" };
        let message = format!("the client is {client} and the server is {server}; upgrade the {older}");
        Err(Refusal::new(Reason::Version, message))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Outboard {} (protocol {})", self.release, self.protocol)
    }
}

/// A client's first message. It holds a token, and so does not implement `Debug`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    /// The client's version.
    #[serde(rename = "versions")]
    pub version: Version,
    /// The client's token. The server's own user needs none on the Unix socket.
    pub token: Option<String>,
}

messages! {
    /// A server's reply to a [`Hello`] that it accepts.
    pub struct Welcome {
        /// The server's version.
        #[serde(rename = "versions")]
        pub version: Version,
        /// The name of the tenant that the token belongs to.
        pub tenant: String,
        /// Whether the tenant is one of the server's operators.
        pub operator: bool,
        /// When the token expires, in seconds since 1970.
        pub expires: Option<u64>,
        /// A random name that is new at each start of a server, unless the kernel gave no random bytes. It tells one
        /// server at two addresses from two servers that share a key.
        pub instance: Option<[u8; 16]>,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_names_both_releases_and_the_one_to_upgrade() {
        let version = |release: &str, protocol| Version { release: release.into(), protocol };
        assert_eq!(Version::check_same_protocol(&version("2.0", 2), &version("1.0", 2)), Ok(()));
        assert_eq!(
            Version::check_same_protocol(&version("3.0", 3), &version("1.0", 1)).unwrap_err().message,
            "the client is Outboard 3.0 (protocol 3) and the server is Outboard 1.0 (protocol 1); upgrade the server"
        );
    }

    #[test]
    fn a_version_is_spelt_as_every_release_reads_it() {
        let hello = Hello { version: Version { release: "1.0".into(), protocol: 2 }, token: None };
        let json = r#"{"versions":{"release":"1.0","oldest":2,"newest":2},"token":null}"#;
        assert_eq!(serde_json::to_string(&hello).unwrap(), json);
    }
}
