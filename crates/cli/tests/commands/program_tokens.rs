//! The tokens that `run`, `env`, `each` and `map` give to programs: good for their GPUs, and for nothing else.

use std::fs;

use outboard_protocol::control::Reason;
use serde_json::{Value, json};

use crate::bad_input::Raw;
use crate::world::*;

/// The value of `OUTBOARD_SERVER` in a program under `run` with these options.
fn handed_down(world: &World, options: &str) -> String {
    world.outboard(&format!("run {options} -- printenv OUTBOARD_SERVER")).ok().trim_end().into()
}

fn listed(world: &World, command: &str, key: &str, address: &str) -> Vec<Value> {
    world.outboard(&format!("{command} --json --server {address}")).json()[key].as_array().unwrap().clone()
}

fn gpu_indices(world: &World, address: &str) -> Vec<u64> {
    listed(world, "gpus", "gpus", address).iter().map(|gpu| gpu["index"].as_u64().unwrap()).collect()
}

#[test]
fn a_program_gets_no_token_of_the_pool_and_only_the_server_that_it_uses() {
    let world = World::new();
    let servers = ["1", "2"].map(|name| world.serve(name, "--simulate 2"));
    let addresses = servers.each_ref().map(|server| server.token("ops --operator"));
    for command in ["run -- env", "env", "each --no-tag --gpus 1 -- env", "map -- env INPUT={} ::: a"] {
        let printed = world.outboard(command).env("OUTBOARD_SERVER", addresses.join(",")).ok();
        assert!(addresses.iter().all(|address| !printed.contains(token_of(address))), "{command}");
        let value = |name: &str| printed.lines().find_map(|line| line.split_once(name)).unwrap().1.trim_matches('\'');
        let gpus = listed(&world, "gpus", "gpus", value("OUTBOARD_SERVER="));
        let gpus: Vec<_> =
            gpus.iter().map(|it| format!("{}#{}", it["server"].as_str().unwrap(), it["index"])).collect();
        assert_eq!(gpus, [value("OUTBOARD_DEVICES=")], "{command}");
    }
}

#[test]
fn a_program_token_has_its_tenants_limits_and_only_its_gpus_and_no_operators_rights() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2");
    let operator = server.token("ops --operator --memory 64M");
    let on_gpu = |address: &str, gpu: u32| {
        let mut puppet = world.bare(address, "");
        puppet.env("OUTBOARD_DEVICES", format!("{}#{gpu}", server.endpoint));
        puppet
    };
    let program = handed_down(&world, &format!("--server {operator}"));
    assert_eq!(gpu_indices(&world, &program), [0]);
    let mut clients = [on_gpu(&program, 0), on_gpu(&operator, 1), on_gpu(&server.token("ben"), 0)].map(|mut puppet| {
        let mut client = puppet.start();
        assert_eq!(client.line(), "ok");
        client
    });
    assert_eq!(clients[0].ask("memory"), "64 64 ok");
    assert_has(&on_gpu(&program, 1).end().err, &["not for GPU 1"]);
    let usage = Raw::greeted(&program).exchange(&json!({ "ask": "nvml-usage", "with": { "gpu": 1 } }));
    assert_eq!(usage.unwrap_err().reason, Reason::Forbidden);

    let all = server.sessions();
    let ids: Vec<_> = all.iter().map(|session| session["id"].as_str().unwrap()).collect();
    let seen = listed(&world, "ps", "sessions", &program);
    assert_eq!(seen.iter().map(|it| (&it["id"], &it["tenant"])).collect::<Vec<_>>(), [(&all[0]["id"], &json!("ops"))]);
    for id in &ids[1..] {
        assert_has(&world.outboard(&format!("kill {id} --server {program}")).error(), &["no session"]);
    }
    for command in ["drain", "stop"] {
        let refusal = world.outboard(&format!("{command} --server {program}")).error();
        assert_has(&refusal, &["only an operator", "program token"]);
    }
    let pods = Raw::greeted(&program).exchange(&json!({ "ask": "pod_tokens", "with": { "node": "n" } }));
    assert_eq!(pods.unwrap_err().reason, Reason::Forbidden);
    assert_eq!(clients.each_mut().map(|client| client.ask("check")), ["ok"; 3]);
    world.outboard(&format!("kill {} --server {program}", ids[0])).ok();
}

