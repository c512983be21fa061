//! Managing people: changing limits under running programs, lists of people, and doing both from another machine.

use std::fs;

use outboard_pool::Connection;
use outboard_protocol::control::tokens::{CreateTokens, Limits, NewToken, UpdateToken};
use outboard_protocol::control::{ListGpus, Reason, Secret};
use serde_json::{Value, json};

use crate::sharing::{self, CARD, OUT_OF_MEMORY, obey, session};
use crate::world::*;

/// The end of 30 June 2090, in seconds since 1970.
const END_OF_JUNE: u64 = 3_802_550_400;

/// Each token's name, memory limit, weight and expiry.
fn limits(server: &Server) -> Value {
    let list = server.outboard("token list --json").json();
    let tokens = list["tokens"].as_array().unwrap().iter();
    tokens.map(|token| json!([token["name"], token["memory"], token["weight"], token["expires"]])).collect()
}

/// Updates a token, and waits until `sessions` sessions have followed.
fn update(server: &Server, arguments: &str, sessions: usize) {
    let followed = || server.process.errors().matches("now has memory").count();
    let before = followed();
    server.outboard(&format!("token update {arguments}")).ok();
    eventually("the sessions follow", || followed() == before + sessions);
}

#[test]
fn a_lowered_limit_takes_nothing_back_and_refuses_more() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 256M");
    let address = server.token("ada");
    let mut connection = Connection::open(&address.parse().unwrap()).unwrap();
    let mut seen_mib = || connection.ask(&ListGpus {}).unwrap().gpus[0].memory_bytes >> 20;
    let mut client = sharing::start(&world, &address, "plain=64");
    assert_eq!(seen_mib(), 256);

    update(&server, "ada --memory 32M", 1);
    assert_eq!(seen_mib(), 32);
    assert_eq!(client.ask("plain=100"), OUT_OF_MEMORY);
    obey(&mut client, "verify");
    // The session is larger than its limit, and still returns from being parked.
    server.outboard(&format!("park {}", session(&server, &client)["id"].as_str().unwrap())).ok();
    obey(&mut client, "verify");

    update(&server, "ada --memory all", 1);
    obey(&mut client, "plain=100 verify");
}

#[test]
fn programs_keep_what_changed_limits_gave_them_across_a_restart() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 256M");
    let address = server.token("ada --memory 64M");
    let mut first = sharing::start(&world, &address, "plain=48");
    let mut second = sharing::start(&world, &address, "");
    assert_eq!(second.ask("plain=48"), OUT_OF_MEMORY);
    update(&server, "ada --memory 50%", 2);
    // The program saw a GPU of 64 MiB at its start.
    obey(&mut second, "plain=48 plain=20");
    assert_eq!(second.ask("plain=20"), OUT_OF_MEMORY);

    update(&server, "ada --memory 16M", 2);
    server.outboard("restart").ok();
    eventually("the adopted sessions follow", || server.process.errors().matches("memory 16 MiB").count() == 4);
    obey(&mut first, "verify");
    obey(&mut second, "verify");
    assert_eq!(sharing::start(&world, &address, "").ask("plain=8"), OUT_OF_MEMORY);
}

#[test]
fn a_new_weight_changes_the_shares_of_running_programs() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let tokens = ["light", "heavy"].map(|tenant| server.token(tenant));
    let [mut light, mut heavy] = tokens.map(|token| sharing::start(&world, &token, "plain=2 begin end"));
    update(&server, "heavy --weight 20", 1);
    obey(&mut heavy, "endless");
    eventually("it runs", || session(&server, &heavy)["state"] == "running");
    light.say("busy");
    // Tenants with equal weights are never held back.
    eventually("the light one is held back", || session(&server, &light)["state"] == "waiting");
    drop(heavy);
    assert!(light.ask("verify").ends_with(" ok") && light.line() == "ok");
}

