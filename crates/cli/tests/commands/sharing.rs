//! Programs that together need more than a card's memory. `sharer.c` explains the orders.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::world::*;

pub const CARD: &str = "--simulate 1 --gpu-memory 64M --max-turn 1s";
pub const OUT_OF_MEMORY: &str = "error 2";
const MIB: u64 = 1 << 20;

fn sharer() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        let path = format!("{}/sharer", env!("CARGO_TARGET_TMPDIR"));
        let (fresh, source) =
            (format!("{path}.{}", std::process::id()), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/commands/sharer.c"));
        assert!(Command::new("cc").args([source, "-ldl", "-o", &fresh]).status().unwrap().success());
        std::fs::rename(fresh, &path).unwrap();
        path
    });
    &PATH
}

#[track_caller]
pub fn obey(client: &mut Running, orders: &str) {
    orders.split_whitespace().for_each(|order| assert_eq!(client.ask(order), "ok", "{order}"));
}

/// A client that has carried out `orders`. `options` begin with the server's address.
#[track_caller]
pub fn start(world: &World, options: &str, orders: &str) -> Running {
    let mut client = world.outboard(&format!("run --server {options} --")).arg(sharer()).start();
    assert_eq!(client.line(), "ok");
    obey(&mut client, orders);
    client
}

pub fn session(server: &Server, client: &Running) -> Value {
    server.sessions().into_iter().find(|session| session["process"]["pid"] == client.pid()).unwrap()
}

pub fn swapped_mib(server: &Server, client: &Running) -> u64 {
    let gpus = session(server, client)["gpus"].as_array().unwrap().clone();
    gpus.iter().map(|gpu| gpu["swapped_bytes"].as_u64().unwrap()).sum::<u64>() / MIB
}

/// Keeps the clients busy until each has been swapped in twice more, and then checks their memory.
pub fn take_turns(server: &Server, clients: &mut [Running]) {
    let swap_ins = |client: &Running| session(server, client)["swap_ins"]["count"].as_u64().unwrap();
    let before = Vec::from_iter(clients.iter().map(swap_ins));
    clients.iter_mut().for_each(|client| client.say("busy"));
    eventually("all have had turns", || {
        clients.iter().zip(&before).all(|(client, before)| swap_ins(client) >= before + 2)
    });
    clients.iter_mut().for_each(|client| client.say("verify"));
    for client in clients {
        assert!(client.line().ends_with(" ok"));
        assert_eq!(client.line(), "ok");
    }
}

#[test]
fn three_programs_that_each_hold_most_of_the_card_take_turns_with_every_allocator() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let addresses = [server.unix.clone(), server.token("ada"), server.token("ben --weight 3")];
    take_turns(&server, &mut addresses.map(|it| start(&world, &it, "plain=16 pooled=12 mapped=10 mapped=6 array=1")));
}

#[test]
fn programs_that_fit_stay_and_an_idle_one_gives_up_only_what_is_needed() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let mut notebook = start(&world, &server.token("ada"), "plain=30");
    let mut job = start(&world, &server.token("ben"), "plain=30 work=20");
    eventually("it rests", || session(&server, &notebook)["state"] == "idle");
    assert_eq!(swapped_mib(&server, &notebook), 0);
    obey(&mut job, "plain=14");
    job.say("busy");
    eventually("one runs", || session(&server, &job)["state"] == "running");
    let listed = session(&server, &notebook);
    assert_eq!(listed["state"], "swapped");
    assert_eq!([&listed["gpus"][0]["resident_bytes"], &listed["gpus"][0]["swapped_bytes"]], [20 * MIB, 10 * MIB]);
    assert_has(&server.outboard("ps").ok(), &["SWAPPED", "swapped", "20 MiB", "10 MiB"]);
    obey(&mut notebook, "work=1 verify");
    drop(job);
    eventually("it has the card to itself", || session(&server, &notebook)["state"] == "idle");
}

