//! What `cdi` and `device-plugin` write, and what they refuse.

use std::fs;
use std::path::Path;

use crate::world::*;

#[test]
fn cdi_warns_of_risky_addresses_and_writes_nothing_if_a_server_is_down() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let operator = server.token("ops --operator");
    let cdi = |options: &str| world.outboard(&format!("cdi --dir kept {options}"));
    let ended = cdi(&format!("--output - --server {operator}")).end();
    assert_has(&ended.err, &["will be operators", "--network host"]);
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
