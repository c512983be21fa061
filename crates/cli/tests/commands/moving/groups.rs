//! Sessions that move together, and what follows a session: NVML, and the processes that its program starts.

use super::*;

const FOUR_CARDS: &str = "--simulate 4 --gpu-memory 64M --max-turn 1s";

fn gpus_of(server: &Server) -> Vec<u64> {
    server.sessions().iter().map(|it| it["gpus"][0]["index"].as_u64().unwrap()).collect()
}

/// Has two programs count in their shared memory, each waiting for the other, and checks the sum.
fn meet(ranks: &mut [Running; 2], rounds: usize, met: &mut usize, meanwhile: impl FnOnce()) {
    ranks.iter_mut().for_each(|rank| rank.say(&format!("meet={rounds}")));
    meanwhile();
    *met += 2 * rounds;
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.line(), "ok"));
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.ask("counter"), format!("{met} ok")));
}

#[test]
fn sessions_that_share_memory_and_wait_for_each_other_move_together() {
    let world = World::new();
    let servers = ["a", "b"].map(|name| world.serve(name, CARD));
    let pool = servers.each_ref().map(|server| server.token("ada"));
    let mut ranks = ["offer plain=4", "accept plain=4"].map(|orders| start(&world, &pool[0], orders));
    let _bystander = start(&world, &pool[0], "plain=1");
    let ids = ranks.each_ref().map(|rank| id_of(&servers[0], rank));
    let mut met = 0;
    for round in 0..4 {
        let (from, to) = (round % 2, 1 - round % 2);
        meet(&mut ranks, 1000, &mut met, || {
            let moved = move_session(&world, &ids[round / 2], &[&pool[from]], &format!("--to {}", pool[to]));
            assert_moved(&moved);
            assert_has(&moved.out, &[&ids[0], &ids[1]]);
        });
        assert_eq!(servers.each_ref().map(|server| server.sessions().len()), [3 - 2 * to, 2 * to]);
        // The next server must learn of the sharing from the workers.
        servers[to].outboard("restart").ok();
    }
    ranks.iter_mut().for_each(|rank| obey(rank, "verify"));
}

#[test]
fn a_group_moves_between_the_gpus_of_its_server_on_both_links() {
    let world = World::new();
    let server = world.serve("s", FOUR_CARDS);
    for address in [server.unix.clone(), server.token("ada")] {
        let mut ranks = ["offer", "accept"].map(|orders| start(&world, &address, orders));
        let id = id_of(&server, &ranks[1]);
        let mut met = 0;
        for _ in 0..3 {
            let before = gpus_of(&server);
            meet(&mut ranks, 300, &mut met, || assert_moved(&move_session(&world, &id, &[&address], "")));
            let after = gpus_of(&server);
            assert!(after.len() == 2 && after.iter().all(|gpu| !before.contains(gpu)), "{before:?} {after:?}");
        }
        drop(ranks);
        eventually("the sessions have ended", || server.sessions().is_empty());
    }
}

#[test]
fn no_session_of_a_group_moves_if_one_cannot() {
    let world = World::new();
    let [here, there] = ["a", "b"].map(|name| world.serve(name, CARD));
    let ada = here.token("ada");
    let mut ranks = ["offer plain=2", "accept plain=24"].map(|orders| start(&world, &ada, orders));
    let ids = ranks.each_ref().map(|rank| id_of(&here, rank));
    let move_to = |id: &str, target: &str| move_session(&world, id, &[&ada], &format!("--to {target}"));
    assert_refused(&move_to(&ids[0], &there.token("small --memory 16M")), "has room for");
    meet(&mut ranks, 10, &mut 0, || {});
    eventually("the target has kept nothing", || there.sessions().is_empty());

    let [owner, mut importer] = ranks;
    owner.finish();
    eventually("the owner's session has ended", || here.sessions().len() == 1);
    assert_refused(&move_to(&ids[1], &there.token("ada")), "has freed it or has ended");
    assert_eq!(importer.ask("counter"), "20 ok");
}

