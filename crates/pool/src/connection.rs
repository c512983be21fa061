//! A control connection to one server. Every wait on it is bounded, and no error shows the token.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use outboard_base::folders::token_beside;
use outboard_base::text;
use outboard_link::{Address, ControlConnection, DialError};
use outboard_protocol::control::{self, Answer, Hello, Ping, ReadError, Reason, Refusal, Request, Version, Welcome};
use serde::de::DeserializeOwned;

use crate::container;
use crate::job::{Rank, insist};

/// From dialling to the server's welcome, so that any bad address has failed within five seconds.
const WELCOME_TIMEOUT: Duration = Duration::from_millis(4500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// Servers and relays drop quiet connections, so one that has rested this long is not used again.
const LONGEST_REST: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("{server} refused: {refusal}")]
    Refused { server: String, refusal: Refusal },
    #[error("{server} did not answer in time; check that the server is running and not overloaded")]
    Silent { server: String },
    #[error("{server} broke off: {cause}; see the server's log")]
    Broken { server: String, cause: String },
}

impl ControlError {
    pub fn reason(&self) -> Option<Reason> {
        match self {
            ControlError::Refused { refusal, .. } => Some(refusal.reason),
            _ => None,
        }
    }
}

pub struct Connection {
    address: Address,
    control: ControlConnection,
    /// Absent until the hello has been sent and answered.
    welcome: Option<Welcome>,
    dialled: Instant,
    /// Absent after a failure, which may have left half a message on the wire.
    last_used: Option<Instant>,
}

impl Connection {
    /// Dials. The hello leaves with the first request, which saves a round trip. A rank of an MPI job spends that,
    /// so that it can try again until it has been welcomed.
    pub fn open(address: &Address) -> Result<Connection, ControlError> {
        if Rank::of_this_process().is_none() {
            return Connection::dial(address);
        }
        insist(|| Connection::dial(address).and_then(|mut connection| connection.ask(&Ping {}).map(|_| connection)))
    }

    fn dial(address: &Address) -> Result<Connection, ControlError> {
        let dialled = Instant::now();
        let control = outboard_link::dial(address)?;
        Ok(Connection { address: address.clone(), control, welcome: None, dialled, last_used: Some(dialled) })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// What the server said of itself and of this client. It is known once a request has been answered.
    pub fn welcome(&self) -> Option<&Welcome> {
        self.welcome.as_ref()
    }

    /// Whether both lead to one running server, as two names or ports of a machine do. Both must have been answered.
    pub fn is_to_same_server(&self, other: &Connection) -> bool {
        let instance = |connection: &Connection| connection.welcome.as_ref()?.instance;
        instance(self).is_some() && instance(self) == instance(other)
    }

    /// One round trip. It dials again first if the connection has failed or rested long, but never repeats a request.
    pub fn ask<R: Request>(&mut self, request: &R) -> Result<R::Reply, ControlError> {
        self.ask_within(request, ANSWER_TIMEOUT, &mut Vec::new())
    }

    /// As [`Connection::ask`], and appends the descriptors that came with the reply.
    pub fn ask_within<R: Request>(
        &mut self,
        request: &R,
        patience: Duration,
        descriptors: &mut Vec<OwnedFd>,
    ) -> Result<R::Reply, ControlError> {
        if self.last_used.is_none_or(|when| when.elapsed() > LONGEST_REST) {
            *self = Connection::open(&self.address)?;
        }
        self.last_used = None;
        let mut bytes = Vec::new();
        if self.welcome.is_none() {
            control::encode(&Hello { version: Version::ours(), token: self.token()? }, &mut bytes);
        }
        control::encode_request(request, &mut bytes);
        self.control.set_deadline(Some(Instant::now() + WELCOME_TIMEOUT));
        let sent = self.control.write_all(&bytes).and_then(|()| self.control.flush());
        if self.welcome.is_none() {
            // Even if sending failed: a server that hung up may have said why.
            let welcome: Answer<Welcome> = self.receive(self.dialled + WELCOME_TIMEOUT, descriptors)?;
            let agreed = welcome.and_then(|it| Version::check_same_protocol(&Version::ours(), &it.version).map(|_| it));
            self.welcome = Some(agreed.map_err(|refusal| self.refused(refusal))?);
        }
        sent.map_err(|error| self.failed(error.into()))?;
        let answer: Answer<R::Reply> = self.receive(Instant::now() + patience, descriptors)?;
        self.last_used = Some(Instant::now());
        answer.map_err(|refusal| self.refused(refusal))
    }

    /// The token to show. On a Unix socket, the server's own user has none.
    fn token(&self) -> Result<Option<String>, ControlError> {
        let path = match &self.address {
            Address::Tls { token, .. } => return Ok(Some(token.reveal().into())),
            Address::Unix(socket) => token_beside(socket),
        };
        let unreadable = |cause: String| {
            self.refused(Refusal::new(Reason::Token, format!("cannot read the token in {}: {cause}", path.display())))
        };
        match std::fs::read(&path) {
            Ok(bytes) => Ok(Some(text::decode(&bytes).map_err(|error| unreadable(error.to_string()))?.trim().into())),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok(container::socket_token(&self.address).map(|token| token.reveal().into()))
            }
            Err(error) => Err(unreadable(error.to_string())),
        }
    }

    fn receive<T: DeserializeOwned>(&mut self, until: Instant, files: &mut Vec<OwnedFd>) -> Result<T, ControlError> {
        struct Collecting<'a>(&'a mut ControlConnection, &'a mut Vec<OwnedFd>);
        impl Read for Collecting<'_> {
            fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
                self.0.read_with_descriptors(bytes, self.1)
            }
        }
        self.control.set_deadline(Some(until));
        let received = control::read(&mut Collecting(&mut self.control, files), control::MAX_ANSWER_BYTES);
        received.map_err(|error| self.failed(error))
    }

    fn refused(&self, mut refusal: Refusal) -> ControlError {
        refusal.message = outboard_base::text::printable(&refusal.message);
        ControlError::Refused { server: self.address.to_string(), refusal }
    }

    fn failed(&self, error: ReadError) -> ControlError {
        let server = self.address.to_string();
        let cause = match error {
            ReadError::Io(error) if error.kind() == ErrorKind::TimedOut => return ControlError::Silent { server },
            ReadError::Io(error) if error.kind() == ErrorKind::UnexpectedEof => "it closed the connection".into(),
            ReadError::Io(error) => match error.downcast() {
                Ok(cause) => return DialError { address: server, cause }.into(),
                Err(error) => error.to_string(),
            },
            error => error.to_string(),
        };
        ControlError::Broken { server, cause }
    }
}
