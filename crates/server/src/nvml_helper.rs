//! The NVML helper: a child process that calls NVIDIA's NVML, so that a crash or a hang in NVML harms no session.
//!
//! On its standard input the helper gets the GPUs' UUIDs, and answers with an `Option<DriverVersions>`. Then it answers
//! each [`NvmlQuestion`], and exits when the socket closes.

use std::time::Duration;

use outboard_protocol::control::nvml::{DriverVersions, Read, Reading};
use outboard_protocol::control::{Answer, Card, Reason, Refusal};
use outboard_protocol::supervisor::{Channel, NvmlQuestion};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::Launcher;
use crate::ids::GpuIndex;
use crate::workers::ChildProcess;

/// How long the helper may take to answer. A client waits longer than this.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(12);

/// The id of each process that uses a GPU, and the bytes that it holds there.
pub type Holders = Vec<(u32, u64)>;

/// The way to the NVML helper. The first question starts the process. If the process fails, it is ended, and the next
/// question starts another.
pub struct NvmlHelper {
    cards: Vec<Card>,
    state: Mutex<State>,
}

struct State {
    launcher: Launcher,
    running: Option<RunningHelper>,
}

struct RunningHelper {
    _process: ChildProcess,
    channel: Channel,
    versions: Option<DriverVersions>,
}

impl RunningHelper {
    fn start(launcher: &Launcher, cards: &[Card]) -> Result<RunningHelper, String> {
        let (channel, helpers_end) = Channel::pair().map_err(|error| error.to_string())?;
        let _ = channel.socket().set_read_timeout(Some(ANSWER_TIMEOUT));
        let _ = channel.socket().set_write_timeout(Some(ANSWER_TIMEOUT));
        let mut command = launcher();
        command.stdin(helpers_end);
        let process = ChildProcess::start(command).map_err(|error| error.to_string())?;
        let mut helper = RunningHelper { _process: process, channel, versions: None };
        let uuids: Vec<_> = cards.iter().map(|card| card.uuid).collect();
        helper.versions = helper.ask(&uuids)?;
        if helper.versions.is_none() && cards.iter().any(|card| !card.simulated) {
            log::warn!("NVIDIA's libnvidia-ml.so.1 is missing or does not know the GPUs, so clients get no readings");
        }
        Ok(helper)
    }

    fn ask<R: DeserializeOwned>(&self, question: &impl Serialize) -> Result<R, String> {
        self.channel.tell(question).map_err(|error| error.to_string())?;
        let (answer, _) = self.channel.receive().map_err(|error| error.to_string())?;
        Ok(answer)
    }
}

impl NvmlHelper {
    /// Returns a helper for `cards`, whose process has not started yet.
    pub fn new(launcher: Launcher, cards: Vec<Card>) -> NvmlHelper {
        NvmlHelper { cards, state: Mutex::new(State { launcher, running: None }) }
    }

    /// Returns the versions of the driver and of NVML, if NVML can tell.
    pub fn versions(&self) -> Option<DriverVersions> {
        self.with_helper(|helper| Ok(helper.versions.clone())).ok()?
    }

    /// Makes one NVML call for a client.
    pub fn read(&self, read: Read) -> Answer<Reading> {
        self.with_helper(|helper| helper.ask(&NvmlQuestion::Read(read)))
    }

    /// Returns how much of a GPU no process holds, if NVML can tell.
    pub fn free_bytes(&self, gpu: GpuIndex) -> Option<u64> {
        self.with_helper(|helper| helper.ask(&NvmlQuestion::FreeMemory(gpu.0))).ok()?
    }

    /// Returns the processes that hold memory of a GPU, if NVML can tell.
    pub fn holders(&self, gpu: GpuIndex) -> Option<Holders> {
        self.with_helper(|helper| helper.ask(&NvmlQuestion::Holders(gpu.0))).ok()?
    }

    /// Ends the helper's process. No other is started until the result is dropped.
    pub fn suspend(&self) -> impl Sized {
        let mut state = self.state.lock();
        state.running = None;
        state
    }

    fn with_helper<T>(&self, work: impl FnOnce(&RunningHelper) -> Result<T, String>) -> Answer<T> {
        let refuse = |cause: String| {
            log::warn!("the process that reads NVML failed: {cause}");
            Refusal::new(Reason::Other, "NVIDIA's NVML gave no answer; see the server's log")
        };
        let mut state = self.state.lock();
        let helper = match state.running.take() {
            Some(helper) => helper,
            None => RunningHelper::start(&state.launcher, &self.cards).map_err(refuse)?,
        };
        let answer = work(&helper).map_err(refuse)?;
        state.running = Some(helper);
        Ok(answer)
    }
}
