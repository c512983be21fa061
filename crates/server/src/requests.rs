//! What the server answers to each control request. A tenant sees and ends only its own sessions.

mod pods;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_protocol::control::gang::{Agree, Agreed};
use outboard_protocol::control::history::{GetSite, GetTimeline, GetUsage};
use outboard_protocol::control::nvml;
use outboard_protocol::control::pods::SetPodTokens;
use outboard_protocol::control::*;
use serde_json::Value;

use crate::sessions::{self, Session, SessionKey, Table};
use crate::tokens::Caller;
use crate::{Shared, lock, monitor};

const KILL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Context<'a> {
    pub shared: &'a Arc<Shared>,
    pub caller: &'a Caller,
    pub client: &'a Version,
    pub same_host: bool,
    /// Sent along with the reply.
    pub descriptor: Option<OwnedFd>,
    /// Stops the server once the reply is sent.
    pub stop: bool,
}

pub fn answer(context: &mut Context, Envelope { ask, with }: Envelope) -> Answer<Value> {
    match ask.as_str() {
        Ping::NAME => call(context, with, |_, Ping {}| Ok(Done {})),
        ListGpus::NAME => call(context, with, list_gpus),
        PlaceJob::NAME => call(context, with, place),
        Agree::NAME => call(context, with, agree),
        Open::NAME => call(context, with, open),
        ListSessions::NAME => call(context, with, list_sessions),
        Kill::NAME => call(context, with, kill),
        Drain::NAME => call(context, with, drain),
        Stop::NAME => call(context, with, stop),
        SetPodTokens::NAME => call(context, with, pods::set_tokens),
        nvml::Describe::NAME => call(context, with, monitor::describe),
        nvml::Usage::NAME => call(context, with, memory_usage),
        nvml::Read::NAME => call(context, with, monitor::read),
        GetTimeline::NAME => call(context, with, crate::history::timeline),
        GetUsage::NAME => call(context, with, crate::history::usage),
        GetSite::NAME => call(context, with, crate::web::site),
        _ => {
            let (ask, server, client) = (sessions::clip(&ask), Version::ours(), context.client);
            let message = format!("{server} lacks the request \"{ask}\" that {client} sent; upgrade the server");
            Err(Refusal::new(Reason::Unsupported, message))
        }
    }
}

fn call<R: Request>(
    context: &mut Context,
    with: Value,
    work: fn(&mut Context, R) -> Answer<R::Reply>,
) -> Answer<Value> {
    let malformed = |_| Refusal::new(Reason::Malformed, format!("the request \"{}\" is malformed", R::NAME));
    let reply = work(context, serde_json::from_value(with).map_err(malformed)?)?;
    serde_json::to_value(reply).map_err(|error| Refusal::new(Reason::Other, error.to_string()))
}