#[test]
fn a_program_token_outlasts_a_restart_and_not_its_parent() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let parents = ["revoked", "replaced", "expired --expires 1h", "kept"].map(|options| server.token(options));
    let tokens_path = world.path("s/tokens.json");
    let stored = fs::read(&tokens_path).unwrap();
    let programs = parents.map(|parent| handed_down(&world, &format!("--server {parent}")));
    assert!(fs::read(&tokens_path).unwrap() == stored, "the server stores nothing for a run");

    let old_endpoint = server.endpoint.clone();
    server.outboard("stop").ok();
    let server = world.serve("s", "--simulate 1");
    let programs = programs.map(|address| address.replace(&old_endpoint, &server.endpoint));
    let mut clients = programs.each_ref().map(|address| world.client(&format!("--server {address}")));

    server.outboard("token revoke revoked").ok();
    server.token("replaced --replace");
    let mut file: Value = serde_json::from_slice(&fs::read(&tokens_path).unwrap()).unwrap();
    file["tokens"][0]["expires"] = json!(1);
    fs::write(&tokens_path, file.to_string()).unwrap();
    eventually("their sessions end", || server.sessions().len() == 1);
    for (address, why) in programs.iter().zip(["wrong or revoked", "wrong or revoked", "has expired"]) {
        assert_has(&world.run(&format!("--server {address}"), "").error(), &[why]);
    }
    assert_eq!(clients[3].ask("check"), "ok");
}

#[test]
fn a_program_token_is_refused_by_another_server_that_knows_its_parent() {
    let world = World::new();
    let parent = "0123456789abcdef".repeat(3);
    fs::write(world.path("token"), &parent).unwrap();
    let servers = ["1", "2"].map(|name| world.serve(name, "--simulate 1"));
    let [one, two] = servers.each_ref().map(|server| {
        server.outboard("token create ada --from token").ok();
        let other = server.token("other");
        other.replace(token_of(&other), &parent)
    });
    let program = handed_down(&world, &format!("--server {one}"));
    assert_eq!((gpu_indices(&world, &program), gpu_indices(&world, &two)), (vec![0], vec![0]));
    let elsewhere = two.replace(&parent, token_of(&program));
    assert_has(&world.outboard(&format!("gpus --server {elsewhere}")).error(), &["wrong or revoked"]);
}

#[test]
fn commands_under_run_work_within_its_gpus_and_a_shell_under_env_keeps_its_saved_pool() {
    let world = World::new();
    let server = world.serve("s", "--simulate 3");
    world.outboard(&format!("join {}", server.token("ada"))).ok();
    let script = |script: &str| {
        let mut shell = world.command("sh");
        shell.args(["-ec", script, OUTBOARD, puppet()]);
        shell
    };
    let all = uuids_listed(&server.gpus());
    let nested = script(r#""$0" run --gpus 2 -- "$0" run --gpus all -- "$1" ids check"#).ok();
    assert!(uuids_seen(&nested) == all[..2] && nested.ends_with("\nok\n"), "{nested}");
    assert_eq!(script(r#""$0" run --gpus 2 -- "$0" each --no-tag -- "$1" check"#).ok(), "ok\n".repeat(4));
    assert_eq!(script(r#""$0" run -- "$0" smi -L"#).ok().lines().count(), 1);
    assert_has(&script(r#""$0" run -- "$0" run --gpus 2 true"#).error(), &["handed down", "unset OUTBOARD_SERVER"]);
    for whole_pool in [r#""$0" run -- env -u OUTBOARD_SERVER"#, r#"eval "$("$0" env)"; test -z "$OUTBOARD_SERVER";"#] {
        assert_eq!(uuids_seen(&script(&format!(r#"{whole_pool} "$0" run --gpus all -- "$1" ids"#)).ok()), all);
    }
}
