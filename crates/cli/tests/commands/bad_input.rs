//! Bad addresses, bad arguments and bad messages: each gets a clear refusal, and harms nothing else.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixListener;
use std::time::Instant;

use outboard_link::ControlConnection;
use outboard_protocol::control::{self, Answer, Hello, Reason, Refusal, Version, Welcome};
use serde_json::{Value, json};

use crate::world::*;

#[test]
fn a_bad_address_gets_one_line_with_cause_and_remedy_and_no_token() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let good = server.token("ada");
    let at = |endpoint: &str| good.replace(&server.endpoint, endpoint);
    let ((port, _held), silent) = (dead_port(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (dead, silent_at) = (format!("127.0.0.1:{port}"), silent.local_addr().unwrap().to_string());
    let cases = [
        (at(&dead), Some("port"), [dead.as_str(), "nothing listens", "outboard serve"]),
        (at(&silent_at), Some("port"), [&silent_at, "nothing answered", "check"]),
        (at("gpu.invalid:1"), Some("name"), ["gpu.invalid:1", "not known", "spelling"]),
        (good.replace('@', "0@"), Some("token"), [&server.endpoint, "token is wrong", "new address"]),
        (
            format!("{}{}", &good[..good.len() - 64], "0".repeat(64)),
            Some("certificate"),
            [&server.endpoint, "fingerprint", "new address"],
        ),
        (format!("unix:{}", world.path("none.sock")), Some("port"), ["none.sock", "nothing listens", "outboard serve"]),
        (good[..good.len() - 9].to_owned(), None, ["fingerprint", "64", "copy it whole"]),
        (good.replace("outboard:", "http:"), None, ["must look like", "outboard://", "unix:PATH"]),
    ];
    world.outboard("lib lib").ok();
    outboard_base::threads::at_once(&cases, |(address, step, parts)| {
        let program = world.bare(address, "check").end();
        assert!(program.out.starts_with("error ") && program.status.code() == Some(1), "{}", program.out);
        for line in [
            program.err,
            world.run(&format!("--server {address}"), "").error(),
            world.outboard(&format!("join {address}")).error(),
        ] {
            assert_has(&line, parts);
            assert!(line.lines().count() == 1 && !line.contains(token_of(&good)), "{line}");
        }
        let doctor = world.outboard(&format!("doctor --server {address}")).end();
        assert_has(doctor.out.lines().last().unwrap(), &[&format!("FAIL  {}", step.unwrap_or("pool")), parts[1]]);
        assert!(!doctor.status.success() && !doctor.out.contains(token_of(&good)));
    });
    assert!(!world.pool_file().exists());
    assert!(!server.process.errors().contains(token_of(&good)));
}

#[test]
fn bad_arguments_are_refused_by_name() {
    let world = World::new();
    let cases = [
        ("serve --simulate 1 --gpu-memory 8", "leave out the unit"),
        ("serve --simulate 1 --gpu-memory lots", "512M, 8G"),
        ("serve --simulate 0", "--simulate"),
        ("serve --skip-unknown-kernels", "--simulate"),
        ("serve --listen 127.0.0.1", "0.0.0.0:7462"),
        ("token create a --memory 150%", "at most 100"),
        ("token create a --weight 0", "--weight"),
        ("token create a --expires soon", "12h"),
        ("token create local", "choose another"),
        ("token create a;b", "letters, digits"),
        ("token revoke nobody", "token list"),
        ("run --gpus 0 true", "\"all\""),
        ("run --min-memory 50% true", "percentage"),
        ("run --simulate 1 --server unix:s true", "cannot be used with"),
        ("run --server unix:s --gpu-memory 1G true", "--min-memory"),
        ("join ssh://-oProxyCommand", "ssh://USER@HOST"),
        ("gpus outboard://secret@host.invalid:1/00", "unexpected argument"),
    ];
    for (arguments, complaint) in cases {
        let ended = world.outboard(arguments).end();
        assert!(!ended.status.success() && ended.out.is_empty() && !ended.err.contains("secret"), "{arguments}");
        assert_has(&ended.err, &[complaint]);
    }
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let listen = format!("serve --simulate 1 --listen {}", taken.local_addr().unwrap());
    assert_has(&world.outboard(&listen).error(), &["cannot listen on 127.0.0.1:", "--listen"]);
    let deep = format!("serve --simulate 1 --listen 127.0.0.1:0 --state-dir {}", "d".repeat(120));
    assert_has(&world.outboard(&deep).error(), &["short path"]);
}

/// A control connection that sends what it is told.
pub struct Raw(pub ControlConnection);

impl Raw {
    pub fn dial(address: &str) -> Raw {
        let mut control = outboard_link::dial(&address.parse().unwrap()).unwrap();
        control.set_deadline(Some(Instant::now() + PATIENCE));
        Raw(control)
    }

    pub fn greeted(address: &str) -> Raw {
        let (mut raw, token) = (Raw::dial(address), address.starts_with("outboard:").then(|| token_of(address)));
        raw.exchange(&json!({ "versions": Version::ours(), "token": token })).unwrap();
        raw
    }

    pub fn exchange(&mut self, message: &Value) -> Answer<Value> {
        let mut bytes = Vec::new();
        control::encode(message, &mut bytes);
        self.answer_to(&bytes)
    }

    fn answer_to(&mut self, bytes: &[u8]) -> Answer<Value> {
        self.0.write_all(bytes).and_then(|()| self.0.flush()).unwrap();
        control::read(&mut self.0, control::MAX_ANSWER_BYTES).unwrap()
    }

    fn is_closed(&mut self) -> bool {
        !matches!(self.0.read(&mut [0]), Ok(1))
    }
}

#[test]
fn a_protocol_mismatch_names_both_versions_on_either_side() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let future = Version { release: "9.9.9".into(), protocol: 9 };
    let both = ["9.9.9", env!("CARGO_PKG_VERSION")];
    let refusal = Raw::dial(&server.unix).exchange(&json!({ "versions": future })).unwrap_err();
    assert_has(&refusal.message, &[both[0], both[1], "upgrade the server"]);

    let (listener, address) =
        (UnixListener::bind(world.path("future")).unwrap(), format!("unix:{}", world.path("future")));
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            socket.read_exact(&mut [0; outboard_link::PREAMBLE_BYTES]).unwrap();
            control::read::<Hello>(&mut socket, control::MAX_HELLO_BYTES).unwrap();
            let mut bytes = Vec::new();
            control::encode(&Answer::Ok(Welcome { version: future.clone(), ..Welcome::default() }), &mut bytes);
            socket.write_all(&bytes).unwrap();
        }
    });
    assert_has(&world.bare(&address, "check").error(), &[&address, both[0], both[1], "upgrade the client"]);
    assert_has(&world.outboard(&format!("doctor --server {address}")).end().out, &["FAIL  versions"]);
}

