//! Classes: who may ask for which, and who gives way on a shared GPU.

use std::time::Duration;

use crate::parking::id_of;
use crate::sharing::{CARD, obey, session, start};
use crate::world::*;

/// Has the clients work side by side for two seconds, and returns how many steps each has made.
fn steps_together<const N: usize>(mut clients: [&mut Running; N]) -> [u32; N] {
    clients.iter_mut().for_each(|client| client.say("busy"));
    std::thread::sleep(Duration::from_secs(2));
    clients.iter_mut().for_each(|client| client.say("verify"));
    clients.map(|client| {
        let steps = client.line().strip_suffix(" ok").unwrap().parse().unwrap();
        assert_eq!(client.line(), "ok");
        steps
    })
}

#[test]
fn a_batch_program_gives_way_without_starving_even_after_a_restart() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let [ada, ben] = ["ada", "ben"].map(|name| server.token(name));
    let mut batch = start(&world, &format!("{ada} --class batch"), "plain=1");
    let mut normal = start(&world, &ada, "plain=1");
    let mut hog = start(&world, &ben, "plain=1 endless");
    for _ in 0..2 {
        let [batch_steps, normal_steps] = steps_together([&mut batch, &mut normal]);
        assert!(batch_steps > 0 && 3 * batch_steps < normal_steps, "{batch_steps} and {normal_steps}");
        server.outboard("restart").ok();
        assert_eq!(session(&server, &batch)["process"]["class"], "batch");
    }
    hog.say("exit");
    drop(hog);
    obey(&mut batch, "work=2000 verify");
}

#[test]
fn an_interactive_program_that_never_pauses_stops_holding_others_back() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let mut batch = start(&world, &format!("{} --class batch", server.token("ada")), "plain=1");
    let mut normal = start(&world, &server.token("ben"), "plain=1");
    let _hog = start(&world, &format!("{} --class interactive", server.unix), "plain=1 endless");
    // The interactive program has a second in hand, which lasts two at a share of a half.
    let [_, early_steps] = steps_together([&mut batch, &mut normal]);
    steps_together([&mut batch, &mut normal]);
    let [batch_steps, normal_steps] = steps_together([&mut batch, &mut normal]);
    assert!(2 * early_steps < normal_steps, "{early_steps} at first, and then {normal_steps}");
    assert!(3 * batch_steps < normal_steps, "{batch_steps} and {normal_steps}");
}

#[test]
fn a_class_above_the_tokens_is_refused_by_every_way_to_ask() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let ada = server.token("ada");
    let refusal = ["no class above normal", "token update --class"];
    for command in ["run {} -- true", "run {} --memory 1M -- true", "env {}", "each {} true", "map {} true ::: 1"] {
        let ended = world.outboard(&command.replace("{}", &format!("--server {ada} --class interactive"))).end();
        assert!(!ended.status.success(), "{command}");
        assert_has(&ended.err, &refusal);
    }
    let bare = world.bare(&ada, "").env("OUTBOARD_CLASS", "Interactive").end();
    assert_has(&bare.err, &refusal);
    assert_has(&world.outboard("run --class urgent true").end().err, &["interactive, normal or batch"]);
    assert_eq!(server.sessions().len(), 0);
}

#[test]
fn a_session_has_the_class_that_it_asks_for_as_far_as_its_token_allows() {
    let world = World::new();
    let [here, there] = ["a", "b"].map(|name| world.serve(name, CARD));
    let ada = here.token("ada --class interactive");
    assert_has(&here.outboard("token list").ok(), &["CLASS", "interactive"]);
    let class_of = |server: &Server, client: &Running| session(server, client)["process"]["class"].clone();
    assert_eq!(class_of(&here, &start(&world, &ada, "")), "normal");
    assert_eq!(class_of(&here, &start(&world, &here.token("guest --class batch"), "")), "batch");
    let printed = world.outboard(&format!("map --server {ada} --class batch printenv ::: OUTBOARD_CLASS")).ok();
    assert_eq!(printed, "batch\n");

    let mut client = start(&world, &format!("{ada} --class interactive"), "plain=1");
    assert_eq!(class_of(&here, &client), "interactive");
    let id = id_of(&here, &client);
    let command = format!("move {id} --server {ada} --to {}", there.token("ada"));
    assert_has(&world.outboard(&command).end().err, &["no class above normal"]);
    there.outboard("token update ada --class interactive").ok();
    world.outboard(&command).ok();
    assert_eq!(class_of(&there, &client), "interactive");
    there.outboard("token update ada --class batch").ok();
    eventually("the session has the lower class", || class_of(&there, &client) == "batch");
    obey(&mut client, "work=1 verify");
}