#[test]
fn a_group_is_never_split_by_a_killed_server() {
    let world = World::new();
    let mut server = world.serve("s", FOUR_CARDS);
    let mut ranks = ["offer", "accept"].map(|orders| start(&world, &server.unix, orders));
    let id = id_of(&server, &ranks[0]);
    let mut met = 0;
    for round in 0..12 {
        let command = server.outboard(&format!("move {id}")).start();
        std::thread::sleep(std::time::Duration::from_millis(round * 15));
        signal(server.process.pid(), Signal::KILL);
        eventually("the server has gone", || server.process.has_ended());
        server = world.started("s", &mut world.outboard("serve"));
        command.wait();
        meet(&mut ranks, 5, &mut met, || {});
        eventually("the move has ended", || {
            let sessions = server.sessions();
            sessions.len() == 2 && sessions.iter().all(|it| it["state"] != "moving")
        });
        meet(&mut ranks, 5, &mut met, || {});
    }
}

#[test]
fn nvml_and_child_processes_follow_to_a_server_for_which_the_program_has_no_token() {
    let world = World::new();
    let [here, there] = ["a", "b"].map(|name| world.serve(name, TWO_CARDS));
    let [ada, lovelace] = [here.token("ada"), there.token("lovelace")];
    let mut client = start(&world, &ada, "plain=2 offer");
    let id = id_of(&here, &client);
    assert_eq!(client.ask("nvml"), "1 ok");
    assert_moved(&move_session(&world, &id, &[&ada], &format!("--to {lovelace} --gpu 1")));
    here.outboard("stop").ok();
    eventually("NVML has followed", || client.ask("nvml") == "1 ok");

    there.outboard("restart").ok();
    obey(&mut client, "child accept");
    assert_eq!(client.ask("nvml"), "2 ok");
    assert_eq!(gpus_of(&there), [1, 1]);
    assert_moved(&move_session(&world, &id, &[&lovelace], ""));
    assert_eq!(gpus_of(&there), [0, 0]);
    assert_eq!(client.ask("counter"), "0 ok");
    obey(&mut client, "exit verify");
    eventually("NVML has followed again", || client.ask("nvml") == "1 ok");

    there.outboard("token revoke lovelace").ok();
    eventually("the program's token has gone with its tenant's", || client.ask("nvml").starts_with("error"));
}

#[test]
fn a_child_that_starts_after_a_move_knows_the_gpu_by_the_same_ids_as_its_parent() {
    let world = World::new();
    let server = world.serve("s", TWO_CARDS);
    let ada = server.token("ada");
    let mut client = start(&world, &ada, "plain=2");
    let ids = client.ask("ids");
    assert_has(&ids, &["GPU-", " ok"]);
    assert_moved(&move_session(&world, &id_of(&server, &client), &[&ada], ""));
    obey(&mut client, "verify child");
    assert_eq!(client.ask("ids"), ids);
    obey(&mut client, "exit verify");
}

#[test]
fn a_child_moves_with_its_parent_and_one_that_starts_meanwhile_follows() {
    let world = World::new();
    let servers = ["a", "b"].map(|name| world.serve(name, CARD));
    let pool = servers.each_ref().map(|server| server.token("ada"));
    let mut client = start(&world, &pool[0], "plain=2 offer");
    let id = id_of(&servers[0], &client);
    for round in 0..8 {
        let (from, to) = (round % 2, 1 - round % 2);
        let command = world.outboard(&format!("move {id} --server {} --to {}", pool[from], pool[to])).start();
        std::thread::sleep(std::time::Duration::from_millis(round as u64 * 25));
        obey(&mut client, "child");
        assert_moved(&command.wait());
        obey(&mut client, "accept exit");
        eventually("only the parent is left", || servers.iter().flat_map(Server::sessions).count() == 1);
    }
}