#[test]
fn a_newer_clients_fields_are_ignored_and_its_requests_refused_by_name() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut raw = Raw::dial(&server.unix);
    let newer = Version { release: "2.0.0".into(), ..Version::ours() };
    raw.exchange(&json!({ "versions": newer, "wish": [] })).unwrap();
    let Refusal { reason, message } = raw.exchange(&json!({ "ask": "migrate", "with": {} })).unwrap_err();
    assert_eq!(reason, Reason::Unsupported);
    assert_has(&message, &["\"migrate\"", "2.0.0", env!("CARGO_PKG_VERSION")]);
    let list = raw.exchange(&json!({ "ask": "gpus", "with": { "verbose": true } })).unwrap();
    assert_eq!(list["gpus"][0]["card"]["name"], "Simulated GPU");
}

#[test]
fn a_malformed_message_ends_only_its_own_connection() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2");
    let address = server.token("ada");
    let mut bystander = world.client(&format!("--server {address}"));
    for address in [&address, &server.unix] {
        let refusal = Raw::dial(address).answer_to(&5000u32.to_le_bytes()).unwrap_err();
        assert_has(&refusal.message, &["limit of 4096"]);
        let deep = [&1000u32.to_le_bytes()[..], &[b'['; 1000]].concat();
        for (bytes, reason) in [
            (&b"\xff\xff\xff\xff"[..], Reason::Limit),
            (b"\x03\0\0\0{\xff}", Reason::Malformed),
            (&deep, Reason::Malformed),
        ] {
            let mut raw = Raw::greeted(address);
            assert_eq!(raw.answer_to(bytes).unwrap_err().reason, reason);
            assert!(raw.is_closed());
        }
        let mut raw = Raw::greeted(address);
        let requests = [
            ("open", json!({ "gpus": "all" }), Reason::Malformed),
            ("open", json!({ "gpus": [] }), Reason::Malformed),
            ("open", json!({ "gpus": [1, 1] }), Reason::Malformed),
            ("open", json!({ "gpus": [2] }), Reason::NotFound),
            ("place", json!({ "candidates": [0], "count": 2 }), Reason::Malformed),
        ];
        for (ask, with, reason) in requests {
            assert_eq!(raw.exchange(&json!({ "ask": ask, "with": with })).unwrap_err().reason, reason);
        }
    }
    assert_eq!((bystander.ask("check").as_str(), server.sessions().len()), ("ok", 1));
}

