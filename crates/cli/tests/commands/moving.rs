//! Moving a session to another GPU or another server, and draining a server that way.

mod faults;
mod groups;

use crate::parking::{EVERYTHING, id_of};
use crate::sharing::{CARD, obey, session, start};
use crate::world::*;

const TWO_CARDS: &str = "--simulate 2 --gpu-memory 64M --max-turn 1s";

/// Moves a session, as the holder of the first of `pool`'s addresses.
fn move_session(world: &World, id: &str, pool: &[&str], options: &str) -> Ended {
    world.outboard(&format!("move {id} --server {} {options}", pool.join(","))).end()
}

fn assert_moved(ended: &Ended) {
    assert!(ended.status.success(), "{}", ended.err);
    assert_has(&ended.out, &["Moved session", "paused for", "sent"]);
}

fn assert_refused(ended: &Ended, cause: &str) {
    assert!(!ended.status.success(), "{}", ended.out);
    assert_has(&ended.err, &[cause]);
}

#[test]
fn a_busy_session_moves_between_the_gpus_of_its_server_on_both_links() {
    let world = World::new();
    let server = world.serve("s", TWO_CARDS);
    for address in [server.unix.clone(), server.token("ada")] {
        let mut client = start(&world, &address, EVERYTHING);
        let id = id_of(&server, &client);
        client.say("busy");
        for round in 0..4 {
            let other = 1 - session(&server, &client)["gpus"][0]["index"].as_u64().unwrap();
            let option = if round % 2 == 0 { format!("--gpu {other}") } else { String::new() };
            assert_moved(&move_session(&world, &id, &[&address], &option));
            let [only] = server.sessions().try_into().unwrap();
            assert_eq!((only["id"].as_str(), only["gpus"][0]["index"].as_u64()), (Some(&*id), Some(other)));
        }
        client.say("verify");
        assert!(client.line().ends_with(" ok"));
        assert_eq!(client.line(), "ok");
        assert_has(&server.outboard("restart").ok(), &["Restarted"]);
        obey(&mut client, "plain=2 begin end work=1 verify");
        assert!(client.finish().status.success());
        eventually("the session has ended", || server.sessions().is_empty());
    }
}

#[test]
fn a_store_that_the_program_polls_for_arrives_though_its_kernel_ends_as_the_session_moves() {
    let world = World::new();
    let server = world.serve("s", TWO_CARDS);
    let address = server.token("ada");
    let mut client = start(&world, &address, "late=1");
    let id = id_of(&server, &client);
    for _ in 0..10 {
        client.say("late=6");
        assert_moved(&move_session(&world, &id, &[&address], ""));
        assert_eq!(client.line(), "ok");
    }
}

#[test]
fn a_session_moves_between_servers_that_know_nothing_of_each_other_and_outlives_the_first() {
    let world = World::new();
    let [here, there] = ["a", "b"].map(|name| world.serve(name, CARD));
    let pool = [here.token("ada"), there.token("lovelace")];
    let pool = [pool[0].as_str(), pool[1].as_str()];
    let mut client = start(&world, pool[0], EVERYTHING);
    let id = id_of(&here, &client);
    client.say("busy");
    for target in [&there, &here, &there] {
        assert_moved(&move_session(&world, &id, &pool, &format!("--to {}", target.endpoint)));
        assert_eq!(here.sessions().len() + there.sessions().len(), 1);
        assert_eq!(session(target, &client)["connected"], true);
    }
    assert_eq!(session(&there, &client)["tenant"], "lovelace");
    here.outboard("stop").ok();
    client.say("verify");
    assert!(client.line().ends_with(" ok"));
    assert_eq!(client.line(), "ok");
    obey(&mut client, "plain=2 begin end work=1 verify");
    assert_eq!(client.errors(), "");
}

#[test]
fn a_client_that_was_stopped_finds_its_parked_session_two_moves_away() {
    let world = World::new();
    let servers = ["a", "b", "c"].map(|name| world.serve(name, CARD));
    let pool = servers.each_ref().map(|server| server.token("ada"));
    let pool = pool.each_ref().map(String::as_str);
    let mut client = start(&world, pool[0], EVERYTHING);
    let id = id_of(&servers[0], &client);
    signal(client.pid(), Signal::STOP);
    eventually("the client is away", || session(&servers[0], &client)["connected"] == false);
    servers[0].outboard(&format!("park {id}")).ok();
    let move_to = |index: usize| move_session(&world, &id, &pool, &format!("--to {}", servers[index].endpoint));
    assert_has(&move_to(1).err, &["has not followed yet"]);
    assert_refused(&move_to(0), "has not run since it left that server");
    assert_moved(&move_to(2));
    assert_has(&servers[0].outboard("restart").ok(), &["Restarted"]);

    signal(client.pid(), Signal::CONT);
    obey(&mut client, "work=1 verify");
    assert_eq!(servers.each_ref().map(|server| server.sessions().len()), [0, 0, 1]);
}

