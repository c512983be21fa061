//! Runs of launches that repeat, which the worker launches as graphs while it is behind.

use crate::parking::id_of;
use crate::sharing::{obey, start};
use crate::world::*;

fn serve<'a>(world: &'a World, batching: &str) -> Server<'a> {
    let mut command = world.outboard("serve --listen 127.0.0.1:0 --simulate 2 --gpu-memory 64M");
    world.started("s", command.envs([("OUTBOARD_LOG", "debug"), ("OUTBOARD_BATCHING", batching)]))
}

fn graph_count(server: &Server) -> usize {
    server.process.errors().matches("is now a graph").count()
}

#[test]
fn only_runs_that_queue_up_and_repeat_become_graphs_and_no_launch_is_lost() {
    let world = World::new();
    let server = serve(&world, "");
    let mut client = start(&world, &server.unix, "plain=1 plain=1 plain=1 work=300 verify");
    assert_eq!(graph_count(&server), 0);
    obey(&mut client, "burst=20000 verify");
    assert!((1..=64).contains(&graph_count(&server)), "{}", graph_count(&server));

    let id = id_of(&server, &client);
    for order in ["park", "move"] {
        client.say("burst=20000");
        server.outboard(&format!("{order} {id}")).ok();
        assert_eq!(client.line(), "ok");
        obey(&mut client, "verify");
    }
    // The same addresses now hold other memory, and the kernel is that of another module.
    obey(&mut client, "free use=0 plain=1 plain=1 burst=20000 verify");
}

#[test]
fn no_graph_is_made_while_a_host_node_waits_for_the_worker() {
    let world = World::new();
    let server = serve(&world, "always");
    let mut client = start(&world, &server.unix, "plain=1 work=1");
    eventually("the first run is a graph", || graph_count(&server) == 1);
    obey(&mut client, "plain=1 stand work=20 go verify");
    assert_eq!(graph_count(&server), 1);
    obey(&mut client, "work=1 verify");
    eventually("the new run is a graph", || graph_count(&server) > 1);
}

#[test]
fn batching_can_be_turned_off_and_forced_on() {
    for (batching, orders, has_graphs) in [("off", "burst=20000", false), ("always", "work=1", true)] {
        let world = World::new();
        let server = serve(&world, batching);
        start(&world, &server.unix, &format!("plain=1 {orders} verify"));
        assert_eq!(graph_count(&server) > 0, has_graphs, "{batching}");
    }
}
