//! The routes, which `openapi.json` describes. Each makes the requests that a control connection would, so who may see
//! or end what is decided in one place.

use outboard_protocol::control::Answer;
use serde_json::json;

use super::actions::{self, SESSION_PATH};
use super::http::{Request, Response};
use super::{people, views};
use crate::requests::Context;
use crate::table::{Phase, SharedTable};

/// The path of the health check, which is answered without TLS too.
pub const HEALTH: &str = "/health";

/// The path, content type and text of each static file. They hold no data, so they need no token.
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/dashboard.js", SCRIPT, include_str!("dashboard/dashboard.js")),
    ("/actions.js", SCRIPT, include_str!("dashboard/actions.js")),
    ("/page.js", SCRIPT, include_str!("dashboard/page.js")),
    ("/pool.js", SCRIPT, include_str!("dashboard/pool.js")),
    ("/usage.js", SCRIPT, include_str!("dashboard/usage.js")),
    ("/dashboard.css", "text/css; charset=utf-8", include_str!("dashboard/dashboard.css")),
    ("/openapi.json", "application/json", include_str!("openapi.json")),
];
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The handler of a route that needs a token.
pub type Handler = fn(&mut Context, &Request) -> Answer<Response>;

/// How a request is answered.
pub enum Route {
    /// With this response, whoever asks.
    Public(Response),
    /// By this handler, once the caller is known.
    NeedsToken(Handler),
}

/// The method, path and handler of each route that needs a token.
const HANDLERS: &[(&str, &str, Handler)] = &[
    ("GET", "/metrics", views::metrics),
    ("GET", "/metrics/pool", views::pool_metrics),
    ("GET", "/api/v1/server", views::server),
    ("GET", "/api/v1/gpus", views::gpus),
    ("GET", "/api/v1/sessions", views::sessions),
    ("GET", "/api/v1/timeline", views::timeline),
    ("GET", "/api/v1/usage", views::usage),
    ("GET", "/api/v1/pool", views::pool),
    ("GET", "/api/v1/pool/usage", views::pool_usage),
    ("GET", "/api/v1/queue", views::queue),
    ("DELETE", "/api/v1/sessions/{id}", actions::kill),
    ("POST", "/api/v1/sessions/{id}/park", actions::park),
    ("POST", "/api/v1/sessions/{id}/move", actions::move_session),
    ("POST", "/api/v1/drain", actions::drain),
    ("DELETE", "/api/v1/drain", actions::drain),
    ("GET", "/api/v1/tokens", people::list),
    ("POST", "/api/v1/tokens", people::create),
    ("PATCH", "/api/v1/tokens", people::update),
    ("DELETE", "/api/v1/tokens", people::revoke),
];

/// Returns the route of a request's path and method.
pub fn find(table: &SharedTable, request: &Request) -> Route {
    let path = match request.path.strip_prefix(SESSION_PATH) {
        Some(rest) => format!("{SESSION_PATH}{{id}}{}", rest.find('/').map_or("", |slash| &rest[slash..])),
        None => request.path.clone(),
    };
    let mut routes = Vec::new();
    for (method, _, handler) in HANDLERS.iter().filter(|(_, known, _)| *known == path) {
        routes.push((*method, Route::NeedsToken(*handler)));
    }
    if let Some((_, content_type, text)) = FILES.iter().find(|(known, ..)| *known == path) {
        routes.push(("GET", Route::Public(Response::new(200, content_type, *text))));
    }
    if path == HEALTH {
        routes.push(("GET", Route::Public(health(table))));
    }
    if routes.is_empty() {
        return Route::Public(Response::error(404, "there is no such route; /openapi.json lists them"));
    }
    let methods = Vec::from_iter(routes.iter().map(|(method, _)| *method)).join(", ").replace("GET", "GET, HEAD");
    let asked = if request.method == "HEAD" { "GET" } else { &request.method };
    match routes.into_iter().find(|(method, _)| *method == asked) {
        Some((_, route)) => route,
        None => {
            Route::Public(Response::error(405, &format!("this route takes {methods}")).with_header("Allow", methods))
        }
    }
}

fn health(table: &SharedTable) -> Response {
    let phase = table.lock().phase;
    match phase {
        Phase::Serving => Response::json(200, &json!({ "status": "ok" })),
        Phase::Draining | Phase::Stopping => Response::json(503, &json!({ "status": "draining" })),
    }
}
