//! `run --trace`. `sharer.c` and `puppet.c` explain the orders.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::Value;

use crate::parking::id_of;
use crate::sharing::{CARD, obey, start};
use crate::world::*;

/// The spans of a trace, whose other events name tracks and draw arrows.
struct Trace {
    spans: Vec<Value>,
    all: Value,
}

/// A span's start and end, in nanoseconds.
fn times(span: &Value) -> (u64, u64) {
    let [start, length] = ["ts", "dur"].map(|field| (span[field].as_f64().unwrap() * 1e3).round() as u64);
    (start, start + length)
}

impl Trace {
    fn read(world: &World, name: &str) -> Trace {
        let all: Value = serde_json::from_slice(&fs::read(world.path(name)).unwrap()).unwrap();
        let spans = all["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").cloned().collect();
        let trace = Trace { spans, all };
        trace.check_order();
        trace
    }

    fn work(&self) -> impl Iterator<Item = &Value> {
        self.spans.iter().filter(|span| ["kernel", "copy", "memset", "graph"].contains(&span["cat"].as_str().unwrap()))
    }

    fn work_counts(&self) -> Vec<(&str, usize)> {
        let mut counts = BTreeMap::new();
        self.work().for_each(|span| *counts.entry(span["name"].as_str().unwrap()).or_default() += 1);
        counts.into_iter().collect()
    }

    fn named(&self, name: &str) -> Vec<&Value> {
        self.spans.iter().filter(|span| span["name"] == name).collect()
    }

    /// Checks that all work has a call of its own, starts after that call, and follows the earlier work of its stream.
    fn check_order(&self) {
        let key = |span: &Value| (span["pid"].as_u64(), span["args"]["correlation"].as_u64());
        let calls = BTreeMap::from_iter(self.spans.iter().filter(|span| span["cat"] == "call").map(|it| (key(it), it)));
        let mut stream_ends = BTreeMap::new();
        let mut seen = BTreeSet::new();
        for span in self.work() {
            let (start, end) = times(span);
            assert!(seen.insert(key(span)) && times(calls[&key(span)]).0 <= start, "{span}");
            assert!(
                stream_ends.insert((span["pid"].as_u64(), span["tid"].as_u64()), end).unwrap_or(0) <= start,
                "{span}"
            );
        }
    }
}

#[test]
fn a_trace_has_every_kernel_copy_and_memset_of_its_own_program_on_both_links() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let mut neighbour = start(&world, &server.token("ben"), "plain=1");
    neighbour.say("busy");
    for address in [server.unix.clone(), server.token("ada")] {
        let orders = "plain=2 work=3 burst=2000 handshake=1 begin end work=4 verify";
        let ended = start(&world, &format!("{address} --trace t.json"), orders).finish();
        assert_eq!(
            ended.err,
            "outboard: the trace in t.json has 2014 kernels, copies and memsets; open it in Perfetto\n"
        );
        let trace = Trace::read(&world, "t.json");
        let download = "copy from the device to pageable memory";
        let expected = [("CUDA graph", 4), ("await", 1), ("bump", 2004), (download, 2), ("memset of the device", 3)];
        assert_eq!(trace.work_counts(), expected);
        assert_eq!(trace.named(download)[0]["args"]["bytes"], 1 << 20);
        assert_eq!(trace.named("bump")[0]["args"]["block"], serde_json::json!([1, 1, 1]));
        // The one kernel spins until another in a second stream has run, which is launched after a pause.
        let spinning = trace.named("await")[0];
        let releasing = trace.named("cuLaunchKernel").pop().unwrap();
        assert!(times(spinning).0 < times(releasing).0, "{spinning} {releasing}");
        assert_eq!(trace.named("bump").last().unwrap()["args"]["correlation"], releasing["args"]["correlation"]);
        assert_ne!(trace.named("bump").last().unwrap()["tid"], spinning["tid"]);
        assert!(trace.named("round trip").len() >= trace.named("cuStreamSynchronize").len());
        assert_eq!(trace.named("cuStreamSynchronize").len(), 9);
        assert_eq!(trace.all["otherData"]["dropped_records"], 0);
    }
}

#[test]
fn a_trace_shows_turns_swaps_parking_and_moves_and_loses_no_kernel_to_them() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2 --gpu-memory 64M --max-turn 1s --no-rebalance");
    let mut traced = start(&world, &format!("{} --trace t.json", server.token("ada")), "plain=40");
    let session = server.sessions().remove(0);
    let id = session["id"].as_str().unwrap();
    let other_gpu = 1 - session["gpus"][0]["index"].as_u64().unwrap();
    let mut other = start(&world, &server.unix, "plain=40");
    server.outboard(&format!("move {} --gpu {}", id_of(&server, &other), 1 - other_gpu)).ok();
    obey(&mut other, "work=1");
    for _ in 0..2 {
        obey(&mut traced, "work=1");
        obey(&mut other, "work=1");
    }

    server.outboard(&format!("park {id}")).ok();
    traced.say("burst=5000");
    server.outboard(&format!("move {id} --gpu {other_gpu}")).ok();
    assert_eq!(traced.line(), "ok");
    obey(&mut traced, "work=1");
    traced.finish();
    let trace = Trace::read(&world, "t.json");
    assert_eq!(trace.work_counts(), [("bump", 5003), ("memset of the device", 40)]);
    assert_eq!(["parked", "moved"].map(|name| trace.named(name).len()), [1, 1]);
    for name in ["waiting for a turn", "swapping out", "swapping in"] {
        assert!(!trace.named(name).is_empty(), "{name}");
    }
}

#[test]
fn a_trace_covers_all_processes_even_those_that_run_no_exit_handlers() {
    let world = World::new();
    let script = format!("{0} check _exit; {0} check; exit 7", puppet());
    let ended = world.outboard("run --simulate 1 --trace t.json -- sh -c").arg(script).end();
    assert_eq!(ended.status.code(), Some(7));
    let trace = Trace::read(&world, "t.json");
    let expected = [("copy from pageable memory to the device", 2), ("copy from the device to pageable memory", 2)];
    assert_eq!(trace.work_counts(), expected);
    assert_eq!(BTreeSet::from_iter(trace.work().map(|span| span["pid"].as_u64())).len(), 2);
}

#[test]
fn each_rank_of_an_mpi_job_writes_a_file_of_its_own() {
    let world = World::new();
    let rank = [("OMPI_COMM_WORLD_RANK", "3"), ("OMPI_COMM_WORLD_SIZE", "4")];
    world.run("--simulate 1 --trace t.json", "check").envs(rank).ok();
    assert_eq!(Trace::read(&world, "t.3.json").work().count(), 2);
}

#[test]
fn work_that_never_ends_is_counted_as_dropped() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let ended = start(&world, &format!("{} --trace t.json", server.unix), "plain=1 endless").finish();
    assert_has(&ended.err, &["has 1 kernels, copies and memsets, and lacks 1 records that were dropped"]);
    assert_eq!(Trace::read(&world, "t.json").all["otherData"]["dropped_records"], 1);
}

#[test]
fn a_trace_that_cannot_be_written_is_refused_at_once_and_an_old_one_outlives_a_failed_start() {
    let world = World::new();
    assert_has(
        &world.run("--simulate 1 --trace missing/t.json", "check").error(),
        &["cannot write the trace to missing/t.json"],
    );
    fs::write(world.path("t.json"), "old").unwrap();
    assert_has(&world.outboard("run --simulate 1 --trace t.json -- ./absent").error(), &["cannot run ./absent"]);
    assert_eq!(fs::read_to_string(world.path("t.json")).unwrap(), "old");
}
