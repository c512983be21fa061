//! The library itself. The checks that need no second process are in `probe.py`.

use std::process::Command;

use outboard_link::Address;
use outboard_protocol::control::nvml::Read;

use crate::world::*;
use crate::{HERE, python, under};

fn probe(world: &World, options: &str, check: &str) -> Command {
    let mut command = under(world, options, &[&python(), "-u", &format!("{HERE}/probe.py")]);
    command.args(check.split(' '));
    command
}

/// With no `run`.
fn bare_probe(world: &World, server: &str, check: &str) -> Command {
    world.outboard("lib lib").ok();
    let mut command = world.command(&python());
    command.args(["-u", &format!("{HERE}/probe.py")]).args(check.split(' '));
    command.env("LD_LIBRARY_PATH", world.path("lib")).env("OUTBOARD_SERVER", server);
    command
}

#[test]
fn every_name_is_exported_and_every_misuse_gets_its_error() {
    probe(&World::new(), "--simulate 1", "states").args(outboard_abi::NVML_EXPORTS.lines()).ok();
}

#[test]
fn devices_are_those_of_cuda_and_peers_only_within_a_server() {
    let world = World::new();
    let (one, other) = (world.serve("a", "--simulate 2"), world.serve("b", "--simulate 1"));
    let both = format!("--server {} --server {} --gpus all", one.unix, other.token("ada"));
    assert_eq!(probe(&world, &both, "ids 3").ok(), "[[0, 0, 5], [0, 0, 5], [5, 5, 0]]\n");
    let _busy = world.client(&format!("--server {}", one.unix));
    probe(&world, &format!("--server {}", one.unix), "ids 1").ok();
}

#[test]
fn without_run_both_libraries_make_the_same_choice() {
    let world = World::new();
    let server = world.serve("s", "--simulate 4");
    bare_probe(&world, &server.unix, "ids 1").ok();
}

#[test]
fn memory_is_the_tenants_share_and_moves_as_cuda_says() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 4G");
    probe(&world, &format!("--server {}", server.token("ada --memory 1G")), "one_story 1024").ok();
}

#[test]
fn a_tenant_sees_its_own_programs_only() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 4G");
    let [ada, ben] = ["ada", "ben"].map(|name| format!("--server {}", server.token(name)));
    assert_eq!(probe(&world, &ada, "programs").ok(), "");
    let (mut hers, mut his) = (world.client(&ada), world.client(&ben));
    assert_eq!([hers.ask("hold=1024"), his.ask("hold=256")], ["ok", "ok"]);
    server.await_used_mib(1024 + 256);
    assert_eq!(probe(&world, &ada, "programs").ok(), format!("{} 1024 puppet\n", hers.pid()));
    assert_eq!(probe(&world, &ben, "programs").ok(), format!("{} 256 puppet\n", his.pid()));
}

#[test]
fn a_forked_child_and_its_parent_both_go_on() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    probe(&world, &format!("--server {}", server.token("ada")), "forks").ok();
}

#[test]
fn its_sockets_never_take_the_standard_descriptors_that_the_program_has_closed() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    for address in [server.unix.clone(), server.token("ada")] {
        assert_eq!(probe(&world, &format!("--server {address}"), "closed_descriptors").ok(), "done\n");
        assert_eq!(bare_probe(&world, &address, "closed_descriptors").ok(), "done\n");
    }
}

#[test]
fn it_starts_once_the_server_is_up_and_outlives_a_restart() {
    let world = World::new();
    let mut client = bare_probe(&world, &format!("unix:{}/outboard.sock", world.path("s")), "outage").start();
    assert_eq!(client.line(), "Driver Not Loaded");
    let server = world.serve("s", "--simulate 1 --gpu-memory 1G");
    assert_eq!(client.ask(""), "up");
    drop(server);
    assert_eq!(client.ask(""), "lost");
    let _server = world.serve("s", "--simulate 1 --gpu-memory 1G");
    assert_eq!(client.ask(""), "1024");
    assert_has(&client.finish().err, &["NVML cannot start"]);
}

#[test]
fn readings_come_from_the_servers_nvml_and_nothing_else_reaches_it() {
    let world = World::new();
    world.command("cc").args(["-shared", "-fPIC", "-o", "libnvidia-ml.so.1", &format!("{HERE}/vendor.c")]).ok();
    let mut serve = world.outboard("serve --listen 127.0.0.1:0 --simulate 2");
    let server = world.started("s", serve.env("LD_LIBRARY_PATH", world.path("")));
    let address = server.token("ada");
    probe(&world, &format!("--server {address} --gpus all"), "readings").ok();

    let mut connection = outboard_pool::Connection::open(&address.parse::<Address>().unwrap()).unwrap();
    let mut ask = |call: &str, numbers: &[u64]| {
        connection.ask(&Read { call: format!("nvmlDevice{call}"), numbers: numbers.into() }).unwrap().result
    };
    assert_eq!(ask("SetPowerManagementLimit", &[0, 1]), 3);
    assert_eq!([ask("GetClockInfo", &[0]), ask("GetClockInfo", &[2, 0]), ask("GetFieldValues", &[])], [2, 2, 2]);
    assert_eq!(ask("GetTemperatureV", &[0, u64::MAX, 0]), 25);
    assert_eq!(ask("GetSupportedMemoryClocks", &[0, u64::MAX, 1]), 0);
}
