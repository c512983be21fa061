//! The routes, which `openapi.json` describes. Each asks what a control connection would, so who may see or end what
//! is decided in one place.

use std::sync::Arc;

use outboard_base::units::show_uuid;
use outboard_protocol::control::history::{GetTimeline, GetUsage};
use outboard_protocol::control::pods::pod_of_tenant;
use outboard_protocol::control::{self, Answer, Envelope, Kill, ListGpus, ListSessions, Reason, Refusal, Version};
use serde_json::{Value, json};

use super::http::{Request, Response};
use super::metrics;
use crate::requests::{self, Context};
use crate::tokens::Caller;
use crate::{Shared, lock};

pub const HEALTH: &str = "/health";
const DEFAULT_TIMELINE_SECONDS: u64 = 60;

/// They hold no data, so they need no token.
const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard.html")),
    ("/dashboard.js", "text/javascript; charset=utf-8", include_str!("dashboard.js")),
    ("/dashboard.css", "text/css; charset=utf-8", include_str!("dashboard.css")),
    ("/openapi.json", "application/json", include_str!("openapi.json")),
];

type Handler = fn(&mut Context, &Request) -> Answer<Response>;

enum Route {
    Open(Response),
    Guarded(Handler),
}

pub fn answer(shared: &Arc<Shared>, request: &Request, identify: impl FnOnce() -> Answer<Caller>) -> Response {
    let (methods, route) = match request.path.as_str() {
        HEALTH => ("GET, HEAD", Route::Open(health(shared))),
        "/metrics" => ("GET, HEAD", Route::Guarded(metrics)),
        "/api/v1/server" => ("GET, HEAD", Route::Guarded(server)),
        "/api/v1/gpus" => ("GET, HEAD", Route::Guarded(gpus)),
        "/api/v1/sessions" => ("GET, HEAD", Route::Guarded(|context, _| relay(context, ListSessions {}))),
        "/api/v1/timeline" => ("GET, HEAD", Route::Guarded(timeline)),
        "/api/v1/usage" => ("GET, HEAD", Route::Guarded(usage)),
        path if path.starts_with("/api/v1/sessions/") => ("DELETE", Route::Guarded(kill)),
        path => match FILES.iter().find(|(name, ..)| *name == path) {
            Some((_, content_type, text)) => ("GET, HEAD", Route::Open(Response::new(200, content_type, *text))),
            None => return Response::error(404, "there is no such route; /openapi.json lists them"),
        },
    };
    if !methods.split(", ").any(|method| method == request.method) {
        return Response::error(405, &format!("this route takes {methods}")).with("Allow", methods);
    }
    match route {
        Route::Open(response) => response,
        Route::Guarded(handler) => identify()
            .and_then(|caller| handler(&mut Context::within(shared, &caller, &Version::ours()), request))
            .unwrap_or_else(Response::from),
    }
}

fn ask_for_json<R: control::Request>(context: &mut Context, request: R) -> Answer<Value> {
    requests::answer(context, Envelope { ask: R::NAME.into(), with: json!(request) })
}

fn ask<R: control::Request>(context: &mut Context, request: R) -> Answer<R::Reply> {
    let reply = serde_json::from_value(ask_for_json(context, request)?);
    reply.map_err(|error| Refusal::new(Reason::Other, error.to_string()))
}

fn relay(context: &mut Context, request: impl control::Request) -> Answer<Response> {
    Ok(Response::json(200, &ask_for_json(context, request)?))
}

fn health(shared: &Shared) -> Response {
    let open = lock(&shared.table).check_open().is_ok();
    let (status, word) = if open { (200, "ok") } else { (503, "draining") };
    Response::json(status, &json!({ "status": word }))
}

fn server(context: &mut Context, _: &Request) -> Answer<Response> {
    let (list, tenant) = (ask(context, ListGpus {})?, &context.caller.tenant);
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
    let (gpus, sessions) = (ask(context, ListGpus {})?, ask(context, ListSessions {})?.sessions);
    let (mut usage, tokens) = (context.shared.history.since_start(context.caller), context.shared.tokens.current());
    // Every pod that has ever run would otherwise keep its series.
    usage.retain(|(tenant, _)| pod_of_tenant(tenant).is_none() || tokens.has_tenant(tenant));
    let text = metrics::page(&gpus, &sessions, &usage);
    Ok(Response::new(200, "text/plain; version=0.0.4; charset=utf-8", text))
}