#[test]
fn an_update_changes_only_what_is_given_and_the_address_stays() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let options = format!("--server {}", server.token("ada --memory 25% --weight 3"));
    assert_has(&server.outboard("token update ada --expires 2090-06-30").ok(), &["ada", "25%"]);
    let expected = json!([["ada", { "percent": 25.0 }, 3, END_OF_JUNE]]);
    assert_eq!(limits(&server), expected);
    assert_eq!(server.outboard("token update ada").end().status.code(), Some(2));
    assert_has(&server.outboard("token update ada --expires 2001-01-01").end().err, &["that day is over"]);
    assert_has(&server.outboard("token update eve --weight 2").error(), &["no token of that name"]);
    assert_eq!(limits(&server), expected);

    let _client = world.client(&options);
    server.outboard("token update ada --expires 0s").ok();
    eventually("the session ends", || server.sessions().is_empty());
    assert_has(&server.outboard("token update ada --weight 2").error(), &["has expired", "--expires"]);
    server.outboard("token update ada --expires never").ok();
    assert_eq!(world.run(&options, "check").ok(), "ok\nok\n");

    server.token("watcher --observer");
    assert_has(&server.outboard("token update watcher --memory 1G").error(), &["runs no programs"]);
}

#[test]
fn an_operator_manages_tokens_from_another_machine() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let laptop = World::new();
    laptop.outboard(&format!("join {}", server.token("ops --operator"))).ok();
    let token = |arguments: &str| laptop.outboard(&format!("token {arguments} --server {}", server.endpoint));

    let ada = token("create ada --memory 64M").ok();
    let mut client = laptop.client(&format!("--server {ada}"));
    assert_eq!(client.ask("memory"), "64 64 ok");
    assert_has(&token("create ada").error(), &["already has a token"]);
    token("update ada --weight 4").ok();
    assert_eq!(limits(&server)[1], json!(["ada", { "bytes": 64 << 20 }, 4, null]));
    assert_eq!(token("list --json").json(), server.outboard("token list --json").json());

    let replaced = token("create ada --replace --advertise gpu.invalid").end();
    assert_has(&replaced.out, &["@gpu.invalid:"]);
    assert_has(&replaced.err, &["keeps its memory limit of 64 MiB"]);
    eventually("the old token's session ends", || server.sessions().is_empty());
    token("revoke ada").ok();
    assert_eq!(limits(&server), json!([["ops", null, 1, null]]));

    let log = server.process.errors();
    assert_has(&log, &["ops made a token for ada", "ops changed the limits of ada", "ops revoked the token of ada"]);
    assert!(!log.contains(token_of(&ada)));
    assert!(!fs::exists(laptop.path(".local/state/outboard/tokens.json")).unwrap());
}

#[test]
fn nobody_but_an_operator_manages_tokens() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let operator = server.token("ops --operator");
    let program = world.outboard(&format!("run --server {operator} -- printenv OUTBOARD_SERVER")).ok();
    let others = ["ada", "watcher --observer", "plugin --issuer"].map(|options| server.token(options));
    let stored = || fs::read_to_string(format!("{}/tokens.json", server.state)).unwrap();
    let before = stored();
    for address in others.iter().chain([&program]) {
        for action in ["list", "create eve --operator", "update ada --weight 9", "revoke ops"] {
            assert_has(&world.outboard(&format!("token {action} --server {address}")).error(), &["only an operator"]);
        }
    }

    // The server checks values itself, and stores all of a request's tokens or none.
    let mut connection = Connection::open(&operator.parse().unwrap()).unwrap();
    let no_weight = Limits { weight: Some(0), ..Limits::default() };
    let refused = connection.ask(&UpdateToken { name: "ada".into(), limits: no_weight.clone() });
    assert_eq!(refused.unwrap_err().reason(), Some(Reason::Malformed));
    let new = |name: &str, limits| NewToken { name: name.into(), token: Secret(name.repeat(32).into()), limits };
    let tokens = vec![new("a", Limits::default()), new("b", no_weight)];
    let refused = connection.ask(&CreateTokens { tokens, ..CreateTokens::default() });
    assert_eq!(refused.unwrap_err().reason(), Some(Reason::Malformed));
    assert_eq!(stored(), before);
}

