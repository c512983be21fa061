//! Stream capture. The worker captures in relaxed mode, so that its own calls break nothing; CUDA's rules are kept here,
//! where it is known which thread makes which call.

use std::cell::Cell;

use outboard_protocol::calls::{CapturePoint, NodeId};

use super::memory::Holdings;
use super::read_edges;
use crate::client::answer_to;
use crate::prelude::*;
use crate::session::Fence;
use crate::stream::Lane;
use crate::threads::this_thread;

pub struct Capture {
    context: &'static Context,
    /// The first is where it began.
    streams: Vec<Id>,
    /// The worker's stream that records for each.
    recorders: Vec<Id>,
    /// Whether one of them is ordered with the legacy stream.
    blocking: bool,
    mode: CUstreamCaptureMode,
    thread: u64,
    invalidated: bool,
    /// Whether the graph is the program's own, from before.
    given_graph: bool,
    pub holdings: Holdings,
    /// What the last query of each stream gave the program.
    edges: Map<Id, (Vec<NodeId>, Vec<CUgraphEdgeData>)>,
}

thread_local! {
    static MODE: Cell<CUstreamCaptureMode> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
}

impl Client {
    pub fn capture(&mut self, lane: Lane) -> Outcome<&mut Capture> {
        lane.capture.and_then(|number| self.graphs.captures.get_mut(&number)).ok_or(CUDA_ERROR_ILLEGAL_STATE)
    }

    /// Invalidates the captures that a call conflicts with, and fails the call if there are any.
    fn conflict(&mut self, error: CUresult, conflicts: impl Fn(u64, &Capture) -> bool) -> Outcome {
        let captures = self.graphs.captures.iter_mut().filter(|(number, capture)| conflicts(**number, capture));
        if captures.map(|(_, capture)| capture.invalidated = true).count() == 0 { Ok(()) } else { Err(error) }
    }

    /// For a call that CUDA counts as unsafe while a capture is under way.
    pub fn forbid_in_capture(&mut self) -> Outcome {
        if self.graphs.captures.is_empty() || MODE.get() == CU_STREAM_CAPTURE_MODE_RELAXED {
            return Ok(());
        }
        self.conflict(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, |_, capture| match capture.mode {
            CU_STREAM_CAPTURE_MODE_RELAXED => false,
            mode => capture.thread == this_thread() || (mode == CU_STREAM_CAPTURE_MODE_GLOBAL && MODE.get() == mode),
        })
    }

    pub fn forbid_captures_in(&mut self, context: &Context) -> Outcome {
        self.conflict(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, |_, capture| capture.context.id == context.id)
    }

    /// For a wait on a stream, or a query.
    pub fn forbid_capture_of(&mut self, lane: Lane) -> Outcome {
        self.conflict(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, |number, _| Some(number) == lane.capture)?;
        self.check_capture_of(lane)?;
        self.forbid_in_capture()
    }

