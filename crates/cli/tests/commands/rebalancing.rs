//! Programs that take turns on one GPU are spread over idle ones, with nobody asking.

use crate::membership::{ONE_CARD, join_as, member};
use crate::sharing::{obey, start};
use crate::world::*;

/// Ends the clients' work, and checks their memory.
fn verify(clients: &mut [Running]) {
    for client in clients {
        client.say("verify");
        assert!(client.line().ends_with(" ok"));
        assert_eq!(client.line(), "ok");
        obey(client, "work=1 verify");
    }
}

#[test]
fn one_of_two_programs_that_swap_moves_to_a_server_that_has_become_free() {
    for crowded_name in ["head", "member"] {
        let world = World::new();
        let head = world.serve("head", ONE_CARD);
        let joined = member(&world, &head, "member", ONE_CARD);
        let address = join_as(&world, &head, "ada", 2);
        let (crowded, other) = if crowded_name == "head" { (&head, &joined) } else { (&joined, &head) };
        // The holder gets the other server, as the crowded one is taken.
        let first = start(&world, &crowded.endpoint, "");
        let holder = world.client("--exclusive");
        assert_eq!(other.sessions().len(), 1);
        first.finish();
        let mut clients = [(); 2].map(|()| start(&world, &address, "plain=44"));
        clients.iter_mut().for_each(|client| client.say("busy"));
        eventually("they swap", || crowded.sessions().iter().any(|it| it["swap_ins"]["count"].as_u64() > Some(0)));

        holder.finish();
        eventually("one has moved", || head.process.errors().contains("Moved session"));
        assert_has(&head.process.errors(), &["which is idle", "has taken turns with another program"]);
        assert_eq!([crowded.sessions().len(), other.sessions().len()], [1, 1]);
        assert_eq!(other.sessions()[0]["tenant"], "ada");
        verify(&mut clients);
        assert_eq!(head.process.errors().matches("moving session").count(), 1);
    }
}

#[test]
fn a_lone_server_spreads_programs_over_its_own_gpus() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2 --gpu-memory 64M --max-turn 1s");
    let holder = world.client(&format!("--server {} --exclusive", server.unix));
    let mut clients = [server.unix.clone(), server.token("ada")].map(|address| start(&world, &address, "plain=44"));
    clients.iter_mut().for_each(|client| client.say("busy"));
    holder.finish();
    eventually("one has moved", || server.process.errors().contains("Moved session"));
    assert_eq!(Vec::from_iter(server.gpus().iter().map(|gpu| gpu["sessions"].clone())), [1, 1]);
    verify(&mut clients);
}