#[test]
fn memory_is_freed_where_it_is() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let (mut first, mut second) = (start(&world, &server.unix, "plain=50"), start(&world, &server.unix, "plain=50"));
    obey(&mut first, "free");
    eventually("it is counted", || session(&server, &first)["gpus"][0]["used_bytes"].as_u64() <= Some(4 * MIB));
    assert_eq!(session(&server, &first)["swap_ins"]["count"], 0);
    obey(&mut first, "plain=50 verify");
    obey(&mut second, "verify");
}

#[test]
fn a_capture_and_its_graph_survive_switches() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let mut first = start(&world, &server.unix, "plain=24 mapped=24 begin");
    let second = start(&world, &server.token("ben"), "plain=60");
    assert!(swapped_mib(&server, &first) >= 44);
    obey(&mut first, "end");
    take_turns(&server, &mut [first, second]);
}

#[test]
fn what_has_no_place_is_refused_at_the_call_and_nobody_is_harmed() {
    let world = World::new();
    for (name, swap, fits) in [("none", "0", "plain=8"), ("some", "48M", "plain=24")] {
        let server = world.serve(name, &format!("{CARD} --swap {swap}"));
        let (mut first, mut second) = (start(&world, &server.unix, "plain=44"), start(&world, &server.unix, ""));
        assert_eq!(["plain=44", "pooled=44", "mapped=44"].map(|order| second.ask(order)), [OUT_OF_MEMORY; 3]);
        obey(&mut second, &format!("{fits} verify"));
        obey(&mut first, "verify");
    }
    let server = world.serve("much", CARD);
    let (mut first, mut second) = (start(&world, &server.unix, "plain=44"), start(&world, &server.unix, ""));
    assert_eq!([second.ask("plain=66"), second.ask("array=24")], [OUT_OF_MEMORY; 2]);
    obey(&mut second, "array=8 plain=40 verify");
    obey(&mut first, "verify");
}

#[test]
fn a_limit_covers_swapped_memory_too() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let ada = server.token("ada --memory 40M");
    let (_first, _other) = (start(&world, &ada, "plain=30"), start(&world, &server.unix, "plain=60"));
    let mut second = start(&world, &ada, "");
    assert_eq!(["plain=12", "pooled=12", "mapped=12", "array=12"].map(|order| second.ask(order)), [OUT_OF_MEMORY; 4]);
    obey(&mut second, "plain=4 verify");
}

#[test]
fn what_host_memory_may_not_hold_spills_to_disk_encrypted() {
    let world = World::new();
    for swap in ["0", "32M"] {
        let folder = world.path(&format!("spill-{swap}"));
        let server = world.serve(swap, &format!("{CARD} --swap {swap} --spill {folder}"));
        let mut clients = [(); 2].map(|()| start(&world, &server.unix, "plain=40 mapped=16"));
        take_turns(&server, &mut clients);
        // The server holds the files too. Only root may look into a sandboxed worker.
        let open = std::fs::read_dir(format!("/proc/{}/fd", server.process.pid())).unwrap().flatten();
        let spilled = open.filter(|file| file.path().read_link().is_ok_and(|to| to.starts_with(&folder)));
        let contents = Vec::from_iter(spilled.map(|file| std::fs::read(file.path()).unwrap()));
        assert!(contents.iter().all(|bytes| bytes.starts_with(b"outboard scratch file, format 1\n")));
        let mut pages = Vec::from_iter(contents.iter().map(|bytes| bytes[4096..8192].to_vec()));
        pages.retain(|page| page.iter().any(|byte| *byte != 0));
        // The program's words follow each other in a few fixed steps, and those of ciphertext in all different ones.
        let distinct_steps = |page: &Vec<u8>| {
            let words = Vec::from_iter(page.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)));
            BTreeSet::from_iter(words.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]))).len()
        };
        assert!(!pages.is_empty() && pages.iter().all(|page| distinct_steps(page) > 1000));
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
    }
}

