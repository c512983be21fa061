//! The table that leads from a request's name to its handler.

use outboard_protocol::control::gang::Agree;
use outboard_protocol::control::history::{GetCounters, GetSite, GetTimeline, GetUsage};
use outboard_protocol::control::moves::{BeginMove, DescribeMove, ExpectMove, WatchMove};
use outboard_protocol::control::nvml::{Describe, Read, Usage};
use outboard_protocol::control::peers::{DialPeer, ExpectPeer};
use outboard_protocol::control::pods::SetPodTokens;
use outboard_protocol::control::pool::{Discover, Invite, ListMembers, RemoveMember};
use outboard_protocol::control::queue::{Enqueue, ListQueue, Release, Renew, Reserve};
use outboard_protocol::control::tokens::{CreateTokens, ListTokens, RevokeToken, UpdateToken};
use outboard_protocol::control::{
    Answer, Done, Drain, Envelope, Kill, ListGpus, ListSessions, Open, Park, Ping, PlaceJob, Reason, Refusal, Request,
    Restart, Stop, Version,
};
use serde_json::Value;

use super::context::Context;
use super::{gpus, history, moves, nvml, operator, peers, pods, pool, queue, restart, sessions, tokens};
use crate::session::clip;

/// Answers one request. A request that this release does not know is refused by name.
pub fn answer(context: &mut Context, Envelope { ask, with }: Envelope) -> Answer<Value> {
    match ask.as_str() {
        Ping::NAME => call(context, with, |_, Ping {}| Ok(Done {})),
        ListGpus::NAME => call(context, with, gpus::list),
        PlaceJob::NAME => call(context, with, gpus::place),
        Agree::NAME => call(context, with, gpus::agree),
        Open::NAME => call(context, with, sessions::open),
        ListSessions::NAME => call(context, with, sessions::list),
        Kill::NAME => call(context, with, sessions::kill),
        Park::NAME => call(context, with, sessions::park),
        DescribeMove::NAME => call(context, with, moves::describe),
        ExpectMove::NAME => call(context, with, moves::expect),
        BeginMove::NAME => call(context, with, moves::begin),
        WatchMove::NAME => call(context, with, moves::watch),
        ExpectPeer::NAME => call(context, with, peers::expect),
        DialPeer::NAME => call(context, with, peers::dial),
        Drain::NAME => call(context, with, operator::drain),
        Restart::NAME => call(context, with, restart::restart),
        Stop::NAME => call(context, with, operator::stop),
        GetCounters::NAME => call(context, with, history::counters),
        Invite::NAME => call(context, with, pool::invite),
        RemoveMember::NAME => call(context, with, pool::remove),
        ListMembers::NAME => call(context, with, pool::members),
        Discover::NAME => call(context, with, pool::discover),
        Enqueue::NAME => call(context, with, queue::enqueue),
        ListQueue::NAME => call(context, with, queue::list),
        Reserve::NAME => call(context, with, queue::reserve),
        Renew::NAME => call(context, with, queue::renew),
        Release::NAME => call(context, with, queue::release),
        ListTokens::NAME => call(context, with, tokens::list),
        CreateTokens::NAME => call(context, with, tokens::create),
        UpdateToken::NAME => call(context, with, tokens::update),
        RevokeToken::NAME => call(context, with, tokens::revoke),
        SetPodTokens::NAME => call(context, with, pods::set_tokens),
        Describe::NAME => call(context, with, nvml::describe),
        Usage::NAME => call(context, with, nvml::usage),
        Read::NAME => call(context, with, nvml::read),
        GetTimeline::NAME => call(context, with, history::timeline),
        GetUsage::NAME => call(context, with, history::usage),
        GetSite::NAME => call(context, with, history::site),
        _ => {
            let ask = clip(&ask);
            let server = Version::ours();
            let client = context.client_version;
            let message = format!("{server} lacks the request \"{ask}\" that {client} sent; upgrade the server");
            Err(Refusal::new(Reason::Unsupported, message))
        }
    }
}

/// Decodes a request's arguments, calls its handler, and encodes the reply.
fn call<R: Request>(
    context: &mut Context,
    arguments: Value,
    handler: fn(&mut Context, R) -> Answer<R::Reply>,
) -> Answer<Value> {
    let malformed = |_| Refusal::new(Reason::Malformed, format!("the request \"{}\" is malformed", R::NAME));
    let request = serde_json::from_value(arguments).map_err(malformed)?;
    let reply = handler(context, request)?;
    serde_json::to_value(reply).map_err(|error| Refusal::new(Reason::Other, error.to_string()))
}
