//! Which program a restart starts, who may ask for one, and the successors that are refused while the server goes on.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use super::{kill, serve_again};
use crate::world::*;

/// Puts a new file at the path `installed`, as a package manager does.
fn install(world: &World, source: &str) {
    // Another thread's child could hold a file open that this process writes, and the file could then not be run.
    world.command("cp").args([source, "new"]).ok();
    fs::set_permissions(world.path("new"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::rename(world.path("new"), world.path("installed")).unwrap();
}

#[test]
fn a_restart_runs_the_installed_program_unless_that_is_broken() {
    let world = World::new();
    install(&world, OUTBOARD);
    let mut serve = world.command(&world.path("installed"));
    let server = world.started("s", serve.args(["serve", "--simulate", "1", "--listen", "127.0.0.1:0"]));
    let mut client = world.client(&format!("--server {}", server.token("ada")));
    let inode = |path: String| fs::metadata(path).unwrap().ino();
    let running = || inode(format!("/proc/{}/exe", server.process.pid()));
    let old = running();

    for (content, cause) in
        [("#!/bin/sh\necho no such option >&2; exit 2", "no such option"), ("#!/bin/sh", "status: 0")]
    {
        fs::write(world.path("script"), content).unwrap();
        install(&world, "script");
        assert_has(&server.outboard("restart").error(), &["still serving", &world.path("installed"), cause]);
    }
    fs::remove_file(world.path("installed")).unwrap();
    assert_has(&server.outboard("restart").error(), &["still serving", "No such file"]);
    assert_eq!((running(), client.ask("hold=500").as_str()), (old, "ok"));

    install(&world, OUTBOARD);
    assert_has(&server.outboard("restart").ok(), &["with 1 session"]);
    assert_eq!(running(), inode(world.path("installed")));
    assert_eq!([client.ask("hold=500"), client.ask("check")], ["ok"; 2]);
}

#[test]
fn options_that_cannot_start_or_cannot_keep_the_promises_are_refused() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --swap 64M");
    let mut client = world.client(&format!("--server {}", server.unix));
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (options, cause) in [
        ("--simulate 1 --colour".into(), "'--colour'"),
        (format!("--simulate 1 --listen {}", taken.local_addr().unwrap()), "cannot listen"),
        ("--simulate 1 --spill /dev/null/spill".into(), "cannot spill"),
        ("--simulate 2".into(), "the GPUs are not the same"),
        ("--simulate 1 --swap 32M".into(), "--swap is less than the 64 MiB"),
    ] {
        assert_has(&world.outboard(&format!("restart --state-dir s -- {options}")).error(), &[cause]);
    }
    assert_eq!((server.sessions().len(), client.ask("hold=500").as_str()), (1, "ok"));

    // After a kill, a server that is refused leaves the sessions and the remembered options to the next.
    kill(server);
    assert_has(&world.outboard("serve --state-dir s --simulate 2").error(), &["cannot adopt", "outboard stop"]);
    let server = serve_again(&world);
    assert_eq!((server.sessions().len(), client.ask("hold=500").as_str()), (1, "ok"));
}

#[test]
fn a_session_that_could_not_be_adopted_stops_the_restart() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut client = world.client(&format!("--server {}", server.unix));
    let id = server.sessions()[0]["id"].as_str().unwrap().to_owned();
    let path = world.path(&format!("s/live/{id}.json"));
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    let mut record: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record["session"]["worker_version"] = 0.into();
    fs::write(&path, record.to_string()).unwrap();
    assert_has(&server.outboard("restart").error(), &["still serving", "speak version 0"]);
    fs::remove_file(&path).unwrap();
    assert_has(&server.outboard("restart").error(), &["still serving", &id, "no record"]);
    assert_eq!([client.ask("hold=500"), client.ask("check")], ["ok"; 2]);
}

#[test]
fn only_an_operator_restarts_and_only_the_servers_user_changes_options() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let [tenant, operator] = ["ada", "boss --operator"].map(|name| format!("restart --server {}", server.token(name)));
    assert_has(&world.outboard(&tenant).error(), &["only an operator"]);
    assert_has(&world.outboard(&format!("{operator} -- --simulate 2")).error(), &["the server's own user"]);
    assert_has(&world.outboard(&operator).ok(), &["Restarted"]);
    assert_eq!(server.gpus().len(), 1);
}
