//! The routes that show a server or its pool.

use outboard_base::units::show_uuid;
use outboard_protocol::control::history::{GetCounters, GetTimeline, GetUsage, GetUsagePage};
use outboard_protocol::control::queue::ListQueue;
use outboard_protocol::control::{self, Answer, Gpu, ListGpus, ListSessions, Reason, Refusal};
use serde_json::{Value, json};

use super::http::{Request, Response};
use super::metrics::{self, Figures};
use super::servers::{Channel, Servers};
use crate::requests::Context;

const DEFAULT_TIMELINE_SECONDS: u64 = 60;
const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Makes a control request to this server, and sends its reply on.
fn relay(context: &mut Context, request: impl control::Request) -> Answer<Response> {
    Ok(Response::json(200, &json!(Channel::Own(context).ask(&request)?)))
}

/// Tells of the server, and whose token this is.
pub fn server(context: &mut Context, _: &Request) -> Answer<Response> {
    let list = Channel::Own(context).ask(&ListGpus {})?;
    let tenant = &context.caller.tenant;
    let about = json!({
        "release": control::RELEASE,
        "cuda_version": format!("{}.{}", list.cuda_version / 1000, list.cuda_version % 1000 / 10),
        "draining": list.draining,
        "tenant": tenant.name,
        "operator": tenant.operator,
        "observer": context.caller.scope.observer,
    });
    Ok(Response::json(200, &about))
}

fn describe(gpus: &[Gpu]) -> Vec<Value> {
    let describe_one = |gpu: &Gpu| {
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
    };
    gpus.iter().map(describe_one).collect()
}

/// Lists the server's GPUs.
pub fn gpus(context: &mut Context, _: &Request) -> Answer<Response> {
    Ok(Response::json(200, &json!({ "gpus": describe(&Channel::Own(context).ask(&ListGpus {})?.gpus) })))
}

/// Lists the server's sessions.
pub fn sessions(context: &mut Context, _: &Request) -> Answer<Response> {
    relay(context, ListSessions {})
}

fn timeline_request(request: &Request) -> Answer<GetTimeline> {
    let seconds = request.parameter("seconds").map_or(Ok(DEFAULT_TIMELINE_SECONDS), |text| text.parse());
    let seconds = seconds.map_err(|_| Refusal::new(Reason::Malformed, "\"seconds\" must be a whole number"))?;
    Ok(GetTimeline { seconds })
}

/// Tells whose turn it was on the server.
pub fn timeline(context: &mut Context, request: &Request) -> Answer<Response> {
    relay(context, timeline_request(request)?)
}

fn days(request: &Request) -> GetUsage {
    GetUsage { from: request.parameter("from"), to: request.parameter("to") }
}

/// Reports the usage of the server.
pub fn usage(context: &mut Context, request: &Request) -> Answer<Response> {
    relay(context, days(request))
}

/// Shows the GPUs, the sessions and the turns of each server of the pool.
pub fn pool(context: &mut Context, request: &Request) -> Answer<Response> {
    let get_timeline = timeline_request(request)?;
    let answers = Servers::find(context, request)?.ask_all(|server| {
        let list = server.ask(&ListGpus {})?;
        let sessions = server.ask(&ListSessions {})?.sessions;
        let timeline = server.ask(&get_timeline)?;
        Ok(json!({ "draining": list.draining, "gpus": describe(&list.gpus), "sessions": sessions, "timeline": timeline }))
    });
    let mut servers = Vec::new();
    let mut unreachable = Vec::new();
    for (name, answer) in answers {
        match answer {
            Ok(mut server) => {
                server["server"] = name.into();
                servers.push(server);
            }
            Err(refusal) => unreachable.push(json!({ "server": name, "error": refusal.message })),
        }
    }
    Ok(Response::json(200, &json!({ "servers": servers, "unreachable": unreachable })))
}

/// Reports the usage of each server of the pool, with its parts by GPU.
pub fn pool_usage(context: &mut Context, request: &Request) -> Answer<Response> {
    let get_usage = GetUsagePage { days: days(request), start: None, by_gpu: true };
    let mut usage = Vec::new();
    let mut problems = Vec::new();
    for (name, answer) in Servers::find(context, request)?.ask_all(|server| server.ask(&get_usage)) {
        match answer {
            Ok(report) => {
                problems.extend(report.problems.iter().map(|problem| format!("{name}: {problem}")));
                for row in report.usage {
                    let mut row = json!(row);
                    row["server"] = name.as_str().into();
                    usage.push(row);
                }
            }
            Err(refusal) if refusal.reason == Reason::Malformed => return Err(refusal),
            Err(refusal) => problems.push(format!("the usage of {name} is missing: {refusal}")),
        }
    }
    Ok(Response::json(200, &json!({ "usage": usage, "problems": problems })))
}

/// Lists the jobs in the pool's queue.
pub fn queue(context: &mut Context, request: &Request) -> Answer<Response> {
    Ok(Response::json(200, &json!(Servers::find(context, request)?.ask_head(&ListQueue {})?)))
}

fn figures(server: &mut Channel) -> Answer<Figures> {
    let list = server.ask(&ListGpus {})?;
    let sessions = server.ask(&ListSessions {})?.sessions;
    Ok(Figures { list, sessions, counters: server.ask(&GetCounters {})? })
}

/// Writes the server's metrics.
pub fn metrics(context: &mut Context, _: &Request) -> Answer<Response> {
    Ok(Response::new(200, METRICS_TYPE, metrics::of_server(&figures(&mut Channel::Own(context))?)))
}

/// Writes the metrics of each server of the pool, and of its queue.
pub fn pool_metrics(context: &mut Context, request: &Request) -> Answer<Response> {
    let mut servers = Servers::find(context, request)?;
    let answers = servers.ask_all(figures);
    let queue = servers.ask_head(&ListQueue {}).ok();
    Ok(Response::new(200, METRICS_TYPE, metrics::of_pool(&answers, queue.as_ref())))
}
