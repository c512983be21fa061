//! One control connection: the hello, and then one answer to each request. Whatever arrives on it, only it can end.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use outboard_protocol::control::{self, Answer, Done, Envelope, Hello, ReadError, Reason, Refusal, Version, Welcome};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::door::{Peer, Socket, Visit};
use crate::requests::{self, Context};
use crate::tokens::Caller;

/// Clients dial again after a much shorter rest.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const SEND_TIMEOUT: Duration = Duration::from_secs(30);

/// What [`Welcome::instance`] says. A process runs one server.
static INSTANCE: LazyLock<Option<[u8; 16]>> = LazyLock::new(|| outboard_base::random().ok());

struct Stream {
    socket: Socket,
    tls: Option<rustls::ServerConnection>,
}

impl Read for Stream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(tls, &mut self.socket).read(bytes),
            None => self.socket.read(bytes),
        }
    }
}

impl Stream {
    fn send(&mut self, answer: &Answer<impl Serialize>, descriptor: Option<OwnedFd>) -> io::Result<()> {
        let mut bytes = Vec::new();
        control::encode(answer, &mut bytes);
        self.socket.deadline = Instant::now() + SEND_TIMEOUT;
        if let Some(tls) = &mut self.tls {
            let mut stream = rustls::Stream::new(tls, &mut self.socket);
            return stream.write_all(&bytes).and_then(|()| stream.flush());
        }
        let sent = match descriptor {
            Some(descriptor) => outboard_link::send_with_descriptors(&self.socket, &bytes, &[descriptor.as_fd()])?,
            None => 0,
        };
        self.socket.write_all(&bytes[sent..])
    }

    /// `None` once the connection is over, because the peer has left or has been told what it did wrong.
    fn receive<T: DeserializeOwned>(&mut self, limit_bytes: usize) -> io::Result<Option<T>> {
        let refusal = match control::read(self, limit_bytes) {
            Ok(message) => return Ok(Some(message)),
            Err(ReadError::Io(error)) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            Err(ReadError::Io(error)) => return Err(error),
            Err(error @ ReadError::TooLong { .. }) => Refusal::new(Reason::Limit, error.to_string()),
            Err(error @ ReadError::Malformed(_)) => Refusal::new(Reason::Malformed, error.to_string()),
        };
        self.turn_away(refusal).map(|()| None)
    }

    fn turn_away(&mut self, refusal: Refusal) -> io::Result<()> {
        self.send(&Answer::<Done>::Err(refusal), None)?;
        self.socket.linger();
        Ok(())
    }
}

pub fn converse(mut visit: Visit, socket: Socket) -> io::Result<()> {
    let (peer, shared) = (visit.peer, visit.door.shared.clone());
    let same_host = matches!(peer, Peer::Unix { .. } | Peer::Guest);
    let tls = visit.door.tls.clone().filter(|_| !same_host).map(rustls::ServerConnection::new);
    let mut stream = Stream { socket, tls: tls.transpose().map_err(io::Error::other)? };

    let Some(hello) = stream.receive(control::MAX_HELLO_BYTES)? else { return Ok(()) };
    let caller = match admit(&mut visit, &hello) {
        Ok(caller) => caller,
        Err(refusal) => {
            log::info!("refused {peer}: {refusal}");
            return stream.turn_away(refusal);
        }
    };
    let tenant = &caller.tenant;
    log::debug!("{} connected from {peer}, with {}", tenant.name, hello.version);
    let welcome = Welcome {
        version: Version::ours(),
        tenant: tenant.name.clone(),
        operator: tenant.operator,
        expires: tenant.expires,
        instance: *INSTANCE,
    };
    stream.send(&Ok(welcome), None)?;

    loop {
        stream.socket.deadline = Instant::now() + IDLE_TIMEOUT;
        let Some(request) = stream.receive::<Envelope>(control::MAX_REQUEST_BYTES)? else { return Ok(()) };
        if let Err(refusal) = shared.tokens.current().confirm(&caller) {
            return stream.turn_away(refusal);
        }
        log::trace!("{} asks: {}", tenant.name, request.ask);
        let client = &hello.version;
        let mut context =
            Context { shared: &shared, caller: &caller, client, same_host, descriptor: None, stop: false };
        let answer = requests::answer(&mut context, request);
        let sent = stream.send(&answer, context.descriptor);
        if context.stop {
            shared.stop();
        }
        sent?;
    }
}

fn admit(visit: &mut Visit, hello: &Hello) -> Result<Caller, Refusal> {
    Version::check_same_protocol(&hello.version, &Version::ours())?;
    let caller = match (&hello.token, visit.peer) {
        (Some(token), peer) => Caller::identify(&visit.door.shared, token, peer)?,
        (None, peer) if peer.needs_no_token() => Caller::local(),
        (None, _) => {
            let message = "only the server's own user may come without a token; ask the operator for an address";
            return Err(Refusal::new(Reason::Token, message));
        }
    };
    visit.admit(&caller.tenant.name).map_err(|limit| {
        Refusal::new(
            Reason::Limit,
            format!("this tenant is at the limit of {limit} control connections; try again later"),
        )
    })?;
    Ok(caller)
}
