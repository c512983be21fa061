//! Moves during which a connection breaks, or a server or the command is killed.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::thread;
use std::time::Duration;

use super::*;

/// A relay in front of a server. It can break one connection after some number of pieces, or refuse the next but one.
struct Relay {
    endpoint: String,
    /// The connection that carries a piece while this is 0 is broken.
    pieces_left: Arc<AtomicI64>,
    /// The connection that arrives while this is 0 is closed at once.
    connections_left: Arc<AtomicI64>,
    is_over: Arc<AtomicBool>,
}

impl Relay {
    fn new(server: &Server) -> Relay {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Relay {
            endpoint: listener.local_addr().unwrap().to_string(),
            pieces_left: Arc::new(AtomicI64::new(-1)),
            connections_left: Arc::new(AtomicI64::new(-1)),
            is_over: Arc::default(),
        };
        let (pieces_left, connections_left) = (relay.pieces_left.clone(), relay.connections_left.clone());
        let (behind, is_over) = (server.endpoint.clone(), relay.is_over.clone());
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !is_over.load(SeqCst)) {
                let Ok(far) = TcpStream::connect(&behind) else { continue };
                if connections_left.fetch_sub(1, SeqCst) == 0 {
                    continue;
                }
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, left) = (from.try_clone().unwrap(), to.try_clone().unwrap(), pieces_left.clone());
                    thread::spawn(move || pass(from, to, &left));
                }
            }
        });
        relay
    }

    fn in_front_of(&self, server: &Server, address: &str) -> String {
        address.replace(&server.endpoint, &self.endpoint)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
        let _ = TcpStream::connect(&self.endpoint);
    }
}

fn pass(mut from: TcpStream, mut to: TcpStream, pieces_left: &AtomicI64) {
    let _ = to.set_nodelay(true);
    let mut piece = vec![0; 1 << 20];
    while let Ok(len @ 1..) = from.read(&mut piece) {
        if pieces_left.fetch_sub(1, SeqCst) == 0 || to.write_all(&piece[..len]).is_err() {
            break;
        }
    }
    let _ = from.shutdown(Shutdown::Both);
    let _ = to.shutdown(Shutdown::Both);
}

/// Waits until exactly one server has the session, with its client. Returns that server's index.
fn settle(servers: &[Server; 2], client: &mut Running) -> usize {
    obey(client, "work=1 verify");
    let mut lists = [Vec::new(), Vec::new()];
    eventually("the session is in one place", || {
        lists = servers.each_ref().map(Server::sessions);
        let all = lists.concat();
        all.len() == 1 && all[0]["connected"] == true && all[0]["state"] != "moving"
    });
    lists[1].len()
}

#[test]
fn two_hundred_moves_with_a_broken_connection_lose_no_byte() {
    let world = World::new();
    let servers = ["a", "b"].map(|name| world.serve(name, CARD));
    let relays = servers.each_ref().map(Relay::new);
    let direct = servers.each_ref().map(|server| server.token("ada"));
    let mut client = start(&world, &direct[0], "plain=1 begin end");
    let id = id_of(&servers[0], &client);
    let mut place = 0;
    let mut move_and_break = |pieces: i64| {
        let (target, relay) = (1 - place, &relays[1 - place]);
        relay.pieces_left.store(pieces, SeqCst);
        let to = relay.in_front_of(&servers[target], &direct[target]);
        move_session(&world, &id, &[&direct[place]], &format!("--to {to}"));
        let passed = pieces - relay.pieces_left.swap(-1, SeqCst);
        place = settle(&servers, &mut client);
        (place == target, passed)
    };
    let (has_moved, pieces) = move_and_break(-1);
    assert!(has_moved);
    let moved = (0..200).filter(|round| move_and_break(round * (pieces + 4) / 199).0).count();
    assert!((1..200).contains(&moved), "{moved}");
    let logs = servers.each_ref().map(|server| server.process.errors()).concat();
    let causes = ["it has moved to another GPU", "it did not move here: ", "ada tried to move it here"];
    for (_, cause) in logs.lines().filter_map(|line| line.split_once(" ended: ")) {
        assert!(causes.iter().any(|known| cause.starts_with(known)), "{cause}");
    }
}

#[test]
fn the_command_relays_a_session_if_the_source_cannot_reach_the_target() {
    let world = World::new();
    let servers = ["a", "b"].map(|name| world.serve(name, CARD));
    let relay = Relay::new(&servers[1]);
    let ada = servers[0].token("ada");
    let mut client = start(&world, &ada, EVERYTHING);
    // The command's own two connections come first, and then the source's.
    relay.connections_left.store(2, SeqCst);
    let to = relay.in_front_of(&servers[1], &servers[1].token("ada"));
    let moved = move_session(&world, &id_of(&servers[0], &client), &[&ada], &format!("--to {to}"));
    assert_moved(&moved);
    assert_has(&moved.err, &["passes through this machine"]);
    assert_eq!(settle(&servers, &mut client), 1);
}

#[test]
fn a_session_is_in_one_place_after_either_server_or_the_command_is_killed() {
    let world = World::new();
    let mut servers = ["a", "b"].map(|name| world.serve(name, CARD));
    let pool = servers.each_ref().map(|server| server.token("ada"));
    let mut client = start(&world, &pool[0], EVERYTHING);
    let id = id_of(&servers[0], &client);
    let mut place = 0;
    for round in 0..18 {
        let command = world.outboard(&format!("move {id} --server {} --to {}", pool[place], pool[1 - place])).start();
        thread::sleep(Duration::from_millis(round as u64 / 3 * 70));
        if let Some(victim) = servers.get_mut(round % 3) {
            signal(victim.process.pid(), Signal::KILL);
            eventually("the server has gone", || victim.process.has_ended());
            *victim = world.started(["a", "b"][round % 3], &mut world.outboard("serve"));
            command.wait();
        } else {
            drop(command);
        }
        obey(&mut client, "work=1 verify");
        // A target that was cut off just before the decision keeps a copy, which no client reaches.
        eventually("the move has ended", || {
            servers.iter().flat_map(Server::sessions).all(|it| it["state"] != "moving")
        });
        for server in servers.iter().filter(|it| it.sessions().iter().any(|it| it["connected"] == false)) {
            obey(&mut client, "verify");
            if server.sessions().iter().any(|it| it["connected"] == false) {
                server.outboard(&format!("kill {id}")).end();
            }
        }
        place = settle(&servers, &mut client);
    }
}
