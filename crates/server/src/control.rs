//! One control connection: the hello, and then one answer to each request. Bad input ends this connection, and nothing
//! else.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use outboard_protocol::control::moves::TICKET_PREFIX;
use outboard_protocol::control::{self, Answer, Done, Envelope, Hello, ReadError, Reason, Refusal, Version, Welcome};
use outboard_protocol::transfer;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::connections::{MAX_CONNECTIONS_PER_TENANT, Registration, Socket, TenantAtLimit};
use crate::moves::{End, Ticket};
use crate::requests::{self, Context, Credential};
use crate::shared::Shared;
use crate::tokens::Caller;

/// How long a connection may be silent. Clients stop using a connection after a much shorter rest.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const SEND_TIMEOUT: Duration = Duration::from_secs(30);
const MOVE_BUFFER_BYTES: usize = 256 << 10;

/// The value of [`Welcome::instance`]. It can be static, as a process runs one server.
static INSTANCE: LazyLock<Option<[u8; 16]>> = LazyLock::new(|| outboard_base::random().ok());

/// A control connection, with TLS unless it is on a Unix socket.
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
    /// Sends an answer. Only a Unix socket can carry `descriptor`.
    fn send(&mut self, answer: &Answer<impl Serialize>, descriptor: Option<OwnedFd>) -> io::Result<()> {
        let mut bytes = Vec::new();
        control::encode(answer, &mut bytes);
        self.socket.set_deadline_in(SEND_TIMEOUT);
        if let Some(tls) = &mut self.tls {
            let mut stream = rustls::Stream::new(tls, &mut self.socket);
            stream.write_all(&bytes)?;
            return stream.flush();
        }
        let sent_bytes = match descriptor {
            Some(descriptor) => outboard_link::send_with_descriptors(&self.socket, &bytes, &[descriptor.as_fd()])?,
            None => 0,
        };
        self.socket.write_all(&bytes[sent_bytes..])
    }

    /// Returns the next message, or `None` once the peer has left or has been told what it did wrong.
    fn receive<T: DeserializeOwned>(&mut self, limit_bytes: usize) -> io::Result<Option<T>> {
        let refusal = match control::read(self, limit_bytes) {
            Ok(message) => return Ok(Some(message)),
            Err(ReadError::Io(error)) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            Err(ReadError::Io(error)) => return Err(error),
            Err(error @ ReadError::TooLong { .. }) => Refusal::new(Reason::Limit, error.to_string()),
            Err(error @ ReadError::Malformed(_)) => Refusal::new(Reason::Malformed, error.to_string()),
        };
        self.refuse(refusal)?;
        Ok(None)
    }

    /// Sends a refusal, and ends the connection.
    fn refuse(&mut self, refusal: Refusal) -> io::Result<()> {
        self.send(&Answer::<Done>::Err(refusal), None)?;
        self.socket.linger();
        Ok(())
    }
}

