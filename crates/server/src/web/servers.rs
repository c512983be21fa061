//! The pool's servers, as one HTTP request reaches them. Each is shown the caller's own token, and so decides for
//! itself what the caller may see and do.

use std::time::Duration;

use outboard_base::threads::at_once;
use outboard_link::Address;
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::pool::{Discover, Peer};
use outboard_protocol::control::{self, Answer, Envelope, Reason, Refusal};
use serde_json::json;

use super::http::Request;
use crate::pooling::address_of_member;
use crate::requests::{self, Context};

/// The way to ask one server.
pub enum Channel<'a, 'b> {
    /// This server.
    Own(&'a mut Context<'b>),
    /// Another server of the pool.
    Other(Box<Connection>),
}

impl Channel<'_, '_> {
    fn open(address: &Address) -> Answer<Self> {
        Ok(Channel::Other(Box::new(Connection::open(address).map_err(passed_on)?)))
    }

    /// Makes a control request.
    pub fn ask<R: control::Request>(&mut self, request: &R) -> Answer<R::Reply> {
        match self {
            Channel::Own(context) => {
                let reply = requests::answer(context, Envelope { ask: R::NAME.into(), with: json!(request) })?;
                serde_json::from_value(reply).map_err(|error| Refusal::new(Reason::Other, error.to_string()))
            }
            Channel::Other(connection) => connection.ask(request).map_err(passed_on),
        }
    }

    /// As [`Channel::ask`], and gives another server `timeout` for its answer.
    pub fn ask_within<R: control::Request>(&mut self, request: &R, timeout: Duration) -> Answer<R::Reply> {
        match self {
            Channel::Own(_) => self.ask(request),
            Channel::Other(connection) => connection.ask_within(request, timeout, &mut Vec::new()).map_err(passed_on),
        }
    }
}

/// Returns another server's failure as this one's. The token is good here, so the caller must not be signed out.
fn passed_on(error: ControlError) -> Refusal {
    Refusal::new(error.reason().filter(|reason| *reason != Reason::Token).unwrap_or(Reason::Other), error.to_string())
}

/// The servers on which the caller is known.
pub struct Servers<'a, 'b> {
    context: &'a mut Context<'b>,
    /// The caller's token, unless it is the server's own user.
    token: Option<&'a str>,
    others: Vec<Address>,
}

impl<'a, 'b> Servers<'a, 'b> {
    /// Finds the servers for the caller of `request`.
    pub fn find(context: &'a mut Context<'b>, request: &'a Request) -> Answer<Servers<'a, 'b>> {
        let token = request.token.as_deref();
        let peers = Channel::Own(context).ask(&Discover {})?.others;
        let others = peers.iter().filter_map(|peer| address_of(peer, token)).collect();
        Ok(Servers { context, token, others })
    }

    fn own_name(&self) -> String {
        self.context.shared.record.advertise.clone().unwrap_or_default()
    }

    /// Asks all servers at once. Returns each one's `HOST:PORT` and answer, in the order of those names.
    pub fn ask_all<T: Send>(&mut self, ask: impl Fn(&mut Channel) -> Answer<T> + Sync) -> Vec<(String, Answer<T>)> {
        let head = self.context.shared.head.lock();
        let silent = head.members.iter().filter(|member| !member.is_reachable());
        let silent = Vec::from_iter(silent.map(|member| member.record.peer.endpoint.clone()));
        drop(head);
        let mut answers = at_once(&self.others, |address| {
            let name = address.to_string();
            // Dialling a server that is known to be away would hold up every refresh of the dashboard.
            if silent.contains(&name) {
                return (name, Err(Refusal::new(Reason::Other, "it does not report to the pool's head")));
            }
            (name, Channel::open(address).and_then(|mut channel| ask(&mut channel)))
        });
        answers.push((self.own_name(), ask(&mut Channel::Own(self.context))));
        answers.sort_by(|one, other| one.0.cmp(&other.0));
        answers
    }

    /// Returns the way to the server with this `HOST:PORT`, or with none to this server.
    pub fn named(&mut self, name: Option<&str>) -> Answer<Channel<'_, 'b>> {
        match name.filter(|name| *name != self.own_name()) {
            Some(name) => Channel::open(&self.address(Some(name))?),
            None => Ok(Channel::Own(self.context)),
        }
    }

    /// Makes a request that only the pool's head answers.
    pub fn ask_head<R: control::Request>(&mut self, request: &R) -> Answer<R::Reply> {
        let refusal = match Channel::Own(self.context).ask(request) {
            Err(refusal) if refusal.reason == Reason::NotHead => refusal,
            answer => return answer,
        };
        let head = self.context.shared.membership.lock().as_ref().map(|membership| membership.head.to_string());
        let address = self.others.iter().find(|other| Some(other.to_string()) == head).ok_or(refusal)?;
        Channel::open(address)?.ask(request)
    }

    /// Returns the caller's address of the server with this `HOST:PORT`, or with none of this server. Only the pool's
    /// servers have one, so a caller cannot have this server dial anything else.
    pub fn address(&self, name: Option<&str>) -> Answer<Address> {
        let shared = self.context.shared;
        let found = match name.filter(|name| *name != self.own_name()) {
            Some(name) => self.others.iter().find(|other| other.to_string() == name).cloned(),
            None if self.token.is_some() => address_of(&shared.own_peer()?, self.token),
            None if self.others.is_empty() => Some(Address::Unix(shared.state_dir.socket())),
            None => Some(address_of_member(shared, &shared.own_peer()?, "")?),
        };
        found.ok_or_else(|| Refusal::new(Reason::NotFound, "the pool has no such server; /api/v1/pool lists them"))
    }
}

fn address_of(peer: &Peer, callers_token: Option<&str>) -> Option<Address> {
    let token = peer.token.as_ref().and_then(|token| token.0.as_str()).or(callers_token)?.parse().ok()?;
    Some(Address::Tls { token, endpoint: peer.endpoint.parse().ok()?, fingerprint: peer.fingerprint.parse().ok()? })
}
