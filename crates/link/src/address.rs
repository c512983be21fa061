//! Addresses of servers. Only [`Address::with_token`] and [`Token::reveal`] ever show a token: errors quote no input.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

const SCHEME: &str = "outboard://";
/// What fits in `sockaddr_un`, less the final zero.
const MAX_PATH_BYTES: usize = 107;

/// `outboard://TOKEN@HOST:PORT/FINGERPRINT` or `unix:PATH`. Displays as `HOST:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tls { token: Token, endpoint: Endpoint, fingerprint: Fingerprint },
    Unix(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("the address must look like outboard://TOKEN@HOST:PORT/FINGERPRINT or unix:PATH")]
    Scheme,
    #[error(
        "the address needs a token (letters, digits and -._~) before an @; copy it whole from `outboard token create`"
    )]
    Token,
    #[error("the host must be a name, an IPv4 address, or an IPv6 address in brackets, as in [::1]:PORT")]
    Host,
    #[error("the host must be followed by a colon and a port from 1 to 65535")]
    Port,
    #[error(
        "the address must end in a fingerprint of 64 hexadecimal digits; copy it whole from `outboard token create`"
    )]
    Fingerprint,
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

    /// Whether both name one host and port, or one socket, whatever their tokens are.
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

/// `text` without the white space, quotes, brackets and invisible marks that mail, chat and editors put round an address.
pub fn trim_pasted(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'`‘’“”„«»<>\u{feff}\u{200b}\u{200e}\u{200f}".contains(c))
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text = trim_pasted(text);
        if let Some(path) = text.strip_prefix("unix:") {
            // An address pasted after `unix:` would be displayed with its token.
            let usable = (1..=MAX_PATH_BYTES).contains(&path.len()) && !path.contains('\0') && !path.contains(SCHEME);
            return if usable { Ok(Self::Unix(path.into())) } else { Err(AddressError::Path) };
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
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl FromStr for Token {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let usable = !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._~".contains(&b));
        if usable { Ok(Self(text.into())) } else { Err(AddressError::Token) }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

/// `HOST:PORT`. The host is kept without the brackets that an IPv6 literal is written in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl FromStr for Endpoint {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).ok_or(AddressError::Port)?;
        let is_name = |s: &str| {
            (1..=253).contains(&s.len()) && s.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b))
        };
        let host = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(literal) => {
                let (ip, zone) = literal.split_once('%').map_or((literal, None), |(ip, zone)| (ip, Some(zone)));
                (ip.parse::<Ipv6Addr>().is_ok() && zone.is_none_or(is_name)).then_some(literal)
            }
            None => is_name(host).then_some(host),
        };
        let host = host.ok_or(AddressError::Host)?.into();
        let port = port.parse().ok().filter(|&number| number != 0 && !port.starts_with('+'));
        Ok(Self { host, port: port.ok_or(AddressError::Port)? })
    }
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
            hash[index / 2] = hash[index / 2] << 4 | digit.to_digit(16).ok_or(AddressError::Fingerprint)? as u8;
        }
        Ok(Self(hash))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
