//! HTTP on the server's one port and on its socket: the dashboard, the API and the metrics.
//!
//! TLS ends here with the server's own certificate. Without TLS, a token is taken and the page that asks for one is
//! served only where nothing has crossed a network. Until it shows a token, a connection is a stranger at the door and
//! gets one answer.

mod http;
mod metrics;
mod routes;

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use outboard_protocol::control::history::{GetSite, Site};
use outboard_protocol::control::{Answer, Reason, Refusal};

use crate::door::{Peer, Socket, Visit};
use crate::requests::Context;
use crate::tokens::Caller;
use http::{Request, Response};

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 22;
/// For a known caller to take an answer and send its next request.
const TURN_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves a connection that is not Outboard's own. `first` has been read from it.
pub fn serve(visit: Visit, mut socket: Socket, first: u8) -> io::Result<()> {
    let tls = visit.door.tls.clone().filter(|_| first == TLS_HANDSHAKE);
    let mut guest = Guest { visit, encrypted: tls.is_some(), admitted: false };
    match tls {
        Some(config) => {
            let mut tls = rustls::ServerConnection::new(config).map_err(io::Error::other)?;
            tls.read_tls(&mut &[first][..])?;
            let mut stream = rustls::Stream::new(&mut tls, &mut socket);
            guest.converse(&mut stream, Vec::new(), |stream| stream.sock)?;
            stream.conn.send_close_notify();
            stream.flush()?;
        }
        None if first.is_ascii_uppercase() => guest.converse(&mut socket, vec![first], |socket| socket)?,
        None => return Err(io::Error::other("the peer speaks neither Outboard's protocol nor HTTP")),
    }
    socket.linger();
    Ok(())
}

struct Guest {
    visit: Visit,
    encrypted: bool,
    admitted: bool,
}

impl Guest {
    fn converse<S: Read + Write>(
        &mut self,
        stream: &mut S,
        mut unread: Vec<u8>,
        socket: impl Fn(&mut S) -> &mut Socket,
    ) -> io::Result<()> {
        loop {
            let request = match http::read(stream, &mut unread)? {
                Ok(request) => request,
                Err(refusal) => return refusal.send(stream, true, false),
            };
            let response = self.answer(&request);
            let stay = self.admitted && request.keep_alive && response.status != 401;
            if self.admitted {
                socket(stream).deadline = Instant::now() + TURN_TIMEOUT;
            }
            response.send(stream, request.method != "HEAD", stay)?;
            if !stay {
                return Ok(());
            }
        }
    }

    fn answer(&mut self, request: &Request) -> Response {
        let shared = self.visit.door.shared.clone();
        if request.path != routes::HEALTH && !self.encrypted && !stays_on_this_host(self.visit.peer, &request.host) {
            return send_to_tls(request);
        }
        routes::answer(&shared, request, || self.identify(request))
    }

    /// Every request is checked, so a revoked token stops working on open connections too.
    fn identify(&mut self, request: &Request) -> Answer<Caller> {
        let caller = match (&request.token, self.visit.peer) {
            (Some(token), peer) => Caller::identify(&self.visit.door.shared, token, peer)?,
            (None, peer) if peer.needs_no_token() => Caller::local(),
            (None, _) => {
                let message = "send `Authorization: Bearer TOKEN`, with the part of your address before the @";
                return Err(Refusal::new(Reason::Token, message));
            }
        };
        if !self.admitted {
            self.visit.admit(&caller.tenant.name).map_err(|limit| {
                Refusal::new(Reason::Limit, format!("this tenant is at the limit of {limit} connections; close some"))
            })?;
            self.admitted = true;
        }
        Ok(caller)
    }
}

/// A port forwarder on this host makes any peer look local, so the name that the client dialled must be local too.
fn stays_on_this_host(peer: Peer, host: &str) -> bool {
    let Peer::Tcp(address) = peer else { return true };
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    let loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    loopback(address.ip()) && (name == "localhost" || name.trim_matches(['[', ']']).parse().is_ok_and(loopback))
}

/// A request with a token is refused and not redirected, or its sender would never learn of the mistake.
fn send_to_tls(request: &Request) -> Response {
    if request.token.is_some() {
        let message = "this token has crossed a network in the clear; use https://, and have the token replaced";
        return Response::error(403, message);
    }
    let plain = |c: char| c.is_ascii_alphanumeric() || "-._:[]".contains(c);
    match request.path == "/" && !request.host.is_empty() && request.host.chars().all(plain) {
        true => Response::error(307, "use https://").with("Location", format!("https://{}/", request.host)),
        false => Response::error(403, "use https:// on this same port"),
    }
}

pub fn site(context: &mut Context, _: GetSite) -> Answer<Site> {
    let no_port = || Refusal::new(Reason::NotFound, "this server has no TCP port, and so no dashboard");
    let endpoint = context.shared.record.advertise.clone().ok_or_else(no_port)?;
    let unreadable = |cause: &dyn std::fmt::Display| {
        log::error!("{cause}");
        Refusal::new(Reason::Other, "the server cannot read its certificate; see its log")
    };
    let identity = context.shared.state_dir.identity().map_err(|cause| unreadable(&cause))?;
    let fingerprint = identity.fingerprint().map_err(|cause| unreadable(&cause))?.to_string();
    Ok(Site { endpoint, certificate_pem: identity.certificate_pem, fingerprint })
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
