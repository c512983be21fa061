//! The HTTP API and the metrics, through curl.

use std::fs;

use serde_json::{Value, json};

use crate::membership::{ONE_CARD, join_as, kill, member};
use crate::watch::holder;
use crate::world::*;

fn world_with_curl() -> Option<World> {
    let world = World::new();
    if !world.command("sh").args(["-c", "command -v curl"]).end().status.success() {
        assert!(std::env::var_os("CI").is_none(), "CI needs curl; install it");
        eprintln!("skipped: there is no curl");
        return None;
    }
    Some(world)
}

/// The status, the headers and the body.
fn curl(world: &World, arguments: &[&str]) -> (u16, String, String) {
    let answer = world.command("curl").args(["-qsSi", "--noproxy", "*"]).args(arguments).ok();
    let (head, body) = answer.split_once("\n\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), head.into(), body.into())
}

/// Over TLS, trusting only what `outboard dashboard --certificate` gives. `address` may be empty.
fn call(world: &World, server: &Server, address: &str, method: &str, path: &str) -> (u16, String) {
    fs::write(world.path("server.pem"), server.outboard("dashboard --certificate").ok()).unwrap();
    let (way, url) = (format!("outboard:443:{}", server.endpoint), format!("https://outboard{path}"));
    let mut arguments = vec!["--cacert", "server.pem", "--connect-to", &way, "-X", method, &url];
    if !address.is_empty() {
        arguments.extend(["--oauth2-bearer", token_of(address)]);
    }
    let (status, _, body) = curl(world, &arguments);
    (status, body)
}

#[track_caller]
fn assert_fits(value: &Value, schema: &Value, document: &Value) {
    if let Some(reference) = schema["$ref"].as_str() {
        return assert_fits(value, document.pointer(&reference[1..]).unwrap(), document);
    }
    let fits = |kind: &Value| match kind.as_str().unwrap() {
        "integer" => value.is_u64(),
        "number" => value.is_number(),
        "string" => value.is_string(),
        "boolean" => value.is_boolean(),
        "null" => value.is_null(),
        "object" => value.is_object(),
        _ => value.is_array(),
    };
    let kinds = schema["type"].as_array().cloned().unwrap_or(vec![schema["type"].clone()]);
    assert!(kinds.iter().any(fits), "{value} is not {schema}");
    for name in schema["required"].as_array().into_iter().flatten().map(|name| name.as_str().unwrap()) {
        assert_fits(
            value.get(name).unwrap_or_else(|| panic!("{value} lacks {name}")),
            &schema["properties"][name],
            document,
        );
    }
    value.as_array().into_iter().flatten().for_each(|item| assert_fits(item, &schema["items"], document));
}

#[test]
fn every_route_answers_as_the_openapi_document_says_and_needs_the_token_it_says() {
    let Some(world) = world_with_curl() else { return };
    let server = world.serve("s", "--simulate 2");
    let (_ada, _) = holder(&world, &server, "ada", 64, "train");
    let operator = server.token("root --operator");
    let document: Value = serde_json::from_str(&call(&world, &server, "", "GET", "/openapi.json").1).unwrap();
    let id = server.sessions()[0]["id"].as_str().unwrap().to_owned();
    let mut operations = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        operations.extend(methods.as_object().unwrap().iter().map(|(method, operation)| (path, method, operation)));
    }
    assert_eq!(operations.len(), 20);
    // What is made is then changed and deleted. The session moves before the server drains.
    let stage = |method: &str| ["get", "post", "patch", "delete"].iter().position(|it| *it == method);
    operations.sort_by_key(|(path, method, _)| (stage(method), path.ends_with("drain")));
    for (path, method, operation) in operations {
        let query = if path.ends_with("tokens") { "?name=lab%2Fcleo" } else { "" };
        let target = path.replace("{id}", &id) + query;
        let ask = |address| call(&world, &server, address, &method.to_uppercase(), &target);
        let refused = if operation["security"] == json!([]) { 200 } else { 401 };
        assert_eq!([ask("").0, ask("outboard://wrong@").0], [refused; 2], "{path}");
        let (status, body) = ask(&operator);
        assert_eq!(status, 200, "{path}: {body}");
        if let Some(content) = operation["responses"]["200"]["content"].get("application/json") {
            assert_fits(&serde_json::from_str(&body).unwrap(), &content["schema"], &document);
        }
    }
    assert_eq!(server.sessions().len(), 0);
}

