//! `serve`, `stop`, `drain`, `gpus`, `lib` and `demo`.

mod caches;
mod log;

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use crate::world::*;

#[test]
fn a_program_computes_over_both_links_and_ps_shows_it() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    for (address, tenant, link) in
        [(server.unix.clone(), "local", "shared-memory"), (server.token("ada"), "ada", "tls")]
    {
        let mut client = world.client(&format!("--server {address}"));
        assert_eq!([client.ask("check"), client.ask("hold=64")], ["ok", "ok"]);
        eventually("the memory is reported", || {
            server.sessions()[0]["gpus"][0]["used_bytes"].as_u64() >= Some(64 << 20)
        });
        let session = &server.sessions()[0];
        assert_eq!([&session["tenant"], &session["link"]], [tenant, link]);
        assert!(session["state"] == "running" || session["state"] == "idle");
        assert_eq!(
            (&session["process"]["pid"], &session["process"]["command"]),
            (&client.pid().into(), &puppet().into())
        );
        assert_has(&server.outboard("ps").ok(), &["SESSION", session["id"].as_str().unwrap(), tenant, "MiB", puppet()]);
        let ended = client.finish();
        assert_eq!((ended.status.code(), ended.err.as_str()), (Some(0), ""));
        eventually("the session ends", || server.sessions().is_empty());
    }
}

#[test]
fn gpus_describes_each_gpu() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2 --gpu-memory 1.5gb --simulate-arch sm_86");
    let gpus = server.gpus();
    assert_eq!(gpus.len(), 2);
    for (index, gpu) in gpus.iter().enumerate() {
        let number = |field: &str| gpu[field].as_u64().unwrap();
        assert_eq!([&gpu["name"], &gpu["compute_capability"]], ["Simulated GPU", "8.6"]);
        assert_eq!(
            ["index", "memory_bytes", "free_bytes", "sessions"].map(number),
            [index as u64, 3 << 29, 3 << 29, 0]
        );
        assert_eq!(["largest_block", "suggested_block"].map(number), [1024, 256]);
        assert_eq!(number("threads"), number("multiprocessors") * number("threads_per_multiprocessor"));
        assert_eq!(number("blocks"), number("multiprocessors") * number("blocks_per_multiprocessor"));
        assert!(number("blocks") > 0 && gpu["round_trip_ms"].as_f64() > Some(0.0) && gpu["simulated"] == true);
    }
    let table = server.outboard("gpus").ok();
    assert_eq!(table.lines().count(), 3);
    assert_has(&table, &["Simulated GPU", "8.6", "1.5 GiB", "256 (1024)"]);
    assert_eq!(
        uuids_seen(&world.run(&format!("--server {} --gpus all", server.unix), "ids").ok()),
        uuids_listed(&gpus)
    );
}

#[test]
fn a_detached_server_is_ready_on_return_is_found_by_default_and_stops() {
    struct Stopper<'a>(&'a World);
    impl Drop for Stopper<'_> {
        fn drop(&mut self) {
            self.0.outboard("stop").end();
        }
    }
    let world = World::new();
    let _stopper = Stopper(&world);
    let banner = world.outboard("serve --detach --simulate 1 --listen 127.0.0.1:0").ok();
    let record: serde_json::Value =
        serde_json::from_slice(&fs::read(world.path(".local/state/outboard/server.json")).unwrap()).unwrap();
    let (pid, listen) = (record["pid"].as_u64().unwrap() as u32, record["listen"].as_str().unwrap());
    assert_has(&banner, &[&format!("Listening on {listen}\n"), &format!("process {pid},")]);
    TcpStream::connect(listen).unwrap();
    assert_eq!(world.run("", "check").ok(), "ok\nok\n");
    assert_has(
        &fs::read_to_string(world.path(".local/state/outboard/server.log")).unwrap(),
        &["Z server ", "opened by local"],
    );
    assert_has(
        &world.outboard("serve --detach --simulate 1 --listen 127.0.0.1:0").error(),
        &["already running", "outboard stop"],
    );
    world.outboard("stop").ok();
    eventually("the server is gone", || !is_running(pid));
    assert_has(&world.outboard("gpus").error(), &["pool is empty", "outboard join"]);
}

