//! Tokens and tenants: promises of `docs/security.md`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use outboard_pool::Connection;
use outboard_protocol::calls::PeerId;
use outboard_protocol::control::peers::{DialPeer, ExpectPeer};
use outboard_protocol::control::{Reason, Secret, Version};
use serde_json::json;

use crate::bad_input::Raw;
use crate::world::*;

#[test]
fn tokens_are_stored_hashed_in_private_files_and_listed_without_their_secret() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let addresses = [server.token("ada --memory 8GiB --weight 3 --expires 20.5d"), server.token("ops --operator")];
    assert_has(&server.outboard("token create ada").error(), &["already has a token", "--replace"]);
    let mut stored = String::new();
    assert_eq!(fs::metadata(&server.state).unwrap().permissions().mode() & 0o777, 0o700);
    // That folder is for mounting into containers, and holds only a socket.
    for entry in fs::read_dir(&server.state).unwrap().flatten().filter(|entry| entry.file_name() != "guests") {
        let private = if entry.path().is_dir() { 0o700 } else { 0o600 };
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o777, private, "{entry:?}");
        if entry.path().extension().is_some_and(|extension| extension == "json") {
            let content = fs::read_to_string(entry.path()).unwrap();
            assert_has(&content, &["\"format\": 1"]);
            stored += &content;
        }
    }
    let (table, list) = (server.outboard("token list").ok(), server.outboard("token list --json").json());
    assert_has(&table, &["8 GiB", "in 20d", "operator", "never"]);
    let ada = &list["tokens"][0];
    assert_eq!([&ada["name"], &ada["memory"]["bytes"], &ada["weight"]], [&json!("ada"), &json!(8u64 << 30), &json!(3)]);
    assert!(addresses.iter().all(|address| !format!("{stored}{table}{list}").contains(token_of(address))));
}

#[test]
fn replacing_a_token_keeps_what_limits_it_unless_that_is_given_anew() {
    let world = World::new();
    let create =
        |options: &str| world.outboard(&format!("token create {options} --state-dir s --advertise x.invalid:1"));
    let terms = || {
        let list = world.outboard("token list --json --state-dir s").json();
        let token = list["tokens"].as_array().unwrap().last().unwrap();
        json!([token["role"], token["memory"]["bytes"], token["weight"], token["expires"]])
    };
    create("ada --operator --memory 64M --weight 3 --expires 30d").ok();
    let expiry = terms()[3].clone();
    assert!(expiry.is_u64());
    let said = create("ada --replace").end().err;
    assert_has(&said, &["memory limit of 64 MiB", "weight of 3", "expiry in ", "no longer an operator"]);
    assert_eq!(terms(), json!(["tenant", 64 << 20, 3, expiry]));
    create("ada --replace --weight 1").ok();
    assert_eq!(terms(), json!(["tenant", 64 << 20, 1, expiry]));
    assert_eq!(create("ada --replace --memory all --expires never").end().err, "");
    assert_eq!(terms(), json!(["tenant", null, 1, null]));

    for role in ["observer", "issuer"] {
        create(&format!("ada --replace --{role}")).ok();
        create("ada --replace").ok();
        assert_eq!(terms()[0], role);
    }
    create("late --expires 0s").ok();
    let expired = terms();
    assert_has(&create("late --replace").error(), &["has expired", "--expires"]);
    assert_eq!(terms(), expired);
}

#[test]
fn a_time_that_could_be_misread_is_refused() {
    let world = World::new();
    let create = "token create ada --state-dir s --advertise x.invalid:1 --expires";
    let cases = [
        (format!("{create} 3M"), "minutes or months"),
        (format!("{create} 30"), "no unit"),
        ("run --keep 10M true".into(), "minutes or months"),
        ("top --interval 0.2s".into(), "whole number of seconds"),
    ];
    for (arguments, part) in cases {
        let ended = world.outboard(&arguments).end();
        assert_has(&ended.err, &[part]);
        assert_eq!(ended.status.code(), Some(2));
    }
    world.outboard(&format!("{create} 3months")).ok();
    let token = &world.outboard("token list --json --state-dir s").json()["tokens"][0];
    let days = (token["expires"].as_u64().unwrap() - token["created"].as_u64().unwrap()) / 86_400;
    assert_eq!(days, 91);
}

#[test]
fn tokens_made_at_once_are_all_kept_under_one_key() {
    let world = World::new();
    let makers: Vec<_> = (0..8)
        .map(|n| world.outboard(&format!("token create t{n} --state-dir s --advertise x.invalid:1")).start())
        .collect();
    let addresses: Vec<_> = makers.into_iter().map(|maker| maker.finish().out).collect();
    let server = world.serve("s", "--simulate 1");
    for (n, address) in addresses.iter().enumerate() {
        let rows = world
            .outboard(&format!("servers --json --server {}", address.replace("x.invalid:1", &server.endpoint)))
            .json();
        assert_eq!(rows["servers"][0]["tenant"], format!("t{n}"));
    }
}