    /// Whether work may be queued on a stream.
    pub fn check_capture_of(&mut self, lane: Lane) -> Outcome {
        match self.capture(lane).map(|capture| capture.invalidated) {
            Ok(true) => Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED),
            Err(_) if lane.is_legacy && !self.graphs.captures.is_empty() => self
                .conflict(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, |_, capture| {
                    capture.blocking && capture.context.id == lane.context.id
                }),
            _ => Ok(()),
        }
    }

    /// The error for a query or wait on an event that was last recorded in a capture.
    pub fn misuse_captured_event(&mut self, capture: u64) -> CUresult {
        self.conflict(CUDA_ERROR_CAPTURED_EVENT, |number, _| number == capture)
            .err()
            .unwrap_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// Puts a stream into a capture, with a recorder that is like it.
    fn add_to_capture(&mut self, lane: Lane, number: u64) -> Outcome<Lane> {
        let recorder = self.new_id(Kind::Stream, lane.context.session);
        let stream = self.streams.get(lane.id)?;
        let request =
            calls::CreateStream { id: recorder.typed()?, flags: CU_STREAM_NON_BLOCKING, priority: stream.priority };
        let attributes = stream.attributes.clone();
        stream.capture = Some(number);
        stream.recorder = recorder;
        let joined = self.lane_of(lane.id)?;
        let capture = self.capture(joined)?;
        capture.streams.push(lane.id);
        capture.recorders.push(recorder);
        capture.blocking |= lane.is_blocking;
        self.send(lane.context.target(), &request.into(), &[])?;
        for (which, value) in attributes {
            remote::cuStreamSetAttribute((), which, &value).queue(self, joined.target())?;
        }
        Ok(joined)
    }

    /// Takes a capture's streams out of it. The worker has ended it, or never began it.
    fn dissolve(&mut self, capture: &Capture) -> Outcome {
        capture.streams.iter().for_each(|id| _ = self.streams.get(*id).map(|stream| stream.capture = None));
        capture.recorders.iter().try_for_each(|&recorder| {
            let mut target = capture.context.target();
            target.route.stream = Some(recorder.typed()?);
            self.send(target, &calls::DestroyStream.into(), &[])
        })
    }

    /// For a captured call that the driver has refused, and that has therefore invalidated the capture there.
    pub fn invalidate_capture(&mut self, lane: Lane) {
        if let Ok(capture) = self.capture(lane) {
            capture.invalidated = true;
        }
    }

    /// For a stream that is to wait for an event of a capture.
    pub fn join_capture(&mut self, lane: Lane, number: u64) -> Outcome<Lane> {
        require(self.graphs.captures.contains_key(&number))?;
        match lane.capture {
            Some(own) if own == number => return Ok(lane),
            Some(own) => self.conflict(CUDA_ERROR_STREAM_CAPTURE_MERGE, |other, _| other == own || other == number)?,
            None if lane.is_legacy => self.conflict(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, |other, _| other == number)?,
            None => {}
        }
        self.add_to_capture(lane, number)
    }

    /// Forgets a capture, and ends it in the worker.
    fn finish_capture(&mut self, origin: Lane) -> Outcome<Id> {
        let capture =
            origin.capture.and_then(|number| self.graphs.captures.remove(&number)).ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        let ended = self.post(origin.target().replying(), &calls::EndCapture.into(), &[], Fence::Plain)?;
        self.dissolve(&capture)?;
        let reply = self.unlocked(|| ended.reply())?;
        let graph = answer_to::<calls::EndCapture>(&reply.answer).map_or(Id::NONE, |captured| Id::of(captured.graph));
        let result = if capture.invalidated { Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) } else { reply.result };
        if result.is_ok() || (capture.given_graph && graph != Id::NONE) {
            self.graphs.memory.add_to(graph, capture.holdings);
            return result.map(|()| graph);
        }
        if graph != Id::NONE {
            remote::cuGraphDestroy(graph).queue(self, origin.context.target())?;
        }
        self.release_holdings(capture.holdings).and(result.map(|()| graph))
    }

    /// For a stream that is about to be destroyed. A capture does not outlive the stream where it began.
    pub fn leave_capture(&mut self, stream: Id) {
        let Ok(lane) = self.lane_of(stream) else { return };
        let Ok(capture) = self.capture(lane) else { return };
        if capture.streams[0] == stream {
            capture.invalidated = true;
            let _ = self.finish_capture(lane);
        }
    }

    pub fn abandon_captures(&mut self, context: &Context) {
        let captures = self.graphs.captures.values().filter(|capture| capture.context.id == context.id);
        Vec::from_iter(captures.map(|capture| capture.streams[0]))
            .into_iter()
            .for_each(|origin| self.leave_capture(origin));
    }
}

pub fn exchange_mode(mode: &mut CUstreamCaptureMode) -> Outcome {
    require(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED).map(|()| *mode = MODE.replace(*mode))
}

fn start(stream: Id, mode: CUstreamCaptureMode, into: Option<CapturePoint>) -> Outcome {
    let mut client = lock()?;
    let lane = client.lane(stream)?;
    require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED).and(lane.context.check())?;
    match lane {
        Lane { is_legacy: true, .. } => return Err(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
        Lane { capture: Some(_), .. } => return Err(CUDA_ERROR_ILLEGAL_STATE),
        _ => {}
    }
    let number = client.new_number();
    let given_graph = into.is_some();
    let capture = Capture {
        context: lane.context,
        streams: Vec::new(),
        recorders: Vec::new(),
        blocking: false,
        mode,
        thread: this_thread(),
        invalidated: false,
        given_graph,
        holdings: Holdings::default(),
        edges: Map::default(),
    };
    client.graphs.captures.insert(number, capture);
    let lane = client.add_to_capture(lane, number)?;
    let begun = client.submit(lane.target(), &calls::BeginCapture { into }.into(), &[], !given_graph);
    if begun.is_err()
        && let Some(capture) = client.graphs.captures.remove(&number)
    {
        client.dissolve(&capture)?;
    }
    begun
}

pub fn begin_v1(stream: Id) -> Outcome {
    begin(stream, CU_STREAM_CAPTURE_MODE_RELAXED)
}

pub fn begin(stream: Id, mode: CUstreamCaptureMode) -> Outcome {
    start(stream, mode, None)
}

