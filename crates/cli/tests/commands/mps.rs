//! `token --mps`, with `mock_mps.c` in place of NVIDIA's programs.

use std::fs;
use std::process::Command;

use crate::sharing::{CARD, obey, start, take_turns};
use crate::world::*;

/// Builds the mock with these definitions.
fn install_mock(world: &World, definitions: &[&str]) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/commands/mock_mps.c");
    fs::create_dir_all(world.path("bin")).unwrap();
    fs::write(world.path("secret"), "").unwrap();
    let secret = format!("-DSECRET={:?}", world.path("secret"));
    world.command("cc").args([source, &secret, "-o", "bin/nvidia-cuda-mps-control"]).args(definitions).ok();
    fs::copy(world.path("bin/nvidia-cuda-mps-control"), world.path("bin/nvidia-cuda-mps-server")).unwrap();
}

fn with_own_path(world: &World, mut command: Command) -> Command {
    command.env("PATH", world.path("bin"));
    command
}

fn serve(world: &World) -> Server<'_> {
    world.started("s", &mut with_own_path(world, world.outboard(&format!("serve --listen 127.0.0.1:0 {CARD}"))))
}

fn mps_token(world: &World, server: &Server, name_and_options: &str) -> String {
    let command = server.outboard(&format!("token create {name_and_options} --mps on"));
    with_own_path(world, command).ok().trim().into()
}

/// Returns the output of each daemon that has a folder.
fn logs(world: &World) -> Vec<String> {
    let folders = fs::read_dir(world.path("tmp")).unwrap().flatten();
    folders.filter_map(|folder| fs::read_to_string(folder.path().join("output")).ok()).collect()
}

/// Returns the output of the daemon to which a worker has connected.
fn log_with(world: &World, worker: u32) -> Option<String> {
    logs(world).into_iter().find(|log| log.contains(&format!("client {worker}\n")))
}

fn daemon_of(world: &World, worker: u32) -> u32 {
    eventually("the daemon has heard of the worker", || log_with(world, worker).is_some());
    log_with(world, worker).unwrap().split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn each_tenant_has_one_confined_mps_for_as_long_as_it_has_programs() {
    let world = World::new();
    install_mock(&world, &[]);
    let server = serve(&world);
    let [ada, ben] = ["ada", "ben"].map(|name| mps_token(&world, &server, name));
    assert!(logs(&world).is_empty());
    let [first, second, of_ben, of_cleo] =
        [&ada, &ada, &ben, &server.token("cleo")].map(|it| start(&world, it, "plain=4"));
    let workers = [&first, &second, &of_ben, &of_cleo].map(|client| server.worker_of(client));
    let [daemon, same, other] = [0, 1, 2].map(|index| daemon_of(&world, workers[index]));
    assert!(daemon == same && daemon != other && log_with(&world, workers[3]).is_none());
    assert_eq!(status_of(workers[0], "Seccomp"), "2");
    assert_eq!(
        ["Uid", "NoNewPrivs"].map(|it| status_of(daemon, it)),
        ["Uid", "NoNewPrivs"].map(|it| status_of(workers[0], it))
    );
    if !server.process.errors().contains("no Landlock") {
        assert_has(&log_with(&world, workers[0]).unwrap(), &["secret refused"]);
    }

    // The next server finds the same MPS, also to stop the work of a session that it ends.
    server.outboard("restart").ok();
    let mut third = start(&world, &ada, "plain=4");
    assert_eq!(daemon_of(&world, server.worker_of(&third)), daemon);
    let id = crate::sharing::session(&server, &first)["id"].as_str().unwrap().to_owned();
    server.outboard(&format!("kill {id}")).ok();
    second.finish();
    for worker in &workers[..2] {
        eventually("the worker has gone", || !is_running(*worker));
        assert_has(&log_with(&world, *worker).unwrap(), &[&format!("terminate_client {daemon} {worker}\n")]);
    }
    obey(&mut third, "work=1 verify");
    third.finish();
    eventually("the daemon ends with the last program", || !is_running(daemon) && logs(&world).len() == 1);

    let again = start(&world, &ada, "plain=4 work=1 verify");
    assert_ne!(daemon_of(&world, server.worker_of(&again)), daemon);
    server.outboard("stop").ok();
    eventually("nothing is left", || !is_running(other) && logs(&world).is_empty());
}

#[test]
fn limits_and_swapping_hold_under_mps_and_a_daemon_that_has_died_is_replaced() {
    let world = World::new();
    install_mock(&world, &[]);
    let server = serve(&world);
    let [ada, ben] = ["ada --memory 48M", "ben"].map(|it| mps_token(&world, &server, it));
    let mut clients = [&ada, &ben].map(|address| start(&world, address, "plain=40"));
    take_turns(&server, &mut clients);
    let daemon = daemon_of(&world, server.worker_of(&clients[0]));
    signal(daemon, Signal::KILL);
    eventually("the daemon has died", || !is_running(daemon));
    let mut next = start(&world, &ada, "");
    assert_ne!(daemon_of(&world, server.worker_of(&next)), daemon);
    assert_eq!(next.ask("plain=16"), crate::sharing::OUT_OF_MEMORY);
}

#[test]
fn without_a_working_mps_the_token_is_refused_with_the_cause() {
    let world = World::new();
    let server = serve(&world);
    let cause = ["no MPS", "nvidia-cuda-mps-control is not on PATH", "--mps off"];
    assert_has(&with_own_path(&world, server.outboard("token create ada --mps on")).error(), &cause);
    assert_eq!(server.outboard("token create ada --mps maybe").end().status.code(), Some(2));

    install_mock(&world, &["-DBROKEN"]);
    let ada = mps_token(&world, &server, "ada");
    assert_has(&server.outboard("token list").ok(), &["MPS", " on"]);
    let errors = || world.run(&format!("--server {ada}"), "check").end().err;
    assert_has(&errors(), &["cannot start MPS", "no GPU allows MPS"]);
    fs::remove_dir_all(world.path("bin")).unwrap();
    assert_has(&errors(), &cause);

    server.outboard("token update ada --mps off").ok();
    start(&world, &ada, "plain=4 work=1 verify");
    eventually("no folder is left", || logs(&world).is_empty());
}
