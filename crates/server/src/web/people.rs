//! The routes with which an operator manages the pool's tokens.

use outboard_link::Address;
use outboard_protocol::control::history::GetSite;
use outboard_protocol::control::tokens::{
    CreateTokens, IfExists, Limits, ListTokens, NewToken, RevokeToken, UpdateToken,
};
use outboard_protocol::control::{Answer, Reason, Refusal, Secret};
use serde_json::json;

use super::http::{Request, Response};
use super::servers::Servers;
use crate::requests::Context;
use crate::tokens::{self, limits};

const NAME_AND_LIMITS: [&str; 8] = ["name", "memory", "weight", "class", "gpus", "reserve", "mps", "expires"];

fn name_of(request: &Request) -> Answer<String> {
    request.parameter("name").ok_or_else(|| Refusal::new(Reason::Malformed, "give the tenant's \"name\""))
}

fn parse<T>(request: &Request, name: &str, parser: fn(&str) -> anyhow::Result<T>) -> Answer<Option<T>> {
    let parsed = request.parameter(name).map(|text| parser(&text)).transpose();
    parsed.map_err(|error| Refusal::new(Reason::Malformed, format!("\"{name}\": {error:#}")))
}

fn limits_of(request: &Request) -> Answer<Limits> {
    request.require_only(&NAME_AND_LIMITS)?;
    Ok(Limits {
        memory: parse(request, "memory", limits::parse_memory)?,
        weight: parse(request, "weight", limits::parse_weight)?,
        class: parse(request, "class", |text| text.parse().map_err(anyhow::Error::msg))?,
        max_gpus: parse(request, "gpus", limits::parse_gpus)?,
        reserve: parse(request, "reserve", limits::parse_reserve)?,
        mps: parse(request, "mps", limits::parse_switch)?,
        expires: parse(request, "expires", limits::parse_expiry)?,
    })
}

/// Lists the tokens' names and limits.
pub fn list(context: &mut Context, request: &Request) -> Answer<Response> {
    Ok(Response::json(200, &json!(Servers::find(context, request)?.ask_head(&ListTokens {})?)))
}

/// Makes an ordinary tenant's token, and answers with its address. That names this server, which the caller reaches.
pub fn create(context: &mut Context, request: &Request) -> Answer<Response> {
    let failed = |cause: &dyn ToString| Refusal::new(Reason::Other, cause.to_string());
    let limits = limits_of(request)?;
    let token = tokens::generate().map_err(|error| failed(&error))?;
    let new = NewToken { name: name_of(request)?, token: Secret(token.reveal().into()), limits };
    let mut servers = Servers::find(context, request)?;
    let site = servers.named(None)?.ask(&GetSite {})?;
    let endpoint = site.endpoint.parse().map_err(|error| failed(&error))?;
    let fingerprint = site.fingerprint.parse().map_err(|error| failed(&error))?;
    servers.ask_head(&CreateTokens { tokens: vec![new], role: None, if_exists: IfExists::Refuse })?;
    Ok(Response::json(200, &json!({ "address": Address::Tls { token, endpoint, fingerprint }.with_token() })))
}

/// Changes a token's limits.
pub fn update(context: &mut Context, request: &Request) -> Answer<Response> {
    let update = UpdateToken { limits: limits_of(request)?, name: name_of(request)? };
    Ok(Response::json(200, &json!(Servers::find(context, request)?.ask_head(&update)?)))
}

/// Revokes a token.
pub fn revoke(context: &mut Context, request: &Request) -> Answer<Response> {
    request.require_only(&["name"])?;
    let revoke = RevokeToken { name: name_of(request)? };
    Ok(Response::json(200, &json!(Servers::find(context, request)?.ask_head(&revoke)?)))
}
