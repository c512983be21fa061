//! The source's side of a move.

use std::ffi::CString;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_image::Symbols;
use outboard_link::{Acceptor, Handover, WorkerCredentials};
use outboard_protocol::calls::{CodeId, ContextId, FindGlobal, GraphExecId, GraphId, Route, Ticket, VariableLookup};
use outboard_protocol::supervisor::{Stage, WorkerMessage};

use super::card::{failed, on_card};
use super::contents::{self, Contents, Piece};
use super::group::Group;
use super::messages::{Message, Opening, Remainder};
use super::stream::{MoveStream, broken};
use super::{arrays, events, freeze};
use crate::connection::{Call, ServerChannel};
use crate::driver::{CudaResult, SESSION_KEY, exit_at_once};
use crate::main::errands::Errands;
use crate::main::worker::{Reading, Worker};
use crate::ops::greeting;

/// The most passes over new memory while the program runs. A program that keeps allocating is stopped for the rest.
const MAX_PASSES: usize = 3;
/// After a pass over less than this, another would take as long as it saves.
const SMALL_PASS_BYTES: u64 = 64 << 20;
/// How long a session that has just opened may take to make its first call.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a session whose program has hung up waits to end, or to be dialled again.
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the target is asked whether all is well, and the server is told of the progress.
const REPORT_EVERY: Duration = Duration::from_millis(200);

/// The worker's end of the link to a client on another host.
pub type TlsEnd = (WorkerCredentials, Acceptor);

struct Departure<'a> {
    errands: &'a Errands,
    server: &'a ServerChannel,
    stream: MoveStream,
    group: Group,
    contents: Contents,
    /// The names of the variables of each piece of code that has been read.
    variables: Map<CodeId, Vec<CString>>,
    /// Whether any of that code has function pointers that are addresses.
    has_function_addresses: bool,
    last_report: Instant,
}

/// The moment at which a session stopped.
struct Stop {
    time: Instant,
    /// How much had been sent by then.
    sent_bytes: u64,
}

/// Moves the session to the worker behind `socket`, and ends this process. Returns if the session stays.
pub fn depart(errands: &Errands, server: &ServerChannel, socket: OwnedFd, tls: Option<TlsEnd>, group: Group) {
    let (credentials, acceptor) = tls.unzip();
    let stay = |reason| {
        errands.once(|worker| {
            worker.journal.forget_sent();
            worker.reading = Reading::All;
            worker.client.is_muted = false;
            worker.link.resume();
        });
        server.tell(&WorkerMessage::Stayed { reason });
    };
    let mut departure = match MoveStream::new(socket) {
        Ok(stream) => Departure {
            errands,
            server,
            stream,
            group,
            contents: Contents::default(),
            variables: Map::default(),
            has_function_addresses: false,
            last_report: Instant::now(),
        },
        Err(error) => return stay(broken(error)),
    };
    let paused = departure.send_session(credentials).and_then(|stop| {
        errands.once(move |worker| worker.server.commit_move(group.0))?;
        Ok(stop)
    });
    let stop = match paused {
        Ok(stop) => stop,
        Err(reason) => {
            stay(reason);
            // If this fails, the target gives up by itself, or keeps a copy that no client will ever reach.
            if departure.stream.sent_bytes > 0 {
                let _ = departure.stream.send(&Message::Abort, &[]);
            }
            return;
        }
    };
    // The client dials again at once, and is sent to the target. That goes on even if this message is lost.
    if let Some(acceptor) = acceptor {
        acceptor.hang_up();
    }
    let _ = departure.stream.ask(&Message::Commit, &[]);
    let sent_bytes = departure.stream.sent_bytes;
    server.tell(&WorkerMessage::Moved {
        pause: stop.time.elapsed(),
        sent_bytes,
        pause_bytes: sent_bytes - stop.sent_bytes,
    });
    exit_at_once(0)
}

/// Refuses a session that has something which no other worker could make again.
fn check_movable(worker: &Worker) -> Result<(), String> {
    let contexts = &worker.objects.contexts;
    if contexts.ids().any(|id| contexts.get(id).is_ok_and(|context| context.failure.is_some())) {
        return Err("its context has failed, so its memory cannot be read".into());
    }
    if worker.peers.serves_nccl() {
        return Err("NCCL has network connections to it, which cannot follow; try again when its job has ended".into());
    }
    let handles = &worker.objects.handles;
    let has_graphs = handles.all::<GraphId>().next().is_some() || handles.all::<GraphExecId>().next().is_some();
    if worker.objects.has_device_node_handles && has_graphs {
        return Err(
            "its kernels can update a graph's nodes, and the driver does not tell what they have changed".into()
        );
    }
    if worker.vram.has_mapped_arrays {
        return Err("it has mapped memory into a sparse array, which cannot be copied".into());
    }
    Ok(())
}

