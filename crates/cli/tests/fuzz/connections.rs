//! What reaches the server itself: openings, control messages and HTTP. Another tenant works on throughout.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Instant;

use outboard_link::{ControlConnection, Preamble, SessionId};
use outboard_protocol::control::{self, Answer, Reason, Version};
use serde_json::{Value, json};

use crate::mutate::fuzz;
use crate::world::*;

const JSON_WORDS: &[&str] =
    &["null", "true", "-1", "1e999", "0.5", "[]", "{}", "[", "\"", "\\u0000", "\\ud800", ",", "é"];

/// A tenant with work on the server, which nothing that another sends may disturb.
pub struct Bystander(Running, String);

impl Bystander {
    pub fn on(world: &World, server: &Server) -> Bystander {
        let client = world.client(&format!("--server {}", server.token("bystander")));
        Bystander(client, server.sessions()[0]["id"].as_str().unwrap().into())
    }

    pub fn check(&mut self) {
        assert_eq!(self.0.ask("check"), "ok");
    }

    /// A panic on one of the server's threads would end only that connection, so the log is the evidence.
    fn conclude(mut self, server: &Server) {
        self.check();
        let log = server.process.errors();
        assert!(!log.contains("panicked"), "{log}");
    }
}

fn dial(address: &str) -> ControlConnection {
    let mut control = outboard_link::dial(&address.parse().unwrap()).unwrap();
    control.set_deadline(Some(Instant::now() + PATIENCE));
    control
}

fn exchange(control: &mut ControlConnection, message: &[u8]) -> Answer<Value> {
    control.set_deadline(Some(Instant::now() + PATIENCE));
    control
        .write_all(&[&(message.len() as u32).to_le_bytes(), message].concat())
        .and_then(|()| control.flush())
        .unwrap();
    control::read(control, control::MAX_ANSWER_BYTES).expect("every message gets an answer")
}

fn hello(address: &str) -> String {
    json!({ "versions": Version::ours(), "token": token_of(address) }).to_string()
}

#[test]
fn a_hello_is_welcomed_only_with_the_token() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let (bystander, address) = (Bystander::on(&world, &server), server.token("ada"));
    fuzz(300, &[hello(&address)], JSON_WORDS, |message| {
        let answer = exchange(&mut dial(&address), message);
        assert!(answer.is_err() || String::from_utf8_lossy(message).contains(token_of(&address)));
        answer.is_ok()
    });
    bystander.conclude(&server);
    assert!(!server.process.errors().contains(token_of(&address)));
}

#[test]
fn every_control_request_is_answered_and_reveals_no_other_tenant() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2 --max-tenant-sessions 3");
    let (bystander, address) = (Bystander::on(&world, &server), server.token("ada"));
    let process = json!({ "command": "train", "host": "desk", "pid": 7, "pid_namespace": 9, "job": "j" });
    let requests = [
        ("ping", json!({})),
        ("gpus", json!({})),
        ("place", json!({ "candidates": [0, 1], "count": 1, "job": "j" })),
        ("open", json!({ "gpus": [1, 0], "process": process, "keep_seconds": 1 })),
        ("sessions", json!({})),
        ("kill", json!({ "session": bystander.1 })),
        ("drain", json!({ "cancel": false })),
        ("stop", json!({})),
        ("timeline", json!({ "seconds": 60 })),
        ("tenant-usage", json!({ "from": "2024-01-31", "to": "2999-12-31" })),
        ("site", json!({})),
        (<outboard_protocol::control::nvml::Usage as control::Request>::NAME, json!({ "gpu": 1, "caller": process })),
    ];
    let seeds = requests.each_ref().map(|(ask, with)| json!({ "ask": ask, "with": with }).to_string());
    let words = [JSON_WORDS, &requests.map(|(ask, _)| ask)].concat();
    // The server's own socket takes a token too, and needs no handshake after each malformed message.
    let greeted = || {
        let mut control = dial(&server.unix);
        exchange(&mut control, hello(&address).as_bytes()).unwrap();
        control
    };
    let mut control = greeted();
    fuzz(4000, &seeds, &words, |message| {
        let answer = exchange(&mut control, message);
        assert!(!format!("{answer:?}").contains("bystander"), "{answer:?}");
        let understood = !answer.is_err_and(|it| matches!(it.reason, Reason::Malformed | Reason::Unsupported));
        if !understood {
            control = greeted();
        }
        understood
    });
    assert_eq!(server.gpus()[0]["draining"], false);
    bystander.conclude(&server);
}

/// What the server says to `bytes` before it hangs up. A reset counts as hanging up.
fn answer_to(server: &Server, bytes: &[u8]) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(&server.endpoint).unwrap(), Vec::new());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let _ = socket.write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write));
    let ended = socket.read_to_end(&mut answer).map_err(|error| error.kind());
    assert_ne!(ended, Err(std::io::ErrorKind::WouldBlock));
    String::from_utf8_lossy(&answer).into()
}

#[test]
fn an_opening_is_refused_or_dropped() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let bystander = Bystander::on(&world, &server);
    let seed = [&Preamble::Calls(SessionId([7; 16])).to_bytes()[..], b"\x16\x03\x01\x00\x04\x01\0\0\0"].concat();
    fuzz(1000, &[seed], &[], |bytes| answer_to(&server, bytes).starts_with("OUTBOARD"));
    bystander.conclude(&server);
}

#[test]
fn http_is_answered_or_dropped_and_reveals_no_other_tenant() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let (bystander, address) = (Bystander::on(&world, &server), server.token("ada"));
    let head = format!("HTTP/1.1\r\nHost: localhost:1\r\nAuthorization: Bearer {}\r\n\r\n", token_of(&address));
    let routes = ["/metrics", "/api/v1/timeline?seconds=60", "/api/v1/usage?from=2024-01-31&to=2999-12-31", "/health"];
    let seeds = routes.map(|route| format!("GET {route} {head}DELETE /api/v1/sessions/{} {head}", bystander.1));
    let words =
        ["\r\n", "\n", " ", "?", "&", "=", "%", "..", "/", ":", "é", "HEAD", "Content-Length: 5\r\n", "sessions"];
    fuzz(2000, &seeds, &words, |bytes| {
        let answer = answer_to(&server, bytes);
        assert!(!answer.contains("bystander") && !answer.contains(token_of(&address)), "{answer}");
        assert!(!answer.contains("HTTP/1.1 500"), "{answer}");
        answer.starts_with("HTTP/1.1 200")
    });
    bystander.conclude(&server);
}
