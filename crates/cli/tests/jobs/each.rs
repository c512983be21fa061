//! `each`.

use std::collections::BTreeSet;

use crate::support::*;

#[test]
fn every_gpu_gets_one_rank_under_the_names_that_pytorch_reads() {
    let world = World::new();
    let pool = world.mixed_pool();
    let script = "echo $OUTBOARD_RANK $RANK $OUTBOARD_WORLD_SIZE $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE \
                  $MASTER_ADDR ${CUDA_VISIBLE_DEVICES-unset} {}; echo $MASTER_PORT $OUTBOARD_JOB >> shared; \
                  echo $OUTBOARD_DEVICES >> gpus";
    let out = world.script("each --group", script).env("CUDA_VISIBLE_DEVICES", "3").ok();
    let expected = [0, 1, 2, 3].map(|rank| format!("[{rank}] {rank} {rank} 4 4 0 1 127.0.0.1 unset {{}}\n"));
    assert_eq!(out, expected.concat());
    let gpus = [(0, 0), (0, 1), (1, 0), (2, 0)].map(|(server, gpu)| format!("{}#{gpu}", pool[server].endpoint));
    assert_eq!(BTreeSet::from_iter(world.lines("gpus")), gpus.into());
    let shared = world.lines("shared");
    assert!(
        shared.iter().all(|line| *line == shared[0]) && shared[0].split(' ').next().unwrap().parse::<u16>().is_ok()
    );
    assert_eq!(world.script("each --gpus 1 --no-tag", "echo $MASTER_PORT").env("MASTER_PORT", "1234").ok(), "1234\n");
}

#[test]
fn ranks_run_together_and_their_lines_come_at_once_and_whole() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let mut each = world.script("each", "printf 'first\\nsec'; await go; printf ond").start();
    assert_eq!(BTreeSet::from([each.line(), each.line()]), ["[0] first".into(), "[1] first".into()].into());
    world.write("go", "");
    assert_eq!(sorted(&each.finish().out), ["[0] second", "[1] second"]);
}

#[test]
fn a_failed_rank_ends_the_others_only_if_asked() {
    let world = World::new();
    let _pool = world.pool(["--simulate 3"]);
    let script = "[ $RANK != 1 ] || exit 7; await go";
    let each = world.script("each", script).start();
    eventually("rank 1 has failed", || each.errors().contains("rank 1 failed"));
    world.write("go", "");
    assert_eq!(each.finish().status.code(), Some(1));
    assert_eq!(world.column("state"), ["succeeded", "failed", "succeeded"]);

    let ended = world.script("each --fail-fast", &script.replace("go", "never")).end();
    assert_eq!(ended.status.code(), Some(3));
    assert_eq!(
        world.column("error"),
        ["stopped because rank 1 failed", "exit status 7", "stopped because rank 1 failed"]
    );
    assert_has(&world.outboard("map --resume=2").error(), &["cannot be resumed"]);
}

#[test]
fn gpus_can_be_narrowed() {
    let world = World::new();
    let [_small, large] = world.pool(["--simulate 2 --gpu-memory 1G", "--simulate 1 --gpu-memory 8G"]);
    let gpus = |options: &str| world.script(&format!("each --no-tag {options}"), "echo $OUTBOARD_DEVICES").ok();
    assert_eq!(gpus("--min-memory 4G"), format!("{}#0\n", large.endpoint));
    assert_eq!(gpus(&format!("--server {}", large.endpoint)), format!("{}#0\n", large.endpoint));
    assert_eq!([gpus("--gpus 2"), gpus("--model simulated")].map(|out| out.lines().count()), [2, 3]);
    assert_has(&world.outboard("each --model H100 -- true").error(), &["H100", "the pool offers"]);
}

#[test]
fn a_pool_that_is_not_whole_gives_no_smaller_world_unasked() {
    let world = World::new();
    let [_whole, other] = world.pool(["--simulate 2", "--simulate 2"]);
    let endpoint = other.endpoint.clone();
    let is_refused = || {
        let Ended { status, out, err } = world.outboard("each -- printenv WORLD_SIZE").end();
        assert_eq!((status.code(), &*out), (Some(125), ""));
        assert_has(&err, &[&format!("without {endpoint}"), "fewer ranks", "--gpus N"]);
    };
    let listed_twice = format!("each --no-tag --server {endpoint} --server {} -- printenv WORLD_SIZE", other.unix);
    assert_eq!(world.outboard(&listed_twice).ok(), "2\n2\n");
    other.outboard("drain").ok();
    is_refused();
    drop(other);
    is_refused();
    assert_eq!(world.outboard("each --no-tag --gpus 2 -- printenv WORLD_SIZE").ok(), "2\n2\n");
}
