//! Many clients: at once, and one after another.

use crate::world::*;

#[test]
fn a_hundred_clients_work_at_once() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2 --gpu-memory 64G");
    let addresses = [server.unix.clone(), server.token("ada")];
    let mut clients: Vec<Running> = Vec::new();
    // In waves, so that on a loaded machine no handshake waits for the processor past its time limit.
    for _ in 0..10 {
        let mut wave: Vec<_> =
            addresses.iter().cycle().take(10).map(|address| world.bare(address, "").start()).collect();
        wave.iter_mut().for_each(|client| assert_eq!(client.line(), "ok"));
        clients.extend(wave);
    }
    assert_eq!(server.gpus().iter().map(|gpu| gpu["sessions"].as_u64().unwrap()).collect::<Vec<_>>(), [50, 50]);
    for _ in 0..3 {
        clients.iter_mut().for_each(|client| client.say("check"));
        clients.iter_mut().for_each(|client| assert_eq!(client.line(), "ok"));
    }
    for ended in clients.into_iter().map(Running::finish) {
        assert_eq!((ended.status.code(), ended.err.as_str()), (Some(0), ""));
    }
    eventually("all sessions end", || server.sessions().is_empty());
}

#[test]
fn after_a_thousand_clients_the_server_is_as_it_began() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 64G");
    let (pid, addresses) = (server.process.pid(), [server.unix.clone(), server.token("ada")]);
    world.outboard("lib lib").ok();
    // Each lane has one link, and kills every third client.
    let come_and_go = |each: usize| {
        outboard_base::threads::at_once(&[0, 1, 0, 1], |&link| {
            for number in 0..each {
                let mut client = world.bare(&addresses[link], "").env("OUTBOARD_KEEP", "5s").start();
                assert_eq!([client.line(), client.ask("hold=8"), client.ask("check")], ["ok"; 3]);
                match number % 3 {
                    0 => drop(client),
                    _ => assert!(client.finish().status.success()),
                }
            }
        });
        eventually("all sessions end", || server.sessions().is_empty());
    };
    let descriptors = || std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let counts = || (descriptors(), status_of(pid, "Threads"), children_of(pid).len());
    let resident_kib = || status_of(pid, "RssAnon").trim_end_matches(" kB").parse::<u64>().unwrap();

    eventually("there is a spare", || counts().2 == 1);
    let mut before = counts();
    eventually("the server is at rest", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        std::mem::replace(&mut before, counts()) == before
    });
    // The allocator keeps what the first few needed.
    come_and_go(25);
    let warm_kib = resident_kib();
    come_and_go(225);
    eventually(&format!("descriptors, threads and workers are {before:?} again"), || counts() == before);
    assert_eq!(server.gpus()[0]["free_bytes"], 64u64 << 30);
    assert!(resident_kib() < warm_kib + 4096, "grew from {warm_kib} to {} KiB", resident_kib());
}