#[test]
fn a_move_that_cannot_be_right_is_refused_and_the_program_goes_on() {
    let world = World::new();
    let here = world.serve("a", CARD);
    let roomy = world.serve("b", CARD);
    let older = world.serve("c", &format!("{CARD} --simulate-arch 8.0"));
    let ada = here.token("ada");
    let mut client = start(&world, &ada, "plain=24");
    let id = id_of(&here, &client);
    let move_to = |target: &str, options: &str| move_session(&world, &id, &[&ada], &format!("--to {target} {options}"));

    assert_refused(&move_session(&world, &id, &[&ada], ""), "too few other GPUs");
    assert_refused(&move_session(&world, &id, &[&ada], "--gpu 0"), "is there already");
    assert_refused(&move_session(&world, &id, &[&ada], "--gpu 7"), "no GPU 7");
    assert_refused(&move_session(&world, &id, &[&here.token("ben")], ""), "found no session");
    let on_older = older.token("ada");
    assert_refused(&move_to(&on_older, ""), "too few other GPUs with the architecture");
    assert_refused(&move_to(&on_older, "--gpu 0"), "other limits");
    assert_refused(&move_to(&roomy.token("small --memory 16M"), ""), "has room for 16");
    assert_refused(&move_to(&roomy.unix, ""), "outboard:// address");
    obey(&mut client, "work=1 verify");
    let on_roomy = roomy.token("ada");

    let local = start(&world, &here.unix, "plain=1");
    let refused = move_session(&world, &id_of(&here, &local), &[&here.unix], &format!("--to {on_roomy}"));
    assert_refused(&refused, "shares memory with its server");
    eventually("no target has kept anything", || roomy.sessions().is_empty() && older.sessions().is_empty());
}

#[test]
fn a_kernel_that_never_ends_prevents_a_move_and_one_that_waits_for_another_does_not() {
    let world = World::new();
    let server = world.serve("s", TWO_CARDS);
    let mut client = start(&world, &server.unix, "plain=1");
    let id = id_of(&server, &client);
    client.say("handshake=40");
    assert_moved(&move_session(&world, &id, &[&server.unix], ""));
    assert_eq!(client.line(), "ok");
    obey(&mut client, "endless");
    assert_refused(&move_session(&world, &id, &[&server.unix], ""), "one of its kernels has run for over");
    eventually("one session is left", || server.sessions().len() == 1);
    assert_eq!(session(&server, &client)["state"], "running");
}

#[test]
fn a_graph_that_has_outlived_its_memory_moves_and_can_be_updated() {
    let world = World::new();
    let server = world.serve("s", TWO_CARDS);
    for address in [server.unix.clone(), server.token("ada")] {
        let mut client = start(&world, &address, "plain=2 outlive");
        for _ in 0..3 {
            assert_moved(&move_session(&world, &id_of(&server, &client), &[&address], ""));
            obey(&mut client, "outlive mapped=4 verify");
        }
    }
}

#[test]
fn only_what_has_changed_is_sent_in_the_pause() {
    let world = World::new();
    let server = world.serve("s", TWO_CARDS);
    let client = start(&world, &server.unix, "plain=32");
    let moved = move_session(&world, &id_of(&server, &client), &[&server.unix], "");
    assert_moved(&moved);
    assert_has(&moved.out, &["sent 32", " B in the pause)"]);
}

#[test]
fn draining_moves_each_session_to_its_own_tenant_and_parks_the_rest_at_the_deadline() {
    let world = World::new();
    let [here, there] = ["a", "b"].map(|name| world.serve(name, CARD));
    let addresses = [here.token("ada"), here.token("ben"), here.unix.clone()];
    let mut clients = addresses.map(|address| start(&world, &address, "plain=8"));
    there.token("ada");
    let operator = there.token("keeper --operator");

    let refused = here.outboard(&format!("drain --move --to {operator}")).end();
    assert_refused(&refused, "the target has no token named ben");
    assert_eq!(session(&there, &clients[0])["tenant"], "ada");

    there.token("ben");
    world.outboard(&format!("join {operator}")).ok();
    assert_has(&here.outboard("drain --move --deadline 1s").ok(), &["Moved session", "Parked session"]);
    assert_eq!(session(&there, &clients[1])["tenant"], "ben");
    let [left] = here.sessions().try_into().unwrap();
    assert_eq!(left["state"], "parked");
    for client in &mut clients {
        obey(client, "work=1 verify");
    }
}

#[test]
fn the_journal_does_not_grow_with_the_time_that_a_program_has_run() {
    let world = World::new();
    let server = world.serve("s", TWO_CARDS);
    let mut client = start(&world, &server.unix, "plain=1 begin end");
    let id = id_of(&server, &client);
    let mut sent_after = |graphs: usize| {
        obey(&mut client, &"begin end work=1 ".repeat(graphs));
        let moved = move_session(&world, &id, &[&server.unix], "");
        assert_moved(&moved);
        obey(&mut client, "verify");
        let (_, sizes) = moved.out.split_once("sent").unwrap();
        sizes.split('(').next().unwrap().to_owned()
    };
    assert_eq!(sent_after(1), sent_after(3000));
}
