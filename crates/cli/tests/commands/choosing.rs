//! Which GPUs a program gets: where there is room, and what `CUDA_VISIBLE_DEVICES` asks for.

use std::process::Command;

use crate::world::*;

/// A program that holds `mib` MiB of one GPU.
fn holder(world: &World, server: &Server, gpu: u32, mib: u32) -> Running {
    let mut holder = world.bare(&server.unix, "").env("OUTBOARD_DEVICES", format!("{}#{gpu}", server.unix)).start();
    assert_eq!([holder.line(), holder.ask(&format!("hold={mib}"))], ["ok", "ok"]);
    holder
}

fn seen(mut puppet: Command, visible: &str) -> Vec<String> {
    let Ended { out, err, .. } = puppet.env("CUDA_VISIBLE_DEVICES", visible).end();
    assert_eq!(err, "");
    uuids_seen(&out)
}

#[test]
fn a_gpu_with_room_comes_before_a_full_one_with_fewer_programs() {
    let world = World::new();
    let options = "--gpu-memory 256M --swap 0 --simulate";
    let (large, small) = (world.serve("1", &format!("{options} 2")), world.serve("2", &format!("{options} 1")));
    let _holders = [(&large, 0, 250), (&large, 1, 2), (&large, 1, 2), (&small, 0, 250)]
        .map(|(server, gpu, mib)| holder(&world, server, gpu, mib));
    let with_room = &uuids_listed(&large.gpus())[1..];
    let pool = format!("{},{}", small.unix, large.unix);
    // Each of these makes that GPU look busier to the next.
    for _ in 0..3 {
        world.outboard(&format!("run --server {pool} true")).ok();
    }
    for mut puppet in [world.run(&format!("--server {pool}"), "ids hold=64"), world.bare(&pool, "ids hold=64")] {
        let out = puppet.ok();
        assert!(uuids_seen(&out) == with_room && out.ends_with(" ok\nok\n"), "{out}");
    }
}

#[test]
fn ranks_and_min_memory_keep_to_gpus_with_room() {
    let world = World::new();
    let server = world.serve("s", "--simulate 3 --gpu-memory 256M --swap 0");
    let all = uuids_listed(&server.gpus());
    let _holders = [(0, 250), (1, 16)].map(|(gpu, mib)| holder(&world, &server, gpu, mib));
    let run = |options: &str| world.run(&format!("--server {} {options}", server.unix), "ids");
    for _ in 0..3 {
        // This counts as a program that is about to come, so the last GPU is soon the busiest.
        server.outboard("env --min-memory 250M").ok();
        assert_eq!(uuids_seen(&run("--min-memory 250M").ok()), all[2..]);
    }
    let ranks = ["0", "1"].map(|rank| uuids_seen(&run("").envs([("PMI_RANK", rank), ("PMI_SIZE", "2")]).ok()));
    assert_eq!(ranks.concat(), all[1..]);
}

#[test]
fn cuda_visible_devices_says_how_many_gpus_or_which() {
    let world = World::new();
    let server = world.serve("s", "--simulate 3");
    let address = server.token("ada");
    let (gpus, all) = (server.gpus(), uuids_listed(&server.gpus()));
    let uuid = |index: usize| gpus[index]["uuid"].as_str().unwrap();
    let run = |options: &str| world.run(&format!("--server {address} {options}"), "ids");
    for (options, visible, count) in
        [("", "1", 1), ("", "7", 1), ("", "0,1", 2), ("--gpus 2", "4,5", 2), ("", "1,-1,2", 1)]
    {
        assert_eq!(seen(run(options), visible).len(), count, "{options} with {visible}");
    }
    let backwards = [all[2].clone(), all[0].clone()];
    assert_eq!(seen(run("--gpus all"), "2,0"), backwards);
    assert_eq!(seen(run(""), &format!("{},{}", uuid(2), uuid(0))), backwards);
    assert_eq!(seen(world.bare(&address, "ids"), "2,0"), backwards);
    assert_eq!(seen(world.bare(&address, "ids"), uuid(1)), all[1..2]);
    let mut rank = run("");
    rank.envs([("PMI_RANK", "1"), ("PMI_SIZE", "3")]);
    assert_eq!(seen(rank, "0,1,2"), all[1..2]);
    let shell = world.outboard(&format!("env --server {address}")).env("CUDA_VISIBLE_DEVICES", "4,5").ok();
    assert_has(&shell, &["export CUDA_VISIBLE_DEVICES='0,1'"]);
    for hiding in ["", "-1"] {
        assert_eq!(run("").env("CUDA_VISIBLE_DEVICES", hiding).end().out, "error 100\n");
    }
}

#[test]
fn with_a_private_server_cuda_visible_devices_names_this_machines_cards() {
    let world = World::new();
    let all = uuids_seen(&world.run("--simulate 3 --gpus all", "ids").ok());
    assert_eq!(seen(world.run("--simulate 3", "ids"), "1"), all[1..2]);
    assert_eq!(seen(world.run("--simulate 3 --gpus 2", "ids"), "2,1"), [all[2].clone(), all[1].clone()]);
}

#[test]
fn a_cuda_visible_devices_that_cannot_be_honoured_is_refused_by_name() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2");
    let cases = [
        ("", "0,1,2", "asks for 3 GPUs"),
        ("--gpus 1", "0,1", "the one GPU"),
        ("--gpus all", "2", "the 2 GPUs"),
        ("", "GPU-ffffffff-ffff", "the 2 GPUs"),
        ("", "0,0", "twice"),
        ("", "all", "not a list"),
    ];
    for (options, visible, part) in cases {
        let mut run = world.run(&format!("--server {} {options}", server.unix), "ids");
        assert_has(&run.env("CUDA_VISIBLE_DEVICES", visible).error(), &[&format!("DEVICES=\"{visible}\""), part]);
    }
    // The program sets it after its GPUs were chosen.
    let mut late = world.outboard(&format!("run --server {} -- env CUDA_VISIBLE_DEVICES=1 {}", server.unix, puppet()));
    assert_has(&late.end().err, &["CUDA_VISIBLE_DEVICES=\"1\"", "--gpus"]);
}