#[test]
fn a_spill_disk_that_fills_refuses_new_memory_and_loses_none() {
    let world = World::new();
    let can_mount = |flags: &&str| world.command("unshare").args([flags, "true"]).end().status.success();
    let Some(flags) = ["-m", "-rm"].into_iter().find(can_mount) else {
        return eprintln!("skipped: this machine allows no mount namespace, in which to make a small disk");
    };
    let (folder, mut serve) = (world.path("spill"), world.command("unshare"));
    let script = r#"mkdir "$0" && mount -t tmpfs -o size=768M spill "$0" && exec "$@""#;
    serve.args([flags, "sh", "-c", script, &folder, OUTBOARD, "serve", "--spill", &folder]);
    let server = world.started("s", serve.args(format!("{CARD} --swap 0 --listen 127.0.0.1:0").split(' ')));
    let mut clients = [(); 2].map(|()| start(&world, &server.unix, "plain=48"));

    let filler = format!("/proc/{}/root{folder}/filler", server.process.pid());
    let filled = std::io::copy(&mut std::io::repeat(1), &mut std::fs::File::create(&filler).unwrap());
    assert_eq!(filled.unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    let mut late = start(&world, &server.unix, "");
    assert_eq!(late.ask("plain=48"), OUT_OF_MEMORY);
    take_turns(&server, &mut clients);

    std::fs::remove_file(filler).unwrap();
    obey(&mut late, "plain=48 verify");
    clients.iter_mut().for_each(|client| obey(client, "verify"));
}

#[test]
fn two_hundred_programs_start_at_once() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 64G");
    let mut clients = Vec::from_iter((0..200).map(|_| world.bare(&server.unix, "").start()));
    clients.iter_mut().for_each(|client| assert_eq!([client.line(), client.ask("check")], ["ok"; 2]));
    assert_eq!(server.sessions().len(), 200);
}

#[test]
fn a_lone_program_keeps_the_card_through_its_gaps() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let _idle = start(&world, &server.token("ben --weight 20"), "plain=48");
    let mut job = start(&world, &server.token("ada"), "plain=48");
    for _ in 0..200 {
        obey(&mut job, "work=1");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    obey(&mut job, "verify");
    assert_eq!((session(&server, &job)["swap_ins"]["count"].as_u64(), job.errors().as_str()), (Some(0), ""));
}

#[test]
fn bad_settings_are_named() {
    let world = World::new();
    let refusal = |flags: &str| world.outboard(&format!("serve --simulate 1 --listen 127.0.0.1:0 {flags}")).end().err;
    std::fs::write(world.path("file"), "").unwrap();
    assert_has(&refusal("--swap 1000T"), &["--swap is 1000 TiB", "--spill"]);
    assert_has(&refusal("--spill file/folder"), &["cannot spill to file/folder"]);
    assert_has(&refusal("--swap lots"), &["--swap", "not a size"]);
    assert_has(&refusal("--max-turn 0"), &["--max-turn", "at least 1s"]);
}

#[test]
fn a_holder_that_is_killed_or_stopped_blocks_nobody() {
    let world = World::new();
    let server = world.serve("s", CARD);
    for address in [server.unix.clone(), server.token("ada")] {
        let (mut holder, mut other) = (start(&world, &address, "plain=48"), start(&world, &address, "plain=48"));
        holder.say("busy");
        eventually("it runs", || session(&server, &holder)["state"] == "running");
        signal(holder.pid(), Signal::STOP);
        obey(&mut other, "work=3 verify");
        signal(holder.pid(), Signal::CONT);
        assert!(holder.ask("verify").ends_with(" ok") && holder.line() == "ok");

        holder.say("download");
        eventually("it stops", || status_of(holder.pid(), "State").starts_with('T'));
        obey(&mut other, "work=3 verify");
        signal(holder.pid(), Signal::CONT);
        assert_eq!(holder.line(), "ok");

        holder.say("busy");
        eventually("it runs", || session(&server, &holder)["state"] == "running");
        signal(holder.pid(), Signal::KILL);
        obey(&mut other, "work=3 verify");
    }
}

