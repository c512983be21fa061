//! Replacing a server under running programs: by `restart`, and by starting it again after `kill -9`.

mod refusals;

use std::fs;

use serde_json::Value;

use crate::sharing::{CARD, OUT_OF_MEMORY, obey, session, start, swapped_mib, take_turns};
use crate::world::*;

/// The two ways in which a server is replaced.
#[derive(Clone, Copy)]
enum Way {
    Restart,
    Kill,
}

const WAYS: [Way; 2] = [Way::Restart, Way::Kill];

fn kill(server: Server) {
    signal(server.process.pid(), Signal::KILL);
    server.process.wait();
}

/// Starts a server in the folder `s`, with the options that it remembers.
fn serve_again(world: &World) -> Server<'_> {
    world.started("s", &mut world.outboard("serve"))
}

/// Replaces the server in the folder `s`.
fn replace<'a>(world: &'a World, mut server: Server<'a>, way: Way) -> Server<'a> {
    match way {
        Way::Restart => {
            assert_has(&server.outboard("restart").ok(), &["Restarted"]);
            assert!(!server.process.has_ended());
            server
        }
        Way::Kill => {
            kill(server);
            serve_again(world)
        }
    }
}

/// What stays the same of each session for all its life.
fn identities(server: &Server) -> Vec<[Value; 6]> {
    let fields = ["id", "tenant", "process", "link", "keep_seconds", "worker_pid"];
    let mut all = Vec::from_iter(server.sessions().iter().map(|session| fields.map(|field| session[field].clone())));
    all.sort_by_key(|fields| fields[0].to_string());
    all
}

fn records(world: &World) -> usize {
    fs::read_dir(world.path("s/live")).unwrap().count()
}

/// Replaces a server several times, while 50 programs launch kernels or ask it for memory.
fn fifty_busy_programs_go_on(way: Way) {
    let world = World::new();
    let mut server = world.serve("s", "--simulate 2 --gpu-memory 64G");
    let addresses = [server.unix.clone(), server.token("ada")];
    // Few launch without a pause, as each of those takes a whole core.
    let mut launchers = Vec::from_iter((0..4).map(|index| start(&world, &addresses[index % 2], "plain=1")));
    let mut askers = Vec::from_iter((0..46).map(|index| world.client(&format!("--server {}", addresses[index % 2]))));
    let before = identities(&server);
    assert_eq!(before.len(), 50);

    let orders = ["hold=100", "check", "pin=1", "check", "unpin", "weights=1"].repeat(2);
    for _ in 0..3 {
        launchers.iter_mut().for_each(|client| client.say("busy"));
        askers.iter_mut().for_each(|client| client.say(&orders.join("\n")));
        server = replace(&world, server, way);
        assert_eq!(identities(&server), before);
        launchers.iter_mut().for_each(|client| client.say("verify"));
        for client in &mut launchers {
            assert!(client.line().ends_with(" ok"));
            assert_eq!(client.line(), "ok");
        }
        for client in &mut askers {
            orders.iter().for_each(|order| assert_eq!(client.line(), "ok", "{order}"));
        }
    }
    // Each new server knows of every grant.
    server.await_used_mib(46 * 600);
    let grants =
        |server: &Server| Vec::from_iter(server.sessions().iter().map(|it| it["gpus"][0]["granted_bytes"].clone()));
    let granted = grants(&server);
    server = replace(&world, server, way);
    assert_eq!(grants(&server), granted);
    for ended in launchers.into_iter().chain(askers).map(Running::finish) {
        assert_eq!((ended.status.code(), ended.err.as_str()), (Some(0), ""));
    }
    eventually("all sessions end", || server.sessions().is_empty());
    eventually("only the three spares are left, and no zombie", || children_of(server.process.pid()).len() == 3);
    assert!(server.gpus().iter().all(|gpu| gpu["free_bytes"] == 64u64 << 30));
    assert_eq!(records(&world), 0);
}

#[test]
fn fifty_busy_programs_go_on_through_restarts() {
    fifty_busy_programs_go_on(Way::Restart);
}

#[test]
fn fifty_busy_programs_go_on_through_kills() {
    fifty_busy_programs_go_on(Way::Kill);
}

#[test]
fn programs_and_commands_start_through_restarts() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let addresses = [server.unix.clone(), server.token("ada")];
    for _ in 0..8 {
        let mut restart = server.outboard("restart").start();
        while !restart.has_ended() {
            let programs = addresses.each_ref().map(|it| world.run(&format!("--server {it}"), "check").start());
            let listings = addresses.each_ref().map(|it| world.outboard(&format!("gpus --server {it}")).start());
            for ended in programs.map(Running::finish) {
                assert_eq!((ended.out.as_str(), ended.err.as_str()), ("ok\nok\n", ""));
            }
            for ended in listings.map(Running::wait) {
                assert_eq!((ended.out.lines().count(), ended.err.as_str()), (2, ""));
            }
        }
        assert!(restart.wait().status.success());
    }
    eventually("no half-opened session stays", || server.sessions().is_empty());
}

