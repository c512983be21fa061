//! Several GPUs for one task.

use crate::support::*;

#[test]
fn each_task_gets_a_group_of_one_server_and_can_use_all_of_it() {
    let world = World::new();
    let [large, small, _lone] = world.pool(["--simulate 4", "--simulate 2", "--simulate 1"]);
    let script = format!("echo $OUTBOARD_DEVICES >> started; await go; {} ids use=1 check", puppet());
    let map = world.map("--gpus-per-task 2", &script, "a b c d").start();
    let started = world.await_lines("started", 3).join("\n");
    let pair = |server: &Server, first: u32| format!("{0}#{first},{0}#{1}", server.endpoint, first + 1);
    let pairs = [pair(&large, 0), pair(&large, 2), pair(&small, 0)].join("\n");
    assert_eq!(sorted(&started), sorted(&pairs));
    assert_eq!(world.column("state"), ["running", "running", "running", "pending"]);
    world.write("go", "");
    assert_has(&map.finish().err, &["uses 6 of its 7 GPUs", "4 succeeded"]);

    for task in world.tasks() {
        let gpus = task["gpus"].as_array().unwrap();
        let server = if gpus[0]["server"] == *large.endpoint { &large } else { &small };
        let listed = uuids_listed(&server.gpus());
        let recorded = gpus.iter().map(|gpu| listed[gpu["index"].as_u64().unwrap() as usize].clone());
        let out = task["stdout"].as_str().unwrap();
        assert_eq!((gpus.len(), &task["gpu"]), (2, &gpus[0]));
        assert_eq!(uuids_seen(out), Vec::from_iter(recorded));
        assert!(out.ends_with("ok\nok\nok\n"), "{out}");
    }
    assert_has(&world.outboard("jobs show").ok(), &[&pair(&small, 0).replace(',', " ")]);
}

#[test]
fn a_group_spans_servers_if_it_must_and_is_lost_with_either() {
    let world = World::new();
    let mut servers = Vec::from(world.pool(["--simulate 1"; 4]));
    let script =
        format!("echo $OUTBOARD_DEVICES >> started; await go; [ $({} use=1 check | grep -c ok) = 3 ]", puppet());
    let map = world.map("--gpus-per-task 2", &script, "a b").start();
    let groups = world.await_lines("started", 2);
    let second_gpu = groups[0].split(',').nth(1).unwrap();
    servers.retain(|server| format!("{}#0", server.endpoint) != second_gpu);
    assert_eq!(servers.len(), 3);
    world.write("go", "");
    assert_has(&map.finish().err, &["its server was lost; it will run again", "2 succeeded"]);
    assert_eq!(world.lines("started")[2..], groups[1..]);
}

#[test]
fn more_gpus_than_the_job_has_are_refused_and_the_number_is_kept_for_resuming() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    for options in ["--gpus-per-task 3", "--gpus-per-task 2 --gpus 1"] {
        assert_has(&world.map(options, "true", "a").error(), &["the job has only", "--gpus-per-task"]);
    }
    assert_has(&world.outboard("jobs show").error(), &["there are no jobs"]);
    let script = "[ -e fixed ] && echo $OUTBOARD_DEVICES | tr , '\\n' | wc -l";
    assert_eq!(world.map("--gpus-per-task 2", script, "a").end().status.code(), Some(1));
    world.write("fixed", "");
    assert_eq!(world.outboard("map --resume=1").ok(), "2\n");
}
