//! Clients over TLS that end without a goodbye, and those that only look so.

use std::fs;
use std::io::copy;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use outboard_protocol::control::Open;

use super::OUT_OF_MEMORY;
use crate::world::*;

const CARD: &str = "--simulate 1 --gpu-memory 1G --swap 0";

/// A client that holds most of the card. Its session would outlive a broken connection for longer than a test waits.
fn holder(world: &World, server: &Server, address: &str) -> Running {
    let mut client =
        world.bare(address, "").envs([("OUTBOARD_KEEP", "10m"), ("OUTBOARD_MANAGED_MEMORY", "host")]).start();
    assert_eq!([client.line(), client.ask("hold=800")], ["ok", "ok"]);
    server.await_used_mib(800);
    client
}

fn await_hang_up(server: &Server) {
    eventually("the server has seen the hang-up", || server.gpus()[0]["used_bytes"].as_u64() < Some(800 << 20));
}

#[test]
fn a_new_program_gets_its_context_only_when_the_worker_of_a_dead_one_has_gone() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let address = server.token("ada");
    for killed in [true, false] {
        let mut first = holder(&world, &server, &address);
        let worker = server.worker_of(&first);
        if killed {
            signal(first.pid(), Signal::KILL);
        } else {
            first.say("_exit");
        }
        first.wait();
        let mut second = world.bare(&address, "").start();
        assert_eq!(second.line(), "ok");
        assert!(!is_running(worker));
        assert_eq!([second.ask("hold=800"), second.ask("check")], ["ok", "ok"]);
        second.finish();
    }
}

#[test]
fn a_running_program_waits_for_the_memory_of_a_killed_one() {
    let world = World::new();
    let server = world.serve("s", &format!("{CARD} --max-host-memory 100M"));
    let address = server.token("ada");
    // Each is the other's only obstacle: memory on the card, a heap that the driver takes, and memory on the host.
    for order in ["hold=800", "heap=1000", "managed=30"] {
        let mut first = holder(&world, &server, &address);
        let mut second = world.client_managing_on_host(&format!("--server {address}"));
        assert_eq!([first.ask("managed=30"), second.ask(order)], ["ok", OUT_OF_MEMORY], "{order}");
        drop(first);
        await_hang_up(&server);
        assert_eq!([second.ask(order), second.ask("check")], ["ok", "ok"], "{order}");
        second.finish();
    }
}

#[test]
fn a_client_whose_connection_was_closed_resumes_while_another_waits_for_its_memory() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.token("ada").replace(&server.endpoint, &relay.local_addr().unwrap().to_string());
    // New connections get through only while this is not locked.
    let relayed = Arc::new(Mutex::new(Vec::new()));
    let (sockets, endpoint) = (relayed.clone(), server.endpoint.clone());
    std::thread::spawn(move || {
        for near in relay.incoming().flatten() {
            let mut sockets = sockets.lock().unwrap();
            let far = TcpStream::connect(&endpoint).unwrap();
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write)));
            }
            sockets.extend([near, far]);
        }
    });
    let mut first = holder(&world, &server, &address);
    let mut second = world.client(&format!("--server {}", server.unix));

    let sockets = relayed.lock().unwrap();
    sockets.iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    await_hang_up(&server);
    second.say("hold=800");
    std::thread::sleep(Duration::from_millis(200));
    drop(sockets);
    assert_eq!([second.line(), first.ask("check"), second.ask("check")], [OUT_OF_MEMORY, "ok", "ok"]);
}

#[test]
fn behind_a_tunnel_the_next_program_shows_that_the_last_was_killed() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let address = server.token("ada");
    // This file tells clients that the port is the near end of a tunnel.
    let users = world.pool_file().with_file_name(format!("ssh-{}.users", server.endpoint.rsplit(':').next().unwrap()));
    fs::create_dir_all(users.parent().unwrap()).unwrap();
    fs::write(users, "").unwrap();
    drop(holder(&world, &server, &address));

    // Another tenant's tunnel proves nothing.
    assert_eq!(world.bare(&server.token("ben"), "hold=800").ok(), format!("ok\n{OUT_OF_MEMORY}\n"));
    assert_eq!(world.bare(&address, "hold=800 check").ok(), "ok\nok\nok\n");
    assert_has(&server.process.errors(), &["although its tunnel is open"]);
}

#[test]
fn a_session_ends_when_its_client_leaves_before_reaching_the_worker_and_not_while_it_is_slow() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let address = server.token("ada").parse().unwrap();
    let open = || {
        let mut connection = outboard_pool::Connection::open(&address).unwrap();
        let request = Open { gpus: vec![0], keep_seconds: Some(600), ..Open::default() };
        let opened = connection.ask_within(&request, PATIENCE, &mut Vec::new()).unwrap();
        (connection, opened.session)
    };
    let (_slow, slow_id) = open();
    drop(open());
    eventually("one session ends", || server.sessions().len() < 2);
    assert_eq!(server.sessions()[0]["id"], slow_id);
}