#[test]
fn revoking_a_token_ends_its_sessions_and_no_others() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let [ada, ben] = ["ada", "ben"].map(|name| server.token(name));
    let [mut revoked, mut other] = [&ada, &ben].map(|address| world.client(&format!("--server {address}")));
    let mut connected = Raw::greeted(&ada);
    server.outboard("token revoke ada").ok();
    assert_eq!(connected.exchange(&json!({ "ask": "ping", "with": {} })).unwrap_err().reason, Reason::Token);
    assert_has(&world.run(&format!("--server {ada}"), "").error(), &["revoked"]);
    eventually("the session ends", || server.sessions().len() == 1);
    assert!(revoked.ask("check").starts_with("error "));
    assert_eq!(other.ask("check"), "ok");
}

#[test]
fn a_token_is_revoked_and_replaced_on_a_full_disk() {
    let world = World::new();
    if !world.command("unshare").args(["--mount", "true"]).end().status.success() {
        return eprintln!("skipped: a small disk needs root and a mount namespace");
    }
    let script = r#"mkdir s; mount -t tmpfs -o size=8M,mode=700 small s
        "$0" serve --simulate 1 --listen 127.0.0.1:0 --detach >&2; "$0" stop >&2
        for name in ada ben; do "$0" token create $name > $name; done
        cat /dev/zero > s/filler || true
        "$0" token revoke ada >&2
        cat /dev/zero >> s/filler || true
        "$0" token create ben --replace --weight 2 > ben
        "$0" token list --json"#;
    let mut shell = world.command("unshare");
    shell.args(["--mount", "sh", "-ec", script, OUTBOARD]).env("OUTBOARD_STATE_DIR", world.path("s"));
    let list = shell.json();
    let left: Vec<_> = list["tokens"].as_array().unwrap().iter().map(|it| json!([it["name"], it["weight"]])).collect();
    assert_eq!(left, [json!(["ben", 2])]);
}

#[test]
fn an_expired_token_is_refused_and_loses_its_sessions() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    assert_has(&world.run(&format!("--server {}", server.token("late --expires 0s")), "").error(), &["has expired"]);
    let _client = world.client(&format!("--server {}", server.token("ada --expires 1h")));
    // Brings the expiry forward, so that a slow machine need not race a short one.
    let path = format!("{}/tokens.json", server.state);
    let mut file: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let expiry = &mut file["tokens"][1]["expires"];
    *expiry = (expiry.as_u64().unwrap() - 3600 + 2).into();
    fs::write(&path, file.to_string()).unwrap();
    eventually("the session ends", || server.sessions().is_empty());
    assert_eq!(server.outboard("token list").ok().matches("expired").count(), 2);
}

#[test]
fn damaged_server_files_are_reported_and_never_replaced() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut client = world.client(&format!("--server {}", server.token("ada")));
    let [tokens, key] = ["s/tokens.json", "s/key.json"].map(|name| world.path(name));
    fs::write(&tokens, "{\"format\": 1, \"tok").unwrap();
    eventually("the server says so", || server.process.errors().contains("tokens.json is damaged"));
    assert_eq!(client.ask("check"), "ok");
    assert_has(&server.outboard("token create ben").error(), &["tokens.json is damaged"]);
    server.outboard("stop").ok();
    assert_has(&server.outboard("serve --simulate 1 --listen 127.0.0.1:0").error(), &["tokens.json is damaged"]);
    assert_eq!(fs::read_to_string(&tokens).unwrap(), "{\"format\": 1, \"tok");
    fs::remove_file(tokens).unwrap();
    fs::write(&key, "").unwrap();
    assert_has(&server.outboard("serve --simulate 1 --listen 127.0.0.1:0").error(), &["key.json is damaged"]);
    assert_eq!(fs::read_to_string(&key).unwrap(), "");
}

