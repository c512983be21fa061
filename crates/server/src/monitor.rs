//! Answers the drop-in NVML. Memory and programs come from the ledger, and show a tenant only its own. Readings come
//! from NVIDIA's NVML in a process apart, the meter, so that a crash or a hang in it costs no session anything.

use std::sync::Mutex;
use std::time::Duration;

use outboard_protocol::control::nvml::{Describe, Description, DriverVersions, Program, Read, Reading, Usage, Used};
use outboard_protocol::control::{Answer, Card, Process, Reason, Refusal};
use outboard_protocol::supervisor::{Channel, NvmlQuestion};

use crate::audit::Holders;
use crate::requests::Context;
use crate::{Launcher, lock, sessions, workers};

/// Less than a client waits for an answer.
const METER_TIMEOUT: Duration = Duration::from_secs(12);

/// The meter is started by the first question. On its standard input it gets the GPUs' UUIDs, and answers with an
/// `Option<DriverVersions>`. Then it answers each [`NvmlQuestion`], and exits when the socket closes.
pub struct Monitor(Mutex<(Launcher, Option<Meter>)>);

struct Meter {
    _process: workers::Process,
    channel: Channel,
    versions: Option<DriverVersions>,
}

impl Meter {
    fn start(launcher: &Launcher, cards: &[Card]) -> Result<Meter, String> {
        let (channel, theirs) = Channel::pair().map_err(|error| error.to_string())?;
        let _ = channel.socket().set_read_timeout(Some(METER_TIMEOUT));
        let _ = channel.socket().set_write_timeout(Some(METER_TIMEOUT));
        let mut command = launcher();
        command.stdin(theirs);
        let process = workers::Process::start(command).map_err(|error| error.to_string())?;
        let mut meter = Meter { _process: process, channel, versions: None };
        meter.versions = meter.ask(&cards.iter().map(|card| card.uuid).collect::<Vec<_>>())?;
        if meter.versions.is_none() && cards.iter().any(|card| !card.simulated) {
            log::warn!("NVIDIA's libnvidia-ml.so.1 is missing or does not know the GPUs, so clients get no readings");
        }
        Ok(meter)
    }

    fn ask<R: serde::de::DeserializeOwned>(&self, question: &impl serde::Serialize) -> Result<R, String> {
        self.channel.tell(question).map_err(|error| error.to_string())?;
        self.channel.receive().map(|(answer, _)| answer).map_err(|error| error.to_string())
    }
}

impl Monitor {
    pub fn new(launcher: Launcher) -> Monitor {
        Monitor(Mutex::new((launcher, None)))
    }

    pub fn holders(&self, cards: &[Card], gpu: usize) -> Option<Holders> {
        self.with(cards, |meter| meter.ask(&NvmlQuestion::Holders(gpu))).ok()?
    }

    /// A meter that fails is ended, and the next question starts another.
    fn with<T>(&self, cards: &[Card], work: impl FnOnce(&Meter) -> Result<T, String>) -> Answer<T> {
        let (launcher, kept) = &mut *lock(&self.0);
        let meter = kept.take().map_or_else(|| Meter::start(launcher, cards), Ok);
        let done = meter.and_then(|meter| work(&meter).inspect(|_| *kept = Some(meter)));
        done.map_err(|cause| {
            log::warn!("the process that reads NVML failed: {cause}");
            Refusal::new(Reason::Other, "NVIDIA's NVML gave no answer; see the server's log")
        })
    }
}

pub fn describe(context: &mut Context, _: Describe) -> Answer<Description> {
    let shared = context.shared;
    let driver = shared.monitor.with(&shared.cards, |meter| Ok(meter.versions.clone())).unwrap_or_default();
    Ok(Description { cuda_version: shared.cuda_version, cards: shared.cards.clone(), driver })
}

pub fn read(context: &mut Context, read: Read) -> Answer<Reading> {
    context.shared.monitor.with(&context.shared.cards, |meter| meter.ask(&NvmlQuestion::Read(read)))
}

/// What is free is what `cuMemGetInfo` would say in the caller, or else in the tenant's program that has most room.
pub fn usage(context: &mut Context, Usage { gpu, caller }: Usage) -> Answer<Used> {
    let gpu = sessions::check_gpus(context.shared, &[gpu])?[0];
    let (table, tenant) = (lock(&context.shared.table), &context.caller.tenant);
    let total_bytes = table.ledger.visible_bytes(gpu, tenant.memory);
    let newcomers_bytes = table.ledger.newcomers_bytes(gpu, &tenant.name, tenant.memory);
    let (mut callers_free_bytes, mut most_room_bytes, mut programs) = (None, None, Vec::new());
    let live = table.sessions.iter().filter(|(_, it)| it.caller.tenant.name == tenant.name && it.ending.is_none());
    for (&key, session) in live {
        let mut holdings = table.ledger.holdings(key).iter().enumerate();
        let Some((device, holding)) = holdings.find(|(_, holding)| holding.gpu == gpu) else { continue };
        let room_bytes = table.ledger.available_bytes(key, device) + holding.granted_bytes - holding.used_bytes;
        most_room_bytes = most_room_bytes.max((holding.granted_bytes > 0).then_some(room_bytes));
        if !share_process_ids(&session.process, &caller) {
            continue;
        }
        if session.process.pid == caller.pid {
            callers_free_bytes = Some(room_bytes);
        }
        // A program that has only counted the GPUs is not listed by NVIDIA's library either.
        if holding.granted_bytes > 0 {
            programs.push(Program { pid: session.process.pid, used_bytes: holding.used_bytes });
        }
    }
    // With swap a newcomer always has the whole card, which would hide what the tenant's programs hold.
    let free_bytes = callers_free_bytes.or(most_room_bytes).unwrap_or(newcomers_bytes).min(total_bytes);
    Ok(Used { total_bytes, free_bytes, programs })
}

/// Every machine's first namespace has the same number, so the host's name counts too.
fn share_process_ids(one: &Process, other: &Process) -> bool {
    one.pid_namespace == other.pid_namespace && one.host == other.host
}