#[test]
fn addresses_outlive_a_killed_server_and_its_workers_wait_only_so_long() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --max-outage 1s");
    let (address, uuids) = (server.token("ada"), uuids_listed(&server.gpus()));
    let mut client = world.client(&format!("--server {}", server.unix));
    eventually("there is a spare too", || children_of(server.process.pid()).len() == 2);
    let workers = children_of(server.process.pid());
    signal(server.process.pid(), Signal::KILL);
    eventually("the workers are gone", || !workers.iter().any(|&pid| is_running(pid)));
    assert!(client.ask("check").starts_with("error "));
    assert_has(&client.errors(), &[&server.unix]);
    assert_eq!(client.errors().lines().count(), 1);

    // With no --listen it takes the port of last time, on loopback.
    let endpoint = server.endpoint.clone();
    drop(server);
    let again = world.started("s", &mut world.outboard("serve --simulate 1"));
    assert_eq!(again.endpoint, endpoint);
    assert_eq!(uuids_seen(&world.run(&format!("--server {address}"), "ids").ok()), uuids);
}

#[test]
fn a_signal_stops_the_server_cleanly() {
    let world = World::new();
    for how in [Signal::TERM, Signal::INT, Signal::HUP] {
        let server = world.serve("s", "--simulate 1");
        let client = world.client(&format!("--server {}", server.unix));
        let worker = server.worker_of(&client);
        signal(server.process.pid(), how);
        assert!(server.process.wait().status.success());
        assert!(!is_running(worker) && !Path::new(&world.path("s/outboard.sock")).exists());
    }
}

#[test]
fn a_session_takes_the_spare_and_a_dead_spare_is_replaced() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let workers = || children_of(server.process.pid());
    eventually("there is a spare", || workers().len() == 1);
    let spare = workers()[0];
    let client = world.client(&format!("--server {}", server.unix));
    assert_eq!(server.worker_of(&client), spare);
    eventually("there is another", || workers().len() == 2);
    let next = workers().into_iter().find(|&pid| pid != spare).unwrap();
    signal(next, Signal::KILL);
    eventually("it is dead", || !is_running(next));
    assert_eq!(world.run(&format!("--server {}", server.unix), "check").ok(), "ok\nok\n");
}

#[test]
fn each_large_gpu_has_a_spare_with_a_context_for_the_sessions_that_take_it_alone() {
    let world = World::new();
    let mut command = world.outboard("serve --listen 127.0.0.1:0 --simulate 2 --gpu-memory 16G");
    let server = world.started("s", command.env("OUTBOARD_LOG", "debug"));
    let workers = || children_of(server.process.pid());
    eventually("there are three spares", || workers().len() == 3);
    let spares = workers();
    let mut clients = Vec::new();
    for gpu_count in [1, 1, 2] {
        let mut client = world.client(&format!("--server {} --gpus {gpu_count}", server.unix));
        assert_eq!(client.ask("check"), "ok");
        let gpu = &crate::sharing::session(&server, &client)["gpus"][0]["index"];
        let context = if gpu_count == 1 { format!(" with a context on GPU {gpu}") } else { String::new() };
        let worker = server.worker_of(&client);
        assert!(spares.contains(&worker), "{context}");
        assert_has(&server.process.errors(), &[&format!("started worker {worker}{context}\n")]);
        clients.push(client);
    }
    eventually("all three are replaced", || workers().len() == 6);
}

#[test]
fn addresses_name_what_is_advertised_even_with_no_server_running() {
    let world = World::new();
    let early = world.outboard("token create early --state-dir s --advertise gpu.invalid:9").ok();
    assert_has(&early, &["@gpu.invalid:9/"]);
    let guessed = world.outboard("token create guessed --state-dir s").end();
    assert_has(&(guessed.out + &guessed.err), &["@127.0.0.1:7462/", "--advertise"]);

    let server = world.serve("s", "--simulate 1 --advertise localhost");
    let named = server.endpoint.replace("127.0.0.1", "localhost");
    assert_has(&server.token("ada"), &[&format!("@{named}/")]);
    assert_eq!(world.run(&format!("--server {}", early.replace("gpu.invalid:9", &named)), "check").ok(), "ok\nok\n");
}

#[test]
fn a_server_listens_on_ipv6() {
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    }
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --listen [::1]:0");
    let address = server.token("ada");
    assert_has(&address, &["@[::1]:"]);
    assert_eq!(world.run(&format!("--server {address}"), "check").ok(), "ok\nok\n");
}

