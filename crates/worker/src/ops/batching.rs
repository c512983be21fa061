//! Launches a run of kernels as one graph, if the very same run has come several times before.
//!
//! The driver takes about as long to launch a graph as to launch two kernels. A graph keeps the order of its launches,
//! and a run that cannot be made into one is launched kernel by kernel. So results and errors stay the same.
//!
//! Code that may call the device runtime is kept out of graphs, where those calls behave differently. With driver 580, a
//! copy behind such a graph has missed the results of a kernel that its kernel had launched.

use std::hash::BuildHasher;

use outboard_base::Map;
use outboard_protocol::calls::{CodeId, Launch, ParamForm, Request, TypedId};
use zerocopy::IntoBytes;

use super::launch;
use crate::connection::Call;
use crate::driver::{CudaResult, Driver, OwnGraph, StreamHandle, is_sticky};
use crate::objects::Objects;
use crate::vram::Overhead;

/// The variable that says `off` or `always`. The latter makes a graph of every run, to check that nothing changes.
const VARIABLE: &str = "OUTBOARD_BATCHING";
/// A shorter run saves too little.
const MIN_LAUNCHES: usize = 16;
/// A graph is made once its run has come this often. Making it costs about as much as that many uses save.
const MIN_SIGHTINGS: u8 = 4;
const MAX_GRAPHS: usize = 64;
/// How many different runs are counted, before all counts begin anew.
const MAX_COUNTED_RUNS: usize = 4096;
/// A graph gives its place to another once so many runs have passed without it.
const STALE_AFTER_RUNS: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Policy {
    Off,
    WhileBehind,
    Always,
}

struct KnownRun {
    graph: OwnGraph,
    /// The number of the last run that used the graph.
    last_use: u64,
}

/// The launches that have been admitted and have not gone to the driver, and the graphs of earlier runs.
pub struct Batcher {
    policy: Policy,
    is_wanted: bool,
    /// Launches of one stream, which the dispatcher sends on before it does anything else.
    #[expect(clippy::vec_box, reason = "calls come in boxes")]
    run: Vec<Box<Call>>,
    /// All that tells the run from another: its stream, and each launch's kernel, shape and parameters.
    description: Vec<u8>,
    run_count: u64,
    /// How often each run has come, by the hash of its description.
    sightings: Map<u64, u8>,
    graphs: Map<Vec<u8>, KnownRun>,
    /// Graphs that are no longer used. They are destroyed before the next is made.
    retired: Vec<OwnGraph>,
}

fn launch_of(call: &Call) -> Option<&Launch> {
    if let Request::Launch(launch) = &call.request { Some(launch) } else { None }
}

impl Batcher {
    /// Starts with no graphs.
    pub fn new() -> Batcher {
        let policy = match std::env::var(VARIABLE).map(|value| value.to_ascii_lowercase()).as_deref() {
            Ok("off") => Policy::Off,
            Ok("always") => Policy::Always,
            Err(_) | Ok("") => Policy::WhileBehind,
            Ok(other) => {
                log::warn!("{VARIABLE} is {other:?}, which is ignored; set it to off or always");
                Policy::WhileBehind
            }
        };
        Batcher {
            policy,
            is_wanted: policy == Policy::Always,
            run: Vec::new(),
            description: Vec::new(),
            run_count: 0,
            sightings: Map::default(),
            graphs: Map::default(),
            retired: Vec::new(),
        }
    }

    /// Notes whether calls were left over in the dispatcher's last round. No run may be waiting.
    #[inline]
    pub fn note_backlog(&mut self, is_behind: bool) {
        if self.policy == Policy::WhileBehind {
            self.is_wanted = is_behind;
        }
    }

    /// Whether launches are being gathered into runs.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    /// Returns the first launch of the run that is waiting, if one is.
    #[inline]
    pub fn first_of_run(&self) -> Option<&Call> {
        self.run.first().map(Box::as_ref)
    }

    /// Adds a launch that has no attributes to the run.
    pub fn push(&mut self, call: Box<Call>) {
        self.run.push(call);
    }

