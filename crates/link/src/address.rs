//! Addresses of servers. Only [`Address::with_token`] and [`Token::reveal`] ever show a token: errors quote no input.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

const SCHEME: &str = "outboard://";
/// What fits in `sockaddr_un`, less the final zero.
const MAX_PATH_BYTES: usize = 107;

/// The address of a server. It displays as `HOST:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// `outboard://TOKEN@HOST:PORT/FINGERPRINT`.
    Tls {
        /// What the client shows to be admitted.
        token: Token,
        /// Where the server listens.
        endpoint: Endpoint,
        /// The fingerprint of the certificate that the server must present.
        fingerprint: Fingerprint,
    },
    /// `unix:PATH`, for a server on the same host.
    Unix(PathBuf),
}

/// The part of an address that is malformed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    /// The text starts with neither `outboard://` nor `unix:`.
    #[error("the address must look like outboard://TOKEN@HOST:PORT/FINGERPRINT or unix:PATH")]
    Scheme,
    /// The token is missing, or has other characters.
    #[error(
        "the address needs a token (letters, digits and -._~) before an @; copy it whole from `outboard token create`"
    )]
    Token,
    /// The host is neither a name nor an IP address.
    #[error("the host must be a name, an IPv4 address, or an IPv6 address in brackets, as in [::1]:PORT")]
    Host,
    /// The port is missing, or out of range.
    #[error("the host must be followed by a colon and a port from 1 to 65535")]
    Port,
    /// The fingerprint is missing, or malformed.
    #[error(
        "the address must end in a fingerprint of 64 hexadecimal digits; copy it whole from `outboard token create`"
    )]
    Fingerprint,
    /// The socket's path is empty, too long, or itself an address.
    #[error("unix: must be followed by the path of a socket, of at most {MAX_PATH_BYTES} bytes")]
    Path,
}

impl Address {
    /// The full form, which parses back to this address. It holds the token: keep it out of errors and logs.
    pub fn with_token(&self) -> String {
        match self {
            Self::Tls { token, endpoint, fingerprint } => format!("{SCHEME}{}@{endpoint}/{fingerprint}", token.0),
            Self::Unix(_) => self.to_string(),
        }
    }

    /// Whether both addresses name the same host and port, or the same socket, whatever their tokens are.
    pub fn has_same_endpoint(&self, other: &Address) -> bool {
        match (self, other) {
            (Self::Tls { endpoint: one, .. }, Self::Tls { endpoint: other, .. }) => one == other,
            _ => self == other,
        }
    }

    /// The token. The address of a Unix socket has none.
    pub fn token(&self) -> Option<&Token> {
        match self {
            Self::Tls { token, .. } => Some(token),
            Self::Unix(_) => None,
        }
    }
}

/// `text` without the white space, quotes, brackets and invisible marks that mail, chat and editors put round an
/// address.
pub fn trim_pasted(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'`‘’“”„«»<>\u{feff}\u{200b}\u{200e}\u{200f}".contains(c))
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text = trim_pasted(text);
        if let Some(path) = text.strip_prefix("unix:") {
            // An address pasted after `unix:` would be displayed with its token.
            let holds_address = path.contains(SCHEME);
            if holds_address || path.contains('\0') || !(1..=MAX_PATH_BYTES).contains(&path.len()) {
                return Err(AddressError::Path);
            }
            return Ok(Self::Unix(path.into()));
        }
        let rest = text.strip_prefix(SCHEME).ok_or(AddressError::Scheme)?;
        let (token, rest) = rest.split_once('@').ok_or(AddressError::Token)?;
        let (endpoint, fingerprint) = rest.split_once('/').ok_or(AddressError::Fingerprint)?;
        Ok(Self::Tls { token: token.parse()?, endpoint: endpoint.parse()?, fingerprint: fingerprint.parse()? })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tls { endpoint, .. } => endpoint.fmt(f),
            Self::Unix(path) => f.pad(&format!("unix:{}", path.display())),
        }
    }
}

/// A tenant's secret: letters, digits and `-._~`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Token(String);

impl Token {
    /// The token's text. Keep it out of errors and logs.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl FromStr for Token {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
        if text.is_empty() || !text.bytes().all(is_allowed) {
            return Err(AddressError::Token);
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

/// A host and a port, written as `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// A name or an IP address, without the brackets that an IPv6 address is written in.
    pub host: String,
    /// The TCP port.
    pub port: u16,
}

impl FromStr for Endpoint {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if text.ends_with(']') {
            return Err(AddressError::Port);
        }
        let (host, port) = text.rsplit_once(':').ok_or(AddressError::Port)?;
        Ok(Self { host: parse_host(host)?.into(), port: parse_port(port)? })
    }
}

/// Checks a host name or an IP address, and returns it without brackets.
fn parse_host(text: &str) -> Result<&str, AddressError> {
    match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(literal) if is_ipv6_literal(literal) => Ok(literal),
        None if is_name(text) => Ok(text),
        _ => Err(AddressError::Host),
    }
}

fn parse_port(text: &str) -> Result<u16, AddressError> {
    match text.parse() {
        Ok(port @ 1..) if !text.starts_with('+') => Ok(port),
        _ => Err(AddressError::Port),
    }
}

/// Whether `text` is an IPv6 address, perhaps with a zone, as in `fe80::1%eth0`.
fn is_ipv6_literal(text: &str) -> bool {
    match text.split_once('%') {
        Some((ip, zone)) => ip.parse::<Ipv6Addr>().is_ok() && is_name(zone),
        None => text.parse::<Ipv6Addr>().is_ok(),
    }
}

/// Whether `text` can be the name of a host or of a network interface, or an IPv4 address.
fn is_name(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        f.pad(&if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }
}

/// The SHA-256 hash of a certificate or public key in DER, written as 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Fingerprint(pub [u8; 32]);

impl Fingerprint {
    /// The fingerprint of a certificate or a public key.
    pub fn of(der: &[u8]) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, der).as_ref());
        Self(hash)
    }
}

impl FromStr for Fingerprint {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let mut hash = [0; 32];
        if text.len() != 2 * hash.len() {
            return Err(AddressError::Fingerprint);
        }
        for (index, digit) in text.chars().enumerate() {
            let nibble = digit.to_digit(16).ok_or(AddressError::Fingerprint)? as u8;
            hash[index / 2] = hash[index / 2] << 4 | nibble;
        }
        Ok(Self(hash))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for byte in self.0 {
            write!(f, "{byte:02x}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
