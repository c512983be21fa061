//! What `cdi` and `device-plugin` write, and what they refuse.

use std::fs;
use std::path::Path;

use outboard_pool::container::mounted_servers;

use crate::world::*;

#[test]
fn cdi_warns_of_a_loopback_address_and_writes_nothing_if_a_server_is_down() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let operator = server.token("ops --operator");
    let cdi = |options: &str| world.outboard(&format!("cdi --dir kept {options}"));
    let ended = cdi(&format!("--output - --server {operator}")).end();
    assert_has(&ended.err, &["--network host"]);
    let file: serde_json::Value = serde_json::from_str(&ended.out).unwrap();
    assert_eq!(file["devices"][2]["containerEdits"]["env"][0], format!("OUTBOARD_DEVICE_0={}#0", server.endpoint));
    let mounts = file["containerEdits"]["mounts"].as_array().unwrap();
    assert!(!mounts.is_empty() && mounts.iter().all(|mount| Path::new(mount["hostPath"].as_str().unwrap()).exists()));
    assert!(!ended.out.contains(token_of(&operator)));

    let ((port, _held), pool) = (dead_port(), world.path("kept/private/pool/pool.json"));
    let (dead, before) = (operator.replace(&server.endpoint, &format!("127.0.0.1:{port}")), fs::read(&pool).unwrap());
    assert_has(&cdi(&format!("--output out.json --server {},{dead}", server.unix)).error(), &["nothing was written"]);
    assert!(!Path::new(&world.path("out.json")).exists() && fs::read(&pool).unwrap() == before);

    server.token("containers");
    assert_has(&cdi(&format!("--output out.json --server {}", server.unix)).error(), &["token named containers"]);
}

/// The folders that these devices of a CDI file mount, laid out under `root` as an engine would in a container.
fn mount(file: &serde_json::Value, devices: &[&str], root: &str) {
    let given = file["devices"].as_array().unwrap().iter().filter(|it| devices.contains(&it["name"].as_str().unwrap()));
    for mount in given.chain([file]).flat_map(|it| it["containerEdits"]["mounts"].as_array().unwrap()) {
        let place = format!("{root}{}", mount["containerPath"].as_str().unwrap());
        fs::create_dir_all(Path::new(&place).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(mount["hostPath"].as_str().unwrap(), place).unwrap();
    }
}

#[test]
fn a_containers_tokens_are_good_only_for_its_devices_and_are_no_operators() {
    let world = World::new();
    let (remote, local) = (world.serve("r", "--simulate 3"), world.serve("l", "--simulate 3"));
    let operator = remote.token("ops --operator");
    let cdi = |pool: &str| world.outboard(&format!("cdi --dir kept --output - --server {pool}")).json();
    let file = cdi(&format!("{operator},{}", local.unix));
    let gpus_of = |address: &str| {
        assert!(!address.contains(token_of(&operator)));
        assert_has(&world.outboard(&format!("stop --server {address}")).error(), &["only an operator"]);
        uuids_seen(&world.run(&format!("--gpus all --server {address}"), "ids").ok())
    };
    let [on_remote, on_local] = [&remote, &local].map(|server| uuids_listed(&server.gpus()));

    mount(&file, &["all"], &world.path("whole"));
    let pool: serde_json::Value =
        serde_json::from_slice(&fs::read(world.path("whole/.outboard/pool/pool.json")).unwrap()).unwrap();
    assert_eq!(gpus_of(pool["servers"][0]["address"].as_str().unwrap()), on_remote);

    mount(&file, &["0", "2", "4", "5"], &world.path("some"));
    assert!(!Path::new(&world.path("some/.outboard/pool")).exists());
    let mounted = || mounted_servers(Path::new(&world.path("some/.outboard/gpus"))).unwrap();
    let [by_network, by_socket] = <[_; 2]>::try_from(mounted()).unwrap();
    assert_eq!(gpus_of(&by_network.address.with_token()), [on_remote[0].clone(), on_remote[2].clone()]);
    std::os::unix::fs::symlink(world.path("l/guests/outboard.sock"), world.path("link")).unwrap();
    fs::write(world.path("link.token"), by_socket.socket_token.unwrap().reveal()).unwrap();
    assert_eq!(gpus_of(&format!("unix:{}", world.path("link"))), on_local[1..]);

    // The other GPUs get new numbers, and the container that runs keeps its own.
    cdi(&local.unix);
    let [by_socket] = <[_; 1]>::try_from(mounted()).unwrap();
    fs::write(world.path("link.token"), by_socket.socket_token.unwrap().reveal()).unwrap();
    assert_eq!(gpus_of(&format!("unix:{}", world.path("link"))), on_local[1..]);
}

#[test]
fn the_device_plugin_says_what_it_lacks() {
    let world = World::new();
    let address = |host: &str| format!("--server outboard://secret@{host}:1/{}", "0".repeat(64));
    let cases = [
        (String::new(), "give --server or --selector"),
        (address("127.0.0.1"), "pods cannot reach 127.0.0.1:1"),
        ("--server unix:/none".into(), "pods cannot reach unix:/none"),
        (address("gpu.invalid"), "runs in a pod"),
        (format!("--selector a=b --token-file none --fingerprint {}", "0".repeat(64)), "cannot read none"),
    ];
    for (options, part) in cases {
        assert_has(&world.outboard(&format!("device-plugin --node n --dir own {options}")).error(), &[part]);
    }
}