#[test]
fn a_malformed_call_ends_only_its_own_session() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut bystander = world.client(&format!("--server {}", server.unix));
    let (open, mut sockets) = (control::Open { gpus: vec![0], ..Default::default() }, Vec::new());
    let mut connection = outboard_pool::Connection::open(&server.unix.parse().unwrap()).unwrap();
    connection.ask_within(&open, PATIENCE, &mut sockets).unwrap();
    let mut link = outboard_link::Link::shared_memory_client(sockets.pop().unwrap(), PATIENCE).unwrap();
    link.writer.send(&[&[0xff; 100]]).unwrap();
    eventually("that session ends", || server.sessions().len() == 1);
    assert_eq!(bystander.ask("check"), "ok");
}

#[test]
fn silent_and_nonsense_connections_keep_no_client_out() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let options = format!("--server {}", server.token("ada"));
    let mut early = world.client(&options);
    let openings: [&[u8]; 4] = [b"", b"OUTB", &outboard_link::Preamble::Control.to_bytes(), b"GET / HTTP/1.1\r\n\r\n"];
    let connect = |opening: &&[u8]| {
        let mut socket = TcpStream::connect(&server.endpoint).unwrap();
        socket.write_all(opening).unwrap();
        socket
    };
    let strangers: Vec<_> = openings.iter().cycle().take(600).map(connect).collect();
    assert_eq!(world.run(&options, "check").ok(), "ok\nok\n");
    assert_eq!(early.ask("check"), "ok");
    let sockets = std::fs::read_dir(format!("/proc/{}/fd", server.process.pid())).unwrap().count();
    assert!(sockets < 256 + 64, "the server holds {sockets} descriptors");
    for mut stranger in strangers {
        stranger.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_ne!(
            stranger.read_to_end(&mut Vec::new()).map_err(|error| error.kind()),
            Err(std::io::ErrorKind::WouldBlock)
        );
    }
    assert_eq!(early.ask("check"), "ok");
}

#[test]
fn sessions_past_a_limit_are_refused_with_the_limit() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --max-sessions 3 --max-tenant-sessions 2");
    let [ada, ben] = ["ada", "ben"].map(|name| format!("--server {}", server.token(name)));
    let mut clients = vec![world.client(&ada), world.client(&ada)];
    assert_has(&world.run(&ada, "check").error(), &["ada is at the limit of 2 sessions", "--max-tenant-sessions"]);
    clients.push(world.client(&ben));
    assert_has(&world.run(&ben, "check").error(), &["the server is at the limit of 3 sessions", "--max-sessions"]);
    clients.remove(0).finish();
    eventually("there is room", || server.sessions().len() == 2);
    assert_eq!(world.run(&ben, "check").ok(), "ok\nok\n");
}