#[test]
fn draining_lets_programs_finish_and_takes_no_new_ones() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let options = format!("--server {}", server.token("ada"));
    let mut client = world.client(&options);
    let mut waiter = server.outboard("drain --wait").start();
    assert_has(&waiter.line(), &["draining, with 1 session left"]);
    assert_has(&world.run(&options, "check").error(), &["draining"]);
    let chosen_before = format!("{}#0", server.unix);
    assert_has(&world.bare(&server.unix, "check").env("OUTBOARD_DEVICES", chosen_before).error(), &["draining"]);
    assert_eq!(client.ask("check"), "ok");
    assert!(!waiter.has_ended());
    client.finish();
    assert_has(&waiter.wait().out, &["is idle"]);
    server.outboard("drain --cancel").ok();
    assert_eq!(world.run(&options, "check").ok(), "ok\nok\n");
}

#[test]
fn lib_writes_libraries_that_work_without_run_and_spares_a_real_driver() {
    let world = World::new();
    let server = world.serve("s", "--simulate 3");
    assert_has(&world.outboard("lib lib").ok(), &["lib/libcuda.so.1\n"]);
    world.outboard("lib lib").ok();
    assert_eq!(fs::read_link(world.path("lib/libcuda.so")).unwrap(), Path::new("libcuda.so.1"));
    let address = server.token("ada");
    assert_eq!(uuids_seen(&world.bare(&address, "ids").ok()).len(), 1);
    assert_eq!(uuids_seen(&world.bare(&address, "ids").env("OUTBOARD_GPUS", "all").ok()), uuids_listed(&server.gpus()));
    assert_has(&world.bare("", "check").error(), &["outboard join", "OUTBOARD_SERVER"]);
    world.outboard(&format!("join {address}")).ok();
    assert_eq!(world.bare("", "check").ok(), "ok\nok\n");

    fs::create_dir(world.path("system")).unwrap();
    fs::write(world.path("system/libcuda.so.1"), "a driver").unwrap();
    assert_has(&world.outboard("lib system").error(), &["not Outboard's"]);
    assert_eq!(fs::read_to_string(world.path("system/libcuda.so.1")).unwrap(), "a driver");
}

/// A command for which there is no driver, even on a machine that has one.
fn without_driver(world: &World, arguments: &str) -> std::process::Command {
    fs::create_dir_all(world.path("broken")).unwrap();
    fs::write(world.path("broken/libcuda.so.1"), "").unwrap();
    let mut command = world.outboard(arguments);
    command.env("LD_LIBRARY_PATH", world.path("broken"));
    command
}

#[test]
fn with_no_driver_serve_and_run_name_the_simulator() {
    let world = World::new();
    for arguments in ["serve --listen 127.0.0.1:0", "serve --detach --listen 127.0.0.1:0", "run -- true"] {
        assert_has(&without_driver(&world, arguments).error(), &["no usable GPU", "--simulate"]);
    }
    assert_eq!(fs::read_dir(world.path("tmp")).unwrap().count(), 0);
}

#[test]
fn a_worker_is_not_given_our_own_library_or_a_clients_settings() {
    let world = World::new();
    world.outboard("lib lib").ok();
    let mut command = world.outboard("serve --simulate 2 --listen 127.0.0.1:0 --sandbox off");
    command.env("LD_LIBRARY_PATH", format!("{}:/other", world.path("lib"))).env("CUDA_VISIBLE_DEVICES", "1");
    let server =
        world.started("s", command.env("OUTBOARD_SERVER", "outboard://secret").env("CUDA_LAUNCH_BLOCKING", "1"));
    assert_eq!(server.gpus().len(), 2);
    let client = world.client(&format!("--server {}", server.unix));
    let environment = fs::read_to_string(format!("/proc/{}/environ", server.worker_of(&client))).unwrap();
    assert_has(&environment, &["LD_LIBRARY_PATH=/other\0"]);
    assert!(!environment.contains("secret") && !environment.contains("CUDA_"), "{environment}");
}

#[test]
fn the_demo_checks_its_result_and_says_that_it_is_simulated() {
    let world = World::new();
    for mut command in [without_driver(&world, "demo"), world.outboard("demo --simulate")] {
        let Ended { status, out, err } = command.end();
        assert!(status.success() && err.is_empty(), "{out}{err}");
        assert_has(&out, &["on the simulator", "####", "\"Simulated GPU\": all 1512 points match", "round trips"]);
    }
    assert_eq!(fs::read_dir(world.path("tmp")).unwrap().count(), 0);
}
