//! What a tenant may take of a server beside its grant of GPU memory, and the audit of that grant through NVML.

use std::fs;
use std::process::Command;

use outboard_protocol::control::Open;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::bad_input::Raw;
use crate::sandbox::on_mock_driver;
use crate::world::*;

const OUT_OF_MEMORY: &str = "error 2";

#[test]
fn host_memory_past_a_tenants_limit_is_refused_with_the_limit() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --max-host-memory 100M");
    let here = format!("--server {}", server.unix);
    let (mut first, mut second) = (world.client(&here), world.client_managing_on_host(&here));
    assert_eq!(
        [first.ask("pin=60"), second.ask("pin=60"), second.ask("managed=60")],
        ["ok", OUT_OF_MEMORY, OUT_OF_MEMORY]
    );
    assert_has(&second.errors(), &["local would pass the limit of 100 MiB", "--max-host-memory"]);
    assert_eq!(second.errors().lines().count(), 1);
    assert_eq!([first.ask("unpin"), second.ask("managed=60"), second.ask("check")], ["ok"; 3]);

    // Another tenant has a limit of its own. Across a network a mirror counts twice, and other pinned memory not at
    // all.
    let mut ada = world.run(&format!("--server {}", server.token("ada")), "managed=51 managed=50 pin=200 check");
    let ada = ada.env("OUTBOARD_MANAGED_MEMORY", "host").end();
    assert_eq!(ada.out, format!("ok\n{OUT_OF_MEMORY}\nok\nok\nok\n"));
    assert_has(&ada.err, &["ada would pass the limit of 100 MiB"]);
    second.finish();
    assert_eq!(world.run(&here, "pin=100").ok(), "ok\nok\n");
}

#[test]
fn all_tenants_pinned_and_swapped_memory_keeps_to_one_budget() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 128M --total-host-memory 400M");
    let mut local = world.client(&format!("--server {}", server.unix));
    let mut ada = world.client_managing_on_host(&format!("--server {}", server.token("ada")));
    assert_eq!([local.ask("pin=340"), ada.ask("managed=40"), ada.ask("check")], ["ok", OUT_OF_MEMORY, "ok"]);
    assert_has(&ada.errors(), &["all programs together", "--total-host-memory"]);

    // Taking turns needs at least 72 MiB of swap for each of the two.
    assert_eq!([local.ask("hold=100"), ada.ask("hold=100")], ["ok", OUT_OF_MEMORY]);
    assert_eq!([local.ask("unpin"), ada.ask("hold=100")], ["ok", "ok"]);
    assert_eq!([local.ask("pin=340"), local.ask("pin=80"), local.ask("check")], [OUT_OF_MEMORY, "ok", "ok"]);
}

#[test]
fn handles_past_the_limit_are_refused_with_the_limit() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --max-handles 200");
    let options = format!("--server {}", server.token("ada"));
    for (orders, answers) in
        [("graphs=190 graphs=20 check", "ok\nerror 2\nok\n"), ("events=190 events=20", "ok\nerror 2\n")]
    {
        let ended = world.run(&options, orders).end();
        assert_eq!(ended.out, format!("ok\n{answers}"));
        assert_has(ended.err.lines().next().unwrap(), &["limit of 200 handles", "--max-handles"]);
    }
}

#[test]
fn control_connections_past_a_tenants_limit_are_refused_with_the_limit() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let ada = format!("gpus --server {}", server.token("ada"));
    let mut held = Vec::from_iter((0..1024).map(|_| Raw::greeted(&server.unix)));
    let listing = format!("gpus --server {}", server.unix);
    assert_has(&world.outboard(&listing).error(), &["limit of 1024 control connections"]);
    assert_has(&world.outboard(&ada).ok(), &["Simulated GPU"]);
    held.pop();
    eventually("there is room again", || world.outboard(&listing).end().status.success());
}

#[test]
fn a_large_heap_or_stack_counts_against_the_limit_and_is_refused_past_it() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut client = world.client(&format!("--server {}", server.token("ada --memory 1G")));
    // The first 512 MiB are free. The simulated GPU runs 32,768 threads at once.
    for (order, answer) in [
        ("heap=2000", OUT_OF_MEMORY),
        ("stack=64", OUT_OF_MEMORY),
        ("heap=1024", "ok"),
        ("memory", "512 1024 ok"),
        ("hold=600", OUT_OF_MEMORY),
        ("heap=8", "ok"),
        ("hold=600", "ok"),
        ("stack=16", "ok"),
        ("check", "ok"),
        ("deep", OUT_OF_MEMORY),
    ] {
        assert_eq!(client.ask(order), answer, "{order}");
    }
    assert_eq!(world.run(&format!("--server {}", server.unix), "deep check").ok(), "ok\nok\nok\n");
}

#[test]
fn a_worker_is_ended_when_nvml_shows_more_than_it_could_be_granted_and_not_before() {
    let world = World::new();
    let server = world.started("s", &mut on_mock_driver(&world, &[], "--swap 0"));
    assert_has(&server.process.errors(), &["is audited on GPUs [0]"]);
    let address = server.token("ada --memory 2G");
    let mut connection = outboard_pool::Connection::open(&address.parse().unwrap()).unwrap();
    let open = Open { gpus: vec![0], keep_seconds: Some(600), ..Open::default() };
    connection.ask_within(&open, PATIENCE, &mut Vec::new()).unwrap();
    let worker = server.sessions()[0]["worker_pid"].as_u64().unwrap();
    let hold = |mib: u64| {
        fs::write(world.path("next"), format!("{worker} {}\n", mib << 20)).unwrap();
        fs::rename(world.path("next"), world.path("holders")).unwrap();
    };
    let free_mib = || {
        world.outboard(&format!("gpus --json --server {address}")).json()["gpus"][0]["free_bytes"].as_u64().unwrap()
            >> 20
    };
    // A context and the margin are free. What lies beyond them counts against the limit while it is held.
    for (beyond_mib, left_mib) in [(1024, 1024), (2048, 0), (0, 2048)] {
        hold(600 + 2048 + beyond_mib);
        eventually("the audit has counted it", || free_mib() == left_mib);
        assert_eq!(server.sessions().len(), 1);
    }
    hold(600 + 2048 + 2049);
    eventually("the worker is ended", || server.process.errors().contains("ended: its worker held 4.6 GiB of GPU 0"));
    assert!(!is_running(worker as u32));
}

#[test]
fn where_nvml_names_processes_otherwise_the_log_says_that_there_is_no_audit() {
    let world = World::new();
    let log = |mut command: Command| world.started("s", &mut command).process.errors();
    let shifted = log(on_mock_driver(&world, &["-DPID_SHIFT=1"], ""));
    assert_has(&shifted, &["GPU 0 is not audited", "process ids", "--pid host"]);
    assert!(!shifted.contains("is audited"));
    let silent = log(on_mock_driver(&world, &["-DnvmlDeviceGetComputeRunningProcesses_v3=absent"], ""));
    assert_has(&silent, &["GPU 0 is not audited", "does not tell"]);
}