#[test]
fn each_server_shows_the_whole_pool_with_only_the_callers_rights() {
    let Some(world) = world_with_curl() else { return };
    let head = world.serve("head", ONE_CARD);
    let [root, ben] = ["root --operator", "ben"].map(|it| head.token(it));
    let other = member(&world, &head, "member", ONE_CARD);
    let ada = join_as(&world, &head, "ada", 2);
    let mut clients = [world.client(""), world.client("")];
    let _waiting = world.run("--exclusive", "").start();
    let id = other.sessions()[0]["id"].as_str().unwrap().to_owned();
    let get = |address: &str, path: &str| call(&world, &other, address, "GET", path).1;
    eventually("the job waits", || get(&root, "/api/v1/queue").contains("\"ada\""));
    eventually("both have usage", || get(&root, "/api/v1/pool/usage").matches("\"ada\"").count() >= 2);
    for path in ["/api/v1/pool", "/api/v1/pool/usage", "/metrics/pool"] {
        assert_has(&get(&ada, path), &["\"ada\"", &head.endpoint, &other.endpoint]);
        assert!(!get(&ben, path).contains("\"ada\""), "{path}");
    }
    assert_eq!(get(&ben, "/api/v1/queue"), "{\"jobs\":[],\"waiting\":1}\n");
    let metrics = get(&root, "/metrics/pool");
    for server in [&head, &other] {
        assert_has(&metrics, &[&format!("outboard_gpu_sessions{{server=\"{}\",gpu=\"0\"}} 1\n", server.endpoint)]);
    }
    assert_has(&metrics, &["outboard_head_up 1\n", "outboard_tenant_queue_jobs{tenant=\"ada\"} 1\n"]);
    assert_eq!(metrics.matches("# TYPE outboard_gpu_sessions ").count(), 1);
    assert_has(&world.outboard("top").ok(), &["All 2 servers: 2 GPUs, 0 idle"]);

    let there = format!("server={}", other.endpoint);
    let (unused_port, _held) = dead_port();
    for (address, method, path, status, said) in [
        (&ben, "DELETE", format!("/api/v1/sessions/{id}?{there}"), 404, "no such session"),
        (&ben, "POST", format!("/api/v1/sessions/{id}/park?{there}"), 404, "no such session"),
        (&ben, "POST", format!("/api/v1/sessions/{id}/move?{there}"), 404, "no such session"),
        (&ben, "POST", format!("/api/v1/drain?{there}"), 403, "only an operator"),
        (&ben, "GET", "/api/v1/tokens".into(), 403, "only an operator"),
        (&ben, "PATCH", "/api/v1/tokens?name=ben&weight=9".into(), 403, "only an operator"),
        (&root, "POST", format!("/api/v1/drain?server=127.0.0.1:{unused_port}"), 404, "no such server"),
        (&root, "POST", format!("/api/v1/sessions/{id}/move?{there}&gpu=--help"), 400, "numbers of GPUs"),
        (&root, "POST", format!("/api/v1/sessions/{id}/move?{there}&gpu=0"), 409, "there already"),
        (&root, "POST", "/api/v1/tokens?name=cleo&memroy=1G".into(), 400, "only name, memory"),
        (&root, "POST", "/api/v1/tokens?name=%3Cb%3E".into(), 400, "a name is"),
        (&root, "GET", "/api/v1/pool/usage?to=2023-02-29".into(), 400, "not a day"),
    ] {
        let answer = call(&world, &head, address, method, &path);
        assert!(answer.0 == status && answer.1.contains(said), "{path}: {answer:?}");
    }
    assert!(clients.iter_mut().all(|client| client.ask("check") == "ok"));
    let on_member = format!("outboard://{}@{}", token_of(&root), other.token("own").split_once('@').unwrap().1);
    assert_has(&world.outboard(&format!("token create cleo --server {on_member}")).error(), &["needs the pool's head"]);

    let endpoint = kill(head);
    assert_has(&get(&root, "/metrics/pool"), &["outboard_head_up 0\n", &format!("up{{server=\"{endpoint}\"}} 0\n")]);
    assert_has(&get(&root, "/api/v1/pool/usage"), &[&format!("the usage of {endpoint} is missing")]);
}

