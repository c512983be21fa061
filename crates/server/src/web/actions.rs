//! The routes that end, park and move sessions, and drain servers. The parameter `server` names any server of the pool.

use std::time::Duration;

use outboard_protocol::control::moves::DescribeMove;
use outboard_protocol::control::{self, Answer, Drain, Kill, Park, Reason, Refusal};
use serde_json::json;

use super::http::{Request, Response};
use super::servers::Servers;
use crate::pooling;
use crate::requests::Context;

/// What the paths of the routes for one session start with.
pub const SESSION_PATH: &str = "/api/v1/sessions/";
/// How long another server may take to park a session, which it gives up sooner.
const SLOW_ANSWER_TIMEOUT: Duration = Duration::from_secs(620);

fn session_of(request: &Request) -> String {
    request.path.trim_start_matches(SESSION_PATH).split('/').next().unwrap_or_default().into()
}

/// Makes a control request to the server that `request` names, and sends its reply on.
fn relay(context: &mut Context, request: &Request, order: impl control::Request) -> Answer<Response> {
    request.require_only(&["server"])?;
    let mut servers = Servers::find(context, request)?;
    let mut server = servers.named(request.parameter("server").as_deref())?;
    Ok(Response::json(200, &json!(server.ask_within(&order, SLOW_ANSWER_TIMEOUT)?)))
}

/// Ends a session.
pub fn kill(context: &mut Context, request: &Request) -> Answer<Response> {
    relay(context, request, Kill { session: session_of(request), is_copy: false })
}

/// Parks a session.
pub fn park(context: &mut Context, request: &Request) -> Answer<Response> {
    relay(context, request, Park { session: session_of(request) })
}

/// Has a server drain, or with `DELETE` take new sessions again.
pub fn drain(context: &mut Context, request: &Request) -> Answer<Response> {
    relay(context, request, Drain { cancel: request.method == "DELETE" })
}

/// Moves a session, and answers when that is over.
pub fn move_session(context: &mut Context, request: &Request) -> Answer<Response> {
    request.require_only(&["server", "to", "gpu"])?;
    let listed = request.parameter("gpu");
    let gpus: Result<Vec<u32>, _> = listed.iter().flat_map(|list| list.split(',')).map(str::parse).collect();
    let gpus = gpus.map_err(|_| Refusal::new(Reason::Malformed, "\"gpu\" must be numbers of GPUs, such as 0,1"))?;
    let shared = context.shared;
    let session = session_of(request);
    let source_name = request.parameter("server");
    let mut servers = Servers::find(context, request)?;
    // A session that the caller may not move starts no process.
    servers.named(source_name.as_deref())?.ask(&DescribeMove { session: session.clone() })?;
    let target = request.parameter("to").map(|name| servers.address(Some(&name))).transpose()?;
    let mut addresses = vec![servers.address(source_name.as_deref())?];
    addresses.extend(target.clone().filter(|target| *target != addresses[0]));
    match pooling::move_session(shared, &addresses, &session, target.as_ref(), &gpus) {
        Ok(outcome) => Ok(Response::json(200, &json!({ "outcome": outcome }))),
        Err(cause) => Ok(Response::error(409, &cause)),
    }
}
