//! The ways in which reaching a server fails.

use std::io::{self, ErrorKind};

use rustix::io::Errno;
use rustls::CertificateError;

use crate::preamble::{LINK_VERSION, REFUSAL_BYTES, ReceivedRefusal, Redirect, Refusal};

/// A failure to reach a server, with the server's address.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach {address}: {cause}")]
pub struct DialError {
    /// The server's address, without its token.
    pub address: String,
    /// What went wrong.
    pub cause: DialFailure,
}

/// Why a server could not be reached.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DialFailure {
    /// The name's lookup failed or timed out.
    #[error("the host name is not known ({0}); check its spelling and this machine's name service")]
    UnknownHost(io::Error),
    /// The port refused the connection, or the Unix socket does not exist.
    #[error("nothing listens there; check the address, and that `outboard serve` is running")]
    Refused,
    /// This machine forbids the connection.
    #[error("this user may not connect; check the permissions of the socket, or this machine's firewall")]
    Denied,
    /// No TCP connection came about.
    #[error("the host does not answer ({0}); check that it is up and that no firewall blocks the port")]
    Unreachable(io::Error),
    /// The connection opened, and then the time ran out.
    #[error("the connection opened but nothing answered; check that the port leads to a running Outboard server")]
    Silent,
    /// The other side closed or reset the connection.
    #[error("the connection closed with no answer; check that the port leads to a running Outboard server")]
    HungUp,
    /// The answer was neither a TLS handshake nor a refusal.
    #[error("what listens there is not an Outboard server; check the port")]
    NotOutboard,
    /// The other side proved another key than the expected one.
    #[error(
        "the server's key does not match the fingerprint, so it has changed or this is another server; \
         ask its operator for a new address"
    )]
    WrongFingerprint,
    /// The server speaks the given link version, which is not this one.
    #[error("the server speaks link version {0} and this client {LINK_VERSION}; upgrade the older one")]
    Version(u16),
    /// The server refused with [`Refusal::SessionGone`].
    #[error("the server no longer has this session; see its log for the reason, and run the program again")]
    SessionGone,
    /// The session is on another server now.
    #[error("the session has moved to {}", .0.endpoint)]
    Moved(Redirect),
    /// The server refused with [`Refusal::Busy`], or its Unix socket's queue stayed full.
    #[error("the server has too many connections; try again later")]
    Busy,
    /// The server refused with [`Refusal::Starting`].
    #[error("the server is restarting, and is not ready yet; try again later, or see its log")]
    Starting,
    /// rustls refused the handshake for another reason than the key.
    #[error("the TLS handshake failed ({0}); check that nothing on the way alters the connection")]
    Handshake(rustls::Error),
    /// This process lacks a resource.
    #[error("{0}; check this process's limits on open files, threads and memory")]
    Local(io::Error),
}

impl DialFailure {
    /// Adds the address that could not be reached.
    pub(crate) fn at(self, address: &impl ToString) -> DialError {
        DialError { address: address.to_string(), cause: self }
    }

    /// Classifies an error on a connection that is open.
    pub(crate) fn of_exchange(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::TimedOut => Self::Silent,
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::HungUp,
            _ => match error.downcast::<rustls::Error>() {
                Ok(rustls::Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure)) => {
                    Self::WrongFingerprint
                }
                Ok(error) => Self::Handshake(error),
                Err(error) => Self::Local(error),
            },
        }
    }

    /// Classifies an error of `socket` or `connect`.
    pub(super) fn of_connect(error: Errno) -> Self {
        match error {
            Errno::CONNREFUSED | Errno::NOENT | Errno::NOTDIR => Self::Refused,
            Errno::ACCESS | Errno::PERM => Self::Denied,
            Errno::PROTOTYPE => Self::NotOutboard,
            Errno::CONNRESET => Self::HungUp,
            Errno::AGAIN => Self::Busy,
            Errno::MFILE | Errno::NFILE | Errno::NOMEM => Self::Local(error.into()),
            _ => Self::Unreachable(error.into()),
        }
    }

    /// Classifies what a server sent in place of a handshake.
    pub(super) fn of_refusal(answer: &[u8; REFUSAL_BYTES]) -> Self {
        let Some(ReceivedRefusal { reason, server_version }) = Refusal::parse(answer) else { return Self::NotOutboard };
        match reason {
            Refusal::SessionGone => Self::SessionGone,
            Refusal::Busy => Self::Busy,
            Refusal::Starting => Self::Starting,
            Refusal::Moved => Self::NotOutboard,
            Refusal::Version => Self::Version(server_version),
        }
    }
}