#[test]
fn over_http_a_tenant_sees_and_ends_only_its_own_and_an_operator_everything() {
    let Some(world) = world_with_curl() else { return };
    let server = world.serve("s", "--simulate 1");
    let (_ada, ada) = holder(&world, &server, "ada", 64, "train\"} 1\nforged");
    let (mut ben, _) = holder(&world, &server, "ben", 32, "infer");
    let operator = server.token("root --operator");
    let get = |address: &str, path| call(&world, &server, address, "GET", path).1;
    for path in ["/api/v1/sessions", "/api/v1/timeline", "/api/v1/usage", "/metrics"] {
        assert_has(&get(&operator, path), &["\"ada\"", "\"ben\""]);
        let own = get(&ada, path);
        assert!(own.contains("\"ada\"") && !own.contains("\"ben\""), "{own}");
    }

    let metrics = get(&operator, "/metrics");
    let expected = [
        "outboard_gpu_sessions{gpu=\"0\"} 2\n",
        "outboard_gpu_memory_used_bytes{gpu=\"0\"} 100663296\n",
        "outboard_tenant_memory_bytes{tenant=\"ben\",gpu=\"0\"} 33554432\n",
        "# TYPE outboard_tenant_gpu_seconds_total counter\n",
    ];
    assert_has(&metrics, &expected);
    for line in metrics.lines().filter(|line| !line.starts_with("# ")) {
        assert!(line.starts_with("outboard_") && line.rsplit(' ').next().unwrap().parse::<f64>().is_ok(), "{line}");
    }

    let bens = format!("/api/v1/sessions/{}", server.sessions()[1]["id"].as_str().unwrap());
    assert_eq!((call(&world, &server, &ada, "DELETE", &bens).0, ben.ask("check")), (404, "ok".into()));
    assert_eq!((call(&world, &server, &operator, "DELETE", &bens).0, server.sessions().len()), (200, 1));
    server.outboard("token revoke ada").ok();
    assert_has(&get(&ada, "/metrics"), &["wrong or revoked"]);
}

#[test]
fn without_tls_a_token_and_the_page_stay_on_this_host() {
    let Some(world) = world_with_curl() else { return };
    let server = world.serve("s", "--simulate 1 --advertise gpu.example");
    let address = server.token("ada");
    let plain = |host: &str, path: &str, more: &[&str]| {
        let (host, url) = (format!("Host: {host}"), format!("http://{}{path}", server.endpoint));
        curl(&world, &[&["-H", &host, &url], more].concat())
    };
    let token = ["--oauth2-bearer", token_of(&address)];
    assert_eq!(plain("localhost", "/metrics", &token).0, 200);
    assert_has(&plain("localhost", "/", &[]).1, &["HTTP/1.1 200", "Content-Security-Policy: default-src 'none'"]);
    let (status, _, body) = plain("gpu.example:7", "/metrics", &token);
    assert!(status == 403 && body.contains("in the clear"), "{body}");
    assert_has(&plain("gpu.example:7", "/", &[]).1, &["HTTP/1.1 307", "Location: https://gpu.example:7/"]);
    assert_eq!([plain("gpu.example", "/dashboard.js", &[]).0, plain("gpu.example", "/health", &[]).0], [403, 200]);

    let own_user = curl(&world, &["--unix-socket", &server.unix["unix:".len()..], "http://localhost/api/v1/server"]);
    assert_has(&own_user.2, &["\"operator\":true"]);
    assert_has(&server.outboard("dashboard").ok(), &["https://gpu.example:", address.rsplit('/').next().unwrap()]);
    assert!(!server.process.errors().contains(token_of(&address)));
}

#[test]
fn health_follows_draining_and_bad_requests_are_told_why() {
    let Some(world) = world_with_curl() else { return };
    let server = world.serve("s", "--simulate 1");
    let address = server.token("ada");
    let ask = |method, path| call(&world, &server, &address, method, path);
    assert_eq!(ask("GET", "/health"), (200, "{\"status\":\"ok\"}\n".into()));
    server.outboard("drain").ok();
    assert_eq!(ask("GET", "/health"), (503, "{\"status\":\"draining\"}\n".into()));
    for (method, path, status, said) in [
        ("GET", "/tokens.json", 404, "/openapi.json"),
        ("POST", "/metrics", 405, "GET"),
        ("GET", "/api/v1/timeline?seconds=-1", 400, "whole number"),
        ("GET", "/api/v1/usage?to=2023-02-29", 400, "not a day"),
    ] {
        let answer = ask(method, path);
        assert!(answer.0 == status && answer.1.contains(said), "{path}: {answer:?}");
    }
    let (long, url) = (format!("Cookie: {}", "x".repeat(40_000)), format!("http://{}/", server.endpoint));
    assert_has(&curl(&world, &["-H", &long, &url]).2, &["limit", "32768 bytes"]);
}