#[test]
fn a_list_of_people_gives_the_same_tokens_however_it_was_saved() {
    let tabs = "\u{feff}name\tmemory\tweight\texpires\r\nada\t64M\t2\t30 June 2090\r\nZoe\u{308} O’Neil\r\n";
    let files: [Vec<u8>; 3] = [
        "name,memory,weight,expires\nada,64M,2,2090-06-30\nZoë-ONeil,,,\n".into(),
        "\u{feff}Our lab;;;\r\n;;;\r\nValid until;NAME;GPU memory;Weight\r\n30.06.2090; ada ;64 MB;2.0\r\n;;;\r\n;Zoë O'Neil;;\r\n".into(),
        tabs.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for file in files {
        let world = World::new();
        let server = world.serve("s", "--simulate 1");
        fs::write(world.path("people.csv"), file).unwrap();
        let printed = server.outboard("token create --from-csv people.csv --memory 32M").ok();
        let expected = [
            json!(["ada", { "bytes": 64 << 20 }, 2, END_OF_JUNE]),
            json!(["Zoë-ONeil", { "bytes": 32 << 20 }, 1, null]),
        ];
        assert_eq!(limits(&server), json!(expected));
        let rows = Vec::from_iter(printed.lines().map(|line| line.split_once(',').unwrap()));
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row.0)), ["name", "ada", "Zoë-ONeil"]);
        let seen = |address: &str| world.run(&format!("--server {address}"), "memory").ok();
        assert_eq!([seen(rows[1].1), seen(rows[2].1)], ["ok\n64 64 ok\n", "ok\n32 32 ok\n"]);
    }
}

#[test]
fn a_list_with_a_fault_makes_no_token() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let too_many: String = (0..1001).map(|number| format!("p{number}\n")).collect();
    let cases: [(&str, &[&str]); 10] = [
        ("ada\nben\n", &["no column headed name"]),
        ("name,Memory (GB)\nada,1G\nben,8\n", &["line 3", "\"8\"", "unit"]),
        ("name,expires\nada,3/4/2090\n", &["line 2", "2090-03-04 or 2090-04-03"]),
        ("name,expires\nada,30/06/90\n", &["line 2", "YYYY-MM-DD"]),
        ("name,weight\nada,1.000\n", &["line 2", "whole number"]),
        ("name,weight\nada,1\nTotal,1\n", &["line 3", "no person"]),
        ("name,weight\nada,1\n,2\n", &["line 3", "name is empty"]),
        ("name\nada\n=cmd()\n", &["line 3", "letters, digits"]),
        ("name\nada\nben\nAda\n", &["lines 2 and 4"]),
        (&format!("name\n{too_many}"), &["over 1000 people"]),
    ];
    for (file, complaints) in cases {
        fs::write(world.path("people.csv"), file).unwrap();
        assert_has(&server.outboard("token create --from-csv people.csv").error(), complaints);
    }
    assert_has(&server.outboard("token create ada --from people.csv").error(), &["--from-csv"]);
    assert_eq!(limits(&server), json!([]));
}

#[test]
fn a_list_that_has_grown_adds_only_the_new_people() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let create = format!("token create --from-csv people.csv --server {}", server.token("ops --operator"));
    let ada = server.token("ada --weight 5");
    let crowd: String = (0..998).map(|number| format!("A Person,person{number},p{number}@example.com,\n")).collect();
    let file = format!("Name,Username,E-mail,Role\nAda,ada,,operator\nBen,ben,=1+1,operator\n{crowd}");
    fs::write(world.path("people.csv"), file).unwrap();

    let Ended { out, err, .. } = world.outboard(&create).end();
    assert_has(&err, &["not used: Name, Role", "that they have: ada;"]);
    assert!(out.starts_with("name,email,address\nben,'=1+1,outboard://"), "{out}{err}");
    assert_eq!(out.lines().count(), 1000);
    assert_eq!(server.outboard("token list").ok().matches("operator").count(), 1);
    world.outboard(&format!("gpus --server {ada}")).ok();

    assert_eq!(world.outboard(&format!("{create} --replace")).ok().lines().count(), 1001);
    assert_has(&world.outboard(&format!("gpus --server {ada}")).error(), &["wrong or revoked"]);
    assert_eq!(limits(&server)[1], json!(["ada", null, 5, null]));
}
