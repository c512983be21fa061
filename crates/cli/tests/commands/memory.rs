//! The ledger of GPU memory, as programs meet it.

mod killed;

use crate::world::*;

const OUT_OF_MEMORY: &str = "error 2";

#[test]
fn a_limit_is_the_cards_size_and_covers_all_of_a_tenants_processes() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 2G");
    let ada = format!("--server {}", server.token("ada --memory 50% --weight 3"));
    assert_eq!(world.outboard(&format!("gpus --json {ada}")).json()["gpus"][0]["memory_bytes"], 1u64 << 30);
    let (mut first, mut second) = (world.client(&ada), world.client(&ada));
    assert!(first.ask("memory").ends_with(" 1024 ok"));
    assert_eq!([first.ask("hold=1100"), first.ask("hold=600")], [OUT_OF_MEMORY, "ok"]);
    assert_eq!([second.ask("hold=600"), second.ask("hold=64"), second.ask("check")], [OUT_OF_MEMORY, "ok", "ok"]);
    assert_eq!(world.run(&format!("--server {}", server.token("ben")), "hold=900").ok(), "ok\nok\n");
}

#[test]
fn a_client_that_ends_in_any_way_gives_everything_back() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 1G --swap 0");
    for address in [server.unix.clone(), server.token("ada")] {
        let options = format!("--server {address}");
        for end in ["exit", "kill -9", "outboard kill", "worker killed"] {
            let mut client = world.client(&options);
            assert_eq!(client.ask("hold=800"), "ok", "{end}");
            assert_eq!(world.run(&options, "hold=800").ok(), format!("ok\n{OUT_OF_MEMORY}\n"));
            eventually("the other has left", || server.sessions().len() == 1);
            let (worker, id) = (server.worker_of(&client), server.sessions()[0]["id"].as_str().unwrap().to_owned());
            match end {
                "exit" => assert!(client.finish().status.success()),
                "kill -9" => signal(client.pid(), Signal::KILL),
                _ => {
                    match end {
                        "outboard kill" => assert_has(&server.outboard(&format!("kill {id}")).ok(), &["Ended session"]),
                        _ => signal(worker, Signal::KILL),
                    }
                    eventually("the worker is gone", || !is_running(worker));
                    assert!(client.ask("check").starts_with("error ") && client.ask("check").starts_with("error "));
                    let ended = client.finish();
                    assert_eq!((ended.status.code(), ended.err.lines().count()), (Some(0), 1), "{}", ended.err);
                }
            }
            eventually("the session ends", || server.sessions().is_empty());
            assert!(!is_running(worker));
            assert_eq!(server.gpus()[0]["free_bytes"], 1u64 << 30);
        }
    }
}

#[test]
fn the_next_program_gets_the_memory_of_one_that_has_just_exited() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 1G");
    for address in [server.unix.clone(), server.token("ada")] {
        for _ in 0..10 {
            // It ends by reading a result. A worker that still has calls to make keeps its memory until it has.
            assert_eq!(world.bare(&address, "hold=900 check").ok(), "ok\nok\nok\n");
        }
    }
}

#[test]
fn a_killed_worker_harms_no_other_session() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let options = format!("--server {}", server.unix);
    let (victim, mut neighbour) = (world.client(&options), world.client(&options));
    signal(server.worker_of(&victim), Signal::KILL);
    eventually("the server says so", || server.process.errors().contains("its worker was killed by signal 9"));
    assert_eq!(neighbour.ask("check"), "ok");
}