#[test]
fn with_no_server_a_program_computes_and_its_allocation_waits() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut clients = [server.unix.clone(), server.token("ada")].map(|it| start(&world, &it, "plain=2 verify"));
    kill(server);
    for client in &mut clients {
        obey(client, "work=20");
        client.say("plain=600");
    }
    let server = serve_again(&world);
    for client in &mut clients {
        assert_eq!(client.line(), "ok");
        obey(client, "verify");
    }
    server.await_used_mib(1200);
}

#[test]
fn a_program_that_waits_for_its_turn_with_no_server_says_so() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let mut swapped = start(&world, &server.unix, "plain=48");
    let _resident = start(&world, &server.unix, "plain=48 verify");
    kill(server);
    swapped.say("verify");
    eventually("it says why it waits", || swapped.errors().contains("its server is restarting or has crashed"));
    let _server = serve_again(&world);
    assert_eq!(swapped.line(), "ok");
    assert_eq!(swapped.errors().lines().count(), 1);
}

#[test]
fn programs_that_take_turns_or_are_swapped_out_keep_their_memory() {
    for (way, swap) in [(Way::Restart, ""), (Way::Kill, ""), (Way::Kill, "--swap 32M --spill spill")] {
        let world = World::new();
        let mut server = world.serve("s", &format!("{CARD} {swap}"));
        let addresses = [server.unix.clone(), server.token("ada"), server.token("ben")];
        let mut idle = start(&world, &addresses[0], "plain=40");
        let mut busy = [1, 2].map(|index| start(&world, &addresses[index], "plain=40 mapped=16"));
        take_turns(&server, &mut busy);
        let swapped = swapped_mib(&server, &idle);
        assert!(swapped >= 32);

        busy.iter_mut().for_each(|client| client.say("busy"));
        for _ in 0..3 {
            server = replace(&world, server, way);
            assert_eq!(session(&server, &idle)["state"], "swapped");
            assert!(swapped_mib(&server, &idle) >= swapped);
            let has_had_turn = |client| session(&server, client)["swap_ins"]["count"].as_u64() > Some(0);
            eventually("there has been a switch", || busy.iter().any(has_had_turn));
        }
        busy.iter_mut().for_each(|client| client.say("verify"));
        for client in &mut busy {
            assert!(client.line().ends_with(" ok"));
            assert_eq!(client.line(), "ok");
        }
        // A new program counts its memory on the same simulated card, and takes turns with the adopted ones.
        obey(&mut idle, "verify");
        take_turns(&server, &mut [idle, start(&world, &server.unix, "plain=50")]);
    }
}

#[test]
fn an_export_can_be_opened_afterwards_and_only_by_its_tenant() {
    for way in WAYS {
        let world = World::new();
        let server = world.serve("s", CARD);
        let [ada, ben] = ["ada", "ben"].map(|name| server.token(name));
        let mut ranks = ["offer plain=20", "accept plain=20"].map(|orders| start(&world, &ada, orders));
        let server = replace(&world, server, way);
        obey(&mut start(&world, &ada, ""), "accept");
        assert!(start(&world, &ben, "").ask("accept").starts_with("error "));

        // The ranks wait for each other's kernels, so they must still get their turns together.
        let mut other = start(&world, &ben, "plain=56");
        other.say("busy");
        let swap_ins = |client: &Running| session(&server, client)["swap_ins"]["count"].as_u64().unwrap();
        eventually("they have been interrupted", || {
            ranks.iter_mut().for_each(|rank| rank.say("meet=200"));
            ranks.iter_mut().for_each(|rank| assert_eq!(rank.line(), "ok"));
            swap_ins(&other) >= 2
        });
        ranks.iter_mut().for_each(|rank| obey(rank, "verify"));
    }
}

#[test]
fn a_tenants_limits_count_what_its_adopted_sessions_hold() {
    for way in WAYS {
        let world = World::new();
        let server = world.serve("s", "--simulate 1 --max-host-memory 64M --max-tenant-sessions 2");
        let ada = format!("--server {}", server.token("ada --memory 1G"));
        let local = format!("--server {}", server.unix);
        let mut on_card = world.client(&ada);
        let mut on_host = world.client(&local);
        // Half of that heap counts.
        assert_eq!([on_card.ask("heap=1024"), on_card.ask("hold=200"), on_host.ask("pin=40")], ["ok"; 3]);
        let _server = replace(&world, server, way);

        let mut second = world.client(&ada);
        assert_eq!([second.ask("hold=400"), on_card.ask("hold=400")], [OUT_OF_MEMORY; 2]);
        assert_has(&world.run(&ada, "check").end().err, &["--max-tenant-sessions"]);
        on_card.finish();
        assert_eq!([second.ask("hold=900"), second.ask("check")], ["ok"; 2]);

        let mut second = world.client(&local);
        assert_eq!(second.ask("pin=40"), OUT_OF_MEMORY);
        assert_eq!([on_host.ask("unpin"), on_host.ask("check"), second.ask("pin=40")], ["ok"; 3]);
    }
}

