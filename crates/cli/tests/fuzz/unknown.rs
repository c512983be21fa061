//! Requests that the worker does not know, as a newer client would send them. Each fails alone.

use std::time::Instant;

use outboard_abi::cuda::*;
use outboard_abi::table::Opcode;
use outboard_protocol::calls::*;

use crate::calls::{CONTEXT, CREATE_CONTEXT, DEVICE, LEGACY, STREAM, Session, call, piece, routed};
use crate::older_worker::OlderWorker;
use crate::world::*;

/// A tag from the range of requests, and one from the range of the table's opcodes.
const NEW_TAGS: [Tag; 2] = [Tag(0xff), Tag(0x7fff)];
const QUEUED: Route = Route {
    context: Some(CONTEXT),
    stream: Some(STREAM),
    reads: None,
    writes: None,
    mode: Mode::Run,
    wants_reply: false,
};

fn unknown(tag: Tag) -> Request {
    Request::Unknown(UnknownRequest { tag, is_fence: false, is_urgent: false })
}

fn unknown_fence(tag: Tag) -> Request {
    Request::Unknown(UnknownRequest { tag, is_fence: true, is_urgent: false })
}

impl Session {
    /// A session that has made its objects, and whose worker has reported all of its fences.
    fn at_rest(address: &str) -> Session {
        let mut session = Session::open(address);
        session.set_up();
        let fence = session.send(&routed(Route { stream: Some(LEGACY), ..QUEUED }, OrderedFence, &[]));
        session.notices_until(|notice| reports(notice, fence));
        session.assert_works();
        session
    }

    /// The notices up to the first that `is_last` accepts, without those that depend on timing.
    fn notices_until(&mut self, is_last: impl Fn(&Notice) -> bool) -> Vec<(Notice, Vec<u8>)> {
        let deadline = Instant::now() + PATIENCE;
        let mut notices = Vec::new();
        loop {
            let Some((notice, payload)) = self.notice(deadline) else { panic!("nothing came after {notices:?}") };
            let is_finished = is_last(&notice);
            if !matches!(notice, Notice::GpuActivity { .. }) {
                notices.push((notice, payload));
            }
            if is_finished {
                return notices;
            }
        }
    }

    /// The notices up to the reply to a call.
    fn notices_until_reply(&mut self, to: Ticket) -> Vec<Notice> {
        let notices = self.notices_until(|notice| matches!(notice, Notice::Reply { ticket, .. } if *ticket == to));
        notices.into_iter().map(|(notice, _)| notice).collect()
    }

    /// Copies bytes to the device and back.
    fn assert_works(&mut self) {
        let (side, extent) = (Side::linear(MemoryRef::Device(DEVICE)), [8, 1, 1]);
        let ticket = self.send(&routed(QUEUED, OrderedFence, &[]));
        let sent = ticket.0.to_le_bytes();
        self.send(&routed(QUEUED, Upload { to: side, extent, timing: UploadTiming::InOrder }, &sent));
        let ticket = self.send(&routed(QUEUED, Download { from: side, extent }, &[]));
        let notices = self.notices_until(|notice| reports(notice, ticket));
        assert!(notices.contains(&(Notice::DownloadedRows { ticket }, sent.into())), "{notices:?}");
    }
}

fn reports(notice: &Notice, fence: Ticket) -> bool {
    matches!(notice, Notice::Done { tickets } if tickets.contains(&fence))
}

#[test]
fn an_unknown_call_that_is_waited_for_fails_alone() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut session = Session::at_rest(&server.unix);
    for tag in NEW_TAGS {
        for stream in [None, Some(STREAM)] {
            session.send(&piece(Piece::Plain { keep_in_cache: false }, b"the start of a payload"));
            let ticket = session.send(&call(stream, unknown(tag), b"and its end").with_fields(b"new fields"));
            let refusal = [Notice::Unsupported { tag }, Notice::Reply { ticket, result: CUDA_ERROR_NOT_SUPPORTED }];
            assert_eq!(session.notices_until_reply(ticket), refusal);
            session.assert_works();
        }
    }
}

#[test]
fn an_unknown_queued_call_poisons_its_context_and_no_other() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    for tag in NEW_TAGS {
        let mut session = Session::at_rest(&server.unix);
        let (context, stream) = (ContextId::new(0, 100), StreamId::new(0, 101));
        let second = CreateContext {
            id: context,
            legacy_stream: stream,
            kind: ContextKind::Created { flags: 0 },
            ..CREATE_CONTEXT
        };
        assert_eq!(session.make(None, second, &[]), Some(CUDA_SUCCESS));

        let route = Route { context: Some(context), stream: Some(stream), ..QUEUED };
        session.send(&routed(route, unknown(tag), &[]));
        let ticket = session.send(&routed(Route { wants_reply: true, ..route }, QueryStream, &[]));
        let result = CUDA_ERROR_NOT_SUPPORTED;
        let poisoning = [
            Notice::Unsupported { tag },
            Notice::ContextFailed { context, result, refused: None },
            Notice::Reply { ticket, result },
        ];
        assert_eq!(session.notices_until_reply(ticket), poisoning);
        session.assert_works();
    }
}