    /// Gives the run to the driver, in the current context. After a launch that fails, none is made.
    ///
    /// `image_of` gives the image of some code.
    pub fn launch_run<'a>(
        &mut self,
        driver: &Driver,
        objects: &Objects,
        overhead: &mut Overhead,
        stream: StreamHandle,
        image_of: impl Fn(CodeId) -> Option<&'a [u8]>,
    ) -> CudaResult {
        let run = std::mem::take(&mut self.run);
        let launches = || run.iter().filter_map(|call| Some((launch_of(call)?, call.payload.as_slice())));
        if (run.len() >= MIN_LAUNCHES || self.policy == Policy::Always)
            && launches().all(|(launch, _)| overhead.pay_for_stacks(launch.function, &objects.contexts).is_ok())
        {
            self.describe(&run);
            let issue =
                |stream| launches().try_for_each(|(it, params)| launch::issue(driver, objects, stream, it, params));
            let is_suitable = || !launches().any(|(it, _)| objects.code.may_use_device_runtime(it.function, &image_of));
            if let Some(result) = self.launch_as_graph(driver, stream, is_suitable, issue) {
                return result;
            }
        }
        launches().try_for_each(|(launch, params)| launch::launch(driver, objects, overhead, stream, launch, params))
    }

    /// Drops the run, whose context has failed.
    pub fn drop_run(&mut self) {
        self.run.clear();
    }

    fn describe(&mut self, run: &[Box<Call>]) {
        self.description.clear();
        // The driver orders all launches of one graph, so two streams must not share it.
        let stream = run.first().and_then(|call| call.route.stream);
        self.description.extend(stream.map_or(0, |stream| stream.bits()).as_bytes());
        for call in run {
            let Some(Launch { function, config, param_form }) = launch_of(call) else { continue };
            let form = u32::from(*param_form == ParamForm::List);
            let shape = [config.grid, config.block, [config.shared_bytes, form, call.payload.len() as u32]];
            for part in [function.bits().as_bytes(), shape.as_bytes(), &call.payload] {
                self.description.extend_from_slice(part);
            }
        }
    }

    /// Launches the graph of the described run, and makes it with `issue` if that is due and the run is suitable.
    /// Returns `None` if nothing has been launched.
    fn launch_as_graph(
        &mut self,
        driver: &Driver,
        stream: StreamHandle,
        is_suitable: impl FnOnce() -> bool,
        issue: impl FnOnce(StreamHandle) -> CudaResult,
    ) -> Option<CudaResult> {
        self.run_count += 1;
        if !self.graphs.contains_key(&self.description) {
            if !self.is_graph_due() || !is_suitable() || !self.make_room(driver) {
                return None;
            }
            let graph = driver.capture_own_graph(issue).ok()?;
            log::debug!("a run of launches that repeats is now a graph");
            self.graphs.insert(self.description.clone(), KnownRun { graph, last_use: 0 });
        }
        let known = self.graphs.get_mut(&self.description)?;
        known.last_use = self.run_count;
        match driver.launch_own_graph(&known.graph, stream) {
            Err(error) if !is_sticky(error) => None,
            result => Some(result),
        }
    }

    /// Counts the described run, and returns whether it has come often enough.
    fn is_graph_due(&mut self) -> bool {
        if self.sightings.len() >= MAX_COUNTED_RUNS {
            self.sightings.clear();
        }
        let count = self.sightings.entry(self.graphs.hasher().hash_one(&self.description)).or_default();
        // A run whose graph cannot be made is tried again only after the count has gone round.
        *count = count.wrapping_add(1);
        *count == MIN_SIGHTINGS || self.policy == Policy::Always
    }

    /// Returns whether there is a place for another graph, and destroys a stale one if that makes a place.
    fn make_room(&mut self, driver: &Driver) -> bool {
        self.destroy_retired(driver);
        if self.graphs.len() < MAX_GRAPHS {
            return true;
        }
        let oldest_use = self.graphs.values().map(|known| known.last_use).min().unwrap_or(0);
        let is_stale = self.run_count - oldest_use >= STALE_AFTER_RUNS || self.policy == Policy::Always;
        for (_, known) in self.graphs.extract_if(|_, known| is_stale && known.last_use == oldest_use) {
            driver.destroy_own_graph(known.graph);
        }
        is_stale
    }

    /// Stops using all graphs. This must come before a call that unloads code or changes what a launch does.
    pub fn retire_graphs(&mut self) {
        self.sightings.clear();
        self.retired.extend(self.graphs.drain().map(|(_, known)| known.graph));
    }

    /// Destroys the graphs that are no longer used.
    pub fn destroy_retired(&mut self, driver: &Driver) {
        self.retired.drain(..).for_each(|graph| driver.destroy_own_graph(graph));
    }
}