pub fn begin_into(
    stream: Id,
    graph: Id,
    after: Items<Id>,
    data: Items<CUgraphEdgeData>,
    count: usize,
    mode: u32,
) -> Outcome {
    start(stream, mode, Some(CapturePoint { graph: graph.typed()?, dependencies: read_edges(after, data, count)? }))
}

pub fn end(stream: Id, out: Option<&mut Id>) -> Outcome {
    let mut client = lock()?;
    let lane = client.lane(stream)?;
    let capture = client.capture(lane)?;
    if capture.streams[0] != lane.id {
        capture.invalidated = true;
        return Err(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    }
    let wrong_thread = capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture.thread != this_thread();
    capture.invalidated |= wrong_thread;
    let graph = client
        .finish_capture(lane)
        .map_err(|error| if wrong_thread { CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD } else { error });
    out.into_iter().for_each(|out| *out = graph.unwrap_or_default());
    graph.map(drop)
}

pub fn status(stream: Id, out: &mut CUstreamCaptureStatus) -> Outcome {
    info_v1(stream, out, None)
}

pub fn info_v1(stream: Id, status: &mut CUstreamCaptureStatus, number: Option<&mut u64>) -> Outcome {
    info(stream, status, number, None, None, None, None)
}

pub fn info_v2(
    stream: Id,
    status: &mut u32,
    number: Option<&mut u64>,
    graph: Option<&mut Id>,
    after: Option<&mut u64>,
    count: Option<&mut usize>,
) -> Outcome {
    info(stream, status, number, graph, after, None, count)
}

/// Only the graph and the dependencies cost a round trip.
pub fn info(
    stream: Id,
    status: &mut CUstreamCaptureStatus,
    number: Option<&mut u64>,
    graph: Option<&mut Id>,
    after: Option<&mut u64>,
    data: Option<&mut u64>,
    count: Option<&mut usize>,
) -> Outcome {
    let mut client = lock()?;
    let lane = client.lane(stream)?;
    let implicit = |capture: &Capture| capture.blocking && capture.context.id == lane.context.id;
    if lane.is_legacy && client.graphs.captures.values().any(implicit) {
        return Err(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    *status = match client.capture(lane) {
        Err(_) => CU_STREAM_CAPTURE_STATUS_NONE,
        Ok(capture) if capture.invalidated => CU_STREAM_CAPTURE_STATUS_INVALIDATED,
        Ok(_) => CU_STREAM_CAPTURE_STATUS_ACTIVE,
    };
    if *status != CU_STREAM_CAPTURE_STATUS_ACTIVE {
        return Ok(());
    }
    number.into_iter().for_each(|out| *out = lane.capture.unwrap_or_default());
    if graph.is_none() && after.is_none() && count.is_none() {
        return Ok(());
    }
    let CapturePoint { graph: id, dependencies: edges } = client.ask(lane.target(), calls::GetCapturePoint)?;
    if after.is_some() && data.is_none() && !edges.data.is_empty() {
        return Err(CUDA_ERROR_LOSSY_QUERY);
    }
    let all_data =
        (0..edges.nodes.len()).map(|index| edges.data.get(index).map_or(Default::default(), |data| data.0)).collect();
    let kept = client.capture(lane)?.edges.entry(lane.id).or_default();
    // A program may still hold the addresses from its last query, if nothing has changed since.
    if kept.0 != edges.nodes || !edges.data.is_empty() {
        *kept = (edges.nodes, all_data);
    }
    let address = |start: u64| if kept.0.is_empty() { 0 } else { start };
    graph.into_iter().for_each(|out| *out = Id::of(id));
    after.into_iter().for_each(|out| *out = address(kept.0.as_ptr() as u64));
    data.into_iter().for_each(|out| *out = address(kept.1.as_ptr() as u64));
    count.into_iter().for_each(|out| *out = kept.0.len());
    Ok(())
}

pub fn update_v1(stream: Id, after: Items<Id>, count: usize, flags: u32) -> Outcome {
    update(stream, after, Items::NONE, count, flags)
}

pub fn update(stream: Id, after: Items<Id>, data: Items<CUgraphEdgeData>, count: usize, flags: u32) -> Outcome {
    let (edges, mut client) = (read_edges(after, data, count)?, lock()?);
    let lane = client.lane(stream)?;
    let holdings = &mut client.capture(lane)?.holdings;
    if flags & CU_STREAM_SET_CAPTURE_DEPENDENCIES != 0 {
        holdings.forget_order_in(lane.id);
    }
    client.ask(lane.target(), calls::UpdateCapture { dependencies: edges, flags })
}