impl<'a> Context<'a> {
    /// For a request that the server makes of itself.
    pub fn within(shared: &'a Arc<Shared>, caller: &'a Caller, client: &'a Version) -> Context<'a> {
        Context { shared, caller, client, same_host: false, descriptor: None, stop: false }
    }

    fn sees(&self, table: &Table, key: SessionKey, session: &Session) -> bool {
        let gpus = table.ledger.holdings(key).iter().map(|holding| holding.gpu as u32);
        self.caller.sees_session(&session.caller.tenant.name, gpus)
    }

    fn may_end(&self, table: &Table, key: SessionKey, session: &Session) -> bool {
        let is_own = session.caller.tenant.name == self.caller.tenant.name;
        self.caller.tenant.operator || is_own && self.sees(table, key, session)
    }

    /// Refuses to run a program on GPUs that are not the caller's.
    fn require_gpus(&self, gpus: &[u32]) -> Answer<()> {
        self.caller.require_may_run()?;
        gpus.iter().try_for_each(|&gpu| self.require_sight_of(gpu))
    }

    fn require_sight_of(&self, gpu: u32) -> Answer<()> {
        if self.caller.sees_gpu(gpu) {
            return Ok(());
        }
        let message = format!("this token is not for GPU {gpu}; `outboard gpus` lists the ones that it is for");
        Err(Refusal::new(Reason::Forbidden, message))
    }

    fn require_operator(&self) -> Answer<()> {
        if self.caller.tenant.operator {
            return Ok(());
        }
        let remedy = match self.caller.belongs_to_operator() {
            true => "this is a program token, as `run` and `env` hand down, so give --server your own address",
            false => "use the server's own socket, or a token made with --operator",
        };
        Err(Refusal::new(Reason::Forbidden, format!("only an operator may do this; {remedy}")))
    }

    fn describe(&self, table: &Table, gpu: usize, now: Instant) -> Gpu {
        let (tenant, load) = (&self.caller.tenant, table.ledger.load(gpu));
        Gpu {
            index: gpu as u32,
            card: self.shared.cards[gpu].clone(),
            memory_bytes: table.ledger.visible_bytes(gpu, tenant.memory),
            free_bytes: table.ledger.free_bytes(gpu, &tenant.name, tenant.memory),
            room_bytes: table.ledger.newcomers_bytes(gpu, &tenant.name, tenant.memory),
            used_bytes: load.used_bytes,
            pool_bytes: table.ledger.visible_bytes(gpu, None),
            sessions: load.sessions,
            resting: table.turns.resting_on(gpu),
            expected: table.placement.expected_on(gpu as u32, now),
        }
    }
}

fn list_gpus(context: &mut Context, _: ListGpus) -> Answer<GpuList> {
    let (table, now) = (lock(&context.shared.table), Instant::now());
    let seen = (0..context.shared.cards.len()).filter(|&gpu| context.caller.sees_gpu(gpu as u32));
    let gpus = seen.map(|gpu| context.describe(&table, gpu, now)).collect();
    Ok(GpuList { cuda_version: context.shared.cuda_version, draining: table.check_open().is_err(), gpus })
}

fn place(context: &mut Context, PlaceJob { candidates, count, job }: PlaceJob) -> Answer<JobPlacement> {
    context.require_gpus(&candidates)?;
    let candidates = sessions::check_gpus(context.shared, &candidates)?;
    if !(1..=candidates.len()).contains(&(count as usize)) {
        return Err(Refusal::new(Reason::Malformed, format!("cannot pick {count} of {} GPUs", candidates.len())));
    }
    let (mut table, now) = (lock(&context.shared.table), Instant::now());
    table.check_open()?;
    let candidates = candidates.into_iter().map(|gpu| context.describe(&table, gpu, now)).collect();
    Ok(JobPlacement { gpus: table.placement.place(candidates, count as usize, sessions::clip(&job), now) })
}

fn agree(context: &mut Context, Agree { topic, proposal }: Agree) -> Answer<Agreed> {
    let agreements = &mut lock(&context.shared.table).placement.agreements;
    Ok(Agreed { decision: agreements.decide(&context.caller.tenant.name, topic, proposal, Instant::now()) })
}

fn open(context: &mut Context, request: Open) -> Answer<Opened> {
    context.require_gpus(&request.gpus)?;
    let owner = context.caller.session_owner();
    let (opened, socket) = sessions::open(context.shared, &owner, request, context.same_host)?;
    context.descriptor = socket;
    Ok(opened)
}

fn memory_usage(context: &mut Context, request: nvml::Usage) -> Answer<nvml::Used> {
    context.require_sight_of(request.gpu)?;
    monitor::usage(context, request)
}

pub fn list_sessions(context: &mut Context, _: ListSessions) -> Answer<SessionList> {
    let table = lock(&context.shared.table);
    let seen = table.sessions.iter().filter(|&(&key, session)| context.sees(&table, key, session));
    let sessions = seen.map(|(&key, session)| {
        let gpus = table.ledger.holdings(key).iter().map(|holding| SessionGpu {
            index: holding.gpu as u32,
            used_bytes: holding.used_bytes,
            granted_bytes: holding.granted_bytes,
            resident_bytes: holding.used_bytes - holding.swapped_bytes,
            swapped_bytes: holding.swapped_bytes,
        });
        let state = match (&session.ending, &session.worker) {
            (Some(_), _) => "ending",
            (None, None) => "starting",
            (None, Some(_)) => table.turns.state(key),
        };
        SessionInfo {
            id: session.id.clone(),
            tenant: session.caller.tenant.name.clone(),
            process: session.process.clone(),
            state: state.into(),
            link: if session.link.is_some() { "tls" } else { "shared-memory" }.into(),
            age_seconds: session.opened.elapsed().as_secs(),
            keep_seconds: session.keep.as_secs(),
            worker_pid: session.worker.as_ref().map(|worker| worker.pid).filter(|_| context.caller.tenant.operator),
            gpus: gpus.collect(),
            swap_ins: table.turns.swap_ins(key),
        }
    });
    Ok(SessionList { sessions: sessions.collect() })
}

fn kill(context: &mut Context, Kill { session: id }: Kill) -> Answer<Done> {
    let why = format!("{} killed it", context.caller.tenant.name);
    let mut table = lock(&context.shared.table);
    let allowed = table.sessions.iter().any(|(&key, it)| it.id == id && context.may_end(&table, key, it));
    let ended = table.end_where(&why, |session| allowed && session.id == id);
    drop(table);
    if ended.is_empty() {
        return Err(Refusal::new(Reason::NotFound, "there is no such session; `outboard ps` lists them"));
    }
    let gone = |table: &Table| ended.iter().all(|key| !table.sessions.contains_key(key));
    if !gone(&context.shared.wait_until(KILL_TIMEOUT, gone)) {
        return Err(Refusal::new(Reason::Other, "the worker was killed but has not yet gone; the driver may be stuck"));
    }
    Ok(Done {})
}

fn drain(context: &mut Context, Drain { cancel }: Drain) -> Answer<Drained> {
    context.require_operator()?;
    let mut table = lock(&context.shared.table);
    let changed = std::mem::replace(&mut table.draining, !cancel) == cancel;
    let sessions = table.sessions.len() as u32;
    drop(table);
    if changed {
        log::info!("{} {} draining", context.caller.tenant.name, if cancel { "cancelled" } else { "began" });
    }
    Ok(Drained { sessions })
}

fn stop(context: &mut Context, _: Stop) -> Answer<Done> {
    context.require_operator()?;
    log::info!("{} stopped the server", context.caller.tenant.name);
    context.stop = true;
    Ok(Done {})
}
