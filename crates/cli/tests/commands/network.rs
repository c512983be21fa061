//! Programs on networks that change, fall silent and drop idle connections. The networks are the tests' own.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use crate::world::*;

/// A network namespace, which lasts as long as the process that made it.
pub struct Machine<'a>(&'a World, Running);

impl Machine<'_> {
    pub fn new(world: &World) -> Machine<'_> {
        let mut holder = world.command("unshare").args(["--net", "sh", "-c", "echo ready; exec cat"]).start();
        assert_eq!(holder.line(), "ready");
        Machine(world, holder)
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = self.0.command("nsenter");
        command.args(["--net", "--target", &self.1.pid().to_string(), program]).args(arguments.split_whitespace());
        command
    }

    /// Joins this machine to another with a cable, which each knows by the name given for it.
    pub fn connect(&self, name: &str, other: &Machine, others_name: &str) {
        self.ip(&format!("link add {name} type veth peer name {others_name} netns {}", other.1.pid()));
    }

    pub fn ip(&self, arguments: &str) {
        self.command("ip", arguments).ok();
    }

    fn client(&self, options: &str) -> Running {
        let mut client = self.command(OUTBOARD, &format!("run {options} --")).arg(puppet()).start();
        assert_eq!(client.line(), "ok");
        client
    }
}

pub fn has_namespaces(world: &World) -> bool {
    let mut trial = world.command("unshare");
    let works = trial.args("--net ip link add name one type veth peer name two".split(' ')).end().status.success();
    if !works {
        eprintln!("skipped: network namespaces need root and iproute2");
    }
    works
}

/// A server at 192.0.2.1, its machine, and a client's machine at 192.0.2.2, with one cable between them.
fn two_machines(world: &World) -> Option<(Server<'_>, Machine<'_>, Machine<'_>)> {
    if !has_namespaces(world) {
        return None;
    }
    let (far, near) = (Machine::new(world), Machine::new(world));
    far.connect("cable", &near, "cable");
    for (machine, host) in [(&far, 1), (&near, 2)] {
        machine.ip(&format!("address add 192.0.2.{host}/24 dev cable"));
        machine.ip("link set cable up");
    }
    let server =
        world.started("s", &mut far.command(OUTBOARD, "serve --simulate 1 --gpu-memory 1G --listen 192.0.2.1:0"));
    Some((server, far, near))
}

#[test]
fn a_program_goes_on_when_its_address_changes_and_when_its_link_falls_silent() {
    let world = World::new();
    let Some((server, far, near)) = two_machines(&world) else { return };
    let mut client = near.client(&format!("--server {}", server.token("ada")));
    assert_eq!([client.ask("hold=512"), client.ask("check")], ["ok", "ok"]);
    let worker = server.worker_of(&client);

    near.ip("address del 192.0.2.2/24 dev cable");
    client.say("check");
    near.ip("address add 192.0.2.3/24 dev cable");
    assert_eq!(client.line(), "ok");
    assert_has(&far.command("ss", "-Htn state established").ok(), &["192.0.2.3:"]);

    // Longer than three heartbeats, so that both ends give the connection up.
    far.ip("link set cable down");
    client.say("check");
    std::thread::sleep(Duration::from_secs(10));
    far.ip("link set cable up");
    assert_eq!([client.line(), client.ask("check")], ["ok", "ok"]);
    assert_eq!(server.worker_of(&client), worker);
    assert_eq!(client.finish().err, "");
}

#[test]
fn a_client_that_vanishes_gives_its_memory_back_whether_idle_or_owed_a_reply() {
    let world = World::new();
    let Some((server, _far, near)) = two_machines(&world) else { return };
    let options = format!("--server {} --keep 8s", server.token("ada"));
    let [mut idle, mut owed] = [(); 2].map(|()| near.client(&options));
    assert_eq!([idle.ask("hold=400"), owed.ask("hold=400")], ["ok", "ok"]);

    // The request arrives while the worker is stopped, so that its reply leaves only when nobody can acknowledge it.
    let worker = server.worker_of(&owed);
    signal(worker, Signal::STOP);
    owed.say("memory");
    std::thread::sleep(Duration::from_millis(500));
    near.ip("address del 192.0.2.2/24 dev cable");
    signal(worker, Signal::CONT);
    eventually("both sessions end", || server.sessions().is_empty());
    assert_eq!(server.gpus()[0]["free_bytes"], 1u64 << 30);
    assert!(owed.line().starts_with("error ") && idle.ask("check").starts_with("error "));
    for client in [idle, owed] {
        let errors = client.finish().err;
        assert!(errors.contains(&server.endpoint) && errors.lines().count() == 1, "{errors}");
    }
}

#[test]
fn an_idle_link_stays_open_through_a_relay_that_drops_quiet_connections() {
    const IDLE_LIMIT: Duration = Duration::from_secs(5);
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let (relay, dropped) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let address = server.token("ada").replace(&server.endpoint, &relay.local_addr().unwrap().to_string());
    let (endpoint, count) = (server.endpoint.clone(), dropped.clone());
    let carry = move |mut from: TcpStream, mut to: TcpStream| {
        let (mut bytes, count) = ([0; 4096], count.clone());
        from.set_read_timeout(Some(IDLE_LIMIT)).unwrap();
        std::thread::spawn(move || {
            let failure = loop {
                match from.read(&mut bytes) {
                    Ok(len @ 1..) if to.write_all(&bytes[..len]).is_ok() => {}
                    other => break other.err().map(|error| error.kind()),
                }
            };
            count.fetch_add(usize::from(failure == Some(ErrorKind::WouldBlock)), SeqCst);
            to.shutdown(Shutdown::Both)
        });
    };
    std::thread::spawn(move || {
        for near in relay.incoming().flatten() {
            let far = TcpStream::connect(&endpoint).unwrap();
            carry(near.try_clone().unwrap(), far.try_clone().unwrap());
            carry(far, near);
        }
    });
    let mut client = world.client(&format!("--server {address}"));
    assert_eq!(client.ask("check"), "ok");
    std::thread::sleep(IDLE_LIMIT + Duration::from_secs(2));
    assert_eq!((client.ask("check").as_str(), dropped.load(SeqCst)), ("ok", 0));
}

#[test]
fn a_server_that_stays_dead_gives_a_program_across_a_network_an_error_and_one_line() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --max-outage 1s");
    let mut client = world.client(&format!("--server {}", server.token("ada")));
    let worker = server.worker_of(&client);
    signal(server.process.pid(), Signal::KILL);
    eventually("the worker is gone", || !is_running(worker));
    assert_eq!([client.ask("check"), client.ask("check")], ["error 46"; 2]);
    let errors = client.finish().err;
    assert_has(&errors, &[&server.endpoint, "nothing listens"]);
    assert_eq!(errors.lines().count(), 1);
    assert_has(&server.process.errors(), &["opened by ada"]);
}

#[test]
fn a_server_grants_only_as_much_keep_as_it_allows_and_says_so() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --max-keep 5s");
    let client = world.client(&format!("--server {} --keep 1h", server.token("ada")));
    assert_has(&client.errors(), &["at most 5s", "--max-keep"]);
    signal(client.pid(), Signal::STOP);
    eventually("the session ends", || server.sessions().is_empty());
}