#[test]
fn kill_and_stop_end_adopted_sessions_and_their_workers_log_again() {
    for way in WAYS {
        let world = World::new();
        let mut serve = world.outboard("serve --simulate 1 --listen 127.0.0.1:0");
        let server = world.started("s", serve.env("OUTBOARD_LOG", "debug"));
        let ada = format!("--server {}", server.token("ada"));
        let [mut killed, leaving, mut stopped] = [(); 3].map(|()| world.client(&ada));
        let workers = [&killed, &leaving, &stopped].map(|client| server.worker_of(client));
        let server = replace(&world, server, way);

        let id = session(&server, &killed)["id"].as_str().unwrap().to_owned();
        assert_has(&server.outboard("ps").ok(), &[&id, "ada", puppet()]);
        server.outboard(&format!("kill {id}")).ok();
        assert!(!is_running(workers[0]) && killed.ask("check").starts_with("error "));
        leaving.finish();
        let last_line = format!("worker {}] the session has ended", workers[1]);
        eventually("the new server has the worker's line", || server.process.errors().contains(&last_line));

        assert_eq!(stopped.ask("check"), "ok");
        server.outboard("stop").ok();
        assert!(!is_running(workers[2]) && stopped.ask("check").starts_with("error "));
        assert_eq!(records(&world), 0);
    }
}

#[test]
fn what_happened_while_no_server_ran_is_caught_up_with() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 1G --swap 0");
    let [ada, ben] = ["ada", "ben"].map(|name| server.token(name));
    let [mut revoked, near, far, mut kept] =
        [&ada, &server.unix, &ben, &ben].map(|address| world.client(&format!("--server {address}")));
    assert_eq!(revoked.ask("hold=600"), "ok");
    let workers = [&revoked, &near, &far].map(|client| server.worker_of(client));
    kill(server);

    world.outboard("token revoke ada --state-dir s").ok();
    drop((near, far));
    eventually("the workers of the dead clients leave", || !is_running(workers[1]) && !is_running(workers[2]));
    // A power cut can leave a record empty.
    fs::write(world.path("s/live/0badf00d.json"), "").unwrap();
    let server = serve_again(&world);
    assert!(!is_running(workers[0]) && revoked.ask("check").starts_with("error "));
    assert_eq!(Vec::from_iter(server.sessions().iter().map(|it| it["process"]["pid"].clone())), [kept.pid()]);
    assert_eq!([kept.ask("hold=800"), kept.ask("check")], ["ok"; 2]);
    eventually("the log says why", || server.process.errors().contains("its token was revoked"));
    assert_eq!(records(&world), 2);
}

#[test]
fn a_worker_that_does_not_answer_is_ended_and_the_others_are_adopted() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let [silent, mut other] = [(); 2].map(|()| world.client(&format!("--server {}", server.unix)));
    let worker = server.worker_of(&silent);
    signal(worker, Signal::STOP);
    let server = replace(&world, server, Way::Kill);
    assert!(!is_running(worker));
    assert_eq!((server.sessions().len(), other.ask("hold=500").as_str()), (1, "ok"));
}

#[test]
fn stop_ends_the_sessions_that_a_killed_server_has_left() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let client = world.client(&format!("--server {}", server.unix));
    let worker = server.worker_of(&client);
    kill(server);
    assert_has(&world.outboard("stop --state-dir s").ok(), &["was not running; ended 1 session"]);
    assert_eq!((is_running(worker), records(&world)), (false, 0));
    assert_has(&world.outboard("stop --state-dir s").error(), &["outboard.sock"]);
}

#[test]
fn options_are_remembered_until_others_are_given() {
    let world = World::new();
    let sizes = |server: &Server| Vec::from_iter(server.gpus().iter().map(|it| it["memory_bytes"].as_u64().unwrap()));
    let server = world.serve("s", "--simulate 2 --gpu-memory 1G --spill spill");
    let endpoint = server.endpoint.clone();
    server.outboard("drain").ok();
    let server = replace(&world, server, Way::Restart);
    assert_eq!(sizes(&server), [1 << 30; 2]);
    assert_has(&world.run(&format!("--server {}", server.unix), "check").error(), &["draining"]);

    // A relative path keeps its meaning in another folder.
    kill(server);
    fs::remove_dir(world.path("spill")).unwrap();
    let server = world.started("s", world.outboard("serve").current_dir(world.path("tmp")));
    assert_eq!((sizes(&server), &server.endpoint), (vec![1 << 30; 2], &endpoint));
    assert!(fs::exists(world.path("spill")).unwrap());

    world.outboard("restart --state-dir s -- --simulate 1 --listen 127.0.0.1:0").ok();
    assert_eq!(sizes(&server), [4 << 30]);
    server.outboard("stop").ok();
    let server = serve_again(&world);
    assert_eq!((sizes(&server), &server.endpoint), (vec![4 << 30], &endpoint));
    server.outboard("stop").ok();
    fs::write(world.path("s/options.json"), r#"{"format": 1, "options": ["--gone"]}"#).unwrap();
    assert_has(&world.outboard("serve --state-dir s").error(), &["(--gone)", "--new-options"]);
}
