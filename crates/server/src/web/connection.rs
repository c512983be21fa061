//! One HTTP connection.
//!
//! TLS ends here, with the server's own certificate. Without TLS, the server takes a token, and serves the page that
//! asks for one, only where nothing has crossed a network. A connection that shows no token gets one answer.

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use outboard_protocol::control::{Answer, Reason, Refusal, Version};

use super::http::{self, Afterwards, Request, Response};
use super::routes::{self, Route};
use crate::connections::{MAX_CONNECTIONS_PER_TENANT, Peer, Registration, Socket, TenantAtLimit};
use crate::requests::Context;
use crate::shared::Shared;
use crate::tokens::Caller;

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 22;
/// How long a caller that has shown a token has to take an answer and send its next request.
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves a connection that does not speak Outboard's own protocol. `first_byte` has been read from it.
pub fn serve(shared: &Arc<Shared>, registration: Registration, mut socket: Socket, first_byte: u8) -> io::Result<()> {
    let tls_config = shared.tls.clone().filter(|_| first_byte == TLS_HANDSHAKE);
    let mut connection = HttpConnection { shared, registration, is_encrypted: tls_config.is_some() };
    match tls_config {
        Some(config) => {
            let mut tls = rustls::ServerConnection::new(config).map_err(io::Error::other)?;
            tls.read_tls(&mut &[first_byte][..])?;
            let mut stream = rustls::Stream::new(&mut tls, &mut socket);
            connection.serve(&mut stream, Vec::new(), |stream| stream.sock)?;
            stream.conn.send_close_notify();
            stream.flush()?;
        }
        None if first_byte.is_ascii_uppercase() => connection.serve(&mut socket, vec![first_byte], |socket| socket)?,
        None => return Err(io::Error::other("the peer speaks neither Outboard's protocol nor HTTP")),
    }
    socket.linger();
    Ok(())
}

struct HttpConnection<'a> {
    shared: &'a Arc<Shared>,
    registration: Registration,
    is_encrypted: bool,
}

impl HttpConnection<'_> {
    /// Answers requests until the connection is to close. `socket_of` finds the socket below the stream.
    fn serve<S: Read + Write>(
        &mut self,
        stream: &mut S,
        mut unread: Vec<u8>,
        socket_of: impl Fn(&mut S) -> &mut Socket,
    ) -> io::Result<()> {
        loop {
            let request = match http::read(stream, &mut unread)? {
                Ok(request) => request,
                Err(refusal) => return refusal.send(stream, None, Afterwards::Close),
            };
            let response = self.answer(&request);
            let mut afterwards = Afterwards::Close;
            if self.registration.is_admitted() {
                socket_of(stream).set_deadline_in(KEEP_ALIVE_TIMEOUT);
                if request.keep_alive && response.status != 401 {
                    afterwards = Afterwards::KeepAlive;
                }
            }
            response.send(stream, Some(&request), afterwards)?;
            if afterwards == Afterwards::Close {
                return Ok(());
            }
        }
    }

    fn answer(&mut self, request: &Request) -> Response {
        let is_private = self.is_encrypted || stays_on_this_host(self.registration.peer, &request.host);
        if !is_private && request.path != routes::HEALTH {
            return send_to_tls(request);
        }
        match routes::find(&self.shared.table, request) {
            Route::Public(response) => response,
            Route::NeedsToken(handler) => self.call(handler, request).unwrap_or_else(Response::from),
        }
    }

    fn call(&mut self, handler: routes::Handler, request: &Request) -> Answer<Response> {
        let caller = self.admit(request)?;
        handler(&mut Context::new(self.shared, &self.registration, &caller, &Version::ours()), request)
    }

    /// Checks a request's token. Every request is checked, so a revoked token stops working on open connections too.
    fn admit(&mut self, request: &Request) -> Answer<Caller> {
        let peer = self.registration.peer;
        let caller = match &request.token {
            Some(token) => self.shared.identify(token, peer)?,
            None if peer.needs_no_token() => Caller::local(),
            None => {
                let message = "send `Authorization: Bearer TOKEN`, with the part of your address before the @";
                return Err(Refusal::new(Reason::Token, message));
            }
        };
        if !self.registration.is_admitted()
            && let Err(TenantAtLimit) = self.registration.admit(&caller.tenant.name)
        {
            let limit = MAX_CONNECTIONS_PER_TENANT;
            let message = format!("this tenant is at the limit of {limit} connections; close some");
            return Err(Refusal::new(Reason::Limit, message));
        }
        Ok(caller)
    }
}

/// Returns whether a request has crossed no network. A port forwarder on this host makes any peer look local, so the
/// `host` that the client dialled must be local too.
fn stays_on_this_host(peer: Peer, host: &str) -> bool {
    let Peer::Tcp(address) = peer else { return true };
    let name = match host.rsplit_once(':') {
        Some((name, port)) if port.parse::<u16>().is_ok() => name,
        _ => host,
    };
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    is_loopback(address.ip()) && (name == "localhost" || name.trim_matches(['[', ']']).parse().is_ok_and(is_loopback))
}

/// Tells a client to use TLS. A request with a token is refused and not redirected, or its sender would never learn of
/// the mistake.
fn send_to_tls(request: &Request) -> Response {
    if request.token.is_some() {
        let message = "this token has crossed a network in the clear; use https://, and have the token replaced";
        return Response::error(403, message);
    }
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._:[]".contains(c);
    if request.path == "/" && !request.host.is_empty() && request.host.chars().all(is_plain) {
        return Response::error(307, "use https://").with_header("Location", format!("https://{}/", request.host));
    }
    Response::error(403, "use https:// on this same port")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_needs_a_local_peer_and_a_local_name() {
        let local = |peer: &str, host| stays_on_this_host(Peer::Tcp(peer.parse().unwrap()), host);
        for host in ["localhost", "localhost:7462", "127.0.0.1:1", "[::1]", "[::1]:7462"] {
            assert!(local("127.0.0.1:9", host) && local("[::ffff:127.0.0.1]:9", host), "{host}");
            assert!(!local("192.0.2.1:9", host), "{host}");
        }
        for host in ["", "gpu.example", "localhost.example:80", "192.0.2.1:7462"] {
            assert!(!local("127.0.0.1:9", host), "{host}");
        }
    }
}