#[test]
fn an_unknown_fence_is_reported_after_its_streams_earlier_work() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut session = Session::at_rest(&server.unix);
    for tag in NEW_TAGS {
        let held = session.send(&routed(QUEUED, Hold, &[]));
        let fence = session.send(&call(Some(STREAM), unknown_fence(tag), &[]));
        session.notices_until(|notice| reports(notice, held));
        let round = session.send(&call(None, EndPatchRound { round: PatchRound(0) }, &[]));
        assert_eq!(session.notices_until_reply(round), [Notice::Reply { ticket: round, result: CUDA_SUCCESS }]);

        session.send(&routed(QUEUED, Release, &[]));
        let notices = session.notices_until(|notice| reports(notice, fence));
        assert_eq!(notices[0].0, Notice::Unsupported { tag });
        session.assert_works();
    }
}

#[test]
fn an_unknown_queued_fence_is_reported_even_without_a_stream() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    for stream in [None, Some(STREAM)] {
        let mut session = Session::at_rest(&server.unix);
        let fence = session.send(&routed(Route { stream, ..QUEUED }, unknown_fence(NEW_TAGS[0]), &[]));
        let notices = session.notices_until(|notice| reports(notice, fence));
        let failure = Notice::ContextFailed { context: CONTEXT, result: CUDA_ERROR_NOT_SUPPORTED, refused: None };
        assert!(notices.contains(&(failure, Vec::new())), "{notices:?}");
    }
}

#[test]
fn an_unknown_urgent_call_is_refused_while_its_stream_is_held() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut session = Session::at_rest(&server.unix);
    session.send(&routed(QUEUED, Hold, &[]));
    let urgent = Request::Unknown(UnknownRequest { tag: NEW_TAGS[0], is_fence: false, is_urgent: true });
    assert_eq!(session.make(Some(STREAM), urgent, &[]), Some(CUDA_ERROR_NOT_SUPPORTED));
    session.send(&routed(QUEUED, Release, &[]));
    session.assert_works();
}

/// The one line that a program prints, however often it makes the call.
fn complaint(call: &str, older: &OlderWorker) -> String {
    format!("outboard: {call} is not supported by the server at {}; upgrade Outboard there\n", older.address)
}

#[test]
fn a_program_gets_one_error_for_each_waited_call_that_its_worker_lacks_and_goes_on() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let lacking = [
        ("cuGraphCreate", "graphs=1", Tag(Opcode::cuGraphCreate as u16)),
        ("AvailableMemory", "memory", Request::from(AvailableMemory { device: 0 }).tag()),
    ];
    for (call, order, tag) in lacking {
        let older = OlderWorker::lacking(tag, &server);
        let ended = world.bare(&older.address, &format!("{order} check {order} check")).end();
        assert_eq!(ended.out, "ok\nerror 801\nok\nerror 801\nok\n");
        assert_eq!(ended.err, complaint(call, &older));
    }
}

#[test]
fn a_program_that_is_traced_runs_on_a_worker_that_cannot_time_it() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let older = OlderWorker::lacking(Request::from(SyncClock { arrival_ns: 0 }).tag(), &server);
    let ended = world.run(&format!("--server {} --trace t.json", older.address), "check").end();
    assert_eq!(ended.out, "ok\nok\n");
    assert_has(
        &ended.err,
        &[&complaint("SyncClock", &older), "has 0 kernels, copies and memsets, and lacks 2 records"],
    );
}

#[test]
fn a_program_hears_of_a_queued_call_or_a_fence_that_its_worker_lacks_at_its_next_wait() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2");
    let download = Download { from: Side::linear(MemoryRef::Device(0)), extent: [0; 3] };
    let lacking = [
        ("cuEventCreate", "events=1", Tag(Opcode::cuEventCreate as u16)),
        ("Download", "check", Request::from(download).tag()),
    ];
    for (call, order, tag) in lacking {
        let older = OlderWorker::lacking(tag, &server);
        let mut program = world.bare(&older.address, &format!("{order} hold=1 use=1 hold=1"));
        let ended = program.env("OUTBOARD_GPUS", "2").end();
        assert_eq!(ended.out, "ok\nerror 801\nerror 801\nok\nok\n");
        assert_eq!(ended.err, complaint(call, &older));
    }
}
