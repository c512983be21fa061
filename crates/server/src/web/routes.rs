//! The routes, which `openapi.json` describes. Each makes the requests that a control connection would, so who may see
//! or end what is decided in one place.

use outboard_base::units::show_uuid;
use outboard_protocol::control::history::{GetTimeline, GetUsage};
use outboard_protocol::control::pods::pod_of_tenant;
use outboard_protocol::control::{self, Answer, Envelope, Kill, ListGpus, ListSessions, Reason, Refusal};
use serde_json::{Value, json};

use super::http::{Request, Response};
use super::metrics;
use crate::requests::{self, Context};
use crate::table::{Phase, SharedTable};

/// The path of the health check, which is answered without TLS too.
pub const HEALTH: &str = "/health";
const DEFAULT_TIMELINE_SECONDS: u64 = 60;

/// The path, content type and text of each static file. They hold no data, so they need no token.
const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard.html")),
    ("/dashboard.js", "text/javascript; charset=utf-8", include_str!("dashboard.js")),
    ("/dashboard.css", "text/css; charset=utf-8", include_str!("dashboard.css")),
    ("/openapi.json", "application/json", include_str!("openapi.json")),
];

/// The handler of a route that needs a token.
pub type Handler = fn(&mut Context, &Request) -> Answer<Response>;

/// How a request is answered.
pub enum Route {
    /// With this response, whoever asks.
    Public(Response),
    /// By this handler, once the caller is known.
    NeedsToken(Handler),
}

/// Returns the route of a request's path and method.
pub fn find(table: &SharedTable, request: &Request) -> Route {
    let (methods, route) = match request.path.as_str() {
        HEALTH => ("GET, HEAD", Route::Public(health(table))),
        "/metrics" => ("GET, HEAD", Route::NeedsToken(metrics)),
        "/api/v1/server" => ("GET, HEAD", Route::NeedsToken(server)),
        "/api/v1/gpus" => ("GET, HEAD", Route::NeedsToken(gpus)),
        "/api/v1/sessions" => ("GET, HEAD", Route::NeedsToken(|context, _| relay(context, ListSessions {}))),
        "/api/v1/timeline" => ("GET, HEAD", Route::NeedsToken(timeline)),
        "/api/v1/usage" => ("GET, HEAD", Route::NeedsToken(usage)),
        path if path.starts_with("/api/v1/sessions/") => ("DELETE", Route::NeedsToken(kill)),
        path => match FILES.iter().find(|(name, ..)| *name == path) {
            Some((_, content_type, text)) => ("GET, HEAD", Route::Public(Response::new(200, content_type, *text))),
            None => return Route::Public(Response::error(404, "there is no such route; /openapi.json lists them")),
        },
    };
    if !methods.split(", ").any(|method| method == request.method) {
        let refusal = Response::error(405, &format!("this route takes {methods}"));
        return Route::Public(refusal.with_header("Allow", methods));
    }
    route
}

fn ask_for_json<R: control::Request>(context: &mut Context, request: R) -> Answer<Value> {
    requests::answer(context, Envelope { ask: R::NAME.into(), with: json!(request) })
}

fn ask<R: control::Request>(context: &mut Context, request: R) -> Answer<R::Reply> {
    let reply = serde_json::from_value(ask_for_json(context, request)?);
    reply.map_err(|error| Refusal::new(Reason::Other, error.to_string()))
}

/// Makes a control request, and sends its reply on as it is.
fn relay(context: &mut Context, request: impl control::Request) -> Answer<Response> {
    Ok(Response::json(200, &ask_for_json(context, request)?))
}

fn health(table: &SharedTable) -> Response {
    let phase = table.lock().phase;
    match phase {
        Phase::Serving => Response::json(200, &json!({ "status": "ok" })),
        Phase::Draining | Phase::Stopping => Response::json(503, &json!({ "status": "draining" })),
    }
}

fn server(context: &mut Context, _: &Request) -> Answer<Response> {
    let list = ask(context, ListGpus {})?;
    let tenant = &context.caller.tenant;
    let about = json!({
        "release": control::RELEASE,
        "cuda_version": format!("{}.{}", list.cuda_version / 1000, list.cuda_version % 1000 / 10),
        "draining": list.draining,
        "tenant": tenant.name,
        "operator": tenant.operator,
    });
    Ok(Response::json(200, &about))
}

fn gpus(context: &mut Context, _: &Request) -> Answer<Response> {
    let gpus = ask(context, ListGpus {})?.gpus.into_iter().map(|gpu| {
        json!({
            "index": gpu.index,
            "name": gpu.card.name,
            "uuid": show_uuid(&gpu.card.uuid),
            "simulated": gpu.card.simulated,
            "memory_bytes": gpu.memory_bytes,
            "free_bytes": gpu.free_bytes,
            "used_bytes": gpu.used_bytes,
            "sessions": gpu.sessions,
        })
    });
    Ok(Response::json(200, &json!({ "gpus": gpus.collect::<Vec<_>>() })))
}

fn kill(context: &mut Context, request: &Request) -> Answer<Response> {
    relay(context, Kill { session: request.path.trim_start_matches("/api/v1/sessions/").into() })
}

fn timeline(context: &mut Context, request: &Request) -> Answer<Response> {
    let seconds = request.parameter("seconds").map_or(Ok(DEFAULT_TIMELINE_SECONDS), str::parse);
    let seconds = seconds.map_err(|_| Refusal::new(Reason::Malformed, "\"seconds\" must be a whole number"))?;
    relay(context, GetTimeline { seconds })
}

fn usage(context: &mut Context, request: &Request) -> Answer<Response> {
    let [from, to] = ["from", "to"].map(|name| request.parameter(name).map(String::from));
    relay(context, GetUsage { from, to })
}

fn metrics(context: &mut Context, _: &Request) -> Answer<Response> {
    let gpus = ask(context, ListGpus {})?;
    let sessions = ask(context, ListSessions {})?.sessions;
    let mut usage = context.shared.history.since_start(context.caller);
    let tokens = context.shared.tokens.current();
    // Every pod that has ever run would otherwise keep its series.
    usage.retain(|(tenant, _)| pod_of_tenant(tenant).is_none() || tokens.has_tenant(tenant));
    let text = metrics::page(&gpus, &sessions, &usage);
    Ok(Response::new(200, "text/plain; version=0.0.4; charset=utf-8", text))
}
