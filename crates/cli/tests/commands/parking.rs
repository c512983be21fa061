//! Parking: by command, for a client that is silent, and to make room for another context.

use serde_json::Value;

use crate::sharing::{CARD, OUT_OF_MEMORY, obey, session, start};
use crate::world::*;

/// Every way to allocate, with a graph that has run.
pub const EVERYTHING: &str = "plain=8 pooled=4 mapped=4 array=2 begin end work=3";

pub fn id_of(server: &Server, client: &Running) -> String {
    session(server, client)["id"].as_str().unwrap().into()
}

fn state_of(server: &Server, client: &Running) -> Value {
    session(server, client)["state"].clone()
}

fn park(server: &Server, client: &Running) -> String {
    server.outboard(&format!("park {}", id_of(server, client))).ok()
}

#[test]
fn a_parked_session_leaves_the_whole_card_and_returns_for_its_next_call() {
    let world = World::new();
    let server = world.serve("s", CARD);
    for address in [server.unix.clone(), server.token("ada")] {
        let mut client = start(&world, &address, EVERYTHING);
        for _ in 0..3 {
            assert_eq!(park(&server, &client).trim(), format!("Parked session {}", id_of(&server, &client)));
            assert_eq!(state_of(&server, &client), "parked");
            assert_eq!(session(&server, &client)["gpus"][0]["resident_bytes"], 0);
            // An array cannot be swapped, so this one fits only if the card is really empty.
            start(&world, &address, "array=63 verify").finish();
            obey(&mut client, "work=2 verify");
            assert_ne!(state_of(&server, &client), "parked");
        }
        park(&server, &client);
        drop(client);
        eventually("the session of the killed program has ended", || server.sessions().is_empty());
    }
    assert_has(&server.process.errors(), &["parking session", "returns from being parked", "its program has ended"]);
}

#[test]
fn a_parked_session_takes_nothing_of_its_limit_and_waits_for_it_to_return() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let ada = server.token("ada --memory 32M");
    let mut first = start(&world, &ada, "plain=24");
    let mut second = start(&world, &ada, "");
    assert_eq!(second.ask("plain=24"), OUT_OF_MEMORY);
    park(&server, &first);
    obey(&mut second, "plain=24 verify");

    first.say("verify");
    eventually("the program says why it waits", || first.errors().contains("the tenant's memory limit"));
    assert_eq!(state_of(&server, &first), "parked");
    second.finish();
    assert_eq!(first.line(), "ok");
}

#[test]
fn a_stopped_client_is_parked_and_goes_on_after_every_timeout() {
    let world = World::new();
    let server = world.serve("s", &format!("{CARD} --park-silent 1s"));
    let mut client = start(&world, &server.token("ada"), EVERYTHING);
    assert_eq!(session(&server, &client)["keep_seconds"], 24 * 60 * 60);
    assert_eq!(session(&server, &client)["connected"], true);
    client.say("download");
    eventually("the session is parked", || state_of(&server, &client) == "parked");
    assert_eq!(session(&server, &client)["connected"], false);
    assert_has(&server.outboard("ps").ok(), &["parked", "away"]);
    // The longest limit of a link or a server on a client that it cannot hear is 20 s.
    std::thread::sleep(std::time::Duration::from_secs(22));
    assert_has(&server.outboard("restart").ok(), &["Restarted"]);
    assert_eq!(state_of(&server, &client), "parked");

    signal(client.pid(), Signal::CONT);
    assert_eq!(client.line(), "ok");
    obey(&mut client, "work=2 verify");
    assert_eq!(session(&server, &client)["connected"], true);
}

#[test]
fn the_log_says_that_a_client_was_silent_for_too_long() {
    let world = World::new();
    let server = world.serve("s", &format!("{CARD} --max-keep 2s"));
    let client = start(&world, &server.token("ada"), "plain=1");
    signal(client.pid(), Signal::STOP);
    eventually("the session has ended", || server.process.errors().contains("ended: its client was silent for 2"));
}

#[test]
fn long_idle_sessions_are_parked_when_their_room_is_wanted() {
    let world = World::new();
    let server = world.serve("s", &format!("{CARD} --park-idle 1s"));
    let mut idle = Vec::from_iter((0..2).map(|_| start(&world, &server.unix, "array=24")));
    let mut newcomer = start(&world, &server.unix, "");
    eventually("the newcomer fits", || newcomer.ask("array=24") == "ok");
    assert_eq!(Vec::from_iter(idle.iter().map(|it| state_of(&server, it) == "parked")), [true, false]);
    for client in idle.iter_mut().chain([&mut newcomer]) {
        obey(client, "verify");
    }
}

#[test]
fn parking_uses_the_disk_and_is_refused_where_there_is_no_room() {
    let world = World::new();
    let spilling = world.serve("s", &format!("{CARD} --swap 0 --spill {}", world.path("spill")));
    let mut client = start(&world, &spilling.unix, "plain=40");
    park(&spilling, &client);
    obey(&mut client, "verify");

    let full = world.serve("t", &format!("{CARD} --swap 8M"));
    let mut client = start(&world, &full.unix, "plain=40");
    let refused = full.outboard(&format!("park {}", id_of(&full, &client))).end();
    assert!(!refused.status.success());
    assert_has(&refused.err, &["cannot park", "no room for its 40", "--swap", "--spill"]);
    obey(&mut client, "work=1 verify");
}

#[test]
fn a_tenant_parks_only_its_own_and_a_kernel_that_never_ends_prevents_it() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let ada = server.token("ada");
    let client = start(&world, &ada, "plain=1 endless");
    let park_as = |address: &str| world.outboard(&format!("park {} --server {address}", id_of(&server, &client))).end();
    assert_has(&park_as(&server.token("ben")).err, &["found no session"]);
    assert_has(&park_as(&ada).err, &["one of its kernels is still running"]);
    assert_eq!(state_of(&server, &client), "running");
}

#[test]
fn a_session_that_shares_memory_keeps_its_context() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let mut owner = start(&world, &server.unix, "plain=8 offer");
    let mut guest = start(&world, &server.unix, "accept");
    assert_has(&park(&server, &owner), &["its context stays on the GPU", "shares memory"]);
    owner.say("meet=3");
    obey(&mut guest, "meet=3");
    assert_eq!(owner.line(), "ok");
    obey(&mut owner, "verify");
}
