//! A state folder and a saved pool in format 1, as release 0.1.0 wrote them, open whole and become part of a pool.

use std::fs;

use outboard_link::{Fingerprint, Identity};
use serde_json::{Value, json};

use crate::membership::{ONE_CARD, kill, member};
use crate::world::*;

const DAY: &str = "2026-03-04";

fn secret_of(name: &str) -> String {
    format!("{:0>48}", name.replace('/', "-"))
}

fn write(path: &str, content: &Value) {
    fs::create_dir_all(std::path::Path::new(path).parent().unwrap()).unwrap();
    fs::write(path, serde_json::to_string_pretty(content).unwrap()).unwrap();
}

/// Writes every file that the release kept for a server, with each kind of token. Returns the server's fingerprint.
fn write_state_folder(world: &World, folder: &str, endpoint: &str) -> String {
    let identity = Identity::generate().unwrap();
    let token = |name: &str, more: Value| {
        let sha256 = Fingerprint::of(secret_of(name).as_bytes()).to_string();
        let mut entry = json!({ "name": name, "memory": null, "weight": 1, "operator": false, "expires": null,
                                "created": 1_700_000_000, "sha256": sha256 });
        entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        entry
    };
    let tokens = [
        token("ada", json!({ "memory": { "bytes": 32 << 20 }, "weight": 3 })),
        token("ben", json!({ "memory": { "percent": 25.0 }, "expires": 4_000_000_000_u64 })),
        token("past", json!({ "expires": 1_700_000_001 })),
        token("root", json!({ "operator": true })),
        token("watcher", json!({ "observer": true })),
        token("plugin", json!({ "issuer": true })),
        token("lab/pod", json!({ "gpus": [0], "issued_by": "plugin", "node": "n1" })),
    ];
    let usage = json!({ "gpu_seconds": 90.5, "held_seconds": 120.0, "waiting_seconds": 7.0,
                        "memory_gib_seconds": 60.0, "peak_memory_bytes": 1024 });
    let files = [
        ("key.json", json!({ "format": 1, "certificate": identity.certificate_pem, "key": identity.key_pem })),
        ("server.json", json!({ "format": 1, "pid": 0, "listen": endpoint, "advertise": endpoint })),
        ("tokens.json", json!({ "format": 1, "tokens": tokens })),
        (&format!("usage/{DAY}.json"), json!({ "format": 1, "tenants": { "ada": usage } })),
    ];
    for (name, content) in files {
        write(&world.path(&format!("{folder}/{name}")), &content);
    }
    identity.fingerprint().unwrap().to_string()
}

/// Checks that a server has all that [`write_state_folder`] wrote, and that its tokens mean what they meant.
fn assert_whole(world: &World, server: &Server, fingerprint: &str) {
    let address = |name: &str| format!("outboard://{}@{}/{fingerprint}", secret_of(name), server.endpoint);
    let listed = server.outboard("token list --json").json();
    let roles = Vec::from_iter(listed["tokens"].as_array().unwrap().iter().map(|it| it["role"].clone()));
    assert_eq!(roles, ["tenant", "tenant", "tenant", "operator", "observer", "issuer", "pod"]);
    assert_eq!(listed["tokens"][0]["weight"], 3);
    assert_eq!(listed["tokens"][1]["expires"], 4_000_000_000_u64);
    for (name, mib) in [("ada", 32), ("ben", 16), ("lab/pod", 64)] {
        let output = world.run(&format!("--server {}", address(name)), "check memory").ok();
        assert!(output.starts_with("ok\nok\n") && output.ends_with(&format!(" {mib} ok\n")), "{name}: {output}");
    }
    for (name, refusal) in [("past", "has expired"), ("watcher", "runs no programs")] {
        assert_has(&world.run(&format!("--server {}", address(name)), "").error(), &[refusal]);
    }
    let report = world.outboard(&format!("usage --json --from {DAY} --to {DAY} --server {}", address("root"))).json();
    let row = &report["usage"][0];
    assert_eq!(
        [&row["tenant"], &row["gpu_seconds"], &row["peak_memory_bytes"]],
        [&json!("ada"), &json!(90.5), &json!(1024)]
    );
}

#[test]
fn a_released_state_folder_becomes_a_head_and_survives_a_backup() {
    let world = World::new();
    let endpoint = kill(world.serve("finds-a-port", ONE_CARD));
    let fingerprint = write_state_folder(&world, "old", &endpoint);
    let address = format!("outboard://{}@{endpoint}/{fingerprint}", secret_of("ada"));
    write(world.pool_file().to_str().unwrap(), &json!({ "format": 1, "servers": [{ "address": address }] }));
    let stored = || ["key.json", "tokens.json"].map(|name| fs::read(world.path(&format!("old/{name}"))).unwrap());
    let before = stored();

    let head = world.serve("old", ONE_CARD);
    assert_eq!(head.endpoint, endpoint);
    assert_whole(&world, &head, &fingerprint);
    let joined = member(&world, &head, "member", ONE_CARD);
    assert_eq!(world.run("--gpus 2", "use=1 check").ok(), "ok\nok\nok\n", "the saved address leads to the new member");
    assert_eq!(stored(), before);

    head.outboard("pool backup saved").ok();
    drop(joined);
    kill(head);
    world.outboard("pool restore saved --state-dir new").ok();
    let restored = world.serve("new", ONE_CARD);
    restored.outboard(&format!("pool remove {}", member_of(&restored))).ok();
    assert_whole(&world, &restored, &fingerprint);
}

fn member_of(head: &Server) -> String {
    head.outboard("pool members --json").json()["members"][1]["server"].as_str().unwrap().into()
}

#[test]
fn a_released_state_folder_joins_a_pool_and_keeps_all_that_it_had() {
    let world = World::new();
    let head = world.serve("head", ONE_CARD);
    let fingerprint = write_state_folder(&world, "old", "127.0.0.1:0");
    let joined = member(&world, &head, "old", ONE_CARD);
    assert_whole(&world, &joined, &fingerprint);
}
