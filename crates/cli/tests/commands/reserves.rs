//! `token --reserve`: memory that is never swapped out.

use serde_json::Value;

use crate::sharing::{CARD, OUT_OF_MEMORY, obey, start};
use crate::world::*;

fn sessions_of(server: &Server, tenant: &str) -> Vec<Value> {
    server.sessions().into_iter().filter(|session| session["tenant"] == tenant).collect()
}

fn swapped_bytes(server: &Server, tenant: &str) -> u64 {
    sessions_of(server, tenant).iter().map(|it| it["gpus"][0]["swapped_bytes"].as_u64().unwrap()).sum()
}

/// Returns what a new program of this address could allocate, with the others swapped out for it.
fn room_mib(world: &World, address: &str) -> u64 {
    let mut client = world.client(&format!("--server {address}"));
    let free_mib = client.ask("memory").split(' ').next().unwrap().parse().unwrap();
    client.finish();
    free_mib
}

#[test]
fn an_idle_reserve_stays_on_the_card_while_others_swap_and_across_a_restart() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let mut service = start(&world, &server.token("service --reserve 24M --memory 24M"), "plain=24 work=1");
    let mut others = ["ada", "ben"].map(|name| start(&world, &server.token(name), "plain=30"));
    for round in 0..2 {
        for other in &mut others {
            obey(other, "work=2 verify");
        }
        assert_eq!(others[0].ask("plain=12"), OUT_OF_MEMORY, "round {round}");
        assert_eq!(swapped_bytes(&server, "service"), 0);
        eventually("another is swapped out", || swapped_bytes(&server, "ada") + swapped_bytes(&server, "ben") > 0);
        obey(&mut service, "work=1 verify");
        assert_eq!(sessions_of(&server, "service")[0]["swap_ins"]["count"], 0);
        server.outboard("restart").ok();
    }
    assert_has(&server.outboard("token list").ok(), &["RESERVE", "24 MiB"]);

    server.outboard("token update service --reserve none").ok();
    eventually("the memory can be had", || others[0].ask("plain=24") == "ok");
    eventually("the service is swapped out", || swapped_bytes(&server, "service") > 0);
    obey(&mut service, "verify");
}

#[test]
fn a_reserve_is_one_for_all_of_a_tenants_programs_and_breaks_no_promise_to_others() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let [service, ada] = ["service --reserve 25%", "ada"].map(|it| server.token(it));
    let mut large = start(&world, &ada, "plain=60");
    let mut first = start(&world, &service, "");
    assert_eq!(first.ask("plain=16"), OUT_OF_MEMORY, "that could not stay on the card");
    obey(&mut large, "verify");
    large.finish();

    obey(&mut first, "plain=16");
    let _second = start(&world, &service, "plain=16");
    assert_eq!(room_mib(&world, &ada), 48);
    first.finish();
    eventually("the reserve has passed to the second program", || room_mib(&world, &ada) == 48);
    server.outboard("token update service --reserve 8M").ok();
    eventually("the lower reserve holds", || room_mib(&world, &ada) == 56);

    assert_has(&server.outboard("token create service --replace").end().err, &["its reserve of 8 MiB"]);
    assert_eq!(server.outboard("token update service --reserve lots").end().status.code(), Some(2));
    server.token("watcher --observer");
    assert_has(&server.outboard("token update watcher --reserve 1M").error(), &["runs no programs"]);
    std::fs::write(world.path("people.csv"), "name,reserve\ncleo,4M\n").unwrap();
    server.outboard("token create --from-csv people.csv").ok();
    let listed = server.outboard("token list --json").json();
    assert_eq!(listed["tokens"].as_array().unwrap().last().unwrap()["reserve"]["bytes"], 4 << 20);
}