#[test]
fn an_endless_kernel_meets_the_deadline_and_the_waiter_says_why_it_waits() {
    let world = World::new();
    let server = world.serve("s", &format!("{CARD} --switch-deadline 10s"));
    let mut waiter = start(&world, &server.token("ada"), "plain=48");
    let mut holder = start(&world, &server.token("ben"), "plain=48 endless");
    eventually("it runs", || session(&server, &holder)["state"] == "running");
    waiter.say("verify");
    eventually("it waits", || session(&server, &waiter)["state"] == "waiting");
    assert_eq!(waiter.line(), "ok");
    assert_eq!(waiter.errors().lines().count(), 1);
    assert_has(&waiter.errors(), &["waiting for a turn", "other programs hold the memory"]);
    assert!(holder.ask("work=1").starts_with("error "));
    eventually("the server says why", || server.process.errors().contains("(serve --switch-deadline)"));
}

#[test]
fn a_kernel_that_waits_for_a_later_one_does_not_block_a_switch() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let (mut first, mut second) = (start(&world, &server.unix, "plain=48"), start(&world, &server.unix, "plain=48"));
    second.say("busy");
    obey(&mut first, "handshake=30 verify");
    assert!(second.ask("verify").ends_with(" ok") && second.line() == "ok");
}

#[test]
fn clients_of_several_gpus_and_of_one_take_turns() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2 --gpu-memory 64M --max-turn 1s");
    let mut wide = start(&world, &format!("{} --gpus 2", server.token("wide")), "plain=44 use=1 plain=44");
    let mut narrow = ["a", "b"].map(|name| start(&world, &server.token(name), "plain=44"));
    let gpus = narrow.each_ref().map(|client| session(&server, client)["gpus"][0]["index"].clone());
    assert_ne!(gpus[0], gpus[1]);
    narrow.iter_mut().for_each(|client| client.say("busy"));
    for _ in 0..3 {
        eventually("it is out of both", || swapped_mib(&server, &wide) == 48);
        obey(&mut wide, "verify");
    }
    narrow.iter_mut().for_each(|client| assert!(client.ask("verify").ends_with(" ok") && client.line() == "ok"));
}

#[test]
fn processes_of_one_job_that_do_not_fit_together_take_turns() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let script = "for i in 1 2 3; do $0 plain=44 work=200 verify & done; wait";
    let mut job = world.outboard(&format!("run --server {} --", server.unix));
    assert_eq!(job.args(["sh", "-c", script, sharer()]).ok(), "ok\n".repeat(12));
}

#[test]
fn processes_that_share_memory_and_wait_for_each_other_take_their_turns_together() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let ada = server.token("ada");
    let mut ranks = ["offer plain=20", "accept plain=20"].map(|orders| start(&world, &ada, orders));
    let mut other = start(&world, &server.token("ben"), "plain=60");
    let swapped = ranks.each_ref().map(|rank| swapped_mib(&server, rank));
    assert_eq!(swapped.iter().sum::<u64>(), 38);
    other.say("busy");
    let swap_ins = |client: &Running| session(&server, client)["swap_ins"]["count"].as_u64().unwrap();
    eventually("they have been interrupted", || {
        ranks.iter_mut().for_each(|rank| rank.say("meet=500"));
        ranks.iter_mut().for_each(|rank| assert_eq!(rank.line(), "ok"));
        swap_ins(&other) >= 2
    });
    ranks.iter_mut().for_each(|rank| obey(rank, "verify"));
    assert!(other.ask("verify").ends_with(" ok") && other.line() == "ok");
}

/// How exactly time is shared is for the scheduler's own tests and the benchmark; a loaded machine blurs it.
#[test]
fn a_light_tenants_graph_launches_give_way_to_a_heavy_one_also_when_both_fit() {
    let world = World::new();
    let server = world.serve("s", CARD);
    let tokens = ["light", "heavy --weight 20"].map(|tenant| server.token(tenant));
    let [mut light, mut heavy] = tokens.map(|token| start(&world, &token, "plain=2 begin end"));
    // A kernel that never ends keeps the heavy tenant busy however seldom its process gets a core.
    obey(&mut heavy, "endless");
    eventually("it runs", || session(&server, &heavy)["state"] == "running");
    light.say("busy");
    eventually("the light one is held back", || session(&server, &light)["state"] == "waiting");
    drop(heavy);
    assert!(light.ask("verify").ends_with(" ok") && light.line() == "ok");
    assert_eq!(session(&server, &light)["swap_ins"]["count"], 0);
}
