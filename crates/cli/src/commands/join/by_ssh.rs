//! `outboard join ssh://`: sets a server up, and finds a way to its port. Joining again keeps the token and the tunnel
//! of last time, and so the programs that use them.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result};
use outboard_link::{Address, Endpoint};
use outboard_pool::servers::{self, Entry, Login, Saved, SshToken, Tunnel};

use crate::ssh;
use crate::ssh::enrolment::{EnrolledToken, Enrolment, describe_saved};
use crate::target::greet;

const MALFORMED: &str = "the other machine's answer is malformed";

/// The tunnel that the last `join` made.
struct OldTunnel {
    near_end: Endpoint,
    far_end: String,
}

/// Puts this program in `remote_dir` of the other machine, has a server run there, and returns its entry for the pool.
pub fn set_up(login: &Login, remote_dir: &str, serve_arguments: &[String]) -> Result<Entry> {
    let mut earlier: Vec<(Address, Entry)> = Vec::new();
    for entry in Saved::load()?.servers.into_iter().filter(|entry| entry.origin.is_some()) {
        earlier.push((servers::parse(&entry.address)?, entry));
    }
    let saved: Vec<String> = earlier.iter().filter_map(|(address, _)| describe_saved(address)).collect();
    let enrolment = ssh::enrol(login, remote_dir, &saved, serve_arguments)?;

    let fingerprint = enrolment.fingerprint;
    let (token, old_tunnel) = match &enrolment.token {
        EnrolledToken::New(token) => (token.parse().context(MALFORMED)?, None),
        EnrolledToken::Saved(description) => {
            let found = earlier.into_iter().find(|(address, _)| describe_saved(address).as_ref() == Some(description));
            match found {
                // The token of one server must never be shown to another, whatever that machine answers.
                Some((Address::Tls { token, endpoint, fingerprint: own }, entry)) if own == fingerprint => {
                    (token, entry.tunnel.map(|tunnel| OldTunnel { near_end: endpoint, far_end: tunnel.far_end }))
                }
                _ => anyhow::bail!(MALFORMED),
            }
        }
    };
    let address_at =
        |endpoint: &Endpoint| Address::Tls { token: token.clone(), endpoint: endpoint.clone(), fingerprint };
    let (endpoint, tunnel) = find_way(login, &enrolment, old_tunnel, address_at)?;
    let Enrolment { name, program, state_dir, .. } = enrolment;
    Ok(Entry {
        address: address_at(&endpoint).with_token(),
        tunnel,
        origin: Some(login.destination.clone()),
        ssh_token: Some(SshToken { login: login.clone(), name, program, state_dir }),
        ..Entry::default()
    })
}

/// Returns where to dial the server, and the tunnel that starts there, if any. `address_at` makes the server's address
/// for an endpoint.
///
/// A direct way is best, unless programs are using the old tunnel. The old tunnel comes next, and a new one last.
fn find_way(
    login: &Login,
    enrolment: &Enrolment,
    old_tunnel: Option<OldTunnel>,
    address_at: impl Fn(&Endpoint) -> Address,
) -> Result<(Endpoint, Option<Tunnel>)> {
    let answers_at = |endpoint: &Endpoint| greet(&address_at(endpoint)).is_ok();
    let tunnel = Tunnel { login: login.clone(), far_end: far_end(enrolment.listen).to_string() };
    let old_near_end = old_tunnel.filter(|old| old.far_end == tunnel.far_end).map(|old| old.near_end);

    let is_old_tunnel_in_use = old_near_end.as_ref().is_some_and(|near_end| ssh::is_in_use(&address_at(near_end)));
    if !is_old_tunnel_in_use && let Some(endpoint) = direct_endpoint(login, enrolment)?.filter(answers_at) {
        return Ok((endpoint, None));
    }
    if let Some(near_end) = old_near_end
        && ssh::open_tunnel(&tunnel, &near_end).is_ok()
        && answers_at(&near_end)
    {
        return Ok((near_end, Some(tunnel)));
    }
    let near_end = Endpoint::from(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?);
    ssh::open_tunnel(&tunnel, &near_end)?;
    Ok((near_end, Some(tunnel)))
}

/// Returns where the server might be reached with no tunnel.
fn direct_endpoint(login: &Login, enrolment: &Enrolment) -> Result<Option<Endpoint>> {
    let endpoint: Endpoint = enrolment.endpoint.parse().context(MALFORMED)?;
    if enrolment.advertised {
        return Ok(Some(endpoint));
    }
    if enrolment.listen.ip().is_loopback() {
        return Ok(None);
    }
    Ok(ssh::host_name(login).map(|host| Endpoint { host, port: endpoint.port }))
}

/// Returns where the server's own machine reaches it.
fn far_end(listen: SocketAddr) -> Endpoint {
    let ip = if listen.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { listen.ip() };
    SocketAddr::new(ip, listen.port()).into()
}