fn opening(worker: &mut Worker, credentials: Option<WorkerCredentials>) -> Result<(Opening, Vec<OwnedFd>), String> {
    check_movable(worker)?;
    let opening = Opening {
        credentials,
        seed: SESSION_KEY.seed,
        hello: worker.journal.hello.clone().ok_or("it is still starting; try again in a moment")?,
        driver_version: worker.driver.version().map_err(failed("asking for the driver's version"))?,
        devices: greeting::describe_all(worker.driver, &worker.objects.devices)
            .map_err(failed("describing its GPUs"))?,
    };
    let files = worker.link.files_for_successor().map_err(|error| format!("cannot pass its link on: {error}"))?;
    Ok((opening, files))
}

impl Departure<'_> {
    /// Sends all of the session, until the target is ready to take over. Returns when the session stopped.
    fn send_session(&mut self, credentials: Option<WorkerCredentials>) -> Result<Stop, String> {
        let errands = self.errands;
        let start = Instant::now();
        errands
            .until(move |worker| (worker.journal.hello.is_some() || start.elapsed() >= GREETING_TIMEOUT).then_some(()));
        let (opening, files) = errands.once(|worker| opening(worker, credentials))?;
        self.stream.ask(&opening, &files)?;
        drop(files);
        self.meet(Stage::Greeted)?;

        for _ in 0..MAX_PASSES {
            self.read_code()?;
            self.send_objects(Stage::Exported)?;
            let pieces = self.contents.unsent();
            let is_small = contents::bytes_in(&pieces) < SMALL_PASS_BYTES;
            self.send_pieces(pieces)?;
            if is_small {
                break;
            }
        }
        self.stream.ask(&Message::Confirm, &[])?;
        // Until the group has stopped, a session can end without keeping the others from moving.
        let copied = Instant::now();
        errands.until(move |worker| {
            (!worker.server.has_client_hung_up() || copied.elapsed() >= HANG_UP_TIMEOUT).then_some(())
        });
        self.meet(Stage::Copied)?;

        freeze::freeze(errands, self.group)?;
        let stop = Stop { time: Instant::now(), sent_bytes: self.stream.sent_bytes };
        let variables = self.find_variables()?;
        self.send_objects(Stage::ExportedAgain)?;
        self.send_pieces(self.contents.changed(errands)?)?;
        contents::send_variables(errands, &mut self.stream, variables)?;
        arrays::send_all(errands, &mut self.stream)?;
        contents::send_mirrors(errands, &mut self.stream)?;
        let has_function_addresses = self.has_function_addresses;
        let remainder = on_card(errands, move |worker| remainder(worker, has_function_addresses))?;
        self.stream.ask(&Message::Finish(Box::new(remainder)), &[])?;
        self.meet(Stage::Sent)?;
        self.stream.ask(&Message::Link(errands.once(suspend_link)?), &[])?;
        // The target now takes no more questions.
        self.group.meet(errands, Stage::Ready, Duration::MAX)?;
        Ok(stop)
    }

    /// Waits until all of the group have reached a stage. The target is kept from taking that for silence.
    fn meet(&mut self, stage: Stage) -> Result<(), String> {
        while !self.group.meet(self.errands, stage, REPORT_EVERY)? {
            self.report(0)?;
        }
        Ok(())
    }

    /// Sends the layout of device memory, what is shared, and the steps that the target has not replayed.
    ///
    /// `exported` is the stage at which the group's targets have the exports.
    fn send_objects(&mut self, exported: Stage) -> Result<(), String> {
        let is_final = exported == Stage::ExportedAgain;
        let (layout, exports, steps) = self.errands.once(move |worker| {
            check_movable(worker)?;
            worker.compact_journal();
            let layout = worker.vram.layout();
            let mut keys = Vec::from_iter(layout.imports.iter().map(|import| import.provenance.key));
            keys.dedup();
            if is_final && keys.into_iter().any(|key| worker.objects.exports.fetch(key).is_err()) {
                return Err("it still has GPU memory of another process, which has freed it or has ended".to_owned());
            }
            Ok((layout, worker.objects.exports.list(), worker.journal.take_unsent()))
        })?;
        self.contents.follow(&layout);
        let imports = layout.imports.clone();
        self.stream.send(&Message::Layout(layout), &[])?;
        self.stream.send(&Message::Exports(exports), &[])?;
        if self.group.0.is_some() {
            self.stream.ask(&Message::Confirm, &[])?;
        }
        self.meet(exported)?;
        self.stream.send(&Message::Imports { imports, is_final }, &[])?;
        for (step, payload) in steps {
            self.stream.send(&Message::Step(step), &payload)?;
            self.report(0)?;
        }
        Ok(())
    }

    fn send_pieces(&mut self, pieces: Vec<Piece>) -> Result<(), String> {
        let mut left_bytes = contents::bytes_in(&pieces);
        for piece in pieces {
            left_bytes -= contents::bytes_in(std::slice::from_ref(&piece));
            self.contents.send(self.errands, &mut self.stream, piece)?;
            self.report(left_bytes)?;
        }
        Ok(())
    }

    /// Now and then, tells the server of the progress and asks the target whether it has failed.
    fn report(&mut self, left_bytes: u64) -> Result<(), String> {
        if self.last_report.elapsed() < REPORT_EVERY {
            return Ok(());
        }
        self.server.tell(&WorkerMessage::MoveProgress { sent_bytes: self.stream.sent_bytes, left_bytes });
        let verdict = self.stream.ask(&Message::Confirm, &[]);
        self.last_report = Instant::now();
        verdict
    }

    /// Reads the symbols of all code that the session has used. Returns that code, with each context that used it.
    fn read_code(&mut self) -> Result<Vec<(CodeId, ContextId)>, String> {
        let used = self.errands.once(|worker| {
            worker.compact_journal();
            let with_architecture = |(code, context, image)| Ok((code, context, image, architecture(worker, context)?));
            worker.journal.used_code().into_iter().map(with_architecture).collect::<CudaResult<Vec<_>>>()
        });
        let mut all = Vec::new();
        for (code, context, image, architecture) in used.map_err(failed("describing its GPUs"))? {
            all.push((code, context));
            if self.variables.contains_key(&code) {
                continue;
            }
            let symbols = outboard_image::symbols(&image, architecture);
            let Symbols { variables, uses_heap, has_function_addresses } =
                symbols.map_err(|error| format!("its code is unreadable: {error}"))?;
            if uses_heap {
                return Err("its kernels can call malloc, and the driver gives no access to that heap".into());
            }
            self.has_function_addresses |= has_function_addresses;
            self.variables.insert(code, variables.into_iter().filter_map(|name| CString::new(name).ok()).collect());
        }
        Ok(all)
    }

    /// Returns the context and the addresses of every variable.
    ///
    /// Each is looked up by a journalled call, so the target checks that it has the variable at the same address.
    fn find_variables(&mut self) -> Result<Vec<(ContextId, Range<u64>)>, String> {
        let used = self.read_code()?;
        let names_in = |(code, context)| self.variables[&code].iter().map(move |name| (code, context, name.clone()));
        let wanted = Vec::from_iter(used.into_iter().flat_map(names_in));
        on_card(self.errands, move |worker| {
            let found = wanted.iter().map(|(code, context, name)| find_variable(worker, *code, *context, name));
            found.filter_map(Result::transpose).collect()
        })
    }
}

