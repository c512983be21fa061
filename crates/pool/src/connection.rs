//! A control connection to one server. Every wait on it is bounded, and no error shows the token.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use outboard_base::folders::token_beside;
use outboard_base::text;
use outboard_link::{Address, ControlConnection, DialError};
use outboard_protocol::control::{self, Answer, Hello, Ping, ReadError, Reason, Refusal, Request, Version, Welcome};
use serde::de::DeserializeOwned;

use crate::container;
use crate::control_error::ControlError;
use crate::rank::Rank;
use crate::retry::{retry_across_restart, retry_if_rank};

/// The time from dialling to the server's welcome. With it, any bad address has failed within five seconds.
const WELCOME_TIMEOUT: Duration = Duration::from_millis(4500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// A connection that has rested this long is not used again, since servers and relays drop quiet connections.
const LONGEST_REST: Duration = Duration::from_secs(60);

/// How long a failure stands in for the next attempt to reach its server.
const FAILURE_LIFETIME: Duration = Duration::from_secs(1);

/// The failures of [`Connection::fail_next_open`], each with its server and its time.
static RECENT_FAILURES: Mutex<Vec<(Address, Instant, ControlError)>> = Mutex::new(Vec::new());

/// A control connection to one server. It dials again by itself when it has to.
pub struct Connection {
    address: Address,
    control: ControlConnection,
    /// The server's answer to the hello, once that has come.
    welcome: Option<Welcome>,
    dialled: Instant,
    /// When the connection last worked. It is `None` after a failure, which may have left half a message on the wire.
    last_used: Option<Instant>,
}

impl Connection {
    /// Dials a server. The hello leaves with the first request, which saves a round trip. A rank of an MPI job does
    /// spend that round trip, so that it can try again until it has been welcomed.
    pub fn open(address: &Address) -> Result<Connection, ControlError> {
        if let Some(error) = take_recent_failure(address) {
            return Err(error);
        }
        if Rank::of_this_process().is_none() {
            return Connection::dial(address);
        }
        retry_if_rank(|| {
            let mut connection = Connection::dial(address)?;
            connection.ask(&Ping {})?;
            Ok(connection)
        })
    }

    /// Has the next [`Connection::open`] of `address` fail with `error`, if it comes within a moment. A command that has
    /// just waited in vain for a server thus does not wait a second time.
    pub(crate) fn fail_next_open(address: &Address, error: ControlError) {
        RECENT_FAILURES.lock().unwrap_or_else(PoisonError::into_inner).push((address.clone(), Instant::now(), error));
    }

    fn dial(address: &Address) -> Result<Connection, ControlError> {
        let (dialled, control) = retry_across_restart(true, || Ok((Instant::now(), outboard_link::dial(address)?)))?;
        Ok(Connection { address: address.clone(), control, welcome: None, dialled, last_used: Some(dialled) })
    }

    /// Returns the address that was dialled.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Returns what the server said of itself and of this client. That is known once a request has been answered.
    pub fn welcome(&self) -> Option<&Welcome> {
        self.welcome.as_ref()
    }

    /// Returns whether both connections lead to one running server, as two names or ports of a machine do. Both must
    /// have had an answer.
    pub fn is_to_same_server(&self, other: &Connection) -> bool {
        let instance = |connection: &Connection| connection.welcome.as_ref()?.instance;
        instance(self).is_some() && instance(self) == instance(other)
    }

    /// Sends a request, and waits for its reply. If the connection has failed or rested long, it dials again first. It
    /// waits for a server that is restarting, but repeats only the requests that are harmless to repeat.
    pub fn ask<R: Request>(&mut self, request: &R) -> Result<R::Reply, ControlError> {
        self.ask_within(request, ANSWER_TIMEOUT, &mut Vec::new())
    }

    /// As [`Connection::ask`], with a time limit of the caller's. Descriptors that come with the reply are appended to
    /// `descriptors`.
    pub fn ask_within<R: Request>(
        &mut self,
        request: &R,
        timeout: Duration,
        descriptors: &mut Vec<OwnedFd>,
    ) -> Result<R::Reply, ControlError> {
        retry_across_restart(R::IS_REPEATABLE, || self.ask_once(request, timeout, descriptors))
    }

    fn ask_once<R: Request>(
        &mut self,
        request: &R,
        timeout: Duration,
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
            // The welcome is read even if sending failed, since a server that hung up may have said why.
            let welcome: Answer<Welcome> = self.receive(self.dialled + WELCOME_TIMEOUT, descriptors)?;
            let welcome = welcome.map_err(|refusal| self.refused(refusal))?;
            Version::check_same_protocol(&Version::ours(), &welcome.version)
                .map_err(|refusal| self.refused(refusal))?;
            self.welcome = Some(welcome);
        }
        sent.map_err(|error| self.failed(error.into()))?;
        let answer: Answer<R::Reply> = self.receive(Instant::now() + timeout, descriptors)?;
        self.last_used = Some(Instant::now());
        answer.map_err(|refusal| self.refused(refusal))
    }

    /// Returns the token to show. For a Unix socket, that is in a file beside the socket or in a container's devices.
    /// The server's own user has none.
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

    fn receive<T: DeserializeOwned>(
        &mut self,
        deadline: Instant,
        descriptors: &mut Vec<OwnedFd>,
    ) -> Result<T, ControlError> {
        self.control.set_deadline(Some(deadline));
        let mut reader = DescriptorReader { control: &mut self.control, descriptors };
        let received = control::read(&mut reader, control::MAX_ANSWER_BYTES);
        received.map_err(|error| self.failed(error))
    }

    fn refused(&self, mut refusal: Refusal) -> ControlError {
        refusal.message = text::printable(&refusal.message);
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

fn take_recent_failure(address: &Address) -> Option<ControlError> {
    let mut failures = RECENT_FAILURES.lock().unwrap_or_else(PoisonError::into_inner);
    failures.retain(|(_, when, _)| when.elapsed() < FAILURE_LIFETIME);
    let position = failures.iter().position(|(server, ..)| server == address)?;
    Some(failures.swap_remove(position).2)
}

/// A reader of a connection that keeps the descriptors which arrive with the bytes.
struct DescriptorReader<'a> {
    control: &'a mut ControlConnection,
    descriptors: &'a mut Vec<OwnedFd>,
}

impl Read for DescriptorReader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.control.read_with_descriptors(bytes, self.descriptors)
    }
}
