//! Chosen calls that our own client would not make, on the real worker.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_abi::table::Opcode;
use outboard_protocol::calls::*;
use zerocopy::IntoBytes;

use crate::calls::{CREATE_CONTEXT, EVENT, STREAM, Session, call, driver, piece};
use crate::world::*;

const OK: Option<CUresult> = Some(CUDA_SUCCESS);

/// A session whose stream stands at a host function that the client has not run.
fn held(address: &str) -> Session {
    let mut session = Session::open(address);
    session.set_up();
    assert_eq!(session.make(Some(STREAM), HostFunction { callback: CallbackId(1) }, &[]), OK);
    session
}

/// Leaves calls behind that take the worker so many seconds, as it waits one for each event that is not reached.
fn leave_with_work(mut session: Session, seconds: usize) {
    assert_eq!(session.make(Some(STREAM), RecordEvent { event: EVENT, flags: 0, is_fence: false }, &[]), OK);
    for _ in 0..seconds {
        session.send(&call(None, ElapsedTime { start: EVENT, end: EVENT }, &[]));
    }
    session.link.handle.close(PATIENCE);
}

#[test]
fn a_worker_that_takes_memory_without_asking_is_charged_and_past_its_limit_ended() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 2G");
    let mut honest = world.client(&format!("--server {}", server.token("ben --memory 512M")));
    assert_eq!(honest.ask("hold=500"), "ok");
    let address = server.token("ada --memory 512M");
    let mut session = Session::open(&address);
    session.set_up();
    let mut take_256_mib = |number| {
        let (format, side) = (CU_AD_FORMAT_UNSIGNED_INT8, 16 << 10);
        let shape =
            CUDA_ARRAY3D_DESCRIPTOR { Width: side, Height: side, Depth: 0, Format: format, NumChannels: 1, Flags: 0 };
        let shape = flat::CUDA_ARRAY3D_DESCRIPTOR::from(&shape);
        let arguments = [ArrayId::new(0, number).bits().as_bytes(), shape.as_bytes()].concat();
        assert_eq!(session.make(None, driver(Opcode::cuArray3DCreate_v2), &arguments), OK);
    };
    take_256_mib(100);
    let listing = format!("gpus --json --server {address}");
    eventually("it is charged", || world.outboard(&listing).json()["gpus"][0]["free_bytes"].as_u64() < Some(320 << 20));
    take_256_mib(101);
    take_256_mib(102);
    eventually("it is ended", || server.process.errors().contains("ended: its worker held 772 MiB of GPU 0"));
    eventually("its memory is back", || world.outboard(&listing).json()["gpus"][0]["free_bytes"] == 512 << 20);
    assert_eq!((honest.ask("check").as_str(), server.sessions().len()), ("ok", 1));
}

#[test]
fn a_context_is_destroyed_only_after_its_host_function_and_the_worker_listens_meanwhile() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut session = held(&server.unix);
    session.send(&call(None, DestroyContext, &[]));
    eventually("the host function is let go", || session.make(None, HostNodeDone { run: HostNodeRun(1) }, &[]) == OK);
    assert_eq!(session.make(None, CREATE_CONTEXT, &[]), OK);

    let mut deserter = held(&server.unix);
    deserter.send(&call(None, DestroyContext, &[]));
    deserter.link.handle.close(PATIENCE);
    eventually("its session ends", || server.sessions().len() == 1);
    assert!(!server.process.errors().contains("still in a call"));
}

#[test]
fn a_worker_that_is_stuck_in_a_call_leaves_after_its_client() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    leave_with_work(held(&server.unix), 1000);
    eventually("the session ends", || server.sessions().is_empty());
    assert_has(&server.process.errors(), &["still in a call 10 s after its client"]);
    assert_eq!(server.gpus()[0]["used_bytes"], 0);
}

#[test]
fn an_allocation_waits_for_the_memory_of_a_worker_whose_client_has_gone() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 1G --swap 0");
    let mut next = world.client(&format!("--server {}", server.unix));
    let mut session = held(&server.unix);
    let most = AskCredit { device: 0, need_bytes: 700 << 20, want_bytes: 0 };
    assert_eq!((session.make(None, most, &[]), next.ask("hold=700").as_str()), (OK, "error 2"));
    leave_with_work(session, 7);
    eventually("the server knows that the client has gone", || server.gpus()[0]["sessions"] == 1);
    assert_eq!(server.sessions().len(), 2);
    assert_eq!([next.ask("hold=700"), next.ask("check")], ["ok", "ok"]);
}

#[test]
fn a_call_past_the_limit_on_size_ends_its_session_with_the_limit() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut session = Session::open(&server.unix);
    session.send(&piece(Piece::Compressed { len_bytes: u32::MAX, keep_in_cache: false }, &[]));
    assert_eq!(session.reply(PATIENCE), None);
    eventually("the server says why", || server.process.errors().contains("longer than the limit of 2 GiB"));
}

#[test]
fn calls_that_wait_past_their_limit_end_the_session_with_the_limit() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut session = Session::open(&server.unix);
    // A piece that is named by its hash costs the sender nothing, and its call waits until it is supplied.
    let lacking = piece(Piece::FromCache { len_bytes: 1 << 20, hash: [0; 32] }, &[]);
    for _ in 0..16 {
        assert_eq!(server.sessions().len(), 1);
        for _ in 0..256 {
            session.send(&lacking);
        }
        session.send(&call(None, GetCapturePoint, &[]));
    }
    assert_eq!(session.reply(PATIENCE), None);
    eventually("the server says why", || server.process.errors().contains("the limit of 4 GiB of calls are waiting"));
}

#[test]
fn memory_that_is_created_on_the_host_counts_against_that_limit() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --max-host-memory 100M");
    let mut session = Session::open(&server.unix);
    session.set_up();
    let location_type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    let properties =
        MemoryProperties { location_type, location_id: 0, handle_types: 0, compression: 0, rdma: 0, usage: 0 };
    let [first, second] = [100, 101].map(|number| MemoryId::new(0, number));
    let create = |id| Request::from(CreateMemory { id, len_bytes: 60 << 20, properties });
    let calls = [create(first), create(second), ReleaseMemory { id: first }.into(), create(second)];
    assert_eq!(calls.map(|it| session.make(None, it, &[])), [OK, Some(CUDA_ERROR_OUT_OF_MEMORY), OK, OK]);
}