/// Returns the architecture of a context's GPU, such as 90.
fn architecture(worker: &Worker, context: ContextId) -> CudaResult<u32> {
    let ordinal = worker.objects.devices.ordinal(worker.objects.contexts.get(context)?.device)?;
    let major = worker.driver.device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = worker.driver.device_attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok((10 * major + minor) as u32)
}

/// Returns a variable's context and addresses, or `None` if the driver has left the variable out as unused.
fn find_variable(
    worker: &mut Worker,
    code: CodeId,
    context: ContextId,
    name: &CString,
) -> Result<Option<(ContextId, Range<u64>)>, String> {
    if worker.journal.variable(code, context, name).is_none() {
        let request = FindGlobal { code, name: name.clone(), lookup: VariableLookup::Any };
        let route = Route { context: Some(context), ..Route::default() };
        match worker.make_unasked(&mut Call::without_payload(Ticket(0), route, request.into()), None) {
            Ok(()) => {}
            Err(CUDA_ERROR_NOT_FOUND) => log::debug!("the driver has no variable {name:?}"),
            Err(error) => return Err(failed("looking a variable up")(error)),
        }
    }
    Ok(worker.journal.variable(code, context, name).map(|range| (context, range)))
}

fn remainder(worker: &mut Worker, has_function_addresses: bool) -> Result<Remainder, String> {
    if has_function_addresses && worker.journal.may_shift_code {
        return Err(
            "it has relocatable code, and has unloaded too much other code to load that at the same addresses".into()
        );
    }
    let contexts = Vec::from_iter(worker.objects.contexts.ids());
    let with_ages = |context| Ok((context, events::ages_in(worker, context)?));
    let event_ages = contexts.into_iter().map(with_ages).collect::<CudaResult<_>>().map_err(failed("timing events"))?;
    Ok(Remainder {
        call_count: worker.intake.call_count,
        made_up_ids: worker.objects.handles.made_up_ids,
        patch_round: worker.host_memory.mirrors.complete_round(),
        card_mirrors: worker.card_mirrors.state(),
        event_ages,
        shared_events: worker.objects.shared_events.layout(),
        has_function_addresses,
        user_objects: worker.objects.destructors.keys().copied().collect(),
    })
}

/// Stops the link, and returns where it stands. This comes last, as nobody can see the client end from now on.
fn suspend_link(worker: &mut Worker) -> Result<Handover, String> {
    if worker.link.has_ended() || worker.server.has_client_hung_up() {
        return Err("it has ended, or its program has just hung up".into());
    }
    if !worker.client.is_at_rest() {
        return Err("it had more to tell its program; try again".into());
    }
    // A frame that was written from now on would lie where the target writes its own.
    worker.client.is_muted = true;
    Ok(worker.link.suspend())
}
