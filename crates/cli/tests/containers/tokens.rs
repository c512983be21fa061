//! Issuers, observers, the tokens of pods, and the guests' socket.

use std::fs;

use outboard_link::{Address, Fingerprint};
use outboard_pool::{Connection, ControlError};
use outboard_protocol::control::Reason;
use outboard_protocol::control::pods::{PodToken, SetPodTokens};
use serde_json::json;

use crate::world::*;

/// Its token is its name.
fn pod(name: &str) -> PodToken {
    let sha256 = Fingerprint::of(name.as_bytes()).to_string();
    PodToken {
        namespace: "team".into(),
        name: name.into(),
        sha256,
        gpus: vec![1],
        memory: Some("64M".into()),
        weight: 2,
        class: Default::default(),
    }
}

fn set(issuer: &str, node: &str, pods: Vec<PodToken>) -> Result<(), Option<Reason>> {
    let mut connection = Connection::open(&issuer.parse::<Address>().unwrap()).unwrap();
    connection.ask(&SetPodTokens { node: node.into(), pods }).map(drop).map_err(|error: ControlError| error.reason())
}

fn names(server: &Server) -> Vec<String> {
    let list = server.outboard("token list --json").json();
    list["tokens"].as_array().unwrap().iter().map(|token| token["name"].as_str().unwrap().into()).collect()
}

#[test]
fn a_pods_token_has_only_its_gpus_and_goes_with_its_list_or_its_issuer() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2");
    let issuer = server.token("plugin --issuer");
    let address = |name| issuer.replace(token_of(&issuer), name);
    set(&issuer, "one", vec![pod("a"), pod("b")]).unwrap();
    set(&issuer, "two", vec![pod("c")]).unwrap();
    let [mut a, mut c] = ["a", "c"].map(|name| world.client(&format!("--gpus all --server {}", address(name))));
    assert_eq!(uuids_seen(&a.ask("ids")), uuids_listed(&server.gpus()[1..]));
    assert_eq!(a.ask("memory"), "64 64 ok");
    let other = world.bare(&address("a"), "").env("OUTBOARD_DEVICES", format!("{}#0", server.endpoint)).end();
    assert_has(&other.err, &["not for GPU 0"]);

    set(&issuer, "one", vec![pod("b")]).unwrap();
    eventually("its session has ended", || server.sessions().len() == 1);
    assert_eq!((c.ask("check"), &server.sessions()[0]["tenant"]), ("ok".into(), &json!("pod:team/c")));
    assert_eq!(names(&server), ["plugin", "pod:team/c", "pod:team/b"]);
    server.outboard("token revoke plugin").ok();
    eventually("all sessions have ended", || server.sessions().is_empty());
    assert!(names(&server).is_empty());
}

#[test]
fn only_an_issuer_makes_pods_tokens_and_it_does_nothing_else() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2");
    let [issuer, observer, tenant] = ["plugin --issuer", "eye --observer", "ada"].map(|options| server.token(options));
    set(&issuer, "one", vec![pod("a")]).unwrap();
    for other in [observer, tenant, issuer.replace(token_of(&issuer), "a")] {
        assert_eq!(set(&other, "one", vec![pod("b")]), Err(Some(Reason::Forbidden)));
    }
    let bad = [
        pod("x/y"),
        PodToken { weight: 0, ..pod("b") },
        PodToken { memory: Some("lots".into()), ..pod("b") },
        PodToken { sha256: "b".into(), ..pod("b") },
    ];
    for token in bad {
        assert_eq!(set(&issuer, "one", vec![token]), Err(Some(Reason::Malformed)));
    }
    assert_eq!(names(&server), ["plugin", "eye", "ada", "pod:team/a"]);
    assert_has(&server.outboard("token list").ok(), &["issuer", "observer", "tenant", " pod "]);
    assert_has(&server.outboard("token create pod:team/a").error(), &["letters, digits"]);
    assert_has(&world.outboard(&format!("stop --server {issuer}")).error(), &["only an operator"]);
    assert_has(&world.run(&format!("--server {issuer}"), "").error(), &["runs no programs"]);
}

#[test]
fn an_observer_sees_every_tenant_and_changes_nothing() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut client = world.client(&format!("--server {}", server.token("ada")));
    let observer = server.token("eye --observer");
    let ask = |command: &str| world.outboard(&format!("{command} --server {observer}"));
    let session = ask("ps --json").json()["sessions"][0].clone();
    assert_eq!(session["tenant"], "ada");
    eventually("usage shows it", || ask("usage").ok().contains("ada"));
    assert!(!ask(&format!("kill {}", session["id"].as_str().unwrap())).end().status.success());
    assert_has(&ask("drain").error(), &["only an operator"]);
    assert_has(&world.bare(&observer, "").end().err, &["runs no programs"]);
    assert_eq!(client.ask("check"), "ok");
}

#[test]
fn a_token_from_a_file_is_stored_and_not_shown() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let (token, other) = ("0123456789abcdef".repeat(2), server.token("other"));
    for (name, text) in [("good", format!("\u{feff}{token}\r\n")), ("short", "abc".into()), ("address", other.clone())]
    {
        fs::write(world.path(name), text).unwrap();
    }
    assert_eq!(server.outboard("token create ada --from good").ok(), "Stored the token of ada\n");
    world.client(&format!("--server {}", other.replace(token_of(&other), &token)));
    assert_eq!(server.sessions().iter().filter(|session| session["tenant"] != "ada").count(), 0);
    let refusals =
        [("good", "already ada's"), ("short", "at least 32"), ("address", "only a token"), ("none", "cannot read")];
    for (file, part) in refusals {
        assert_has(&server.outboard(&format!("token create ben --from {file}")).error(), &[part]);
    }
    assert_eq!(names(&server), ["other", "ada"]);
}

#[test]
fn on_the_guests_socket_even_the_servers_user_needs_a_token() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    std::os::unix::fs::symlink(format!("{}/guests/outboard.sock", server.state), world.path("link")).unwrap();
    let options = format!("--server unix:{}", world.path("link"));
    assert_has(&world.outboard(&format!("gpus {options}")).error(), &["without a token"]);
    fs::write(world.path("link.token"), token_of(&server.token("ada"))).unwrap();
    let mut client = world.client(&options);
    let session = &server.sessions()[0];
    assert_eq!((&session["tenant"], &session["link"]), (&json!("ada"), &json!("shared-memory")));
    assert_eq!(client.ask("check"), "ok");
}