#[test]
fn a_tenant_sees_and_ends_only_its_own_and_an_operator_everything() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let [ada, ben, ops] = ["ada", "ben", "ops --operator"].map(|name| format!("--server {}", server.token(name)));
    let (_first, mut second) = (world.client(&ada), world.client(&ben));
    let ids = |who: &str| {
        let sessions = world.outboard(&format!("ps --json {who}")).json()["sessions"].as_array().unwrap().clone();
        sessions.iter().map(|session| session["id"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let all = ids(&ops);
    assert_eq!((all.len(), ids(&ada), ids(&ben)), (2, all[..1].to_vec(), all[1..].to_vec()));
    assert_has(&world.outboard(&format!("kill {} {ada}", all[1])).error(), &["no session"]);
    for command in ["drain", "stop"] {
        assert_has(&world.outboard(&format!("{command} {ada}")).error(), &["only an operator"]);
    }
    assert_eq!(second.ask("check"), "ok");
    world.outboard(&format!("kill {} {ada}", all[0])).ok();
    world.outboard(&format!("kill {} {ops}", all[1])).ok();
    assert!(ids(&ops).is_empty());
    world.outboard(&format!("stop {ops}")).ok();
    assert!(server.process.wait().status.success());
}

#[test]
fn only_the_servers_own_user_needs_no_token() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let refusal = Raw::dial(&server.token("ada")).exchange(&json!({ "versions": Version::ours() })).unwrap_err();
    assert_eq!(refusal.reason, Reason::Token);
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped in part: only root can be another user");
    }
    let program = world.path("outboard");
    fs::hard_link(OUTBOARD, &program).or_else(|_| fs::copy(OUTBOARD, &program).map(drop)).unwrap();
    let as_another = || world.command(&program).args(["ps", "--server", &server.unix]).uid(65534).gid(65534).error();
    fs::set_permissions(world.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    assert_has(&as_another(), &["may not connect"]);
    for path in ["s", "s/outboard.sock"] {
        fs::set_permissions(world.path(path), fs::Permissions::from_mode(0o777)).unwrap();
    }
    assert_has(&as_another(), &["own user"]);
}

#[test]
fn what_a_client_says_of_itself_stays_text() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let address = server.token("ada");
    let mut client = world.bare(&address, "").arg0(format!("a\noutboard: forged\u{1b}[2J {address}")).start();
    assert_eq!(client.line(), "ok");
    let (listing, log) = (server.outboard("ps").ok(), server.process.errors());
    assert_has(&listing, &["a\\noutboard: forged\\u{1b}[2J outboard://TOKEN@"]);
    assert_has(&log, &[": a\\noutboard:\n"]);
    for text in [listing, log] {
        assert!(!text.contains('\u{1b}') && !text.contains(token_of(&address)));
    }
}

#[test]
fn tokens_the_key_and_the_pool_file_are_whole_wherever_a_command_is_killed() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let (address, start) = (server.token("ada"), std::time::Instant::now());
    world.outboard(&format!("join {address}")).ok();
    let whole_run = start.elapsed();
    for step in 0..40 {
        let fresh = format!("--state-dir fresh{step} --advertise x.invalid:1");
        let makers = [
            server.outboard(&format!("token create t{step}")),
            world.outboard(&format!("token create first {fresh}")),
            world.outboard(&format!("join {address}")),
        ];
        let running = makers.map(|mut command| command.start());
        std::thread::sleep(whole_run * step / 25);
        running.iter().for_each(|command| signal(command.pid(), Signal::KILL));
        let [token, ..] = running.map(Running::wait);
        // An address that was printed works.
        let printed = token.out.lines().flat_map(|address| ["--server", address]);
        assert_eq!(world.outboard("gpus --json").args(printed).json()["gpus"].as_array().unwrap().len(), 1);
        world.outboard(&format!("token create second {fresh}")).ok();
    }
    assert_eq!(world.run("", "check").ok(), "ok\nok\n");
}

#[test]
fn an_interprocess_handle_opens_for_its_own_tenant_only() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let [ada, ben, ops] = ["ada", "ben", "ops --operator"].map(|name| format!("--server {}", server.token(name)));
    let mut owner = world.client(&ada);
    let open = format!("open={}", owner.ask("share").strip_suffix(" ok").unwrap());
    for stranger in [ben, ops] {
        let answers = world.run(&stranger, &format!("{open} check")).ok();
        assert!(answers.starts_with("ok\nerror ") && answers.ends_with("\nok\n"), "{answers}");
    }
    assert_eq!(world.run(&ada, &open).ok(), format!("ok\n{} ok\n", owner.pid()));
}

#[test]
fn only_its_own_tenant_connects_a_session_and_its_worker_gets_no_socket_to_another_service() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let [ada, ben, ops] = ["ada", "ben", "ops --operator"].map(|it| server.token(it));
    let mut client = world.client(&format!("--server {ada}"));
    let session = server.sessions()[0]["id"].as_str().unwrap().to_owned();
    let connect = |address: &str| Connection::open(&address.parse().unwrap()).unwrap();
    let expect = ExpectPeer { session: session.clone(), end: PeerId(1) };

    // This service sends back whatever it is sent.
    let echo = TcpListener::bind("127.0.0.1:0").unwrap();
    let key = Secret(json!({ "session": [0, 0, 0, 0], "secret": vec![0; 16] }));
    let dial = DialPeer { session, end: PeerId(1), key, endpoints: vec![echo.local_addr().unwrap().to_string()] };
    let echoed = std::thread::spawn(move || {
        let (socket, _) = echo.accept().unwrap();
        let _ = std::io::copy(&mut &socket, &mut &socket);
    });
    for (stranger, reason) in [(&ben, Reason::NotFound), (&ops, Reason::Forbidden)] {
        assert_eq!(connect(stranger).ask(&expect).unwrap_err().reason(), Some(reason));
        assert_eq!(connect(stranger).ask(&dial).unwrap_err().reason(), Some(reason));
    }
    assert!(connect(&ada).ask(&expect).unwrap().endpoint.is_some());
    assert_has(&connect(&ada).ask(&dial).unwrap_err().to_string(), &["not an Outboard server"]);
    echoed.join().unwrap();
    assert_eq!(client.ask("check"), "ok");
}