/// Serves a control connection until it ends.
pub fn serve(shared: &Arc<Shared>, mut connection: Registration, socket: Socket) -> io::Result<()> {
    let peer = connection.peer;
    let mut stream = Stream { socket, tls: None };
    if let Some(config) = &shared.tls
        && !peer.is_on_unix_socket()
    {
        stream.tls = Some(rustls::ServerConnection::new(config.clone()).map_err(io::Error::other)?);
    }

    let Some(hello) = stream.receive::<Hello>(control::MAX_HELLO_BYTES)? else { return Ok(()) };
    if let Some(ticket) = hello.token.as_deref().filter(|token| token.starts_with(TICKET_PREFIX)) {
        return relay_move(shared, connection, stream, ticket);
    }
    if let Some(credential) = hello.token.as_deref().and_then(Credential::in_token) {
        return serve_other_server(shared, connection, stream, &hello, &credential);
    }
    let caller = match admit(shared, &mut connection, &hello) {
        Ok(caller) => caller,
        Err(refusal) => {
            log::info!("refused {peer}: {refusal}");
            return stream.refuse(refusal);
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
        stream.socket.set_deadline_in(IDLE_TIMEOUT);
        let Some(request) = stream.receive::<Envelope>(control::MAX_REQUEST_BYTES)? else { return Ok(()) };
        let caller = match shared.tokens.current().with_present_limits(&caller) {
            Ok(caller) => caller,
            Err(refusal) => return stream.refuse(refusal),
        };
        log::trace!("{} asks: {}", tenant.name, request.ask);
        let mut context = Context::new(shared, &connection, &caller, &hello.version);
        let answer = requests::answer(&mut context, request);
        let sent = stream.send(&answer, context.descriptor);
        if context.stops_server {
            shared.table.begin_stopping();
        }
        sent?;
    }
}

/// Serves a server that is joining this one's pool, or is a member of it.
fn serve_other_server(
    shared: &Shared,
    mut connection: Registration,
    mut stream: Stream,
    hello: &Hello,
    credential: &Credential,
) -> io::Result<()> {
    let checked =
        Version::check_same_protocol(&hello.version, &Version::ours()).and_then(|()| credential.check(shared));
    let tenant = match checked {
        Ok(name) => name,
        Err(refusal) => {
            log::debug!("refused {}: {refusal}", connection.peer);
            return stream.refuse(refusal);
        }
    };
    if let Err(TenantAtLimit) = connection.admit(&tenant) {
        return stream.refuse(Refusal::new(Reason::Limit, "this server has too many connections; try again later"));
    }
    stream.send(&Ok(Welcome { version: Version::ours(), tenant, instance: *INSTANCE, ..Welcome::default() }), None)?;
    loop {
        stream.socket.set_deadline_in(IDLE_TIMEOUT);
        let Some(request) = stream.receive::<Envelope>(control::MAX_REQUEST_BYTES)? else { return Ok(()) };
        stream.send(&credential.answer(shared, request), None)?;
    }
}

/// A socket that carries a move's frames. Each read and write has a time limit of its own.
struct MoveSocket(Socket);

impl Read for MoveSocket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.set_deadline_in(transfer::SILENCE_TIMEOUT);
        self.0.read(bytes)
    }
}

/// A [`MoveSocket`] that is read in large parts. rustls itself asks for 4 KiB at a time.
struct BufferedSocket(BufReader<MoveSocket>);

impl Read for BufferedSocket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Write for BufferedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let MoveSocket(socket) = self.0.get_mut();
        socket.set_deadline_in(transfer::SILENCE_TIMEOUT);
        socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Joins a connection to the worker that its ticket is for.
fn relay_move(shared: &Shared, connection: Registration, mut stream: Stream, ticket: &str) -> io::Result<()> {
    let ticket = shared.table.lock().moves.redeem(ticket);
    let Some(Ticket { end, socket: mut worker, .. }) = ticket else {
        return stream.refuse(Refusal::new(Reason::Token, "the move's ticket is wrong or used; start the move again"));
    };
    // The registry must not push the connection out as anonymous.
    drop(connection);
    stream.send(&Ok(Done {}), None)?;
    let mut socket = BufferedSocket(BufReader::with_capacity(MOVE_BUFFER_BYTES, MoveSocket(stream.socket)));
    Err(match &mut stream.tls {
        Some(tls) => relay_to(end, &mut worker, &mut rustls::Stream::new(tls, &mut socket)),
        None => relay_to(end, &mut worker, &mut socket),
    })
}

fn relay_to(end: End, worker: &mut UnixStream, peer: &mut (impl Read + Write)) -> io::Error {
    match end {
        End::Source => transfer::relay(worker, peer),
        End::Target => transfer::relay(peer, worker),
    }
}

/// Checks a hello's version and token, and counts the connection for its tenant.
fn admit(shared: &Shared, connection: &mut Registration, hello: &Hello) -> Answer<Caller> {
    Version::check_same_protocol(&hello.version, &Version::ours())?;
    let caller = match &hello.token {
        Some(token) => shared.identify(token, connection.peer)?,
        None if connection.peer.needs_no_token() => Caller::local(),
        None => {
            let message = "only the server's own user may come without a token; ask the operator for an address";
            return Err(Refusal::new(Reason::Token, message));
        }
    };
    if let Err(TenantAtLimit) = connection.admit(&caller.tenant.name) {
        let limit = MAX_CONNECTIONS_PER_TENANT;
        let message = format!("this tenant is at the limit of {limit} control connections; try again later");
        return Err(Refusal::new(Reason::Limit, message));
    }
    Ok(caller)
}
